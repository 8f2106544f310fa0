//! Which requests' times can be compared, and from when on they are slow.
//!
//! A canary gets little traffic, so its prefix cache is cold. The first token is therefore timed only
//! where neither group can have more of the prompt cached than the other.

use std::collections::HashMap;
use std::time::Duration;

use plumbline_config::Margins;
use plumbline_protocol::request::{Medium, RequestInfo};
use plumbline_verdict::canary::{Group, Latency};
use tokio::time::Instant;

const FIRST_TOKEN_SLACK: f64 = 0.05;
const BETWEEN_TOKENS_SLACK: f64 = 0.002;
/// A shorter system prompt, cached or not, makes no difference that could be measured.
const SHORT_PREAMBLE: usize = 2048;
/// For so long, the stable group may have a system prompt cached from before the rollout.
const CACHE_LIFETIME: Duration = Duration::from_secs(600);
/// At least so many of the latest prefixes are remembered.
const PREFIXES: usize = 1 << 14;

pub struct Timing {
    /// For whole answers, and for streams.
    first_token: [Latency; 2],
    between_tokens: Latency,
    /// For a prefix's hash, whether each group has had it: the latest ones, and those before.
    sent: [HashMap<u64, [bool; 2]>; 2],
    began: Instant,
}

/// From when on one request is slow. Without a limit it isn't compared.
#[derive(Clone, Copy)]
pub struct Limits {
    pub first_token: Option<f64>,
    pub between_tokens: Option<f64>,
    is_uncached: bool,
    is_stream: bool,
}

impl Timing {
    pub fn new(margins: Margins) -> Self {
        Self {
            first_token: [(); 2].map(|()| Latency::new(margins.first_token, FIRST_TOKEN_SLACK)),
            between_tokens: Latency::new(margins.between_tokens, BETWEEN_TOKENS_SLACK),
            sent: Default::default(),
            began: Instant::now(),
        }
    }

    /// Whether a request has limits doesn't depend on its `group`.
    pub fn enrol(&mut self, request: &RequestInfo, group: Group) -> Limits {
        let is_uncached = match request.conversation {
            Some(conversation) => {
                let is_short = conversation.preamble_bytes < SHORT_PREAMBLE;
                let is_preamble_even = match self.note(conversation.preamble, group) {
                    [false, false] => self.began.elapsed() > CACHE_LIFETIME,
                    [canary, stable] => canary == stable,
                };
                let [canary, stable] = self.note(!conversation.id, group);
                conversation.is_first_turn && canary == stable && (is_short || is_preamble_even)
            }
            None => request.medium != Medium::Text,
        };
        let first_token = &self.first_token[usize::from(request.stream)];
        Limits {
            first_token: first_token.limit(group).filter(|_| is_uncached),
            between_tokens: self.between_tokens.limit(group),
            is_uncached,
            is_stream: request.stream,
        }
    }

    /// Gives which groups had had the prefix before.
    fn note(&mut self, prefix: u64, group: Group) -> [bool; 2] {
        let [latest, earlier] = &mut self.sent;
        if latest.len() >= PREFIXES {
            *earlier = std::mem::take(latest);
        }
        let groups =
            latest.entry(prefix).or_insert_with(|| earlier.remove(&prefix).unwrap_or_default());
        let before = *groups;
        groups[group as usize] = true;
        before
    }

    /// Takes a stable request's times.
    pub fn learn(&mut self, limits: Limits, first_token: Option<f64>, between_tokens: Option<f64>) {
        if let Some(seconds) = first_token.filter(|_| limits.is_uncached) {
            self.first_token[usize::from(limits.is_stream)].learn(seconds);
        }
        between_tokens.into_iter().for_each(|seconds| self.between_tokens.learn(seconds));
    }
}
