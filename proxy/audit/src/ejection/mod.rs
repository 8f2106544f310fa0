//! Decides which backends get traffic.
//!
//! ```text
//! scores ──▶ conviction ──▶ confirmation ──▶ ejection ──▶ exam, later ──▶ admission
//!            (an alert)     our own exam fails, or the same requests are clean on a peer
//! ```
//!
//! Clients write the requests that scores come from, so scores alone eject nobody. A pool is
//! never convicted: each of its answers may come from another server.
//!
//! This file takes the evidence in. `schedule` runs the exams, and `decision` acts on them.

mod confirmation;
mod decision;
mod schedule;
mod verdict;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use plumbline_fleet::backend::Backend;
use plumbline_request::exchange::KeptExchange;
use plumbline_request::observer::Part;

pub use decision::{doubts_reference, ejected_for, readmit};
pub(crate) use decision::{may_be_cleared, reference_accepts};
pub(crate) use schedule::request_exam;
pub use schedule::{admit, run_later_exams};
pub use verdict::{Verdict, verdict};

use crate::context::Audit;
use crate::evidence::{Credit, Reason};
use crate::exam;
use crate::scoring::{Assessment, WRONG_SCORE};

/// Takes in one scored part of a live exchange. True if it is wrong.
pub(crate) fn weigh(
    audit: &Audit,
    exchange: &KeptExchange,
    part: &Part,
    assessment: &Assessment,
    is_calibrated: bool,
) -> bool {
    let score = assessment.score();
    // A backend gets no blame for text that it was handed.
    let is_own = part.handed.0.is_empty() && part.handed.1.is_empty();
    let flaw = assessment.flaw(part.looped).filter(|_| is_own).map(Reason::Flaw);
    let is_wrong = flaw.is_some() || score >= WRONG_SCORE;
    if part.backend.config.pool {
        return is_wrong;
    }
    let context = assessment.answer.as_ref().map(|answer| &answer.context[..]);
    let prompt = BuildHasherDefault::<DefaultHasher>::new()
        .hash_one(context.map_err(|_| exchange.request.chat.raw("messages")));
    let mut evidence = audit.evidence(&part.backend);
    if flaw.is_some() || (is_calibrated && score >= WRONG_SCORE) {
        audit.failed_requests.keep(part.backend.id, exchange.clone(), exchange.request.size());
    }
    if is_wrong {
        evidence.follow_up(exam::COST);
    }
    let added_up = is_calibrated && evidence.observe(assessment.observation(), prompt);
    if let Some(reason) = flaw.or(added_up.then_some(Reason::Divergence)) {
        (evidence.pending, evidence.conviction) =
            (Some(reason), Some((reason, tokio::time::Instant::now())));
        drop(evidence);
        decision::convict(audit, &part.backend, reason, Some((exchange, part, assessment)));
    }
    is_wrong
}

/// Notes a loop that a backend began. Without a reference it is the only sign of a fault.
pub(crate) fn suspect(audit: &Audit, backend: &Backend) {
    if !audit.reference.is_up() && audit.config().admission.enabled {
        audit.evidence(backend).is_suspected = true;
    }
}

/// Notes a broken answer. The reference doesn't see what a server's parsers do.
pub(crate) fn suspect_parsers(audit: &Audit, backend: &Backend) {
    if audit.config().admission.enabled {
        audit.evidence(backend).is_suspected = true;
    }
}

/// False if the backend has had its share of probes.
pub(crate) fn pay_for_probes(audit: &Audit, backend: &Backend, cost: f64) -> bool {
    let is_paid = audit.evidence(backend).spend(cost, Credit::None);
    if is_paid {
        audit.metrics.probes.count([backend.name()]);
    }
    is_paid
}
