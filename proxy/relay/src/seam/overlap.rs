//! Takes out of a rescue's text what the client already has.

use plumbline_guard::Channel;
use plumbline_protocol::event::{CallDelta, Delta};
use plumbline_protocol::extras::Extras;

use super::Diverged;
use super::owed::{Owed, OwedFields};

/// How much may come early, before the new text is taken for another answer.
const MAX_EARLY_BYTES: usize = 1 << 20;

/// What the new text has to repeat before any of it is new.
pub struct Overlap {
    reasoning: Owed,
    content: Owed,
    calls: Vec<OwedCall>,
    extras: OwedFields,
    /// What is new, and came before all of the old had. Servers interleave calls in their own ways.
    early: Delta,
    early_bytes: usize,
}

struct OwedCall {
    index: usize,
    name: Owed,
    arguments: Owed,
    extras: OwedFields,
}

impl OwedCall {
    fn new(call: &CallDelta) -> Self {
        Self {
            index: call.index,
            name: Owed::exactly(&call.name),
            arguments: Owed::exactly(&call.arguments),
            extras: OwedFields::new(&call.extras),
        }
    }
}

impl Overlap {
    pub fn new(reasoning: &str, content: &str, calls: &[CallDelta], extras: &Extras) -> Self {
        let calls = calls.iter().map(OwedCall::new).collect();
        Self {
            reasoning: Owed::new(reasoning),
            content: Owed::new(content),
            calls,
            extras: OwedFields::new(extras),
            early: Delta::default(),
            early_bytes: 0,
        }
    }

    pub fn within(channel: Channel, text: &str) -> Self {
        match channel {
            Channel::Reasoning => Self::new(text, "", &[], &Extras::default()),
            _ => Self::new("", text, &[], &Extras::default()),
        }
    }

    pub fn is_settled(&self) -> bool {
        self.prose_is_settled() && self.calls_are_settled() && self.extras.is_settled()
    }

    fn prose_is_settled(&self) -> bool {
        self.reasoning.is_settled() && self.content.is_settled()
    }

    fn calls_are_settled(&self) -> bool {
        self.calls.iter().all(|call| {
            call.name.is_settled() && call.arguments.is_settled() && call.extras.is_settled()
        })
    }

    pub fn remove(&mut self, delta: &mut Delta) -> Result<(), Diverged> {
        self.reasoning.remove(&mut delta.reasoning)?;
        self.content.remove(&mut delta.content)?;
        self.extras.remove(&mut delta.extras)?;
        if !self.calls_are_settled()
            && self.early.content.is_empty()
            && delta.content.trim().is_empty()
        {
            delta.content.clear();
        }
        for piece in &mut delta.calls {
            if let Some(call) = self.calls.iter_mut().find(|call| call.index == piece.index) {
                call.name.remove(&mut piece.name)?;
                call.arguments.remove(&mut piece.arguments)?;
                call.extras.remove(&mut piece.extras)?;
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
            !(is_known(piece)
                && piece.name.is_empty()
                && piece.arguments.is_empty()
                && piece.extras.is_empty())
        });
        let is_settled = self.is_settled();
        if is_settled && self.early_bytes == 0 {
            return Ok(());
        }
        let has_new_text =
            !(delta.reasoning.is_empty() && delta.content.is_empty() && delta.calls.is_empty());
        self.keep_early(delta);
        if is_settled {
            let Delta { reasoning, content, calls, extras, .. } = std::mem::take(&mut self.early);
            (delta.reasoning, delta.content) = (reasoning, content);
            (delta.calls, delta.extras, self.early_bytes) = (calls, extras, 0);
            return Ok(());
        }
        // Prose comes in order, so nothing that is new can be followed by the rest of the old.
        let skips_prose = has_new_text && !self.prose_is_settled();
        let has_diverged =
            skips_prose || delta.finish.is_some() || self.early_bytes > MAX_EARLY_BYTES;
        if has_diverged { Err(Diverged) } else { Ok(()) }
    }

    fn keep_early(&mut self, delta: &mut Delta) {
        let extras = std::mem::take(&mut delta.extras);
        self.early_bytes += delta.reasoning.len() + delta.content.len() + extras.size();
        self.early.reasoning.push_str(&std::mem::take(&mut delta.reasoning));
        self.early.content.push_str(&std::mem::take(&mut delta.content));
        self.early.extras.append(&extras);
        for piece in delta.calls.drain(..) {
            self.early_bytes += piece.size();
            piece.add_to(&mut self.early.calls);
        }
    }
}
