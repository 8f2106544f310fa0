//! Compares the prompt that a backend used with the canonical one, after the answer is complete.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use plumbline_canonicalizer::Prompt;
use plumbline_config::CanonicalizeMode;
use plumbline_fleet::backend::{Backend, Credentials};
use plumbline_fleet::model::Model;
use plumbline_fleet::prompt_match::{PromptMatch, Reported};
use plumbline_fleet::tokenize;
use plumbline_metrics::Metrics;
use plumbline_protocol::json::RequestJson;
use plumbline_request::exchange::{Exchange, KeptExchange, force};
use serde_json::Value;
use tokio::time::Instant;

use crate::context::Audit;
use crate::queue::Queue;
use crate::rollout::Assignment;

/// A read-back makes the backend tokenize a prompt a second time, so they are rationed.
const READ_BACK_INTERVAL: Duration = Duration::from_secs(1);
const READ_BACK_BURST: u32 = 20;

pub(crate) struct Job {
    audit: Arc<Audit>,
    assignment: Assignment,
    exchange: KeptExchange,
    backend: Arc<Backend>,
    /// From the answer's `usage`, if it had one.
    prompt_tokens: Option<u64>,
}

pub(crate) fn offer(
    queue: &Queue<Job>,
    audit: &Arc<Audit>,
    exchange: &Exchange,
    assignment: &Assignment,
    backend: &Arc<Backend>,
    prompt_tokens: Option<u64>,
) {
    if !exchange.has_canonical_prompt() || exchange.plan.canonicalize == CanonicalizeMode::Off {
        return;
    }
    let job = Job {
        audit: Arc::clone(audit),
        assignment: assignment.clone(),
        exchange: exchange.keep(),
        backend: Arc::clone(backend),
        prompt_tokens,
    };
    if !queue.offer(job, exchange.request.size()) {
        audit.metrics.prompts_skipped.count(["queue_full"]);
    }
}

/// Works through the queue, for ever.
pub(crate) async fn verify_queued(queue: &Queue<Job>, metrics: &Metrics) {
    let mut limit = ReadBackLimit { seen: HashSet::new(), full_at: Instant::now() };
    loop {
        let limit = &mut limit;
        let checking = queue.work_on_next(|job| async move {
            if let Some(model) = &job.audit.generation.model
                && let Err(reason) = verify(model, &job, limit).await
            {
                metrics.prompts_skipped.count([reason]);
            }
        });
        if !checking.await {
            metrics.prompts_skipped.count(["expired"]);
        }
    }
}

async fn verify(model: &Model, job: &Job, limit: &mut ReadBackLimit) -> Result<(), &'static str> {
    let Job { audit, assignment, exchange, backend, prompt_tokens } = job;
    let tokenizer = model.tokenizer();
    let mut is_forced = false;
    if let Some(reason) = force::reason_to_force(exchange, backend) {
        is_forced = force::is_forced(exchange, backend).await;
        if is_forced {
            audit.metrics.prompts_enforced.count([backend.name(), reason]);
        } else {
            audit.metrics.prompts_skipped.count(["cannot_force"]);
        }
    }
    let (is_new_shape, may_ask) = if is_forced { (false, false) } else { limit.take(job) };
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
    let ids = if may_ask { tokenize::prompt_ids(backend, &request, has_media).await } else { None };
    if !renders_as_chat(exchange, model) {
        same_on_chat(job, &request, prompt, ids.as_deref(), may_ask).await.ok_or("other_api")?;
    }
    // trtllm-serve writes the start of a chosen tool's call into the prompt.
    if ids.is_none()
        && !is_forced
        && request.get::<Value>("tool_choice").is_some_and(|it| it.is_object() || it == "required")
    {
        return Err("own_prompt");
    }
    let reported = match (ids, prompt_tokens) {
        (Some(ids), _) => Reported::Ids(ids),
        (None, Some(count)) => Reported::Count(*count as usize),
        (None, None) if is_new_shape => {
            request.ask_one_token();
            let count = backend.prompt_tokens(Credentials::Probe, &request).await;
            Reported::Count(count.ok_or("unreported")? as usize)
        }
        (None, None) => return Err("unreported"),
    };
    let matching = match is_forced {
        true => reported.compare(prompt, tokenizer),
        false => model
            .judge(&request, prompt, &reported, &backend.profile())
            .await
            .ok_or("unknown_format")?,
    };
    // The same text split another way changes the count too, and only ids could tell.
    let is_limited = !is_forced && !may_ask && tokenize::reads_back(backend, has_media);
    if matching == PromptMatch::Count && is_limited {
        return Err("rationed");
    }
    let fault = force::known_fault(exchange, backend).filter(|_| !is_forced);
    // Moved images and joined parts can leave the count as it was.
    if fault.is_some() && matching == PromptMatch::Same && matches!(reported, Reported::Count(_)) {
        return Err("count_only");
    }
    let describe = || reported.describe(prompt, tokenizer, exchange.plan.log_text);
    // Equal counts would drown out the few read-backs, which alone show a wrong token.
    if !is_limited {
        assignment.prompt_checked(backend, matching.agrees());
    }
    record(audit, backend, Some(exchange), &reported, matching, fault, describe);
    Ok(())
}

