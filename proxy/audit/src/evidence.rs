//! What is held against one backend.

use std::collections::VecDeque;
use std::time::{Duration, SystemTime};

use plumbline_fleet::backend::Backend;
use plumbline_verdict::{Detector, Observation};
use tokio::time::Instant;

use crate::defect_rates::DefectRates;
use crate::scoring::Flaw;

/// Probes that can be saved up, and that a confirmation may borrow.
const PROBE_BURST: f64 = 64.0;
const LONGEST_WAIT: Duration = Duration::from_secs(3600);
/// Clients can cause loops and bad samples at will, and so no more exams than this allows.
pub(crate) const SUSPICION_INTERVAL: Duration = Duration::from_secs(60);
/// How many answers are scored after a bad one.
const FOLLOW_UPS: u32 = 10;
/// How long a conviction that is not confirmed keeps a backend suspect.
const CONVICTION_LAPSE: Duration = Duration::from_secs(3600);
/// How many prompts the mean test remembers.
const RECENT_PROMPTS: usize = 256;

/// How far a probe may overdraw its backend's share.
#[derive(Clone, Copy)]
pub(crate) enum Credit {
    None,
    /// It leaves room for a confirmation.
    Half,
    Full,
}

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
    /// Answers that were looked at for defects.
    pub inspected: u64,
    pub failures: u64,
    pub takeovers: u64,
    pub prompt_checks: u64,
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
    /// The latest conviction on live samples.
    pub(crate) conviction: Option<(Reason, Instant)>,
    /// It diverges, and stays only for want of a sound peer. This is when to look for one again.
    pub(crate) awaits_peer: Option<Instant>,
    /// Something looked bad that proves nothing by itself.
    pub(crate) is_suspected: bool,
    /// An exam is due at once: a sample was bad, or what it is held to has changed.
    pub(crate) is_exam_due: bool,
    follow_ups: u32,
    followed_at: Option<Instant>,
    recent_prompts: VecDeque<u64>,
    /// Its verdict when that was last looked at, and since when it had been so.
    pub(crate) verdict: (&'static str, SystemTime),
    /// A rollout waits for the reference to grade it.
    pub(crate) is_exam_requested: bool,

    pub grade: Grade,
    /// What its latest exam found, as an incident shows it.
    pub(crate) exam: Option<serde_json::Value>,
    /// The incidents of its convictions that may yet lead to an ejection.
    pub(crate) open_incidents: Vec<String>,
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
            conviction: None,
            awaits_peer: None,
            is_suspected: false,
            is_exam_due: false,
            follow_ups: 0,
            followed_at: None,
            recent_prompts: VecDeque::new(),
            verdict: ("unverified", SystemTime::now()),
            is_exam_requested: false,
            grade: Grade::Unknown,
            exam: None,
            open_incidents: Vec::new(),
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

    pub(crate) fn spend(&mut self, probes: f64, credit: Credit) -> bool {
        let credit = match credit {
            Credit::None => 0.0,
            Credit::Half => PROBE_BURST / 2.0,
            Credit::Full => PROBE_BURST,
        };
        let is_affordable = self.probes + credit >= probes;
        if is_affordable {
            self.probes -= probes;
        }
        is_affordable
    }

    /// Adds up one sample, whose prompt has this hash. True if that convicts.
    pub(crate) fn observe(&mut self, mut observation: Observation, prompt: u64) -> bool {
        // The same prompt is rounded in the same way each time, so its luck counts once.
        if self.recent_prompts.contains(&prompt) {
            observation.mild = observation.mild.min(0.0);
        } else {
            self.recent_prompts.truncate(RECENT_PROMPTS - 1);
            self.recent_prompts.push_front(prompt);
        }
        self.detector.observe(observation)
    }

    /// After a bad sample: an exam, and the next answers are scored.
    pub(crate) fn follow_up(&mut self, exam_cost: f64) {
        if self.followed_at.is_none_or(|at| at.elapsed() >= SUSPICION_INTERVAL) {
            (self.follow_ups, self.followed_at) = (FOLLOW_UPS, Some(Instant::now()));
            self.is_exam_due |= self.ejection.is_none() && self.spend(exam_cost, Credit::Half);
        }
    }

    /// Whether its next answer is to be scored whatever chance says.
    pub(crate) fn take_follow_up(&mut self) -> bool {
        let is_due = self.follow_ups > 0;
        self.follow_ups -= u32::from(is_due);
        is_due
    }

    pub(crate) fn standing_conviction(&self) -> Option<Reason> {
        self.conviction.filter(|(_, at)| at.elapsed() < CONVICTION_LAPSE).map(|(reason, _)| reason)
    }

    /// Each failure doubles the wait, so a backend that passes probes and fails users stays out longer.
    pub(crate) fn eject_for(&mut self, backend: &Backend, reason: Reason, first_wait: Duration) {
        backend.set_only_diverges(!reason.is_garbage());
        let wait = first_wait
            .saturating_mul(2u32.saturating_pow(self.ejections))
            .min(LONGEST_WAIT.max(first_wait));
        (self.awaits_peer, self.is_exam_due) = (None, false);
        self.ejections = self.ejections.saturating_add(1);
        self.ejection = Some((reason, Instant::now() + wait));
    }

    pub(crate) fn clear(&mut self) {
        self.ejection = None;
        self.forget_samples();
    }

    pub(crate) fn forget_samples(&mut self) {
        (self.pending, self.conviction, self.awaits_peer) = (None, None, None);
        self.detector = Detector::default();
    }

    /// A restarted server is a new one, but its probes come out of the same share.
    pub(crate) fn reset(&mut self) {
        let Self { probes, convictions, verdict, .. } = *self;
        *self = Self { probes, convictions, verdict, ..Self::default() };
    }
}
