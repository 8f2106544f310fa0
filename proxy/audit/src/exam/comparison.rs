//! Holds a server to a baseline.
//!
//! Both answer greedily, so their logprobs can be compared until their tokens first part.

use futures_util::future::join_all;
use plumbline_fleet::backend::Backend;
use plumbline_protocol::json::RequestJson;
use plumbline_verdict::report::{Checked, Finding, Report, SideBySide, Stage, Verdict};
use plumbline_verdict::{Noise, excess_score, typical_error};
use tokio::time::{Instant, timeout_at};

use super::{FAILING_SCORE, long};
use crate::baseline::asking::{Answer, NoAnswer, ask, listing};
use crate::baseline::{Baseline, Recorded, prompt};
use crate::context::Audit;
use crate::curl::curl;
use crate::noise::{self, Allowance};
use crate::reference::COMPARED;

/// Without logprobs, answers are compared by so many of their first bytes.
const OPENING_BYTES: usize = 12;
/// Errors so many times the allowed ones are no pass, even if they are too few for a fail.
const DOUBTFUL_EXCESS: f64 = 1.5;

pub const NAN_CAUSE: &str = "A weight is corrupt or an activation overflows: suspect the checkpoint, or a quantized kernel.";

pub struct Comparison<'a> {
    baseline: &'a Baseline,
    noise: Noise,
    answered: Vec<Compared<'a>>,
    /// A command that shows NaN, with its question's name.
    nan: Option<(&'a str, String)>,
    notes: Vec<String>,
}

struct Compared<'a> {
    name: &'a str,
    reproduce: String,
    answer: Answer,
    /// The repeat that it follows furthest.
    trusted: &'a Answer,
    errors: Vec<f64>,
    prompt_difference: Option<(String, Option<usize>)>,
}

impl<'a> Comparison<'a> {
    /// What isn't answered by the `deadline` is left out.
    pub async fn run(
        audit: &Audit,
        backend: &Backend,
        baseline: &'a Baseline,
        deadline: Instant,
    ) -> Self {
        let model = &audit.generation.name_at(backend);
        let compare = |recorded: &'a Recorded| async move {
            let mut request = RequestJson::from_value(&recorded.request);
            request.set("model", model);
            audit.metrics.probes.count([backend.name()]);
            let (name, reproduce) =
                (recorded.name.as_str(), curl(backend, &listing(backend, &request)));
            let late = || NoAnswer::Refused("it took too long".into());
            let (answer, prompt) = match timeout_at(deadline, ask(backend, &request))
                .await
                .unwrap_or_else(|_| Err(late()))
            {
                Ok(answered) => answered,
                Err(why) => return Some(Err((name, reproduce, why))),
            };
            let nearness = |it: &&Answer| (answer.shared_with(it), opening(it) == opening(&answer));
            let trusted = recorded.answers.iter().max_by_key(nearness)?;
            let prompt_difference =
                prompt::difference(backend, model, &prompt, &recorded.prompt).await;
            Some(Ok(Compared {
                name,
                reproduce,
                errors: answer.errors_beside(trusted),
                answer,
                trusted,
                prompt_difference,
            }))
        };
        let (later, first): (Vec<_>, Vec<_>) =
            baseline.questions.iter().partition(|it| it.name == long::REPEATED);
        let mut results = join_all(first.into_iter().map(compare)).await;
        results.extend(join_all(later.into_iter().map(compare)).await);

