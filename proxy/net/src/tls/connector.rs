//! TLS to a backend or the reference.

use std::sync::{Arc, OnceLock};

use arc_swap::ArcSwap;
use plumbline_config::ClientTls;
use rustls::ClientConfig;
use rustls::client::danger::ServerCertVerifier;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tower::BoxError;

use super::files::{self, Files};
use super::pinned::PrivateTrust;
use super::{HTTP1, HTTP2, provider};

/// Made at first use: a bare container has no trust store, and plain HTTP must still work there.
/// A failure isn't kept, since it may have been for lack of a file descriptor.
static DEFAULT: OnceLock<Configs> = OnceLock::new();

/// Which versions of HTTP a server may choose from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Offer {
    Any,
    /// For a WebSocket.
    Http1,
}

#[derive(Default)]
pub struct Connector {
    server_name: Option<ServerName<'static>>,
    current: Option<Arc<ArcSwap<Configs>>>,
}

struct Configs {
    any: Arc<ClientConfig>,
    http1: Arc<ClientConfig>,
}

impl Connector {
    pub fn new(settings: &ClientTls) -> Result<Self, String> {
        let server_name = settings.server_name.as_deref().map(name).transpose()?;
        let paths = [&settings.ca, &settings.cert, &settings.key].into_iter().flatten();
        let own = settings.clone();
        let current =
            files::follow(paths.cloned().collect(), move |files| Configs::new(&own, files))?;
        Ok(Self { server_name, current: Some(current) })
    }

    pub fn config(&self, offer: Offer) -> Result<Arc<ClientConfig>, String> {
        Ok(match (&self.current, DEFAULT.get()) {
            (Some(current), _) => current.load().offering(offer),
            (None, Some(default)) => default.offering(offer),
            (None, None) => {
                let default = Configs::new(&ClientTls::default(), &Files::default())?;
                DEFAULT.get_or_init(|| default).offering(offer)
            }
        })
    }

    pub async fn connect(
        &self,
        config: Arc<ClientConfig>,
        host: &str,
        socket: TcpStream,
    ) -> Result<TlsStream<TcpStream>, BoxError> {
        let name = self.server_name.clone().map_or_else(|| name(host), Ok)?;
        Ok(TlsConnector::from(config).connect(name, socket).await?)
    }
}

fn name(host: &str) -> Result<ServerName<'static>, String> {
    ServerName::try_from(host.trim_matches(['[', ']']).to_owned())
        .map_err(|_| format!("`{host}` is neither a DNS name nor an IP address"))
}

impl Configs {
    fn new(settings: &ClientTls, files: &Files) -> Result<Self, String> {
        let trust: Arc<dyn ServerCertVerifier> = match &settings.ca {
            Some(ca) => Arc::new(PrivateTrust::new(files, ca)?),
            None => Arc::new(
                rustls_platform_verifier::Verifier::new(provider())
                    .map_err(|error| format!("the system trusts no CA, so set tls.ca: {error}"))?,
            ),
        };
        let builder = (ClientConfig::builder_with_provider(provider()))
            .with_safe_default_protocol_versions()
            .map_err(|error| error.to_string())?
            .dangerous()
            .with_custom_certificate_verifier(trust);
        let mut http1 = match settings.cert.as_deref().zip(settings.key.as_deref()) {
            Some((cert, key)) => builder.with_client_cert_resolver(files.identity(cert, key)?),
            None => builder.with_no_client_auth(),
        };
        let mut any = http1.clone();
        any.alpn_protocols = vec![HTTP2.into(), HTTP1.into()];
        http1.alpn_protocols = vec![HTTP1.into()];
        Ok(Self { any: Arc::new(any), http1: Arc::new(http1) })
    }

    fn offering(&self, offer: Offer) -> Arc<ClientConfig> {
        Arc::clone(if offer == Offer::Any { &self.any } else { &self.http1 })
    }
}
