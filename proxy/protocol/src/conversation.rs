//! What the turns of one conversation have in common, and so what a server's prefix cache can hold.

use std::hash::{BuildHasher, Hasher};

use foldhash::quality::FixedState;

/// Of a plain prompt, so many bytes stand for its start.
const PROMPT_START: usize = 2048;

/// Every replica of one release works out the same hashes.
#[derive(Clone, Copy)]
pub struct Conversation {
    /// A hash of all up to the end of its first user turn.
    pub id: u64,
    /// A hash of what comes before that turn: the model, the tools and the system prompt.
    pub preamble: u64,
    pub preamble_bytes: usize,
    /// No answer follows that turn yet.
    pub is_first_turn: bool,
}

impl Conversation {
    /// Before any message. `tools` is their JSON.
    pub(crate) fn new(model: &str, tools: &[u8]) -> Self {
        let id = mix(mix(0, model.as_bytes()), tools);
        Self { id, preamble: id, preamble_bytes: tools.len(), is_first_turn: true }
    }

    /// `None` for a prompt of ids.
    pub(crate) fn of_prompt(model: &str, prompt: &str) -> Option<Self> {
        let mut conversation = Self::new(model, &[]);
        conversation.add_to_first_turn(&prompt[..prompt.floor_char_boundary(PROMPT_START)]);
        conversation.is_first_turn = prompt.len() <= PROMPT_START;
        (!prompt.is_empty()).then_some(conversation)
    }

    pub(crate) fn add_to_preamble(&mut self, text: &str) {
        self.add_to_first_turn(text);
        (self.preamble, self.preamble_bytes) = (self.id, self.preamble_bytes + text.len());
    }

    pub(crate) fn add_to_first_turn(&mut self, text: &str) {
        self.id = mix(self.id, text.as_bytes());
    }

    /// Of several backends, it stays on the one that gets the highest. So only those conversations
    /// move whose own backend comes or goes.
    pub fn preference_for(self, backend: &str) -> u64 {
        mix(self.id, backend.as_bytes())
    }
}

fn mix(hash: u64, bytes: &[u8]) -> u64 {
    let mut hasher = FixedState::with_seed(hash).build_hasher();
    hasher.write(bytes);
    hasher.finish()
}
