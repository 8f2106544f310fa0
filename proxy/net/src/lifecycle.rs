//! How far a shutdown has come.

use tokio::sync::watch;

use crate::flag::Flag;

/// How a proxy is asked to stop. Either way, open requests get time to finish.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stop {
    /// Accept nothing more, as for a person at a terminal.
    Now,
    /// Fail readiness first, and go on accepting until the load balancers have noticed.
    AfterNotice,
}

/// A process goes through these in order.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    #[default]
    Serving,
    /// Not ready, and asking clients to reconnect, but still taking their requests.
    Leaving,
    /// Finishing what is open.
    Draining,
    /// Only the admin listener's last responses are left.
    Drained,
}

#[derive(Default)]
pub struct Lifecycle {
    pub(crate) phase: watch::Sender<Phase>,
    /// Set when `shutdown.timeout` has passed, a moment before open connections are cut.
    pub out_of_time: Flag,
}

impl Lifecycle {
    pub fn is_stopping(&self) -> bool {
        *self.phase.borrow() != Phase::Serving
    }

    /// Completes when a shutdown has finished or cut the clients' last request.
    pub async fn drained(&self) {
        let _ = self.phase.subscribe().wait_for(|&phase| phase == Phase::Drained).await;
    }
}
