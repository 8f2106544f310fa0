//! Adds up how one later server has done beside the first.

use plumbline_verdict::paired::{Estimate, Outcomes};
use plumbline_verdict::{ErrorCounts, Noise};
use serde::Serialize;

use super::server::Replayed;
use crate::incidents::Text;
use crate::noise::{self, Allowance};
use crate::scoring::WRONG_SCORE;

/// Answers may be longer, shorter or slower by this factor.
const ALLOWED_FACTOR: f64 = 1.25;
/// And slower by so many seconds on top, which nobody would notice.
const SLACK: f64 = 0.05;
/// An error in logprobs that stands for NaN.
pub const NAN_ERROR: f64 = 100.0;
/// A first token's errors are this much larger than those of later ones.
const FIRST_TOKEN: f64 = 1.4;
const EXAMPLES: usize = 5;
const EXAMPLE_BYTES: usize = 4000;

type IsWrong = fn(&Replayed) -> Option<bool>;

/// The gravest first.
const SHARES: [(&str, IsWrong); 5] = [
    ("errors", |it| Some(it.error.is_some())),
    ("loops", |it| Some(it.attempt.looped)),
    ("broken", |it| Some(it.attempt.is_broken)),
    ("wrong", |it| {
        it.assessment
            .as_ref()
            .map(|scored| scored.score() >= WRONG_SCORE || scored.flaw(it.attempt.looped).is_some())
    }),
    ("cut", |it| Some(it.attempt.hit_length)),
];

/// What the one-token probes of a request have shown.
#[derive(Default)]
pub struct Probed {
    /// How the prompts differ, if they could be compared and do.
    pub prompt: Option<Option<String>>,
    /// Between the two servers, and between two runs of the first.
    pub error: Option<f64>,
    pub own_error: Option<f64>,
}

#[derive(Default)]
pub struct Tally {
    shares: [Outcomes; SHARES.len()],
    prompts: Outcomes,
    errors: Vec<f64>,
    own_errors: ErrorCounts,
    /// Each pair of lengths, of times to the first token and of whole times.
    amounts: [Vec<(f64, f64)>; 3],
    examples: Vec<Example>,
}

#[derive(Serialize)]
pub struct Comparison {
    pub backend: String,
    pub worse: bool,
    pub measures: Vec<Measure>,
    /// The worst first.
    pub examples: Vec<Example>,
}

#[derive(Serialize)]
pub struct Measure {
    pub name: &'static str,
    /// `share`, `bytes`, `seconds` or `nats`.
    pub unit: &'static str,
    pub requests: u64,
    pub first: Option<Estimate>,
    pub later: Option<Estimate>,
    /// The difference for a share, the error for logprobs, and else the ratio.
    pub change: Option<Estimate>,
    pub worse: bool,
}

#[derive(Serialize)]
pub struct Example {
    pub id: String,
    pub why: String,
    /// The end of the request's text.
    pub prompt: String,
    pub first: String,
    pub later: String,
    #[serde(skip)]
    gravity: f64,
}

impl Tally {
    pub fn add(&mut self, id: &str, prompt: &str, [first, later]: [&Replayed; 2], probed: Probed) {
        let mut faults = Vec::new();
        let is_answered = first.error.is_none() && later.error.is_none();
        for (outcomes, (name, is_wrong)) in self.shares.iter_mut().zip(SHARES) {
            if let Some((first, later)) =
                is_wrong(first).zip(is_wrong(later)).filter(|_| is_answered || name == "errors")
            {
                outcomes.add(first, later);
                faults.push((later && !first).then(|| name.to_owned()));
            }
        }
        if let Some(difference) = probed.prompt {
            self.prompts.add(false, difference.is_some());
            faults.push(difference);
        }
        self.errors.extend(probed.error);
        self.own_errors.extend(probed.own_error);
        // A loop's length, and its time, are counted as the loop.
        if is_answered && !(first.attempt.looped || later.attempt.looped) {
            let amounts = |it: &Replayed| {
                let bytes = it.part.as_ref().map(|part| {
                    Text::of(&part.answer).passages().map(|it| it.1.len() as f64).sum()
                });
                [
                    bytes,
                    it.times.first_token.filter(|_| it.times.between_tokens.is_some()),
                    Some(it.seconds),
                ]
            };
            for ((pairs, first), later) in
                self.amounts.iter_mut().zip(amounts(first)).zip(amounts(later))
            {
                pairs.extend(first.zip(later));
            }
        }

        let error = probed.error.filter(|&error| error > Noise::BITS_16.tolerance);
        let gravity = faults
            .iter()
            .position(Option::is_some)
            .map_or(0.0, |at| 1e3 * (SHARES.len() + 1 - at) as f64);
        faults.push(
            error.map(|error| format!("the first token's logprobs are {error:.2} nats apart")),
        );
        let why = Vec::from_iter(faults.into_iter().flatten()).join(", ");
        if !why.is_empty() {
            let prompt = prompt
                [prompt.ceil_char_boundary(prompt.len().saturating_sub(EXAMPLE_BYTES))..]
                .to_owned();
            let gravity = gravity + error.unwrap_or(0.0);
            self.examples.push(Example {
                id: id.to_owned(),
                why,
                prompt,
                first: show(first),
                later: show(later),
                gravity,
            });
            self.examples.sort_by(|a, b| b.gravity.total_cmp(&a.gravity));
            self.examples.truncate(EXAMPLES);
        }
    }

