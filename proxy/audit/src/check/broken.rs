//! The stage of a check that needs no model: are the backend's calls, JSON and text whole?

use futures_util::future::join_all;
use plumbline_fleet::backend::Backend;
use plumbline_protocol::defect::DefectKind;
use plumbline_protocol::json::RequestJson;
use plumbline_verdict::report::{Checked, Finding, Stage};

use super::{REPLAY_TOKENS, curl};
use crate::context::Audit;
use crate::exam::{Question, defects};

#[derive(Default)]
pub struct Inspected {
    pub finding: Option<Finding>,
    pub notes: Vec<String>,
    pub answered: Vec<Checked>,
}

pub async fn run(audit: &Audit, backend: &Backend, request: Option<&RequestJson>) -> Inspected {
    let (questions, max_tokens) = match request {
        Some(request) => (
            vec![Question { name: "request", request: request.clone() }],
            request.max_tokens().unwrap_or(REPLAY_TOKENS),
        ),
        None => (defects::questions(&audit.generation.name_at(backend)), defects::ANSWER_TOKENS),
    };
    let asking =
        questions.iter().map(|it| defects::inspect(audit, backend, &it.request, max_tokens));
    let (mut inspected, mut broken) = (Inspected::default(), Vec::new());
    for (question, result) in questions.iter().zip(join_all(asking).await) {
        match result {
            Ok((answer, defect)) => {
                broken.extend(defect.map(|defect| (question, defect)));
                let mut checked = Checked::default();
                checked.name = question.name.to_owned();
                checked.answer = answer.reasoning + &answer.content;
                inspected.answered.push(checked);
            }
            Err(why) => {
                inspected.notes.push(format!("`{}` was not answered: {why}", question.name))
            }
        }
    }
    // A model can get one call wrong by itself, but it is the server that leaves markup in the text.
    let is_servers = |kind| matches!(kind, DefectKind::LostCall | DefectKind::Markup);
    broken.sort_by_key(|(_, defect)| !is_servers(defect.kind));
    let Some(&(question, defect)) = broken.first() else { return inspected };
    if broken.len() == 1 && request.is_none() && !is_servers(defect.kind) {
        let (name, detail) = (question.name, defect.detail);
        inspected.notes.push(format!(
            "The answer to `{name}` is broken, which may be the model's doing: {detail}."
        ));
        return inspected;
    }
    let ((symptom, cause), mut finding) = (defect.kind.symptom_and_cause(), Finding::default());
    (finding.kind, finding.request) = (Stage::Broken, question.name.to_owned());
    finding.requests_affected = broken.len();
    finding.summary = format!("The answer is broken ({}): {}.", defect.kind.name(), defect.detail);
    finding.cause = format!("Where {symptom}, {cause}");
    finding.reproduce = curl(backend, &question.request);
    inspected.finding = Some(finding);
    inspected
}
