//! Opens a connection to a server: TCP, then TLS for `https`, then the HTTP that both speak.

use std::sync::Arc;
use std::time::Duration;

use http::Uri;
use http::uri::Scheme;
use hyper_util::client::legacy::connect::HttpConnector;
use tower::{BoxError, ServiceExt};

use super::reusable::Connection;
use super::{http1, http2};
use crate::tls::{self, Offer, Transport};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// The kernel accepts a connection, but a handshake waits for the server's own busy thread.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Notices a host that vanished without closing its connections.
const TCP_KEEPALIVE: Duration = Duration::from_secs(15);

pub struct Connector {
    tcp: HttpConnector,
    tls: tls::Connector,
}

impl Connector {
    pub fn new(tls: tls::Connector) -> Self {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        tcp.set_keepalive(Some(TCP_KEEPALIVE));
        tcp.set_keepalive_interval(Some(TCP_KEEPALIVE));
        tcp.set_keepalive_retries(Some(3));
        Self { tcp, tls }
    }

    pub async fn connect(&self, uri: &Uri, offer: Offer) -> Result<Connection, BoxError> {
        let authority = uri.authority().ok_or("the URL has no host")?;
        let socket = self.tcp.clone().oneshot(uri.clone()).await?.into_inner();
        let transport: Transport = if uri.scheme() == Some(&Scheme::HTTPS) {
            let handshake = self.tls.connect(authority.host(), socket, offer);
            let stream = (tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake).await)
                .map_err(|_| "the TLS handshake took too long")??;
            if stream.get_ref().1.alpn_protocol() == Some(tls::HTTP2) {
                let connection = http2::Connection::open(authority, Box::new(stream)).await?;
                return Ok(Connection::Http2(Arc::new(connection)));
            }
            Box::new(stream)
        } else {
            Box::new(socket)
        };
        Ok(Connection::Http1(Box::new(http1::Connection::open(authority, transport).await?)))
    }
}
