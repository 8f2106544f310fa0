//! Compares the prompt that a backend used with the canonical one, after the answer is complete.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use plumbline_canonicalizer::Prompt;
use plumbline_config::CanonicalizeMode;
use tokio::time::Instant;

use super::difference::{Likeness, Reported};
use super::{Model, force};
use crate::backend::{Backend, Sender};
use crate::dialect;
use crate::exchange::Exchange;
use crate::queue::Queue;
use crate::shared::Shared;

/// A read-back makes the backend tokenize a prompt a second time, so they are rationed.
const READ_BACK_INTERVAL: Duration = Duration::from_secs(1);
const READ_BACK_BURST: u32 = 20;

pub struct Verifier(Queue<Job>);

struct Job {
    exchange: Arc<Exchange>,
    backend: Arc<Backend>,
    /// From the answer's `usage`, if it had one.
    prompt_tokens: Option<u64>,
}

impl Verifier {
    pub fn new() -> Self {
        Self(Queue::new())
    }

    pub fn offer(
        &self,
        exchange: &Arc<Exchange>,
        backend: &Arc<Backend>,
        prompt_tokens: Option<u64>,
    ) {
        if exchange.canonical.is_none() || exchange.plan.canonicalize == CanonicalizeMode::Off {
            return;
        }
        if exchange.original.is_some() && !exchange.asked.renders_as_chat {
            return exchange.shared.metrics.prompts_skipped.count(["other_api"]);
        }
        let job =
            Job { exchange: Arc::clone(exchange), backend: Arc::clone(backend), prompt_tokens };
        if !self.0.offer(job, exchange.size()) {
            exchange.shared.metrics.prompts_skipped.count(["queue_full"]);
        }
    }
}

/// Works through the queue, for ever.
pub async fn verify_queued(verifier: Arc<Verifier>) {
    let mut ration = Ration { seen: HashSet::new(), full_at: Instant::now() };
    loop {
        let job = verifier.0.next().await;
        let shared = &job.exchange.shared;
        let Some(model) = &shared.model else { continue };
        if let Err(reason) = verify(model, &job, &mut ration).await {
            shared.metrics.prompts_skipped.count([reason]);
        }
    }
}

async fn verify(model: &Model, job: &Job, ration: &mut Ration) -> Result<(), &'static str> {
    let Job { exchange, backend, prompt_tokens } = job;
    let (shared, tokenizer) = (&exchange.shared, model.tokenizer());
    let mut is_forced = false;
    if let Some(reason) = force::reason_to_force(exchange, backend) {
        is_forced = force::is_forced(exchange, backend).await;
        if is_forced {
            shared.metrics.prompts_enforced.count([backend.name(), reason]);
        } else {
            shared.metrics.prompts_skipped.count(["cannot_force"]);
        }
    }
    let (is_new_shape, may_ask) = if is_forced { (false, false) } else { ration.take(job) };
    if !may_ask && prompt_tokens.is_none() {
        return Ok(());
    }
    // A failure to render has been counted where it happened.
    let Some(prompt) = exchange.prompt().await else { return Ok(()) };
    if !prompt.expanded {
        return Err("unknown_size");
    }

    let mut request = exchange.request_for(backend).await.map_err(|_| "unreported")?;
    let has_media = prompt.media > 0;
    let ids = if may_ask { dialect::prompt_ids(backend, &request, has_media).await } else { None };
    let reported = match (ids, prompt_tokens) {
        (Some(ids), _) => Reported::Ids(ids),
        (None, Some(count)) => Reported::Count(*count as usize),
        (None, None) if is_new_shape => {
            request.ask_one_token();
            let count = backend.prompt_tokens(Sender::Probe, &request).await;
            Reported::Count(count.ok_or("unreported")? as usize)
        }
        (None, None) => return Err("unreported"),
    };
    let likeness = reported.compare(prompt, tokenizer);
    // The same text split another way changes the count too, and only ids could tell.
    let is_rationed = !is_forced && !may_ask && dialect::reads_back(backend, has_media);
    if likeness == Likeness::Count && is_rationed {
        return Err("rationed");
    }
    let fault = force::known_fault(exchange, backend).filter(|_| !is_forced);
    // Moved images and joined parts can leave the count as it was.
    if fault.is_some() && likeness == Likeness::Same && matches!(reported, Reported::Count(_)) {
        return Err("count_only");
    }
    let describe = || reported.describe(prompt, tokenizer, exchange.plan.log_text);
    // Equal counts would drown out the few read-backs, which alone show a wrong token.
    if !is_rationed {
        exchange.ticket.prompt_checked(backend, likeness.agrees());
    }
    record(shared, backend, Some(exchange), &reported, likeness, fault, describe);
    Ok(())
}

/// Records the comparison of one of our own prompts, whose text is no secret.
pub(super) fn record_probe(
    shared: &Shared,
    model: &Model,
    backend: &Backend,
    prompt: &Prompt,
    reported: &Reported,
) {
    let likeness = reported.compare(prompt, model.tokenizer());
    if !likeness.agrees() && shared.config.canonicalize.mode != CanonicalizeMode::Off {
        let describe = || reported.describe(prompt, model.tokenizer(), true);
        record(shared, backend, None, reported, likeness, None, describe);
    }
}

fn record(
    shared: &Shared,
    backend: &Backend,
    exchange: Option<&Exchange>,
    reported: &Reported,
    likeness: Likeness,
    known_fault: Option<&'static str>,
    describe: impl FnOnce() -> String,
) {
    let (name, metrics) = (backend.name(), &shared.metrics);
    let result = if likeness.agrees() { likeness.name() } else { "different" };
    metrics.prompt_checks.count([name, reported.means(), result]);
    if likeness == Likeness::Same {
        return;
    }
    let kind = known_fault.filter(|_| !likeness.agrees()).unwrap_or(likeness.name());
    let mut tally = backend.tally();
    if !likeness.agrees() {
        metrics.prompt_mismatches.count([name, kind]);
        tally.prompt_mismatches += 1;
    }
    if tally.logged.contains(&kind) {
        return;
    }
    tally.logged.push(kind);
    drop(tally);
    let request_id = exchange.map_or("probe", |exchange| &exchange.id);
    let trace_id = exchange.and_then(Exchange::trace_id);
    if likeness.agrees() {
        tracing::info!(
            backend = name,
            request_id,
            trace_id,
            "the backend splits the same prompt into other tokens: {}",
            describe()
        );
    } else {
        tracing::warn!(
            backend = name,
            request_id,
            trace_id,
            kind,
            "prompt mismatch: {}. If the server has a template of its own, give it as \
             model.template; to send the canonical ids, set canonicalize.mode = \"enforce\"",
            describe()
        );
    }
}

/// Which requests get a read-back: the first of each shape on each backend, and a trickle of others.
struct Ration {
    seen: HashSet<(usize, [bool; 3])>,
    /// When the whole burst will be available again.
    full_at: Instant,
}

impl Ration {
    /// Whether the request's shape is new, and whether the backend may be asked about it.
    fn take(&mut self, job: &Job) -> (bool, bool) {
        let asked = &job.exchange.asked;
        let is_new = self
            .seen
            .insert((job.backend.id, [asked.tools > 0, asked.media > 0, asked.split_text]));
        let now = Instant::now();
        let is_affordable = self.full_at < now + READ_BACK_INTERVAL * READ_BACK_BURST;
        if is_affordable {
            self.full_at = self.full_at.max(now) + READ_BACK_INTERVAL;
        }
        (is_new, is_new || is_affordable)
    }
}
