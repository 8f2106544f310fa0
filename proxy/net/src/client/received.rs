//! The body of a server's response.

use std::collections::VecDeque;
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
    /// What [`Received::peek`] has read.
    ahead: VecDeque<Option<hyper::Result<Frame<Bytes>>>>,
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
        let checkout = Checkout { connection: Some(connection), reusable };
        Self { body, checkout, ahead: VecDeque::new() }
    }

    /// Copies about so many bytes of its start into `start`. They can still be read.
    pub async fn peek(&mut self, most: usize, start: &mut Vec<u8>) {
        while start.len() < most {
            let next = std::future::poll_fn(|cx| self.poll_socket(cx)).await;
            let piece = next.as_ref().and_then(|it| it.as_ref().ok()?.data_ref()).cloned();
            self.ahead.push_back(next);
            match piece {
                Some(piece) => start.extend_from_slice(&piece),
                None => return,
            }
        }
    }

    fn poll_socket(&mut self, cx: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Self { body, checkout, .. } = self;
        let frame = ready!(match &mut checkout.connection {
            Some(Connection::Http1(connection)) => connection.poll_frame(body, cx),
            _ => Pin::new(body).poll_frame(cx),
        });
        if frame.is_none() {
            checkout.release();
        }
        Poll::Ready(frame)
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
        let this = self.get_mut();
        this.ahead.pop_front().map_or_else(|| this.poll_socket(cx), Poll::Ready)
    }

    fn is_end_stream(&self) -> bool {
        self.ahead.is_empty() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        if self.ahead.is_empty() { self.body.size_hint() } else { SizeHint::default() }
    }
}
