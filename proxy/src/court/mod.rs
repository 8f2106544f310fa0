//! Decides which backends get traffic.
//!
//! ```text
//! scores ──▶ conviction ──▶ confirmation ──▶ ejection ──▶ exam, later ──▶ admission
//!            (an alert)     our own exam fails, or the same requests are clean on a peer
//! ```
//!
//! Clients write the requests that scores come from, so scores alone eject nobody.

mod exam;
mod questions;
mod record;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use plumbline_config::Mode;
use tokio::time::Instant;

pub use exam::is_degenerate;
pub use questions::{Question, captioned_images, questions};
pub use record::Record;

use crate::backend::{Backend, State};
use crate::exchange::Exchange;
use crate::incidents::Incident;
use crate::shadow::judge::Judgement;
use crate::shadow::{self, Part};
use crate::shared::{Current, Shared};
use exam::Grade;
use record::Charge;

/// A backend waits for its admission exam, so a slow reference is left out and heard later.
const ADMISSION_PATIENCE: Duration = Duration::from_secs(45);
const PATIENCE: Duration = Duration::from_secs(600);
/// Clients can cause loops at will, and so can cause no more exams than this allows.
const SUSPICION_INTERVAL: Duration = Duration::from_secs(60);
const TICK: Duration = Duration::from_millis(250);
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
    let (score, mut record) = (judgement.score(), part.backend.record());
    // A backend gets no blame for text that it was handed.
    let is_own = part.handed.0.is_empty() && part.handed.1.is_empty();
    let flaw = judgement.flaw(part.looped).filter(|_| is_own).map(Charge::Flaw);
    if flaw.is_some() || (is_calibrated && score >= NOTABLE_SCORE) {
        record.exhibit(exchange);
    }
    record.is_suspected |= !is_calibrated && score >= NOTABLE_SCORE;
    let added_up = is_calibrated && record.detector.observe(score);
    let Some(charge) = flaw.or(added_up.then_some(Charge::Divergence)) else { return };
    record.pending = Some(charge);
    drop(record);
    convict(&exchange.shared, &part.backend, charge, Some((exchange, judgement)));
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

/// Examines a backend that has just come up, and lets it in or keeps it out.
pub async fn admit(shared: &Shared, backend: &Backend) {
    backend.record().reopen();
    if shared.config.admission.enabled && shared.config.mode != Mode::Bypass {
        let grade = sit(shared, backend, ADMISSION_PATIENCE).await;
        // If the reference was too slow, it is heard in the background.
        backend.record().met_reference &= grade != Grade::Plausible;
        if let Some(charge) = fails(shared, backend, grade) {
            eject(shared, backend, charge);
        }
    }
    if backend.move_state(State::Probing, State::Healthy) {
        let (profile, grade) = (backend.profile(), backend.record().grade.name());
        tracing::info!(
            backend = backend.name(),
            engine = profile.engine,
            takes_ids = profile.takes_ids,
            grade,
            "backend is up"
        );
    }
}

/// Holds one backend's later exams, one at a time, until a reload removes it.
pub async fn attend(current: Current, id: usize) {
    loop {
        tokio::time::sleep(TICK).await;
        let Some((shared, backend)) = current.backend(id) else { return };
        match backend.state() {
            State::Healthy => match next_hearing(&shared, &backend) {
                Some(Some(charge)) => confirm(&shared, &backend, charge).await,
                Some(None) => {
                    let grade = sit(&shared, &backend, PATIENCE).await;
                    if let Some(charge) = fails(&shared, &backend, grade) {
                        eject(&shared, &backend, charge);
                    }
                }
                None => {}
            },
            State::Ejected => reconsider(&shared, &backend).await,
            State::Probing | State::Down => {}
        }
    }
}

/// Whether a serving backend is due for an exam, and if so on which charge, if any.
fn next_hearing(shared: &Shared, backend: &Backend) -> Option<Option<Charge>> {
    let mut record = backend.record();
    if record.pending.is_some() && record.spend(exam::COST, true) {
        return Some(record.pending.take());
    }
    if shared.config.admission.enabled && !record.met_reference && shared.shadow.reference.is_up() {
        return Some(None);
    }
    let has_rested = record.examined_at.is_none_or(|at| at.elapsed() > SUSPICION_INTERVAL);
    (has_rested && std::mem::take(&mut record.is_suspected) && record.spend(exam::COST, false))
        .then_some(None)
}

async fn sit(shared: &Shared, backend: &Backend, patience: Duration) -> Grade {
    let met_reference = shared.shadow.reference.is_up();
    let grade = exam::examine(shared, backend, patience).await;
    let mut record = backend.record();
    (record.grade, record.met_reference, record.examined_at) =
        (grade, met_reference, Some(Instant::now()));
    grade
}

/// The charge on which a grade keeps a backend out. A bad grade is reported either way.
fn fails(shared: &Shared, backend: &Backend, grade: Grade) -> Option<Charge> {
    let charge = match grade {
        Grade::Garbage => Charge::Garbage,
        Grade::Diverges => Charge::Divergence,
        Grade::Unknown | Grade::Plausible | Grade::Sound => return None,
    };
    if charge == Charge::Divergence && doubts_reference(shared) {
        tracing::warn!(
            "the reference disagrees with every backend, so nobody is ejected: suspect the reference, or model.source and model.revision"
        );
        return None;
    }
    if backend.state() != State::Ejected {
        convict(shared, backend, charge, None);
    }
    (charge.is_garbage() || backend.tolerance().is_some()).then_some(charge)
}

