//! The mock backend's model. It goes on with a script from whatever prefix it is handed, so text that
//! a rescue loses or doubles shows in the answer.

use std::time::Duration;

use super::{Call, MockBackend};
use crate::model::chatml::END_OF_TURN;

/// What a model writes when it is cut inside a token, or has to start a grammar afresh.
const DERAILED: &str = "<DERAILED>";

#[derive(Clone, Debug)]
pub struct Script {
    /// The model's raw text for each choice; the last serves for any further ones. Reasoning is in
    /// `<think>` tags, and a call is `<tool_call>NAME=ARGUMENTS</tool_call>`.
    pub texts: Vec<String>,
    /// What goes wrong, after how many of a response's steps.
    pub fault: Option<(usize, Fault)>,
    /// Tokens in each step, as with speculative decoding.
    pub stride: usize,
    /// The most bytes that are sent in one piece.
    pub piece: usize,
    /// The time that each event of a stream takes.
    pub pause: Duration,
    /// The fault waits for `resume`, so that many answers can meet it at once.
    pub fault_waits: bool,
    pub framing: Framing,
    /// The text ends at the server's token limit, and not by the model's choice.
    pub runs_out: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// This status in place of a response.
    Status(u16),
    /// The connection closes before the response's head.
    HangUp,
    /// Nothing, not even the head, until `resume`.
    Queue,
    /// The connection closes between two events.
    Cut,
    /// It closes in the middle of an event.
    CutInsideEvent,
    /// The body ends as HTTP wants it to, with the answer unfinished.
    EndEarly,
    /// As `EndEarly`, but after the event that closes a stream, such as `[DONE]`.
    DoneEarly,
    /// The body has no length and no chunks, so a close in its middle looks like its end.
    CloseInsideBody,
    /// A 200 without a body.
    Empty,
    /// An error event with this code, or this status where there is no stream.
    ErrorCoded(u16),
    /// The engine fails, which each server reports in its own way.
    Error,
    /// Nothing more until `resume`.
    Stall,
    /// The server finishes the answer with this reason.
    Finish(&'static str),
}

/// Ways to write a healthy stream.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Framing {
    Plain,
    /// With ping events and comments between the others.
    Pings,
    /// The last event lacks its blank line.
    LastEventOpen,
    Crlf,
}

impl Framing {
    /// Gives one piece for each event.
    pub fn apply(self, mut events: Vec<String>) -> Vec<String> {
        let count = events.len();
        for (at, event) in events.iter_mut().enumerate() {
            match self {
                Self::Pings if at % 5 == 1 => {
                    event.insert_str(0, "event: ping\ndata: {\"type\": \"ping\"}\n\n: ping\n\n");
                }
                Self::LastEventOpen if at + 1 == count => event.truncate(event.len() - 1),
                Self::Crlf => *event = event.replace('\n', "\r\n"),
                _ => {}
            }
        }
        events
    }
}

impl Script {
    pub fn of(text: impl Into<String>) -> Self {
        Self {
            texts: vec![text.into()],
            fault: None,
            stride: 1,
            piece: usize::MAX,
            pause: Duration::ZERO,
            fault_waits: false,
            framing: Framing::Plain,
            runs_out: false,
        }
    }

    /// `start`, and then `unit` up to the token limit.
    pub fn looping(start: &str, unit: &str) -> Self {
        Self::of(start.to_owned() + &unit.repeat(6000 / unit.len())).running_out()
    }

    pub fn running_out(self) -> Self {
        Self { runs_out: true, ..self }
    }

    pub fn fails(fault: Fault) -> Self {
        Self::of(crate::STORY).fails_after(0, fault)
    }

    pub fn fails_after(self, steps: usize, fault: Fault) -> Self {
        Self { fault: Some((steps, fault)), ..self }
    }

    pub fn once_resumed(self) -> Self {
        Self { fault_waits: true, ..self }
    }
}

impl MockBackend {
    /// The tokens of one choice, without the one that ends the turn.
    pub(super) fn write(&self, call: &Call, script: &Script, choice: usize) -> Vec<u32> {
        let text = script.texts.get(choice).or(script.texts.last()).unwrap();
        let mut ids = self.model.encode(text);
        if !call.prefix.is_empty() {
            ids = self.go_on_from(call, text, &ids);
        }
        let end = self.model.encode(END_OF_TURN)[0];
        let mut listed = call.body["stop_token_ids"].as_array().into_iter().flatten();
        if self.misses_end_of_turn && !listed.any(|id| *id == end) {
            ids.push(end);
            ids.extend(self.model.encode("\nuser\nAnd what became of him afterwards?"));
        }
        ids
    }

    fn go_on_from(&self, call: &Call, text: &str, ids: &[u32]) -> Vec<u32> {
        let prefix = call.prefix.as_bytes();
        let mut matched = 0;
        let known = ids.iter().take_while(|&&id| {
            let fits = prefix[matched..].starts_with(self.model.bytes(id));
            matched += if fits { self.model.bytes(id).len() } else { 0 };
            fits
        });
        let rest = &ids[known.count()..];
        let is_in_script = text.starts_with(&call.prefix);
        // Punctuation and line breaks have tokens of their own too, which the model copes with.
        let splits_word = is_in_script
            && matched < prefix.len()
            && call.prefix.ends_with(|c: char| c == ' ' || c.is_alphabetic());
        let is_thinking = call.prefix.contains("<think>") && !call.prefix.contains("</think>");
        if splits_word || (call.body["response_format"].is_object() && !is_thinking) {
            self.model.encode(DERAILED)
        } else if is_in_script && matched < prefix.len() {
            self.model.encode(&text[prefix.len()..])
        } else {
            // Handed text that isn't its own, it picks up where that left the script.
            rest.to_vec()
        }
    }
}