/// Whether the request's prompt is sure to be that of its chat form. With a maker's format, each of
/// a server's APIs may have its own way to the encoder.
pub(crate) fn renders_as_chat(exchange: &Exchange, model: &Model) -> bool {
    exchange.request.info.renders_as_chat
        && (exchange.request.original.is_none() || model.format().is_none())
}

/// Servers differ in how they put another API's request into chat's words. So its chat equivalent
/// stands for it only if the server's own count says so. `shown` are the equivalent's ids there.
async fn same_on_chat(
    job: &Job,
    request: &RequestJson,
    prompt: &Prompt,
    shown: Option<&[u32]>,
    may_ask: bool,
) -> Option<()> {
    let answered = job.prompt_tokens?;
    let on_chat = match shown {
        Some(ids) => ids.len() as u64,
        None if answered == prompt.token_ids.len() as u64 => answered,
        None if may_ask => {
            let mut request = request.clone();
            request.ask_one_token();
            job.backend.prompt_tokens(Credentials::Probe, &request).await?
        }
        None => return None,
    };
    (on_chat == answered).then_some(())
}

/// Records the comparison of one of our own prompts, whose text is no secret.
pub fn record_probe(audit: &Audit, backend: &Backend, prompt: &Prompt, reported: &Reported) {
    let Some(model) = &audit.generation.model else { return };
    let matching = reported.compare(prompt, model.tokenizer());
    if !matching.agrees() && audit.config().canonicalize.mode != CanonicalizeMode::Off {
        let describe = || reported.describe(prompt, model.tokenizer(), true);
        record(audit, backend, None, reported, matching, None, describe);
    }
}

fn record(
    audit: &Audit,
    backend: &Backend,
    exchange: Option<&Exchange>,
    reported: &Reported,
    matching: PromptMatch,
    known_fault: Option<&'static str>,
    describe: impl FnOnce() -> String,
) {
    let (name, metrics) = (backend.name(), &audit.metrics);
    let result = if matching.agrees() { matching.name() } else { "different" };
    metrics.prompt_checks.count([name, reported.means(), result]);
    audit.counts(backend).prompt_checks += 1;
    if matching == PromptMatch::Same {
        return;
    }
    let kind = known_fault.filter(|_| !matching.agrees()).unwrap_or(matching.name());
    let mut counts = audit.counts(backend);
    if !matching.agrees() {
        metrics.prompt_mismatches.count([name, kind]);
        counts.prompt_mismatches += 1;
    }
    if counts.logged.contains(&kind) {
        return;
    }
    counts.logged.push(kind);
    drop(counts);
    let request_id = exchange.map_or("probe", |exchange| &exchange.id);
    let trace_id = exchange.and_then(Exchange::trace_id);
    if matching.agrees() {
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
struct ReadBackLimit {
    seen: HashSet<(usize, [bool; 3])>,
    /// When the whole burst will be available again.
    full_at: Instant,
}

impl ReadBackLimit {
    /// Whether the request's shape is new, and whether the backend may be asked about it.
    fn take(&mut self, job: &Job) -> (bool, bool) {
        let info = &job.exchange.request.info;
        let is_new =
            self.seen.insert((job.backend.id, [info.tools > 0, info.media > 0, info.split_text]));
        let now = Instant::now();
        let is_affordable = self.full_at < now + READ_BACK_INTERVAL * READ_BACK_BURST;
        if is_affordable {
            self.full_at = self.full_at.max(now) + READ_BACK_INTERVAL;
        }
        (is_new, is_new || is_affordable)
    }
}
