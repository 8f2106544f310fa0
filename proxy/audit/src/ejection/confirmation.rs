//! Confirms a conviction: our own exam, or a peer that gets the requests right.

use futures_util::future::join_all;
use plumbline_fleet::backend::Backend;
use plumbline_fleet::health::Event;
use plumbline_request::exchange::Exchange;
use plumbline_request::observer::Decision;

use super::decision::{
    NO_PROOF, doubts_reference, eject, fails, is_divergence_proof, note_decision, peers,
};
use super::schedule::{EXAM_TIMEOUT, run_exam};
use crate::context::Audit;
use crate::evidence::{Credit, Grade, Reason};
use crate::exam::{self, Length};
use crate::recheck;
use crate::scoring::Assessment;

pub(super) async fn confirm(audit: &Audit, backend: &Backend, reason: Reason) {
    let grade = run_exam(audit, backend, Length::Full, EXAM_TIMEOUT).await;
    if grade == Grade::Diverges {
        examine_peers(audit, backend).await;
    }
    let confirmed = match grade {
        Grade::Garbage => Some(Reason::Garbage),
        Grade::Broken => Some(Reason::Broken),
        Grade::Diverges if doubts_reference(audit) => fails(audit, backend, grade),
        Grade::Diverges if is_divergence_proof(audit, backend) => Some(reason),
        _ => is_clean_on_peers(audit, backend).await.then_some(reason),
    };
    match confirmed {
        Some(reason) => eject(audit, backend, reason, Event::Convicted),
        None => {
            audit.evidence(backend).awaits_peer =
                (grade == Grade::Diverges).then(tokio::time::Instant::now);
            let why = if grade == Grade::Diverges {
                NO_PROOF
            } else {
                "Neither an exam nor a peer confirmed it."
            };
            note_decision(audit, backend, Decision::new("keep", why, true));
            tracing::info!(
                backend = backend.name(),
                grade = grade.name(),
                "the conviction is not confirmed, so the backend stays"
            );
        }
    }
}

/// Only a peer's grade can show whether it is the reference that is wrong.
pub(super) async fn examine_peers(audit: &Audit, backend: &Backend) {
    let ungraded = peers(audit, backend).filter(|peer| {
        !peer.config.pool && audit.reference.is_up() && !audit.evidence(peer).had_reference
    });
    join_all(ungraded.map(|peer| run_exam(audit, peer, Length::Full, EXAM_TIMEOUT))).await;
}

/// Whether a pool passes an exam. A failure says nothing, since it may lead back to `backend`.
pub(super) async fn is_pool_sound(audit: &Audit, backend: &Backend) -> bool {
    for pool in
        peers(audit, backend).filter(|peer| peer.config.pool && !audit.fleet().is_on_trial(peer))
    {
        let is_paid = audit.evidence(pool).spend(exam::COST, Credit::Full);
        if is_paid
            && exam::examine(audit, pool, Length::Full, EXAM_TIMEOUT).await.grade == Grade::Sound
        {
            return true;
        }
    }
    false
}

/// Whether the requests that `backend` got wrong all come out right elsewhere. Each goes only
/// where a rescue could have taken it.
async fn is_clean_on_peers(audit: &Audit, backend: &Backend) -> bool {
    // They are kept for a peer that comes later.
    if peers(audit, backend).next().is_none() {
        return false;
    }
    let failed_requests = audit.failed_requests.take(backend.id);
    let peer_for = |exchange: &Exchange| {
        peers(audit, backend)
            .filter(|peer| exchange.plan.allows(peer.name()) && !audit.fleet().is_on_trial(peer))
            // A pool may lead back to the backend itself.
            .min_by_key(|peer| peer.config.pool)
    };
    let mut replays = Vec::new();
    for exchange in &failed_requests {
        let Some(peer) = peer_for(exchange) else { continue };
        if !audit.evidence(peer).spend(2.0, Credit::Full) {
            return false;
        }
        replays.push(async move {
            audit.metrics.probes.add([peer.name()], 2);
            recheck::assess_on_peer(&audit.reference, exchange, peer).await
        });
    }
    let assessed = join_all(replays).await;
    !assessed.is_empty() && assessed.iter().all(|it| it.as_ref().is_ok_and(Assessment::is_clean))
}
