//! What one incident's page shows.

use http::StatusCode;
use http::request::Parts;
use plumbline_audit::incidents::Incident;
use plumbline_net::body::ApiError;
use serde_json::{Value, json};

use super::marks;
use crate::admin::incidents::{self, Query};
use crate::state::App;

/// A longer answer's tokens share bars, each as high as its highest.
const MAX_BARS: usize = 240;
/// Of a request, a page shows so much.
const REQUEST_BYTES: usize = 256 << 10;
/// What a bug report may say. The rest is the operator's own business.
const PUBLIC_FACTS: [&str; 5] = ["Kind", "Engine", "Model", "Model revision", "Route"];

pub async fn view(app: &App, request: &Parts, id: &str, query: &Query) -> Result<Value, ApiError> {
    let (incident, refusal) = incidents::find(app, request, id).await?;
    let quotes_text = query.contains_key("quote") && incident.has_text();
    let mut view = tokio::task::spawn_blocking(move || describe(&incident, quotes_text))
        .await
        .unwrap_or_default();
    view["may_sign_in"] = refusal
        .is_some_and(|it| it.status == StatusCode::UNAUTHORIZED || it.code == "from_a_page")
        .into();
    Ok(view)
}

pub fn describe(incident: &Incident, quotes_text: bool) -> Value {
    let answers = incident.answers.iter().enumerate().map(|(at, answer)| {
        let text = answer.text.as_ref();
        json!({
            "backend": answer.backend,
            "engine": answer.engine,
            "finish": answer.finish,
            "steered": answer.steered,
            "goes_on": answer.handed.is_some(),
            "shortened": text.is_some_and(|it| it.shortened),
            "passages": text.map(|it| if at == 0 { marks::written(incident, it) } else { marks::plain(it) }),
        })
    });
    let of_answers =
        incident.answers.iter().filter_map(|it| Some((it.backend.clone(), it.scores.as_ref()?)));
    let questions = incident.exam.iter().filter_map(|exam| exam["questions"].as_array()).flatten();
    let of_questions = questions.map(|it| (format!("Question {}", it["name"]), &it["scores"]));
    let scored = incident
        .scores
        .iter()
        .map(|it| (incident.backend.clone(), it))
        .chain(of_answers)
        .chain(of_questions);
    let request = incident.request.as_ref().map(|it| it.get());
    json!({
        "id": incident.id,
        "kind": incident.kind,
        "reason": incident.reason,
        "backend": incident.backend,
        "decision": incident.decision,
        "facts": incident.facts(),
        "findings": incident.findings(),
        "answers": Vec::from_iter(answers),
        "delivered": incident.delivered.as_ref().map(|it| marks::delivered(incident, it)),
        "plots": plots(scored.collect()),
        "request": request.map(|it| &it[..it.floor_char_boundary(REQUEST_BYTES)]),
        "has_text": incident.has_text(),
        "left_out": incident.left_out,
        "quotes_text": quotes_text,
        "report": bug_report(incident, quotes_text),
    })
}

/// All on one scale.
fn plots(scored: Vec<(String, &Value)>) -> Vec<Value> {
    let gaps = |scores: &Value| {
        Vec::from_iter(
            scores["answer"]["gaps"]
                .as_array()
                .into_iter()
                .flatten()
                .map(|it| it.as_f64().unwrap_or(0.0)),
        )
    };
    let tolerance = |scores: &Value| scores["tolerance"].as_f64().unwrap_or(0.0);
    let heights = scored
        .iter()
        .flat_map(|(_, scores)| gaps(scores).into_iter().chain([2.0 * tolerance(scores)]));
    let top = heights.fold(1.0, f64::max).ceil();
    let plot = |(title, scores): (String, &Value)| {
        let gaps = Some(gaps(scores)).filter(|gaps| !gaps.is_empty())?;
        let bars = gaps
            .chunks(gaps.len().div_ceil(MAX_BARS))
            .map(|it| it.iter().copied().fold(0.0, f64::max));
        Some(
            json!({"title": title, "top": top, "tolerance": tolerance(scores), "tokens": gaps.len(), "bars": Vec::from_iter(bars)}),
        )
    };
    scored.into_iter().filter_map(plot).collect()
}

/// In Markdown, for the server's makers.
fn bug_report(incident: &Incident, quotes_text: bool) -> String {
    let facts = incident.facts().into_iter().filter(|(name, _)| PUBLIC_FACTS.contains(name));
    let mut text =
        format!("### {} ({}) on {}\n\n", incident.kind, incident.reason, incident.engine);
    text.extend(facts.map(|(name, value)| format!("- {name}: {value}\n")));
    let name =
        |it: &str| if it == incident.backend { "the server" } else { "another server" }.to_owned();
    text += "\n### What was seen\n\n";
    text.extend(incident.findings_naming(name).iter().map(|line| format!("- {line}\n")));
    let model = incident.model.as_deref().unwrap_or("MODEL");
    if incident.is_of_an_exam() {
        text += &format!(
            "\n### To reproduce\n\n{}",
            fenced(&format!("plumbline check --model {model} --backend URL"))
        );
    }
    if let Some(request) = incident.request.as_ref().filter(|_| quotes_text) {
        text += &format!(
            "\n### The request, for `POST {}`\n\n{}",
            incident.route.as_deref().unwrap_or("/v1/chat/completions"),
            fenced(request.get())
        );
    }
    for answer in incident.answers.iter().filter(|_| quotes_text) {
        for (passage, written) in
            answer.text.iter().flat_map(|it| it.passages()).filter(|(_, it)| !it.is_empty())
        {
            let passage = passage.split(' ').next().unwrap_or_default();
            text += &format!(
                "\n### The {passage} from {}\n\n{}",
                name(&answer.backend),
                fenced(written)
            );
        }
    }
    text + &format!("\nFound by Plumbline {}.\n", env!("CARGO_PKG_VERSION"))
}

/// No run of backticks in `text` can end the block.
fn fenced(text: &str) -> String {
    let fence = "`".repeat(text.split(|c| c != '`').map(str::len).max().unwrap_or(0).max(2) + 1);
    format!("{fence}\n{text}\n{fence}\n")
}
