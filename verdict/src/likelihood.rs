//! How likely a server with noisy logits is to choose a token.
//!
//! Noise in logits acts like a higher temperature, and blurs the edge of top-k, top-p and min-p.
//! That holds at temperature 0 too, so greedy and sampled answers are weighed alike.

use crate::Noise;
use crate::sampler::Choice;

/// The temperature that an error of one nat adds, as fitted to a real server's choices.
const HEAT_PER_NAT: f64 = 0.45;
/// The mean test bets on this much more noise than is allowed.
const MILD_FAULT: f64 = 2.5;
/// Tokens further below the best than this, in tempered logits, add nothing to a sum.
const NEGLIGIBLE: f64 = 25.0;

/// ln(faulty / healthy) of a token's chances. For a healthy backend, the exponential of each has a
/// mean of at most 1, which is what bounds the chance of high evidence.
pub struct LogRatios {
    /// For logits that are far off.
    pub gross: f64,
    /// For logits that are a little noisier than they should be.
    pub mild: f64,
}

/// Of the token that has this `logit`.
pub fn log_ratios(choice: &Choice, logit: f64, temperature: f64, noise: Noise) -> LogRatios {
    let at = |heat: f64| chance(choice, logit, temperature, heat);
    let under = |noise: Noise| -> f64 {
        noise.levels().iter().map(|(error, share)| share * at(HEAT_PER_NAT * error)).sum()
    };
    let far = (1.5 * noise.typical).max(0.8);
    let (healthy, gross) = (under(noise), 0.65 * at(far) + 0.35 * at(3.0 * far));
    // Where both chances vanish, the healthy one did so first.
    let ratio = |faulty: f64| if healthy == 0.0 { f64::INFINITY } else { (faulty / healthy).ln() };
    let [gross, mild] = [gross, under(noise.times(MILD_FAULT))]
        .map(|faulty| Some(ratio(faulty)).filter(|it| !it.is_nan()).unwrap_or(0.0));
    LogRatios { gross, mild }
}

fn chance(choice: &Choice, logit: f64, temperature: f64, heat: f64) -> f64 {
    let warmer = temperature.hypot(heat);
    let past_edge = |logit: f64| (choice.floor - logit).max(0.0) * (heat.recip() - warmer.recip());
    let weight = |logit: f64, highest: f64| (logit / warmer - past_edge(highest)).exp();

    // Unlisted tokens are one outcome, with their whole weight.
    let last = choice.listed.last().map_or(0.0, |&(_, logit)| logit);
    let all_unlisted =
        if choice.unlisted > 0.0 { temperature * choice.unlisted.ln() } else { last };
    let is_listed = logit >= last;
    let unlisted = weight(if is_listed { all_unlisted } else { all_unlisted.max(logit) }, last);

    let listed = choice.listed.iter().take_while(|(_, logit)| *logit > -NEGLIGIBLE * warmer);
    let total = unlisted + listed.map(|&(_, logit)| weight(logit, logit)).sum::<f64>();
    (if is_listed { weight(logit, logit) } else { unlisted }) / total
}

/// The same as [`LogRatios::mild`], for the error in a first token's logprobs.
pub fn first_token_log_ratio(error: f64, noise: Noise) -> f64 {
    /// A model is least sure there, and its errors are larger.
    const FIRST_TOKEN: f64 = 1.4;
    /// Of the standard normal distribution.
    const NINTH_DECILE: f64 = 1.28;
    let spread = (noise.high / noise.typical).ln() / NINTH_DECILE;
    let deviations = ((error / (FIRST_TOKEN * noise.typical)).ln() / spread).clamp(-3.0, 3.0);
    let shift = 2f64.ln() / spread;
    shift * deviations - shift * shift / 2.0
}
