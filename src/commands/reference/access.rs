//! Where the reference listens, and who may use it.

use std::env;
use std::fs::File;
use std::io::{self, Read};
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use plumbline_shadow::Key;

/// No flag takes the key itself, since every user of a machine can read a command line.
pub const KEY_VARIABLE: &str = "PLUMBLINE_REFERENCE_KEY";

#[derive(clap::Args)]
pub struct AccessArgs {
    /// The address to serve on; port 0 picks a free one
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8090")]
    listen: String,
    /// A file with the bearer key that clients must send [default: the key in $PLUMBLINE_REFERENCE_KEY]
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,
    /// Listen beyond loopback even without a key
    #[arg(long)]
    allow_unauthenticated: bool,
}

impl AccessArgs {
    pub fn key(&self) -> Result<Option<Key>> {
        match (&self.key_file, env::var_os(KEY_VARIABLE)) {
            (Some(path), _) => read_key(path)
                .map(Some)
                .with_context(|| format!("cannot use the key in {}", path.display())),
            (None, Some(text)) => (text.to_string_lossy().parse().map(Some))
                .with_context(|| format!("cannot use the key in {KEY_VARIABLE}")),
            (None, None) => Ok(None),
        }
    }

    pub fn bind(&self, has_key: bool) -> Result<TcpListener> {
        let bind = || anyhow::Ok(TcpListener::bind(&self.addresses(has_key)?[..])?);
        bind().with_context(|| format!("cannot listen on {}", self.listen))
    }

    fn addresses(&self, has_key: bool) -> Result<Vec<SocketAddr>> {
        let addresses: Vec<_> = self.listen.to_socket_addrs()?.collect();
        let is_local = addresses.iter().all(|address| address.ip().to_canonical().is_loopback());
        ensure!(
            is_local || has_key || self.allow_unauthenticated,
            "other machines could use it without a key; set {KEY_VARIABLE}, or pass --key-file \
             or --allow-unauthenticated"
        );
        Ok(addresses)
    }
}

fn read_key(path: &Path) -> Result<Key> {
    Ok(io::read_to_string(File::open(path)?.take(2 * Key::MAX_BYTES as u64))?.parse()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_is_open_without_a_key_or_the_operators_word() {
        let is_allowed = |listen: &str, has_key, allow_unauthenticated| {
            let args = AccessArgs { listen: listen.into(), key_file: None, allow_unauthenticated };
            args.addresses(has_key).is_ok()
        };
        for local in ["127.0.0.1:0", "127.9.9.9:80", "[::1]:0", "[::ffff:127.0.0.1]:0"] {
            assert!(is_allowed(local, false, false), "{local}");
        }
        for open in ["0.0.0.0:0", "[::]:0", "192.0.2.1:80"] {
            assert!(!is_allowed(open, false, false), "{open}");
            assert!(is_allowed(open, true, false) && is_allowed(open, false, true), "{open}");
        }
    }
}
