//! What a backend is and what it honours, learnt by asking each time it comes up.
//!
//! Version numbers don't tell: releases that lack a feature ignore its field without a word.

mod prompts;
mod recognise;
mod version;

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use plumbline_canonicalizer::Prompt;
use plumbline_config::{Dialect, Mode};
use plumbline_protocol::chat;
use plumbline_protocol::dialect::{DialectTable, Prefill};
use plumbline_protocol::json::RequestJson;
use serde_json::{Value, json};

use crate::backend::{Backend, Credentials};
use crate::generation::Generation;
use crate::profile::Profile;
use crate::prompt_match::Reported;
use crate::tokenize;

/// A first generation can wait for kernels to compile.
const PROBE_TIMEOUT: Duration = Duration::from_secs(60);

/// Sends Plumbline's own small requests to one backend.
struct Prober<'a> {
    backend: &'a Backend,
    model: String,
    unanswered: AtomicBool,
}

impl Prober<'_> {
    /// A greedy request for one token.
    fn request(&self, messages: Value) -> RequestJson {
        RequestJson::from_value(
            &json!({"model": self.model, "messages": messages, "temperature": 0, "max_tokens": 1}),
        )
    }

    /// The response, unless the backend refuses the request or fails.
    async fn complete(&self, request: &RequestJson) -> Option<Value> {
        if self.unanswered.load(Ordering::Relaxed) {
            return None;
        }
        let reply =
            self.backend.call(Credentials::Probe, chat::PATH, Some(request), PROBE_TIMEOUT).await;
        let reply = reply.ok().filter(|reply| !matches!(reply.status.as_u16(), 429 | 502..=504));
        self.unanswered.store(reply.is_none(), Ordering::Relaxed);
        reply?.json()
    }

    async fn prompt_tokens(&self, request: &RequestJson) -> Option<usize> {
        self.complete(request).await?["usage"]["prompt_tokens"].as_u64()?.try_into().ok()
    }
}

/// Gives a backend the profile that can be had without generating anything.
pub async fn identify(backend: &Backend) -> Profile {
    let mut profile = recognise::recognise(backend).await;
    profile.takes_prefill =
        profile.dialect.is_some_and(|dialect| dialect.prefill() == Prefill::Native);
    // Further questions are put in its dialect.
    backend.set_profile(profile.clone());
    profile.engine = version::engine(backend).await;
    backend.set_profile(profile.clone());
    profile
}

/// What probing found, apart from the profile.
pub struct Probed {
    /// False if a probe went unanswered, so that they are worth repeating.
    pub is_complete: bool,
    /// One of our prompts, and what the backend made of it, if that is another.
    pub mismatch: Option<(Prompt, Reported)>,
}

/// Replaces the backend's profile.
pub async fn learn(generation: &Generation, backend: &Backend) -> Probed {
    let mut profile = identify(backend).await;
    let dialect = backend.dialect();
    let prober = Prober { backend, model: generation.name_at(backend), unanswered: false.into() };
    if generation.config.mode == Mode::Bypass {
        return Probed { is_complete: true, mismatch: None };
    }
    if matches!(dialect.prefill(), Prefill::Unknown | Prefill::ByTemplateVariable) {
        profile.takes_prefill = probe_prefill(&prober, dialect).await;
    }
    let mut mismatch = None;
    match &generation.model {
        Some(model) => mismatch = prompts::probe(model, &prober, &mut profile).await,
        None => {
            let tokens =
                tokenize::count_tokens(backend, Credentials::Probe, &prober.model, "</think>");
            profile.think_tags = tokens.await.map(|tokens| tokens == 1);
        }
    }
    backend.set_profile(profile);
    Probed { is_complete: !prober.unanswered.into_inner(), mismatch }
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
