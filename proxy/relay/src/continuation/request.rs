//! Writes the request that makes a backend go on from what the client has.
//!
//! The best method that the backend has is used, and the next if its seam doesn't hold:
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
use plumbline_fleet::profile::ParserStart;
use plumbline_protocol::api::Choice;
use plumbline_protocol::dialect::{DialectTable, Support};
use plumbline_protocol::json::RequestJson;
use plumbline_protocol::request::{Content, GRAMMARS, Resume};
use plumbline_protocol::think;
use plumbline_request::exchange::{self, Exchange, Outgoing, Overrides};

use super::resume_point::{Means, Method, ResumePoint};
use super::{by_ids, by_prefill, by_prompt};
use crate::attempt::Miss;
use crate::delivered::Delivered;
use crate::seam::{Parser, Seam};
use crate::usage;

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

/// All that a method is given.
#[derive(Clone, Copy)]
pub struct Handover<'a> {
    pub exchange: &'a Exchange,
    pub backend: &'a Backend,
    /// The client's, in the backend's words.
    pub request: &'a RequestJson,
    pub point: ResumePoint<'a>,
}

/// A request that is handed some of the answer.
pub struct Resumed {
    pub request: RequestJson,
    pub method: &'static str,
    pub seam: Seam,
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

        let (is_blank, lacks_grammar) = (point.delivered.is_blank(), point.means.lacks_grammar);
        let may_go_on =
            !is_blank && (lacks_grammar || can_continue(exchange, backend, point.delivered));
        let (mut resumed, mut is_bridge) = (None, false);
        if let Content::Json(request) = &mut outgoing.content {
            if lacks_grammar {
                request.retain(|field| field != "response_format" && !GRAMMARS.contains(&field));
            }
            if may_go_on {
                resumed =
                    Handover { exchange, backend, request, point }.by_best_method(is_nudge).await;
            }
            if let Some((resumed, _)) = &mut resumed {
                let left_out = usage::tokens_in(exchange, backend, point.left_out).await;
                let words = point.left_out.split_whitespace().count() as u64;
                *request = resumed.take_request(left_out.unwrap_or(words))?;
                if resumed.seam.expects_prompt() {
                    backend.dialect().ask_early_usage(request);
                }
            }
            if is_nudge {
                is_bridge = make_bridge(exchange, backend, request, point).await?;
            }
        }
        let goes_on = resumed.is_some();
        let (method, mut seam, second_best) = match resumed {
            Some((Resumed { method, seam, .. }, used)) => {
                // The backend may choose another word than the one that the client has half of.
                let splits_word = seam.overlaps() && !point.means.splits_word;
                let next = if splits_word { used } else { used.next() };
                (method, seam, Some(Means { method: next, splits_word, lacks_grammar }))
            }
            // A penalty would change the text that has to come out the same.
            None if (is_nudge && !is_blank) || lacks_grammar => return Err(Miss::CannotMove),
            None => {
                exchange.enforce(backend, &mut outgoing).await;
                let method = if is_blank { "restart" } else { "regenerate" };
                (method, Seam::from_the_start(point.choice, point.delivered, is_blank), None)
            }
        };
        seam.tokens_added_to_prompt.take_if(|_| exchange.request.info.has_many_prompts);
        let method = if is_nudge { "nudge" } else { method };
        let plan = Plan { method, seam, goes_on, is_bridge, lacks_grammar };
        Ok(Self { request: outgoing, plan, second_best })
    }
}

impl Handover<'_> {
    async fn by_best_method(self, is_nudge: bool) -> Option<(Resumed, Method)> {
        let resume = self.exchange.request.info.resume;
        let is_chat = resume == Resume::AsChat && !exchange::has_own_ids(self.request);
        let mut method = self.point.means.method;
        loop {
            let resumed = match method {
                // A loop is better left by ending its thought than by ending the answer.
                Method::Regenerate if is_chat && is_nudge => by_prefill::after_thought(self).await,
                Method::Regenerate => return None,
                Method::Prefill if resume == Resume::ByPrompt => by_prompt::resume(self).await,
                _ if !is_chat => None,
                Method::Ids => by_ids::of_model(self).await,
                Method::Prefill => by_prefill::resume(self).await,
                Method::ShownIds => by_ids::of_backend(self).await,
            };
            if resumed.is_some() || method == Method::Regenerate {
                let is_tried = method == Method::Regenerate && self.point.means.method == method;
                return resumed.filter(|_| !is_tried).map(|resumed| (resumed, method));
            }
            method = method.next();
        }
    }

    /// `None` if what a parser that starts so makes of the answer's rest can't be put right.
    pub fn parser(self, start: ParserStart) -> Option<Parser> {
        let tags = self.backend.profile().think_tags.unwrap_or(think::THINK);
        let in_reasoning = self.point.delivered.content.is_empty();
        let is_usable = match start {
            ParserStart::Follows => true,
            // Only the closing tag could show where the thought ends.
            ParserStart::Fixed => tags.are_text || !in_reasoning,
            ParserStart::Swallows => false,
        };
        is_usable.then_some(Parser { tags, is_blind: start == ParserStart::Fixed })
    }
}

impl Resumed {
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

/// Asks for a few tokens that don't start the repeat again. False if no more than those are left.
async fn make_bridge(
    exchange: &Exchange,
    backend: &Backend,
    request: &mut RequestJson,
    point: ResumePoint<'_>,
) -> Result<bool, Miss> {
    let penalties = backend.profile().sampler.penalties;
    if penalties.is_lacking() {
        let repeat = if point.left_out.is_empty() { point.ahead } else { point.left_out };
        match usage::ids_of(exchange, backend, repeat).await.unwrap_or_default().first() {
            Some(id) => request.set_within("logit_bias", &id.to_string(), -100),
            None if penalties == Support::Refused => return Err(Miss::CannotMove),
            None => {}
        }
    }
    let is_bridge = request.max_tokens().is_none_or(|left| left > BRIDGE_TOKENS);
    if is_bridge {
        request.set_max_tokens(BRIDGE_TOKENS);
        request.remove("min_tokens");
    }
    Ok(is_bridge)
}

/// A tool parser and a grammar both start afresh on a continuation.
fn can_continue(exchange: &Exchange, backend: &Backend, delivered: &Delivered) -> bool {
    let grammar_is_safe =
        !exchange.request.info.constrained || backend.dialect().grammar_waits_for_reasoning();
    !delivered.is_rigid(exchange) && grammar_is_safe
}
