//! Puts the fixed questions to a backend and grades its answers.

mod audio;
mod comparison;
pub mod defects;
pub mod long;
mod questions;
mod recording;

use std::time::Duration;

use futures_util::future::join_all;
use plumbline_canonicalizer::Prompt;
use plumbline_config::CanonicalizeMode;
use plumbline_fleet::backend::Backend;
use plumbline_fleet::model::Model;
use plumbline_guard::{Channel, Guard};
use plumbline_protocol::dialect::DialectTable;
use plumbline_protocol::event::Finish;
use plumbline_protocol::json::RequestJson;
use plumbline_request::observer::Generated;
use plumbline_verdict::report::Verdict;
use plumbline_verdict::typical_error;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};

pub use comparison::{Comparison, NAN_CAUSE};
pub use questions::{Question, captioned_images, questions};
pub use recording::record;

use crate::context::Audit;
use crate::evidence::Grade;
use crate::incidents;
use crate::noise::Allowance;
use crate::scoring::{self, Assessment, Case, Flaw, probe};

const ANSWER_TOKENS: u64 = 48;
/// Two requests for each question.
pub const COST: f64 = 22.0;
/// More than one question has to be wrong, so that no single accident fails a backend.
pub const FAILING_SCORE: f64 = 1.5;
/// The evidence for a mild fault, in nats, that chance reaches in one exam of 20,000.
const FAILING_EVIDENCE: f64 = 10.0;

/// Which questions are asked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Length {
    /// Traffic waits for it, so the long document is left out.
    Brief,
    Full,
}

pub struct Exam {
    pub grade: Grade,
    /// For an incident.
    pub results: Value,
}

struct GradedAnswer {
    name: &'static str,
    is_degenerate: bool,
    assessment: Option<Assessment>,
}

/// What takes longer than `timeout`, at the backend or at the reference, is left out of the grade.
pub async fn examine(audit: &Audit, backend: &Backend, length: Length, timeout: Duration) -> Exam {
    let (name, deadline) = (audit.generation.name_at(backend), Instant::now() + timeout);
    let grading = |question| grade_one(audit, backend, question, deadline);
    let (short, long, is_broken, compared) = tokio::join!(
        join_all(questions(&name).into_iter().map(grading)),
        async {
            match length == Length::Full && audit.reference.is_up() {
                true => long::ask(audit, &name, grading).await,
                false => Vec::new(),
            }
        },
        timeout_at(deadline, defects::fails_beside_peers(audit, backend)),
        async {
            Some(
                Comparison::run(audit, backend, audit.baseline(backend)?, deadline)
                    .await
                    .to_report(),
            )
        },
    );
    let graded: Vec<GradedAnswer> = short.into_iter().chain(long).flatten().collect();
    let assessments = || graded.iter().filter_map(|answer| answer.assessment.as_ref());
    // Healthy models loop too, and then the reference would have written the same.
    let is_garbage = |answer: &&GradedAnswer| {
        answer.is_degenerate && !answer.assessment.as_ref().is_some_and(Assessment::is_clean)
    };
    let has_nan = assessments().any(|assessment| assessment.flaw(false) == Some(Flaw::NanLogprobs));
    let grade = if has_nan || graded.iter().filter(is_garbage).count() * 2 > graded.len().max(3) {
        Grade::Garbage
    } else if is_broken == Ok(true) {
        Grade::Broken
    } else if diverges(assessments()) {
        Grade::Diverges
    } else if assessments().count() * 2 > graded.len() {
        Grade::Sound
    } else if graded.is_empty() {
        Grade::Unknown
    } else {
        Grade::Plausible
    };
    // The operator trusts a baseline, with its loops and its precision.
    let grade = match (compared.as_ref().map(|report| report.verdict), grade) {
        _ if has_nan || is_broken == Ok(true) => grade,
        (Some(Verdict::Pass), Grade::Diverges) if Allowance::of(&backend.config).is_declared() => {
            grade
        }
        (Some(Verdict::Pass), _) => Grade::Sound,
        (Some(Verdict::Fail), Grade::Garbage) => grade,
        (Some(Verdict::Fail), _) => Grade::Diverges,
        (Some(Verdict::Inconclusive) | None, _) => grade,
    };
    // A model that only speaks or listens refuses these questions, or babbles at them.
    let grade = match grade {
        Grade::Unknown | Grade::Garbage if !has_nan => {
            match audio::is_garbage(audit, backend, timeout).await {
                Some(true) => Grade::Garbage,
                Some(false) => Grade::Plausible,
                None => grade,
            }
        }
        _ => grade,
    };
    audit.metrics.exams.count([backend.name(), grade.name()]);
    let question = |it: &GradedAnswer| {
        let scores = it.assessment.as_ref().map(incidents::scores);
        let error = it.assessment.as_ref().and_then(|it| typical_error(&it.logprobs.backend));
        json!({"name": it.name, "degenerate": it.is_degenerate, "typical_error": error, "scores": scores})
    };
    let by_baseline = compared.iter().flat_map(|report| &report.findings);
    let results = json!({
        "grade": grade.name(),
        "questions": Vec::from_iter(graded.iter().map(question)),
        "breaks_answers": is_broken == Ok(true),
        "baseline": Vec::from_iter(by_baseline.map(|finding| &finding.summary)),
    });
    Exam { grade, results }
}

