//! Puts a rescue's deltas into the order that an answer of blocks needs.
//!
//! A chat stream may interleave its tool calls, or put text between the pieces of one. A block
//! can't be opened again, so whatever would close an unfinished call waits here until that is whole.

use std::collections::VecDeque;

use serde_json::Value;

use crate::blocks::{Blocks, Kind, MAX_BLOCKS, Stage};
use crate::event::CallDelta;
use crate::format::Piece;

/// Some text of one block.
pub struct Passage {
    pub kind: Kind,
    pub text: String,
    /// Without its arguments, which are the text.
    pub call: Option<CallDelta>,
    /// The item as a backend opened it, if it came in a response's own event.
    pub item: Value,
    pub logprobs: Vec<Value>,
}

#[derive(Default)]
pub struct Queue {
    /// Each needs a block of its own.
    waiting: VecDeque<Passage>,
    /// Those that go on in a block that is open, with its place.
    ready: VecDeque<(usize, Passage)>,
    /// The answer has finished, so no call will get any more.
    is_closed: bool,
}

impl Queue {
    /// Anything that has no place in `blocks` is noted there as a gap.
    pub fn push(&mut self, blocks: &mut Blocks, Piece { delta, source, .. }: &Piece) {
        blocks.note_gap(delta.extras.has_content());
        self.is_closed |= delta.finish.is_some();
        for (kind, text) in [(Kind::Reasoning, &delta.reasoning), (Kind::Text, &delta.content)] {
            if !text.is_empty() {
                let logprobs = source["logprobs"].as_array().cloned().unwrap_or_default();
                let passage =
                    Passage { kind, text: text.clone(), call: None, item: Value::Null, logprobs };
                self.place(blocks, passage);
            }
        }
        for call in &delta.calls {
            blocks.note_gap(!call.is_function());
            let mut call = call.clone();
            let (kind, text) = (Kind::Call(call.index), std::mem::take(&mut call.arguments));
            let item = source["item"].clone();
            self.place(blocks, Passage { kind, text, call: Some(call), item, logprobs: vec![] });
        }
    }

    fn place(&mut self, blocks: &mut Blocks, passage: Passage) {
        let is_call = passage.call.is_some();
        let begun = blocks.place_for(passage.kind).filter(|_| is_call || self.waiting.is_empty());
        if let Some(at) = begun {
            let block = &blocks.list[at];
            let is_open = block.stage < Stage::TextEnded;
            // The event that opened the block had all of the call but its arguments.
            let adds_to_start = passage.call.as_ref().is_some_and(|call| {
                call.extras.has_content()
                    || !(call.name.is_empty() || block.json["name"] == *call.name)
            });
            // Whitespace after whole arguments changes nothing.
            blocks.note_gap(adds_to_start || !(is_open || passage.text.trim().is_empty()));
            return self.ready.extend(is_open.then_some((at, passage)));
        }
        let extras = passage.call.as_ref().map_or(0, |call| call.name.len() + call.extras.size());
        blocks.note_gap(self.waiting.len() >= MAX_BLOCKS);
        if !blocks.admits(passage.text.len() + extras) {
            return;
        }
        let mut candidates =
            self.waiting.iter_mut().rev().take(if is_call { MAX_BLOCKS } else { 1 });
        let Some(earlier) = candidates.find(|earlier| earlier.kind == passage.kind) else {
            return self.waiting.push_back(passage);
        };
        earlier.text.push_str(&passage.text);
        earlier.logprobs.extend(passage.logprobs);
        if let Some((call, more)) = earlier.call.as_mut().zip(passage.call) {
            call.append(&more);
        }
    }

    /// The next passage to write, with the place of its block unless it needs a new one.
    pub fn pop(&mut self, blocks: &mut Blocks) -> Option<(Option<usize>, Passage)> {
        if blocks.has_gaps() {
            return None;
        }
        if let Some((at, passage)) = self.ready.pop_front() {
            return Some((Some(at), passage));
        }
        // A call's name may come in pieces too, and is whole once the arguments begin.
        let may_start = |first: &mut Passage| {
            self.is_closed || !(first.text.is_empty() || blocks.has_unfinished_call())
        };
        self.waiting.pop_front_if(may_start).map(|passage| (None, passage))
    }
}
