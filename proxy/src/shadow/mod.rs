//! Has the reference judge a sample of finished exchanges. No request ever waits for it.

mod answer;
mod first_token;
mod reference;
mod supervisor;

use std::path::PathBuf;
use std::sync::Arc;

use plumbline_config::{Config, Mode};
use tokio::sync::watch;

pub use answer::Part;

use crate::backend::{Backend, HttpClient};
use crate::exchange::Exchange;
use crate::queue::Queue;
use crate::shared::Shared;
use reference::{Reference, Standing};

pub struct Shadow {
    samples: Queue<Sample>,
    standing: watch::Sender<Standing>,
}

struct Sample {
    exchange: Arc<Exchange>,
    backend: Arc<Backend>,
    /// "sample" if chance picked it, "rescue" if it looked bad.
    trigger: &'static str,
}

impl Shadow {
    pub fn new(config: &Config, has_model: bool) -> Self {
        let is_on = has_model && config.samples() && config.mode != Mode::Bypass;
        let standing = if is_on { Standing::Starting } else { Standing::Off };
        Self { samples: Queue::new(), standing: watch::Sender::new(standing) }
    }

    /// Queues an exchange if chance picks it, or if `backend`'s answer looped.
    pub fn offer(&self, exchange: &Arc<Exchange>, backend: &Arc<Backend>, looped: bool) {
        let chance = exchange.plan.sample;
        if chance == 0.0 || *self.standing.borrow() == Standing::Off {
            return;
        }
        let trigger = match (fastrand::f64() < chance, looped) {
            (true, _) => "sample",
            (false, true) => "rescue",
            (false, false) => return,
        };
        let sample =
            Sample { exchange: Arc::clone(exchange), backend: Arc::clone(backend), trigger };
        if !self.samples.offer(sample, exchange.request.size()) {
            exchange.shared.metrics.shadow_skipped.count(["queue_full"]);
        }
    }

    pub fn is_up(&self) -> bool {
        matches!(*self.standing.borrow(), Standing::Up(_))
    }

    pub fn status(&self) -> &'static str {
        self.standing.borrow().name()
    }
}

/// Looks after the reference and works through the samples, for ever.
pub async fn run(shared: Arc<Shared>, client: HttpClient, program: PathBuf) {
    let (Some(model), shadow) = (&shared.model, &shared.shadow) else { return };
    if *shadow.standing.borrow() == Standing::Off {
        return;
    }
    let reference = Reference { client, standing: &shadow.standing };
    let keep_up = async {
        match &shared.config.shadow.url {
            Some(url) => reference.watch(url).await,
            None => supervisor::supervise(&shared, &program, &shadow.standing).await,
        }
    };
    let judge = async {
        loop {
            let sample = shadow.samples.next().await;
            if let Err(reason) = first_token::check(&sample, model, &reference).await {
                shared.metrics.shadow_skipped.count([reason]);
                tracing::debug!(
                    request_id = sample.exchange.id,
                    reason,
                    "the shadow skipped a request"
                );
            }
        }
    };
    tokio::join!(keep_up, judge);
}
