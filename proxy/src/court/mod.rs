//! Decides which backends get traffic.
//!
//! ```text
//! scores ──▶ conviction ──▶ confirmation ──▶ ejection ──▶ exam, later ──▶ admission
//!            (an alert)     our own exam fails, or the same requests are clean on a peer
//! ```
//!
//! Clients write the requests that scores come from, so scores alone eject nobody. A pool is
//! never on trial: each of its answers may come from another server.
//!
//! This file takes the evidence in. `hearings` holds the exams, and `sentence` acts on them.

mod confirmation;
mod exam;
mod hearings;
mod questions;
mod record;
mod sentence;

use std::sync::Arc;

pub use exam::is_degenerate;
pub use hearings::{admit, attend, summon};
pub use questions::{Question, captioned_images, questions};
pub use record::Record;
pub use sentence::{doubts_reference, ejected_for, may_be_acquitted, readmit, reference_accepts};

use crate::backend::Backend;
use crate::exchange::Exchange;
use crate::shadow::Part;
use crate::shadow::judge::Judgement;
use crate::shared::Shared;
use record::Charge;

/// From this score on a request is worth a second look.
const NOTABLE_SCORE: f64 = 0.5;

/// Takes in one judged part of a live exchange. `None` if it could not be judged.
pub fn hear(
    exchange: &Arc<Exchange>,
    part: &Part,
    judgement: Option<&Judgement>,
    is_calibrated: bool,
) {
    let Some(judgement) = judgement else { return };
    let score = judgement.score();
    // A backend gets no blame for text that it was handed.
    let is_own = part.handed.0.is_empty() && part.handed.1.is_empty();
    let flaw = judgement.flaw(part.looped).filter(|_| is_own).map(Charge::Flaw);
    if is_calibrated {
        exchange.ticket.scored(&part.backend, flaw.is_some() || score >= NOTABLE_SCORE);
    }
    if part.backend.config.pool {
        return;
    }
    let mut record = part.backend.record();
    if flaw.is_some() || (is_calibrated && score >= NOTABLE_SCORE) {
        record.exhibit(exchange);
    }
    record.is_suspected |= !is_calibrated && score >= NOTABLE_SCORE;
    let added_up = is_calibrated && record.detector.observe(score);
    let Some(charge) = flaw.or(added_up.then_some(Charge::Divergence)) else { return };
    record.pending = Some(charge);
    drop(record);
    sentence::convict(&exchange.shared, &part.backend, charge, Some((exchange, judgement)));
}

/// Notes a loop that a backend began. Without a reference it is the only sign of a fault.
pub fn suspect(shared: &Shared, backend: &Backend) {
    if !shared.shadow.reference.is_up() && shared.config.admission.enabled {
        backend.record().is_suspected = true;
    }
}

/// False if the backend has had its share of probes.
pub fn pay_for_probe(shared: &Shared, backend: &Backend) -> bool {
    let is_paid = backend.record().spend(1.0, false);
    if is_paid {
        shared.metrics.probes.count([backend.name()]);
    }
    is_paid
}