        let noise = noise::beside_spread(Allowance::of(&backend.config), baseline.noise());
        let mut comparison =
            Self { baseline, noise, answered: Vec::new(), nan: None, notes: Vec::new() };
        for result in results.into_iter().flatten() {
            match result {
                Ok(compared) => comparison.answered.push(compared),
                Err((name, reproduce, NoAnswer::Nan)) => comparison.nan = Some((name, reproduce)),
                Err((name, _, NoAnswer::Refused(why))) => comparison
                    .notes
                    .push(format!("`{name}` is in the baseline, and was not answered: {why}")),
            }
        }
        comparison
    }

    pub fn verdict(&self) -> Verdict {
        let agrees =
            |it: &&Compared| !it.errors.is_empty() || opening(&it.answer) == opening(it.trusted);
        match self.answered.iter().filter(agrees).count() * 2 > self.baseline.questions.len() {
            _ if !self.findings().is_empty() => Verdict::Fail,
            true if self.doubtful_excess().is_none() => Verdict::Pass,
            _ => Verdict::Inconclusive,
        }
    }

    fn doubtful_excess(&self) -> Option<f64> {
        Some(typical_error(&self.errors())? / self.noise.typical).filter(|&it| it > DOUBTFUL_EXCESS)
    }

    pub fn to_report(&self) -> Report {
        let (mut report, errors) = (Report::default(), self.errors());
        (report.verdict, report.findings, report.notes) =
            (self.verdict(), self.findings(), self.notes.clone());
        (report.baseline, report.tolerance) =
            (Some(self.baseline.describe()), self.noise.tolerance);
        report.noise = errors.iter().copied().reduce(f64::max);
        report.typical_error = typical_error(&errors);
        report.typical_error_allowed = report.typical_error.map(|_| self.noise.typical);
        if errors.is_empty() && self.nan.is_none() {
            report.notes.push("The backend or the baseline has no logprobs, so only the answers' first words were compared.".into());
        }
        if let Some(excess) = self.doubtful_excess().filter(|_| report.findings.is_empty()) {
            report.notes.push(format!("The logprobs are {excess:.1} times as far from the baseline's as rounding explains, but the answers part too early to be sure. A stricter precision would decide it."));
        }
        let checked = |compared: &Compared| {
            let mut checked = Checked::default();
            (checked.name, checked.answer) =
                (compared.name.to_owned(), compared.answer.text.clone());
            checked.first_token_error = compared.errors.first().copied();
            checked.score = checked.first_token_error.map(|_| self.score(compared));
            checked
        };
        report.requests = self.answered.iter().map(checked).collect();
        report
    }

    fn errors(&self) -> Vec<f64> {
        self.answered.iter().flat_map(|it| &it.errors).copied().collect()
    }

    fn score(&self, compared: &Compared) -> f64 {
        let first = compared.errors.first().map_or(0.0, |error| error / self.noise.tolerance - 1.0);
        excess_score(&compared.errors, self.noise.typical).max(first.min(1.0))
    }

    fn findings(&self) -> Vec<Finding> {
        let logprobs = self.nan().or_else(|| self.logprobs());
        let choices = || self.choices().or_else(|| self.openings());
        let later = logprobs.or_else(choices);
        [self.prompts(), later, self.stops()].into_iter().flatten().collect()
    }

    /// On the first of the requests that it `applies` to.
    fn finding(
        &self,
        kind: Stage,
        applies: impl Fn(&Compared) -> bool,
    ) -> Option<(Finding, &Compared<'a>)> {
        let mut affected = self.answered.iter().filter(|it| applies(it));
        let (shown, mut finding) = (affected.next()?, Finding::default());
        (finding.kind, finding.requests_affected) = (kind, 1 + affected.count());
        (finding.request, finding.reproduce) = (shown.name.to_owned(), shown.reproduce.clone());
        Some((finding, shown))
    }

    fn prompts(&self) -> Option<Finding> {
        let (mut finding, shown) =
            self.finding(Stage::Prompt, |it| it.prompt_difference.is_some())?;
        (finding.summary, finding.position) = shown.prompt_difference.clone()?;
        finding.cause = "The server has another chat template, tokenizer or way of writing tools than the baseline's.".into();
        Some(finding)
    }

    fn nan(&self) -> Option<Finding> {
        let ((name, reproduce), mut finding) = (self.nan.clone()?, Finding::default());
        (finding.kind, finding.request, finding.reproduce) =
            (Stage::FirstToken, name.to_owned(), reproduce);
        (finding.requests_affected, finding.summary) =
            (1, "The backend's logprobs are NaN.".into());
        finding.cause = NAN_CAUSE.into();
        Some(finding)
    }

    fn logprobs(&self) -> Option<Finding> {
        let errors = self.errors();
        let total: f64 = self.answered.iter().map(|it| self.score(it)).sum();
        if total < FAILING_SCORE && excess_score(&errors, self.noise.typical) < 0.5 {
            return None;
        }
        let largest = errors.iter().copied().fold(0.0, f64::max);
        let (mut finding, shown) =
            self.finding(Stage::FirstToken, |it| it.errors.contains(&largest))?;
        finding.requests_affected = self
            .answered
            .iter()
            .filter(|it| typical_error(&it.errors) > Some(self.noise.typical))
            .count();
        let at = shown.errors.iter().position(|&error| error == largest)?;
        let (theirs, trusted) = (shown.answer.tokens.get(at)?, shown.trusted.tokens.get(at)?);
        let row = |(text, logprob): &(String, f64)| SideBySide {
            at: format!("{text:?}"),
            reference: (trusted.top.iter().find(|it| it.0 == *text))
                .map_or("unlisted".into(), |it| format!("{:.2}", it.1)),
            backend: format!("{logprob:.2}"),
        };
        (finding.position, finding.tokens) =
            (Some(at), theirs.top.iter().take(COMPARED).map(row).collect());
        finding.summary = format!(
            "The logprobs are off from the baseline's, by {largest:.2} nats at token {at}."
        );
        finding.cause = "The server computes another function than the baseline's did: compare their weights, precision, model config and kernels.".into();
        Some(finding)
    }

    /// A greedy server passes over its own best token only under a penalty.
    fn choices(&self) -> Option<Finding> {
        let share = |of: &dyn for<'c> Fn(&'c Compared) -> &'c Answer| {
            let answers = || self.answered.iter().filter(|it| !it.errors.is_empty()).map(of);
            let tokens: usize = answers().map(|it| it.tokens.len()).sum();
            answers().map(passed_over).sum::<usize>() as f64 / tokens.max(1) as f64
        };
        let (theirs, trusted) = (share(&|it| &it.answer), share(&|it| it.trusted));
        if theirs.max(trusted) < 2.0 * theirs.min(trusted) + 0.03 {
            return None;
        }
        let (mut finding, _) =
            self.finding(Stage::Answer, |it| passed_over(&it.answer) != passed_over(it.trusted))?;
        finding.summary = format!(
            "The backend passes over its own likeliest token {:.0}% of the time, and the baseline {:.0}%.",
            100.0 * theirs,
            100.0 * trusted
        );
        finding.cause = "The server has another default repetition penalty: look at its generation_config.json and its flags.".into();
        Some(finding)
    }

    /// All that is left to go by without logprobs.
    fn openings(&self) -> Option<Finding> {
        let differs =
            |it: &Compared| it.errors.is_empty() && opening(&it.answer) != opening(it.trusted);
        let (mut finding, shown) = self.finding(Stage::Answer, differs)?;
        let [theirs, trusted] = [&shown.answer, shown.trusted].map(opening);
        finding.summary =
            format!("The answer begins with {theirs:?}, and the baseline's with {trusted:?}.");
        finding.cause = "Rounding changes few answers so early: compare the two servers' weights, model config and sampling defaults.".into();
        (finding.requests_affected * 3 > self.baseline.questions.len() * 2).then_some(finding)
    }

    fn stops(&self) -> Option<Finding> {
        let goes_on = |Compared { answer, trusted, .. }: &Compared| {
            let ends_in_stop = trusted.tokens.last().is_some_and(|last| {
                last.text.is_empty() || !trusted.text.contains(last.text.trim())
            });
            trusted.is_finished
                && ends_in_stop
                && answer.shared_with(trusted) == trusted.tokens.len()
                && answer.tokens.len() > trusted.tokens.len()
        };
        let (mut finding, shown) = self.finding(Stage::Stop, goes_on)?;
        let at = shown.trusted.tokens.len() - 1;
        finding.position = Some(at);
        finding.summary = format!(
            "The baseline's turn ends with token {at}, and the backend wrote the same and went on."
        );
        finding.cause = "The server doesn't take that for an end-of-turn token: look at eos_token_id in its generation_config.json.".into();
        Some(finding)
    }
}

