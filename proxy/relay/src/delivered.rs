//! What the client has of one choice. Every rescue starts from it.

use plumbline_config::OnBroken;
use plumbline_guard::Channel;
use plumbline_protocol::defect::{Defect, Place};
use plumbline_protocol::event::{CallDelta, Delta, ReasoningField};
use plumbline_protocol::extras::Extras;
use plumbline_request::exchange::Exchange;
use plumbline_request::observer::Generated;

/// About two million tokens. A longer answer is still relayed and guarded, but can't be moved.
const MAX_BYTES: usize = 8 << 20;
/// The same for tool calls, each piece of which is looked up among them.
const MAX_CALLS: usize = 4096;

#[derive(Clone, Default)]
pub struct Delivered {
    pub reasoning: String,
    pub content: String,
    /// Each call's name and arguments so far.
    pub calls: Vec<CallDelta>,
    /// What it has of fields such as `refusal` and `function_call`.
    pub extras: Extras,
    /// The name under which the client first saw reasoning.
    pub reasoning_field: Option<ReasoningField>,
    /// The client has had the event that opens it.
    pub has_role: bool,
    pub is_finished: bool,
    /// As the chunks suggest.
    pub tokens: u64,
    /// As the backend that finished it counted.
    pub exact_tokens: Option<u64>,
    /// The client has text that isn't recorded here.
    pub has_gaps: bool,
    /// It has a call, or extras with content.
    has_more_than_prose: bool,
    bytes: usize,
}

impl Delivered {
    pub fn record(&mut self, delta: &Delta) {
        self.has_role |= delta.has_role;
        self.is_finished |= delta.finish.is_some();
        if delta.has_text() || !self.is_empty() {
            self.tokens = self.tokens.saturating_add(delta.tokens);
        }
        let call_bytes: usize = delta.calls.iter().map(CallDelta::size).sum();
        self.bytes +=
            delta.reasoning.len() + delta.content.len() + call_bytes + delta.extras.size();
        self.has_gaps |= self.bytes > MAX_BYTES || self.calls.len() > MAX_CALLS;
        if self.has_gaps {
            return;
        }
        if !delta.reasoning.is_empty() {
            self.reasoning_field.get_or_insert(delta.reasoning_field);
        }
        self.reasoning.push_str(&delta.reasoning);
        self.content.push_str(&delta.content);
        delta.calls.iter().for_each(|piece| piece.add_to(&mut self.calls));
        self.extras.append(&delta.extras);
        self.has_more_than_prose |= !delta.calls.is_empty() || delta.extras.has_content();
    }

    pub fn is_empty(&self) -> bool {
        self.reasoning.is_empty() && self.content.is_empty() && !self.has_more_than_prose
    }

    /// Whether it has nothing but whitespace.
    pub fn is_blank(&self) -> bool {
        self.reasoning.trim().is_empty()
            && self.content.trim().is_empty()
            && !self.has_more_than_prose
    }

    /// Whether it has something that no server can continue: a tool call, a field that we don't
    /// know, or text under a grammar.
    pub fn is_rigid(&self, exchange: &Exchange) -> bool {
        self.has_more_than_prose || (exchange.request.info.constrained && !self.content.is_empty())
    }

    /// Whether all that makes it rigid is JSON whose format is known.
    pub fn is_json(&self, exchange: &Exchange) -> bool {
        self.is_rigid(exchange)
            && !self.has_more_than_prose
            && exchange.expected.format().is_some()
            && exchange.plan.guard.checks.format == OnBroken::Retry
    }

    /// Whether it has a call, or text that could be told to have `defect`.
    pub fn has_some_of(&self, defect: Defect) -> bool {
        let end = match self.content.trim_end().len() {
            0 => Place::Reasoning(self.reasoning.trim_end().len()),
            length => Place::Content(length),
        };
        self.has_more_than_prose || defect.shows_before(end)
    }

    /// The prose that a continuation would add to.
    pub fn last_passage(&self) -> (Channel, &str) {
        if self.content.is_empty() && !self.reasoning.is_empty() {
            (Channel::Reasoning, &self.reasoning)
        } else {
            (Channel::Content, &self.content)
        }
    }

    /// Its reasoning or its content.
    pub fn prose(&self, channel: Channel) -> &str {
        match channel {
            Channel::Reasoning => &self.reasoning,
            Channel::Content => &self.content,
            Channel::ToolArguments => "",
        }
    }

    /// The answer as it stood after so many bytes of its reasoning or its content.
    pub fn up_to(&self, channel: Channel, end: usize) -> Self {
        let kept = self.prose(channel)[..end].to_owned();
        let (reasoning, content) = match channel {
            Channel::Reasoning => (kept, String::new()),
            _ => (self.reasoning.clone(), kept),
        };
        let bytes = reasoning.len() + content.len();
        let tokens = self.tokens.saturating_mul(bytes as u64) / self.bytes.max(1) as u64;
        let &Self { reasoning_field, has_role, has_gaps, .. } = self;
        let start = Self { reasoning, content, tokens, bytes, ..Self::default() };
        Self { reasoning_field, has_role, has_gaps, ..start }
    }

    /// For an incident.
    pub fn to_generated(&self) -> Generated {
        let (reasoning, content, calls) =
            (self.reasoning.clone(), self.content.clone(), self.calls.clone());
        let mut text = Generated::new(true);
        text.record(&Delta { reasoning, content, calls, ..Delta::default() });
        text
    }

    pub fn all_text(&self) -> String {
        let calls = self.calls.iter().flat_map(|call| [call.name.as_str(), &call.arguments]);
        [self.reasoning.as_str(), &self.content].into_iter().chain(calls).collect()
    }
}
