//! Is this backend faithful? Walks the stages of an answer in order, with no proxy running.

mod findings;
mod logits;
mod prompt;
mod trial;

use std::path::Path;

use futures_util::future::join_all;
use plumbline_config::Config;
use plumbline_verdict::Tolerance;
use plumbline_verdict::report::{Report, Stage, Verdict};
use serde_json::value::RawValue;

use crate::backend::{self, Backend};
use crate::canonical::Model;
use crate::chat::ChatRequest;
use crate::court::{self, Question};
use crate::shared::{Error, Shared};
use crate::{incidents, shadow};
use trial::Trial;

/// Enough to see a slow drift begin, and few enough for a server on a CPU.
const ANSWER_TOKENS: u64 = 64;
/// For a user's request that sets no limit.
const REPLAY_TOKENS: u64 = 1024;

/// One check's surroundings.
#[derive(Clone, Copy)]
struct Bench<'a> {
    shared: &'a Shared,
    model: &'a Model,
    backend: &'a Backend,
}

/// Checks the first backend of `config` against its model.
///
/// `request` is the JSON of a chat request or of an incident file; without it, a fixed set of
/// requests is used. `program` is the `plumbline` binary, which is run for the reference unless
/// `shadow.url` names one.
pub async fn check(config: Config, program: &Path, request: Option<&str>) -> Result<Report, Error> {
    config.validate().map_err(Error::from_cause)?;
    let request = request.map(read_request).transpose().map_err(Error)?;
    let shared = &Shared::new(config).await?;
    let model = shared.model.as_ref().ok_or(Error("a check needs a model".into()))?;
    let backend = shared.fleet.home();
    if let Err(error) = backend.check().await {
        return Err(Error(format!("the backend at {} is not up: {error}", backend.config.url)));
    }
    backend::identify(backend).await;

    let reference = &shared.shadow.reference;
    let keep_reference_up = async {
        match &shared.config.shadow.url {
            Some(url) => reference.watch(url).await,
            None => drop(shadow::run_once(&shared.shadow, &shared.config, program, &[]).await),
        }
        reference.give_up();
        std::future::pending().await
    };
    tokio::select! {
        report = run(Bench { shared, model, backend }, request) => Ok(report),
        never = keep_reference_up => never,
    }
}

async fn run(bench: Bench<'_>, request: Option<ChatRequest>) -> Report {
    let Bench { shared, backend, .. } = bench;
    let name = shared.name_at(backend);
    let (questions, max_tokens) = match request {
        Some(mut request) => {
            if !request.uses("model") {
                request.set("model", &name);
            }
            let max_tokens = request.max_tokens().unwrap_or(REPLAY_TOKENS);
            (vec![Question { name: "request", request }], max_tokens)
        }
        None => (
            court::questions(&name).into_iter().chain([court::captioned_images(&name)]).collect(),
            ANSWER_TOKENS,
        ),
    };

    let mut report = Report::default();
    let mut trials = Vec::new();
    for result in
        join_all(questions.into_iter().map(|question| Trial::run(bench, question, max_tokens)))
            .await
    {
        match result {
            Ok(trial) => trials.push(trial),
            Err(note) => report.notes.extend(note),
        }
    }
    let asked = trials.len() + report.notes.len();
    report.findings = findings::of(bench, &trials);
    let is_about_logits = |kind| matches!(kind, Stage::FirstToken | Stage::Answer);
    if let Some(finding) = report.findings.iter_mut().find(|finding| is_about_logits(finding.kind))
        && let Some(trial) =
            trials.iter().find(|trial| trial.name == finding.request && trial.prompt.media > 0)
        && let Some(conclusion) = logits::without_images(bench, trial).await
    {
        finding.cause = conclusion;
    }
    for note in trials.iter().flat_map(Trial::notes) {
        if !report.notes.contains(&note) {
            report.notes.push(note);
        }
    }

    let judgements = || trials.iter().filter_map(|trial| trial.judgement.as_ref().ok());
    let answers_judged = judgements().filter(|judgement| judgement.answer.is_ok()).count();
    report.verdict = match (report.findings.is_empty(), answers_judged * 2 > asked) {
        (false, _) => Verdict::Fail,
        (true, true) => Verdict::Pass,
        (true, false) => Verdict::Inconclusive,
    };
    let declared = backend.tolerance().unwrap_or(Tolerance::BITS_16);
    report.tolerance = judgements().next().map_or(declared, |judgement| judgement.tolerance).get();
    report.noise = trials.iter().filter_map(Trial::noise).reduce(f64::max);
    report.model =
        shared.config.model.as_ref().map(|model| model.source.clone()).unwrap_or_default();
    report.model_revision = shared.model_revision().map(str::to_owned);
    report.backend = backend.config.url.to_string();
    report.engine = backend.profile().engine.clone();
    trials.sort_by(|a, b| b.answer_score().total_cmp(&a.answer_score()));
    report.requests = trials.iter().map(|trial| trial.to_report(bench.model)).collect();
    report
}

fn read_request(json: &str) -> Result<ChatRequest, String> {
    serde_json::from_str::<&RawValue>(json)
        .map_err(|error| format!("the request is not JSON: {error}"))?;
    let file =
        ChatRequest::parse(json.to_owned().into()).ok_or("the request is not a JSON object")?;
    let is_incident = file.raw("messages").is_none() && file.raw("kind").is_some();
    let request = match file.get::<u32>("version").filter(|_| is_incident) {
        None => file,
        Some(version) if version > incidents::FORMAT_VERSION => {
            return Err(format!(
                "the incident has format version {version}, which is newer than this Plumbline"
            ));
        }
        Some(_) => (file.raw("request").cloned().and_then(ChatRequest::parse)).ok_or(
            "the incident holds no request: set incidents.keep_requests = true to keep them",
        )?,
    };
    if request.raw("messages").is_some() {
        Ok(request)
    } else {
        Err("the request has no `messages`".into())
    }
}

impl Bench<'_> {
    /// A token as it would be written in code.
    fn spell(&self, id: u32) -> String {
        let bytes = self.model.tokenizer().token_bytes(id).unwrap_or_default();
        str::from_utf8(bytes)
            .map_or_else(|_| format!("\"{}\"", bytes.escape_ascii()), |text| format!("{text:?}"))
    }

    fn curl(&self, request: &ChatRequest) -> String {
        let quote = |text: &str| format!("'{}'", text.replace('\'', r"'\''"));
        let url = quote(&format!("{}{}", self.backend.config.url, crate::chat::PATH));
        let key = if self.backend.config.probe_key.is_some() {
            " -H \"authorization: Bearer $PLUMBLINE_API_KEY\""
        } else {
            ""
        };
        // Outside its strings, where it can't hold them, JSON's line breaks mean nothing.
        let body = String::from_utf8_lossy(&request.to_bytes()).replace(['\n', '\r', '\t'], " ");
        format!("curl {url}{key} -H 'content-type: application/json' -d {}", quote(&body))
    }
}
