//! Makes a backend of any API do what a row says, and reads that API's answers.

use plumbline_test_support::audio::*;
use plumbline_test_support::*;
use serde_json::{Value, json};

use super::Wire;

/// What a backend put on the wire.
pub struct Sent {
    pub status: u16,
    pub body: Vec<u8>,
}

/// A serving backend and a healthy fallback.
pub enum Pair {
    Text(RunningBackend, RunningBackend),
    Audio(AudioBackend, AudioBackend),
}

impl Pair {
    pub fn for_route(route: &'static str) -> Self {
        if TEXT_APIS.contains(&route) {
            return Self::Text(healthy_backend(), healthy_backend());
        }
        let [a, b] = [(); 2].map(|()| AudioBackend::start(route, healthy_audio(route, false)));
        Self::Audio(a, b)
    }

    pub fn backends(&self) -> [&dyn Backend; 2] {
        match self {
            Self::Text(a, b) => [a, b],
            Self::Audio(a, b) => [a, b],
        }
    }

    pub fn fallback_calls(&self) -> usize {
        match self {
            Self::Text(_, b) => b.call_count(),
            Self::Audio(_, b) => b.uploads().len(),
        }
    }

    /// Sends one request, which meets `wire`. `Sent` is absent where there was no response.
    pub fn ask(
        &self,
        proxy: &Proxy,
        route: &str,
        stream: bool,
        wire: Wire,
    ) -> (Reply, Option<Sent>) {
        let responds = !matches!(wire, Wire::Refused | Wire::Fails(_, Fault::HangUp));
        let (reply, body) = match self {
            Self::Text(a, _) => {
                match wire {
                    Wire::Refused => a.crash(),
                    Wire::Fails(after, fault) => {
                        a.set_script(Script::of(STORY).fails_after(after, fault))
                    }
                    Wire::Framed(framing) => a.set_script(Script { framing, ..Script::of(STORY) }),
                }
                let reply = proxy.post(route, json!({"stream": stream}));
                (reply, responds.then(|| a.last_call().sent))
            }
            Self::Audio(a, b) => {
                b.set_response(healthy_audio(route, stream));
                let response = responds.then(|| audio_response(route, stream, wire));
                match response.clone() {
                    Some(response) => a.set_response(response),
                    None if wire == Wire::Refused => a.crash(),
                    None => a.hang_up(),
                }
                let reply = match route {
                    SPEECH if stream => proxy.speak(json!({"stream_format": "sse"})),
                    SPEECH => proxy.speak(json!({})),
                    _ => proxy.transcribe(stream),
                };
                (reply, response.map(|response| response.bytes()))
            }
        };
        let status = if let Wire::Fails(_, Fault::Status(status)) = wire { status } else { 200 };
        (reply, body.map(|body| Sent { status, body }))
    }

    pub fn come_up(&self) {
        match self {
            Self::Text(a, _) => a.come_up(),
            Self::Audio(a, _) => a.come_up(),
        }
    }
}

/// Speech has no finish, so a clean end is its end. Nor has a transcript that comes whole.
pub fn can_happen(route: &str, stream: bool, wire: Wire) -> bool {
    use Fault::{CloseInsideBody, DoneEarly, EndEarly, Finish};
    match (route, wire) {
        (SPEECH, Wire::Fails(_, Finish(_))) => false,
        // Bare audio doesn't say where it ends.
        (SPEECH, Wire::Fails(_, EndEarly | DoneEarly | CloseInsideBody)) => stream,
        (TRANSCRIPTIONS, Wire::Fails(_, Finish(_))) => stream,
        _ => true,
    }
}

/// No backend can go on with speech that has begun.
pub fn can_be_rescued(route: &str, stream: bool, wire: Wire) -> bool {
    !(route == SPEECH && stream && matches!(wire, Wire::Fails(1.., _)))
}

fn healthy_audio(route: &str, stream: bool) -> Canned {
    match (route, stream) {
        (SPEECH, false) => wav_file(1),
        (SPEECH, true) => {
            let audio = wav(1);
            let deltas = audio.chunks(BYTES_A_SECOND / 8).map(speech_delta);
            let done = "event: speech.audio.done\ndata: {\"type\": \"speech.audio.done\"}\n\n";
            Canned::stream(EVENT_STREAM, deltas.chain([done.into()]))
        }
        (_, false) => transcript(SENTENCE),
        (_, true) => vllm_stream("id", &[SENTENCE]),
    }
}

