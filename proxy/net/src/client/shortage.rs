//! This machine's own lack of files, ports or memory, which is never a server's fault.

use std::io;
use std::time::Duration;

use parking_lot::RwLock;
use rustix::io::Errno;
use tokio::net::TcpSocket;
use tokio::time::Instant;

/// Enough for a lookup's files and sockets at once.
const SPARE_FILES: usize = 4;
/// Files may have come free again by the time that a failure is looked into.
const RECENT: Duration = Duration::from_secs(1);

static LACKED_FILES: LastShortage = LastShortage::new();

/// What the proxy has run out of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Shortage {
    #[error("open files (ulimit -n)")]
    Files,
    #[error("local ports")]
    Ports,
    #[error("memory for sockets")]
    Memory,
}

impl Shortage {
    pub(crate) fn of(error: &io::Error) -> Option<Self> {
        match Errno::from_io_error(error)? {
            Errno::MFILE | Errno::NFILE => {
                LACKED_FILES.note(Self::Files);
                Some(Self::Files)
            }
            Errno::ADDRNOTAVAIL => Some(Self::Ports),
            Errno::NOBUFS | Errno::NOMEM => Some(Self::Memory),
            _ => None,
        }
    }

    /// For a failure that hides its cause. A resolver that can't open its files says that the name
    /// is unknown.
    pub(super) fn at_present() -> Option<Self> {
        let spare: io::Result<Vec<_>> = (0..SPARE_FILES).map(|_| TcpSocket::new_v4()).collect();
        let is_recent = LACKED_FILES.get().is_some_and(|(_, at)| at.elapsed() < RECENT);
        spare.err().and_then(|error| Self::of(&error)).or(is_recent.then_some(Self::Files))
    }
}

/// The latest shortage, and when it was met.
pub struct LastShortage(RwLock<Option<(Shortage, Instant)>>);

impl LastShortage {
    pub const fn new() -> Self {
        Self(RwLock::new(None))
    }

    pub fn note(&self, shortage: Shortage) {
        *self.0.write() = Some((shortage, Instant::now()));
    }

    pub fn get(&self) -> Option<(Shortage, Instant)> {
        *self.0.read()
    }

    pub fn since(&self, start: Instant) -> Option<Shortage> {
        self.get().filter(|&(_, at)| at >= start).map(|(shortage, _)| shortage)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_this_machine_lacks_is_a_shortage() {
        for (errno, shortage) in [
            (Errno::MFILE, Some(Shortage::Files)),
            (Errno::NFILE, Some(Shortage::Files)),
            (Errno::ADDRNOTAVAIL, Some(Shortage::Ports)),
            (Errno::NOBUFS, Some(Shortage::Memory)),
            (Errno::CONNREFUSED, None),
            (Errno::HOSTUNREACH, None),
        ] {
            assert_eq!(Shortage::of(&errno.into()), shortage);
        }
    }
}
