//! Keeps the tables in docs/metrics.md true. `UPDATE=1 cargo test` writes them anew.

use std::fmt::Write;
use std::{env, fs};

use crate::Metrics;
use crate::family::{Definition, Values};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/metrics.md");
const MARKER: &str = "<!-- The rest is generated from proxy/metrics/src/catalog/mod.rs. -->\n";

#[test]
fn the_manual_lists_every_metric() {
    let page = fs::read_to_string(PAGE).unwrap();
    let mut fresh = page.split_once(MARKER).unwrap().0.to_owned() + MARKER;
    for (heading, metrics) in Metrics::new().unwrap().sections() {
        write!(fresh, "\n### {heading}\n\n| metric | type | labels | |\n|---|---|---|---|\n")
            .unwrap();
        fresh.extend(metrics.into_iter().map(|(kind, definition)| row(kind, definition)));
    }
    if env::var_os("UPDATE").is_some() {
        return fs::write(PAGE, fresh).unwrap();
    }
    assert!(page == fresh, "docs/metrics.md is stale: run this test with UPDATE=1");
}

fn row(kind: &str, Definition { name, help, labels, .. }: &Definition) -> String {
    let kind = if kind == "Total" { "counter".into() } else { kind.to_lowercase() };
    let labels: Vec<String> = (labels.iter())
        .map(|(label, values)| match values {
            Values::OneOf(values) | Values::Rarely(values) => {
                format!("`{label}`: {}", values.join(", "))
            }
            Values::Backend | Values::Text => format!("`{label}`"),
        })
        .collect();
    format!("| `{name}` | {kind} | {} | {} |\n", labels.join("<br>"), help.trim())
}
