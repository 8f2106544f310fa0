//! TLS, HTTP/2, limits and shutdown.

mod connections;
mod hops;
mod limits;
mod rig;
mod secrets;
mod shutdown;
mod slow_clients;
mod soak;
mod tls;
