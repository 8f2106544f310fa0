//! Confirms a conviction: our own exam, or a peer that gets the requests right.

use std::sync::Arc;

use futures_util::future::join_all;
use plumbline_fleet::backend::Backend;
use plumbline_fleet::health::{Event, State};
use plumbline_request::exchange::Exchange;

use super::decision::{doubts_reference, eject, fails};
use super::schedule::{EXAM_TIMEOUT, run_exam};
use crate::context::Audit;
use crate::evidence::{Grade, Reason};
use crate::recheck;
use crate::scoring::Assessment;

pub(super) async fn confirm(audit: &Audit, backend: &Backend, reason: Reason) {
    // An undeclared backend may be quantized, and then divergence is its nature.
    if reason == Reason::Divergence && backend.tolerance().is_none() {
        return;
    }
    let grade = run_exam(audit, backend, EXAM_TIMEOUT).await;
    if grade == Grade::Diverges {
        // Only a peer's grade can show whether it is the reference that is wrong.
        let ungraded = peers(audit, backend).filter(|peer| !audit.evidence(peer).had_reference);
        join_all(ungraded.map(|peer| run_exam(audit, peer, EXAM_TIMEOUT))).await;
    }
    let confirmed = match grade {
        Grade::Garbage => Some(Reason::Garbage),
        Grade::Broken => Some(Reason::Broken),
        Grade::Diverges if doubts_reference(audit) => fails(audit, backend, grade),
        Grade::Diverges if backend.tolerance().is_some() => Some(reason),
        _ => is_clean_on_peers(audit, backend).await.then_some(reason),
    };
    match confirmed {
        Some(reason) => eject(audit, backend, reason, Event::Convicted),
        None => tracing::info!(
            backend = backend.name(),
            grade = grade.name(),
            "the conviction is not confirmed, so the backend stays"
        ),
    }
}

fn peers<'a>(audit: &'a Audit, backend: &Backend) -> impl Iterator<Item = &'a Arc<Backend>> {
    // A pool may lead back to the backend itself.
    let is_peer = |it: &&Arc<Backend>| it.id != backend.id && !it.config.pool;
    audit.fleet().all().iter().filter(is_peer).filter(|peer| peer.state() == State::Healthy)
}

/// Whether the requests that `backend` got wrong all come out right elsewhere. Each goes only
/// where a rescue could have taken it.
async fn is_clean_on_peers(audit: &Audit, backend: &Backend) -> bool {
    let failed_requests = audit.failed_requests.take(backend.id);
    let peer_for = |exchange: &Exchange| {
        peers(audit, backend)
            .find(|peer| exchange.plan.allows(peer.name()) && !audit.fleet().is_on_trial(peer))
    };
    let mut replays = Vec::new();
    for exchange in &failed_requests {
        let Some(peer) = peer_for(exchange) else { continue };
        if !audit.evidence(peer).spend(2.0, true) {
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
