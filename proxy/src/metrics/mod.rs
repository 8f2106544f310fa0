//! What `/metrics` shows. `catalog` defines every metric, once, and docs/metrics.md follows it.
//!
//! Label values come from the configuration or from fixed lists, never from a request. Counters
//! are shown at zero before their first event, which `rate()` would otherwise miss.

mod catalog;
mod family;
#[cfg(test)]
mod manual;
mod process;
mod resolved;
mod scrape;

pub use catalog::Metrics;
pub use scrape::page;