fn opening(answer: &Answer) -> &str {
    let text = answer.text.trim_start();
    &text[..text.floor_char_boundary(OPENING_BYTES)]
}

/// How many of its tokens lie clearly below the best at their place.
fn passed_over(answer: &Answer) -> usize {
    const CLEARLY: f64 = 0.2;
    let gaps = answer.tokens.iter().filter_map(|token| {
        Some(token.top.first()?.1 - token.top.iter().find(|it| it.0 == token.text)?.1)
    });
    gaps.filter(|&gap| gap > CLEARLY).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_that_are_too_large_and_too_few_are_no_pass() {
        let (baseline, trusted) =
            (Baseline::new(String::new(), String::new(), Vec::new()), Answer::default());
        let verdict = |times_allowed: f64| {
            let mut errors = vec![times_allowed * Noise::BITS_8.typical; 12];
            errors[0] = Noise::BITS_8.typical;
            let compared = Compared {
                name: "short",
                reproduce: String::new(),
                answer: Answer::default(),
                trusted: &trusted,
                errors,
                prompt_difference: None,
            };
            let (noise, answered) = (Noise::BITS_8, vec![compared]);
            Comparison { baseline: &baseline, noise, answered, nan: None, notes: vec![] }.verdict()
        };
        assert_eq!([1.0, 1.8].map(verdict), [Verdict::Pass, Verdict::Inconclusive]);
    }
}
