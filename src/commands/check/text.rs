//! A report, for a terminal.

use plumbline_verdict::report::{Finding, Report, Stage, Verdict};
use serde_json::json;

use crate::commands::status;
use crate::table;

pub fn describe(report: &Report) -> String {
    let mut text = format!(
        "{}: {} ({}) against {}\n{}\n",
        verdict(report),
        report.backend,
        report.engine,
        standard(report),
        extent(report)
    );
    for (number, finding) in report.findings.iter().enumerate() {
        text += &format!("\n{}\n  {}\n", heading(report, finding), finding.summary);
        // The later stages usually only follow from the first.
        if number > 0 {
            continue;
        }
        if !finding.tokens.is_empty() {
            let mut rows = vec![["  ", "", "reference", "backend"].map(str::to_owned).to_vec()];
            rows.extend(finding.tokens.iter().map(|row| {
                vec![String::new(), row.at.clone(), row.reference.clone(), row.backend.clone()]
            }));
            text += &format!("\n{}", table::format(&rows));
        }
        text += &format!(
            "\n  Likely cause: {}\n  To reproduce: {}\n",
            finding.cause, finding.reproduce
        );
    }
    text += &status::protections("it behind `serve`", &json!(report.protections));
    if !report.notes.is_empty() {
        text.push('\n');
    }
    text.extend(report.notes.iter().map(|note| format!("Note: {note}\n")));
    // A backend's words reach this text, and must not drive the terminal.
    text.retain(|c| c == '\n' || !c.is_control());
    text
}

/// What it was compared with.
pub fn standard(report: &Report) -> String {
    match (report.model.as_str(), &report.baseline) {
        ("", None) => "the requests alone".to_owned(),
        ("", Some(baseline)) => format!("the baseline of {baseline}"),
        (model, None) => model.to_owned(),
        (model, Some(baseline)) => format!("{model}, and the baseline of {baseline}"),
    }
}

pub fn verdict(report: &Report) -> &'static str {
    match report.verdict {
        Verdict::Pass => "PASS",
        Verdict::Fail => "FAIL",
        Verdict::Inconclusive => "INCONCLUSIVE",
    }
}

/// How much was compared, and how closely.
pub fn extent(report: &Report) -> String {
    if report.model.is_empty() && report.baseline.is_none() {
        return format!("Requests: {}.", report.requests.len());
    }
    let tokens: usize = report.requests.iter().map(|request| request.tokens.len()).sum();
    let noise = match report.noise {
        Some(noise) if noise.is_finite() => {
            format!("the largest error in logits is {noise:.2} nats")
        }
        Some(_) => "the logits are NaN".to_owned(),
        None => "no logits were compared".to_owned(),
    };
    let scored = if report.model.is_empty() {
        String::new()
    } else {
        format!(" Answer tokens scored: {tokens}.")
    };
    let typical =
        report.typical_error.zip(report.typical_error_allowed).map(|(theirs, allowed)| {
            format!(" The typical error is {theirs:.2}, and rounding explains {allowed:.2}.")
        });
    format!(
        "Requests: {}.{scored} The tolerance is {:.2} nats; {noise}.{}",
        report.requests.len(),
        report.tolerance,
        typical.unwrap_or_default()
    )
}

pub fn heading(report: &Report, finding: &Finding) -> String {
    let stage = match finding.kind {
        Stage::Prompt => "Prompt",
        Stage::Broken => "Broken answers",
        Stage::Vision => "Vision embeddings",
        Stage::FirstToken => "First token",
        Stage::Loop => "Loop",
        Stage::Stop => "Stopping",
        _ => "Answer",
    };
    format!(
        "{stage}: {} of {} requests, shown on `{}`",
        finding.requests_affected,
        report.requests.len(),
        finding.request
    )
}
