//! One client's connection, from its handshake to its close.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::connection_limit::Permit;
use super::intake::{self, ConnectionState};
use super::socket::Socket;
use super::streams::Streams;
use super::watchdog::{Action, Watchdog};
use super::{GRACE, Limit, ListenerContext, Routes, limit};
use crate::lifecycle::Phase;
use crate::tls::{Acceptor, Transport};
use crate::wake_filter::WakeFilter;

/// Also the most that a connection buffers, in each direction. Twice what nginx allows a head.
const MAX_HEAD_BYTES: usize = 64 << 10;
const MAX_STREAMS: u32 = 256;
/// How far an HTTP/2 client's upload can get ahead of its reader.
const STREAM_WINDOW: u32 = 512 << 10;
/// Enough that a few uploads to a slow backend hold up no others.
const CONNECTION_WINDOW: u32 = 16 << 20;

pub(super) async fn serve(
    socket: TcpStream,
    permit: Option<Permit>,
    routes: impl Routes,
    context: Arc<ListenerContext>,
) {
    let _ = socket.set_nodelay(true);
    let tls = context.settings.acceptor().filter(|_| !context.is_admin);
    let mut phase = context.lifecycle.phase.subscribe();
    let is_leaving = context.lifecycle.is_stopping() && !context.is_admin;
    let limits = context.settings.limits();
    let state = Arc::new(ConnectionState::new(context, limits, permit.is_some(), is_leaving));

    let too_late = async {
        let _ = phase.wait_for(|&phase| phase >= state.context.closes_at()).await;
        sleep(GRACE).await;
    };
    // Each stage is boxed, so that a connection holds memory only for the one that it is in.
    let greeted = tokio::select! {
        greeted = Box::pin(greet(socket, tls, &state, permit)) => greeted,
        () = too_late => None,
    };
    match greeted {
        Some((socket, true)) => Box::pin(serve_http2(socket, &state, routes, phase)).await,
        Some((socket, false)) => Box::pin(serve_http1(socket, &state, routes, phase)).await,
        None => {}
    }
}

/// Gives the socket once the client has spoken, and whether it spoke HTTP/2.
async fn greet(
    socket: TcpStream,
    tls: Option<Acceptor>,
    state: &Arc<ConnectionState>,
    permit: Option<Permit>,
) -> Option<(Socket, bool)> {
    let transport: Transport = match tls {
        Some(tls) => (timeout(state.limits.header_timeout, tls.accept(socket)).await)
            .inspect_err(|_| state.context.count(Limit::HeaderTimeout.name()))
            .ok()?
            .inspect_err(|error| tracing::debug!(%error, "a client's TLS handshake failed"))
            .ok()?,
        None => Box::new(socket),
    };
    let mut socket = Socket::new(transport, Arc::clone(state), permit);
    let is_http2 = timeout(state.limits.idle_timeout, socket.speaks_http2()).await.ok()?.ok()?;
    Some((socket, is_http2))
}

async fn serve_http1(
    socket: Socket,
    state: &Arc<ConnectionState>,
    routes: impl Routes,
    phase: watch::Receiver<Phase>,
) {
    let service =
        service_fn(move |request| intake::answer(Arc::clone(state), routes.clone(), request));
    let mut connection = http1::Builder::new()
        .header_read_timeout(None)
        .max_buf_size(MAX_HEAD_BYTES)
        .serve_connection(TokioIo::new(socket), service)
        .with_upgrades();
    let watchdog = Watchdog::new(state, phase, false);
    let end = drive(&mut connection, watchdog, |open| open.graceful_shutdown()).await;
    let Some(mut socket) = connection.into_parts().map(|parts| parts.io.into_inner()) else {
        return;
    };
    match end {
        Ok(Ok(())) if state.has_failed.load(Relaxed) => {}
        // hyper has answered these itself.
        Ok(Err(error)) if error.is_parse_too_large() => state.context.count(limit::HEADER_SIZE),
        Ok(Err(error)) if error.is_parse() => {}
        Err(Action::HeadIsLate) => {
            state.context.count(Limit::HeaderTimeout.name());
            let json = Limit::HeaderTimeout.error(&state.limits).to_json().to_string();
            let response = format!(
                "HTTP/1.1 408 Request Timeout\r\ncontent-type: application/json\r\n\
                 content-length: {}\r\nconnection: close\r\n\r\n{json}",
                json.len()
            );
            let _ = socket.write_all(response.as_bytes()).await;
        }
        _ => return,
    }
    socket.linger().await;
}

async fn serve_http2(
    socket: Socket,
    state: &Arc<ConnectionState>,
    routes: impl Routes,
    phase: watch::Receiver<Phase>,
) {
    let service =
        service_fn(move |request| intake::answer(Arc::clone(state), routes.clone(), request));
    let mut connection = http2::Builder::new(Streams(Arc::clone(state)))
        .max_concurrent_streams(MAX_STREAMS)
        .max_header_list_size(MAX_HEAD_BYTES as u32)
        .max_send_buf_size(MAX_HEAD_BYTES)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .serve_connection(TokioIo::new(socket), service);
    let watchdog = Watchdog::new(state, phase, true);
    let _ = drive(&mut connection, watchdog, |open| open.graceful_shutdown()).await;
}

/// Polls a connection until it ends, or until the watchdog ends it.
async fn drive<C: Future + Unpin>(
    connection: &mut C,
    mut watchdog: Watchdog<'_>,
    close: impl Fn(Pin<&mut C>),
) -> Result<C::Output, Action> {
    let (own_wakes, watchdog_wakes) = (WakeFilter::new(), WakeFilter::new());
    loop {
        tokio::select! {
            biased;
            end = own_wakes.run(&mut *connection) => return Ok(end),
            action = watchdog_wakes.run(watchdog.next_action()) => match action {
                Action::Close => close(Pin::new(connection)),
                action => return Err(action),
            },
        }
    }
}
