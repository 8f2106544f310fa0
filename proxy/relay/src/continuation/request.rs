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
//!
//! Text that spells a control token is only handed over as ids that our own tokenizer has made.

use std::sync::Arc;

use plumbline_fleet::backend::Backend;
use plumbline_net::offload::offload;
use plumbline_protocol::api::Choice;
use plumbline_protocol::completions::Prompt;
use plumbline_protocol::dialect::{DialectTable, ReasoningPrefill};
use plumbline_protocol::json::RequestJson;
use plumbline_protocol::request::{Content, GRAMMARS, Resume};
use plumbline_protocol::think;
use plumbline_request::exchange::{Exchange, Outgoing, Overrides, force};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::resume_point::{Means, ResumePoint};
use crate::attempt::Miss;
use crate::delivered::Delivered;
use crate::seam::Seam;
use crate::{control_tokens, usage};

/// How many tokens are written under a penalty.
const BRIDGE_TOKENS: u64 = 4;

/// How a request's response joins the answer.
pub struct Plan {
    pub method: &'static str,
    pub seam: Seam,
    /// The backend is handed some of the answer.
    pub goes_on: bool,
    /// It is asked for a few tokens only.
    pub is_bridge: bool,
    pub lacks_grammar: bool,
}

pub struct Continuation {
    pub request: Outgoing,
    pub plan: Plan,
    /// What to try on the same backend if it refuses this request, or writes something else.
    pub second_best: Option<Means>,
}

impl Continuation {
    pub async fn plan(
        exchange: &Arc<Exchange>,
        backend: &Arc<Backend>,
        is_nudge: bool,
        point: ResumePoint<'_>,
    ) -> Result<Self, Miss> {
        let choice = Choice { index: point.choice, has_begun: point.delivered.has_role };
        let overrides =
            Overrides { as_stream: true, as_chat: true, is_nudged: is_nudge, choice: Some(choice) };
        let restated =
            exchange.restate(backend, overrides).await.ok().filter(|_| !point.delivered.has_gaps);
        let mut outgoing = restated.ok_or(Miss::CannotMove)?;

        let is_blank = point.delivered.is_blank();
        let lacks_grammar = point.means == Means::WithoutGrammar;
        let may_go_on = !is_blank
            && point.means != Means::Nothing
            && (lacks_grammar || can_continue(exchange, backend, point.delivered));
        let left_out = usage::tokens_in(exchange, backend, point.left_out).await;
        let left_out = left_out.unwrap_or(point.left_out.split_whitespace().count() as u64);
        let (mut resumed, mut is_bridge) = (None, false);
        if let Content::Json(request) = &mut outgoing.content {
            if lacks_grammar {
                request.retain(|field| field != "response_format" && !GRAMMARS.contains(&field));
            }
            if may_go_on {
                resumed = Resumed::by_best_means(exchange, backend, request, point).await;
            }
            match &mut resumed {
                Some(resumed) => *request = resumed.take_request(left_out)?,
                None => force::enforce(exchange, backend, request).await,
            }
            is_bridge = is_nudge && request.max_tokens().is_none_or(|left| left > BRIDGE_TOKENS);
            if is_bridge {
                request.set_max_tokens(BRIDGE_TOKENS);
                request.remove("min_tokens");
            }
        }
        let goes_on = resumed.is_some();
        let (method, mut seam, mut second_best) = match resumed {
            // The backend may choose another word than the one that the client has half of.
            Some(Resumed { method, seam, .. }) => {
                let second_best = if seam.overlaps() { Means::Everything } else { Means::Nothing };
                (method, seam, Some(second_best))
            }
            // A penalty would change the text that has to come out the same.
            None if (is_nudge && !is_blank) || lacks_grammar => return Err(Miss::CannotMove),
            None => {
                let method = if is_blank { "restart" } else { "regenerate" };
                (method, Seam::from_the_start(point.choice, point.delivered, is_blank), None)
            }
        };
        seam.tokens_added_to_prompt.take_if(|_| exchange.request.info.has_many_prompts);
        second_best.take_if(|means| lacks_grammar || (is_nudge && *means == Means::Nothing));
        let method = if is_nudge { "nudge" } else { method };
        Ok(Self {
            request: outgoing,
            plan: Plan { method, seam, goes_on, is_bridge, lacks_grammar },
            second_best,
        })
    }
}

