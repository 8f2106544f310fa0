//! Takes out of a rescue's text what the client already has.

use plumbline_guard::Channel;
use plumbline_protocol::event::{CallDelta, Delta};

use super::Diverged;

/// What the new text has to repeat before any of it is new.
pub struct Overlap {
    reasoning: Owed,
    content: Owed,
    calls: Vec<OwedCall>,
}

struct OwedCall {
    index: usize,
    name: Owed,
    arguments: Owed,
}

impl OwedCall {
    fn new(call: &CallDelta) -> Self {
        Self {
            index: call.index,
            name: Owed::exactly(&call.name),
            arguments: Owed::exactly(&call.arguments),
        }
    }
}

impl Overlap {
    pub fn new(reasoning: &str, content: &str, calls: &[CallDelta]) -> Self {
        let calls = calls.iter().map(OwedCall::new).collect();
        Self { reasoning: Owed::new(reasoning), content: Owed::new(content), calls }
    }

    pub fn within(channel: Channel, text: &str) -> Self {
        match channel {
            Channel::Reasoning => Self::new(text, "", &[]),
            _ => Self::new("", text, &[]),
        }
    }

    pub fn is_settled(&self) -> bool {
        self.reasoning.is_settled() && self.content.is_settled() && self.calls_are_settled()
    }

    fn calls_are_settled(&self) -> bool {
        self.calls.iter().all(|call| call.name.is_settled() && call.arguments.is_settled())
    }

    pub fn remove(&mut self, delta: &mut Delta) -> Result<(), Diverged> {
        self.reasoning.remove(&mut delta.reasoning)?;
        self.content.remove(&mut delta.content)?;
        if !self.calls_are_settled() && delta.content.trim().is_empty() {
            delta.content.clear();
        }
        for piece in &mut delta.calls {
            if let Some(call) = self.calls.iter_mut().find(|call| call.index == piece.index) {
                call.name.remove(&mut piece.name)?;
                call.arguments.remove(&mut piece.arguments)?;
                // Another function whose name only begins the same.
                if !piece.name.is_empty()
                    && piece.name != call.name.text
                    && !call.arguments.text.is_empty()
                {
                    return Err(Diverged);
                }
                piece.name.retain(|_| call.arguments.text.is_empty());
            }
        }
        let is_known = |piece: &CallDelta| self.calls.iter().any(|call| call.index == piece.index);
        delta.calls.retain(|piece| {
            !(is_known(piece) && piece.name.is_empty() && piece.arguments.is_empty())
        });
        let goes_further = delta.has_text() || delta.finish.is_some();
        if goes_further && !self.is_settled() { Err(Diverged) } else { Ok(()) }
    }
}

/// Text that is expected again.
struct Owed {
    text: String,
    matched: usize,
    /// From here on it is trailing whitespace, which the new text needn't repeat exactly.
    required: usize,
}

impl Owed {
    fn new(text: &str) -> Self {
        let text = if text.trim().is_empty() { text } else { text.trim_start() };
        Self { text: text.to_owned(), matched: 0, required: text.trim_end().len() }
    }

    fn exactly(text: &str) -> Self {
        Self { text: text.to_owned(), matched: 0, required: text.len() }
    }

    fn is_settled(&self) -> bool {
        self.matched >= self.required
    }

    fn remove(&mut self, new: &mut String) -> Result<(), Diverged> {
        // One parser strips the whitespace that a passage begins with, and the next keeps it.
        if self.matched == 0 && self.text.starts_with(|c: char| !c.is_whitespace()) {
            new.drain(..new.len() - new.trim_start().len());
        }
        let rest = &self.text[self.matched..];
        let same = rest.chars().zip(new.chars()).take_while(|(old, new)| old == new);
        let length: usize = same.map(|(c, _)| c.len_utf8()).sum();
        new.drain(..length);
        self.matched += length;
        if !new.is_empty() && self.matched < self.text.len() {
            if !self.is_settled() {
                return Err(Diverged);
            }
            // The client has other whitespace here already, and needs no space on top of it.
            new.drain(..new.len() - new.trim_start_matches(' ').len());
            self.matched = self.text.len();
        }
        Ok(())
    }
}
