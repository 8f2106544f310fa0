//! What is held against one backend.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use plumbline_verdict::Detector;
use tokio::time::Instant;

use super::exam::Grade;
use crate::exchange::Exchange;
use crate::shadow::judge::Flaw;

/// Probes that can be saved up, and that a confirmation may borrow.
const PROBE_BURST: f64 = 64.0;
const MAX_EXHIBITS: usize = 4;
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

/// Why a backend is convicted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Charge {
    /// Its samples' scores added up.
    Divergence,
    Flaw(Flaw),
    /// Our own questions came back as garbage.
    Garbage,
}

impl Charge {
    pub fn name(self) -> &'static str {
        match self {
            Self::Divergence => "divergence",
            Self::Flaw(Flaw::NanLogprobs) => "nan_logprobs",
            Self::Flaw(Flaw::ImpossibleToken) => "impossible_token",
            Self::Flaw(Flaw::IgnoredStop) => "ignored_stop",
            Self::Garbage => "garbage",
        }
    }

    /// Whether it stands even if the reference is wrong.
    pub fn is_garbage(self) -> bool {
        matches!(self, Self::Garbage | Self::Flaw(Flaw::NanLogprobs))
    }
}

pub struct Record {
    pub detector: Detector,
    pub convictions: u64,
    /// A conviction that awaits confirmation.
    pub(super) pending: Option<Charge>,
    /// Something looked bad that proves nothing by itself.
    pub(super) is_suspected: bool,
    /// A rollout waits for the reference to grade it.
    pub(super) is_summoned: bool,
    /// The latest requests that it got wrong, for a peer to try.
    pub(super) exhibits: VecDeque<Arc<Exchange>>,
    /// A reload has removed its backend.
    is_closed: bool,
    pub grade: Grade,
    pub(super) examined_at: Option<Instant>,
    /// Whether the reference was up for its latest exam.
    pub(super) met_reference: bool,
    /// Why it is out, and when it may try again.
    pub ejection: Option<(Charge, Instant)>,
    strikes: u32,
    probes: f64,
}

impl Default for Record {
    fn default() -> Self {
        Self {
            detector: Detector::default(),
            convictions: 0,
            pending: None,
            is_suspected: false,
            is_summoned: false,
            exhibits: VecDeque::new(),
            is_closed: false,
            grade: Grade::Unknown,
            examined_at: None,
            met_reference: false,
            ejection: None,
            strikes: 0,
            probes: PROBE_BURST,
        }
    }
}

impl Record {
    /// Each request pays for a share of a probe, which keeps probes that share of the load.
    pub fn earn(&mut self, share: f64) {
        self.probes = (self.probes + share).min(PROBE_BURST);
    }

    pub(super) fn spend(&mut self, probes: f64, may_borrow: bool) -> bool {
        let is_affordable = self.probes - probes >= if may_borrow { -PROBE_BURST } else { 0.0 };
        if is_affordable {
            self.probes -= probes;
        }
        is_affordable
    }

    pub(super) fn exhibit(&mut self, exchange: &Arc<Exchange>) {
        if self.is_closed {
            return;
        }
        if self.exhibits.len() == MAX_EXHIBITS {
            self.exhibits.pop_front();
        }
        self.exhibits.push_back(Arc::clone(exchange));
    }

    /// Each failure doubles the wait, so a backend that passes probes and fails users stays out longer.
    pub(super) fn strike(&mut self, charge: Charge, first_wait: Duration) {
        let wait = first_wait
            .saturating_mul(2u32.saturating_pow(self.strikes))
            .min(LONGEST_WAIT.max(first_wait));
        self.strikes = self.strikes.saturating_add(1);
        self.ejection = Some((charge, Instant::now() + wait));
    }

    pub(super) fn acquit(&mut self) {
        (self.ejection, self.pending, self.detector) = (None, None, Detector::default());
    }

    /// A restarted server is a new one, but its probes come out of the same share.
    pub(super) fn reopen(&mut self) {
        let Self { probes, convictions, is_closed, .. } = *self;
        *self = Self { probes, convictions, is_closed, ..Self::default() };
    }

    /// Each exhibit keeps its configuration alive, and that keeps this record alive.
    pub(super) fn close(&mut self) {
        self.is_closed = true;
        self.exhibits.clear();
    }
}
