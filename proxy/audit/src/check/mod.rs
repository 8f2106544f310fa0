//! Is this backend faithful? Walks the stages of an answer in order, with no proxy running.

mod broken;
mod cause;
mod checked;
mod findings;
mod logits;
mod prompt;
mod saved;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::future::join_all;
use plumbline_config::Config;
use plumbline_fleet::backend::Backend;
use plumbline_fleet::model::Model;
use plumbline_fleet::protection;
use plumbline_net::error::Error;
use plumbline_protocol::json::RequestJson;
use plumbline_verdict::report::{Report, Stage, Verdict};
use plumbline_verdict::{ErrorCounts, typical_error};

use crate::context::Audit;
use crate::curl::curl;
use crate::exam::Comparison;
use crate::exam::{self, Question, long};
use crate::noise::Allowance;
use crate::replay::Relaying;
use crate::replay::server::Server;
use checked::CheckedRequest;

/// Enough to see a slow drift begin, and few enough for a server on a CPU.
const ANSWER_TOKENS: u64 = 64;
/// For a user's request that sets no limit.
const REPLAY_TOKENS: u64 = 1024;

/// For all of a baseline's questions.
const BASELINE_TIMEOUT: Duration = Duration::from_secs(1800);

/// What a check does, beyond what its configuration says.
#[derive(Default)]
pub struct Options<'a> {
    /// The JSON of a request or of an incident file, in place of the fixed requests.
    pub request: Option<&'a str>,
    /// Where to save the backend's answers as a baseline.
    pub record: Option<&'a Path>,
    /// A server whose answers are the baseline, as it gives them now.
    pub trusted: Option<Config>,
    /// Whether to give the tolerance that this backend needs.
    pub calibrate: bool,
}

/// What every stage of a check reads.
#[derive(Clone, Copy)]
struct CheckContext<'a> {
    audit: &'a Audit,
    model: &'a Model,
    backend: &'a Backend,
}

/// Checks the first backend of `config` against its model and its baseline. Without either, only for
/// broken answers.
///
/// `program` is the `plumbline` binary, which is run for the reference unless `shadow.url` names one.
pub async fn check(
    config: Config,
    (program, relay): (&Path, Relaying),
    options: Options<'_>,
) -> Result<Report, Error> {
    let saved = options.request.map(saved::read).transpose().map_err(Error)?.flatten();
    let audit = Audit::connect(config, None).await?;
    let (audit, mut request) = match saved {
        Some(saved) => match saved::as_chat(&saved).filter(|_| audit.generation.model.is_some()) {
            Some(chat) => (&audit, Some(chat)),
            None => {
                return saved::check_as_it_came(Server::new(audit, relay)?, saved, program).await;
            }
        },
        None => (&audit, None),
    };
    let backend = audit.fleet().primary();
    let mut baseline = audit.baseline(backend).cloned();
    if let Some(trusted) = options.trusted {
        let trusted = Audit::connect(trusted, None).await?;
        baseline =
            Some(Arc::new(exam::record(&trusted, trusted.fleet().primary()).await.map_err(Error)?));
    }

    if let Some(request) = request.as_mut().filter(|request| !request.uses("model")) {
        request.set("model", audit.generation.name_at(backend));
    }

    let stages = async {
        let inspected = broken::run(audit, backend, request.as_ref()).await;
        let mut reports = Vec::new();
        if let Some(model) = &audit.generation.model {
            reports.push(
                run(CheckContext { audit, model, backend }, request, options.calibrate).await,
            );
        }
        if let Some(baseline) = &baseline {
            tracing::info!("comparing with the baseline");
            let deadline = tokio::time::Instant::now() + BASELINE_TIMEOUT;
            reports.push(Comparison::run(audit, backend, baseline, deadline).await.to_report());
        }
        (inspected, reports.into_iter().reduce(merge))
    };
    let (inspected, compared) = audit.with_reference(program, stages).await;
    let is_wrong = compared.as_ref().is_some_and(|report| report.verdict == Verdict::Fail);
    let mut report = compared.unwrap_or_else(|| {
        let mut report = Report::default();
        if options.record.is_none() {
            report
                .notes
                .push("No model was given, so prompts and logits were not compared.".into());
        }
        report.verdict =
            if inspected.answered.is_empty() { Verdict::Inconclusive } else { Verdict::Pass };
        report.requests = inspected.answered;
        report
    });
    match options.record {
        Some(_) if is_wrong => {
            report.notes.push("No baseline was saved, since the backend is not faithful.".into())
        }
        Some(path) => {
            let recorded = exam::record(audit, backend).await.map_err(Error)?;
            recorded.write(path).map_err(Error)?;
            let lack = if recorded.has_logprobs() {
                ""
            } else {
                " It has no logprobs, so it will show only gross faults."
            };
            report.notes.push(format!("The baseline is saved in {}.{lack}", path.display()));
        }
        None => {}
    }
    report
        .notes
        .extend(audit.reference.problem().map(|it| format!("No logits were compared: {it}.")));
    if let Some(finding) = inspected.finding {
        report.verdict = Verdict::Fail;
        report.findings.push(finding);
    }
    let notes: Vec<_> =
        inspected.notes.into_iter().filter(|it| !report.notes.contains(it)).collect();
    report.notes.extend(notes);
    report.backend = backend.config.url.to_string();
    report.protections = protection::all(&audit.generation, backend, audit.reference.problem());
    report.engine = backend.profile().engine.clone();
    Ok(report)
}

