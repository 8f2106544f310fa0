//! `plumbline status`: a running proxy, as a person reads it.

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::Value;

use super::Outcome;
use crate::{http, table};

pub const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Args {
    /// The proxy's admin listener
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:9090")]
    pub admin: String,
    /// Print the JSON of /status
    #[arg(long)]
    pub json: bool,
}

pub fn run(args: Args) -> Result<Outcome> {
    let status = fetch(&args.admin)?;
    let text = if args.json { format!("{status}\n") } else { describe(&status) };
    std::io::stdout().write_all(text.as_bytes())?;
    Ok(Outcome::Fine)
}

/// `admin` is a port, an address or a URL.
pub fn base_url(admin: &str) -> String {
    match admin.trim_end_matches('/') {
        port if port.parse::<u16>().is_ok() => format!("http://127.0.0.1:{port}"),
        url if url.contains("://") => url.to_owned(),
        address => format!("http://{address}"),
    }
}

pub fn fetch(admin: &str) -> Result<Value> {
    let base = base_url(admin);
    let get = || -> Result<Value> {
        let response = http::agent(TIMEOUT).get(format!("{base}/status")).call()?;
        let status = http::json(response)?;
        anyhow::ensure!(status["backends"].is_array(), "something else answers there");
        Ok(status)
    };
    get().with_context(|| format!("no Plumbline admin listener at {base}"))
}

/// A value that is safe to show on a terminal.
pub fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.chars().filter(|c| !c.is_control()).collect(),
        Value::Null => "-".to_owned(),
        other => other.to_string(),
    }
}

pub fn describe(status: &Value) -> String {
    let readiness =
        if status["ready"] == true { "ready" } else { "NOT READY: no serving backend is healthy" };
    let heading = format!(
        "Plumbline {}, mode {}, {readiness}\nmodel {}, reference {}\n\n",
        text(&status["version"]),
        text(&status["mode"]),
        text(&status["model"]),
        text(&status["reference"]),
    );
    let backends = || status["backends"].as_array().into_iter().flatten();
    let cells: Vec<_> = backends().map(cells).collect();
    let titles = cells.first().into_iter().flatten().map(|(title, _)| (*title).to_owned());
    let mut rows = vec![titles.collect()];
    rows.extend(
        cells.iter().map(|row| row.iter().map(|(_, cell)| cell.clone()).collect::<Vec<_>>()),
    );
    let mut notes = String::new();
    for backend in backends().filter(|it| it["verdict"].is_string()) {
        let [name, verdict, since, why] =
            ["name", "verdict", "since", "explanation"].map(|key| text(&backend[key]));
        notes += &format!("\n{name} is {verdict} since {since}: {why}");
        if backend["convictions"] != 0 {
            notes += &format!(" (convictions so far: {})", text(&backend["convictions"]));
        }
    }
    notes += if notes.is_empty() { "" } else { "\n" };
    for backend in backends() {
        let [name, reason, order] = ["name", "ejected_for", "order"].map(|key| text(&backend[key]));
        if backend["state"] == "ejected" {
            notes += &format!("\n{name} is ejected for: {reason}\n");
        } else if backend["ejected_for"].is_string() && status["mode"] != "guard" {
            notes += &format!("\nIn guard mode {name} would be ejected for: {reason}\n");
        }
        for warning in backend["systematic"].as_array().into_iter().flatten() {
            notes += &format!("\nOn {name}, {}\n", text(warning));
        }
        if backend["order"].is_string() {
            notes += &format!("\n{name} is under the order to {order}, until it is re-admitted\n");
        }
    }
    for backend in backends() {
        notes += &protections(&text(&backend["name"]), &backend["protections"]);
    }
    if let Some(problem) = orders_problem(status) {
        notes += &format!("\n{problem}");
    }
    if status["reload_refused_at"].is_string() {
        let time = text(&status["reload_refused_at"]);
        notes += &format!(
            "\nA reload was refused at {time}, and the log says why. The old configuration is in force.\n"
        );
    }
    if status["reference_problem"].is_string() {
        notes += &format!("\nNo logits are compared: {}.\n", text(&status["reference_problem"]));
    }
    if status["reference_doubted"] == true {
        notes += "\nThe reference disagrees with every backend: suspect it, or the model's source and revision.\n";
    }
    let rollout = &status["rollout"];
    if rollout.is_object() {
        notes += &format!("\n{}\n{}", rollout_summary(rollout), comparison(rollout));
    }
    heading + &table::format(&rows) + &notes
}

