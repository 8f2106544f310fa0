//! An HTTP/2 connection, which many requests share.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use http::header::HOST;
use http::uri::Authority;
use http::{Request, Response, Uri, Version};
use http_body::Body as _;
use hyper::body::Incoming;
use hyper::client::conn::http2::{self, Builder, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;

use super::MAX_HEAD_BYTES;
use super::failure::{Failure, Resend, copy_of};
use crate::body::Body;
use crate::tls::Transport;

/// Bounds what one broken connection takes with it.
const MAX_STREAMS: usize = 100;
/// nginx ends a connection after a thousand, and a relayed body that meets that can't be sent again.
const MAX_REQUESTS: usize = 900;
/// How far a backend can get ahead of a slow client.
const STREAM_WINDOW: u32 = 128 << 10;
/// Never reached, so that a slow client holds up no stream but its own.
const CONNECTION_WINDOW: u32 = 1 << 30;

pub struct Connection {
    pub authority: Authority,
    sender: SendRequest<Body>,
    requests: AtomicUsize,
    /// Polled by a task of its own. Only it knows how many streams the server allows.
    driver: Arc<Mutex<http2::Connection<TokioIo<Transport>, Body, TokioExecutor>>>,
}

impl Connection {
    pub async fn open(authority: &Authority, transport: Transport) -> hyper::Result<Self> {
        let handshake = Builder::new(TokioExecutor::new())
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .initial_max_send_streams(1)
            .max_header_list_size(MAX_HEAD_BYTES as u32)
            .handshake(TokioIo::new(transport));
        let (sender, driver) = handshake.await?;
        let driver = Arc::new(Mutex::new(driver));
        let driven = Arc::clone(&driver);
        tokio::spawn(poll_fn(move |cx| Pin::new(&mut *driven.lock()).poll(cx)));
        Ok(Self { authority: authority.clone(), sender, requests: 0.into(), driver })
    }

    /// A request past the server's limit would wait until some other answer had ended.
    pub fn max_streams(&self) -> usize {
        self.driver.lock().current_max_send_streams().min(MAX_STREAMS)
    }

    /// Whether it takes no more requests.
    pub fn is_spent(&self) -> bool {
        self.sender.is_closed() || self.requests.load(Relaxed) >= MAX_REQUESTS
    }

    pub async fn send(
        &self,
        uri: &Uri,
        mut request: Request<Body>,
    ) -> Result<Response<Incoming>, Failure> {
        self.requests.fetch_add(1, Relaxed);
        *request.uri_mut() = uri.clone();
        *request.version_mut() = Version::HTTP_2;
        request.headers_mut().remove(HOST);
        let is_harmless_without_body =
            !request.body().is_end_stream() || request.method().is_idempotent();
        let copy = copy_of(&request);
        self.sender.clone().try_send_request(request).await.map_err(|error| {
            match Failure::new(error, copy) {
                // hyper cancels a request whose stream is still opening, before any of its body is
                // sent.
                Failure { error, resend: Resend::Unanswered(request) }
                    if error.is_canceled() && is_harmless_without_body =>
                {
                    Failure { error, resend: Resend::Unsent(request) }
                }
                failure => failure,
            }
        })
    }
}
