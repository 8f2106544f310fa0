//! `scan --jsonl`: a row out for each row in, or for each text of a saved answer. A bad row costs only itself.

use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::ValueEnum;
use plumbline_guard::Prompt;
use plumbline_proxy::saved::{answers_in, answers_in_stream};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value};

use super::Channel;
use super::saved::passages;
use super::simulation::{Action, Simulation};
use crate::input::{self, Line};

#[derive(serde::Serialize)]
struct Output {
    id: Option<Box<RawValue>>,
    /// For a saved answer, which may have several.
    #[serde(skip_serializing_if = "Option::is_none")]
    channel: Option<&'static str>,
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
    let mut print = |id, channel, simulation: Result<Simulation>| {
        rows += 1;
        is_suspected |= simulation.as_ref().is_ok_and(|it| it.suspect_at().is_some());
        refused += usize::from(simulation.is_err());
        let output = Output { id, channel, result: Scanned::of(simulation) };
        anyhow::Ok(writeln!(stdout, "{}", serde_json::to_string(&output)?)?)
    };
    let mut stream = String::new();
    for file in input::files(path)? {
        for line in input::json_rows(&file)? {
            let line = match line {
                Ok(line)
                    if !stream.is_empty()
                        || line.text.starts_with("data:")
                        || line.text.starts_with("event:") =>
                {
                    stream.extend([&line.text, "\n"]);
                    continue;
                }
                Ok(line) => line,
                Err(error) if error.is::<io::Error>() => return Err(error),
                Err(error) => {
                    print(None, None, Err(error))?;
                    continue;
                }
            };
            let simulation = simulate(&line.text, channel, prompt, finish);
            let Some(answers) = simulation.is_err().then(|| answers_in(&line.text)).flatten()
            else {
                let place = || format!("{}, line {}", file.display(), line.number);
                print(id_of(&line), None, simulation.with_context(place))?;
                continue;
            };
            for it in passages(answers) {
                print(to_raw_value(&it.id).ok(), Some(it.channel.name()), Ok(it.simulate(prompt)))?;
            }
        }
    }
    if !stream.is_empty() {
        let answers = answers_in_stream(&stream)
            .with_context(|| format!("{} holds no answer", path.display()))?;
        for it in passages(answers) {
            print(None, Some(it.channel.name()), Ok(it.simulate(prompt)))?;
        }
    }
    ensure!(refused == 0, "{refused} of {rows} rows could not be scanned");
    Ok(is_suspected)
}

impl Scanned {
    fn of(simulation: Result<Simulation>) -> Self {
        match simulation {
            Ok(simulation) => Self::Read {
                suspect_at: simulation.suspect_at(),
                certain_at: simulation.certain_at(),
                delivered: simulation.delivered,
                held: simulation.held,
                waits_at: simulation.waits_at,
                proven_at: simulation.proven_at(),
                action: simulation.action(),
            },
            Err(error) => {
                eprintln!("error: {error:#}");
                Self::Refused { error: format!("{error:#}") }
            }
        }
    }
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
