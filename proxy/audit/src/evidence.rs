//! What is held against one backend.

use std::time::Duration;

use plumbline_fleet::backend::Backend;
use plumbline_verdict::Detector;
use tokio::time::Instant;

use crate::defect_rates::DefectRates;
use crate::scoring::Flaw;

/// Probes that can be saved up, and that a confirmation may borrow.
const PROBE_BURST: f64 = 64.0;
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

/// Why a backend is convicted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reason {
    /// Its samples' scores added up.
    Divergence,
    Flaw(Flaw),
    /// Our own questions came back as garbage.
    Garbage,
    /// It broke its answers to questions that a peer gets right.
    Broken,
}

impl Reason {
    pub fn name(self) -> &'static str {
        match self {
            Self::Divergence => "divergence",
            Self::Flaw(Flaw::NanLogprobs) => "nan_logprobs",
            Self::Flaw(Flaw::ImpossibleToken) => "impossible_token",
            Self::Flaw(Flaw::IgnoredStop) => "ignored_stop",
            Self::Garbage => "garbage",
            Self::Broken => "broken",
        }
    }

    /// Whether it stands even if the reference is wrong.
    pub fn is_garbage(self) -> bool {
        matches!(self, Self::Garbage | Self::Broken | Self::Flaw(Flaw::NanLogprobs))
    }
}

/// What an exam found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Grade {
    /// The backend refused the questions, or failed on them.
    #[default]
    Unknown,
    /// The guard finds nothing wrong, and the reference scored too little of it.
    Plausible,
    /// The reference agrees with it.
    Sound,
    Diverges,
    /// NaN, or mostly loops. This rests on the backend's output alone.
    Garbage,
    /// Several answers are broken, and a peer gets those right.
    Broken,
}

impl Grade {
    pub fn name(self) -> &'static str {
        match self {
            Self::Unknown => "unknown",
            Self::Plausible => "plausible",
            Self::Sound => "sound",
            Self::Diverges => "diverges",
            Self::Garbage => "garbage",
            Self::Broken => "broken",
        }
    }
}

/// The counts that `/status` shows.
#[derive(Default)]
pub struct Counts {
    pub answers: u64,
    pub loops: u64,
    pub defects: DefectRates,
    pub failures: u64,
    pub takeovers: u64,
    pub prompt_mismatches: u64,
    pub first_token_checks: u64,
    pub first_token_mismatches: u64,
    pub last_noise: Option<f64>,
    pub answer_checks: u64,
    pub answer_mismatches: u64,
    /// The kinds of prompt mismatch that have been logged since it last came up.
    pub logged: Vec<&'static str>,
}

pub struct Evidence {
    pub detector: Detector,
    pub convictions: u64,
    /// A conviction that awaits confirmation.
    pub(crate) pending: Option<Reason>,
    /// Something looked bad that proves nothing by itself.
    pub(crate) is_suspected: bool,
    /// A rollout waits for the reference to grade it.
    pub(crate) is_exam_requested: bool,

    pub grade: Grade,
    pub(crate) examined_at: Option<Instant>,
    /// Whether the reference was up for its latest exam.
    pub(crate) had_reference: bool,
    /// Why it is out, and when it may try again.
    pub(crate) ejection: Option<(Reason, Instant)>,
    ejections: u32,
    probes: f64,
}

impl Default for Evidence {
    fn default() -> Self {
        Self {
            detector: Detector::default(),
            convictions: 0,
            pending: None,
            is_suspected: false,
            is_exam_requested: false,
            grade: Grade::Unknown,
            examined_at: None,
            had_reference: false,
            ejection: None,
            ejections: 0,
            probes: PROBE_BURST,
        }
    }
}

impl Evidence {
    /// Each request pays for a share of a probe, which keeps probes that share of the load.
    pub(crate) fn earn(&mut self, share: f64) {
        self.probes = (self.probes + share).min(PROBE_BURST);
    }

    pub(crate) fn spend(&mut self, probes: f64, may_borrow: bool) -> bool {
        let is_affordable = self.probes - probes >= if may_borrow { -PROBE_BURST } else { 0.0 };
        if is_affordable {
            self.probes -= probes;
        }
        is_affordable
    }

    /// Each failure doubles the wait, so a backend that passes probes and fails users stays out longer.
    pub(crate) fn eject_for(&mut self, backend: &Backend, reason: Reason, first_wait: Duration) {
        backend.set_only_diverges(!reason.is_garbage());
        let wait = first_wait
            .saturating_mul(2u32.saturating_pow(self.ejections))
            .min(LONGEST_WAIT.max(first_wait));
        self.ejections = self.ejections.saturating_add(1);
        self.ejection = Some((reason, Instant::now() + wait));
    }

    pub(crate) fn clear(&mut self) {
        (self.ejection, self.pending, self.detector) = (None, None, Detector::default());
    }

    /// A restarted server is a new one, but its probes come out of the same share.
    pub(crate) fn reset(&mut self) {
        let Self { probes, convictions, .. } = *self;
        *self = Self { probes, convictions, ..Self::default() };
    }
}
