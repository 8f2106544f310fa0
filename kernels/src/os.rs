//! What the reference needs of the operating system that has no safe interface.

#![expect(unsafe_code)]

use std::fs::File;
use std::io;
use std::sync::Arc;

use memmap2::Mmap;

use crate::Storage;

/// Maps a file of weights, for [`Tensor`](crate::Tensor)s to use in place.
pub fn map_weights(file: &File) -> io::Result<Storage> {
    // SAFETY: the map is read-only, and any bytes are valid weights. Only another process rewriting
    // the file in place could change them; downloads and editors replace a file instead.
    Ok(Arc::new(unsafe { Mmap::map(file) }?))
}

/// Has this thread, and those that it starts, give up their core at once to any other that wakes.
///
/// Only Linux has such a class. Elsewhere this does nothing.
pub fn run_when_idle() -> io::Result<()> {
    #[cfg(target_os = "linux")]
    // SAFETY: zeros are the only valid parameters of this class, and the call only reads them.
    unsafe {
        // musl doesn't implement `sched_setscheduler`, but has this.
        match libc::pthread_setschedparam(
            libc::pthread_self(),
            libc::SCHED_IDLE,
            &std::mem::zeroed(),
        ) {
            0 => {}
            code => return Err(io::Error::from_raw_os_error(code)),
        }
    }
    Ok(())
}
