//! What one backend generated for one request, kept for the reference to score.

use std::sync::Arc;

use plumbline_fleet::backend::Backend;
use plumbline_protocol::event::{CallDelta, Delta, Finish};

/// More than the tokens that are ever scored.
const SCORED_BYTES: usize = 64 << 10;
/// For an incident.
const KEPT_BYTES: usize = 1 << 20;
const MAX_CALLS: usize = 64;

/// The first choice of one response, whether or not the client got it.
#[derive(Clone, Default)]
pub struct Generated {
    pub reasoning: String,
    pub content: String,
    /// The last may be unfinished.
    pub calls: Vec<CallDelta>,
    /// The tokens, if the backend named every one.
    pub ids: Option<Vec<u32>>,
    /// `None` if its reasoning and content stop before the answer did.
    pub finish: Option<Finish>,
    /// It has a text field, if only an empty one.
    names_text: bool,
    is_kept: bool,
    /// Past its limit, nothing more is recorded.
    bytes: usize,
}

impl Generated {
    /// It takes more text if it `is_kept` for an incident.
    pub fn new(is_kept: bool) -> Self {
        Self { is_kept, ..Self::default() }
    }

    fn limit(&self) -> usize {
        if self.is_kept { KEPT_BYTES } else { SCORED_BYTES }
    }

    /// Whether the answer may have gone on beyond what is recorded.
    pub fn is_shortened(&self) -> bool {
        self.bytes > self.limit()
    }

    pub fn size(&self) -> usize {
        self.bytes
    }

    /// Whether its tokens have no text, as against a parser keeping their text to itself.
    pub fn is_mute(&self) -> bool {
        let is_one_token = |ids: &Vec<u32>| ids.windows(2).all(|pair| pair[0] == pair[1]);
        self.reasoning.is_empty()
            && self.content.is_empty()
            && self.calls.is_empty()
            && self.ids.as_ref().map_or(self.names_text, is_one_token)
    }

    pub fn record(&mut self, delta: &Delta) {
        let limit = self.limit();
        if self.bytes > limit || delta.choice != 0 {
            return;
        }
        let is_first = self.bytes == 0;
        let calls: usize =
            delta.calls.iter().map(|call| call.name.len() + call.arguments.len()).sum();
        self.bytes += delta.reasoning.len() + delta.content.len() + delta.ids.len() + calls;
        // Where text after a call stood among the calls is not known.
        if self.calls.is_empty() {
            self.reasoning.push_str(&delta.reasoning[..delta.reasoning.floor_char_boundary(limit)]);
            self.content.push_str(&delta.content[..delta.content.floor_char_boundary(limit)]);
        }
        for call in delta.calls.iter().filter(|it| it.index < MAX_CALLS && self.bytes <= limit) {
            CallDelta { extras: Default::default(), ..call.clone() }.add_to(&mut self.calls);
        }
        self.names_text |= delta.names_text;
        match &mut self.ids {
            None if is_first
                && !delta.ids.is_empty()
                && (delta.calls.is_empty() || delta.finish.is_some()) =>
            {
                self.ids = Some(delta.ids.clone());
            }
            // While a tool parser holds text back, some releases send no ids either.
            Some(_) if !delta.calls.is_empty() => self.ids = None,
            Some(_) if delta.ids.is_empty() && delta.has_text() => self.ids = None,
            Some(ids) => ids.extend(&delta.ids),
            None => {}
        }
        self.finish = delta.finish.filter(|_| self.calls.is_empty() && self.bytes <= limit);
    }
}

/// One backend's share of an exchange.
pub struct Part {
    pub backend: Arc<Backend>,
    /// The reasoning and content that it was handed to continue.
    pub handed: (String, String),
    /// Its backend may have made another prompt of that than was meant.
    pub is_out_of_context: bool,
    pub is_nudged: bool,
    /// Whether the guard raised an alarm on it.
    pub looped: bool,
    /// Whether any of a response arrived.
    pub has_begun: bool,
    pub answer: Generated,
}

impl Part {
    pub fn new(backend: &Arc<Backend>, is_kept: bool) -> Self {
        Self {
            backend: Arc::clone(backend),
            handed: Default::default(),
            is_out_of_context: false,
            is_nudged: false,
            looped: false,
            has_begun: false,
            answer: Generated::new(is_kept),
        }
    }
}
