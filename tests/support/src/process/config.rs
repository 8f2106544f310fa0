//! Configuration files that name mock backends.

pub const FALLBACK: &str = "role = 'fallback'";
pub const CANARY: &str = "role = 'canary'";
pub const NO_ADMISSION: &str = "admission.enabled = false\n";
/// Margins that a few dozen requests can prove, and no least time.
pub const QUICK_ROLLOUT: &str = "rollout.min_step = '0s'\n\
    rollout.margins = { loops = 0.5, errors = 0.5, length = 0.5 }\n";

/// A server that a configuration can name.
pub trait Backend {
    fn url(&self) -> String;

    /// The lines that its `[[backends]]` entry needs beside a name and a URL.
    fn entry(&self) -> &str {
        ""
    }
}

/// A `[[backends]]` entry, which ends in the lines of `more`.
pub fn backend_entry(name: &str, backend: &(impl Backend + ?Sized), more: &str) -> String {
    let (url, own) = (backend.url(), backend.entry());
    format!("\n[[backends]]\nname = '{name}'\nurl = '{url}'\n{own}\n{more}\n")
}

/// `settings`, and then backends named `a`, `b`, …, each given with the rest of its entry.
pub fn config_with_entries<B: Backend + ?Sized>(backends: &[(&B, &str)], settings: &str) -> String {
    let mut config = settings.to_owned();
    for ((backend, more), name) in backends.iter().zip('a'..) {
        config += &backend_entry(&name.to_string(), *backend, more);
    }
    config
}

/// As [`config_with_entries`]. The first backend serves, and the others are fallbacks.
pub fn config_for<B: Backend + ?Sized>(backends: &[&B], settings: &str) -> String {
    let roles = std::iter::once("").chain(std::iter::repeat(FALLBACK));
    config_with_entries(&backends.iter().copied().zip(roles).collect::<Vec<_>>(), settings)
}

/// `old` serves, and `new` is the canary. The file ends in the canary's entry.
pub fn rollout_config(old: &impl Backend, new: &impl Backend, settings: &str) -> String {
    [settings, &backend_entry("old", old, ""), &backend_entry("new", new, CANARY)].concat()
}
