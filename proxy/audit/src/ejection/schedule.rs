//! When a backend is examined: as it comes up, on a conviction or a suspicion, and to come back.

use std::sync::{Arc, Weak};
use std::time::Duration;

use plumbline_config::Mode;
use plumbline_fleet::backend::Backend;
use plumbline_fleet::health::{Condition, Event};
use tokio::time::Instant;

use super::confirmation::{confirm, examine_peers, is_pool_sound};
use super::decision::{doubts_reference, eject, fails, is_divergence_proof, peers};
use super::verdict::verdict;
use crate::baseline::Baseline;
use crate::context::{Audit, LatestAudit};
use crate::evidence::{Credit, Grade, Reason, SUSPICION_INTERVAL};
use crate::exam::{self, Exam, Length};
use crate::noise::Allowance;
use crate::reference::Reference;

/// A backend waits for its admission exam, so a slow reference is left out and asked later.
const ADMISSION_TIMEOUT: Duration = Duration::from_secs(45);
pub(super) const EXAM_TIMEOUT: Duration = Duration::from_secs(600);
const TICK: Duration = Duration::from_millis(250);

/// Why a backend that gets traffic is examined.
enum ExamReason {
    Conviction(Reason),
    Suspicion,
    /// It has had none, or none that the reference graded.
    Admission,
}

/// What a backend is judged by, and beside whom.
struct Standard {
    allowance: Allowance,
    baseline: Option<Arc<Baseline>>,
    reference: Weak<Reference>,
    peers: usize,
}

impl Standard {
    fn of(audit: &Audit, backend: &Backend) -> Self {
        Self {
            allowance: Allowance::of(&backend.config),
            baseline: audit.baseline(backend).cloned(),
            reference: Arc::downgrade(&audit.reference),
            peers: peers(audit, backend).count(),
        }
    }

    /// Has the backend judged again, if anything has changed since `before` that could matter.
    fn apply(&self, before: &Self, audit: &Audit, backend: &Backend) {
        let mut evidence = audit.evidence(backend);
        let is_new_reference = !self.reference.ptr_eq(&before.reference);
        if is_new_reference
            || self.allowance != before.allowance
            || self.baseline != before.baseline
        {
            evidence.had_reference &= !is_new_reference;
            evidence.is_exam_due |= evidence.examined_at.is_some() || evidence.conviction.is_some();
            evidence.forget_samples();
            audit.failed_requests.take(backend.id);
        } else if self.peers > before.peers {
            evidence.pending = evidence.standing_conviction();
            evidence.awaits_peer = evidence.awaits_peer.map(|_| Instant::now());
        }
    }
}

fn is_examined(audit: &Audit, backend: &Backend) -> bool {
    audit.config().mode != Mode::Bypass && !backend.config.pool
}

fn admission_length(audit: &Audit, backend: &Backend) -> Length {
    if audit.fleet().is_on_trial(backend) { Length::Full } else { Length::Brief }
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
        let grade = run_exam(audit, backend, admission_length(audit, backend), timeout).await;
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
    let mut standard = None;
    loop {
        let audit = Arc::clone(&latest.borrow());
        let Some(backend) = audit.fleet().by_id(id).cloned() else { return };
        let now = Standard::of(&audit, &backend);
        standard.iter().for_each(|before| now.apply(before, &audit, &backend));
        standard = Some(now);
        match backend.health().condition {
            _ if !is_examined(&audit, &backend) => {}
            Condition::Healthy => match next_exam(&audit, &backend) {
                Some(ExamReason::Conviction(reason)) => confirm(&audit, &backend, reason).await,
                Some(ExamReason::Suspicion) => examine(&audit, &backend, Length::Full).await,
                Some(ExamReason::Admission) => {
                    examine(&audit, &backend, admission_length(&audit, &backend)).await
                }
                None => look_for_peer(&audit, &backend).await,
            },
            Condition::Ejected => reconsider(&audit, &backend).await,
            Condition::Probing | Condition::Down => {}
        }
        // This keeps the time of its last change.
        verdict(&audit, &backend);
        drop(audit);
        tokio::time::sleep(TICK).await;
    }
}

