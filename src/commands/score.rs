//! `plumbline score`.

use std::cell::LazyCell;
use std::collections::VecDeque;
use std::fs::OpenOptions;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver};
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};
use plumbline_canonicalizer::{Canonicalizer, Settings, image_urls};
use plumbline_kernels::MAX_TOP;
use plumbline_shadow::{Embeddings, write_embeddings};
use plumbline_verdict::protocol::{PositionScores, ScoreRequest, TokenScore};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Outcome;
use super::reference::ModelArgs;
use crate::input::{self, Line};

/// How many lines are read ahead, to be batched.
const READ_AHEAD: usize = 64;
/// Embeddings are held in memory until their file is written.
const MAX_EMBEDDING_BYTES: usize = 2 << 30;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// How many of the likeliest tokens to print
    #[arg(long, value_name = "K", default_value_t = 10, value_parser = clap::value_parser!(u16).range(1..=MAX_TOP as i64))]
    top: u16,
    /// Also write every image's vision embeddings to this safetensors file
    #[arg(long, value_name = "FILE")]
    embeddings: Option<PathBuf>,
    /// A chat request or {"token_ids": [...]}, or several as lines or a list; - for stdin
    file: PathBuf,
}

/// The fields of a line that aren't the canonicalizer's.
#[derive(Deserialize)]
#[serde(expecting = "a chat request or {\"token_ids\": [...]}")]
struct Row {
    token_ids: Option<Vec<u32>>,
    messages: Option<IgnoredAny>,
    /// Data URLs, beside `token_ids`.
    #[serde(default)]
    images: Vec<String>,
    #[serde(default)]
    answer_ids: Vec<u32>,
    /// As `render` writes them.
    #[serde(default)]
    placeholders: Vec<IgnoredAny>,
}

#[derive(Serialize)]
struct Output {
    top: Vec<TokenScore>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    answer: Vec<PositionScores>,
}

pub fn run(args: Args) -> Result<Outcome> {
    let lines = read_ahead(args.file)?;
    if let Some(path) = &args.embeddings {
        let probe = OpenOptions::new().create(true).append(true).open(path);
        probe.with_context(|| format!("cannot write {}", path.display()))?;
    }
    let (files, mut reference) = args.model.load(plumbline_shadow::Downloads::Any, 1.0)?;
    reference.warm_up()?;
    // Token ids need no tokenizer, and some checkpoints have none.
    let canonicalizer = LazyCell::new(|| Canonicalizer::load(&files, Settings::default()));
    let parse = |line: Result<Line>| {
        let canonicalizer = || canonicalizer.as_ref().map_err(|error| anyhow!("{error}"));
        line.map(|line| (line.number, request(&line.text, args.top.into(), canonicalizer)))
    };

    let mut stdout = io::stdout().lock();
    let mut waiting = VecDeque::new();
    let (mut failed, mut embeddings) = (false, Vec::new());
    loop {
        if waiting.is_empty() {
            let Ok(line) = lines.recv() else { break };
            waiting.push_back(parse(line));
        }
        waiting.extend(lines.try_iter().take(READ_AHEAD - waiting.len()).map(parse));
        // A batch ends before a bad line, which then makes a turn of its own with nothing to score.
        let requests: Vec<_> =
            waiting.iter().map_while(|row| row.as_ref().ok()?.1.as_ref().ok()).collect();
        let count = reference.batch_len(requests.iter().copied());
        let mut images = vec![Vec::new(); count];
        let keep = |index: usize, image: &Embeddings| {
            images[index].extend(args.embeddings.as_ref().map(|_| image.clone()))
        };
        let mut results =
            reference.score_and_embed(&requests[..count.min(requests.len())], keep)?.into_iter();
        for (row, images) in waiting.drain(..count).zip(images) {
            let (number, request) = row?;
            embeddings.extend(
                images
                    .into_iter()
                    .zip(0..)
                    .map(|(image, index)| (format!("line_{number}.image_{index}"), image)),
            );
            let result = request.and_then(|_| Ok(results.next().context("no scores")??));
            let output = match result {
                Ok(scores) => {
                    serde_json::to_string(&Output { top: scores.top, answer: scores.answer })?
                }
                Err(error) => {
                    failed = true;
                    tracing::error!("line {number}: {error:#}");
                    json!({"error": format!("{error:#}")}).to_string()
                }
            };
            writeln!(stdout, "{output}")?;
        }
        if embeddings.iter().map(|(_, image)| image.bytes()).sum::<usize>() > MAX_EMBEDDING_BYTES {
            tracing::error!(
                "stopping, with more than {} GiB of embeddings",
                MAX_EMBEDDING_BYTES >> 30
            );
            failed = true;
            break;
        }
    }
    if let Some(path) = &args.embeddings {
        write_embeddings(path, &embeddings)?;
    }
    ensure!(!failed, "not every line could be scored");
    Ok(Outcome::Fine)
}

/// Reads on a thread of its own, so that a file is batched and a pipe is answered line by line.
fn read_ahead(file: PathBuf) -> Result<Receiver<Result<Line>>> {
    let (report, opened) = mpsc::channel();
    let (sender, receiver) = mpsc::sync_channel(READ_AHEAD);
    thread::spawn(move || match input::json_rows(&file) {
        Ok(mut lines) => report.send(Ok(())).is_ok() && lines.all(|line| sender.send(line).is_ok()),
        Err(error) => report.send(Err(error)).is_ok(),
    });
    opened.recv()??;
    Ok(receiver)
}

fn request<'a>(
    line: &str,
    top: usize,
    canonicalizer: impl FnOnce() -> Result<&'a Canonicalizer>,
) -> Result<ScoreRequest> {
    let row: Row = serde_json::from_str(line)?;
    let (token_ids, media, images) = match row.token_ids {
        Some(ids) => (ids, row.placeholders.len(), row.images),
        None => {
            ensure!(row.messages.is_some(), "expected `messages` or `token_ids`");
            let prompt = canonicalizer()?.canonicalize(line)?;
            let mut images = image_urls(line)?;
            images.retain(|url| url.starts_with("data:"));
            (prompt.token_ids, prompt.media, images)
        }
    };
    ensure!(
        media <= images.len(),
        "the reference takes no audio or video, and no images but data URLs"
    );
    let answer_ids = row.answer_ids;
    Ok(ScoreRequest {
        token_ids,
        top,
        answer_ids,
        answer_top: top,
        images,
        ..ScoreRequest::default()
    })
}
