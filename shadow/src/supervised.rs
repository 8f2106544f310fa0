//! Living as `serve`'s child.

use std::{fs, io, process, thread};

use crate::{Error, Result};

const NICENESS: i32 = 10;

/// Gives way to the proxy and its backend, and exits when stdin closes, even in mid-download.
///
/// Call it before any other thread starts: on Linux only later threads inherit the priority.
pub fn follow_supervisor() -> Result<()> {
    if let Err(error) = rustix::process::nice(NICENESS) {
        tracing::warn!("cannot lower the reference's priority: {error}");
    }
    // If memory runs out, this process should be the one to go. Only Linux has the file.
    let _ = fs::write("/proc/self/oom_score_adj", "1000");
    let watch = || {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        process::exit(0)
    };
    thread::Builder::new().name("stdin".into()).spawn(watch).map_err(Error::Server)?;
    Ok(())
}
