//! Writes the request that makes a backend go on from what the client has.
//!
//! The best means that the backend has is used:
//!
//! | method | sends | |
//! |---|---|---|
//! | `restart` | the client's request | while the client has no text |
//! | `ids` | the prompt's ids and the text's | exact, and keeps the images |
//! | `prefill` | the text as an open assistant message | passes through the server's template |
//! | `regenerate` | the client's request | works only if the new answer begins as the old one did |

use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::cut::{Cut, Means};
use super::seam::Seam;
use super::transcript::Transcript;
use crate::backend::Backend;
use crate::canonical;
use crate::chat::{ChatRequest, think};
use crate::dialect::{ReasoningPrefill, Ways};
use crate::exchange::Exchange;
use crate::failover::{Remedy, open, usage};

pub struct Continuation {
    pub request: ChatRequest,
    pub method: &'static str,
    pub seam: Seam,
    /// What to try on the same backend if it refuses this request, or writes something else.
    pub second_best: Option<Means>,
}

pub enum Unfit {
    CannotMove,
    NoTokensLeft,
}

impl Continuation {
    pub async fn plan(
        exchange: &Exchange,
        backend: &Backend,
        remedy: Remedy,
        cut: Cut<'_>,
    ) -> Result<Self, Unfit> {
        let mut request = exchange.request.clone();
        request.retain(|field| field != "n" && field != "best_of");
        // As servers do for the choices of one request, which would otherwise all come out the same.
        if let Some(seed) = request.get::<i64>("seed").filter(|&seed| seed >= 0 && cut.choice > 0) {
            request.set("seed", seed.saturating_add(cut.choice as i64));
        }
        let mut request = exchange.translate(request, backend).map_err(|_| Unfit::CannotMove)?;
        open::ask_stream(&mut request);
        let is_nudge = remedy == Remedy::Nudge;
        if cut.transcript.has_gaps || (is_nudge && !backend.dialect().nudge(&mut request)) {
            return Err(Unfit::CannotMove);
        }

        let is_blank =
            cut.transcript.all_text().trim().is_empty() && cut.transcript.calls.is_empty();
        let mut plan = None;
        if !is_blank
            && cut.means != Means::Nothing
            && can_continue(exchange, backend, cut.transcript)
        {
            plan = Self::by_ids(exchange, backend, &request, cut).await;
            if plan.is_none() {
                plan = Self::by_prefill(exchange, backend, &request, cut).await;
            }
        }
        let mut plan = match plan {
            Some(plan) => plan,
            // A penalty would change the text that has to come out the same.
            None if is_nudge && !is_blank => return Err(Unfit::CannotMove),
            None => {
                canonical::enforce(exchange, backend, &mut request).await;
                let method = if is_blank { "restart" } else { "regenerate" };
                Self {
                    request,
                    method,
                    seam: Seam::from_the_start(cut.choice, cut.transcript, is_blank),
                    second_best: None,
                }
            }
        };
        plan.spend(plan.seam.tokens_before)?;
        if is_nudge {
            plan.method = "nudge";
            plan.second_best.take_if(|means| *means == Means::Nothing);
        }
        Ok(plan)
    }

    fn going_on(request: ChatRequest, method: &'static str, seam: Seam) -> Self {
        // The backend may choose another word than the one that the client has half of.
        let second_best = Some(if seam.overlaps() { Means::Everything } else { Means::Nothing });
        Self { request, method, seam, second_best }
    }

    async fn by_ids(
        exchange: &Exchange,
        backend: &Backend,
        request: &ChatRequest,
        cut: Cut<'_>,
    ) -> Option<Self> {
        let model = exchange.shared.model.as_ref()?;
        let prompt = canonical::ids_for_continuing(exchange, backend).await?;
        let is_open = think::is_open(&prompt.text);
        // The content would land inside the reasoning that the client was never shown.
        if is_open && exchange.asked.hides_reasoning {
            return None;
        }
        // A parser for a template that opens the reasoning itself has to start inside it.
        let blind = !is_open && !backend.dialect().parser_sees_ids();
        let (prefix, mut seam) = cut.take_up(&exchange.asked, false, blind);
        if !prefix.reasoning.is_empty() && !is_open && backend.profile().think_tags != Some(true) {
            return None;
        }
        let added = model.encode(prefix.with_tags(&prompt.text)).await?;
        seam.tokens_before = added.len() as u64;
        seam.tokens_added_to_prompt = Some(seam.tokens_before);

        let mut request = request.clone();
        backend.dialect().force_ids(&mut request, &[&prompt.unexpanded_ids[..], &added].concat());
        canonical::add_stop_ids(exchange, backend, &mut request).await;
        Some(Self::going_on(request, "ids", seam))
    }

