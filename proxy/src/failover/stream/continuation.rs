//! Writes the request that makes a backend go on from what the client has.
//!
//! The best means that the backend has is used:
//!
//! | method | sends | |
//! |---|---|---|
//! | `restart` | the client's request | while the client has no text |
//! | `ids` | the prompt's ids and the text's | exact, and keeps the images |
//! | `prefill` | the text as an open assistant message, or at the end of a plain prompt | passes through the server's template |
//! | `regenerate` | the client's request | works only if the new answer begins as the old one did |

use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::cut::{Cut, Means};
use super::seam::Seam;
use super::transcript::Transcript;
use crate::api::{Choice, Content, Prompt, Resume};
use crate::backend::Backend;
use crate::canonical;
use crate::chat::{ChatRequest, think};
use crate::dialect::{ReasoningPrefill, Ways};
use crate::exchange::{Exchange, Outgoing, Wish};
use crate::failover::{Remedy, usage};

pub struct Continuation {
    pub request: Outgoing,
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
        let is_nudge = remedy == Remedy::Nudge;
        let choice = Choice { index: cut.choice, has_begun: cut.transcript.has_role };
        let wish =
            Wish { as_stream: true, as_chat: true, is_nudged: is_nudge, choice: Some(choice) };
        let restated = exchange.restate(backend, wish).ok().filter(|_| !cut.transcript.has_gaps);
        let mut outgoing = restated.ok_or(Unfit::CannotMove)?;

        let is_blank =
            cut.transcript.all_text().trim().is_empty() && cut.transcript.calls.is_empty();
        let may_go_on = !is_blank
            && cut.means != Means::Nothing
            && can_continue(exchange, backend, cut.transcript);
        let mut going_on = None;
        if let Content::Json(request) = &mut outgoing.content {
            if may_go_on {
                going_on = GoingOn::by_best_means(exchange, backend, request, cut).await;
            }
            match &mut going_on {
                Some(going_on) => *request = going_on.take_request()?,
                None => canonical::enforce(exchange, backend, request).await,
            }
        }
        let (method, mut seam, mut second_best) = match going_on {
            // The backend may choose another word than the one that the client has half of.
            Some(GoingOn { method, seam, .. }) => {
                let second_best = if seam.overlaps() { Means::Everything } else { Means::Nothing };
                (method, seam, Some(second_best))
            }
            // A penalty would change the text that has to come out the same.
            None if is_nudge && !is_blank => return Err(Unfit::CannotMove),
            None => {
                let method = if is_blank { "restart" } else { "regenerate" };
                (method, Seam::from_the_start(cut.choice, cut.transcript, is_blank), None)
            }
        };
        seam.tokens_added_to_prompt.take_if(|_| exchange.asked.has_many_prompts);
        second_best.take_if(|means| is_nudge && *means == Means::Nothing);
        let method = if is_nudge { "nudge" } else { method };
        Ok(Self { request: outgoing, method, seam, second_best })
    }
}

/// A request that is handed some of the answer.
struct GoingOn {
    request: ChatRequest,
    method: &'static str,
    seam: Seam,
}

impl GoingOn {
    async fn by_best_means(
        exchange: &Exchange,
        backend: &Backend,
        request: &ChatRequest,
        cut: Cut<'_>,
    ) -> Option<Self> {
        match exchange.asked.resume {
            Resume::AsChat if !exchange.has_own_ids() => {
                match Self::by_ids(exchange, backend, request, cut).await {
                    None => Self::by_prefill(exchange, backend, request, cut).await,
                    by_ids => by_ids,
                }
            }
            Resume::ByPrompt => Self::by_prompt(exchange, backend, request, cut).await,
            Resume::AsChat | Resume::Never => None,
        }
    }

    async fn by_prompt(
        exchange: &Exchange,
        backend: &Backend,
        request: &ChatRequest,
        cut: Cut<'_>,
    ) -> Option<Self> {
        let (prefix, mut seam) = cut.take_up(&exchange.asked, false, false);
        let added = usage::ids_of(exchange, backend, &prefix.content).await;
        seam.tokens_before = added.as_ref().map_or(cut.transcript.tokens, |ids| ids.len() as u64);
        let (prompt, method) = match Prompt::all_of(request)?.pop()? {
            Prompt::Text(text) => (Prompt::Text(text + &prefix.content), "prefill"),
            Prompt::Ids(ids) => {
                seam.tokens_added_to_prompt = Some(seam.tokens_before);
                (Prompt::Ids([ids, added?].concat()), "ids")
            }
        };
        let mut request = request.clone();
        request.set("prompt", prompt);
        Some(Self { request, method, seam })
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
        Some(Self { request, method: "ids", seam })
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
            return Some(Self { request: request.clone(), method: "regenerate", seam });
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
        Some(Self { request: continued, method: "prefill", seam })
    }

    /// The limits cover the whole answer, so what the client has comes off them.
    fn take_request(&mut self) -> Result<ChatRequest, Unfit> {
        let (mut request, tokens) = (std::mem::take(&mut self.request), self.seam.tokens_before);
        if let Some(most) = request.max_tokens().filter(|_| tokens > 0) {
            let left = most.checked_sub(tokens).filter(|&left| left > 0);
            request.set_max_tokens(left.ok_or(Unfit::NoTokensLeft)?);
        }
        if let Some(least) = request.get::<u64>("min_tokens") {
            request.set("min_tokens", least.saturating_sub(tokens));
        }
        Ok(request)
    }
}

/// A tool parser and a grammar both start afresh on a continuation.
fn can_continue(exchange: &Exchange, backend: &Backend, transcript: &Transcript) -> bool {
    let grammar_is_safe =
        !exchange.asked.constrained || backend.dialect().grammar_waits_for_reasoning();
    !transcript.is_rigid(exchange) && grammar_is_safe
}
