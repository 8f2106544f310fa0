//! `plumbline replay`: is a later server worse than the first, on saved requests?

mod view;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use plumbline_config::BaseUrl;
use plumbline_proxy::replayed::Options;
use plumbline_proxy::saved::{NoRequest, SavedRequest};
use serde_json::json;
use tokio::sync::mpsc;

use super::Outcome;
use super::connection::{self, PrecisionArg};
use crate::input;

#[derive(clap::Args)]
#[command(
    after_help = "Exits with 0 if no later server is worse, 1 if one is, and 2 on bad input."
)]
pub struct Args {
    /// Requests as JSON lines, a JSON list, a batch file, an incident or a folder of them; `-` for standard input
    file: PathBuf,
    /// A server; give two or more, and first the one that the others are held to
    #[arg(long, required = true, value_name = "[NAME=]URL")]
    backend: Vec<String>,
    /// The model that they serve, as a Hugging Face id or a folder, to have the reference score each answer
    #[arg(long)]
    model: Option<String>,
    /// A running `plumbline reference` or trusted vLLM, in place of starting a reference; its key is
    /// read from $PLUMBLINE_REFERENCE_KEY
    #[arg(long, value_name = "URL", requires = "model")]
    reference: Option<BaseUrl>,
    /// The precision that the servers compute in, and so how far apart their logprobs may be [default: 8bit]
    #[arg(long, value_enum)]
    precision: Option<PrecisionArg>,
    /// How many requests each server has at once
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = clap::value_parser!(u16).range(1..=1024))]
    concurrency: u16,
    /// How long one answer may take before it counts as an error
    #[arg(long, value_name = "SECONDS", default_value_t = 600, value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// Also write the report as one self-contained page, which quotes requests and answers
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    connection: connection::Args,
}

/// The rows that gave no request.
#[derive(Default)]
struct Unsent {
    not_kept: u64,
    bad: u64,
}

pub fn run(args: Args) -> Result<Outcome> {
    ensure!(
        args.backend.len() > 1,
        "give --backend at least twice: first the server that the others are held to"
    );
    connection::ensure_folder("--html", args.html.as_deref())?;
    let mut configs = Vec::new();
    for flag in &args.backend {
        let mut config =
            args.connection.config(flag, args.model.as_deref(), args.reference.as_ref())?;
        config.backends.iter_mut().for_each(|it| it.precision = args.precision.map(Into::into));
        configs.push(config);
    }
    let files = input::files(&args.file)?;
    let bar = progress_bar(&files)?;

    let ((sender, mut receiver), own_bar) = (mpsc::channel(1), bar.clone());
    let reading = std::thread::spawn(move || read(&files, &sender, &own_bar));
    let requests = futures_util::stream::poll_fn(|context| receiver.poll_recv(context));
    let options = Options {
        concurrency: args.concurrency.into(),
        timeout: Duration::from_secs(args.timeout.into()),
    };
    let program = std::env::current_exe().context("cannot find the plumbline binary")?;
    let replaying = plumbline_proxy::replay(configs, &program, requests, &options, || bar.inc(1));
    let replayed = tokio::runtime::Runtime::new()?.block_on(replaying);
    bar.finish_and_clear();
    let mut report = replayed?;
    let unsent = reading.join().map_err(|_| anyhow!("cannot read {}", args.file.display()))??;
    let unsent_counts = [("not_kept", unsent.not_kept), ("bad_row", unsent.bad)];
    report.skipped.extend(unsent_counts.into_iter().filter(|(_, count)| *count > 0));

    let is_worse = report.comparisons.iter().any(|it| it.worse);
    let verdict = match (is_worse, report.answered) {
        (true, _) => "fail",
        (false, 0) => "inconclusive",
        (false, _) => "pass",
    };
    let mut json = json!({"verdict": verdict});
    json.as_object_mut()
        .into_iter()
        .zip(serde_json::to_value(&report)?.as_object())
        .for_each(|(all, rest)| all.extend(rest.clone()));
    let written = args.html.as_ref().map(|path| {
        std::fs::write(path, view::page(&report, verdict)?)
            .with_context(|| format!("cannot write {}", path.display()))
    });
    let printed = if args.json { format!("{json}\n") } else { view::describe(&report) };
    // A pipe that is closed must not pass a regression.
    std::io::stdout()
        .write_all(printed.as_bytes())
        .or_else(|error| if is_worse { Ok(()) } else { Err(error) })?;
    written.transpose()?;
    match (is_worse, report.replayed, report.answered) {
        (true, ..) => Ok(Outcome::FaultFound),
        (_, 0, _) => bail!("{} holds no request that can be replayed", args.file.display()),
        (_, _, 0) => bail!("the first server answered no request"),
        _ if unsent.bad > 0 => bail!("{} of the rows could not be read", unsent.bad),
        _ => Ok(Outcome::Fine),
    }
}

/// Files are read once to count their rows. A pipe can't be.
fn progress_bar(files: &[PathBuf]) -> Result<ProgressBar> {
    if !files.iter().all(|file| file.is_file()) {
        files.iter().filter(|it| *it != Path::new("-")).try_for_each(|it| {
            it.metadata().map(drop).with_context(|| format!("cannot read {}", it.display()))
        })?;
        return Ok(ProgressBar::no_length()
            .with_style(ProgressStyle::with_template("{spinner} {pos} requests")?));
    }
    let rows: Result<usize> = files.iter().map(|file| Ok(input::json_rows(file)?.count())).sum();
    Ok(ProgressBar::new(rows? as u64).with_style(ProgressStyle::with_template(
        "{wide_bar} {pos} of {len} requests, {eta} left",
    )?))
}

/// A bad row is reported, and costs only itself.
fn read(
    files: &[PathBuf],
    sender: &mpsc::Sender<SavedRequest>,
    bar: &ProgressBar,
) -> Result<Unsent> {
    let mut unsent = Unsent::default();
    for file in files {
        for row in input::json_rows(file)? {
            let error = match row.map(|row| (SavedRequest::read(&row.text), row.number)) {
                Ok((Ok(mut saved), number)) => {
                    saved.id.get_or_insert_with(|| format!("{}, line {number}", file.display()));
                    match sender.blocking_send(saved) {
                        Ok(()) => continue,
                        Err(_) => return Ok(unsent),
                    }
                }
                Ok((Err(NoRequest::NotKept), _)) => None,
                Ok((Err(NoRequest::Bad(why)), number)) => {
                    Some(anyhow!("{}, line {number}: {why}", file.display()))
                }
                Err(error) if error.is::<std::io::Error>() => return Err(error),
                Err(error) => Some(error),
            };
            *if error.is_some() { &mut unsent.bad } else { &mut unsent.not_kept } += 1;
            error.iter().for_each(|error| bar.suspend(|| eprintln!("error: {error:#}")));
            bar.inc(1);
        }
    }
    Ok(unsent)
}
