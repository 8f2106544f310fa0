//! When a backend is examined: as it comes up, on a conviction or a suspicion, and to come back.

use std::sync::Arc;
use std::time::Duration;

use plumbline_config::Mode;
use plumbline_fleet::backend::Backend;
use plumbline_fleet::health::{Condition, Event};
use tokio::time::Instant;

use super::confirmation::confirm;
use super::decision::{doubts_reference, eject, fails};
use crate::context::{Audit, LatestAudit};
use crate::evidence::{Grade, Reason};
use crate::exam;

/// A backend waits for its admission exam, so a slow reference is left out and asked later.
const ADMISSION_TIMEOUT: Duration = Duration::from_secs(45);
pub(super) const EXAM_TIMEOUT: Duration = Duration::from_secs(600);
/// Clients can cause loops at will, and so can cause no more exams than this allows.
const SUSPICION_INTERVAL: Duration = Duration::from_secs(60);
const TICK: Duration = Duration::from_millis(250);

/// Why a backend that gets traffic is examined.
enum ExamReason {
    Conviction(Reason),
    Routine,
}

fn is_examined(audit: &Audit, backend: &Backend) -> bool {
    audit.config().mode != Mode::Bypass && !backend.config.pool
}

/// Examines a backend that has just come up, and lets it in or keeps it out.
pub async fn admit(audit: &Audit, backend: &Backend) {
    audit.evidence(backend).reset();
    audit.counts(backend).defects.forget_latest();
    audit.failed_requests.take(backend.id);
    if audit.config().admission.enabled && is_examined(audit, backend) {
        // Nobody waits for a canary, so it isn't let in for being slow.
        let timeout =
            if audit.fleet().is_on_trial(backend) { EXAM_TIMEOUT } else { ADMISSION_TIMEOUT };
        let grade = run_exam(audit, backend, timeout).await;
        // If the reference was too slow, the exam is repeated in the background.
        audit.evidence(backend).had_reference &= grade != Grade::Plausible;
        if let Some(reason) = fails(audit, backend, grade) {
            eject(audit, backend, reason, Event::Rejected);
        }
    }
    if backend.apply(Event::Admitted) {
        let (profile, grade) = (backend.profile(), audit.evidence(backend).grade.name());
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
pub fn request_exam(audit: &Audit, canary: &Backend) {
    let diverges = audit.evidence(canary).grade == Grade::Diverges;
    for backend in audit.fleet().serving().filter(|_| diverges).map(|it| &**it).chain([canary]) {
        let mut evidence = audit.evidence(backend);
        evidence.is_exam_requested = matches!(evidence.grade, Grade::Unknown | Grade::Plausible);
    }
}

/// Runs one backend's later exams, one at a time, until a reload removes it.
pub async fn run_later_exams(latest: LatestAudit, id: usize) {
    loop {
        tokio::time::sleep(TICK).await;
        let audit = Arc::clone(&latest.borrow());
        let Some(backend) = audit.fleet().by_id(id).cloned() else { return };
        match backend.health().condition {
            _ if !is_examined(&audit, &backend) => {}
            Condition::Healthy => match next_exam(&audit, &backend) {
                Some(ExamReason::Conviction(reason)) => confirm(&audit, &backend, reason).await,
                Some(ExamReason::Routine) => {
                    let grade = run_exam(&audit, &backend, EXAM_TIMEOUT).await;
                    if let Some(reason) = fails(&audit, &backend, grade) {
                        eject(&audit, &backend, reason, Event::Convicted);
                    }
                }
                None => {}
            },
            Condition::Ejected => reconsider(&audit, &backend).await,
            Condition::Probing | Condition::Down => {}
        }
    }
}

fn next_exam(audit: &Audit, backend: &Backend) -> Option<ExamReason> {
    let mut evidence = audit.evidence(backend);
    if evidence.pending.is_some() && evidence.spend(exam::COST, true) {
        return evidence.pending.take().map(ExamReason::Conviction);
    }
    let is_interval_over = evidence.examined_at.is_none_or(|at| at.elapsed() > SUSPICION_INTERVAL);
    let is_exam_requested = std::mem::take(&mut evidence.is_exam_requested);
    let needs_reference = match evidence.had_reference {
        true => is_exam_requested && is_interval_over,
        false => is_exam_requested || audit.config().admission.enabled,
    };
    // It came up in `bypass`, or before admission was switched on.
    let needs_admission = audit.config().admission.enabled && evidence.examined_at.is_none();
    let is_due = needs_admission
        || (needs_reference && audit.reference.is_up())
        || (is_interval_over
            && std::mem::take(&mut evidence.is_suspected)
            && evidence.spend(exam::COST, false));
    is_due.then_some(ExamReason::Routine)
}

pub(super) async fn run_exam(audit: &Audit, backend: &Backend, timeout: Duration) -> Grade {
    let had_reference = audit.reference.is_up();
    let grade = exam::examine(audit, backend, timeout).await;
    let mut evidence = audit.evidence(backend);
    (evidence.grade, evidence.had_reference, evidence.examined_at) =
        (grade, had_reference, Some(Instant::now()));
    grade
}

/// Lets an ejected backend earn its way back, as a new one earns its way in.
async fn reconsider(audit: &Audit, backend: &Backend) {
    let Some((reason, retry_at)) = audit.evidence(backend).ejection else { return };
    let is_void = !reason.is_garbage() && doubts_reference(audit);
    if !is_void {
        // The guard alone can't tell a broken server from a model that babbles.
        let reference_has_come_up =
            !audit.evidence(backend).had_reference && audit.reference.is_up();
        if Instant::now() < retry_at && !reference_has_come_up {
            return;
        }
        let start = Instant::now();
        let grade = run_exam(audit, backend, EXAM_TIMEOUT).await;
        // Questions that the proxy could not send clear nobody.
        if matches!(grade, Grade::Unknown | Grade::Plausible) && backend.was_short_since(start) {
            return;
        }
        if let Some(reason) = fails(audit, backend, grade) {
            // The operator may have let it back in meanwhile.
            if backend.health().condition != Condition::Ejected {
                return eject(audit, backend, reason, Event::Convicted);
            }
            return audit.evidence(backend).eject_for(
                backend,
                reason,
                audit.config().admission.retry,
            );
        }
    }
    if backend.apply(Event::Cleared) {
        let mut evidence = audit.evidence(backend);
        evidence.clear();
        audit.failed_requests.take(backend.id);
        tracing::info!(
            backend = backend.name(),
            grade = evidence.grade.name(),
            "backend is admitted again"
        );
    }
}
