//! What every request reads or counts, for as long as the process lives.

use std::sync::Arc;

use plumbline_metrics::Metrics;
use plumbline_net::error::Error;
use plumbline_net::lifecycle::Lifecycle;
use plumbline_net::memory::MemoryBudget;

pub struct Process {
    pub metrics: Arc<Metrics>,
    pub lifecycle: Arc<Lifecycle>,
    pub memory: Arc<MemoryBudget>,
}

impl Process {
    pub fn new() -> Result<Self, Error> {
        let metrics = Arc::new(Metrics::new().map_err(Error::from_cause)?);
        Ok(Self { metrics, lifecycle: Arc::default(), memory: Arc::default() })
    }
}
