//! `plumbline serve` from the outside: the real binary between a client and mock servers.
//!
//! There is a folder for each of the proxy's crates, and `server` is for the one on top. They make
//! one test binary, because linking is slow. tests/real runs real servers.

#![cfg(test)]

mod audit;
mod fleet;
mod metrics;
mod net;
mod protocol;
mod relay;
mod request;
mod server;
