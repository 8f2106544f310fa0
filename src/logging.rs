//! Where log lines go, and in what form.

use std::io::{self, IsTerminal};

use tracing_subscriber::EnvFilter;

pub fn init(default: &str) {
    let filter =
        EnvFilter::try_from_env("PLUMBLINE_LOG").unwrap_or_else(|_| EnvFilter::new(default));
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .with_ansi(io::stderr().is_terminal())
        .with_writer(io::stderr)
        .init();
}
