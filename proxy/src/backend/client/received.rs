//! The body of a server's response.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;

use super::pool::{Connection, Pool};

/// Holds its connection, which goes back to the pool at the body's end. Nothing is read unless it
/// is polled, and dropping it early aborts the request.
pub struct Received {
    body: Incoming,
    /// Declared after `body`, and so dropped after it: that lets a last empty chunk be skipped.
    hold: Hold,
}

struct Hold {
    connection: Option<Connection>,
    /// `None` if the connection is not to be used again.
    pool: Option<Arc<Pool>>,
}

impl Received {
    pub(super) fn new(body: Incoming, connection: Connection, pool: Option<Arc<Pool>>) -> Self {
        Self { body, hold: Hold { connection: Some(connection), pool } }
    }
}

impl Hold {
    fn release(&mut self) {
        if let Some(Connection::Http1(connection)) = self.connection.take()
            && let Some(pool) = &self.pool
        {
            pool.put_back(connection);
        }
    }
}

impl Drop for Hold {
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
        let Self { body, hold } = self.get_mut();
        let frame = ready!(match &mut hold.connection {
            Some(Connection::Http1(connection)) => connection.poll_frame(body, cx),
            _ => Pin::new(body).poll_frame(cx),
        });
        if frame.is_none() {
            hold.release();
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