async fn examine(audit: &Audit, backend: &Backend, length: Length) {
    let grade = run_exam(audit, backend, length, EXAM_TIMEOUT).await;
    if let Some(reason) = fails(audit, backend, grade) {
        eject(audit, backend, reason, Event::Convicted);
    }
}

/// Ejects a backend that was spared for want of a sound peer, once there is one.
async fn look_for_peer(audit: &Audit, backend: &Backend) {
    let Some(next_look) = audit.evidence(backend).awaits_peer else { return };
    let mut is_proven = is_divergence_proof(audit, backend);
    if !is_proven && next_look <= Instant::now() {
        audit.evidence(backend).awaits_peer = Some(Instant::now() + SUSPICION_INTERVAL);
        examine_peers(audit, backend).await;
        is_proven = is_pool_sound(audit, backend).await;
    }
    if is_proven && !doubts_reference(audit) && audit.evidence(backend).awaits_peer.take().is_some()
    {
        eject(audit, backend, Reason::Divergence, Event::Convicted);
    }
}

fn next_exam(audit: &Audit, backend: &Backend) -> Option<ExamReason> {
    let mut evidence = audit.evidence(backend);
    if evidence.pending.is_some() && evidence.spend(exam::COST, Credit::Full) {
        evidence.is_exam_due = false;
        return evidence.pending.take().map(ExamReason::Conviction);
    }
    if !audit.reference.is_starting() && std::mem::take(&mut evidence.is_exam_due) {
        return Some(ExamReason::Suspicion);
    }
    let is_interval_over = evidence.examined_at.is_none_or(|at| at.elapsed() > SUSPICION_INTERVAL);
    let is_exam_requested = std::mem::take(&mut evidence.is_exam_requested);
    let needs_reference = match evidence.had_reference {
        true => is_exam_requested && is_interval_over,
        false => is_exam_requested || audit.config().admission.enabled,
    };
    // It came up in `bypass`, or before admission was switched on.
    let needs_admission = audit.config().admission.enabled && evidence.examined_at.is_none();
    if needs_admission || (needs_reference && audit.reference.is_up()) {
        return Some(ExamReason::Admission);
    }
    let is_due = is_interval_over
        && std::mem::take(&mut evidence.is_suspected)
        && evidence.spend(exam::COST, Credit::None);
    is_due.then_some(ExamReason::Suspicion)
}

pub(super) async fn run_exam(
    audit: &Audit,
    backend: &Backend,
    length: Length,
    timeout: Duration,
) -> Grade {
    let had_reference = audit.reference.is_up();
    let Exam { grade, results } = exam::examine(audit, backend, length, timeout).await;
    let mut evidence = audit.evidence(backend);
    evidence.exam = Some(results);
    (evidence.grade, evidence.had_reference, evidence.examined_at) =
        (grade, had_reference, Some(Instant::now()));
    evidence.awaits_peer = None;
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
        let is_due = !audit.reference.is_starting()
            && std::mem::take(&mut audit.evidence(backend).is_exam_due);
        if Instant::now() < retry_at && !reference_has_come_up && !is_due {
            return;
        }
        let start = Instant::now();
        let grade = run_exam(audit, backend, Length::Full, EXAM_TIMEOUT).await;
        // Questions that the proxy could not send clear nobody.
        if matches!(grade, Grade::Unknown | Grade::Plausible) && backend.was_short_since(start) {
            return;
        }
        // What proved it wrong still holds, whatever has become of that peer.
        let still_diverges = grade == Grade::Diverges && !doubts_reference(audit);
        if let Some(reason) =
            fails(audit, backend, grade).or(still_diverges.then_some(Reason::Divergence))
        {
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
