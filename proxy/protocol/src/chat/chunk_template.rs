//! Reads a chunk without parsing it, if it differs from an earlier one in nothing but its text.
//!
//! That is true of nearly every chunk of a stream, and parsing is a quarter of the instructions
//! that relaying one takes.

use memchr::memmem;

use super::Chat;
use crate::event::{CallDelta, Chunk, Delta, Payload, Reader, ReasoningField};

/// A server that puts a count or a nonce in each chunk isn't worth learning from for longer.
const MAX_MISSES: u8 = 8;
const MAX_TEMPLATE_BYTES: usize = 1024;
/// Stands in for the text, to prove that we have found its place.
const PROBE: &str = "\u{e000}";

/// Gives what [`Chat`] gives.
#[derive(Default)]
pub struct TemplateReader {
    template: Option<ChunkTemplate>,
    /// Chunks of plain text in a row that didn't fit.
    misses: u8,
}

/// A chunk's bytes with its text cut out.
struct ChunkTemplate {
    bytes: Box<[u8]>,
    gap: usize,
    choice: usize,
    field: Field,
    names_text: bool,
}

/// Which text a chunk has.
#[derive(Clone, Copy, PartialEq)]
enum Field {
    Content,
    Reasoning(ReasoningField),
    /// Of the call with this index.
    Arguments(usize),
}

impl Reader for TemplateReader {
    fn event(&mut self, data: &[u8]) -> Payload {
        if let Some(delta) = self.template.as_ref().and_then(|template| template.read(data)) {
            self.misses = 0;
            return Payload::Chunk(Chunk::of(delta));
        }
        let payload = Chat.event(data);
        if let Some(plain) = plain_text(&payload)
            && self.misses < MAX_MISSES
        {
            self.misses += 1;
            self.template = ChunkTemplate::of(data, plain).or(self.template.take());
        }
        payload
    }

    fn whole(&mut self, body: &[u8]) -> Payload {
        Chat.event(body)
    }
}

impl ChunkTemplate {
    fn of(data: &[u8], (delta, field, text): (&Delta, Field, &str)) -> Option<Self> {
        if data.len() > MAX_TEMPLATE_BYTES {
            return None;
        }
        let written = serde_json::to_string(text).ok()?;
        let gap = memmem::rfind(data, written.as_bytes())? + 1;
        let (before, after) = (data.get(..gap)?, data.get(gap + written.len() - 2..)?);
        let probed = Chat.event(&[before, PROBE.as_bytes(), after].concat());
        let is_its_place = text != PROBE
            && plain_text(&probed).is_some_and(|(_, place, it)| (place, it) == (field, PROBE));
        let &Delta { choice, names_text, .. } = delta;
        is_its_place.then(|| Self {
            bytes: [before, after].concat().into(),
            gap,
            choice,
            field,
            names_text,
        })
    }

    fn read(&self, data: &[u8]) -> Option<Delta> {
        let (before, after) = self.bytes.split_at_checked(self.gap)?;
        let written = data.strip_prefix(before)?.strip_suffix(after)?;
        let text = match written {
            [] => return None,
            _ if needs_no_escape(written) => str::from_utf8(written).ok()?.to_owned(),
            _ => serde_json::from_slice(data.get(self.gap - 1..=self.gap + written.len())?).ok()?,
        };
        let &Self { choice, names_text, .. } = self;
        let mut delta = Delta { choice, names_text, tokens: 1, ..Delta::default() };
        match self.field {
            Field::Content => delta.content = text,
            Field::Reasoning(field) => (delta.reasoning, delta.reasoning_field) = (text, field),
            Field::Arguments(index) => {
                delta.calls = vec![CallDelta { index, arguments: text, ..CallDelta::default() }]
            }
        }
        Some(delta)
    }
}

/// The delta of a chunk that has one token's text in one field, and nothing else.
fn plain_text(payload: &Payload) -> Option<(&Delta, Field, &str)> {
    let Payload::Chunk(Chunk { deltas, usage: None, .. }) = payload else { return None };
    let [delta @ Delta { tokens: 1, has_role: false, finish: None, stop_string: None, .. }] =
        &deltas[..]
    else {
        return None;
    };
    let is_bare = |call: &CallDelta| {
        call.id.is_empty() && call.name.is_empty() && call.kind.is_none() && call.extras.is_empty()
    };
    let (field, text) = match (&*delta.content, &*delta.reasoning, &delta.calls[..]) {
        (text, "", []) => (Field::Content, text),
        ("", text, []) => (Field::Reasoning(delta.reasoning_field), text),
        ("", "", [call]) if is_bare(call) => (Field::Arguments(call.index), &*call.arguments),
        _ => return None,
    };
    (!text.is_empty() && delta.ids.is_empty() && delta.extras.is_empty())
        .then_some((delta, field, text))
}

