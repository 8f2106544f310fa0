//! A stand-in for a server that has one audio route and no chat, and a client for such routes.

use std::convert::Infallible;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Request, Response};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::runtime::{Builder, Runtime};

use crate::support::{PATIENCE, Proxy, Reply, wait_until};

pub const SPEECH: &str = "/v1/audio/speech";
pub const TRANSCRIPTIONS: &str = "/v1/audio/transcriptions";
/// About five seconds when spoken.
pub const SENTENCE: &str = "The keeper climbed the tower every evening, and ships passed below.";
/// Of the 16-bit mono audio that is made here.
pub const BYTES_A_SECOND: usize = 2 * 24_000;
pub const EVENTS: &str = "text/event-stream";
pub const NO_ADMISSION: &str = "admission.enabled = false\n";

#[derive(Clone)]
pub struct Answer {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub pieces: Vec<Bytes>,
    pub then: Then,
}

#[derive(Clone)]
pub enum Then {
    Ends,
    /// This piece comes for as long as anyone listens.
    Repeats(Bytes),
    Hangs,
    Breaks,
}

impl Answer {
    pub fn whole(content_type: &str, body: impl Into<Bytes>) -> Self {
        let body = body.into();
        Self::stream(content_type, [body.clone()]).header("content-length", &body.len().to_string())
    }

    pub fn stream(content_type: &str, pieces: impl IntoIterator<Item: Into<Bytes>>) -> Self {
        let pieces = pieces.into_iter().map(Into::into).collect();
        Self { status: 200, headers: vec![], pieces, then: Then::Ends }
            .header("content-type", content_type)
    }

    /// As TensorRT-Edge-LLM sends all speech.
    pub fn pcm(seconds: usize) -> Self {
        Self::stream("audio/pcm", vec![samples(1); seconds])
            .header("x-sample-rate", "24000")
            .header("x-channels", "1")
            .header("x-sample-format", "s16le")
    }

    pub fn transcript(text: &str) -> Self {
        Self::whole("application/json", json!({"text": text}).to_string())
    }

    pub fn header(mut self, name: &'static str, value: &str) -> Self {
        self.headers.push((name, value.to_owned()));
        self
    }

    pub fn then(self, then: Then) -> Self {
        Self { then, ..self }
    }

    pub fn status(self, status: u16) -> Self {
        Self { status, ..self }
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.pieces.concat()
    }
}

pub struct Studio {
    pub url: String,
    state: Arc<State>,
    runtime: Option<Runtime>,
}

struct State {
    route: &'static str,
    answer: Mutex<Answer>,
    /// The bodies of the requests that came from this file's client.
    heard: Mutex<Vec<Bytes>>,
    dropped: AtomicUsize,
}

/// Lives as long as a response is being sent.
struct Sending(Arc<State>);

impl Drop for Sending {
    fn drop(&mut self) {
        self.0.dropped.fetch_add(1, Ordering::SeqCst);
    }
}

impl Studio {
    pub fn start(route: &'static str, answer: Answer) -> Self {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let (heard, dropped) = Default::default();
        let state = Arc::new(State { route, answer: answer.into(), heard, dropped });
        let served = Arc::clone(&state);
        runtime.spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let state = Arc::clone(&served);
                let service = service_fn(move |request| respond(Arc::clone(&state), request));
                tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), service));
            }
        });
        Self { url, state, runtime: Some(runtime) }
    }

    pub fn now_answers(&self, answer: Answer) {
        *self.state.answer.lock().unwrap() = answer;
    }

    pub fn heard(&self) -> Vec<Bytes> {
        self.state.heard.lock().unwrap().clone()
    }

    /// Waits until no client's request is being answered any more.
    pub fn falls_silent(&self) {
        let is_silent = || self.state.dropped.load(Ordering::SeqCst) == self.heard().len();
        wait_until("the proxy hangs up", is_silent);
    }

    pub fn stop(&mut self) {
        self.runtime = None;
    }
}

async fn respond(
    state: Arc<State>,
    request: Request<Incoming>,
) -> Result<Response<impl hyper::body::Body<Data = Bytes, Error = &'static str>>, Infallible> {
    let (head, body) = request.into_parts();
    let body = body.collect().await.unwrap().to_bytes();
    let answer = match head.uri.path() {
        path if path == state.route => state.answer.lock().unwrap().clone(),
        "/v1/models" => Answer::whole("application/json", r#"{"data": [{"id": "voice"}]}"#),
        _ => Answer::whole("application/json", "{}").status(404),
    };
    let sending = head.headers.contains_key("x-user").then(|| {
        state.heard.lock().unwrap().push(body);
        Sending(Arc::clone(&state))
    });
    let rest = match answer.then {
        Then::Ends => stream::empty().boxed(),
        Then::Repeats(piece) => stream::repeat(Ok(piece)).boxed(),
        Then::Hangs => stream::pending().boxed(),
        // hyper sends what it has when a body keeps it waiting, and drops it when one fails.
        Then::Breaks => {
            stream::once(tokio::time::sleep(PATIENCE / 1000)).map(|()| Err("cut")).boxed()
        }
    };
    let frames = stream::iter(answer.pieces).map(Ok).chain(rest).map(move |piece| {
        let _alive = &sending;
        piece.map(Frame::data)
    });
    let mut response = Response::builder().status(answer.status);
    for (name, value) in answer.headers {
        response = response.header(name, value);
    }
    Ok(response.body(StreamBody::new(frames)).unwrap())
}

