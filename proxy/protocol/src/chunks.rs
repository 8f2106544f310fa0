//! Streams of chunks with `choices`, as chat and completions give. After a rescue they look as they
//! did before it: one id, one finish for each choice, one usage and one `[DONE]`.

use std::time::{SystemTime, UNIX_EPOCH};

use plumbline_net::body::ApiError;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::dialect::DialectTable;
use crate::event::{Chunk, Delta, Event, Finish, LOOP_STOP_REASON, Payload, Usage, json_of};
use crate::format::{AnswerContext, Marker, Piece, Writer};
use crate::json::RequestJson;

#[derive(Deserialize)]
struct WireChunk<C> {
    choices: Option<Vec<C>>,
    usage: Option<Usage>,
    error: Option<Value>,
}

/// `read_choice` gives a choice's delta, and whether another backend could go on after it.
pub fn read<C: DeserializeOwned>(
    data: &[u8],
    mut read_choice: impl FnMut(usize, C) -> (Delta, bool),
) -> Payload {
    // Checking the text once is cheaper than having each key and string checked.
    let wire = match str::from_utf8(data) {
        Ok(text) => serde_json::from_str(text),
        Err(_) => serde_json::from_slice(data),
    };
    let Ok(WireChunk { choices, usage, error }) = wire else { return Payload::Unreadable };
    match (error, choices) {
        (Some(error), _) => Payload::error(&error),
        (None, None) if usage.is_none() => Payload::Unreadable,
        (None, choices) => {
            let choices = choices.unwrap_or_default();
            let mut chunk =
                Chunk { deltas: Vec::with_capacity(choices.len()), usage, ..Chunk::default() };
            for (slot, choice) in choices.into_iter().enumerate() {
                let (delta, is_clear) = read_choice(slot, choice);
                chunk.is_opaque |= !is_clear;
                chunk.deltas.push(delta);
            }
            Payload::Chunk(chunk)
        }
    }
}

/// What differs between the APIs that stream this way.
pub trait Choices: Send + Sync {
    const ID_PREFIX: &str;
    const OBJECT: &str;

    /// Notes a delta that the client got as it came.
    fn follow(&mut self, _delta: &Delta) {}

    /// The choice as the client should get it: our text, and the backend's logprobs and the like.
    ///
    /// `is_moved` says that it comes from another response than the one that began the stream.
    fn write(&mut self, piece: &Piece, is_moved: bool) -> Map<String, Value>;
}

pub struct Chunks<C> {
    context: AnswerContext,
    choices: C,
    /// The source of the envelope, which most streams never need.
    first_chunk: Option<Vec<u8>>,
    /// The fields that every chunk has in common.
    envelope: Option<Map<String, Value>>,
    has_usage: bool,
}

impl<C: Choices> Chunks<C> {
    pub fn new(context: AnswerContext, choices: C) -> Self {
        Self { context, choices, first_chunk: None, envelope: None, has_usage: false }
    }

    /// From the first chunk that the client got, else from `source`, else made up.
    fn envelope(&mut self, source: &Value) -> Map<String, Value> {
        let Self { context, first_chunk, envelope, .. } = self;
        let make = || {
            let first = first_chunk.as_deref().map(json_of);
            let first = first.as_ref().unwrap_or(source);
            let fields = [
                ("id", json!(format!("{}-{}", C::ID_PREFIX, context.request_id))),
                ("object", json!(C::OBJECT)),
                ("created", json!(unix_time())),
                ("model", json!(context.request.info.model)),
            ];
            let field = |(name, default): (&str, Value)| {
                (name.to_owned(), first.get(name).cloned().unwrap_or(default))
            };
            fields.into_iter().map(field).collect()
        };
        envelope.get_or_insert_with(make).clone()
    }
}

impl<C: Choices> Writer for Chunks<C> {
    fn follow(&mut self, event: &Event) {
        let Payload::Chunk(chunk) = &event.payload else { return };
        if self.first_chunk.is_none() && !chunk.deltas.is_empty() {
            self.first_chunk = Some(event.raw.to_vec());
        }
        self.has_usage |= chunk.usage.is_some() && chunk.deltas.is_empty();
        chunk.deltas.iter().for_each(|delta| self.choices.follow(delta));
    }

    fn id(&mut self) -> Option<String> {
        self.first_chunk.as_ref()?;
        self.envelope(&Value::Null).get("id")?.as_str().map(str::to_owned)
    }

    fn write(&mut self, out: &mut Vec<u8>, piece: &Piece) {
        let mut chunk = self.envelope(piece.source);
        let mut choice = self.choices.write(piece, chunk.get("id") != piece.source.get("id"));
        let reason = choice.entry("finish_reason").or_insert(Value::Null);
        match piece.delta.finish {
            // Its own request may have finished, and another goes on.
            None => *reason = Value::Null,
            Some(Finish::Length) if reason.is_null() => *reason = json!("length"),
            Some(_) if reason.is_null() => *reason = json!("stop"),
            Some(_) => {}
        }
        if piece.marker == Some(Marker::Ended) {
            mark_loop(&mut choice);
        }
        chunk.insert("choices".into(), json!([choice]));
        if let Some(marker @ Marker::Rescued(_)) = piece.marker {
            chunk.insert("plumbline".into(), marker.to_json());
        }
        write_data(out, &chunk.into());
    }

    fn empty_event(&mut self, choice: usize) -> Option<Vec<u8>> {
        if self.first_chunk.is_none() && self.envelope.is_none() {
            return None;
        }
        let mut out = Vec::new();
        self.write(&mut out, &Piece::ours(&Delta { choice, ..Delta::default() }));
        Some(out)
    }

    fn needs_usage(&self) -> bool {
        let AnswerContext { request, dialect, .. } = &self.context;
        let by_default =
            || dialect.reports_usage_unasked() && request.chat.raw("stream_options").is_some();
        !self.has_usage && request.info.include_usage.unwrap_or_else(by_default)
    }

    fn end(&mut self, out: &mut Vec<u8>, usage: Option<Usage>) {
        if let Some(usage) = usage {
            let mut chunk = self.envelope(&Value::Null);
            chunk.insert("choices".into(), json!([]));
            chunk.insert("usage".into(), json!(usage));
            write_data(out, &chunk.into());
        }
        out.extend_from_slice(b"data: [DONE]\n\n");
    }

    fn fail(&mut self, out: &mut Vec<u8>, theirs: Option<&[u8]>, ours: &ApiError) {
        match theirs.filter(|event| event.starts_with(b"data:")) {
            Some(event) => out.extend_from_slice(event),
            None => write_data(out, &ours.to_json()),
        }
        self.end(out, None);
    }
}

/// Makes a written choice say that the guard ended it. Clients know no better word than "length".
fn mark_loop(choice: &mut Map<String, Value>) {
    choice.insert("finish_reason".into(), json!("length"));
    choice.insert("stop_reason".into(), json!(LOOP_STOP_REASON));
}

/// Asks for just the choice that is number `index` among those of one prompt.
pub fn ask_one_choice(request: &mut RequestJson, index: usize) {
    request.retain(|field| field != "n" && field != "best_of");
    // As servers do for the choices of one request, which would otherwise all come out the same.
    if let Some(seed) = request.get::<i64>("seed").filter(|&seed| seed >= 0 && index > 0) {
        request.set("seed", seed.saturating_add(index as i64));
    }
}

pub fn unix_time() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

fn write_data(out: &mut Vec<u8>, json: &Value) {
    out.extend(crate::sse::event(json));
}
