//! Tells faults in logits apart, by where their errors begin and how they grow.

use plumbline_verdict::typical_error;

use super::checked::CheckedRequest;
use crate::exam::long;
use crate::scoring::Assessment;

/// The values that servers are given.
const PENALTIES: [f64; 8] = [1.02, 1.05, 1.1, 1.15, 1.2, 1.25, 1.3, 1.5];
/// Errors are compared below this many tokens of context and above that many.
const NEAR: usize = 128;
const FAR: usize = 700;
/// A wrong RoPE turns keys further the further apart they are. Wrong weights err less in the long
/// document, which is easy to predict. A growth between these two could be either.
const GROWTH_OF_ROPE: f64 = 1.3;
const GROWTH_OF_WEIGHTS: f64 = 0.9;
/// Fewer positions show nothing.
const FEWEST_POSITIONS: usize = 16;

/// An error, in multiples of what rounding explains, after so many tokens of context.
struct Point {
    context: usize,
    excess: f64,
}

/// Logprobs come before penalties, so a penalty that nobody asked for shows only in the choices.
pub fn hidden_penalty(all: &[CheckedRequest]) -> Option<String> {
    let misfit = |penalty: Option<f64>| -> f64 {
        let answers = assessments(all).filter_map(|it| it.answer.as_ref().ok());
        let tokens = answers.flat_map(|answer| {
            let mut sampler = answer.sampler;
            sampler.repetition_penalty = penalty.unwrap_or(sampler.repetition_penalty);
            answer.with(&sampler).tokens
        });
        tokens.map(|token| token.shortfall).sum()
    };
    let fits = PENALTIES.into_iter().chain([1.0]).map(|penalty| (penalty, misfit(Some(penalty))));
    let (penalty, least) = fits.min_by(|(_, a), (_, b)| a.total_cmp(b))?;
    (least < misfit(None) / 3.0).then(|| {
        format!("The server samples with a repetition penalty of about {penalty}, which the request didn't ask for: look at its generation_config.json and its flags.")
    })
}

pub fn of_logits(all: &[CheckedRequest]) -> String {
    let is_wrong =
        |checked: &&CheckedRequest| checked.logprob_score().max(checked.answer_score()) > 0.0;
    if all.iter().filter(is_wrong).map(|checked| checked.name).eq([long::REPEATED]) {
        return "A long prompt is right when it is new, and wrong when its start has been seen before: suspect the prefix cache.".into();
    }
    let points: Vec<Point> = all.iter().flat_map(points).collect();
    let excess = |is_in: &dyn Fn(usize) -> bool| {
        let some: Vec<f64> =
            points.iter().filter(|it| is_in(it.context)).map(|it| it.excess).collect();
        typical_error(&some).filter(|_| some.len() >= FEWEST_POSITIONS)
    };
    if let Some(onset) =
        onset(all).filter(|&onset| excess(&|context| context < onset).is_none_or(|it| it < 1.0))
    {
        return format!(
            "It is right up to about {onset} tokens of context and wrong beyond: suspect a sliding window, RoPE scaling or the KV cache."
        );
    }
    match (excess(&|context| context < NEAR), excess(&|context| context > FAR)) {
        (Some(near), Some(far)) => by_growth(near, far),
        _ => "The backend computes another function from the start: suspect its model config (the RoPE base above all) or its weights. If they are 4-bit, say so with --precision.".into(),
    }
}

/// From the errors in short and in long prompts, as multiples of what rounding explains.
fn by_growth(near: f64, far: f64) -> String {
    if far > GROWTH_OF_ROPE * near {
        return format!(
            "The error grows with the context, from {near:.1} times what rounding explains to {far:.1} times: suspect the server's RoPE base or scaling."
        );
    }
    let cause = match far < GROWTH_OF_WEIGHTS * near {
        true => "as coarse or wrong weights give",
        false => "which could be the server's RoPE base or its weights",
    };
    format!(
        "The error is {near:.1} times what rounding explains in short prompts and {far:.1} times in long ones, {cause}. If they are 8-bit or 4-bit, say so with --precision."
    )
}

fn assessments(all: &[CheckedRequest]) -> impl Iterator<Item = &Assessment> {
    all.iter().filter_map(|checked| checked.assessment.as_ref().ok())
}

fn points(checked: &CheckedRequest) -> impl Iterator<Item = Point> {
    let start = checked.scored_answer().map_or(0, |answer| answer.context.len());
    checked.assessment.iter().flat_map(move |Assessment { logprobs, .. }| {
        let errors = (start..).zip(&logprobs.backend);
        errors.map(|(context, error)| Point { context, excess: error / logprobs.allowed })
    })
}

/// The least context at which some request is wrong, if several were right for a while before that.
fn onset(all: &[CheckedRequest]) -> Option<usize> {
    let first_wrong = |checked: &CheckedRequest| {
        let (assessment, answer) = (
            checked.assessment.as_ref().ok().filter(|it| it.score() > 0.0)?,
            checked.scored_answer()?,
        );
        let is_wrong = |error: &f64| *error > assessment.noise.tolerance;
        let places = [
            checked.first_token_error().filter(is_wrong).map(|_| 0),
            assessment.logprobs.backend.iter().position(is_wrong),
            answer.evidence.tokens.iter().position(|token| is_wrong(&token.shortfall)),
        ];
        Some(answer.context.len() + places.into_iter().flatten().min()?)
    };
    let earliest = all.iter().filter_map(first_wrong).min()?;
    let answers = all.iter().filter_map(CheckedRequest::scored_answer);
    (answers.filter(|answer| answer.context.len() + 8 < earliest).count() >= 3).then_some(earliest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_that_neither_grows_nor_shrinks_names_both_causes() {
        let named = |far| ["RoPE", "weights"].map(|word| by_growth(2.0, far).contains(word));
        assert_eq!([3.0, 2.2, 1.5].map(named), [[true, false], [true, true], [false, true]]);
    }
}
