//! What the client has of one choice. Every rescue starts from it.

use plumbline_guard::Channel;
use plumbline_protocol::event::{CallDelta, Delta, ReasoningField};
use plumbline_request::exchange::Exchange;

/// About two million tokens. A longer answer is still relayed and guarded, but can't be moved.
const MAX_BYTES: usize = 8 << 20;
/// The same for tool calls, each piece of which is looked up among them.
const MAX_CALLS: usize = 4096;

#[derive(Default)]
pub struct Delivered {
    pub reasoning: String,
    pub content: String,
    /// Each call's name and arguments so far.
    pub calls: Vec<CallDelta>,
    /// The name under which the client first saw reasoning.
    pub reasoning_field: Option<ReasoningField>,
    /// The client has had the event that opens it.
    pub has_role: bool,
    /// As the chunks suggest.
    pub tokens: u64,
    /// As the backend that finished it counted.
    pub exact_tokens: Option<u64>,
    /// The client has text that isn't recorded here.
    pub has_gaps: bool,
    bytes: usize,
}

impl Delivered {
    pub fn record(&mut self, delta: &Delta) {
        self.has_role |= delta.has_role;
        if delta.has_text() || !self.is_empty() {
            self.tokens += delta.tokens;
        }
        let call_bytes = delta
            .calls
            .iter()
            .map(|call| size_of::<CallDelta>() + call.name.len() + call.arguments.len());
        self.bytes += delta.reasoning.len() + delta.content.len() + call_bytes.sum::<usize>();
        self.has_gaps |= self.bytes > MAX_BYTES || self.calls.len() > MAX_CALLS;
        if self.has_gaps {
            return;
        }
        if !delta.reasoning.is_empty() {
            self.reasoning_field.get_or_insert(delta.reasoning_field);
        }
        self.reasoning.push_str(&delta.reasoning);
        self.content.push_str(&delta.content);
        for piece in &delta.calls {
            match self.calls.iter_mut().rfind(|call| call.index == piece.index) {
                Some(call) => {
                    // Some servers repeat the name in every chunk.
                    if call.name != piece.name {
                        call.name.push_str(&piece.name);
                    }
                    call.arguments.push_str(&piece.arguments);
                }
                None => self.calls.push(piece.clone()),
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.reasoning.is_empty() && self.content.is_empty() && self.calls.is_empty()
    }

    /// Whether it ends inside something that no server can continue: a tool call, or text under a grammar.
    pub fn is_rigid(&self, exchange: &Exchange) -> bool {
        !self.calls.is_empty() || (exchange.request.info.constrained && !self.content.is_empty())
    }

    /// The prose that a continuation would add to.
    pub fn last_passage(&self) -> (Channel, &str) {
        if self.content.is_empty() && !self.reasoning.is_empty() {
            (Channel::Reasoning, &self.reasoning)
        } else {
            (Channel::Content, &self.content)
        }
    }

    pub fn all_text(&self) -> String {
        let calls = self.calls.iter().flat_map(|call| [call.name.as_str(), &call.arguments]);
        [self.reasoning.as_str(), &self.content].into_iter().chain(calls).collect()
    }
}
