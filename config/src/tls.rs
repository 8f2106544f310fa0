//! Certificates, for the listener and for the servers that Plumbline calls.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

/// TLS on the clients' listener.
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

/// TLS to an `https://` server.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ClientTls {
    /// A PEM file of the authorities to trust, in place of the system's.
    pub ca: Option<PathBuf>,
    /// The certificate chain that Plumbline presents, as a PEM file.
    pub cert: Option<PathBuf>,
    /// Its private key, as a PEM file.
    pub key: Option<PathBuf>,
}