fn needs_no_escape(text: &[u8]) -> bool {
    text.iter().all(|&byte| byte >= b' ' && byte != b'"' && byte != b'\\')
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHAPES: [&str; 17] = [
        r#"{"choices":[{"delta":{"tool_calls":[{"index":1,"function":{"arguments":"@"}}]}}]}"#,
        r#"{"choices":[{"delta":{"content":"","tool_calls":[{"function":{"arguments":"@"}}]}}]}"#,
        r#"{"choices":[{"delta":{"tool_calls":[{"id":"@","function":{"arguments":"word"}}]}}]}"#,
        r#"{"choices":[{"delta":{"tool_calls":[{"function":{"name":"f","arguments":"@"}}]}}]}"#,
        r#"{"choices":[{"delta":{"tool_calls":[{"type":"custom","function":{"arguments":"@"}}]}}]}"#,
        r#"{"choices":[{"delta":{"content":"@","refusal":"word"}}]}"#,
        r#"{"choices":[{"delta":{"refusal":"@","content":"word"}}]}"#,
        r#"{"choices":[{"delta":{"content":"@","refusal":null,"tool_calls":[]}}]}"#,
        r#"{"id":"a","choices":[{"index":0,"delta":{"content":"@"},"finish_reason":null}]}"#,
        r#"{"choices": [{"index": 2, "delta": {"reasoning": "@"}}], "model": "word"}"#,
        r#"{"choices":[{"delta":{"content":null,"reasoning_content":"@"}}]}"#,
        r#"{"choices":[{"delta":{"reasoning":"@","reasoning_content":"@"}}]}"#,
        r#"{"choices":[{"delta":{"content":"word"}}],"model":"@"}"#,
        r#"{"choices":[{"delta":{"content":"@"},"finish_reason":"stop"}]}"#,
        r#"{"choices":[{"delta":{"content":"@"},"token_ids":[7]}]}"#,
        r#"{"choices":[{"delta":{"content":"@"}}],"usage":{"prompt_tokens":3}}"#,
        r#"{"choices":[{"delta":{"role":"assistant","content":"@"}}]}"#,
    ];
    const TEXTS: [&str; 15] = [
        "\\",
        r"\ud83d",
        "\n",
        "word",
        " é",
        "",
        "content",
        "stop",
        r"\n",
        r#"\""#,
        r"\u0041",
        "\"",
        ":",
        PROBE,
        r#"a","role":"b"#,
    ];

    fn facts(payload: Payload) -> String {
        let Payload::Chunk(chunk) = payload else { return "no chunk".into() };
        let deltas = chunk.deltas.iter().map(|delta| {
            let texts = (&delta.content, &delta.reasoning, delta.reasoning_field as u8);
            let marks =
                (delta.has_role, delta.names_text, delta.finish.is_some(), delta.extras.size());
            let calls =
                delta.calls.iter().map(|it| (it.index, &it.id, &it.name, &it.arguments, &it.kind));
            format!(
                "{:?}",
                (
                    delta.choice,
                    texts,
                    Vec::from_iter(calls),
                    marks,
                    delta.tokens,
                    &delta.ids,
                    delta.has_text()
                )
            )
        });
        format!("{:?} {}", deltas.collect::<Vec<_>>(), chunk.usage.is_some())
    }

    #[test]
    fn any_chunk_reads_as_it_parses_whatever_came_before() {
        let (mut random, mut fitted) = (fastrand::Rng::with_seed(9), 0);
        for _ in 0..300 {
            let (mut reader, mut shape) = (TemplateReader::default(), "");
            for _ in 0..30 {
                if shape.is_empty() || random.u8(..8) == 0 {
                    shape = random.choice(SHAPES).unwrap();
                }
                let data = shape.replace('@', random.choice(TEXTS).unwrap()).into_bytes();
                fitted += usize::from(
                    reader.template.as_ref().is_some_and(|it| it.read(&data).is_some()),
                );
                assert_eq!(facts(reader.event(&data)), facts(Chat.event(&data)), "{shape}");
            }
        }
        assert!(fitted > 500, "{fitted}");
    }
}
