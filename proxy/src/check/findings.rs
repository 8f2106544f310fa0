//! Picks, for each stage, the request that shows a difference best.

use plumbline_verdict::Vocabulary;
use plumbline_verdict::report::{Finding, Stage};

use super::trial::Trial;
use super::{Bench, logits, prompt};

pub fn of(bench: Bench<'_>, trials: &[Trial]) -> Vec<Finding> {
    let first_of = |find: &dyn Fn(&Trial) -> Option<Finding>| {
        let mut found = trials.iter().filter_map(|trial| Some((trial, find(trial)?)));
        let (trial, mut finding) = found.next()?;
        (finding.request, finding.requests_affected) = (trial.name.to_owned(), 1 + found.count());
        Some(finding)
    };
    // A request that is barely past the tolerance is no finding by itself.
    let scored = |score: &dyn Fn(&Trial) -> f64, find: &dyn Fn(&Trial) -> Option<Finding>| {
        let worst = trials.iter().map(score).fold(0.0, f64::max);
        let mut finding = first_of(&|trial| find(trial).filter(|_| score(trial) == worst))?;
        finding.requests_affected = trials.iter().filter(|trial| score(trial) > 0.0).count();
        (trials.iter().map(score).sum::<f64>() >= 1.0).then_some(finding)
    };
    // What follows a missed stop is wrong for that reason alone.
    let answer_score = |trial: &Trial| {
        if missed_stop(bench, trial).is_some() { 0.0 } else { trial.answer_score() }
    };
    let findings = [
        first_of(&|trial| prompt::finding(bench, trial)),
        scored(&Trial::first_token_score, &|trial| logits::first_token(bench, trial, trials)),
        scored(&answer_score, &|trial| logits::answer(bench, trial, trials)),
        first_of(&|trial| repetition(bench, trial)),
        first_of(&|trial| stop(bench, trial)),
    ];
    findings.into_iter().flatten().collect()
}

/// Models loop too, so a loop counts only where the reference disagrees with the answer.
fn repetition(bench: Bench<'_>, trial: &Trial) -> Option<Finding> {
    let is_wrong = trial.answer_score().max(trial.first_token_score()) == 1.0;
    if !is_wrong || !trial.loops() || missed_stop(bench, trial).is_some() {
        return None;
    }
    let mut finding = logits::answer_finding(bench, trial, Stage::Loop, 0);
    (finding.position, finding.tokens) = (None, Vec::new());
    finding.summary = match trial.answer.reasoning.len() + trial.answer.content.len() {
        0 => "The answer is tokens without any text, up to its limit.".into(),
        _ => "The answer repeats itself.".into(),
    };
    finding.cause = "Wrong logits lead a model into text that it then keeps copying.".into();
    Some(finding)
}

fn stop(bench: Bench<'_>, trial: &Trial) -> Option<Finding> {
    let at = missed_stop(bench, trial)?;
    let token = bench.spell(
        trial
            .weighing()?
            .evidence
            .tokens
            .get(at)
            .map(|token| token.expected)
            .filter(|&id| bench.model.is_stop(id))
            .or(trial.weighing()?.positions.get(at).map(|position| position.token.id))?,
    );
    let mut finding = logits::answer_finding(bench, trial, Stage::Stop, at);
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
fn missed_stop(bench: Bench<'_>, trial: &Trial) -> Option<usize> {
    let (answer, tolerance) = (trial.weighing()?, trial.judgement.as_ref().ok()?.tolerance.get());
    if answer.are_ids_exact || trial.first_token_score() > 0.0 {
        return answer.ignored_stop;
    }
    let (at, token) = answer
        .evidence
        .tokens
        .iter()
        .enumerate()
        .find(|(_, token)| token.shortfall > 2.0 * tolerance)?;
    bench.model.is_stop(token.expected).then_some(at)
}
