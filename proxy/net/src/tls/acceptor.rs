//! TLS on the clients' listener.

use std::io;
use std::sync::Arc;

use arc_swap::ArcSwap;
use plumbline_config::{Config, ServerTls};
use rustls::ServerConfig;
use rustls::server::WebPkiClientVerifier;
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;

use super::files::{self, Files};
use super::{HTTP1, HTTP2, Transport, provider};
use crate::error::Error;

#[derive(Clone)]
pub struct Acceptor {
    settings: ServerTls,
    current: Arc<ArcSwap<ServerConfig>>,
}

impl Acceptor {
    /// Unchanged settings keep their last good certificates, whatever the files hold just now.
    pub fn of(config: &Config, before: Option<&Self>) -> Result<Option<Self>, Error> {
        let Some(settings) = &config.tls else { return Ok(None) };
        if let Some(kept) = before.filter(|kept| kept.settings == *settings) {
            return Ok(Some(kept.clone()));
        }
        let paths = [&settings.cert, &settings.key].into_iter().chain(&settings.client_ca);
        let own = settings.clone();
        let current = files::follow(paths.cloned().collect(), move |files| configure(&own, files));
        Ok(Some(Self { settings: settings.clone(), current: current.map_err(Error)? }))
    }

    pub(crate) async fn accept(&self, socket: TcpStream) -> io::Result<Transport> {
        Ok(Box::new(TlsAcceptor::from(self.current.load_full()).accept(socket).await?))
    }
}

/// Each has a session cache of its own, so no client resumes past a change of CA.
fn configure(settings: &ServerTls, files: &Files) -> Result<ServerConfig, String> {
    let clients = match &settings.client_ca {
        Some(ca) => (WebPkiClientVerifier::builder_with_provider(files.roots(ca)?, provider()))
            .build()
            .map_err(|error| format!("{}: {error}", ca.display()))?,
        None => WebPkiClientVerifier::no_client_auth(),
    };
    let mut config = (ServerConfig::builder_with_provider(provider()))
        .with_safe_default_protocol_versions()
        .map_err(|error| error.to_string())?
        .with_client_cert_verifier(clients)
        .with_cert_resolver(files.identity(&settings.cert, &settings.key)?);
    config.alpn_protocols = vec![HTTP2.into(), HTTP1.into()];
    Ok(config)
}
