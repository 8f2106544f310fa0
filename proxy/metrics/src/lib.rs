//! What `/metrics` shows. `catalog` defines every metric, once, and docs/metrics.md follows it.
//!
//! Label values come from the configuration or from fixed lists, never from a request. Counters
//! are shown at zero before their first event, which `rate()` would otherwise miss.

#![expect(missing_docs, reason = "only the proxy's own crates use it")]

mod catalog;
mod family;
#[cfg(test)]
mod manual;
mod process;

mod scrape;

pub use catalog::Metrics;
