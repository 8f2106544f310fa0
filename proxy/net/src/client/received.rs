//! The body of a server's response.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;

use super::reusable::{Connection, Reusable};

/// Holds its connection, which can be reused from the body's end. Nothing is read unless it is
/// polled, and dropping it early aborts the request.
pub struct Received {
    body: Incoming,
    /// Declared after `body`, and so dropped after it: that lets a last empty chunk be skipped.
    checkout: Checkout,
}

struct Checkout {
    connection: Option<Connection>,
    /// `None` if the connection is not to be used again.
    reusable: Option<Arc<Reusable>>,
}

impl Received {
    pub(super) fn new(
        body: Incoming,
        connection: Connection,
        reusable: Option<Arc<Reusable>>,
    ) -> Self {
        Self { body, checkout: Checkout { connection: Some(connection), reusable } }
    }
}

impl Checkout {
    fn release(&mut self) {
        if let Some(Connection::Http1(connection)) = self.connection.take()
            && let Some(reusable) = &self.reusable
        {
            reusable.put_back(connection);
        }
    }
}

impl Drop for Checkout {
    fn drop(&mut self) {
        self.release();
    }
}

impl Body for Received {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Self { body, checkout } = self.get_mut();
        let frame = ready!(match &mut checkout.connection {
            Some(Connection::Http1(connection)) => connection.poll_frame(body, cx),
            _ => Pin::new(body).poll_frame(cx),
        });
        if frame.is_none() {
            checkout.release();
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