    pub fn finish(self, backend: &str, allowance: Allowance) -> Comparison {
        let share = |name, outcomes: &Outcomes, worse| {
            let requests = outcomes.total();
            let [first, later] = outcomes
                .wrong()
                .map(|count| (requests > 0).then(|| Estimate::of_share(count, requests)));
            Measure {
                name,
                unit: "share",
                requests,
                first,
                later,
                change: later.map(|_| outcomes.difference()),
                worse,
            }
        };
        let shares = SHARES
            .iter()
            .zip(&self.shares)
            .map(|((name, _), it)| share(*name, it, it.is_later_worse()));
        let mut measures: Vec<_> = shares.collect();
        // No chance makes a prompt differ.
        measures.push(share("prompts", &self.prompts, self.prompts.wrong()[1] > 0));

        let allowed = noise::beside_spread(
            allowance,
            self.own_errors.noise().filter(|_| self.own_errors.count() >= 30.0),
        );
        let error = Estimate::of_median(&self.errors);
        let is_off = error.is_some_and(|it| {
            it.value == NAN_ERROR || it.low > Some(FIRST_TOKEN * allowed.typical)
        });
        // Two servers that differ don't say which is right, and the reference does.
        let is_cleared = measures.iter().any(|it| {
            it.name == "wrong"
                && it.later.zip(it.first).is_some_and(|(later, first)| later.value < first.value)
        });
        let requests = self.errors.len() as u64;
        measures.push(Measure {
            name: "logprobs",
            unit: "nats",
            requests,
            first: None,
            later: None,
            change: error,
            worse: is_off && !is_cleared,
        });

        let kinds = [("length", "bytes"), ("first_token", "seconds"), ("latency", "seconds")];
        for ((name, unit), pairs) in kinds.into_iter().zip(&self.amounts) {
            let median = |of: &dyn Fn(f64, f64) -> f64| {
                Estimate::of_median(&Vec::from_iter(
                    pairs.iter().map(|&(first, later)| of(first, later)),
                ))
            };
            let least = if unit == "bytes" { 1.0 } else { 1e-6 };
            let change = median(&|first, later| later.max(least) / first.max(least));
            let worse = match unit {
                "bytes" => change.is_some_and(|it| {
                    it.low > Some(ALLOWED_FACTOR)
                        || it.high.is_some_and(|high| high < ALLOWED_FACTOR.recip())
                }),
                _ => median(&|first, later| later - ALLOWED_FACTOR * first)
                    .is_some_and(|it| it.low > Some(SLACK)),
            };
            let (first, later, requests) =
                (median(&|first, _| first), median(&|_, later| later), pairs.len() as u64);
            measures.push(Measure { name, unit, requests, first, later, change, worse });
        }
        let worse = measures.iter().any(|it| it.worse);
        Comparison { backend: backend.to_owned(), worse, measures, examples: self.examples }
    }
}

fn show(replayed: &Replayed) -> String {
    let text = replayed.part.as_ref().map(|part| Text::of(&part.answer)).unwrap_or_default();
    let passages = text.passages().filter(|(_, text)| !text.is_empty());
    let passages =
        passages.map(
            |(name, text)| {
                if name == "content" { text.to_owned() } else { format!("[{name}] {text}") }
            },
        );
    let mut all =
        Vec::from_iter(replayed.error.iter().map(|it| format!("[error] {it}")).chain(passages))
            .join("\n");
    if all.len() > EXAMPLE_BYTES {
        all.replace_range(all.floor_char_boundary(EXAMPLE_BYTES).., "…");
    }
    all
}
