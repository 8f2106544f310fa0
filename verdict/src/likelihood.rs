//! How likely a server with noisy logits is to choose a token.
//!
//! Noise in logits acts like a higher temperature, and blurs the edge of top-k, top-p and min-p.
//! That holds at temperature 0 too, so greedy and sampled answers are weighed alike.

use crate::Noise;
use crate::sampler::Choice;

/// Of its bet, what the test for a gross fault puts on tokens that the reference doesn't even list.
const ON_UNLISTED: f64 = 0.15;
/// The multiples of the noise that the mean test allows, and that it bets on. It adds up every
/// token, and so needs room for a fit that is a little off.
const MEAN_TEST: [f64; 2] = [1.3, 3.2];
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
    let under = |noise| -> f64 { heats(noise).iter().map(|&(heat, share)| share * at(heat)).sum() };
    let far = (1.5 * noise.typical).max(0.8);
    let is_unlisted = choice.listed.last().is_some_and(|&(_, last)| logit < last);
    let gross = (1.0 - ON_UNLISTED) * (0.75 * at(far) + 0.25 * at(3.0 * far))
        + ON_UNLISTED * f64::from(is_unlisted);
    let [allowed, faulty] = MEAN_TEST.map(|factor| under(noise.times(factor)));
    LogRatios { gross: log_ratio(gross, under(noise)), mild: log_ratio(faulty, allowed) }
}

fn log_ratio(faulty: f64, healthy: f64) -> f64 {
    // Where both chances vanish, the healthy one did so first.
    let ratio = if healthy == 0.0 { f64::INFINITY } else { (faulty / healthy).ln() };
    if ratio.is_nan() { 0.0 } else { ratio }
}

/// The temperatures that noise adds, each with its share of positions. They fit a real server's
/// choices, and the last allows for a router's tie that moves every logit.
fn heats(Noise { typical, high, tolerance }: Noise) -> [(f64, f64); 4] {
    [
        (0.35 * typical, 0.75),
        (0.27 * high, 0.225),
        (0.3 * tolerance, 0.023),
        (0.8 * tolerance, 0.002),
    ]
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