/// Whether several backends have been compared with the reference, and all of them differ.
pub fn doubts_reference(shared: &Shared) -> bool {
    let grades = shared
        .fleet
        .all()
        .iter()
        .filter(|backend| backend.state() != State::Down)
        .map(|backend| backend.record().grade);
    let grades: Vec<Grade> =
        grades.filter(|grade| matches!(grade, Grade::Sound | Grade::Diverges)).collect();
    grades.len() > 1 && grades.iter().all(|&grade| grade == Grade::Diverges)
}

async fn confirm(shared: &Shared, backend: &Backend, charge: Charge) {
    // An undeclared backend may be quantized, and then divergence is its nature.
    if charge == Charge::Divergence && backend.tolerance().is_none() {
        return;
    }
    let grade = sit(shared, backend, PATIENCE).await;
    let peers = || {
        shared
            .fleet
            .all()
            .iter()
            .filter(|peer| peer.id != backend.id && peer.state() == State::Healthy)
    };
    if grade == Grade::Diverges {
        // Only a peer's grade can show whether it is the reference that is wrong.
        let ungraded = peers().filter(|peer| !peer.record().met_reference);
        join_all(ungraded.map(|peer| sit(shared, peer, PATIENCE))).await;
    }
    let confirmed = match grade {
        Grade::Garbage => Some(Charge::Garbage),
        Grade::Diverges if doubts_reference(shared) => fails(shared, backend, grade),
        Grade::Diverges if backend.tolerance().is_some() => Some(charge),
        _ => match peers().next() {
            Some(peer) => is_clean_on(shared, backend, peer).await.then_some(charge),
            None => None,
        },
    };
    match confirmed {
        Some(charge) => eject(shared, backend, charge),
        None => tracing::info!(
            backend = backend.name(),
            grade = grade.name(),
            "the conviction is not confirmed, so the backend stays"
        ),
    }
}

/// Whether every request that `backend` got wrong comes out right on `peer`.
async fn is_clean_on(shared: &Shared, backend: &Backend, peer: &Backend) -> bool {
    let exhibits = std::mem::take(&mut backend.record().exhibits);
    if exhibits.is_empty() || !peer.record().spend(2.0 * exhibits.len() as f64, true) {
        return false;
    }
    shared.metrics.probes.add([peer.name()], 2 * exhibits.len() as u64);
    let replays =
        join_all(exhibits.iter().map(|exchange| shadow::judge_again(exchange, peer))).await;
    let is_clean = |judgement: &Judgement| {
        judgement.answer.is_ok() && judgement.score() == 0.0 && judgement.flaw(true).is_none()
    };
    replays.iter().all(|replay| replay.as_ref().is_ok_and(is_clean))
}

/// Lets an ejected backend earn its way back, as a new one earns its way in.
async fn reconsider(shared: &Shared, backend: &Backend) {
    let Some((charge, retry_at)) = backend.record().ejection else { return };
    let is_void = !charge.is_garbage() && doubts_reference(shared);
    if !is_void {
        // The guard alone can't tell a broken server from a model that babbles.
        let has_new_witness = !backend.record().met_reference && shared.shadow.reference.is_up();
        if Instant::now() < retry_at && !has_new_witness {
            return;
        }
        let grade = sit(shared, backend, PATIENCE).await;
        if let Some(charge) = fails(shared, backend, grade) {
            return backend.record().strike(charge, shared.config.admission.retry);
        }
    }
    if backend.move_state(State::Ejected, State::Healthy) {
        let mut record = backend.record();
        (record.ejection, record.pending, record.detector) = (None, None, Default::default());
        tracing::info!(
            backend = backend.name(),
            grade = record.grade.name(),
            "backend is admitted again"
        );
    }
}

fn convict(
    shared: &Shared,
    backend: &Backend,
    charge: Charge,
    evidence: Option<(&Arc<Exchange>, &Judgement)>,
) {
    shared.metrics.convictions.count([backend.name(), charge.name()]);
    backend.record().convictions += 1;
    let hint = match charge == Charge::Divergence && backend.tolerance().is_none() {
        true => "; it can be ejected for this once its `precision` or `tolerance` is set",
        false => "",
    };
    tracing::warn!(
        request_id = evidence.map(|(exchange, _)| &exchange.id),
        backend = backend.name(),
        reason = charge.name(),
        engine = backend.profile().engine,
        model_revision = shared.model_revision(),
        "backend convicted{hint}"
    );
    let incident = Incident::new(shared, "conviction", charge.name(), backend);
    shared.incidents.file(
        shared,
        match evidence {
            Some((exchange, judgement)) => incident.about(exchange).with_scores(judgement),
            None => incident,
        },
    );
}

fn eject(shared: &Shared, backend: &Backend, charge: Charge) {
    let may_eject = shared.config.mode == Mode::Guard
        && (shared.config.shadow.eject || backend.state() == State::Probing);
    shared.metrics.ejections.count([
        backend.name(),
        charge.name(),
        if may_eject { "ejected" } else { "observed" },
    ]);
    if !may_eject {
        return;
    }
    backend.record().strike(charge, shared.config.admission.retry);
    if backend.move_state(State::Healthy, State::Ejected)
        || backend.move_state(State::Probing, State::Ejected)
    {
        tracing::warn!(
            backend = backend.name(),
            reason = charge.name(),
            "backend ejected: it gets requests only if no other can"
        );
    }
}
