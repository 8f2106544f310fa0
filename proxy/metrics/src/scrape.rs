//! Writes the page.

use prometheus::TextEncoder;

use crate::catalog::Metrics;
use crate::process;

impl Metrics {
    /// Prometheus's text format. `set_gauges` sets those that only mirror some state.
    ///
    /// The series follow the configured `backends` here and not at a reload, because a stream that
    /// outlives its backend's entry goes on counting.
    pub fn page(&self, backends: &[&str], set_gauges: impl FnOnce()) -> String {
        let _scraping = self.scraping.lock();
        self.resolved.follow(backends);
        self.families().iter().for_each(|family| family.follow(backends));
        set_gauges();
        process::measure(self);
        TextEncoder::new().encode_to_string(&self.registry.gather()).unwrap_or_default()
    }
}
