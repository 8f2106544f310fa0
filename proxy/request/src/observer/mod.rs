//! How the relay tells of an answer, without knowing who listens.

mod generated;

use std::sync::Arc;

use plumbline_fleet::backend::Backend;
use plumbline_protocol::defect::DefectKind;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use generated::{Generated, Part};

use crate::exchange::Exchange;
use crate::fault::Cause;

/// Hears of one answer. No call may wait.
pub trait Observer: Send + Sync {
    /// Whether [`Report::parts`] should hold what each backend generated.
    fn wants_text(&self) -> bool;

    fn backend_failed(&self, backend: &Backend);

    /// For a loop that `backend` began by itself.
    fn backend_looped(&self, backend: &Backend);

    /// For each answer of `backend` that was checked to its end, or until it was found broken.
    fn inspected(&self, backend: &Backend, inspection: Inspection);

    /// Whether nearly all answers of `backend` have this defect, so that it is no use asking it.
    fn is_systematic(&self, backend: &Backend, kind: DefectKind) -> bool;

    fn took_over(&self, backend: &Backend);

    /// Called once, last.
    fn concluded(&self, report: Report<'_>);
}

/// What the checks made of one answer.
#[derive(Clone, Copy)]
pub struct Inspection {
    pub defect: Option<DefectKind>,
    pub has_calls: bool,
    /// JSON was asked for.
    pub has_format: bool,
}

/// How an answer ended.
pub struct Report<'a> {
    pub exchange: &'a Arc<Exchange>,
    pub outcome: Outcome,
    /// The backend that the request was first meant for.
    pub first_tried: &'a Arc<Backend>,
    /// `None` if it was refused or abandoned before anything was seen.
    pub first_attempt: Option<FirstAttempt>,
    /// The backend that was tried first had no room for the request.
    pub was_busy: bool,
    /// The backend that began the answer.
    pub origin: &'a Arc<Backend>,
    /// Why it was last rescued.
    pub rescued: Option<Cause>,
    /// The alarms and the hand-overs.
    pub events: Vec<Value>,
    /// What each backend generated, the origin first.
    pub parts: Vec<Part>,
    /// As the origin counted them.
    pub prompt_tokens: Option<u64>,
    /// Of the backend that was tried first.
    pub times: Times,
    /// `None` if nothing went wrong, or only a backend was down.
    pub finding: Option<Finding>,
}

/// In seconds.
#[derive(Clone, Copy, Default)]
pub struct Times {
    /// Until the first text of a stream, or the end of any other answer.
    pub first_token: Option<f64>,
    /// The mean for each later token of a stream.
    pub between_tokens: Option<f64>,
}

/// What went wrong with an answer, and what came of it.
pub struct Finding {
    /// `rescue` if it was moved, steered or ended, and else `loop`, `broken` or `failure`.
    pub kind: &'static str,
    /// A rescue's cause, or which kind of loop, defect or failure it was.
    pub reason: &'static str,
    pub decision: Decision,
    /// The id that the backend gave the answer.
    pub completion_id: Option<String>,
    /// What the client got, if the plan keeps requests.
    pub delivered: Option<Generated>,
}

/// What was done, or what `mode = "guard"` would have done.
#[derive(Clone, Serialize, Deserialize)]
pub struct Decision {
    pub action: String,
    pub reason: String,
    /// False if it was only observed.
    pub taken: bool,
}

impl Decision {
    pub fn new(action: &str, reason: impl Into<String>, taken: bool) -> Self {
        Self { action: action.to_owned(), reason: reason.into(), taken }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The client got an answer that ran to its end.
    Complete,
    /// The guard ended it.
    Ended,
    /// It broke off, and the client was told.
    Failed,
    /// The backend's 4xx, or anything else that isn't an answer, was relayed.
    Refused,
    /// The client left.
    Abandoned,
}

impl Outcome {
    pub fn name(self, is_rescued: bool) -> &'static str {
        match self {
            Self::Complete if is_rescued => "rescued",
            Self::Complete => "complete",
            Self::Ended => "ended",
            Self::Failed => "failed",
            Self::Refused => "refused",
            Self::Abandoned => "abandoned",
        }
    }
}

/// What one backend made of a request, before any rescue.
#[derive(Clone, Copy, Default)]
pub struct FirstAttempt {
    pub looped: bool,
    pub failed: bool,
    pub is_broken: bool,
    pub hit_length: bool,
}

impl FirstAttempt {
    /// The worst that happened.
    pub fn name(self) -> &'static str {
        match self {
            Self { looped: true, .. } => "loop",
            Self { failed: true, .. } => "error",
            Self { is_broken: true, .. } => "broken",
            Self { hit_length: true, .. } => "length",
            _ => "ok",
        }
    }
}
