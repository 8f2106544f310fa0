//! The events that open, fill and close a response's items, each with its number.

use serde_json::{Value, json};

use super::items::{self, Names};
use crate::blocks::{self, Blocks, Kind, Stage, set, take};
use crate::event::{CallDelta, Event, Frame, Payload};
use crate::format::{Piece, write_named};

#[derive(Default)]
pub struct Output {
    pub blocks: Blocks,
    /// The `sequence_number` of the next event.
    pub sequence: u64,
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
            Frame::TextEnd => {
                let mut open = self.blocks.list.iter_mut().rev();
                (open.find(|block| block.stage < Stage::TextEnded), Stage::TextEnded)
            }
            Frame::BlockEnd if self.blocks.admits(event.raw.len()) => {
                let item = take(&mut event.to_json(), "item");
                let open = self.blocks.unended();
                let named = open.iter().find(|&&at| self.blocks.list[at].json["id"] == item["id"]);
                let mut block = named.or(open.first()).map(|&at| &mut self.blocks.list[at]);
                if let Some(block) = &mut block {
                    block.json = item;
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

    pub fn write(&mut self, out: &mut Vec<u8>, piece: &Piece) {
        for (kind, text, call) in blocks::passages(piece.delta) {
            if self.blocks.place_for(kind).is_none() && !self.blocks.is_full() {
                self.start(out, kind, call, &piece.source["item"]);
            }
            let place = self.blocks.place_for(kind).filter(|_| !text.is_empty());
            let Some(at) = place.filter(|&at| self.blocks.list[at].stage < Stage::TextEnded) else {
                continue;
            };
            self.start_part(out, at);
            self.blocks.add(at, text);
            let mut fields = json!({"delta": text});
            if kind == Kind::Text {
                fields["logprobs"] = piece.source.get("logprobs").cloned().unwrap_or(json!([]));
            }
            let names = Names::of(kind, &self.blocks.list[at].json);
            self.emit_about(out, at, &format!("{}.delta", names.event), fields);
        }
    }

    /// `theirs` is the item as a backend opened it, which knows a call's kind and namespace.
    fn start(&mut self, out: &mut Vec<u8>, kind: Kind, call: Option<&CallDelta>, theirs: &Value) {
        self.end_all(out, "completed");
        let is_theirs = call.is_some() && theirs["id"].is_string();
        let item = if is_theirs { theirs.clone() } else { items::empty(kind, call) };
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
