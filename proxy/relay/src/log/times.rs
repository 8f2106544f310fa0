//! How soon and how fast the first backend writes. The clock is read twice for an answer.

use plumbline_protocol::event::Delta;
use plumbline_request::exchange::Exchange;
use plumbline_request::observer::Times;

/// Servers differ in how many tokens a chunk has, so tokens are counted by their text.
const TOKEN_BYTES: f64 = 4.0;
/// A shorter answer shows no pace.
const FEWEST_BYTES: usize = 32;

#[derive(Default)]
pub struct Stopwatch {
    pub times: Times,
    bytes_after_first: usize,
}

impl Stopwatch {
    pub fn record(&mut self, exchange: &Exchange, delta: &Delta) {
        let (info, now) = (&exchange.request.info, || exchange.arrived.elapsed().as_secs_f64());
        let Some(first) = self.times.first_token else {
            let has_come = delta.finish.is_some() || (info.stream && delta.has_text());
            self.times.first_token = has_come.then(now);
            return;
        };
        let arguments: usize = delta.calls.iter().map(|call| call.arguments.len()).sum();
        self.bytes_after_first += delta.reasoning.len() + delta.content.len() + arguments;
        if delta.finish.is_some()
            && info.stream
            && info.choices == 1
            && self.bytes_after_first >= FEWEST_BYTES
        {
            self.times.between_tokens =
                Some((now() - first) * TOKEN_BYTES / self.bytes_after_first as f64);
        }
    }
}
