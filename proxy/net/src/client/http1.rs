//! An HTTP/1.1 connection that has no task of its own: whoever waits for its response drives it.
//!
//! So a chunk goes from the backend's socket to the client's in one poll, on one thread.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::header::{CONNECTION, HOST, TE, TRANSFER_ENCODING};
use http::uri::Authority;
use http::{HeaderValue, Request, Response, StatusCode, Uri, Version};
use http_body::{Body as _, Frame};
use hyper::body::Incoming;
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper_util::rt::TokioIo;
use tower::BoxError;

use super::MAX_HEAD_BYTES;
use super::failure::{Failure, copy_of};
use super::noting::NotingReads;
use crate::body::Body;
use crate::headers;
use crate::tls::Transport;
use crate::wake_filter::WakeFilter;

pub struct Connection {
    pub authority: Authority,
    host: HeaderValue,
    sender: SendRequest<Body>,
    driver: Driver,
    wakes: WakeFilter,
    /// Whether the server has sent anything since the latest request began.
    has_read: Arc<AtomicBool>,
}

/// Empty once the connection has ended. Never locked: the mutex only makes a body `Sync`.
struct Driver(Mutex<Option<BoxFuture<'static, hyper::Result<()>>>>);

impl Driver {
    fn slot(&mut self) -> &mut Option<BoxFuture<'static, hyper::Result<()>>> {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    /// An error reaches the response or its body.
    fn drive(&mut self, cx: &mut Context<'_>) {
        self.slot().take_if(|driver| driver.as_mut().poll(cx).is_ready());
    }
}

impl Connection {
    pub async fn open(authority: &Authority, transport: Transport) -> Result<Self, BoxError> {
        let has_read = Arc::default();
        let transport = NotingReads { transport, has_read: Arc::clone(&has_read) };
        let handshake =
            Builder::new().max_buf_size(MAX_HEAD_BYTES).handshake(TokioIo::new(transport));
        let (sender, driver) = handshake.await?;
        Ok(Self {
            authority: authority.clone(),
            host: authority.as_str().try_into()?,
            sender,
            driver: Driver(Mutex::new(Some(Box::pin(driver.with_upgrades())))),
            wakes: WakeFilter::new(),
            has_read,
        })
    }

    pub async fn send(
        &mut self,
        uri: &Uri,
        mut request: Request<Body>,
    ) -> Result<Response<Incoming>, Failure> {
        // hyper consumes the request, and only a connection that has been used can be stale.
        let is_reused = self.has_read.swap(false, Ordering::Relaxed);
        let copy = is_reused.then(|| copy_of(&request)).flatten();
        *request.uri_mut() = uri.path_and_query().cloned().map(Uri::from).unwrap_or_default();
        *request.version_mut() = Version::HTTP_11;
        request.headers_mut().insert(HOST, self.host.clone());
        // It is for this hop alone, and HTTP/1.1 has to say so (RFC 9110, section 10.1.4).
        if request.headers().contains_key(TE)
            && !headers::lists(request.headers(), &CONNECTION, "te")
        {
            request.headers_mut().append(CONNECTION, HeaderValue::from_static("te"));
        }
        // Otherwise hyper drops the body of a GET.
        if !request.body().is_end_stream() && request.body().size_hint().exact().is_none() {
            request.headers_mut().insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
        let Self { sender, driver, wakes, has_read, .. } = self;
        let mut response = pin!(sender.try_send_request(request));
        let exchange = poll_fn(|cx| {
            driver.drive(cx);
            response.as_mut().poll(cx)
        });
        let response = (wakes.run(exchange).await).map_err(|error| {
            Failure::new(error, copy.filter(|_| !has_read.load(Ordering::Relaxed)))
        })?;
        // Nobody reads the body of a switch, and the driver has yet to hand the socket over.
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            driver.slot().take().map(tokio::spawn);
        }
        Ok(response)
    }

    pub fn poll_frame(
        &mut self,
        body: &mut Incoming,
        cx: &Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        self.wakes.poll(cx, |cx| {
            self.driver.drive(cx);
            Pin::new(&mut *body).poll_frame(cx)
        })
    }

    /// Whether it can carry another request, once the last response's body is read or dropped.
    pub fn settle(&mut self) -> bool {
        self.wakes.poll_detached(|cx| {
            if !self.sender.is_ready() {
                self.driver.drive(cx);
            }
        });
        self.sender.is_ready()
    }
}
