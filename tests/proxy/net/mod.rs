//! Listeners, TLS, connections to backends, and limits.

mod backend_connections;
mod headers;
mod limits;
mod slow_clients;
mod stale_connections;
mod tls;
