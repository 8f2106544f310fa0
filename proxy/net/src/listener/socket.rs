//! A client's socket, which gives up on a client that has stopped reading.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{
    AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, ReadBuf,
};
use tokio::time::timeout;

use super::connection_limit::Permit;
use super::intake::ConnectionState;
use super::limit;
use crate::idle_timeout::IdleTimeout;
use crate::tls::Transport;

/// How HTTP/2's preface begins. The method is reserved, so no HTTP/1.1 request begins so.
const HTTP2_METHOD: &[u8] = b"PRI ";
const SMALL_WRITE: usize = 1024;
const LINGER_SILENCE: Duration = Duration::from_secs(2);
const LINGER_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Socket {
    /// Its buffer holds only the first bytes. Any longer read goes past it.
    transport: BufReader<Transport>,
    state: Arc<ConnectionState>,
    idle: IdleTimeout,
    /// Here, so that a WebSocket keeps it after HTTP has let go of the socket.
    _permit: Option<Permit>,
}

impl Socket {
    pub fn new(transport: Transport, state: Arc<ConnectionState>, permit: Option<Permit>) -> Self {
        Self {
            transport: BufReader::with_capacity(HTTP2_METHOD.len(), transport),
            idle: IdleTimeout::new(state.limits.send_timeout),
            state,
            _permit: permit,
        }
    }

    /// Waits for the client's first bytes.
    pub async fn speaks_http2(&mut self) -> io::Result<bool> {
        Ok(self.transport.fill_buf().await? == HTTP2_METHOD)
    }

    /// Closes after a refusal. Closing on unread bytes resets the connection, and a client that
    /// sends its whole body before it reads would see that in place of the reason.
    pub async fn linger(mut self) {
        let discard = async {
            let _ = self.shutdown().await;
            let mut bytes = vec![0; 16 << 10];
            while let Ok(Ok(1..)) = timeout(LINGER_SILENCE, self.read(&mut bytes)).await {}
        };
        let _ = timeout(LINGER_TIMEOUT, discard).await;
    }

    fn send<T>(
        &mut self,
        cx: &mut Context<'_>,
        send: impl FnOnce(Pin<&mut Transport>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let poll = send(Pin::new(self.transport.get_mut()), cx);
        self.idle.watch(cx, poll).map(|sent| {
            sent.unwrap_or_else(|| {
                self.state.context.count(limit::SEND_TIMEOUT);
                Err(io::ErrorKind::TimedOut.into())
            })
        })
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let read = ready!(Pin::new(&mut self.transport).poll_read(cx, buffer));
        self.state.has_read.store(true, Relaxed);
        Poll::Ready(read)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.state.has_written.store(true, Relaxed);
        self.send(cx, |transport, cx| transport.poll_write(cx, bytes))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        // The kernel takes one small piece more cheaply than a list, and a chunk is three pieces.
        let size: usize = slices.iter().map(|slice| slice.len()).sum();
        if size <= SMALL_WRITE {
            let (mut joined, mut end) = ([0; SMALL_WRITE], 0);
            for slice in slices {
                joined[end..][..slice.len()].copy_from_slice(slice);
                end += slice.len();
            }
            return self.poll_write(cx, &joined[..size]);
        }
        self.state.has_written.store(true, Relaxed);
        self.send(cx, |transport, cx| transport.poll_write_vectored(cx, slices))
    }

    fn is_write_vectored(&self) -> bool {
        self.transport.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.send(cx, |transport, cx| transport.poll_flush(cx))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.send(cx, |transport, cx| transport.poll_shutdown(cx))
    }
}
