//! `/v1/audio/transcriptions`.

use serde_json::{Value, json};

use super::wav;
use crate::{Canned, EVENT_STREAM, JSON, Proxy, Reply};

pub const TRANSCRIPTIONS: &str = "/v1/audio/transcriptions";
pub const FORM: &str = "multipart/form-data; boundary=b0undary";

pub fn form(model: &str, stream: bool) -> Vec<u8> {
    let part = "--b0undary\r\nContent-Disposition: form-data; name=";
    let head = format!(
        "{part}\"model\"\r\n\r\n{model}\r\n{part}\"stream\"\r\n\r\n{stream}\r\n\
         {part}\"file\"; filename=\"a.wav\"\r\n\r\n"
    );
    [head.as_bytes(), &wav(1), b"\r\n--b0undary--\r\n"].concat()
}

impl Proxy {
    #[track_caller]
    pub fn transcribe(&self, stream: bool) -> Reply {
        self.open_audio(TRANSCRIPTIONS, FORM, &form("voice", stream)).finish()
    }
}

impl Reply {
    /// The text of a streamed transcript, in either server's words.
    #[track_caller]
    pub fn streamed_transcript(&self) -> String {
        let events = self.events();
        let deltas = (events.iter()).filter_map(|event| {
            event["delta"].as_str().or(event["choices"][0]["delta"]["content"].as_str())
        });
        deltas.collect()
    }
}

pub fn transcript(text: &str) -> Canned {
    Canned::whole(JSON, json!({"text": text}).to_string())
}

/// A streamed transcript in vLLM's words. Each window of 30 s has a finish of its own.
pub fn vllm_stream(id: &str, windows: &[&str]) -> Canned {
    let chunk = |choice: Value| {
        let chunk = json!({"id": id, "object": "transcription.chunk", "choices": [choice]});
        format!("data: {chunk}\n\n")
    };
    let mut events = Vec::new();
    for window in windows {
        events.extend(tokens(window).map(|token| chunk(json!({"delta": {"content": token}}))));
        events.push(chunk(json!({"delta": {"content": ""}, "finish_reason": "stop"})));
    }
    events.push("data: [DONE]\n\n".to_owned());
    Canned::stream(EVENT_STREAM, events)
}

pub fn openai_stream(text: &str) -> Canned {
    let deltas = tokens(text).map(|token| json!({"type": "transcript.text.delta", "delta": token}));
    let all = deltas.chain([json!({"type": "transcript.text.done", "text": text})]);
    Canned::stream(EVENT_STREAM, all.map(|event| format!("data: {event}\n\n")))
}

fn tokens(text: &str) -> impl Iterator<Item = String> {
    let chars: Vec<char> = text.chars().collect();
    chars.chunks(4).map(String::from_iter).collect::<Vec<_>>().into_iter()
}
