//! A whole response with `choices`, as chat and completions give.
//!
//! Only the text is parsed. The rest stays JSON text, because logprobs are nearly all of a large
//! answer, and as a tree they take over ten times their bytes.

use std::collections::BTreeMap;

use plumbline_guard::Channel;
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::{Chat, message};
use crate::chunks::Choices;
use crate::event::{Event, Finish, LOOP_STOP_REASON, Usage};
use crate::format::{Piece, Whole, cut_before_loop};
use crate::{json, sse};

type Fields = BTreeMap<String, Field>;

enum Field {
    /// JSON text. A later chunk's takes its place.
    Raw(String),
    /// The JSON text between a list's brackets. A later chunk's is added to it.
    List(String),
    Logprobs(Fields),
    /// A completion's text.
    Text(String),
    Message(Map<String, Value>),
    Choices(Vec<Fields>),
}

pub struct Completion {
    fields: Fields,
    /// By their `index`.
    choices: BTreeMap<usize, Fields>,
    object: &'static str,
    /// Code points at the start of each choice's `text` that repeat the prompt.
    echoes: Vec<usize>,
    has_gaps: bool,
}

impl Completion {
    pub fn new(object: &'static str, body: Option<&[u8]>, echoes: Vec<usize>) -> Self {
        let (fields, choices) = Default::default();
        let mut completion = Self { fields, choices, object, echoes, has_gaps: false };
        completion.has_gaps = body.is_some_and(|body| completion.merge(body).is_none());
        completion
    }

    fn merge(&mut self, chunk: &[u8]) -> Option<()> {
        for (name, value) in json::fields(chunk)? {
            if name != "choices" {
                replace(&mut self.fields, name, value);
                continue;
            }
            for choice in parse::<Option<Vec<&RawValue>>>(value)?.unwrap_or_default() {
                let choice = json::fields(choice.get().as_bytes())?;
                let index = choice.iter().find(|(name, _)| name == "index");
                let index = index.and_then(|(_, index)| parse(index)).unwrap_or(0);
                let so_far = self.choices.entry(index).or_default();
                choice.into_iter().try_for_each(|(name, value)| merge(so_far, name, value))?;
            }
        }
        Some(())
    }
}

impl Whole for Completion {
    fn absorb(&mut self, event: &Event) {
        self.has_gaps |= sse::data(&event.raw).and_then(|chunk| self.merge(&chunk)).is_none();
        set(&mut self.fields, "object", self.object);
    }

    fn has_gaps(&self) -> bool {
        self.has_gaps
    }

    fn end_loop(&mut self, index: usize, channel: Channel, length: usize) -> (String, usize) {
        let Some(choice) = self.choices.get_mut(&index) else { return Default::default() };
        set(choice, "finish_reason", "length");
        set(choice, "stop_reason", LOOP_STOP_REASON);
        // They describe tokens that the client no longer gets.
        for stale in ["logprobs", "token_ids"] {
            if choice.contains_key(stale) {
                set(choice, stale, Value::Null);
            }
        }
        if let Some(Field::Text(text)) = choice.get_mut("text") {
            let echo = self.echoes.get(index).copied().unwrap_or(0);
            let start = text.char_indices().nth(echo).map_or(text.len(), |(at, _)| at);
            let mut own = text.split_off(start);
            let before = own.len();
            cut_before_loop(&mut own, length);
            text.push_str(&own);
            return (own, before);
        }
        match choice.get_mut("message") {
            Some(Field::Message(message)) => message::end_loop(message, channel, length),
            _ => Default::default(),
        }
    }

    fn go_on(&mut self, rest: &Piece) {
        let Some(choice) = self.choices.get_mut(&rest.delta.choice) else { return };
        let reason = match rest.delta.finish {
            Some(Finish::Stop) if rest.delta.calls.is_empty() => "stop",
            Some(Finish::Stop) => "tool_calls",
            _ => "length",
        };
        set(choice, "finish_reason", reason);
        set(choice, "stop_reason", &rest.delta.stop_string);
        if let Some(Field::Text(text)) = choice.get_mut("text") {
            text.push_str(&rest.delta.content);
        } else if let Some(Field::Message(message)) = choice.get_mut("message")
            && let Some(Value::Object(delta)) = Chat.write(rest, true).remove("delta")
        {
            message::merge(message, delta);
        }
    }

    fn id(&self) -> Option<String> {
        let Field::Raw(id) = self.fields.get("id")? else { return None };
        serde_json::from_str(id).ok()
    }

