//! An answer that comes as a list of blocks, each opened and closed by events of its own.

use plumbline_guard::Channel;
use serde_json::Value;
use serde_json::value::RawValue;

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
    /// The text of `json`, where that leaves out logprobs.
    pub raw: Option<Box<RawValue>>,
    scan: Scan,
}

/// How far a call's arguments have been searched for their closing bracket.
#[derive(Default)]
struct Scan {
    bytes: usize,
    depth: usize,
    in_string: bool,
    is_escaped: bool,
    is_closed: bool,
}

impl Block {
    fn new(kind: Kind, stage: Stage, json: Value, text: String) -> Self {
        Self { kind, stage, json, text, raw: None, scan: Scan::default() }
    }

    /// Whether its text is a JSON object or list that has closed. Each byte is looked at once.
    fn has_whole_arguments(&mut self) -> bool {
        let scan = &mut self.scan;
        for &byte in self.text.as_bytes().get(scan.bytes..).unwrap_or_default() {
            let was_escaped = std::mem::take(&mut scan.is_escaped);
            match byte {
                _ if was_escaped || byte.is_ascii_whitespace() => continue,
                b'"' => scan.in_string = !scan.in_string,
                _ if scan.in_string => scan.is_escaped = byte == b'\\',
                b'{' | b'[' => scan.depth += 1,
                b'}' | b']' => scan.depth = scan.depth.saturating_sub(1),
                _ => {}
            }
            scan.is_closed = matches!(byte, b'}' | b']') && scan.depth == 0 && !scan.in_string;
        }
        scan.bytes = self.text.len();
        scan.is_closed
    }
}

#[derive(Default)]
pub struct Blocks {
    pub list: Vec<Block>,
    bytes: usize,
    has_gaps: bool,
}

impl Blocks {
    /// Whether it lacks some of the answer, which outgrew its limits or had no place in it.
    pub fn has_gaps(&self) -> bool {
        self.has_gaps || self.bytes > MAX_BYTES || self.list.len() >= MAX_BLOCKS
    }

    pub fn note_gap(&mut self, is_gap: bool) {
        self.has_gaps |= is_gap;
    }

    /// Whether a call is open that may get more arguments.
    pub fn has_unfinished_call(&mut self) -> bool {
        self.list.iter_mut().rev().any(|block| {
            matches!(block.kind, Kind::Call(_))
                && block.stage < Stage::TextEnded
                && !block.has_whole_arguments()
        })
    }

    /// `size` is that of the event that `json` came in.
    pub fn start(&mut self, kind: Kind, json: Value, size: usize) {
        if self.admits(size) {
            self.list.push(Block::new(kind, Stage::Started, json, String::new()));
        }
    }

    /// Adds a block of a response that wasn't streamed.
    pub fn push_whole(&mut self, kind: Kind, json: Value, text: String) {
        if !self.has_gaps() {
            self.list.push(Block::new(kind, Stage::Ended, json, text));
        }
    }

    pub fn admits(&mut self, size: usize) -> bool {
        self.bytes = self.bytes.saturating_add(size);
        !self.has_gaps()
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
        for (kind, text) in passages(delta) {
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

    /// As [`Whole::end_loop`](crate::format::Whole::end_loop). The block that it cuts counts as open again.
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
            (self.list[at].stage, self.list[at].raw) = (Stage::Started, None);
        }
        (self.list.iter().map(|block| &*block.text).collect(), before)
    }

    /// A whole answer as one delta.
    pub fn to_delta(&self) -> Delta {
        let mut delta = Delta::default();
        for Block { kind, text, json, .. } in &self.list {
            match *kind {
                Kind::Reasoning => delta.reasoning.push_str(text),
                Kind::Text => delta.content.push_str(text),
                Kind::Call(index) => {
                    delta.calls.push(CallDelta {
                        index,
                        name: json["name"].as_str().unwrap_or_default().to_owned(),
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

/// A delta's texts in the order in which they were written.
fn passages(delta: &Delta) -> impl Iterator<Item = (Kind, &str)> {
    let prose = [(Kind::Reasoning, &*delta.reasoning), (Kind::Text, &*delta.content)];
    let calls = delta.calls.iter().map(|call| (Kind::Call(call.index), &*call.arguments));
    prose.into_iter().filter(|(_, text)| !text.is_empty()).chain(calls)
}

pub fn new_id(prefix: &str) -> String {
    format!("{prefix}_{:032x}", fastrand::u128(..))
}

/// The id that a call came with, or a new one.
pub fn call_id(call: &CallDelta) -> String {
    if call.id.is_empty() { new_id("call") } else { call.id.clone() }
}

/// Gives a call's block the call's fields that have no name here.
pub fn add_extras(block: &mut Value, call: Option<&CallDelta>) {
    if let (Value::Object(fields), Some(call)) = (block, call) {
        for (name, value) in call.extras.iter() {
            fields.entry(name).or_insert_with(|| value.clone());
        }
    }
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
