//! TLS toward clients and toward servers, from PEM files that may change while the proxy runs.

mod acceptor;
mod connector;
mod files;
mod pinned;

use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use tokio::io::{AsyncRead, AsyncWrite};

pub use acceptor::Acceptor;
pub(crate) use connector::{Connector, Offer};
pub use files::unusable;

/// The protocols' names in ALPN.
pub(crate) const HTTP2: &[u8] = b"h2";
const HTTP1: &[u8] = b"http/1.1";

/// A connection's bytes, with or without TLS.
pub(crate) type Transport = Box<dyn Duplex>;

pub(crate) trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

fn provider() -> Arc<CryptoProvider> {
    #[expect(
        deprecated,
        reason = "lacks post-quantum key exchange, but builds anywhere in seconds"
    )]
    Arc::new(rustls::crypto::ring::default_provider())
}
