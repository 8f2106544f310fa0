//! `scan --jsonl`: one row out for each row in, so that a bad row costs only itself.

use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::ValueEnum;
use plumbline_guard::Prompt;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::Channel;
use super::simulation::{Action, Simulation};
use crate::input::{self, Line};

#[derive(serde::Serialize)]
struct Output {
    id: Option<Box<RawValue>>,
    #[serde(flatten)]
    result: Scanned,
}

#[derive(serde::Serialize)]
#[serde(untagged)]
enum Scanned {
    Read {
        suspect_at: Option<usize>,
        certain_at: Option<usize>,
        delivered: usize,
        held: usize,
        waits_at: Option<usize>,
        proven_at: Option<usize>,
        action: Action,
    },
    Refused {
        error: String,
    },
}

/// Scans every row, with `channel`, `prompt` and `finish` for those that name none. Tells whether
/// any was suspected.
pub fn scan(path: &Path, channel: Channel, prompt: &Prompt, finish: &str) -> Result<bool> {
    let mut stdout = io::stdout().lock();
    let (mut rows, mut refused, mut is_suspected) = (0, 0, false);
    for line in input::lines(path)? {
        let id = line.as_ref().ok().and_then(id_of);
        let simulation = match line {
            Ok(line) => simulate(&line.text, channel, prompt, finish)
                .with_context(|| format!("{}, line {}", path.display(), line.number)),
            Err(error) if error.is::<io::Error>() => return Err(error),
            Err(error) => Err(error),
        };
        rows += 1;
        let result = match simulation {
            Ok(simulation) => {
                let (suspect_at, certain_at) = (simulation.suspect_at(), simulation.certain_at());
                is_suspected |= suspect_at.is_some();
                Scanned::Read {
                    suspect_at,
                    certain_at,
                    delivered: simulation.delivered,
                    held: simulation.held,
                    waits_at: simulation.waits_at,
                    proven_at: simulation.proven_at(),
                    action: simulation.action(),
                }
            }
            Err(error) => {
                refused += 1;
                eprintln!("error: {error:#}");
                Scanned::Refused { error: format!("{error:#}") }
            }
        };
        writeln!(stdout, "{}", serde_json::to_string(&Output { id, result })?)?;
    }
    ensure!(refused == 0, "{refused} of {rows} rows could not be scanned");
    Ok(is_suspected)
}

/// The id as it was written, so that a long number keeps all its digits.
fn id_of(line: &Line) -> Option<Box<RawValue>> {
    #[derive(serde::Deserialize)]
    struct Identified {
        id: Box<RawValue>,
    }
    serde_json::from_str(&line.text).ok().map(|Identified { id }| id)
}

fn simulate(line: &str, channel: Channel, prompt: &Prompt, finish: &str) -> Result<Simulation> {
    let row = serde_json::from_str(line).map_err(|error| {
        // The parser saw one line only, so its own line number would mislead.
        anyhow!("not JSON: {}", error.to_string().replace("at line 1 column", "at column"))
    })?;
    let Value::Object(row) = row else { bail!("a row must be an object with `id` and `text`") };
    let text = string(&row, "text")?.context("`text` is missing")?;
    let prompt = string(&row, "prompt")?.map_or(prompt.clone(), |text| Prompt::new(text.into()));
    let channel = match string(&row, "channel")? {
        Some(name) => Channel::from_str(name, false).map_err(|_| {
            anyhow!("`channel` must be content, reasoning or tool_arguments, not {name:?}")
        })?,
        None => channel,
    };
    let is_cut = row.get("finish_reason").and_then(Value::as_str).unwrap_or(finish) == "length";
    Ok(Simulation::of(text, channel.into(), prompt, is_cut))
}

fn string<'a>(row: &'a Map<String, Value>, key: &str) -> Result<Option<&'a str>> {
    match row.get(key) {
        None | Some(Value::Null) => Ok(None),
        Some(Value::String(text)) => Ok(Some(text)),
        Some(_) => bail!("`{key}` must be a string"),
    }
}
