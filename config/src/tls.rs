//! Certificates, for the listener and for the servers that Plumbline calls.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::BaseUrl;

/// TLS on the clients' listener. The files are read again whenever they change.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ServerTls {
    /// The certificate chain, as a PEM file.
    pub cert: PathBuf,
    /// Its private key, as a PEM file.
    pub key: PathBuf,
    /// A PEM file of the authorities that a client's certificate must come from.
    pub client_ca: Option<PathBuf>,
}

/// TLS to an `https://` server. The files are read again whenever they change.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ClientTls {
    /// A PEM file of the authorities to trust in place of the system's, or of the server's own
    /// self-signed certificate.
    pub ca: Option<PathBuf>,
    /// The certificate chain that Plumbline presents, as a PEM file.
    pub cert: Option<PathBuf>,
    /// Its private key, as a PEM file.
    pub key: Option<PathBuf>,
    /// The name that the server's certificate must have, if that isn't the URL's host.
    pub server_name: Option<String>,
}

impl ClientTls {
    /// `table` is its dotted key, and `url` the server that it is for.
    pub(crate) fn validate(&self, table: &str, url: Option<&BaseUrl>) -> Result<(), String> {
        if self.cert.is_some() != self.key.is_some() {
            return Err(format!("{table} needs both cert and key, or neither"));
        }
        match url {
            Some(url) if url.to_string().starts_with("https://") => Ok(()),
            Some(url) => Err(format!("{table} is set, but {url} would not use it: write https://")),
            None => Err(format!("{table} is set, but there is no url")),
        }
    }
}
