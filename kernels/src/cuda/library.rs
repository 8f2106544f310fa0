//! Finds NVIDIA's libraries at run time. cudarc's own loader tries only the names of the CUDA
//! version that it was built for, and panics when it finds none.

use libloading::Library;

use crate::{Error, Result};

/// Declares a table of C functions that keeps its library loaded.
macro_rules! functions {
    ($(#[$doc:meta])* $table:ident { $(fn $name:ident($($argument:ty),* $(,)?) -> $result:ty;)* }) => {
        $(#[$doc])*
        #[allow(non_snake_case)]
        pub struct $table {
            $($name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl $table {
            fn resolve(library: &'static libloading::Library) -> $crate::Result<Self> {
                let missing = |error: libloading::Error| $crate::Error::Unavailable(error.to_string());
                // SAFETY: each signature is the one in NVIDIA's header, and the library is never unloaded.
                Ok(unsafe { Self { $($name: *library.get(stringify!($name)).map_err(missing)?,)* } })
            }
        }
    };
}
pub(super) use functions;

/// Loads a file from the loader's path, for good: NVIDIA's libraries don't survive being unloaded.
pub fn open(file: &str) -> Option<&'static Library> {
    // SAFETY: this runs the initializers of an NVIDIA library, which have no preconditions.
    unsafe { Library::new(file) }.ok().map(|library| &*Box::leak(Box::new(library)))
}

/// Loads the newest version of a toolkit library that a driver for `cuda_version` can run.
pub fn open_toolkit(name: &str, cuda_version: u32) -> Result<&'static Library> {
    let files: Vec<_> =
        (12..=cuda_version.min(13)).rev().map(|major| format!("lib{name}.so.{major}")).collect();
    let found = files
        .iter()
        .find_map(|file| open(file).or_else(|| open(&format!("/usr/local/cuda/lib64/{file}"))));
    found.ok_or_else(|| {
        Error::Unavailable(format!(
            "{} was not found: install CUDA's runtime libraries, or add their folder to LD_LIBRARY_PATH",
            files.join(" or ")
        ))
    })
}
