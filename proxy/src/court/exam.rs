//! Puts the fixed questions to a backend and grades its answers.

use std::time::Duration;

use futures_util::future::join_all;
use plumbline_canonicalizer::Prompt;
use plumbline_config::CanonicalizeMode;
use plumbline_guard::{Channel, Guard};

use super::questions::{Question, questions};
use crate::api::Finish;
use crate::backend::Backend;
use crate::chat::ChatRequest;
use crate::dialect::Ways;
use crate::shadow::judge::{self, Case, Flaw, Judgement};
use crate::shadow::{Answer, probe};
use crate::shared::Shared;

const ANSWER_TOKENS: u64 = 48;
/// Two requests for each question.
pub const COST: f64 = 18.0;
/// More than one question has to be wrong, so that no single accident fails a backend.
const FAILING_SCORE: f64 = 1.5;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Grade {
    /// The backend refused the questions, or failed on them.
    #[default]
    Unknown,
    /// The guard finds nothing wrong, and the reference wasn't heard.
    Plausible,
    /// The reference agrees with it.
    Sound,
    Diverges,
    /// NaN, or mostly loops. This rests on the backend's output alone.
    Garbage,
}

impl Grade {
    pub fn name(self) -> &'static str {
        match self {
            Self::Unknown => "unknown",
            Self::Plausible => "plausible",
            Self::Sound => "sound",
            Self::Diverges => "diverges",
            Self::Garbage => "garbage",
        }
    }
}

struct Mark {
    is_degenerate: bool,
    judgement: Option<Judgement>,
}

/// What takes longer than `patience`, at the backend or at the reference, is left out of the grade.
pub async fn examine(shared: &Shared, backend: &Backend, patience: Duration) -> Grade {
    let asked = questions(&shared.name_at(backend));
    let marks =
        join_all(asked.into_iter().map(|question| mark(shared, backend, question, patience))).await;
    let marks: Vec<Mark> = marks.into_iter().flatten().collect();
    let judgements = || marks.iter().filter_map(|mark| mark.judgement.as_ref());
    // Healthy models loop too, and then the reference would have written the same.
    let is_garbage = |mark: &&Mark| {
        mark.is_degenerate && !mark.judgement.as_ref().is_some_and(Judgement::is_clean)
    };
    let has_nan = judgements().any(|judgement| judgement.flaw(false) == Some(Flaw::NanLogprobs));
    let grade = if has_nan || marks.iter().filter(is_garbage).count() * 2 > marks.len().max(3) {
        Grade::Garbage
    } else if judgements().map(Judgement::score).sum::<f64>() >= FAILING_SCORE {
        Grade::Diverges
    } else if judgements().count() * 2 > marks.len() {
        Grade::Sound
    } else if marks.is_empty() {
        Grade::Unknown
    } else {
        Grade::Plausible
    };
    // A model that only speaks or listens refuses these questions, or babbles at them.
    let grade = match grade {
        Grade::Unknown | Grade::Garbage if !has_nan => {
            match crate::audio::is_garbage(shared, backend, patience).await {
                Some(true) => Grade::Garbage,
                Some(false) => Grade::Plausible,
                None => grade,
            }
        }
        _ => grade,
    };
    shared.metrics.exams.count([backend.name(), grade.name()]);
    grade
}

async fn mark(
    shared: &Shared,
    backend: &Backend,
    question: Question,
    patience: Duration,
) -> Option<Mark> {
    let needs_images = question.needs_images();
    let mut request = question.request;
    let prompt = match &shared.model {
        Some(model) => model.render(&request).await.ok(),
        None => None,
    };
    if needs_images && prompt.as_ref().is_none_or(|prompt| prompt.placeholders.is_empty()) {
        return None;
    }
    let is_forced =
        prompt.as_ref().is_some_and(|prompt| repair(shared, backend, prompt, &mut request));
    let deadline = tokio::time::Instant::now() + patience;
    shared.metrics.probes.count([backend.name()]);
    let answering = probe::answer(backend, &request, ANSWER_TOKENS);
    let (answer, used) = tokio::time::timeout_at(deadline, answering).await.ok()?.ok()?;

    let judging = async {
        let (model, prompt) = (shared.model.as_ref()?, prompt.as_ref()?);
        if !shared.shadow.reference.is_up() {
            return None;
        }
        shared.metrics.probes.count([backend.name()]);
        let mut case = Case { is_forced, ..Case::new(backend, &request, prompt, used, &answer) };
        let _ = case.probe_first_token(model).await;
        judge::judge(shared, model, case).await.ok()
    };
    let judgement = tokio::time::timeout_at(deadline, judging).await.ok().flatten();
    Some(Mark { is_degenerate: is_degenerate(&answer, ""), judgement })
}

/// Mends what the proxy mends in live requests, which is no reason to refuse a backend.
/// True if the request now carries the canonical ids.
fn repair(shared: &Shared, backend: &Backend, prompt: &Prompt, request: &mut ChatRequest) -> bool {
    let (Some(model), dialect, profile) = (&shared.model, backend.dialect(), backend.profile())
    else {
        return false;
    };
    let wants_ids = match shared.config.canonicalize.mode {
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
pub fn is_degenerate(answer: &Answer, prompt: &str) -> bool {
    let text = [answer.reasoning.as_str(), &answer.content].concat();
    let mut guard = Guard::new(Channel::Content, plumbline_guard::Prompt::new(prompt.to_owned()));
    guard.push(&text);
    let second_half = &text[text.floor_char_boundary(text.len() / 2)..];
    let repeats = answer.is_mute() || text.find(second_half) < text.rfind(second_half);
    guard.alarm().is_some() || (answer.finish == Some(Finish::Length) && repeats)
}