/// One backend's row, with each column's title.
fn cells(backend: &Value) -> Vec<(&'static str, String)> {
    let number = |pointer: &str| backend.pointer(pointer).and_then(Value::as_u64).unwrap_or(0);
    let share = |part: u64, whole: u64| format!("{part} of {}", whole.max(part));
    let of = |part, whole| share(number(part), number(whole));
    let broken = backend["broken"].as_object().into_iter().flat_map(|kinds| kinds.values());
    let attempts = number("/attempts");
    vec![
        ("BACKEND", text(&backend["name"])),
        ("ROLE", text(&backend["role"])),
        ("STATE", text(&backend["state"])),
        ("VERDICT", text(&backend["verdict"])),
        ("SERVER", text(&backend["dialect"])),
        ("IN FLIGHT", text(&backend["in_flight"])),
        ("ANSWERS", text(&backend["answers"])),
        ("LOOPS", share(number("/loops"), attempts)),
        ("FAILURES", share(number("/failures"), attempts)),
        ("TOOK OVER", share(number("/takeovers"), attempts)),
        ("WRONG PROMPTS", of("/prompt_mismatches", "/prompt_checks")),
        ("WRONG LOGITS", of("/first_token/mismatches", "/first_token/checks")),
        ("WRONG ANSWERS", of("/answer/mismatches", "/answer/checks")),
        ("BROKEN", share(broken.filter_map(Value::as_u64).sum(), number("/inspected"))),
    ]
}

/// A paragraph on what protects the backend `name`. Empty if nothing is known.
pub fn protections(name: &str, list: &Value) -> String {
    let row = |it: &Value| {
        let state = if it["on"] == true { "on" } else { "OFF" };
        vec![String::new(), text(&it["name"]), state.to_owned(), text(&it["why"])]
    };
    let rows: Vec<_> = list.as_array().into_iter().flatten().map(row).collect();
    if rows.is_empty() {
        String::new()
    } else {
        format!("\nWhat protects {name}:\n{}", table::format(&rows))
    }
}

/// What is wrong with the file of the operator's orders, as a line.
pub fn orders_problem(status: &Value) -> Option<String> {
    let error = &status["orders"]["error"];
    error.is_string().then(|| format!("ORDERS NOT SAVED: {}\n", text(error)))
}

pub fn rollout_summary(rollout: &Value) -> String {
    let field = |key: &str| text(&rollout[key]);
    let mut lines =
        format!("The rollout of {} is {}", field("canary"), field("state").replace('_', " "));
    if rollout["state"] == "running" {
        let (step, steps, share) = (field("step"), field("steps"), percent(&rollout["share"], 1));
        let awaited = rollout["waiting_for"].as_array().into_iter().flatten();
        let awaited = awaited.map(text).collect::<Vec<_>>().join(", ");
        lines += &format!(": step {step} of {steps}, with {share} of the requests\n");
        if rollout["paused"].is_string() {
            lines += &format!("Paused: {}\n", field("paused"));
        } else if !awaited.is_empty() {
            lines += &format!("Waiting for: {awaited}\n");
        }
    } else {
        lines += &format!(" since {}: {}\n", field("since"), field("reason"));
    }
    if rollout["saved"] == false {
        lines += "NOT SAVED: that takes a state_dir that can be read and written\n";
    }
    lines
}

fn comparison(rollout: &Value) -> String {
    let titles = ["MEASURE", "CANARY", "STABLE", "TO PROMOTION", "TO ROLLBACK"];
    let mut rows = vec![titles.map(str::to_owned).to_vec()];
    for (name, measure) in rollout["measures"].as_object().into_iter().flatten() {
        let rate = |group: &Value| match group["rate"] {
            Value::Null => "no data".to_owned(),
            _ => format!("{} of {}", percent(&group["rate"], 1), text(&group["samples"])),
        };
        let mut row = vec![text(&name.as_str().into())];
        row.extend(["canary", "stable"].map(|group| rate(&measure[group])));
        row.extend(
            ["promotion", "rollback"].map(|toward| percent(&measure["evidence"][toward], 0)),
        );
        rows.push(row);
    }
    table::format(&rows)
}

fn percent(share: &Value, decimals: usize) -> String {
    format!("{:.decimals$}%", 100.0 * share.as_f64().unwrap_or(0.0))
}
