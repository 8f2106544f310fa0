//! Gives a request its canonical prompt, forces it on backends, and compares theirs with it.

mod difference;
mod force;
mod model;
mod probe;
mod verify;

use std::time::Duration;

use plumbline_canonicalizer::Prompt;
use plumbline_config::CanonicalizeMode;
use tokio::sync::OnceCell;

pub use difference::{Likeness, Reported};
pub use force::{add_stop_ids, enforce, ids_for_continuing, is_forced};
pub use model::Model;
pub use probe::probe;
pub use verify::{Verifier, verify_queued};

use crate::api::Resume;
use crate::backend::State;
use crate::body::Response;
use crate::dialect::{LastAssistant, Ways};
use crate::exchange::Exchange;
use crate::stack::Stage;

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

/// A request's canonical prompt, rendered when it is first needed. Most requests never need it
/// before their answer is complete.
#[derive(Default)]
pub struct Canonical(OnceCell<Option<Prompt>>);

/// The stage that decides whether a request has a canonical prompt.
#[derive(Clone)]
pub struct Canonicalize;

impl Stage<Exchange> for Canonicalize {
    type Out = Exchange;

    async fn run(&self, mut exchange: Exchange) -> Result<Exchange, Response> {
        let shared = &exchange.shared;
        if shared.model.is_none() {
            return Ok(exchange);
        }
        let mode = exchange.plan.canonicalize;
        if matches!(mode, CanonicalizeMode::Auto | CanonicalizeMode::Enforce) {
            let probed = shared.fleet.least_busy().reaches(|state| state != State::Probing);
            let _ = tokio::time::timeout(PROBE_WAIT, probed).await;
        }
        match exchange.obstacle() {
            None => exchange.canonical = Some(Canonical::default()),
            Some(_) if mode == CanonicalizeMode::Off => {}
            Some(reason) => shared.metrics.prompts_skipped.count([reason]),
        }
        Ok(exchange)
    }
}

impl Exchange {
    /// Why this request has no canonical prompt, whatever the template says.
    pub fn obstacle(&self) -> Option<&'static str> {
        let is_prefill = self.has_unmarked_assistant()
            && self.shared.fleet.home().dialect().last_assistant() == LastAssistant::Prefill;
        if self.names_other_model() {
            Some("other_model")
        } else if self.asked.resume != Resume::AsChat {
            Some("other_api")
        } else {
            (is_prefill
                || self.has_own_ids()
                || OWN_RENDERING.iter().any(|field| self.request.uses(field)))
            .then_some("own_prompt")
        }
    }

    pub fn names_other_model(&self) -> bool {
        let name = &self.asked.model;
        ["lora_request", "lora_path", "lora"].iter().any(|field| self.request.uses(field))
            || !(name.is_empty() || self.shared.is_our_model(name))
    }

    pub fn has_own_ids(&self) -> bool {
        OWN_IDS.iter().any(|field| self.request.uses(field))
    }

    /// The canonical prompt. If there is none, the request goes through as it came.
    pub async fn prompt(&self) -> Option<&Prompt> {
        let (Canonical(prompt), model) = (self.canonical.as_ref()?, self.shared.model.as_ref()?);
        let render = async || {
            let rendered = model.render(&self.request).await;
            if let Err(error) = &rendered {
                self.shared.metrics.prompts_skipped.count(["render_failed"]);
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
