//! The middle stages of a check: the first token's logits, and the whole answer.

use plumbline_verdict::report::{Finding, SideBySide, Stage};
use plumbline_verdict::{Divergence, typical_error};

use super::checked::CheckedRequest;
use super::{CheckContext, cause, prompt};
use crate::exam::NAN_CAUSE;
use crate::exam::Question;
use crate::scoring::probe;

const CANDIDATES_SHOWN: usize = 5;
const ROWS_BEFORE: usize = 3;

pub fn first_token(
    context: CheckContext<'_>,
    checked: &CheckedRequest,
    all: &[CheckedRequest],
) -> Option<Finding> {
    let first = checked.assessment.as_ref().ok()?.first_token.as_ref()?;
    let mut finding = Finding::default();
    finding.kind = Stage::FirstToken;
    finding.position = Some(0);
    finding.reproduce =
        context.curl(&probe::first_token_request(context.backend, &checked.request));
    if first.divergence == Divergence::NAN_LOGITS {
        finding.summary = "The backend's logprobs are NaN.".into();
        finding.cause = NAN_CAUSE.into();
        return Some(finding);
    }
    let Divergence { kl, largest_gap, .. } = first.divergence;
    finding.summary = format!(
        "The first token's logprobs are off by up to {largest_gap:.2} nats (KL divergence {kl:.3})."
    );
    let logprobs = &checked.assessment.as_ref().ok()?.logprobs;
    if let Some(typical) = typical_error(&logprobs.backend) {
        finding.summary += &format!(
            " Along the answer they are typically off by {typical:.2}, where rounding explains {:.2}.",
            logprobs.allowed
        );
    }
    finding.cause = cause::of_logits(all);
    let row = |(id, pair): &(u32, plumbline_verdict::Candidate)| SideBySide {
        at: context.spell(*id),
        reference: format!("{:.2}", pair.reference),
        backend: format!("{:.2}", pair.backend),
    };
    finding.tokens = first.candidates.iter().take(CANDIDATES_SHOWN).map(row).collect();
    Some(finding)
}

pub fn answer(
    context: CheckContext<'_>,
    checked: &CheckedRequest,
    all: &[CheckedRequest],
) -> Option<Finding> {
    let answer = checked.scored_answer()?;
    let (tokens, tolerance) = (&answer.evidence.tokens, answer.noise.tolerance);
    let is_wrong = |shortfall: f64| shortfall > tolerance;
    let at =
        tokens.iter().position(|token| is_wrong(token.shortfall)).unwrap_or(answer.evidence.onset);
    let (wrong, gap) =
        (tokens.iter().filter(|token| is_wrong(token.shortfall)).count(), tokens.get(at)?.gap);
    let mut finding = answer_finding(context, checked, Stage::Answer, at);
    finding.summary = match wrong {
        0 => format!(
            "From token {at} on, the answer is less likely than the request's sampling explains."
        ),
        _ => format!(
            "At token {at} the backend chose a token {gap:.1} nats below the reference's best; {wrong} of {} tokens are ones that its sampler could not have chosen.",
            tokens.len()
        ),
    };
    finding.cause = cause::hidden_penalty(all).unwrap_or_else(|| cause::of_logits(all));
    Some(finding)
}

/// A finding that shows the answer's tokens up to `at` beside the reference's favourites.
pub fn answer_finding(
    context: CheckContext<'_>,
    checked: &CheckedRequest,
    kind: Stage,
    at: usize,
) -> Finding {
    let mut finding = Finding::default();
    finding.kind = kind;
    finding.position = Some(at);
    finding.reproduce =
        context.curl(&probe::answer_request(context.backend, &checked.request, checked.max_tokens));
    let pairs = checked
        .scored_answer()
        .into_iter()
        .flat_map(|answer| answer.positions.iter().zip(&answer.evidence.tokens));
    let rows = pairs.enumerate().take(at + 1).skip(at.saturating_sub(ROWS_BEFORE));
    finding.tokens = rows
        .map(|(at, (position, token))| SideBySide {
            at: at.to_string(),
            reference: context.spell(token.expected),
            backend: context.spell(position.token.id),
        })
        .collect();
    finding
}

/// Asks the same without the images, to tell the vision path from the language model.
pub async fn without_images(context: CheckContext<'_>, checked: &CheckedRequest) -> Option<String> {
    let request = prompt::edit_parts(&checked.request, |parts| {
        parts.retain(|part| part.get("text").is_some())
    });
    let plain =
        CheckedRequest::run(context, Question { name: checked.name, request }, checked.max_tokens)
            .await
            .ok()?;
    Some(match plain.assessment.ok()?.score() == 0.0 {
        true => "The same request without its images is sound, so the fault is in the vision path: preprocessing, the vision tower, or the images' positions.".into(),
        false => "The same request without its images differs too, so the fault is in the language model: suspect its config or its weights.".into(),
    })
}
