//! What one backend generated for one request, kept for the reference to score.

use std::sync::Arc;

use plumbline_fleet::backend::Backend;
use plumbline_protocol::event::{Delta, Finish};

/// More than the tokens that are ever scored.
const MAX_BYTES: usize = 64 << 10;

/// The first choice of one response, whether or not the client got it.
#[derive(Clone, Default)]
pub struct Generated {
    pub reasoning: String,
    pub content: String,
    /// The tokens, if the backend named every one.
    pub ids: Option<Vec<u32>>,
    /// `None` if the text stops before the answer did.
    pub finish: Option<Finish>,
    /// It has a text field, if only an empty one.
    names_text: bool,
    /// A tool call or the size limit ended what is recorded.
    is_closed: bool,
}

impl Generated {
    /// Whether its tokens have no text, as against a parser keeping their text to itself.
    pub fn is_mute(&self) -> bool {
        let is_one_token = |ids: &Vec<u32>| ids.windows(2).all(|pair| pair[0] == pair[1]);
        self.reasoning.is_empty()
            && self.content.is_empty()
            && self.ids.as_ref().map_or(self.names_text, is_one_token)
    }

    pub fn record(&mut self, delta: &Delta) {
        let is_first = self.reasoning.is_empty() && self.content.is_empty() && self.ids.is_none();
        let size =
            self.reasoning.len() + self.content.len() + self.ids.as_ref().map_or(0, Vec::len);
        if self.is_closed || delta.choice != 0 {
            return;
        }
        self.reasoning.push_str(&delta.reasoning[..delta.reasoning.floor_char_boundary(MAX_BYTES)]);
        self.content.push_str(&delta.content[..delta.content.floor_char_boundary(MAX_BYTES)]);
        self.names_text |= delta.names_text;
        match &mut self.ids {
            None if is_first && !delta.ids.is_empty() => self.ids = Some(delta.ids.clone()),
            Some(_) if delta.ids.is_empty() && delta.has_text() => self.ids = None,
            Some(ids) => ids.extend(&delta.ids),
            None => {}
        }
        self.is_closed = !delta.calls.is_empty()
            || size + delta.reasoning.len() + delta.content.len() > MAX_BYTES;
        self.finish = delta.finish.filter(|_| !self.is_closed);
    }
}

/// One backend's share of an exchange.
pub struct Part {
    pub backend: Arc<Backend>,
    /// The reasoning and content that it was handed to continue.
    pub handed: (String, String),
    pub is_nudged: bool,
    /// Whether the guard raised an alarm on it.
    pub looped: bool,
    /// Whether any of a response arrived.
    pub has_begun: bool,
    pub answer: Generated,
}

impl Part {
    pub fn new(backend: &Arc<Backend>) -> Self {
        Self {
            backend: Arc::clone(backend),
            handed: Default::default(),
            is_nudged: false,
            looped: false,
            has_begun: false,
            answer: Generated::default(),
        }
    }
}