/// A request that is handed some of the answer.
struct Resumed {
    request: RequestJson,
    method: &'static str,
    seam: Seam,
}

impl Resumed {
    async fn by_best_means(
        exchange: &Exchange,
        backend: &Backend,
        request: &RequestJson,
        point: ResumePoint<'_>,
    ) -> Option<Self> {
        match exchange.request.info.resume {
            Resume::AsChat if !exchange.has_own_ids() => {
                match Self::by_ids(exchange, backend, request, point).await {
                    None => Self::by_prefill(exchange, backend, request, point).await,
                    by_ids => by_ids,
                }
            }
            Resume::ByPrompt => Self::by_prompt(exchange, backend, request, point).await,
            Resume::AsChat | Resume::Never => None,
        }
    }

    async fn by_prompt(
        exchange: &Exchange,
        backend: &Backend,
        request: &RequestJson,
        point: ResumePoint<'_>,
    ) -> Option<Self> {
        let (prefix, mut seam) = point.take_up(&exchange.request.info, false, false);
        let mut request = request.clone();
        let (size, copy) = (request.size(), request.clone());
        let prompt = offload(size, move || Prompt::all_of(&copy)?.pop()).await?;
        let (before, stays_text) = match &prompt {
            Prompt::Text(text) => (&**text, false),
            Prompt::Ids(_) => (
                "",
                usage::model_of(exchange).is_some()
                    && !exchange.request.chat.shows_control_tokens(),
            ),
        };
        if !stays_text && control_tokens::any_in(exchange, backend, before, &prefix.content).await {
            return None;
        }
        let added = usage::ids_of(exchange, backend, &prefix.content).await;
        seam.tokens_before = added.as_ref().map_or(point.delivered.tokens, |ids| ids.len() as u64);
        let has_ids = matches!(prompt, Prompt::Ids(_));
        seam.tokens_added_to_prompt = has_ids.then_some(seam.tokens_before);
        let extend = move || {
            let prompt = match prompt {
                Prompt::Text(text) => Prompt::Text(text + &prefix.content),
                Prompt::Ids(ids) => Prompt::Ids([ids, added?].concat()),
            };
            request.set("prompt", prompt);
            Some(request)
        };
        let (request, method) =
            (offload(size, extend).await?, if has_ids { "ids" } else { "prefill" });
        Some(Self { request, method, seam })
    }

    async fn by_ids(
        exchange: &Exchange,
        backend: &Backend,
        request: &RequestJson,
        point: ResumePoint<'_>,
    ) -> Option<Self> {
        let model = exchange.generation.model.as_ref()?;
        let prompt = force::ids_for_continuing(exchange, backend).await?;
        let is_open = think::is_open(&prompt.text);
        // The content would land inside the reasoning that the client was never shown.
        if is_open && exchange.request.info.hides_reasoning {
            return None;
        }
        // A parser for a template that opens the reasoning itself has to start inside it.
        let blind = !is_open && !backend.dialect().parser_sees_ids();
        let (prefix, mut seam) = point.take_up(&exchange.request.info, false, blind);
        if !prefix.reasoning.is_empty() && !is_open && backend.profile().think_tags != Some(true) {
            return None;
        }
        // There is no telling whether the model wrote the token or spelt it.
        if exchange.request.chat.shows_control_tokens()
            && control_tokens::any_in(exchange, backend, "", &prefix.text()).await
        {
            return None;
        }
        let added = model.encode_answer(prefix.stretches(&prompt.text)).await?;
        seam.tokens_before = added.len() as u64;
        seam.tokens_added_to_prompt = Some(seam.tokens_before);

        let (mut request, dialect) = (request.clone(), backend.dialect());
        let ids = [&prompt.unexpanded_ids[..], &added].concat();
        let forcing = offload(size_of_val(&ids[..]), move || {
            dialect.force_ids(&mut request, &ids);
            request
        });
        let mut request = forcing.await;
        force::add_stop_ids(exchange, backend, &mut request).await;
        Some(Self { request, method: "ids", seam })
    }

