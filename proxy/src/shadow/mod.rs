//! Has the reference judge a sample of finished exchanges. No request ever waits for it.
//!
//! `live` turns an exchange into a [`judge::Case`], and [`judge`] that into a score. What scores
//! lead to is the business of `crate::court`.

mod answer;
pub mod judge;
mod live;
mod plain;
pub mod probe;
mod reference;
mod supervisor;
mod tokens;
mod trusted;

use std::path::Path;
use std::sync::Arc;

use futures_util::future::join_all;
use plumbline_config::{Config, Mode};

pub use answer::{Answer, Part};
pub use live::judge_again;
pub use supervisor::run_once;

use crate::backend::HttpClient;
use crate::exchange::Exchange;
use crate::queue::Queue;
use crate::shared::{Current, Error};
use reference::{Reference, Standing};

/// Samples being judged at once, which a reference on a GPU scores as one batch.
const JUDGES: usize = 8;

pub struct Shadow {
    pub reference: Reference,
    samples: Queue<Sample>,
}

struct Sample {
    exchange: Arc<Exchange>,
    parts: Vec<Part>,
    /// The first part's prompt, as its `usage` counted it.
    prompt_tokens: Option<u64>,
    /// Whether chance picked it. Any other was picked for looking bad, and would bias the statistics.
    is_random: bool,
}

impl Shadow {
    pub fn new(config: &Config) -> Result<Self, Error> {
        let client = HttpClient::new(config.shadow.tls.as_ref())?;
        Ok(Self { samples: Queue::new(), reference: Reference::new(config, client, is_on(config)) })
    }

    /// Whether two configurations mean the same reference, which then needs no restart.
    pub fn is_same(old: &Config, new: &Config) -> bool {
        let (a, b) = (&old.shadow, &new.shadow);
        is_on(old) == is_on(new)
            && (&a.url, &a.key, &a.tls, a.max_tokens) == (&b.url, &b.key, &b.tls, b.max_tokens)
            && supervisor::arguments(old) == supervisor::arguments(new)
    }

    /// Ends its work, once a reload has replaced it.
    pub fn close(&self) {
        self.reference.standing.send_replace(Standing::Off);
        // Each sample keeps its configuration alive, and that keeps this queue alive.
        self.samples.clear();
    }

    /// Queues an exchange if chance picks it, or if it looped or moved.
    pub fn offer(&self, exchange: &Arc<Exchange>, parts: Vec<Part>, prompt_tokens: Option<u64>) {
        let is_random = fastrand::f64() < exchange.plan.sample;
        let looks_bad = parts.len() > 1 || parts.iter().any(|part| part.looped);
        if parts.is_empty() || !self.reference.is_on() || !(is_random || looks_bad) {
            return;
        }
        let sample = Sample { exchange: Arc::clone(exchange), parts, prompt_tokens, is_random };
        if !self.samples.offer(sample, exchange.size()) {
            exchange.shared.metrics.shadow_skipped.count(["all", "queue_full"]);
        }
    }
}

fn is_on(config: &Config) -> bool {
    config.model.is_some() && config.samples() && config.mode != Mode::Bypass
}

/// Looks after the reference and works through the samples, for ever. It outlives reloads, so it
/// holds no `Shared`.
pub async fn run(
    shadow: Arc<Shadow>,
    config: Arc<Config>,
    current: Current,
    program: impl AsRef<Path>,
) {
    if !shadow.reference.is_on() {
        return;
    }
    let keep_up = async {
        match &config.shadow.url {
            Some(url) => shadow.reference.watch(url).await,
            None => supervisor::supervise(&shadow, &config, &current, program.as_ref()).await,
        }
    };
    let judges = (0..JUDGES).map(|_| async {
        loop {
            live::judge_sample(shadow.samples.next().await).await;
        }
    });
    tokio::join!(keep_up, join_all(judges));
}
