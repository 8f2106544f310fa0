//! A report as one page, without scripts or outside files, to attach to a bug report.

use minijinja::value::Serde;
use minijinja::{Environment, context};
use plumbline_verdict::report::{Checked, Report};
use serde::Serialize;

use super::text;

const PLOT_WIDTH: f64 = 720.0;
const PLOT_HEIGHT: f64 = 90.0;
/// A token this many tolerances out gets the deepest colour.
const DEEPEST: f64 = 6.0;

#[derive(Serialize)]
struct Plot {
    /// The error at the top edge, in nats.
    top: f64,
    tolerance_y: f64,
    bars: Vec<Bar>,
}

#[derive(Serialize)]
struct Bar {
    x: f64,
    y: f64,
    width: f64,
    height: f64,
    /// From 0, within the tolerance, to 1.
    heat: f64,
}

pub fn page(report: &Report) -> Result<String, minijinja::Error> {
    // One scale for all plots, so that they can be compared.
    let gaps = report.requests.iter().flat_map(|request| &request.tokens).map(|token| token.gap);
    let top = gaps.fold(report.tolerance * 2.0, f64::max).ceil();
    let plots: Vec<Plot> =
        report.requests.iter().map(|request| plot(request, top, report.tolerance)).collect();
    let headings: Vec<String> =
        report.findings.iter().map(|finding| text::heading(report, finding)).collect();
    let values = context! {
        report => Serde(report),
        plots => Serde(&plots),
        headings => Serde(&headings),
        verdict => text::verdict(report),
        standard => text::standard(report),
        extent => text::extent(report),
    };
    // The name's ending turns on escaping, for everything that the template prints.
    Environment::new().render_named_str("report.html", include_str!("report.html"), values)
}

fn plot(request: &Checked, top: f64, tolerance: f64) -> Plot {
    let round = |value: f64| (value * 100.0).round() / 100.0;
    let step = PLOT_WIDTH / request.tokens.len().max(32) as f64;
    let bars = request.tokens.iter().enumerate().map(|(at, token)| {
        let height = (token.gap / top * PLOT_HEIGHT).max(1.0);
        let excess = token.shortfall / tolerance - 1.0;
        let heat = if excess > 0.0 { 0.25 + 0.75 * (excess / DEEPEST).min(1.0) } else { 0.0 };
        Bar {
            x: round(at as f64 * step),
            y: round(PLOT_HEIGHT - height),
            width: round(step * 0.8),
            height: round(height),
            heat: round(heat),
        }
    });
    Plot { top, tolerance_y: round(PLOT_HEIGHT * (1.0 - tolerance / top)), bars: bars.collect() }
}
