//! Clients that keep their connections, check every answer, and time it.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, HOST};
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use memchr::memmem;
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use tower::BoxError;

use crate::{MODEL, agent, words};

/// What browsers and proxies put on one connection.
const HTTP2_STREAMS: u32 = 100;

static OPEN: AtomicUsize = AtomicUsize::new(0);
static MOST_OPEN: AtomicUsize = AtomicUsize::new(0);

#[derive(Clone, Copy)]
pub struct Load {
    pub port: u16,
    pub is_http2: bool,
    pub clients: u32,
    pub each: u32,
    pub words: u32,
    /// `None` for answers that aren't streamed.
    pub gap: Option<Duration>,
    pub prompt_bytes: usize,
    pub tools: u64,
}

#[derive(Default)]
struct Times {
    /// From sending a request to its first word.
    first: Vec<Duration>,
    between: Vec<Duration>,
}

pub async fn run(load: Load) -> Result<Value, BoxError> {
    let mut request = json!({
        "model": MODEL,
        "messages": if load.tools > 0 { agent::conversation(load.prompt_bytes, load.tools) } else { question(load.prompt_bytes) },
        "max_tokens": load.words,
        "stream": load.gap.is_some(),
        "user": load.gap.unwrap_or_default().as_micros().to_string(),
    });
    if load.tools > 0 {
        request["tools"] = agent::tools(load.tools).into();
    }
    let body = Bytes::from(request.to_string());
    let mut clients = JoinSet::new();
    let mut shared = None;
    for number in 0..load.clients {
        if load.is_http2 && number % HTTP2_STREAMS == 0 {
            let (sender, connection) =
                http2::handshake(TokioExecutor::new(), connect(load).await?).await?;
            tokio::spawn(connection);
            shared = Some(sender);
        }
        clients.spawn(client(load, number, shared.clone(), body.clone()));
    }
    let mut all = Times::default();
    for times in clients.join_all().await {
        let times = times?;
        all.first.extend(times.first);
        all.between.extend(times.between);
    }
    Ok(json!({
        "first_us": percentiles(all.first),
        "between_us": percentiles(all.between),
        "most_open": MOST_OPEN.load(Ordering::Relaxed),
    }))
}

fn question(bytes: usize) -> Vec<Value> {
    let prompt: String = words(1).flat_map(|word| word.chars().chain([' '])).take(bytes).collect();
    vec![json!({"role": "user", "content": prompt})]
}

async fn connect(load: Load) -> std::io::Result<TokioIo<TcpStream>> {
    let socket = TcpStream::connect(("127.0.0.1", load.port)).await?;
    socket.set_nodelay(true)?;
    Ok(TokioIo::new(socket))
}

enum Sender {
    Http1(http1::SendRequest<Full<Bytes>>),
    Http2(http2::SendRequest<Full<Bytes>>),
}

impl Sender {
    async fn post(&mut self, body: Bytes) -> Result<Response<Incoming>, BoxError> {
        let request = Request::builder().method("POST").header(CONTENT_TYPE, "application/json");
        Ok(match self {
            Self::Http1(sender) => {
                let request = request.uri("/v1/chat/completions").header(HOST, "127.0.0.1");
                sender.ready().await?;
                sender.send_request(request.body(Full::new(body))?).await?
            }
            Self::Http2(sender) => {
                let request = request.uri("http://127.0.0.1/v1/chat/completions");
                sender.send_request(request.body(Full::new(body))?).await?
            }
        })
    }
}

async fn client(
    load: Load,
    number: u32,
    shared: Option<http2::SendRequest<Full<Bytes>>>,
    body: Bytes,
) -> Result<Times, BoxError> {
    // Starts are spread over half an answer's length: all streams overlap, and don't beat in step.
    sleep(load.gap.unwrap_or_default() * load.words / 2 * number / load.clients).await;
    let mut sender = match shared {
        Some(sender) => Sender::Http2(sender),
        None => {
            let (sender, connection) = http1::handshake(connect(load).await?).await?;
            tokio::spawn(connection);
            Sender::Http1(sender)
        }
    };
    let word =
        memmem::Finder::new(if load.tools > 0 { r#""reasoning":" "# } else { r#""content":" "# });
    let mut times = Times::default();
    for _ in 0..load.each {
        let mut last = Instant::now();
        let mut response = sender.post(body.clone()).await?;
        if !response.status().is_success() {
            return Err(format!("a request got {}", response.status()).into());
        }
        if load.gap.is_none() {
            let answer = response.into_body().collect().await?.to_bytes();
            memmem::find(&answer, br#""finish_reason":""#).ok_or("an answer has no end")?;
            times.first.push(last.elapsed());
            continue;
        }
        MOST_OPEN.fetch_max(OPEN.fetch_add(1, Ordering::Relaxed) + 1, Ordering::Relaxed);
        let (mut unread, mut seen) = (Vec::new(), 0);
        while let Some(frame) = response.frame().await {
            unread.extend_from_slice(frame?.data_ref().map_or(&[], |data| data));
            let (now, lines) = (Instant::now(), memchr::memrchr(b'\n', &unread).unwrap_or(0));
            for _ in word.find_iter(&unread[..lines]) {
                let list = if seen == 0 { &mut times.first } else { &mut times.between };
                list.push(now - std::mem::replace(&mut last, now));
                seen += 1;
            }
            unread.drain(..lines);
        }
        OPEN.fetch_sub(1, Ordering::Relaxed);
        if seen != load.words {
            return Err(format!("a stream had {seen} of its {} words", load.words).into());
        }
    }
    Ok(times)
}

/// The median, the 99th percentile and the longest, in microseconds.
fn percentiles(mut times: Vec<Duration>) -> [Option<f64>; 3] {
    times.sort_unstable();
    let place = |percent| times.len().saturating_sub(1) * percent / 100;
    [50, 99, 100].map(|percent| Some(times.get(place(percent))?.as_secs_f64() * 1e6))
}
