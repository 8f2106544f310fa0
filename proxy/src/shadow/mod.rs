//! Has the reference judge a sample of finished exchanges. No request ever waits for it.
//!
//! `live` turns an exchange into a [`judge::Case`], and [`judge`] that into a score. What scores
//! lead to is the business of `crate::court`.

mod answer;
pub mod judge;
mod live;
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
use crate::shared::Shared;
use reference::Reference;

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
    pub fn new(config: &Config, client: HttpClient, has_model: bool) -> Self {
        let is_on = has_model && config.samples() && config.mode != Mode::Bypass;
        Self { samples: Queue::new(), reference: Reference::new(config, client, is_on) }
    }

    /// Queues an exchange if chance picks it, or if it looped or moved.
    pub fn offer(&self, exchange: &Arc<Exchange>, parts: Vec<Part>, prompt_tokens: Option<u64>) {
        let is_random = fastrand::f64() < exchange.plan.sample;
        let looks_bad = parts.len() > 1 || parts.iter().any(|part| part.looped);
        if parts.is_empty() || !self.reference.is_on() || !(is_random || looks_bad) {
            return;
        }
        let sample = Sample { exchange: Arc::clone(exchange), parts, prompt_tokens, is_random };
        if !self.samples.offer(sample, exchange.request.size()) {
            exchange.shared.metrics.shadow_skipped.count(["all", "queue_full"]);
        }
    }
}

/// Looks after the reference and works through the samples, for ever.
pub async fn run(shared: Arc<Shared>, program: impl AsRef<Path>) {
    let (Some(model), shadow) = (&shared.model, &shared.shadow) else { return };
    if !shadow.reference.is_on() {
        return;
    }
    let keep_up = async {
        match &shared.config.shadow.url {
            Some(url) => shadow.reference.watch(url).await,
            None => supervisor::supervise(&shared, program.as_ref()).await,
        }
    };
    let judges = (0..JUDGES).map(|_| async {
        loop {
            live::judge_sample(model, shadow.samples.next().await).await;
        }
    });
    tokio::join!(keep_up, join_all(judges));
}