/// Whether answers to our questions are wrong, one by one or on the whole.
pub fn diverges<'a>(assessments: impl Iterator<Item = &'a Assessment>) -> bool {
    let observations = assessments.map(Assessment::observation);
    let (score, mild) =
        observations.fold((0.0, 0.0), |sum, it| (sum.0 + it.score, sum.1 + it.mild));
    score >= FAILING_SCORE || mild >= FAILING_EVIDENCE
}

/// Fails if the question doesn't apply, or is not answered.
async fn grade_one(
    audit: &Audit,
    backend: &Backend,
    question: Question,
    deadline: Instant,
) -> Result<GradedAnswer, ()> {
    let needs_images = question.needs_images();
    let Question { name, mut request } = question;
    let prompt = match &audit.generation.model {
        Some(model) => scoring::prompt_of(model, &request).await.ok(),
        None => None,
    };
    if needs_images && prompt.as_ref().is_none_or(|prompt| prompt.placeholders.is_empty()) {
        return Err(());
    }
    let is_forced =
        prompt.as_ref().is_some_and(|prompt| repair(audit, backend, prompt, &mut request));
    audit.metrics.probes.count([backend.name()]);
    let answering = async {
        match audit.reference.is_up() {
            true => probe::listed_answer(backend, &request, ANSWER_TOKENS).await,
            false => probe::answer(backend, &request, ANSWER_TOKENS).await,
        }
    };
    let answered = timeout_at(deadline, answering).await.map_err(drop)?.map_err(drop)?;

    let assessing = async {
        let (model, prompt) = (audit.generation.model.as_ref()?, prompt.as_ref()?);
        if !audit.reference.is_up() {
            return None;
        }
        audit.metrics.probes.count([backend.name()]);
        let mut case = Case::of_question(backend, &request, prompt, &answered);
        case.is_forced = is_forced;
        let _ = case.probe_first_token(model).await;
        scoring::assess(&audit.reference, model, case, audit.config().shadow.max_answer_tokens)
            .await
            .ok()
    };
    let assessment = timeout_at(deadline, assessing).await.ok().flatten();
    Ok(GradedAnswer { name, is_degenerate: is_degenerate(&answered.answer, ""), assessment })
}

/// Mends what the proxy mends in live requests, which is no reason to refuse a backend.
/// True if the request now carries the canonical ids.
fn repair(audit: &Audit, backend: &Backend, prompt: &Prompt, request: &mut RequestJson) -> bool {
    let has_prompts = |model: &&Model| model.unknown_format.is_none();
    let (Some(model), dialect, profile) = (
        audit.generation.model.as_deref().filter(has_prompts),
        backend.dialect(),
        backend.profile(),
    ) else {
        return false;
    };
    let wants_ids = match audit.config().canonicalize.mode {
        CanonicalizeMode::Enforce => true,
        CanonicalizeMode::Auto => model.has_profile(),
        CanonicalizeMode::Verify | CanonicalizeMode::Off => return false,
    };
    if dialect.takes_stop_ids() {
        request.set("stop_token_ids", model.stop_ids());
    }
    let takes_ids =
        if prompt.media == 0 { profile.takes_ids } else { profile.takes_ids_with_images };
    wants_ids && takes_ids && dialect.force_ids(request, &prompt.unexpanded_ids)
}

/// Whether an answer loops, or ran to its limit without any text.
///
/// So short an answer may be cut before the guard is suspicious, so a repeated ending counts too.
pub fn is_degenerate(answer: &Generated, prompt: &str) -> bool {
    let text = [answer.reasoning.as_str(), &answer.content].concat();
    let mut guard = Guard::new(Channel::Content, plumbline_guard::Prompt::new(prompt.to_owned()));
    guard.push(&text);
    let second_half = &text[text.floor_char_boundary(text.len() / 2)..];
    let repeats = answer.is_mute() || text.find(second_half) < text.rfind(second_half);
    guard.has_looped() || (answer.finish == Some(Finish::Length) && repeats)
}
