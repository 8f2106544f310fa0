//! `plumbline status`: a running proxy, as a person reads it.

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::Value;

use super::Outcome;
use crate::{http, table};

#[derive(clap::Args)]
pub struct Args {
    /// The proxy's admin listener
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:9090")]
    admin: String,
    /// Print the JSON of /status
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<Outcome> {
    let status = fetch(&args.admin)?;
    let text = if args.json { format!("{status}\n") } else { describe(&status) };
    std::io::stdout().write_all(text.as_bytes())?;
    Ok(Outcome::Fine)
}

/// `admin` is a port, an address or a URL.
pub fn fetch(admin: &str) -> Result<Value> {
    let base = match admin.trim_end_matches('/') {
        port if port.parse::<u16>().is_ok() => format!("http://127.0.0.1:{port}"),
        url if url.contains("://") => url.to_owned(),
        address => format!("http://{address}"),
    };
    let get = || -> Result<Value> {
        let response = http::agent(Duration::from_secs(5)).get(format!("{base}/status")).call()?;
        let status = http::json(response)?;
        anyhow::ensure!(status["backends"].is_array(), "something else answers there");
        Ok(status)
    };
    get().with_context(|| format!("no Plumbline admin listener at {base}"))
}

pub fn describe(status: &Value) -> String {
    let text = |value: &Value| match value {
        Value::String(text) => text.chars().filter(|c| !c.is_control()).collect(),
        Value::Null => "-".to_owned(),
        other => other.to_string(),
    };
    let readiness =
        if status["ready"] == true { "ready" } else { "NOT READY: no serving backend is up" };
    let heading = format!(
        "Plumbline {}, mode {}, {readiness}\nmodel {}, reference {}\n\n",
        text(&status["version"]),
        text(&status["mode"]),
        text(&status["model"]),
        text(&status["reference"]),
    );
    let columns = [
        ("BACKEND", "name"),
        ("ROLE", "role"),
        ("STATE", "state"),
        ("SERVER", "dialect"),
        ("ANSWERS", "answers"),
        ("LOOPS", "loops"),
        ("FAILURES", "failures"),
        ("TOOK OVER", "takeovers"),
        ("WRONG PROMPTS", "prompt_mismatches"),
    ];
    let mut rows = vec![columns.map(|(title, _)| title.to_owned()).to_vec()];
    let checks = [("WRONG LOGITS", "first_token"), ("WRONG ANSWERS", "answer")];
    rows[0].extend(checks.map(|(title, _)| title.to_owned()));
    for backend in status["backends"].as_array().into_iter().flatten() {
        let mut row = columns.map(|(_, key)| text(&backend[key])).to_vec();
        let tally =
            |check: &Value| format!("{} of {}", text(&check["mismatches"]), text(&check["checks"]));
        row.extend(checks.map(|(_, key)| tally(&backend[key])));
        rows.push(row);
    }
    let mut notes = String::new();
    for backend in status["backends"].as_array().into_iter().flatten() {
        if backend["state"] == "ejected" {
            notes += &format!(
                "\n{} is ejected for: {}\n",
                text(&backend["name"]),
                text(&backend["ejected_for"])
            );
        }
    }
    if status["reference_doubted"] == true {
        notes += "\nThe reference disagrees with every backend: suspect it, or the model's source and revision.\n";
    }
    heading + &table::format(&rows) + &notes
}
