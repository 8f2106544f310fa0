//! The events that open, fill and close a response's items, each with its number.

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::items::{self, Names};
use super::outline::Outline;
use crate::blocks::{Block, Blocks, Kind, Stage, set, take};
use crate::event::{CallDelta, Event, Finish, Frame, Payload};
use crate::format::{Piece, write_named};
use crate::queue::{Passage, Queue};
use crate::sse;

#[derive(Default)]
pub struct Output {
    pub blocks: Blocks,
    /// The `sequence_number` of the next event.
    pub sequence: u64,
    queue: Queue,
}

/// The fields that say which item an event closes.
#[derive(Default, Deserialize)]
struct Closing {
    item_id: Option<String>,
    item: Option<Box<RawValue>>,
}

impl Closing {
    fn of(event: &Event) -> Self {
        let data = sse::data(&event.raw).unwrap_or_default();
        serde_json::from_slice(&data).unwrap_or_default()
    }
}

impl Output {
    /// Notes an event that the client got as it came.
    pub fn follow(&mut self, event: &Event) {
        if !matches!(event.payload, Payload::Comment) {
            self.sequence += 1;
        }
        let Payload::Chunk(chunk) = &event.payload else { return };
        let (block, stage) = match chunk.frame {
            Frame::BlockStart => {
                let item = take(&mut event.to_json(), "item");
                self.blocks.start(items::kind_of(&item, &self.blocks), item, event.raw.len());
                (None, Stage::Started)
            }
            Frame::PartStart => (self.blocks.open_prose(), Stage::PartStarted),
            Frame::PartEnd => (self.blocks.open_prose(), Stage::PartEnded),
            Frame::TextEnd => (self.block_whose_text_ends(event), Stage::TextEnded),
            Frame::BlockEnd if self.blocks.admits(event.raw.len()) => {
                let raw = Closing::of(event).item;
                let item = raw.as_ref().and_then(|raw| serde_json::from_str(raw.get()).ok());
                let item = item.map_or(Value::Null, |Outline(item)| item);
                let open = self.blocks.unended();
                let named = open.iter().find(|&&at| self.blocks.list[at].json["id"] == item["id"]);
                let mut block = named.or(open.first()).map(|&at| &mut self.blocks.list[at]);
                if let Some(block) = &mut block {
                    (block.json, block.raw) = (item, raw);
                }
                (block, Stage::Ended)
            }
            _ => (None, Stage::Started),
        };
        if let Some(block) = block {
            block.stage = stage;
        }
        chunk.deltas.iter().for_each(|delta| self.blocks.record(delta));
    }

    /// The event is only parsed if several are open. Some servers name no item, and mean the last.
    fn block_whose_text_ends(&mut self, event: &Event) -> Option<&mut Block> {
        let list = &mut self.blocks.list;
        let open = || (0..list.len()).filter(|&at| list[at].stage < Stage::TextEnded);
        let id = open().nth(1).and_then(|_| Closing::of(event).item_id);
        let named = id.and_then(|id| open().find(|&at| list[at].json["id"] == *id));
        let at = named.or_else(|| open().next_back())?;
        list.get_mut(at)
    }

    pub fn write(&mut self, out: &mut Vec<u8>, piece: &Piece) {
        self.queue.push(&mut self.blocks, piece);
        while let Some((place, passage)) = self.queue.pop(&mut self.blocks) {
            let Passage { kind, text, call, item, logprobs } = passage;
            let at = place.unwrap_or(self.blocks.list.len());
            if place.is_none() {
                // Only the answer's finish can close a call that isn't whole.
                let is_cut =
                    piece.delta.finish != Some(Finish::Stop) && self.blocks.has_unfinished_call();
                self.end_all(out, if is_cut { "incomplete" } else { "completed" });
                self.start(out, kind, call.as_ref(), item);
            }
            if text.is_empty() {
                continue;
            }
            self.start_part(out, at);
            self.blocks.add(at, &text);
            let mut fields = json!({"delta": text});
            if kind == Kind::Text {
                fields["logprobs"] = logprobs.into();
            }
            let names = Names::of(kind, &self.blocks.list[at].json);
            self.emit_about(out, at, &format!("{}.delta", names.event), fields);
        }
    }

    /// `theirs` is the item as a backend opened it, which knows a call's kind and namespace.
    fn start(
        &mut self,
        out: &mut Vec<u8>,
        kind: Kind,
        call: Option<&CallDelta>,
        mut theirs: Value,
    ) {
        let is_theirs = call.is_some() && theirs["id"].is_string();
        // Its arguments follow in events of their own.
        let field = Names::of(kind, &theirs).field;
        set(&mut theirs, field, "");
        let item = if is_theirs { theirs } else { items::empty(kind, call) };
        let output_index = self.blocks.list.len();
        self.emit(out, "output_item.added", json!({"output_index": output_index, "item": item}));
        self.blocks.start(kind, item, 0);
    }

    fn start_part(&mut self, out: &mut Vec<u8>, at: usize) {
        let block = &mut self.blocks.list[at];
        if block.stage == Stage::Started && matches!(block.kind, Kind::Text | Kind::Reasoning) {
            block.stage = Stage::PartStarted;
            let part = items::part(block.kind, "");
            self.emit_about(out, at, "content_part.added", json!({"part": part}));
        }
    }

    /// Writes those of each item's closing events that the client hasn't had.
    pub fn end_all(&mut self, out: &mut Vec<u8>, status: &str) {
        for at in self.blocks.unended() {
            self.start_part(out, at);
            let block = &self.blocks.list[at];
            let (kind, stage, item) = (block.kind, block.stage, items::filled(block, status));
            let (names, part) = (Names::of(kind, &item), items::part(kind, &block.text));
            if stage < Stage::TextEnded && kind != Kind::Other {
                let mut fields = json!({names.field: block.text});
                match kind {
                    Kind::Text => fields["logprobs"] = json!([]),
                    Kind::Call(_) => fields["name"] = item["name"].clone(),
                    Kind::Reasoning | Kind::Other => {}
                }
                self.emit_about(out, at, &format!("{}.done", names.event), fields);
            }
            if stage < Stage::PartEnded && matches!(kind, Kind::Text | Kind::Reasoning) {
                self.emit_about(out, at, "content_part.done", json!({"part": part}));
            }
            self.emit(out, "output_item.done", json!({"output_index": at, "item": item}));
            let block = &mut self.blocks.list[at];
            (block.json, block.stage) = (item, Stage::Ended);
        }
    }

    fn emit_about(&mut self, out: &mut Vec<u8>, at: usize, name: &str, mut fields: Value) {
        let block = &self.blocks.list[at];
        set(&mut fields, "item_id", block.json["id"].clone());
        set(&mut fields, "output_index", at);
        if !matches!(block.kind, Kind::Call(_)) {
            set(&mut fields, "content_index", 0);
        }
        self.emit(out, name, fields);
    }

    /// Writes the event `response.{name}`.
    pub fn emit(&mut self, out: &mut Vec<u8>, name: &str, mut fields: Value) {
        set(&mut fields, "sequence_number", self.next_number());
        set(&mut fields, "type", format!("response.{name}"));
        write_named(out, &fields);
    }

    pub fn next_number(&mut self) -> u64 {
        let number = self.sequence;
        self.sequence = number.saturating_add(1);
        number
    }
}