fn audio_response(route: &str, stream: bool, wire: Wire) -> Canned {
    let healthy = healthy_audio(route, stream);
    let (after, fault) = match wire {
        Wire::Fails(after, fault) => (if stream { after } else { 0 }, fault),
        Wire::Framed(framing) => {
            let events = healthy.pieces.iter().map(|event| str::from_utf8(event).unwrap().into());
            return Canned::stream(EVENT_STREAM, framing.apply(events.collect()));
        }
        Wire::Refused => unreachable!("there is no response"),
    };
    let (before, next) = (&healthy.pieces[..after], &healthy.pieces[after]);
    let half = &next[..next.len() / 2];
    let content_type = &healthy.headers[0].1;
    let ending_in = |last: &[u8]| {
        Canned::stream(content_type, before.iter().cloned().chain([last.to_vec().into()]))
    };
    let error = |code: u16| {
        let name = if route == SPEECH { "event: speech.audio.error\n" } else { "" };
        let error = json!({"error": {"message": "the engine is unwell", "code": code}});
        ending_in(format!("{name}data: {error}\n\n").as_bytes())
    };
    match fault {
        Fault::Status(status) => {
            Canned::whole(JSON, r#"{"error": {"message": "unwell"}}"#).status(status)
        }
        Fault::Cut => ending_in(b"").then(Then::Breaks),
        // Its head still promises the whole length.
        Fault::CutInsideEvent => {
            Canned { headers: healthy.headers.clone(), ..ending_in(half) }.then(Then::Breaks)
        }
        Fault::EndEarly => ending_in(if stream { b"" } else { half }),
        Fault::DoneEarly => ending_in(b"data: [DONE]\n\n"),
        Fault::CloseInsideBody => ending_in(half).header("connection", "close"),
        Fault::Empty => Canned::whole(content_type, ""),
        Fault::Error => error(500),
        Fault::ErrorCoded(code) => error(code),
        Fault::Finish(reason) => {
            let choice = json!({"delta": {"content": ""}, "finish_reason": reason});
            let chunk = json!({"id": "id", "object": "transcription.chunk", "choices": [choice]});
            ending_in(format!("data: {chunk}\n\ndata: [DONE]\n\n").as_bytes())
        }
        _ => unreachable!("{fault:?} is in no row"),
    }
}

#[track_caller]
pub fn assert_is_the_right_answer(reply: &Reply, route: &str, stream: bool) {
    assert_eq!((reply.status, reply.broke), (200, false), "the client got no answer");
    match route {
        SPEECH => assert!(reply.body == healthy_audio(route, stream).bytes(), "wrong audio"),
        TRANSCRIPTIONS if stream => {
            assert_eq!(reply.streamed_transcript(), SENTENCE);
            assert!(!has_error_event(reply) && reply.text().ends_with("data: [DONE]\n\n"));
        }
        TRANSCRIPTIONS => assert_eq!(reply.json()["text"], SENTENCE),
        _ => {
            let answer = reply.answer(route);
            assert_eq!((answer.content(), answer.ran_to_its_end()), (STORY, true));
        }
    }
}

#[track_caller]
pub fn assert_is_an_error(reply: &Reply, route: &str, stream: bool) {
    let is_error = match route {
        _ if reply.status >= 400 => reply.json()["error"].is_object(),
        _ if !stream => false,
        SPEECH => reply.broke || has_error_event(reply),
        TRANSCRIPTIONS => !reply.broke && has_error_event(reply),
        // A backend's own error event needs no `response.failed` after it.
        RESPONSES if payloads(reply).pop().is_some_and(|last| last["type"] == "error") => {
            !reply.broke
        }
        _ => reply.answer(route).error.is_some(),
    };
    assert!(is_error, "the client got no error");
}

/// Whether the answer says, in its API's words, that its server gave it up.
pub fn shows_abort(reply: &Reply) -> bool {
    payloads(reply).iter().any(|json| {
        let message = if json["type"] == "message_delta" { &json["delta"] } else { json };
        json["choices"][0]["finish_reason"] == "abort"
            || json.get("response").unwrap_or(json)["status"] == "cancelled"
            || message.get("stop_reason") == Some(&Value::Null)
    })
}

/// The cause that the header or an event names.
pub fn rescue_marker(reply: &Reply) -> Option<String> {
    let in_body = payloads(reply).iter().find_map(|json| {
        json.get("response").unwrap_or(json)["plumbline"]["rescued"].as_str().map(str::to_owned)
    });
    in_body.or(reply.header("x-plumbline-rescued").map(str::to_owned))
}

fn has_error_event(reply: &Reply) -> bool {
    payloads(reply).iter().any(|json| json["error"].is_object())
}

/// Whatever JSON there is in a body or its events, however broken the rest may be.
fn payloads(reply: &Reply) -> Vec<Value> {
    let text = reply.text();
    text.lines().filter_map(|line| line.trim_start_matches("data: ").parse().ok()).collect()
}
