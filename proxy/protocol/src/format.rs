//! How an API's answers are read, and written anew after a rescue.

use std::sync::Arc;

use bytes::Bytes;
use plumbline_config::Dialect;
use plumbline_guard::Channel;
use plumbline_net::body::ApiError;
use serde_json::{Value, json};

use crate::event::{
    CallDelta, Chunk, Delta, Event, Finish, LOOP_STOP_REASON, Reader, ReasoningField, Usage,
};
use crate::request::{Content, ParsedRequest, RequestInfo};

/// What is needed to write an answer that no backend wrote.
#[derive(Clone)]
pub struct AnswerContext {
    pub request: Arc<ParsedRequest>,
    pub request_id: String,
    /// The server whose answers the client expects.
    pub dialect: Dialect,
}

pub trait Format: Sync {
    /// For the response to `sent`.
    fn reader(&self, info: &RequestInfo, sent: &Content) -> Box<dyn Reader>;

    fn writer(&self, context: AnswerContext) -> Box<dyn Writer>;

    /// A response to edit: `body`, or an empty one for a stream to fill.
    fn whole(&self, context: AnswerContext, body: Option<&Bytes>) -> Box<dyn Whole>;

    /// A whole answer from the chat route in this format, if requests may be sent that way.
    fn retell(&self, _context: AnswerContext, _answer: &Chunk) -> Option<Vec<u8>> {
        None
    }

    /// What keeps a client's connection alive at any point of a stream.
    fn keep_alive(&self) -> &'static str {
        ": plumbline is waiting for a backend\n\n"
    }
}

/// Knows where a client's stream stands, and so can go on with it.
pub trait Writer: Send + Sync {
    /// Notes an event that the client got as it came.
    fn follow(&mut self, event: &Event);

    /// The answer's id, if the client has one.
    fn id(&mut self) -> Option<String>;

    fn write(&mut self, out: &mut Vec<u8>, piece: &Piece);

    /// An event that adds nothing to `choice`, but that clients take for progress, as they don't a
    /// comment. `None` if there is no such event at this point.
    fn empty_event(&mut self, _choice: usize) -> Option<Vec<u8>> {
        None
    }

    /// Whether it was given something that its API has no way to say at this point.
    fn has_gaps(&self) -> bool {
        false
    }

    /// Whether the client is still owed a count of tokens.
    fn needs_usage(&self) -> bool;

    /// Writes whatever a complete stream still lacks.
    fn end(&mut self, out: &mut Vec<u8>, usage: Option<Usage>);

    /// Ends the stream with an error: the backend's event if there is one, else ours.
    fn fail(&mut self, out: &mut Vec<u8>, theirs: Option<&[u8]>, ours: &ApiError);

    /// The response as [`Writer::end`] wrote it, if it is one that clients can refer to later.
    fn take_stored(&mut self) -> Option<Value> {
        None
    }
}

/// A delta that is to be written into the client's stream.
pub struct Piece<'a> {
    pub delta: &'a Delta,
    /// The event that it came in, which may be one of the chat route. Null if it is our own.
    pub source: &'a Value,
    /// Whether the client has had nothing of this choice.
    pub is_first: bool,
    /// The name under which the client knows reasoning.
    pub reasoning_field: ReasoningField,
    /// The calls that the client has the start of.
    pub known_calls: &'a [CallDelta],
    /// Set only with a finish.
    pub marker: Option<Marker>,
}

impl<'a> Piece<'a> {
    /// For a delta that no backend sent as it is.
    pub fn ours(delta: &'a Delta) -> Self {
        Self {
            delta,
            source: &Value::Null,
            is_first: false,
            reasoning_field: delta.reasoning_field,
            known_calls: &[],
            marker: None,
        }
    }
}

/// What a client is told of Plumbline's part in an answer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Marker {
    /// It was rescued, for this cause.
    Rescued(&'static str),
    /// The guard ended it.
    Ended,
}

impl Marker {
    /// The value of the `plumbline` field.
    pub fn to_json(self) -> Value {
        match self {
            Self::Rescued(cause) => json!({"rescued": cause}),
            Self::Ended => json!({"ended": "loop"}),
        }
    }
}

/// A whole response that can be edited: read as one, or put together from a stream.
pub trait Whole: Send + Sync {
    fn absorb(&mut self, event: &Event);

    /// Whether it lacks some of what it was given, and so must not go out.
    fn has_gaps(&self) -> bool {
        false
    }

    /// Ends a choice as a loop. Of `channel` it keeps `length` code points, and nothing that follows.
    ///
    /// Returns the text that is left, and how many bytes there were.
    fn end_loop(&mut self, choice: usize, channel: Channel, length: usize) -> (String, usize);

    /// Gives a choice that [`Whole::end_loop`] has cut its rest, and its finish.
    fn go_on(&mut self, _rest: &Piece) {}

    fn set_usage(&mut self, usage: Usage);

    fn id(&self) -> Option<String>;

    fn into_bytes(self: Box<Self>) -> Vec<u8>;
}

/// Keeps the first `length` code points of a text that then loops.
pub fn cut_before_loop(text: &mut String, length: usize) {
    let end = text.char_indices().nth(length).map_or(text.len(), |(at, _)| at);
    // A space belongs to the token of the word that follows it.
    text.truncate(text[..end].trim_end_matches(' ').len());
}

/// What a backend's error event says, in any API's form, or else what ours does.
pub fn error_message(theirs: Option<&[u8]>, ours: &ApiError) -> Value {
    let event = theirs.map(crate::event::json_of).unwrap_or_default();
    let places = ["/error/message", "/message", "/response/error/message"];
    let message = places.iter().find_map(|place| event.pointer(place)?.as_str());
    message.map_or_else(|| ours.to_json()["error"]["message"].take(), Value::from)
}

/// Writes an event that is named after its `type`.
pub fn write_named(out: &mut Vec<u8>, event: &Value) {
    let name = event["type"].as_str().unwrap_or_default();
    out.extend(format!("event: {name}\ndata: {event}\n\n").bytes());
}

/// Writes a whole chat answer into an empty answer of another API.
pub fn retell(mut empty: impl Writer + Whole, answer: &Chunk) -> Option<Vec<u8>> {
    let delta = answer.deltas.first().filter(|delta| delta.finish != Some(Finish::Abort))?;
    let is_ended = delta.stop_string.as_deref() == Some(LOOP_STOP_REASON);
    let marker = is_ended.then_some(Marker::Ended);
    let piece = Piece { is_first: true, marker, ..Piece::ours(delta) };
    empty.write(&mut Vec::new(), &piece);
    empty.set_usage(answer.usage.unwrap_or_default());
    (!Whole::has_gaps(&empty)).then(|| Box::new(empty).into_bytes())
}