/// The reference's report with the baseline's. Where the reference could say nothing, the latter leads.
fn merge(by_reference: Report, by_baseline: Report) -> Report {
    let baseline = by_baseline.baseline.clone();
    let (mut report, other) = match by_reference.verdict {
        Verdict::Inconclusive => (by_baseline, by_reference),
        _ => (by_reference, by_baseline),
    };
    report.findings.extend(other.findings);
    report.findings.sort_by_key(|finding| finding.kind);
    report.findings.dedup_by_key(|finding| finding.kind);
    report.notes.extend(other.notes);
    report.baseline = baseline;
    if !report.findings.is_empty() {
        report.verdict = Verdict::Fail;
    }
    report
}

/// Each request, or a note on why it couldn't be run.
async fn ask(
    context: CheckContext<'_>,
    request: Option<RequestJson>,
) -> Vec<Result<CheckedRequest, Option<String>>> {
    if let Some(request) = request {
        let max_tokens = request.max_tokens().unwrap_or(REPLAY_TOKENS);
        return vec![
            CheckedRequest::run(context, Question { name: "request", request }, max_tokens).await,
        ];
    }
    let (name, done) = (context.audit.generation.name_at(context.backend), &AtomicUsize::new(0));
    let run = |question| async move {
        let checked = CheckedRequest::run(context, question, ANSWER_TOKENS).await?;
        tracing::info!(
            "checked `{}` ({} so far)",
            checked.name,
            done.fetch_add(1, Ordering::Relaxed) + 1
        );
        Ok(checked)
    };
    let short = exam::questions(&name).into_iter().chain([exam::captioned_images(&name)]);
    let mut results = join_all(short.map(run)).await;
    tracing::info!("asking about a long document, twice");
    results.extend(long::ask(context.audit, &name, run).await);
    results
}

async fn run(context: CheckContext<'_>, request: Option<RequestJson>, calibrate: bool) -> Report {
    let CheckContext { audit, backend, .. } = context;
    let mut report = Report::default();
    let mut requests = Vec::new();
    for result in ask(context, request).await {
        match result {
            Ok(checked) => requests.push(checked),
            Err(note) => report.notes.extend(note),
        }
    }
    let asked = requests.len() + report.notes.len();
    report.findings = findings::of(context, &requests);
    let is_about_logits = |kind| matches!(kind, Stage::FirstToken | Stage::Answer);
    if let Some(finding) = report.findings.iter_mut().find(|finding| is_about_logits(finding.kind))
        && let Some(checked) = requests
            .iter()
            .find(|checked| checked.name == finding.request && checked.prompt.media > 0)
        && let Some(conclusion) = logits::without_images(context, checked).await
    {
        finding.cause = conclusion;
    }
    for note in requests.iter().flat_map(CheckedRequest::notes) {
        if !report.notes.contains(&note) {
            report.notes.push(note);
        }
    }

    let assessments = || requests.iter().filter_map(|checked| checked.assessment.as_ref().ok());
    let answers_assessed = assessments().filter(|assessment| assessment.answer.is_ok()).count();
    report.verdict = match (report.findings.is_empty(), answers_assessed * 2 > asked) {
        (false, _) => Verdict::Fail,
        (true, true) => Verdict::Pass,
        (true, false) => Verdict::Inconclusive,
    };
    let tolerances: Vec<f64> = assessments().map(|it| it.noise.tolerance).collect();
    let unmeasured = Allowance::of(&backend.config).unmeasured().tolerance;
    report.tolerance =
        typical_error(&tolerances).map_or(unmeasured, |nats| (nats * 100.0).round() / 100.0);
    let (errors, allowed): (Vec<f64>, Vec<f64>) = assessments()
        .flat_map(|it| it.logprobs.backend.iter().map(|&error| (error, it.logprobs.allowed)))
        .unzip();
    (report.typical_error, report.typical_error_allowed) =
        (typical_error(&errors), typical_error(&allowed));
    if calibrate && report.verdict == Verdict::Pass {
        let errors: ErrorCounts = requests.iter().flat_map(CheckedRequest::errors).collect();
        let tolerance = errors.noise().map_or(0.0, |noise| noise.covering_tolerance());
        // Rounded up to a twentieth of a nat.
        report.measured_tolerance = Some((tolerance * 20.0).ceil().max(2.0) / 20.0);
    }
    report.noise = requests.iter().filter_map(CheckedRequest::noise).reduce(f64::max);
    report.model =
        audit.config().model.as_ref().map(|model| model.source.clone()).unwrap_or_default();
    report.model_revision = audit.generation.model_revision().map(str::to_owned);
    requests.sort_by(|a, b| b.answer_score().total_cmp(&a.answer_score()));
    report.requests = requests.iter().map(|checked| checked.to_report(context.model)).collect();
    report
}

impl CheckContext<'_> {
    /// A token as it would be written in code.
    fn spell(&self, id: u32) -> String {
        let bytes = self.model.tokenizer().token_bytes(id).unwrap_or_default();
        str::from_utf8(bytes)
            .map_or_else(|_| format!("\"{}\"", bytes.escape_ascii()), |text| format!("{text:?}"))
    }

    fn curl(&self, request: &RequestJson) -> String {
        curl(self.backend, request)
    }
}
