//! A request that got no response, and whether it may be sent again.

use std::error::Error as _;
use std::io;

use http::Request;
use hyper::client::conn::TrySendError;

use crate::body::Body;

pub struct Failure {
    pub error: hyper::Error,
    pub resend: Resend,
}

pub enum Resend {
    /// The server is sure to have done nothing with it.
    Unsent(Box<Request<Body>>),
    /// The connection ended before any of the response. The server may have been closing it as
    /// idle, or may have crashed on this very request.
    Unanswered(Box<Request<Body>>),
    Never,
}

impl Failure {
    /// `copy` is the request, if it was kept and nothing of its response has come.
    pub fn new(mut error: TrySendError<Request<Body>>, copy: Option<Request<Body>>) -> Self {
        let (unsent, error) = (error.take_message(), error.into_error());
        let resend = match (unsent, copy) {
            (Some(request), _) => Resend::Unsent(Box::new(request)),
            (None, Some(copy)) if is_turned_away(&error) => Resend::Unsent(Box::new(copy)),
            (None, Some(copy)) if is_disconnect(&error) => Resend::Unanswered(Box::new(copy)),
            (None, _) => Resend::Never,
        };
        Self { error, resend }
    }
}

/// The method, headers and body, if the body is at hand. Their bytes are shared, not copied.
pub fn copy_of(request: &Request<Body>) -> Option<Request<Body>> {
    let mut copy = Request::new(request.body().try_clone()?);
    *copy.method_mut() = request.method().clone();
    *copy.headers_mut() = request.headers().clone();
    Some(copy)
}

fn is_disconnect(error: &hyper::Error) -> bool {
    error.is_incomplete_message()
        || error.is_canceled()
        || error.is_closed()
        || error.source().is_some_and(|cause| cause.is::<io::Error>())
}

/// Whether an HTTP/2 server says that it did nothing with the request (RFC 9113, section 8.7).
fn is_turned_away(error: &hyper::Error) -> bool {
    let cause = error.source().and_then(|cause| cause.downcast_ref::<h2::Error>());
    cause.filter(|cause| cause.is_remote()).is_some_and(|cause| match cause.reason() {
        Some(h2::Reason::NO_ERROR) => cause.is_go_away(),
        reason => reason == Some(h2::Reason::REFUSED_STREAM),
    })
}
