//! Turns a time into an outcome that the bets can take: slow, or not.
//!
//! A request is slow if it takes longer than the stable group's median, and the canary's if it takes
//! longer than that by more than the margin. The limits are fixed before the coin is tossed, so the
//! bets stay fair, and a canary that is slower by just the margin is as often slow as the others.

use std::collections::VecDeque;

use super::Group;

/// By how much the canary's share of slow requests may exceed the stable one.
pub const SLOW_SHARE_MARGIN: f64 = 0.1;
/// The median is that of so many of the latest stable times, and unknown before the fewest.
const RECENT_TIMES: usize = 63;
const FEWEST_TIMES: usize = 5;

/// One kind of time, in seconds.
pub struct Latency {
    margin: f64,
    slack: f64,
    recent: VecDeque<f64>,
    median: Option<f64>,
}

impl Latency {
    /// The canary may take longer by the part `margin`, and by `slack` on top, which nobody would notice.
    pub fn new(margin: f64, slack: f64) -> Self {
        Self { margin, slack, recent: VecDeque::new(), median: None }
    }

    /// From when on the next request is slow, if it goes to `group`.
    pub fn limit(&self, group: Group) -> Option<f64> {
        self.median.map(|median| match group {
            Group::Canary => median * (1.0 + self.margin) + self.slack,
            Group::Stable => median,
        })
    }

    /// Takes a stable request's time.
    pub fn learn(&mut self, seconds: f64) {
        self.recent.truncate(RECENT_TIMES - 1);
        self.recent.push_front(seconds);
        let mut times = Vec::from(self.recent.clone());
        let middle = times.len() / 2;
        let median = *times.select_nth_unstable_by(middle, f64::total_cmp).1;
        self.median = (self.recent.len() >= FEWEST_TIMES).then_some(median);
    }
}