    async fn by_prefill(
        exchange: &Exchange,
        backend: &Backend,
        request: &RequestJson,
        point: ResumePoint<'_>,
    ) -> Option<Self> {
        let (dialect, profile) = (backend.dialect(), backend.profile());
        let client_prefills = request.uses("continue_final_message");
        let is_ambiguous = exchange.has_unmarked_assistant()
            || (request.get("add_generation_prompt") == Some(false) && !client_prefills);
        // With forced ids the server's own template is the one that isn't trusted.
        if !profile.takes_prefill || is_ambiguous || force::is_forced(exchange, backend).await {
            return None;
        }
        let (prefix, mut seam) =
            point.take_up(&exchange.request.info, true, !dialect.parser_sees_prefill());
        if prefix.reasoning.is_empty() && prefix.content.is_empty() {
            return Some(Self { request: request.clone(), method: "regenerate", seam });
        }
        let (in_reasoning, tagged) = (prefix.in_reasoning, think::joined(&prefix.stretches("")));
        let may_use_tags = profile.think_tags != Some(false);
        let (reasoning, content) = match dialect.reasoning_prefill() {
            _ if prefix.reasoning.is_empty() => (None, &*prefix.content),
            ReasoningPrefill::Tags if may_use_tags => (None, &*tagged),
            ReasoningPrefill::ByTemplate if in_reasoning && may_use_tags => (None, &*tagged),
            ReasoningPrefill::Tags | ReasoningPrefill::ByTemplate if in_reasoning => return None,
            // The template puts its own line breaks between the two.
            _ => (Some(&prefix.reasoning), prefix.content.trim_start_matches('\n')),
        };

        let (copy, reasoning, content) = (request.clone(), reasoning.cloned(), content.to_owned());
        let adding = move || with_open_message(copy, client_prefills, reasoning, &content);
        let (mut continued, before) = offload(request.size(), adding).await?;
        let text = if prefix.reasoning.is_empty() { prefix.content.clone() } else { prefix.text() };
        if control_tokens::any_in(exchange, backend, &before, &text).await {
            return None;
        }
        dialect.mark_prefill(&mut continued, in_reasoning);
        force::add_stop_ids(exchange, backend, &mut continued).await;

        let written = if may_use_tags { tagged } else { prefix.reasoning + &prefix.content };
        let counted = usage::tokens_in(exchange, backend, &written).await;
        seam.tokens_before = counted.unwrap_or(point.delivered.tokens);
        Some(Self { request: continued, method: "prefill", seam })
    }

    /// The limits cover the whole answer, so what the client has comes off them.
    fn take_request(&mut self, left_out: u64) -> Result<RequestJson, Miss> {
        self.seam.tokens_before += left_out;
        let (mut request, tokens) = (std::mem::take(&mut self.request), self.seam.tokens_before);
        if let Some(most) = request.max_tokens().filter(|_| tokens > 0) {
            let left = most.checked_sub(tokens).filter(|&left| left > 0);
            request.set_max_tokens(left.ok_or(Miss::NoTokensLeft)?);
        }
        if let Some(least) = request.get::<u64>("min_tokens") {
            request.set("min_tokens", least.saturating_sub(tokens));
        }
        Ok(request)
    }
}

/// Adds the answer as the last message, or to the client's own open one, whose text it also gives.
fn with_open_message(
    request: RequestJson,
    client_prefills: bool,
    reasoning: Option<String>,
    content: &str,
) -> Option<(RequestJson, String)> {
    let mut messages: Vec<&RawValue> = request.get("messages")?;
    let mut message = json!({"role": "assistant", "content": ""});
    if client_prefills {
        message = serde_json::from_str(messages.pop()?.get()).ok()?;
    }
    let before = message.get("content")?.as_str()?.to_owned();
    message["content"] = Value::String([&before, content].concat());
    if let Some(reasoning) = reasoning {
        message["reasoning_content"] = reasoning.into();
    }
    let message = serde_json::value::to_raw_value(&message).ok()?;
    messages.push(&message);
    let mut continued = request.clone();
    continued.set("messages", messages);
    Some((continued, before))
}

/// A tool parser and a grammar both start afresh on a continuation.
fn can_continue(exchange: &Exchange, backend: &Backend, delivered: &Delivered) -> bool {
    let grammar_is_safe =
        !exchange.request.info.constrained || backend.dialect().grammar_waits_for_reasoning();
    !delivered.is_rigid(exchange) && grammar_is_safe
}
