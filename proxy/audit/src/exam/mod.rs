//! Puts the fixed questions to a backend and grades its answers.

mod audio;
pub mod defects;
mod questions;

use std::time::Duration;

use futures_util::future::join_all;
use plumbline_canonicalizer::Prompt;
use plumbline_config::CanonicalizeMode;
use plumbline_fleet::backend::Backend;
use plumbline_guard::{Channel, Guard};
use plumbline_protocol::dialect::DialectTable;
use plumbline_protocol::event::Finish;
use plumbline_protocol::json::RequestJson;
use plumbline_request::observer::Generated;

pub use questions::{Question, captioned_images, questions};

use crate::context::Audit;
use crate::evidence::Grade;
use crate::scoring::{self, Assessment, Case, Flaw, probe};

const ANSWER_TOKENS: u64 = 48;
/// Two requests for each question.
pub const COST: f64 = 18.0;
/// More than one question has to be wrong, so that no single accident fails a backend.
const FAILING_SCORE: f64 = 1.5;

struct GradedAnswer {
    is_degenerate: bool,
    assessment: Option<Assessment>,
}

/// What takes longer than `timeout`, at the backend or at the reference, is left out of the grade.
pub async fn examine(audit: &Audit, backend: &Backend, timeout: Duration) -> Grade {
    let asked = questions(&audit.generation.name_at(backend));
    let (graded, is_broken) = tokio::join!(
        join_all(asked.into_iter().map(|question| grade_one(audit, backend, question, timeout))),
        tokio::time::timeout(timeout, defects::fails_beside_peers(audit, backend)),
    );
    let graded: Vec<GradedAnswer> = graded.into_iter().flatten().collect();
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
    } else if assessments().map(Assessment::score).sum::<f64>() >= FAILING_SCORE {
        Grade::Diverges
    } else if assessments().count() * 2 > graded.len() {
        Grade::Sound
    } else if graded.is_empty() {
        Grade::Unknown
    } else {
        Grade::Plausible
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
    grade
}

async fn grade_one(
    audit: &Audit,
    backend: &Backend,
    question: Question,
    timeout: Duration,
) -> Option<GradedAnswer> {
    let needs_images = question.needs_images();
    let mut request = question.request;
    let prompt = match &audit.generation.model {
        Some(model) => model.render(&request).await.ok(),
        None => None,
    };
    if needs_images && prompt.as_ref().is_none_or(|prompt| prompt.placeholders.is_empty()) {
        return None;
    }
    let is_forced =
        prompt.as_ref().is_some_and(|prompt| repair(audit, backend, prompt, &mut request));
    let deadline = tokio::time::Instant::now() + timeout;
    audit.metrics.probes.count([backend.name()]);
    let answering = probe::answer(backend, &request, ANSWER_TOKENS);
    let (answer, used) = tokio::time::timeout_at(deadline, answering).await.ok()?.ok()?;

    let assessing = async {
        let (model, prompt) = (audit.generation.model.as_ref()?, prompt.as_ref()?);
        if !audit.reference.is_up() {
            return None;
        }
        audit.metrics.probes.count([backend.name()]);
        let mut case = Case { is_forced, ..Case::new(backend, &request, prompt, used, &answer) };
        let _ = case.probe_first_token(model).await;
        scoring::assess(&audit.reference, model, case, audit.config().shadow.max_answer_tokens)
            .await
            .ok()
    };
    let assessment = tokio::time::timeout_at(deadline, assessing).await.ok().flatten();
    Some(GradedAnswer { is_degenerate: is_degenerate(&answer, ""), assessment })
}

/// Mends what the proxy mends in live requests, which is no reason to refuse a backend.
/// True if the request now carries the canonical ids.
fn repair(audit: &Audit, backend: &Backend, prompt: &Prompt, request: &mut RequestJson) -> bool {
    let (Some(model), dialect, profile) =
        (&audit.generation.model, backend.dialect(), backend.profile())
    else {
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
