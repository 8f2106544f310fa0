//! Picks, for each stage, the request that shows a difference best.

use plumbline_verdict::Vocabulary;
use plumbline_verdict::report::{Finding, Stage};

use super::checked::CheckedRequest;
use super::{CheckContext, logits, prompt};
use crate::exam;

pub fn of(context: CheckContext<'_>, requests: &[CheckedRequest]) -> Vec<Finding> {
    let first_of = |find: &dyn Fn(&CheckedRequest) -> Option<Finding>| {
        let mut found = requests.iter().filter_map(|checked| Some((checked, find(checked)?)));
        let (checked, mut finding) = found.next()?;
        (finding.request, finding.requests_affected) = (checked.name.to_owned(), 1 + found.count());
        Some(finding)
    };
    // A request that is barely past the tolerance is no finding by itself.
    let scored = |score: &dyn Fn(&CheckedRequest) -> f64,
                  find: &dyn Fn(&CheckedRequest) -> Option<Finding>| {
        let worst = requests.iter().map(score).fold(0.0, f64::max);
        let mut finding = first_of(&|checked| find(checked).filter(|_| score(checked) == worst))?;
        finding.requests_affected = requests.iter().filter(|checked| score(checked) > 0.0).count();
        (requests.iter().map(score).sum::<f64>() >= 1.0).then_some(finding)
    };
    // What follows a missed stop is wrong for that reason alone.
    let answer_score = |checked: &CheckedRequest| {
        if missed_stop(context, checked).is_some() { 0.0 } else { checked.answer_score() }
    };
    let findings = [
        first_of(&|checked| prompt::finding(context, checked)),
        scored(&CheckedRequest::logprob_score, &|checked| {
            logits::first_token(context, checked, requests)
        }),
        scored(&answer_score, &|checked| logits::answer(context, checked, requests)),
        first_of(&|checked| repetition(context, checked)),
        first_of(&|checked| stop(context, checked)),
    ];
    let mut findings: Vec<_> = findings.into_iter().flatten().collect();
    let assessments = requests.iter().filter_map(|checked| checked.assessment.as_ref().ok());
    if findings.iter().all(|it| it.kind == Stage::Prompt) && exam::diverges(assessments) {
        let mild =
            |checked: &CheckedRequest| checked.scored_answer().map_or(0.0, |it| it.evidence.mild);
        findings.extend(scored(&|checked| mild(checked).max(0.0), &|checked| {
            logits::answer(context, checked, requests)
        }));
    }
    findings
}

/// Models loop too, so a loop counts only where the reference disagrees with the answer.
fn repetition(context: CheckContext<'_>, checked: &CheckedRequest) -> Option<Finding> {
    let is_wrong = checked.answer_score().max(checked.logprob_score()) == 1.0;
    if !is_wrong || !checked.loops() || missed_stop(context, checked).is_some() {
        return None;
    }
    let mut finding = logits::answer_finding(context, checked, Stage::Loop, 0);
    (finding.position, finding.tokens) = (None, Vec::new());
    finding.summary = match checked.answer.reasoning.len() + checked.answer.content.len() {
        0 => "The answer is tokens without any text, up to its limit.".into(),
        _ => "The answer repeats itself.".into(),
    };
    finding.cause = "Wrong logits lead a model into text that it then keeps copying.".into();
    Some(finding)
}

fn stop(context: CheckContext<'_>, checked: &CheckedRequest) -> Option<Finding> {
    let at = missed_stop(context, checked)?;
    let token = context.spell(
        checked
            .scored_answer()?
            .evidence
            .tokens
            .get(at)
            .map(|token| token.expected)
            .filter(|&id| context.model.is_stop(id))
            .or(checked.scored_answer()?.positions.get(at).map(|position| position.token.id))?,
    );
    let mut finding = logits::answer_finding(context, checked, Stage::Stop, at);
    finding.summary =
        format!("The turn ends with {token} at token {at}, and the backend went on generating.");
    finding.cause = format!(
        "The server doesn't take {token} for an end-of-turn token: look at eos_token_id in its generation_config.json."
    );
    Some(finding)
}

/// Where the backend generated past the end of its turn.
///
/// Without its ids the token itself is hidden. It shows as the first wrong place in an answer,
/// if the reference is sure there that the turn is over.
fn missed_stop(context: CheckContext<'_>, checked: &CheckedRequest) -> Option<usize> {
    let (answer, tolerance) =
        (checked.scored_answer()?, checked.assessment.as_ref().ok()?.noise.tolerance);
    if answer.are_ids_exact || checked.logprob_score() > 0.0 {
        return answer.ignored_stop;
    }
    let (at, token) = answer
        .evidence
        .tokens
        .iter()
        .enumerate()
        .find(|(_, token)| token.shortfall > tolerance.max(1.0))?;
    context.model.is_stop(token.expected).then_some(at)
}
