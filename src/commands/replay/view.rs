//! A replay's report, for a terminal or as one page.

use minijinja::value::Serde;
use minijinja::{Environment, context};
use plumbline_proxy::replayed::{Comparison, Measure, Report};
use plumbline_verdict::paired::Estimate;

use crate::table::{self, printable};

/// With fewer requests than this, a rare fault may well be missed.
const FEW_REQUESTS: u64 = 100;
const EXAMPLES_PRINTED: usize = 3;
const COLUMN_WIDTH: usize = 52;
const LINES_PRINTED: usize = 6;

pub fn describe(report: &Report) -> String {
    let (mut text, first) = (format!("{}\n", extent(report)), &report.backends[0].name);
    for comparison in &report.comparisons {
        text += &format!(
            "\n{}\n\n{}",
            heading(report, comparison),
            table::format(&rows(report, comparison))
        );
        for example in comparison.examples.iter().take(EXAMPLES_PRINTED) {
            let [left, right] = [&example.first, &example.later].map(|it| wrap(it));
            let mut rows =
                vec![vec![String::new(), first.clone(), "|".into(), comparison.backend.clone()]];
            let cell = |lines: &[String], at: usize| lines.get(at).cloned().unwrap_or_default();
            rows.extend(
                (0..left.len().max(right.len()))
                    .map(|at| vec![String::new(), cell(&left, at), "|".into(), cell(&right, at)]),
            );
            text +=
                &format!("\n{}: {}\n{}", printable(&example.id), example.why, table::format(&rows));
        }
    }
    notes(report).iter().fold(text, |text, note| format!("{text}\n{}\n", printable(note)))
}

pub fn page(report: &Report, verdict: &str) -> Result<String, minijinja::Error> {
    let tables =
        Vec::from_iter(report.comparisons.iter().map(|it| (heading(report, it), rows(report, it))));
    let values = context! { report => Serde(report), tables => Serde(&tables), notes => Serde(&notes(report)), extent => extent(report), verdict };
    // The name's ending turns on escaping, for everything that the template prints.
    Environment::new().render_named_str("report.html", include_str!("report.html"), values)
}

fn extent(report: &Report) -> String {
    let servers =
        report.backends.iter().map(|it| format!("{} ({})", it.name, printable(&it.engine)));
    format!("{} requests were sent to {}.", report.replayed, Vec::from_iter(servers).join(" and "))
}

fn heading(report: &Report, comparison: &Comparison) -> String {
    let worse = Vec::from_iter(comparison.measures.iter().filter(|it| it.worse).map(|it| it.name));
    let (later, first) = (&comparison.backend, &report.backends[0].name);
    match worse.is_empty() {
        true => format!("{later} is not found worse than {first}."),
        false => format!("{later} is WORSE than {first}: {}.", worse.join(", ")),
    }
}

fn rows(report: &Report, comparison: &Comparison) -> Vec<Vec<String>> {
    let titles = [
        "MEASURE",
        "REQUESTS",
        &report.backends[0].name,
        &comparison.backend,
        "CHANGE (LOW TO HIGH)",
        "",
    ];
    let row = |measure: &Measure| {
        let figure = |value: f64| match measure.unit {
            "share" => format!("{:.1}%", 100.0 * value),
            "seconds" => format!("{value:.3} s"),
            _ => format!("{value:.0} bytes"),
        };
        let [first, later] =
            [measure.first, measure.later].map(|it| it.map_or("-".into(), |it| figure(it.value)));
        let change = measure.change.map_or("not measured".into(), |it| change(it, measure.unit));
        let verdict = if measure.worse { "WORSE" } else { "" };
        vec![
            measure.name.to_owned(),
            measure.requests.to_string(),
            first,
            later,
            change,
            verdict.to_owned(),
        ]
    };
    [titles.map(str::to_owned).to_vec()]
        .into_iter()
        .chain(comparison.measures.iter().map(row))
        .collect()
}

fn change(estimate: Estimate, unit: &str) -> String {
    let (number, word): (fn(f64) -> String, _) = match unit {
        "share" => (|it| format!("{:+.1}", 100.0 * it), "points"),
        "nats" => (|it| format!("{it:.2}"), "nats apart"),
        _ => (|it| format!("{it:.2}"), "times"),
    };
    let range = estimate
        .low
        .zip(estimate.high)
        .map(|(low, high)| format!("{} to {}", number(low), number(high)));
    format!("{} {word} ({})", number(estimate.value), range.unwrap_or("too few to tell".into()))
}

fn notes(report: &Report) -> Vec<String> {
    let skipped = report.skipped.iter().map(|(&reason, count)| {
        let why = match reason {
            "side_effects" => "they may have side effects",
            "needs_stored_response" => "they go on from a response that a server has stored",
            "not_kept" => {
                "they are incidents without their requests, which `incidents.keep_requests` keeps"
            }
            "other_route" => "they are not chats, completions, responses or messages",
            _ => "they can't be read",
        };
        format!("{count} were not sent: {why}.")
    });
    let few = (1..FEW_REQUESTS)
        .contains(&report.replayed)
        .then(|| "So few requests show only a gross difference.".into());
    skipped.chain(report.notes.iter().cloned()).chain(few).collect()
}

fn wrap(text: &str) -> Vec<String> {
    let chars: Vec<char> = printable(text).chars().collect();
    chars.chunks(COLUMN_WIDTH).take(LINES_PRINTED).map(String::from_iter).collect()
}
