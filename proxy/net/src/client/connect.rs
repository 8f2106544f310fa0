//! Opens a connection to a server: TCP, then TLS for `https`, then the HTTP that both speak.
//!
//! hyper-util's connector reports the error of one address only, which can hide a [`Shortage`] or
//! feign one.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use http::Uri;
use http::uri::Scheme;
use rustix::io::Errno;
use rustix::net::sockopt;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::error::SendError;
use super::reusable::Connection;
use super::shortage::Shortage;
use super::{http1, http2};
use crate::error::describe;
use crate::tls::{self, Offer, Transport};

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(15);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// How long one of a host's addresses is tried alone (RFC 8305, section 5).
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);
/// The kernel accepts a connection, but a handshake waits for the server's own busy thread.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Notices a host that vanished without closing its connections.
const TCP_KEEPALIVE: Duration = Duration::from_secs(15);
const KEEPALIVE_PROBES: u32 = 3;

pub async fn connect(
    uri: &Uri,
    tls: &tls::Connector,
    offer: Offer,
) -> Result<Connection, SendError> {
    let authority = uri.authority().ok_or_else(|| refused("the URL has no host"))?;
    let is_tls = uri.scheme() == Some(&Scheme::HTTPS);
    let port = authority.port_u16().unwrap_or(if is_tls { 443 } else { 80 });
    let addresses = look_up(authority.host().trim_matches(['[', ']']), port).await?;
    let socket = (timeout(CONNECT_TIMEOUT, connect_to_any(addresses)).await)
        .map_err(|_| refused("it took too long"))??;
    let transport: Transport = if is_tls {
        let config = tls.config(offer).map_err(unless_short)?;
        let handshake = tls.connect(config, authority.host(), socket);
        let stream = (timeout(HANDSHAKE_TIMEOUT, handshake).await)
            .map_err(|_| refused("the TLS handshake took too long"))?
            .map_err(|error| refused(describe(&*error)))?;
        if stream.get_ref().1.alpn_protocol() == Some(tls::HTTP2) {
            let opened = http2::Connection::open(authority, Box::new(stream)).await;
            let connection = opened.map_err(|error| refused(describe(&error)))?;
            return Ok(Connection::Http2(Arc::new(connection)));
        }
        Box::new(stream)
    } else {
        Box::new(socket)
    };
    let opened = http1::Connection::open(authority, transport).await;
    Ok(Connection::Http1(Box::new(opened.map_err(|error| refused(describe(&*error)))?)))
}

async fn look_up(host: &str, port: u16) -> Result<Vec<SocketAddr>, SendError> {
    if let Ok(address) = host.parse::<IpAddr>() {
        return Ok(vec![(address, port).into()]);
    }
    let host = host.to_owned();
    let lookup = tokio::task::spawn_blocking(move || match (&*host, port).to_socket_addrs() {
        Ok(addresses) => Ok(addresses.collect()),
        Err(error) => Err(Shortage::of(&error)
            .map_or_else(|| unless_short(error.to_string()), SendError::Exhausted)),
    });
    match timeout(LOOKUP_TIMEOUT, lookup).await {
        Ok(Ok(addresses)) => addresses,
        _ => Err(refused("the lookup of its name gave no answer")),
    }
}

/// Each address is tried once an earlier one has failed, or has been slow.
async fn connect_to_any(addresses: Vec<SocketAddr>) -> Result<TcpStream, SendError> {
    let (mut addresses, mut attempts) = (addresses.into_iter(), FuturesUnordered::new());
    let mut failure = None;
    loop {
        attempts.extend(addresses.next().map(connect_to));
        match timeout(ATTEMPT_DELAY, attempts.next()).await {
            Ok(Some(Ok(socket))) => return Ok(socket),
            // The address that could not be tried may be the one that listens.
            Ok(Some(Err(error @ SendError::Exhausted(_)))) => failure = Some(error),
            Ok(Some(Err(error))) => _ = failure.get_or_insert(error),
            Ok(None) => return Err(failure.unwrap_or_else(|| refused("its name has no address"))),
            Err(_slow) => {}
        }
    }
}

async fn connect_to(address: SocketAddr) -> Result<TcpStream, SendError> {
    let socket = TcpStream::connect(address).await.map_err(|error| match Shortage::of(&error) {
        Some(Shortage::Ports) if lacks_own_address(address) => refused(error.to_string()),
        Some(shortage) => SendError::Exhausted(shortage),
        None => refused(error.to_string()),
    })?;
    if let Err(error) = set_options(&socket) {
        tracing::debug!(%error, "cannot set a socket's options");
    }
    Ok(socket)
}

fn set_options(socket: &TcpStream) -> io::Result<()> {
    socket.set_nodelay(true)?;
    sockopt::set_socket_keepalive(socket, true)?;
    sockopt::set_tcp_keepidle(socket, TCP_KEEPALIVE)?;
    sockopt::set_tcp_keepintvl(socket, TCP_KEEPALIVE)?;
    Ok(sockopt::set_tcp_keepcnt(socket, KEEPALIVE_PROBES)?)
}

/// Where IPv6 is switched off, `::1` fails just as if no port were left. UDP tells the two apart,
/// since it has ports of its own. Nothing is sent.
fn lacks_own_address(peer: SocketAddr) -> bool {
    let any: IpAddr =
        if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let routed = UdpSocket::bind((any, 0)).and_then(|socket| socket.connect(peer));
    routed.is_err_and(|error| Errno::from_io_error(&error) == Some(Errno::ADDRNOTAVAIL))
}

fn refused(why: impl Into<String>) -> SendError {
    SendError::Refused(why.into())
}

/// For a step that reads files, and whose error doesn't say if it could open them.
fn unless_short(why: String) -> SendError {
    Shortage::at_present().map_or(SendError::Refused(why), SendError::Exhausted)
}