    fn set_usage(&mut self, usage: Usage) {
        set(&mut self.fields, "usage", usage);
    }

    fn into_bytes(mut self: Box<Self>) -> Vec<u8> {
        self.fields.insert("choices".into(), Field::Choices(self.choices.into_values().collect()));
        let mut out = Vec::with_capacity(size(&self.fields));
        write_object(&mut out, self.fields);
        out
    }
}

/// Adds one field of a choice.
fn merge(choice: &mut Fields, name: String, value: &RawValue) -> Option<()> {
    match (&*name, value.get().as_bytes().first()) {
        ("message", Some(b'{')) => _ = choice.insert(name, Field::Message(parse(value)?)),
        ("delta", Some(b'{')) => {
            let empty = Field::Message(Map::new());
            if let Field::Message(message) = begin(choice, "message".into(), empty) {
                message::merge(message, parse(value)?);
            }
        }
        ("delta", _) => {}
        ("text", Some(b'"')) => {
            if let Field::Text(text) = begin(choice, name, Field::Text(String::new())) {
                text.push_str(&parse::<String>(value)?);
            }
        }
        ("logprobs", Some(b'{')) => {
            if let Field::Logprobs(lists) = begin(choice, name, Field::Logprobs(Fields::new())) {
                for (name, value) in json::fields(value.get().as_bytes())? {
                    extend(lists, name, value);
                }
            }
        }
        ("token_ids", _) => extend(choice, name, value),
        _ => replace(choice, name, value),
    }
    Some(())
}

/// The field that pieces are added to, which is `empty` until the first.
fn begin(fields: &mut Fields, name: String, empty: Field) -> &mut Field {
    let field = fields.entry(name).or_insert(Field::Raw(String::new()));
    if matches!(field, Field::Raw(_)) {
        *field = empty;
    }
    field
}

fn extend(fields: &mut Fields, name: String, list: &RawValue) {
    let Some(more) = list.get().strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) else {
        return replace(fields, name, list);
    };
    if let Field::List(items) = begin(fields, name, Field::List(String::new())) {
        let more = more.trim_ascii();
        items.extend([if items.is_empty() || more.is_empty() { "" } else { "," }, more]);
    }
}

/// A null takes the place of nothing.
fn replace(fields: &mut Fields, name: String, value: &RawValue) {
    if value.get() != "null" || !fields.contains_key(&name) {
        fields.insert(name, Field::Raw(value.get().to_owned()));
    }
}

fn set(fields: &mut Fields, name: &str, value: impl Serialize) {
    if let Ok(json) = serde_json::to_string(&value) {
        fields.insert(name.to_owned(), Field::Raw(json));
    }
}

fn parse<'a, T: serde::Deserialize<'a>>(raw: &'a RawValue) -> Option<T> {
    serde_json::from_str(raw.get()).ok()
}

/// A lower bound, so that a large answer's buffer grows at most once.
fn size(fields: &Fields) -> usize {
    let sizes = fields.values().map(|field| match field {
        Field::Raw(text) | Field::List(text) | Field::Text(text) => text.len(),
        Field::Logprobs(fields) => size(fields),
        Field::Choices(choices) => choices.iter().map(size).sum(),
        Field::Message(_) => 0,
    });
    sizes.sum()
}

fn write_object(out: &mut Vec<u8>, fields: Fields) {
    out.push(b'{');
    for (position, (name, field)) in fields.into_iter().enumerate() {
        out.extend((position > 0).then_some(b','));
        write_value(out, name.into());
        out.push(b':');
        write_field(out, field);
    }
    out.push(b'}');
}

fn write_field(out: &mut Vec<u8>, field: Field) {
    match field {
        Field::Raw(json) => out.extend_from_slice(json.as_bytes()),
        Field::List(items) => {
            ["[", &items, "]"].iter().for_each(|text| out.extend_from_slice(text.as_bytes()))
        }
        Field::Logprobs(fields) => write_object(out, fields),
        Field::Text(text) => write_value(out, text.into()),
        Field::Message(mut fields) => {
            message::complete(&mut fields);
            write_value(out, fields.into());
        }
        Field::Choices(choices) => {
            out.push(b'[');
            for (position, choice) in choices.into_iter().enumerate() {
                out.extend((position > 0).then_some(b','));
                write_object(out, choice);
            }
            out.push(b']');
        }
    }
}

fn write_value(out: &mut Vec<u8>, value: Value) {
    out.extend_from_slice(value.to_string().as_bytes());
}
