//! Listeners, TLS, connections to backends, and limits.

mod backend_connections;
mod headers;
mod limits;
#[cfg(target_os = "linux")]
mod open_files;
mod slow_clients;
mod stale_connections;
mod tls;
