//! An answer that comes as a list of blocks, each opened and closed by events of its own.

use plumbline_guard::Channel;
use serde_json::Value;

use crate::event::{CallDelta, Delta, Silence};
use crate::format::cut_before_loop;

/// Far above the parallel tool calls of any real answer.
pub const MAX_BLOCKS: usize = 4096;
/// As for a whole response.
const MAX_BYTES: usize = 256 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Reasoning,
    Text,
    /// A tool call, by its number among the calls.
    Call(usize),
    Other,
}

/// The last of a block's events that the client has had.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Started,
    PartStarted,
    TextEnded,
    PartEnded,
    Ended,
}

pub struct Block {
    pub kind: Kind,
    pub stage: Stage,
    /// As its opening event gave it, or its closing one.
    pub json: Value,
    pub text: String,
}

#[derive(Default)]
pub struct Blocks {
    pub list: Vec<Block>,
    bytes: usize,
}

impl Blocks {
    /// Whether it has outgrown its limits, and so no longer has all of the answer.
    pub fn is_full(&self) -> bool {
        self.bytes > MAX_BYTES || self.list.len() >= MAX_BLOCKS
    }

    /// `size` is that of the event that `json` came in.
    pub fn start(&mut self, kind: Kind, json: Value, size: usize) {
        if self.admits(size) {
            self.list.push(Block { kind, stage: Stage::Started, json, text: String::new() });
        }
    }

    /// Adds a block of a response that wasn't streamed.
    pub fn push_whole(&mut self, kind: Kind, json: Value, text: String) {
        if !self.is_full() {
            self.list.push(Block { kind, stage: Stage::Ended, json, text });
        }
    }

    pub fn admits(&mut self, size: usize) -> bool {
        self.bytes = self.bytes.saturating_add(size);
        !self.is_full()
    }

    pub fn next_call(&self) -> Kind {
        let last = self.list.iter().rev().find_map(|block| match block.kind {
            Kind::Call(index) => Some(index + 1),
            _ => None,
        });
        Kind::Call(last.unwrap_or(0))
    }

    pub fn has_calls(&self) -> bool {
        self.next_call() != Kind::Call(0)
    }

    pub fn record(&mut self, delta: &Delta) {
        for (kind, text, _) in passages(delta) {
            if let Some(at) = self.list.iter().rposition(|block| block.kind == kind) {
                self.add(at, text);
            }
        }
    }

    pub fn add(&mut self, at: usize, text: &str) {
        if self.admits(text.len()) {
            self.list[at].text.push_str(text);
        }
    }

    /// The block that more text of `kind` belongs in, unless it needs a new one.
    pub fn place_for(&self, kind: Kind) -> Option<usize> {
        let at = self.list.iter().rposition(|block| block.kind == kind)?;
        let goes_on = at + 1 == self.list.len() && self.list[at].stage < Stage::TextEnded;
        (goes_on || matches!(kind, Kind::Call(_))).then_some(at)
    }

    /// The last block of prose that is still open.
    pub fn open_prose(&mut self) -> Option<&mut Block> {
        self.list.iter_mut().rfind(|block| {
            block.stage < Stage::Ended && matches!(block.kind, Kind::Reasoning | Kind::Text)
        })
    }

    pub fn unended(&self) -> Vec<usize> {
        (0..self.list.len()).filter(|&at| self.list[at].stage < Stage::Ended).collect()
    }

    /// As [`super::Whole::end_loop`]. The block that it cuts counts as open again.
    pub fn end_loop(&mut self, channel: Channel, mut length: usize) -> (String, usize) {
        let before = self.list.iter().map(|block| block.text.len()).sum();
        let at = match channel {
            Channel::ToolArguments => {
                self.list.iter().rposition(|block| matches!(block.kind, Kind::Call(_)))
            }
            _ => {
                let kind = if channel == Channel::Content { Kind::Text } else { Kind::Reasoning };
                self.list.iter().position(|block| {
                    let own = if block.kind == kind { block.text.chars().count() } else { 0 };
                    let is_here = block.kind == kind && own >= length;
                    length -= if is_here { 0 } else { own };
                    is_here
                })
            }
        };
        if let Some(at) = at {
            self.list.truncate(at + 1);
            cut_before_loop(&mut self.list[at].text, length);
            self.list[at].stage = Stage::Started;
        }
        (self.list.iter().map(|block| &*block.text).collect(), before)
    }

    /// A whole answer as one delta.
    pub fn to_delta(&self) -> Delta {
        let mut delta = Delta::default();
        for Block { kind, text, .. } in &self.list {
            match *kind {
                Kind::Reasoning => delta.reasoning.push_str(text),
                Kind::Text => delta.content.push_str(text),
                Kind::Call(index) => {
                    delta.calls.push(CallDelta {
                        index,
                        arguments: text.clone(),
                        ..CallDelta::default()
                    });
                }
                Kind::Other => {}
            }
        }
        delta.names_text = self.list.iter().all(|block| block.kind == Kind::Text);
        if !delta.names_text && !delta.has_text() {
            delta.silence = Silence::Withheld { id: None };
        }
        delta
    }
}

/// A delta's texts in the order in which they were written, each with its call if it has one.
pub fn passages(delta: &Delta) -> impl Iterator<Item = (Kind, &str, Option<&CallDelta>)> {
    let prose = [(Kind::Reasoning, &*delta.reasoning, None), (Kind::Text, &*delta.content, None)];
    let calls =
        delta.calls.iter().map(|call| (Kind::Call(call.index), &*call.arguments, Some(call)));
    prose.into_iter().filter(|(_, text, _)| !text.is_empty()).chain(calls)
}

pub fn new_id(prefix: &str) -> String {
    format!("{prefix}_{:032x}", fastrand::u128(..))
}

/// The id that a call came with, or a new one.
pub fn call_id(call: &CallDelta) -> String {
    if call.id.is_empty() { new_id("call") } else { call.id.clone() }
}

/// Sets a field, if `object` is one. Indexing would panic on what a backend sent in its place.
pub fn set(object: &mut Value, name: &str, value: impl Into<Value>) {
    if let Value::Object(fields) = object {
        fields.insert(name.to_owned(), value.into());
    }
}

/// Takes a field out, or gives null.
pub fn take(object: &mut Value, name: &str) -> Value {
    object.get_mut(name).map(Value::take).unwrap_or_default()
}
