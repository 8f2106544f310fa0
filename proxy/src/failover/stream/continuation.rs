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

use plumbline_guard::Channel;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::seam::Seam;
use super::transcript::Transcript;
use crate::backend::Backend;
use crate::canonical;
use crate::chat::{ChatRequest, think};
use crate::dialect::{ReasoningPrefill, Ways};
use crate::exchange::Exchange;
use crate::failover::{Remedy, open, usage};

/// A longer run of letters is not a word that a cut could have split to any harm.
const LONGEST_WORD_BYTES: usize = 48;

pub struct Continuation {
    pub request: ChatRequest,
    pub method: &'static str,
    pub seam: Seam,
}

/// Where an answer stands.
#[derive(Clone, Copy)]
pub struct Cut<'a> {
    pub choice: usize,
    pub transcript: &'a Transcript,
    /// The start of the text that came next and is held.
    pub ahead: &'a str,
    /// Whether a word that may be split is to be generated again.
    pub mends_word: bool,
}

pub enum Unfit {
    CannotMove,
    NoTokensLeft,
}

/// A half-written answer, cut where a backend can take it up.
struct Prefix<'a> {
    reasoning: &'a str,
    content: &'a str,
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
        let mut request = exchange.translate(request, backend).map_err(|_| Unfit::CannotMove)?;
        open::ask_stream(&mut request);
        let is_nudge = remedy == Remedy::Nudge;
        if cut.transcript.has_gaps || (is_nudge && !backend.dialect().nudge(&mut request)) {
            return Err(Unfit::CannotMove);
        }

        let is_blank =
            cut.transcript.all_text().trim().is_empty() && cut.transcript.calls.is_empty();
        let mut plan = None;
        if !is_blank && can_continue(exchange, backend, cut.transcript) {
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
                }
            }
        };
        plan.spend(plan.seam.tokens_before)?;
        if is_nudge {
            plan.method = "nudge";
        }
        Ok(plan)
    }

    async fn by_ids(
        exchange: &Exchange,
        backend: &Backend,
        request: &ChatRequest,
        cut: Cut<'_>,
    ) -> Option<Self> {
        let model = exchange.shared.model.as_ref()?;
        let prompt = canonical::ids_for_continuing(exchange, backend).await?;
        let (passage, mut seam) = cut.take_up(exchange, backend, false);
        let prefix = cut.prefix(&passage);
        let is_open = think::is_open(&prompt.text);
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
        // Servers disagree on what a last assistant message means without that field.
        let is_ambiguous = exchange.asked.ends_with_assistant
            || request.get("add_generation_prompt") == Some(false);
        // With forced ids the server's own template is the one that isn't trusted.
        if !profile.takes_prefill
            || (is_ambiguous && !client_prefills)
            || canonical::is_forced(exchange, backend).await
        {
            return None;
        }
        let (passage, mut seam) = cut.take_up(exchange, backend, true);
        let prefix = cut.prefix(&passage);
        let in_reasoning = cut.transcript.last_passage().0 == Channel::Reasoning;
        let may_use_tags = profile.think_tags != Some(false);
        let (reasoning, content) = match dialect.reasoning_prefill() {
            _ if prefix.reasoning.is_empty() => (None, prefix.content.to_owned()),
            ReasoningPrefill::Tags if may_use_tags => (None, prefix.with_tags("")),
            ReasoningPrefill::ByTemplate if in_reasoning && may_use_tags => {
                (None, prefix.with_tags(""))
            }
            ReasoningPrefill::Tags | ReasoningPrefill::ByTemplate if in_reasoning => return None,
            _ => (Some(prefix.reasoning), prefix.content.to_owned()),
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

        let counted =
            usage::tokens_in(exchange, backend, &[prefix.reasoning, prefix.content].concat()).await;
        seam.tokens_before = counted.unwrap_or(cut.transcript.tokens);
        Some(Self { request: continued, method: "prefill", seam })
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

impl<'a> Cut<'a> {
    /// The last passage as the backend gets it, ending at a token boundary, and the seam that
    /// makes up the difference to what the client has.
    fn take_up(
        self,
        exchange: &Exchange,
        backend: &Backend,
        through_template: bool,
    ) -> (String, Seam) {
        let (channel, text) = self.transcript.last_passage();
        // With stop strings a server's text lags its tokens, so its chunks end anywhere.
        let may_be_split = !exchange.asked.stop.is_empty();
        let mut kept = text;
        let mut lead = "";
        if through_template || may_be_split {
            // A template may trim trailing whitespace, and the model would then write it again.
            kept = text.trim_end();
        } else if let Some(before) =
            text.strip_suffix(' ').filter(|before| !before.ends_with(char::is_whitespace))
        {
            // A lone space is the first half of the next word's token.
            kept = before;
        }
        if may_be_split && text.ends_with(is_letter) {
            let word_start = text.trim_end_matches(is_letter).trim_end_matches(' ');
            if let Some(word_end) = self.ahead.find(|c| !is_letter(c)) {
                lead = &self.ahead[..word_end];
            } else if self.mends_word
                && !word_start.is_empty()
                && text.len() - word_start.len() <= LONGEST_WORD_BYTES
            {
                kept = word_start.trim_end();
            }
        }
        let seam = Seam::within(
            self.choice,
            channel,
            text,
            &text[kept.len()..],
            lead,
            &exchange.asked.stop,
        )
        .relabelling(!backend.dialect().parser_sees_prefill());
        (format!("{kept}{lead}"), seam)
    }

    fn prefix(self, last_passage: &'a str) -> Prefix<'a> {
        match self.transcript.last_passage().0 {
            Channel::Reasoning => Prefix { reasoning: last_passage, content: "" },
            _ => Prefix { reasoning: &self.transcript.reasoning, content: last_passage },
        }
    }
}

/// A letter of a script that puts spaces between words. In the others any character is a fair token.
fn is_letter(c: char) -> bool {
    c.is_alphabetic() && c < '\u{0E00}'
}

impl Prefix<'_> {
    fn with_tags(&self, prompt: &str) -> String {
        think::with_tags(prompt, self.reasoning, self.content)
    }
}
