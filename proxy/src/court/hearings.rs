//! When a backend is examined: as it comes up, on a charge or a suspicion, and to come back.

use std::time::Duration;

use plumbline_config::Mode;
use tokio::time::Instant;

use super::confirmation::confirm;
use super::exam::{self, Grade};
use super::record::Charge;
use super::sentence::{doubts_reference, eject, fails};
use crate::backend::{Backend, Condition, Event};
use crate::shared::{Current, Shared};

/// A backend waits for its admission exam, so a slow reference is left out and heard later.
const ADMISSION_PATIENCE: Duration = Duration::from_secs(45);
pub(super) const PATIENCE: Duration = Duration::from_secs(600);
/// Clients can cause loops at will, and so can cause no more exams than this allows.
const SUSPICION_INTERVAL: Duration = Duration::from_secs(60);
const TICK: Duration = Duration::from_millis(250);

/// Why a backend that gets traffic is examined.
enum Hearing {
    OnCharge(Charge),
    Routine,
}

fn holds_exams(shared: &Shared, backend: &Backend) -> bool {
    shared.config.mode != Mode::Bypass && !backend.config.pool
}

/// Examines a backend that has just come up, and lets it in or keeps it out.
pub async fn admit(shared: &Shared, backend: &Backend) {
    backend.record().reopen();
    if shared.config.admission.enabled && holds_exams(shared, backend) {
        // Nobody waits for a canary, so it isn't let in for being slow.
        let patience =
            if shared.fleet.is_on_trial(backend) { PATIENCE } else { ADMISSION_PATIENCE };
        let grade = sit(shared, backend, patience).await;
        // If the reference was too slow, it is heard in the background.
        backend.record().met_reference &= grade != Grade::Plausible;
        if let Some(charge) = fails(shared, backend, grade) {
            eject(shared, backend, charge, Event::TurnedAway);
        }
    }
    if backend.apply(Event::Admitted) {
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

/// Has the reference grade a canary, with or without admission. If it diverges, so may its peers.
pub fn summon(shared: &Shared, canary: &Backend) {
    let diverges = canary.record().grade == Grade::Diverges;
    for backend in shared.fleet.serving().filter(|_| diverges).map(|it| &**it).chain([canary]) {
        let mut record = backend.record();
        record.is_summoned = matches!(record.grade, Grade::Unknown | Grade::Plausible);
    }
}

/// Holds one backend's later exams, one at a time, until a reload removes it.
pub async fn attend(current: Current, id: usize) {
    let Some((_, mut backend)) = current.backend(id) else { return };
    loop {
        tokio::time::sleep(TICK).await;
        let Some((shared, latest)) = current.backend(id) else { break };
        backend = latest;
        match backend.health().condition {
            _ if !holds_exams(&shared, &backend) => {}
            Condition::Healthy => match next_hearing(&shared, &backend) {
                Some(Hearing::OnCharge(charge)) => confirm(&shared, &backend, charge).await,
                Some(Hearing::Routine) => {
                    let grade = sit(&shared, &backend, PATIENCE).await;
                    if let Some(charge) = fails(&shared, &backend, grade) {
                        eject(&shared, &backend, charge, Event::Convicted);
                    }
                }
                None => {}
            },
            Condition::Ejected => reconsider(&shared, &backend).await,
            Condition::Probing | Condition::Down => {}
        }
    }
    backend.record().close();
}

fn next_hearing(shared: &Shared, backend: &Backend) -> Option<Hearing> {
    let mut record = backend.record();
    if record.pending.is_some() && record.spend(exam::COST, true) {
        return record.pending.take().map(Hearing::OnCharge);
    }
    let has_rested = record.examined_at.is_none_or(|at| at.elapsed() > SUSPICION_INTERVAL);
    let is_summoned = std::mem::take(&mut record.is_summoned);
    let owes_reference = match record.met_reference {
        true => is_summoned && has_rested,
        false => is_summoned || shared.config.admission.enabled,
    };
    // It came up in `bypass`, or before admission was switched on.
    let owes_admission = shared.config.admission.enabled && record.examined_at.is_none();
    let is_due = owes_admission
        || (owes_reference && shared.shadow.reference.is_up())
        || (has_rested
            && std::mem::take(&mut record.is_suspected)
            && record.spend(exam::COST, false));
    is_due.then_some(Hearing::Routine)
}

pub(super) async fn sit(shared: &Shared, backend: &Backend, patience: Duration) -> Grade {
    let met_reference = shared.shadow.reference.is_up();
    let grade = exam::examine(shared, backend, patience).await;
    let mut record = backend.record();
    (record.grade, record.met_reference, record.examined_at) =
        (grade, met_reference, Some(Instant::now()));
    grade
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
            // The operator may have let it back in meanwhile.
            if backend.health().condition != Condition::Ejected {
                return eject(shared, backend, charge, Event::Convicted);
            }
            return backend.record().strike(charge, shared.config.admission.retry);
        }
    }
    if backend.apply(Event::Cleared) {
        let mut record = backend.record();
        record.acquit();
        tracing::info!(
            backend = backend.name(),
            grade = record.grade.name(),
            "backend is admitted again"
        );
    }
}
