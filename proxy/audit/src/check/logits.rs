//! The middle stages of a check: the first token's logits, and the whole answer.

use plumbline_verdict::report::{Finding, SideBySide, Stage};
use plumbline_verdict::{Divergence, Tolerance};

use super::checked::CheckedRequest;
use super::{CheckContext, prompt};
use crate::exam::Question;
use crate::scoring::{Assessment, probe};

const CANDIDATES_SHOWN: usize = 5;
const ROWS_BEFORE: usize = 3;
/// The values that servers are given.
const PENALTIES: [f64; 8] = [1.02, 1.05, 1.1, 1.15, 1.2, 1.25, 1.3, 1.5];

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
        finding.cause = "A weight is corrupt or an activation overflows: suspect the checkpoint, or a quantized kernel.".into();
        return Some(finding);
    }
    let Divergence { kl, largest_gap, .. } = first.divergence;
    finding.summary = format!(
        "The first token's logprobs are off by up to {largest_gap:.2} nats (KL divergence {kl:.3})."
    );
    finding.cause = cause(all);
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
    let (answer, tolerance) =
        (checked.scored_answer()?, checked.assessment.as_ref().ok()?.tolerance);
    let tokens = &answer.evidence.tokens;
    let is_wrong = |shortfall: f64| shortfall > tolerance.get();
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
    finding.cause = hidden_penalty(all).unwrap_or_else(|| cause(all));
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

/// Logprobs come before penalties, so a penalty that nobody asked for shows only in the choices.
fn hidden_penalty(all: &[CheckedRequest]) -> Option<String> {
    let assessed: Vec<&Assessment> =
        all.iter().filter_map(|checked| checked.assessment.as_ref().ok()).collect();
    let misfit = |penalty: Option<f64>| -> f64 {
        let answers = assessed.iter().filter_map(|assessment| {
            Some((assessment.answer.as_ref().ok()?, assessment.tolerance))
        });
        let weighed = answers.map(|(answer, tolerance)| {
            let mut sampler = answer.sampler;
            sampler.repetition_penalty = penalty.unwrap_or(sampler.repetition_penalty);
            answer
                .with(&sampler, tolerance)
                .tokens
                .iter()
                .map(|token| token.added.max(0.0))
                .sum::<f64>()
        });
        weighed.sum()
    };
    let fits = PENALTIES.into_iter().chain([1.0]).map(|penalty| (penalty, misfit(Some(penalty))));
    let (penalty, least) = fits.min_by(|(_, a), (_, b)| a.total_cmp(b))?;
    (least < misfit(None) / 5.0).then(|| {
        format!("The server samples with a repetition penalty of about {penalty}, which the request didn't ask for: look at its generation_config.json and its flags.")
    })
}

/// Tells faults apart by where they begin and how large they are.
fn cause(all: &[CheckedRequest]) -> String {
    // For each request, the context up to which it was sound, and whether it went wrong there.
    let extents: Vec<(usize, bool)> = (all.iter())
        .filter_map(|checked| {
            let (length, tolerance) =
                (checked.prompt.token_ids.len(), checked.assessment.as_ref().ok()?.tolerance);
            let tokens = checked.scored_answer().map_or(&[][..], |answer| &answer.evidence.tokens);
            let wrong = tokens.iter().position(|token| token.shortfall > tolerance.get());
            let wrong = (checked.first_token_score() > 0.0).then_some(0).or(wrong);
            Some((length + wrong.unwrap_or(tokens.len()), wrong.is_some()))
        })
        .collect();
    let earliest = extents
        .iter()
        .filter(|(_, is_wrong)| *is_wrong)
        .map(|&(extent, _)| extent)
        .min()
        .unwrap_or(0);
    let is_short = |checked: &&CheckedRequest| {
        checked.assessment.is_ok() && checked.prompt.token_ids.len() + 8 < earliest
    };
    let largest = all.iter().filter_map(CheckedRequest::noise).fold(0.0, f64::max);
    if all.iter().filter(is_short).count() >= 3 {
        format!(
            "It is right up to about {earliest} tokens of context and wrong beyond: suspect a sliding window, RoPE scaling or the KV cache."
        )
    } else if largest <= Tolerance::BITS_8.get() * 2.0 {
        "The error is of the size that 8-bit weights give. If the backend has them, say so with --precision; if not, suspect its config or kernels.".into()
    } else {
        "The backend computes another function from the start: suspect its model config (the RoPE base above all) or its weights. If they are 4-bit, say so with --precision.".into()
    }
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
