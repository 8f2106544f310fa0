//! What a backend is and what it honours, learnt by asking each time it comes up.
//!
//! Version numbers don't tell: releases that lack a feature ignore its field without a word.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use plumbline_config::{Dialect, Mode};
use serde_json::{Value, json};

use super::{Backend, Sender};
use crate::canonical;
use crate::chat::{self, ChatRequest};
use crate::dialect::{self, Prefill, Ways};
use crate::shared::Shared;

/// A first generation can wait for kernels to compile.
const PROBE_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Default)]
pub struct Profile {
    /// `None` until it has been seen up, unless the operator named it.
    pub dialect: Option<Dialect>,
    /// Its name and version.
    pub engine: String,
    /// The names of its own weights in `/v1/models`.
    pub base_names: Vec<String>,
    pub adapters: Vec<String>,
    /// It continues an assistant message that it is handed.
    pub takes_prefill: bool,
    /// Whether its model wraps reasoning in `<think>` tags, if that could be found out.
    pub think_tags: Option<bool>,
    /// It takes the prompt as ids, in a request without media.
    pub takes_ids: bool,
    pub takes_ids_with_images: bool,
    /// It renders a plain chat as the canonical text.
    pub template_agrees: bool,
    /// It renders tools as the canonical text, apart from any null keys.
    pub tools_agree: bool,
    /// It fills a tool's missing keys with nulls, and they reach the prompt.
    pub adds_null_keys: bool,
    /// It generates past the model's end-of-turn token.
    pub misses_stop_ids: bool,
}

/// Sends Plumbline's own small requests to one backend.
pub struct Prober<'a> {
    pub backend: &'a Backend,
    model: String,
    unanswered: AtomicBool,
}

impl Prober<'_> {
    /// A greedy request for one token.
    pub fn request(&self, messages: Value) -> ChatRequest {
        ChatRequest::from_value(
            &json!({"model": self.model, "messages": messages, "temperature": 0, "max_tokens": 1}),
        )
    }

    /// The response, unless the backend refuses the request or fails.
    pub async fn complete(&self, request: &ChatRequest) -> Option<Value> {
        if self.unanswered.load(Ordering::Relaxed) {
            return None;
        }
        let reply =
            self.backend.call(Sender::Probe, chat::PATH, Some(request), PROBE_TIMEOUT).await;
        let reply = reply.ok().filter(|reply| !matches!(reply.status.as_u16(), 429 | 502..=504));
        self.unanswered.store(reply.is_none(), Ordering::Relaxed);
        reply?.json()
    }

    pub async fn prompt_tokens(&self, request: &ChatRequest) -> Option<usize> {
        self.complete(request).await?["usage"]["prompt_tokens"].as_u64()?.try_into().ok()
    }
}

/// Gives a backend the profile that can be had without generating anything.
pub async fn identify(backend: &Backend) -> Profile {
    let mut profile = dialect::recognise(backend).await;
    profile.takes_prefill =
        profile.dialect.is_some_and(|dialect| dialect.prefill() == Prefill::Native);
    // Further questions are put in its dialect.
    backend.set_profile(profile.clone());
    profile.engine = dialect::engine(backend).await;
    backend.set_profile(profile.clone());
    profile
}

/// Replaces the backend's profile. False if a probe went unanswered, so that it is worth repeating.
pub(super) async fn learn(shared: &Shared, backend: &Backend) -> bool {
    let mut profile = identify(backend).await;
    let dialect = backend.dialect();
    let prober = Prober { backend, model: shared.name_at(backend), unanswered: false.into() };
    if shared.config.mode == Mode::Bypass {
        return true;
    }
    if matches!(dialect.prefill(), Prefill::Unknown | Prefill::ByTemplateVariable) {
        profile.takes_prefill = probe_prefill(&prober, dialect).await;
    }
    match &shared.model {
        Some(model) => canonical::probe(shared, model, &prober, &mut profile).await,
        None => {
            let tokens = dialect::count_tokens(backend, Sender::Probe, &prober.model, "</think>");
            profile.think_tags = tokens.await.map(|tokens| tokens == 1);
        }
    }
    backend.set_profile(profile);
    !prober.unanswered.into_inner()
}

/// A message that is left open lacks its end-of-turn token, so its prompt is shorter.
async fn probe_prefill(prober: &Prober<'_>, dialect: Dialect) -> bool {
    let mut closed = prober.request(json!([
        {"role": "user", "content": "Count to five."},
        {"role": "assistant", "content": "One, two"},
    ]));
    closed.set("add_generation_prompt", false);
    let mut open = closed.clone();
    dialect.mark_prefill(&mut open, false);
    let Some(open) = prober.prompt_tokens(&open).await else { return false };
    prober.prompt_tokens(&closed).await.is_some_and(|closed| open < closed)
}
