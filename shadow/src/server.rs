//! The reference server: the scoring protocol, and enough of vLLM's API to stand in for a backend.

mod chat;
mod completion;
mod key;
mod reply;
mod request;
mod worker;

use std::convert::Infallible;
use std::io;
use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request, StatusCode};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::{Body, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use plumbline_canonicalizer::ModelFiles;
use plumbline_kernels as kernels;
use plumbline_verdict::protocol::{SCORE_PATH, ScoreRequest};
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::scoring::Limits;
use crate::{Error, Reference, Result};
use chat::Chat;
pub use key::{BadKey, Key};
use reply::{ApiError, Reply};
use worker::Worker;

/// Further connections wait in the kernel's backlog.
const MAX_CONNECTIONS: usize = 900;
/// Requests being read, queued or served, for scoring and for chat each. One more gets a 503.
const MAX_REQUESTS: usize = 128;
/// A request's line and headers together. Past it, the answer is a 431.
const MAX_HEAD_BYTES: usize = 64 << 10;
/// The longest context takes under 2 MiB as ids, and seldom more as text.
const MAX_CHAT_BYTES: usize = 8 << 20;
/// A request for scores may also hold images.
const MAX_SCORE_BYTES: usize = 64 << 20;
/// Of all such requests together. Past it, one more gets a 503.
const MAX_QUEUED_BYTES: usize = 512 << 20;
/// How long a client may take over its headers, over its body, or to make room for the next event.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(60);

/// How to serve.
#[derive(Clone, Debug)]
pub struct ServerOptions {
    /// The model's id in the API.
    pub model_name: String,
    /// Whether to leave the GPU untouched until the first prompt arrives.
    pub defer_gpu: bool,
    /// What every request but those for `/health` must present as its bearer key.
    pub key: Option<Key>,
    /// Whether a whole answer that is a call in bare JSON becomes a tool call, as the demo needs.
    pub parses_calls: bool,
}

struct Server {
    model_name: String,
    key: Option<Key>,
    created: u64,
    limits: Limits,
    worker: Worker,
    /// Or why this model can only be scored.
    chat: std::result::Result<Arc<Chat>, String>,
    scoring_places: Arc<Semaphore>,
    scoring_bytes: Semaphore,
    chat_places: Arc<Semaphore>,
}

/// Serves until SIGTERM or SIGINT, calling `ready` once requests can be answered.
///
/// An error means that only a new process can go on, as after losing the GPU.
pub fn serve(
    listener: TcpListener,
    files: &ModelFiles,
    mut reference: Reference,
    options: ServerOptions,
    ready: impl FnOnce() -> io::Result<()>,
) -> Result<()> {
    if !options.defer_gpu {
        match reference.try_gpu() {
            Err(Error::Device(error @ kernels::Error::OutOfMemory(_))) => {
                tracing::warn!("{error}; trying again when a prompt arrives");
            }
            other => other?,
        }
    }
    let chat = Chat::load(files, &reference, &options).map(Arc::new).map_err(|error| {
        tracing::warn!("serving scores only, without chat completions: {error}");
        format!("this reference serves scores only: {error}")
    });
    reference.refuse_ambiguity();
    let limits = reference.limits;
    let (worker, failure) = Worker::start(reference).map_err(Error::Server)?;
    let server = Arc::new(Server {
        model_name: options.model_name,
        key: options.key,
        created: completion::now(),
        limits,
        worker,
        chat,
        scoring_places: Arc::new(Semaphore::new(MAX_REQUESTS)),
        scoring_bytes: Semaphore::new(MAX_QUEUED_BYTES),
        chat_places: Arc::new(Semaphore::new(MAX_REQUESTS)),
    });

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(Error::Server)?;
    let outcome = runtime.block_on(async {
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        listener.set_nonblocking(true)?;
        tokio::spawn(accept(tokio::net::TcpListener::from_std(listener)?, server));
        ready()?;
        Ok(tokio::select! {
            _ = terminate.recv() => Ok(()),
            _ = interrupt.recv() => Ok(()),
            failure = failure => {
                // Long enough for the 503s of the failed batch to be written.
                tokio::time::sleep(Duration::from_millis(200)).await;
                Err(failure.unwrap_or_else(|_| Error::Server(io::Error::other("the worker panicked"))))
            }
        })
    });
    runtime.shutdown_background();
    outcome.map_err(Error::Server)?
}

async fn accept(listener: tokio::net::TcpListener, server: Arc<Server>) {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(place) = Arc::clone(&places).acquire_owned().await {
        let stream = match listener.accept().await {
            Ok((stream, _)) => stream,
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        // Without it tokens only arrive a little later.
        let _ = stream.set_nodelay(true);
        let server = Arc::clone(&server);
        tokio::spawn(async move {
            let service = service_fn(|request| async {
                Ok::<_, Infallible>(server.route(request).await.unwrap_or_else(ApiError::reply))
            });
            let mut http = http1::Builder::new();
            http.timer(TokioTimer::new())
                .header_read_timeout(CLIENT_TIMEOUT)
                .max_buf_size(MAX_HEAD_BYTES);
            if let Err(error) = http.serve_connection(TokioIo::new(stream), service).await {
                tracing::debug!("a connection ended: {error}");
            }
            drop(place);
        });
    }
}

impl Server {
    async fn route(&self, request: Request<Incoming>) -> reply::Result<Reply> {
        let (head, body) = request.into_parts();
        // The orchestrator that polls `/health` has no key.
        let key = self.key.as_ref().filter(|_| head.uri.path() != "/health");
        if key.is_some_and(|key| !key.is_in(&head.headers)) {
            return Err(ApiError::new(StatusCode::UNAUTHORIZED, "the key is missing or wrong"));
        }
        match (head.method, head.uri.path()) {
            (Method::GET | Method::HEAD, "/health") => Ok(reply::empty()),
            (Method::GET, "/v1/models") => Ok(self.models()),
            (Method::POST, SCORE_PATH) => self.score(body).await,
            (Method::POST, "/v1/chat/completions") => {
                let chat = self.chat.clone().map_err(Error::Request)?;
                let place = admit(&self.chat_places)?;
                chat.complete(read(body, MAX_CHAT_BYTES).await?, place).await
            }
            (method, path @ ("/health" | "/v1/models" | SCORE_PATH | "/v1/chat/completions")) => {
                Err(ApiError::new(
                    StatusCode::METHOD_NOT_ALLOWED,
                    format!("{path} takes no {method}"),
                ))
            }
            (_, path) => Err(ApiError::new(StatusCode::NOT_FOUND, format!("there is no {path}"))),
        }
    }

    fn models(&self) -> Reply {
        reply::json(&json!({
            "object": "list",
            "data": [{
                "id": self.model_name,
                "object": "model",
                "created": self.created,
                "owned_by": "plumbline",
                "root": self.model_name,
                "parent": null,
                "max_model_len": self.limits.context,
            }],
        }))
    }

    async fn score(&self, body: Incoming) -> reply::Result<Reply> {
        let _place = admit(&self.scoring_places)?;
        let size = body.size_hint().upper().unwrap_or(u64::MAX).min(MAX_SCORE_BYTES as u64);
        let room = self.scoring_bytes.try_acquire_many(size as u32);
        let _room =
            room.map_err(|_| ApiError::unavailable("the scoring queue has no room for this body"))?;
        let body = read(body, MAX_SCORE_BYTES).await?;
        let request: ScoreRequest =
            tokio::task::spawn_blocking(move || request::parse(&body)).await??;
        self.limits.check(&request)?;
        let scores = self.worker.score(request).await?;
        Ok(tokio::task::spawn_blocking(move || reply::json(&scores)).await?)
    }
}

fn admit(places: &Arc<Semaphore>) -> reply::Result<OwnedSemaphorePermit> {
    let busy =
        |_| ApiError::unavailable(format!("the reference is busy with {MAX_REQUESTS} requests"));
    Arc::clone(places).try_acquire_owned().map_err(busy)
}

async fn read(body: Incoming, max_bytes: usize) -> reply::Result<Bytes> {
    let too_large = || {
        let message = format!("the body is larger than {} MiB", max_bytes >> 20);
        ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message)
    };
    if body.size_hint().lower() > max_bytes as u64 {
        return Err(too_large());
    }
    match tokio::time::timeout(CLIENT_TIMEOUT, Limited::new(body, max_bytes).collect()).await {
        Ok(Ok(body)) => Ok(body.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(too_large()),
        Ok(Err(error)) => Err(Error::Request(format!("cannot read the body: {error}")).into()),
        Err(_) => Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body came too slowly")),
    }
}
