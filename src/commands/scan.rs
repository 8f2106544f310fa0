//! `plumbline scan`: streams saved answers through the guard, as `serve` would.

mod rows;
mod saved;
mod simulation;
mod view;

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use plumbline_guard::Prompt;

use super::Outcome;
use crate::input;
use saved::Passage;

#[derive(clap::Args)]
#[command(
    after_help = "Exits with 0 if nothing was suspected, 1 if something was, and 2 on bad input."
)]
pub struct Args {
    /// An answer as plain text, saved responses or event streams, a batch's output, an incident or a
    /// folder of them; `-` for standard input
    file: PathBuf,
    /// Read rows of {id, text, prompt?, channel?, finish_reason?} or saved answers, and print a row of
    /// {id, suspect_at, certain_at, delivered, held, waits_at, proven_at, action} for each
    #[arg(long)]
    jsonl: bool,
    /// What the model was asked. Repetition that it asks for or contains is not a loop
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Read the prompt from a file
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    prompt_file: Option<PathBuf>,
    /// Which part of an answer the text is
    #[arg(long, value_enum, default_value_t)]
    channel: Channel,
    /// How the answer ended. `length` says that the token limit cut it
    #[arg(long, value_name = "REASON", default_value = "stop")]
    finish_reason: String,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
enum Channel {
    #[default]
    Content,
    Reasoning,
    ToolArguments,
}

impl From<Channel> for plumbline_guard::Channel {
    fn from(channel: Channel) -> Self {
        match channel {
            Channel::Content => Self::Content,
            Channel::Reasoning => Self::Reasoning,
            Channel::ToolArguments => Self::ToolArguments,
        }
    }
}

pub fn run(args: Args) -> Result<Outcome> {
    let prompt = Prompt::new(match &args.prompt_file {
        Some(path) => {
            let is_shared = path == Path::new("-") && args.file == *path;
            ensure!(!is_shared, "the prompt and the answer cannot both come from standard input");
            plain_text(path)?
        }
        None => args.prompt.unwrap_or_default(),
    });
    let is_suspected = if args.jsonl {
        rows::scan(&args.file, args.channel, &prompt, &args.finish_reason)?
    } else {
        let mut is_suspected = false;
        for file in input::files(&args.file)? {
            let text = plain_text(&file)?;
            let is_cut = args.finish_reason == "length";
            let plain = || {
                vec![Passage {
                    title: None,
                    id: None,
                    channel: args.channel.into(),
                    text: text.clone(),
                    prompt: None,
                    is_cut,
                }]
            };
            if looks_like_rows(&text) {
                eprintln!("note: read as one text; to scan each row's text, add --jsonl");
            }
            let passages = saved::in_text(&text).unwrap_or_else(plain);
            ensure!(
                !passages.is_empty() || args.file.is_dir(),
                "{} holds no answer's text",
                file.display()
            );
            for passage in passages {
                let simulation = passage.simulate(&prompt);
                let title =
                    passage.title.map(|title| format!("{}: ", crate::table::printable(&title)));
                write!(
                    io::stdout(),
                    "{}{}",
                    title.unwrap_or_default(),
                    view::describe(&passage.text, &simulation)
                )?;
                is_suspected |= simulation.suspect_at().is_some();
            }
        }
        is_suspected
    };
    Ok(if is_suspected { Outcome::FaultFound } else { Outcome::Fine })
}

fn looks_like_rows(text: &str) -> bool {
    let first = text.lines().next().and_then(|line| serde_json::from_str(line).ok());
    first.is_some_and(|row: serde_json::Value| row["text"].is_string() && !row["id"].is_null())
}

/// Line ends are the editor's doing, not the model's.
fn plain_text(path: &Path) -> Result<String> {
    Ok(input::text(path)?.replace("\r\n", "\n"))
}