/// A proxy with backends `a`, `b`, …, each given with the rest of its entry, once they are probed.
pub fn proxy_with(backends: &[(&Studio, &str)], settings: &str) -> Proxy {
    let hold = if settings.contains("max_hold") { "" } else { "guard.max_hold = '10m'\n" };
    let mut config = [hold, settings].concat();
    for ((studio, entry), name) in backends.iter().zip('a'..) {
        config += &format!("\n[[backends]]\nname = '{name}'\nurl = '{}'\n{entry}\n", studio.url);
    }
    let proxy = Proxy::start(&config, &[]);
    wait_until("the backends are probed", || !proxy.states().contains(&"probing".to_owned()));
    proxy
}

pub const FALLBACK: &str = "role = 'fallback'";

/// `a` serves and `b` is its fallback. Neither is examined.
pub fn pair(route: &'static str, a: Answer, b: Answer, settings: &str) -> (Studio, Studio, Proxy) {
    let (a, b) = (Studio::start(route, a), Studio::start(route, b));
    let proxy = proxy_with(&[(&a, ""), (&b, FALLBACK)], &[NO_ADMISSION, settings].concat());
    (a, b, proxy)
}

pub fn open(proxy: &Proxy, path: &str, content_type: &str, body: &[u8]) -> Response<ureq::Body> {
    let config = ureq::config::Config::builder().proxy(None).http_status_as_error(false);
    let agent = config.timeout_global(Some(PATIENCE)).build().new_agent();
    let request = agent.post(format!("{}{path}", proxy.url)).header("x-user", "1");
    request.content_type(content_type).send(body).unwrap()
}

pub fn post(proxy: &Proxy, path: &str, content_type: &str, body: &[u8]) -> Reply {
    let (head, body) = open(proxy, path, content_type, body).into_parts();
    let mut bytes = Vec::new();
    let broke = std::io::copy(&mut body.into_reader(), &mut bytes).is_err();
    Reply { status: head.status.as_u16(), headers: head.headers, body: bytes, broke }
}

/// Asks for [`SENTENCE`], with `changes`.
pub fn speak(proxy: &Proxy, changes: Value) -> Reply {
    let mut request = json!({"model": "voice", "input": SENTENCE, "voice": "alloy"});
    request.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    post(proxy, SPEECH, "application/json", request.to_string().as_bytes())
}

pub const FORM: &str = "multipart/form-data; boundary=b0undary";

pub fn form(model: &str, stream: bool) -> Vec<u8> {
    let part = "--b0undary\r\nContent-Disposition: form-data; name=";
    let head = format!(
        "{part}\"model\"\r\n\r\n{model}\r\n{part}\"stream\"\r\n\r\n{stream}\r\n\
         {part}\"file\"; filename=\"a.wav\"\r\n\r\n"
    );
    [head.as_bytes(), &wav(1), b"\r\n--b0undary--\r\n"].concat()
}

pub fn transcribe(proxy: &Proxy, stream: bool) -> Reply {
    post(proxy, TRANSCRIPTIONS, FORM, &form("voice", stream))
}

/// Noise.
pub fn samples(seconds: usize) -> Vec<u8> {
    let mut second = vec![0; BYTES_A_SECOND];
    fastrand::Rng::with_seed(1).fill(&mut second);
    second.repeat(seconds)
}

pub fn wav_header(data_bytes: u32) -> Vec<u8> {
    let format = b"WAVEfmt \x10\0\0\0\x01\0\x01\0\xc0\x5d\0\0\x80\xbb\0\0\x02\0\x10\0data";
    let sizes = [data_bytes.saturating_add(36), data_bytes].map(u32::to_le_bytes);
    [b"RIFF", &sizes[0][..], format, &sizes[1]].concat()
}

pub fn wav(seconds: usize) -> Vec<u8> {
    [wav_header((seconds * BYTES_A_SECOND) as u32), samples(seconds)].concat()
}

/// The payloads of a stream's events. What isn't JSON is given as a string.
#[track_caller]
pub fn events(reply: &Reply) -> Vec<Value> {
    let text = reply.text();
    assert!(reply.status == 200 && !reply.broke && text.ends_with("\n\n"), "{text:.2000}");
    let data = text.lines().filter_map(|line| line.strip_prefix("data: "));
    data.map(|data| serde_json::from_str(data).unwrap_or(data.into())).collect()
}

/// A streamed transcript in vLLM's words. Each window of 30 s has a finish of its own.
pub fn vllm_stream(id: &str, windows: &[&str]) -> Answer {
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
    Answer::stream(EVENTS, events)
}

pub fn openai_stream(text: &str) -> Answer {
    let deltas = tokens(text).map(|token| json!({"type": "transcript.text.delta", "delta": token}));
    let all = deltas.chain([json!({"type": "transcript.text.done", "text": text})]);
    Answer::stream(EVENTS, all.map(|event| format!("data: {event}\n\n")))
}

fn tokens(text: &str) -> impl Iterator<Item = String> {
    let chars: Vec<char> = text.chars().collect();
    chars.chunks(4).map(String::from_iter).collect::<Vec<_>>().into_iter()
}

/// The text of a streamed transcript, in either server's words.
#[track_caller]
pub fn streamed_text(reply: &Reply) -> String {
    let events = events(reply);
    let deltas = (events.iter()).filter_map(|event| {
        event["delta"].as_str().or(event["choices"][0]["delta"]["content"].as_str())
    });
    deltas.collect()
}
