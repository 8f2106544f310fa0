//! `check --request`: a saved request of any API, or an incident.

use std::path::Path;
use std::time::Duration;

use plumbline_fleet::protection;
use plumbline_net::error::Error;
use plumbline_protocol::json::RequestJson;
use plumbline_protocol::request::Resume;
use plumbline_protocol::saved::{NoRequest, SavedRequest};
use plumbline_verdict::report::{Checked, Finding, Report, Stage, Verdict};

use crate::curl::curl_to;
use crate::incidents::Incident;
use crate::replay;
use crate::replay::server::Server;
use crate::scoring::WRONG_SCORE;

const TIMEOUT: Duration = Duration::from_secs(1800);

/// `None` for an exam's incident, which the fixed requests replay.
pub fn read(json: &str) -> Result<Option<SavedRequest>, String> {
    let is_incident = RequestJson::parse(json.to_owned().into())
        .is_some_and(|it| it.raw("kind").is_some() && it.raw("messages").is_none());
    let incident = is_incident.then(|| Incident::parse(json.as_bytes())).transpose()?;
    let mut saved = match (SavedRequest::read(json), incident) {
        (Ok(saved), _) => saved,
        (Err(NoRequest::Bad(why)), _) => return Err(why.replacen("it ", "the request ", 1)),
        (_, Some(incident)) if incident.is_of_an_exam() => return Ok(None),
        (_, Some(Incident { left_out: Some(why), .. })) => return Err(format!("the incident holds no request. {why}")),
        _ => return Err("the incident holds no request: set incidents.keep_requests = true to keep them. A recording is never kept".into()),
    };
    match replay::prepare(&mut saved) {
        Ok(()) => Ok(Some(saved)),
        Err("side_effects") => {
            Err("the request may have side effects, so it is not sent again".into())
        }
        Err("needs_stored_response") => {
            Err("the request goes on from a response that a server has stored".into())
        }
        Err(_) => Err(format!("the request is not one that Plumbline guards on {:?}", saved.route)),
    }
}

/// In chat's words, if those mean the same.
pub fn as_chat(saved: &SavedRequest) -> Option<RequestJson> {
    saved.parse().filter(|it| it.info.resume == Resume::AsChat).map(|it| it.chat)
}

/// For when there is no canonical prompt to walk the stages with. It finds what `serve` would.
pub async fn check_as_it_came(
    server: Server,
    mut saved: SavedRequest,
    program: &Path,
) -> Result<Report, Error> {
    let (audit, backend, mut report) = (&server.audit, server.backend(), Report::default());
    if !saved.body.uses("model") {
        saved.body.set("model", audit.generation.name_at(backend));
    }
    let exchange =
        server.exchange(&saved).await.ok_or(Error("the request can't be read".into()))?;
    let replayed = audit.with_reference(program, server.answer(exchange, TIMEOUT)).await;
    let mut find = |kind, summary: String, cause: &str| {
        let mut finding = Finding::default();
        (finding.kind, finding.request, finding.requests_affected) = (kind, "request".into(), 1);
        (finding.summary, finding.cause) = (summary, cause.to_owned());
        finding.reproduce = curl_to(backend, &saved.route, &saved.body);
        report.findings.push(finding);
    };
    let score = replayed.assessment.as_ref().map(|it| it.score());
    if score >= Some(WRONG_SCORE) {
        let summary = "The answer has tokens that the request's sampler could not have chosen.";
        find(
            Stage::Answer,
            summary.into(),
            "`check` without --request tells wrong weights from a wrong sampler.",
        );
    }
    // Models loop too, and a list that only looks like a loop ends.
    let is_models = replayed.assessment.as_ref().is_some_and(|it| it.is_clean());
    match replayed.finding {
        Some(it)
            if it.kind == "loop"
                && !is_models
                && !["none", "ask"].contains(&&*it.decision.action) =>
        {
            find(
                Stage::Loop,
                format!("The answer loops ({}).", it.reason),
                "With --model, the reference tells whether the model would have too.",
            );
        }
        Some(it) if replayed.attempt.is_broken => {
            let defect = plumbline_protocol::defect::DefectKind::ALL
                .into_iter()
                .find(|kind| kind.name() == it.reason);
            let cause = defect
                .map(|kind| kind.symptom_and_cause())
                .map(|(symptom, cause)| format!("Where {symptom}, {cause}"));
            find(
                Stage::Broken,
                format!("The answer is broken ({}).", it.reason),
                &cause.unwrap_or_default(),
            );
        }
        _ => {}
    }
    report.verdict = match (report.findings.is_empty(), &replayed.error) {
        (false, _) => Verdict::Fail,
        (true, None) => Verdict::Pass,
        (true, Some(_)) => Verdict::Inconclusive,
    };
    report.notes.extend(replayed.error.map(|why| format!("`request` was not answered: {why}")));
    if score.is_none() {
        report
            .notes
            .push("Prompts and logits were not compared, only loops and broken answers.".into());
    }
    let mut checked = Checked::default();
    (checked.name, checked.score) = ("request".into(), score);
    checked.answer =
        replayed.part.map(|it| it.answer.reasoning + &it.answer.content).unwrap_or_default();
    report.requests.push(checked);
    report.model =
        audit.config().model.as_ref().map(|model| model.source.clone()).unwrap_or_default();
    (report.backend, report.engine) =
        (backend.config.url.to_string(), backend.profile().engine.clone());
    report.protections = protection::all(&audit.generation, backend, audit.reference.problem());
    Ok(report)
}
