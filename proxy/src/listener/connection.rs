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

use super::intake::{self, Link};
use super::lifecycle::Phase;
use super::seats::Seat;
use super::socket::Socket;
use super::streams::Streams;
use super::watchdog::{Order, Watchdog};
use super::{Door, GRACE, Limit, Routes, limit};
use crate::tls::{Acceptor, Transport};
use crate::wakes::Wakes;

/// Also the most that a connection buffers, in each direction. Twice what nginx allows a head.
const MAX_HEAD_BYTES: usize = 64 << 10;
const MAX_STREAMS: u32 = 256;
/// How far an HTTP/2 client's upload can get ahead of its reader.
const STREAM_WINDOW: u32 = 512 << 10;
/// Enough that a few uploads to a slow backend hold up no others.
const CONNECTION_WINDOW: u32 = 16 << 20;

pub(super) async fn serve(
    socket: TcpStream,
    seat: Option<Seat>,
    routes: impl Routes,
    door: Arc<Door>,
) {
    let _ = socket.set_nodelay(true);
    let shared = door.current.get();
    let tls = shared.tls.clone().filter(|_| !door.is_admin);
    let mut phase = shared.lifecycle.phase.subscribe();
    let is_leaving = shared.lifecycle.is_stopping() && !door.is_admin;
    let link = Arc::new(Link::new(door, shared.config.limits, seat.is_some(), is_leaving));
    // A connection may outlive many generations of the configuration.
    drop(shared);

    let too_late = async {
        let _ = phase.wait_for(|&phase| phase >= link.door.closes_at()).await;
        sleep(GRACE).await;
    };
    // Each stage is boxed, so that a connection holds memory only for the one that it is in.
    let greeted = tokio::select! {
        greeted = Box::pin(greet(socket, tls, &link, seat)) => greeted,
        () = too_late => None,
    };
    match greeted {
        Some((socket, true)) => Box::pin(serve_http2(socket, &link, routes, phase)).await,
        Some((socket, false)) => Box::pin(serve_http1(socket, &link, routes, phase)).await,
        None => {}
    }
}

/// Gives the socket once the client has spoken, and whether it spoke HTTP/2.
async fn greet(
    socket: TcpStream,
    tls: Option<Acceptor>,
    link: &Arc<Link>,
    seat: Option<Seat>,
) -> Option<(Socket, bool)> {
    let transport: Transport = match tls {
        Some(tls) => (timeout(link.limits.header_timeout, tls.accept(socket)).await)
            .inspect_err(|_| link.door.count(Limit::HeaderTimeout.name()))
            .ok()?
            .inspect_err(|error| tracing::debug!(%error, "a client's TLS handshake failed"))
            .ok()?,
        None => Box::new(socket),
    };
    let mut socket = Socket::new(transport, Arc::clone(link), seat);
    let is_http2 = timeout(link.limits.idle_timeout, socket.speaks_http2()).await.ok()?.ok()?;
    Some((socket, is_http2))
}

async fn serve_http1(
    socket: Socket,
    link: &Arc<Link>,
    routes: impl Routes,
    phase: watch::Receiver<Phase>,
) {
    let service =
        service_fn(move |request| intake::answer(Arc::clone(link), routes.clone(), request));
    let mut connection = http1::Builder::new()
        .header_read_timeout(None)
        .max_buf_size(MAX_HEAD_BYTES)
        .serve_connection(TokioIo::new(socket), service)
        .with_upgrades();
    let watchdog = Watchdog::new(link, phase, false);
    let end = drive(&mut connection, watchdog, |open| open.graceful_shutdown()).await;
    let Some(mut socket) = connection.into_parts().map(|parts| parts.io.into_inner()) else {
        return;
    };
    match end {
        Ok(Ok(())) if link.erred.load(Relaxed) => {}
        // hyper has answered these itself.
        Ok(Err(error)) if error.is_parse_too_large() => link.door.count(limit::HEADER_SIZE),
        Ok(Err(error)) if error.is_parse() => {}
        Err(Order::HeadIsLate) => {
            link.door.count(Limit::HeaderTimeout.name());
            let json = Limit::HeaderTimeout.error(&link.limits).to_json().to_string();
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
    link: &Arc<Link>,
    routes: impl Routes,
    phase: watch::Receiver<Phase>,
) {
    let service =
        service_fn(move |request| intake::answer(Arc::clone(link), routes.clone(), request));
    let mut connection = http2::Builder::new(Streams(Arc::clone(link)))
        .max_concurrent_streams(MAX_STREAMS)
        .max_header_list_size(MAX_HEAD_BYTES as u32)
        .max_send_buf_size(MAX_HEAD_BYTES)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .serve_connection(TokioIo::new(socket), service);
    let watchdog = Watchdog::new(link, phase, true);
    let _ = drive(&mut connection, watchdog, |open| open.graceful_shutdown()).await;
}

/// Polls a connection until it ends, or until the watchdog ends it.
async fn drive<C: Future + Unpin>(
    connection: &mut C,
    mut watchdog: Watchdog<'_>,
    close: impl Fn(Pin<&mut C>),
) -> Result<C::Output, Order> {
    let (own_wakes, watchdog_wakes) = (Wakes::new(), Wakes::new());
    loop {
        tokio::select! {
            biased;
            end = own_wakes.run(&mut *connection) => return Ok(end),
            order = watchdog_wakes.run(watchdog.next_order()) => match order {
                Order::Close => close(Pin::new(connection)),
                order => return Err(order),
            },
        }
    }
}
