//! The answers in a saved response, a batch's output, an incident or an event stream.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde_json::Value;

use super::{SavedRequest, id_of, is_incident, object};
use crate::api::Api;
use crate::chat::Chat;
use crate::completions::Completions;
use crate::event::{CallDelta, Delta, Event, Finish, Frame, Payload, Reader};
use crate::json::RequestJson;
use crate::messages::Messages;
use crate::request::{Content, MAX_CHOICES, RequestInfo};
use crate::responses::Responses;
use crate::sse::{self, Splitter};

/// Each piece of a call is looked up among those so far.
const MAX_CALLS: usize = 4096;

/// One choice of one response.
#[derive(Default)]
pub struct SavedAnswer {
    pub id: Option<String>,
    /// The text of its request, if that is saved with it.
    pub prompt: Option<String>,
    pub reasoning: String,
    pub content: String,
    pub calls: Vec<CallDelta>,
    /// The token limit ended it.
    pub is_cut: bool,
}

/// `None` if `json` is nothing that holds answers. A request alone or an error holds none.
pub fn answers_in(json: &str) -> Option<Vec<SavedAnswer>> {
    let row = object(json).ok()?;
    let inner = |outer: &RequestJson, name| outer.raw(name).cloned().and_then(RequestJson::parse);
    let mut answers = if is_incident(&row) {
        row.get::<Vec<Value>>("answers")
            .unwrap_or_default()
            .iter()
            .filter_map(of_incident)
            .collect()
    } else {
        let response =
            inner(&row, "response").map_or(row.clone(), |it| inner(&it, "body").unwrap_or(it));
        let body = response.to_bytes();
        match reader_for(&body).map(|mut reader| reader.whole(&body)) {
            Some(Payload::Chunk(chunk)) => {
                let mut choices = Choices::default();
                chunk.deltas.iter().for_each(|delta| choices.add(delta));
                choices.0.into_values().collect()
            }
            _ if row.raw("custom_id").is_some() => Vec::new(),
            _ => return None,
        }
    };
    let prompt = SavedRequest::read(json)
        .ok()
        .and_then(|it| it.parse())
        .map(|parsed| parsed.text.read().into_owned());
    answers
        .iter_mut()
        .for_each(|it: &mut SavedAnswer| (it.id, it.prompt) = (id_of(&row), prompt.clone()));
    Some(answers)
}

/// `None` if `text` is no event stream of answers. It may hold several, and `curl -i`'s headers.
pub fn answers_in_stream(text: &str) -> Option<Vec<SavedAnswer>> {
    let starts = ["data:", "event:", "id:", "retry:", ":", "HTTP/"];
    starts.iter().find(|start| text.trim_start().starts_with(**start))?;
    let (mut splitter, mut answers) = (Splitter::default(), Vec::new());
    // A tool that prints a stream line by line leaves out the blank lines.
    for line in text.lines().filter(|line| line.starts_with("data:")) {
        let is_whole = line.trim_end().ends_with(['}', ']']);
        splitter.push(&[line.as_bytes(), if is_whole { b"\n\n" } else { b"\n" }].concat());
    }
    let (mut reader, mut choices) = (None, Choices::default());
    while let Some(raw) = splitter.next_event() {
        reader = reader.or_else(|| reader_for(&sse::data(&raw)?));
        let Some(current) = &mut reader else { continue };
        let event = Event::read(raw, &mut **current);
        event.deltas().iter().for_each(|delta| choices.add(delta));
        if matches!(&event.payload, Payload::Done)
            || matches!(&event.payload, Payload::Chunk(it) if it.frame == Frame::Last)
        {
            answers.extend(std::mem::take(&mut choices).0.into_values());
            reader = None;
        }
    }
    answers.extend(choices.0.into_values());
    (!answers.is_empty()).then_some(answers)
}

#[derive(Default)]
struct Choices(BTreeMap<usize, SavedAnswer>);

impl Choices {
    fn add(&mut self, delta: &Delta) {
        if delta.choice >= MAX_CHOICES {
            return;
        }
        let answer = self.0.entry(delta.choice).or_default();
        answer.reasoning += &delta.reasoning;
        answer.content += &delta.content;
        delta
            .calls
            .iter()
            .filter(|it| it.index < MAX_CALLS)
            .for_each(|it| it.add_to(&mut answer.calls));
        answer.is_cut |= matches!(delta.finish, Some(Finish::Length | Finish::Repetition));
    }
}

/// For the API that a response or an event is of.
fn reader_for(json: &[u8]) -> Option<Box<dyn Reader>> {
    let json = RequestJson::parse(Bytes::copy_from_slice(json))?;
    let kind = json.get::<String>("type").or(json.get("object")).unwrap_or_default();
    let choice = json
        .get::<Vec<Value>>("choices")
        .and_then(|all| all.into_iter().next())
        .unwrap_or_default();
    let api: &dyn Api = match () {
        () if choice["message"].is_object() || choice["delta"].is_object() => &Chat,
        () if choice["text"].is_string() && choice["index"].is_number() => &Completions,
        () if kind.starts_with("response.")
            || (kind == "response" && json.raw("output").is_some()) =>
        {
            &Responses
        }
        () if kind == "message_start"
            || (kind == "message" && json.raw("stop_reason").is_some()) =>
        {
            &Messages
        }
        () => return None,
    };
    Some(api.format().reader(&RequestInfo::default(), &Content::Json(RequestJson::default())))
}

fn of_incident(answer: &Value) -> Option<SavedAnswer> {
    let text = answer.get("text")?;
    let string = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let call = |it: &Value| CallDelta {
        name: string(&it["name"]),
        arguments: string(&it["arguments"]),
        ..CallDelta::default()
    };
    Some(SavedAnswer {
        reasoning: string(&text["reasoning"]),
        content: string(&text["content"]),
        calls: text["calls"].as_array().into_iter().flatten().map(call).collect(),
        is_cut: answer["finish"] == "length",
        ..SavedAnswer::default()
    })
}
