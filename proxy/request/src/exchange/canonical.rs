//! A request's canonical prompt.

use std::sync::Arc;
use std::time::Duration;

use plumbline_canonicalizer::Prompt;
use plumbline_config::CanonicalizeMode;
use plumbline_fleet::health::State;
use plumbline_protocol::dialect::{self, DialectTable, LastAssistant};
use plumbline_protocol::json::RequestJson;
use plumbline_protocol::request::Resume;
use tokio::sync::OnceCell;

use super::Exchange;

/// How long a request waits for the probes of a backend that has just come up.
const PROBE_WAIT: Duration = Duration::from_secs(2);

/// With any of these the server doesn't make the prompt from the messages.
const OWN_IDS: [&str; 5] =
    ["prompt_token_ids", "input_ids", "kv_transfer_params", "disaggregated_params", "echo"];
/// With any of these it makes the prompt in a way of the client's choosing.
const OWN_RENDERING: [&str; 5] = [
    "chat_template",
    "truncate_prompt_tokens",
    "add_special_tokens",
    "mm_processor_kwargs",
    "apply_chat_template",
];

pub fn has_own_ids(request: &RequestJson) -> bool {
    OWN_IDS.iter().any(|field| request.uses(field))
}

/// A request's canonical prompt, rendered when it is first needed. Most requests never need it
/// before their answer is complete.
#[derive(Clone, Default)]
pub struct Canonical(Arc<OnceCell<Option<Prompt>>>);

impl Exchange {
    /// Decides whether it has a canonical prompt.
    pub async fn canonicalize(&mut self) {
        if self.generation.model.is_none() {
            return;
        }
        let mode = self.plan.canonicalize;
        if matches!(mode, CanonicalizeMode::Auto | CanonicalizeMode::Enforce) {
            let probed =
                self.generation.fleet.least_busy().reaches(|state| state != State::Probing);
            let _ = tokio::time::timeout(PROBE_WAIT, probed).await;
        }
        match self.obstacle() {
            None => self.canonical = Some(Canonical::default()),
            Some(_) if mode == CanonicalizeMode::Off => {}
            Some(reason) => self.metrics().prompts_skipped.count([reason]),
        }
    }

    pub fn has_canonical_prompt(&self) -> bool {
        self.canonical.is_some()
    }

    /// Why this request has no canonical prompt, whatever the template says.
    pub fn obstacle(&self) -> Option<&'static str> {
        let is_prefill = self.has_unmarked_assistant()
            && self.generation.fleet.written_for().dialect().last_assistant()
                == LastAssistant::Prefill;
        if self.names_other_model() {
            Some("other_model")
        } else if self.generation.model.as_ref().is_some_and(|it| it.unknown_format.is_some()) {
            Some("unknown_format")
        } else if self.request.info.resume != Resume::AsChat {
            Some("other_api")
        } else {
            (is_prefill
                || has_own_ids(&self.request.chat)
                || OWN_RENDERING.iter().any(|field| self.request.chat.uses(field)))
            .then_some("own_prompt")
        }
    }

    pub fn names_other_model(&self) -> bool {
        let name = &self.request.info.model;
        ["lora_request", "lora_path", "lora"].iter().any(|field| self.request.chat.uses(field))
            || !(name.is_empty() || self.generation.is_our_model(name))
    }

    /// The canonical prompt. If there is none, the request goes through as it came.
    pub async fn prompt(&self) -> Option<&Prompt> {
        let (Canonical(prompt), model) =
            (self.canonical.as_ref()?, self.generation.model.as_ref()?);
        let render = async || {
            let mut rendered = model.render(&self.request.chat).await;
            // As servers do on their other routes, for a template that takes only one.
            if rendered.is_err()
                && self.request.original.is_some()
                && self.request.info.has_inline_system
            {
                let mut request = self.request.chat.clone();
                dialect::hoist_system(&mut request, "");
                rendered = model.render(&request).await;
            }
            if let Err(error) = &rendered {
                self.metrics().prompts_skipped.count(["render_failed"]);
                // A template's message may quote the request.
                let error = if self.plan.log_text { error } else { "withheld" };
                tracing::debug!(
                    request_id = self.id,
                    trace_id = self.trace_id(),
                    error,
                    "cannot render the prompt"
                );
            }
            rendered.ok()
        };
        prompt.get_or_init(render).await.as_ref()
    }
}
