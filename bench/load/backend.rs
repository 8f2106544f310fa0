//! A server that costs next to nothing, with vLLM's shapes on the wire.

use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{Request, Response};
use http_body::Frame;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::net::TcpSocket;
use tokio::time::{Instant, sleep_until};
use tower::BoxError;

use crate::{MODEL, agent, words};

const TOKEN_BYTES: usize = 4;

type Body = UnsyncBoxBody<Bytes, Infallible>;

/// The routers rewrite requests, but keep these fields.
#[derive(Deserialize)]
struct RequestFields {
    max_tokens: usize,
    #[serde(default)]
    stream: bool,
    /// The microseconds between two chunks.
    user: Option<String>,
    kv_transfer_params: Option<Forced>,
    tools: Option<Vec<IgnoredAny>>,
}

impl RequestFields {
    fn call(&self) -> Option<(String, String)> {
        self.tools.as_ref().map(|offered| agent::call(fastrand::u64(..), offered.len() as u64))
    }
}

#[derive(Deserialize)]
struct Forced {
    prompt_token_ids: Vec<u32>,
}

pub async fn serve() -> Result<(), BoxError> {
    let socket = TcpSocket::new_v4()?;
    socket.bind(([127, 0, 0, 1], 0).into())?;
    let listener = socket.listen(4096)?;
    println!("listening on {}", listener.local_addr()?.port());
    loop {
        let (socket, _) = listener.accept().await?;
        socket.set_nodelay(true)?;
        tokio::spawn(
            http1::Builder::new().serve_connection(TokioIo::new(socket), service_fn(answer)),
        );
    }
}

async fn answer(request: Request<Incoming>) -> Result<Response<Body>, BoxError> {
    let (head, body) = request.into_parts();
    let body = body.collect().await?.to_bytes();
    let response = Response::builder().header("server", "uvicorn").header("vary", "Origin");
    let (status, json) = match head.uri.path() {
        "/v1/chat/completions" => match serde_json::from_slice::<RequestFields>(&body)? {
            fields if fields.stream => {
                let response = response.header(CONTENT_TYPE, "text/event-stream; charset=utf-8");
                let gap =
                    Duration::from_micros(fields.user.as_deref().unwrap_or_default().parse()?);
                return Ok(response.body(stream(fields.max_tokens, fields.call(), gap))?);
            }
            fields => (200, whole(&fields)),
        },
        "/health" => (200, String::new()),
        "/v1/models" => {
            let model = json!({"id": MODEL, "object": "model", "owned_by": "vllm"});
            (200, json!({"object": "list", "data": [model]}).to_string())
        }
        _ => (404, json!({"detail": "Not Found"}).to_string()),
    };
    let response = response.status(status).header(CONTENT_TYPE, "application/json");
    Ok(response.body(Full::from(json).boxed_unsync())?)
}

fn opening(object: &str) -> String {
    let id = fastrand::u64(..);
    format!(
        r#"{{"id":"chatcmpl-{id:016x}","object":"{object}","created":1798209895,"model":"{MODEL}""#
    )
}

fn whole(fields: &RequestFields) -> String {
    let (opening, count) = (opening("chat.completion"), fields.max_tokens);
    let text = words(fastrand::u64(..)).take(count).collect::<Vec<_>>().join(" ");
    let prompt =
        fields.kv_transfer_params.as_ref().map_or(200, |forced| forced.prompt_token_ids.len());
    let total = prompt + count;
    let (message, finish) = match fields.call() {
        None => (format!(r#""content":"{text}","reasoning":null"#), "length"),
        Some((name, arguments)) => {
            let calls = call_delta(Some(&name), &arguments);
            (format!(r#""content":null,"reasoning":"{text}",{calls}"#), "tool_calls")
        }
    };
    format!(
        r#"{opening},"choices":[{{"index":0,"message":{{"role":"assistant",{message},"refusal":null,"annotations":null,"audio":null,"function_call":null}},"logprobs":null,"finish_reason":"{finish}","stop_reason":null,"token_ids":null}}],"service_tier":null,"usage":{{"prompt_tokens":{prompt},"total_tokens":{total},"completion_tokens":{count},"prompt_tokens_details":null}},"prompt_logprobs":null,"prompt_token_ids":null,"kv_transfer_params":null}}"#
    )
}

/// The start of a call, which has its `name`, or more of its arguments.
fn call_delta(name: Option<&str>, arguments: &str) -> String {
    let call = match name {
        Some(name) => {
            json!({"id": "call_1", "type": "function", "index": 0, "function": {"name": name, "arguments": arguments}})
        }
        None => json!({"index": 0, "function": {"arguments": arguments}}),
    };
    format!(r#""tool_calls":[{call}]"#)
}

fn stream(count: usize, call: Option<(String, String)>, gap: Duration) -> Body {
    let opening = opening("chat.completion.chunk");
    let event = move |delta: &str, finish: &str| {
        let choice = format!(
            r#"{{"index":0,"delta":{{{delta}}},"logprobs":null,"finish_reason":{finish},"token_ids":null}}"#
        );
        Ok(Frame::data(Bytes::from(format!("data: {opening},\"choices\":[{choice}]}}\n\n"))))
    };
    let (field, finish) =
        if call.is_some() { ("reasoning", r#""tool_calls""#) } else { ("content", r#""length""#) };
    let mut pieces = Vec::new();
    if let Some((name, arguments)) = call {
        pieces.push(call_delta(Some(&name), ""));
        let tokens = arguments.as_bytes().chunks(TOKEN_BYTES).map(String::from_utf8_lossy);
        pieces.extend(tokens.map(|token| call_delta(None, &token)));
    }
    let total = count + pieces.len();
    let content =
        words(fastrand::u64(..)).take(count).map(move |word| format!(r#""{field}":" {word}""#));
    let frames = async_stream::stream! {
        let mut due = Instant::now();
        yield event(r#""role":"assistant","content":"""#, "null");
        for (left, delta) in (0..total).rev().zip(content.chain(pieces)) {
            yield event(&delta, if left == 0 { finish } else { "null" });
            if left > 0 && !gap.is_zero() {
                due += gap;
                sleep_until(due).await;
            }
        }
        yield Ok(Frame::data(Bytes::from_static(b"data: [DONE]\n\n")));
    };
    StreamBody::new(frames).boxed_unsync()
}