    async fn by_prefill(
        exchange: &Exchange,
        backend: &Backend,
        request: &ChatRequest,
        cut: Cut<'_>,
    ) -> Option<Self> {
        let (dialect, profile) = (backend.dialect(), backend.profile());
        let client_prefills = request.uses("continue_final_message");
        let is_ambiguous = exchange.has_unmarked_assistant()
            || (request.get("add_generation_prompt") == Some(false) && !client_prefills);
        // With forced ids the server's own template is the one that isn't trusted.
        if !profile.takes_prefill || is_ambiguous || canonical::is_forced(exchange, backend).await {
            return None;
        }
        let (prefix, mut seam) = cut.take_up(&exchange.asked, true, !dialect.parser_sees_prefill());
        if prefix.reasoning.is_empty() && prefix.content.is_empty() {
            return Some(Self::going_on(request.clone(), "regenerate", seam));
        }
        let (in_reasoning, tagged) = (prefix.in_reasoning, prefix.with_tags(""));
        let may_use_tags = profile.think_tags != Some(false);
        let (reasoning, content) = match dialect.reasoning_prefill() {
            _ if prefix.reasoning.is_empty() => (None, &*prefix.content),
            ReasoningPrefill::Tags if may_use_tags => (None, &*tagged),
            ReasoningPrefill::ByTemplate if in_reasoning && may_use_tags => (None, &*tagged),
            ReasoningPrefill::Tags | ReasoningPrefill::ByTemplate if in_reasoning => return None,
            // The template puts its own line breaks between the two.
            _ => (Some(&prefix.reasoning), prefix.content.trim_start_matches('\n')),
        };

        let mut messages: Vec<&RawValue> = request.get("messages")?;
        let mut message = json!({"role": "assistant", "content": ""});
        if client_prefills {
            message = serde_json::from_str(messages.pop()?.get()).ok()?;
        }
        let content = format!("{}{content}", message.get("content")?.as_str()?);
        message["content"] = Value::String(content);
        if let Some(reasoning) = reasoning {
            message["reasoning_content"] = json!(reasoning);
        }
        let message = serde_json::value::to_raw_value(&message).ok()?;
        messages.push(&message);
        let mut continued = request.clone();
        continued.set("messages", messages);
        dialect.mark_prefill(&mut continued, in_reasoning);
        canonical::add_stop_ids(exchange, backend, &mut continued).await;

        let written = if may_use_tags { tagged } else { prefix.reasoning + &prefix.content };
        let counted = usage::tokens_in(exchange, backend, &written).await;
        seam.tokens_before = counted.unwrap_or(cut.transcript.tokens);
        Some(Self::going_on(continued, "prefill", seam))
    }

    /// The limits cover the whole answer, so what the client has comes off them.
    fn spend(&mut self, tokens: u64) -> Result<(), Unfit> {
        if tokens == 0 {
            return Ok(());
        }
        if let Some(most) = self.request.max_tokens() {
            let left = most.checked_sub(tokens).filter(|&left| left > 0);
            self.request.set_max_tokens(left.ok_or(Unfit::NoTokensLeft)?);
        }
        if let Some(least) = self.request.get::<u64>("min_tokens") {
            self.request.set("min_tokens", least.saturating_sub(tokens));
        }
        Ok(())
    }
}

/// A tool parser and a grammar both start afresh on a continuation.
fn can_continue(exchange: &Exchange, backend: &Backend, transcript: &Transcript) -> bool {
    let grammar_is_safe =
        !exchange.asked.constrained || backend.dialect().grammar_waits_for_reasoning();
    !transcript.is_rigid(exchange) && grammar_is_safe && !exchange.has_own_ids()
}
