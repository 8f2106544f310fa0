//! Looks for a second witness to a conviction: our own exam, or a peer that gets the requests right.

use std::sync::Arc;

use futures_util::future::join_all;

use super::exam::Grade;
use super::hearings::{PATIENCE, sit};
use super::record::Charge;
use super::sentence::{doubts_reference, eject, fails};
use crate::backend::{Backend, Event, State};
use crate::exchange::Exchange;
use crate::shadow;
use crate::shadow::judge::Judgement;
use crate::shared::Shared;

pub(super) async fn confirm(shared: &Shared, backend: &Backend, charge: Charge) {
    // An undeclared backend may be quantized, and then divergence is its nature.
    if charge == Charge::Divergence && backend.tolerance().is_none() {
        return;
    }
    let grade = sit(shared, backend, PATIENCE).await;
    if grade == Grade::Diverges {
        // Only a peer's grade can show whether it is the reference that is wrong.
        let ungraded = peers(shared, backend).filter(|peer| !peer.record().met_reference);
        join_all(ungraded.map(|peer| sit(shared, peer, PATIENCE))).await;
    }
    let confirmed = match grade {
        Grade::Garbage => Some(Charge::Garbage),
        Grade::Diverges if doubts_reference(shared) => fails(shared, backend, grade),
        Grade::Diverges if backend.tolerance().is_some() => Some(charge),
        _ => is_clean_on_peers(shared, backend).await.then_some(charge),
    };
    match confirmed {
        Some(charge) => eject(shared, backend, charge, Event::Convicted),
        None => tracing::info!(
            backend = backend.name(),
            grade = grade.name(),
            "the conviction is not confirmed, so the backend stays"
        ),
    }
}

fn peers<'a>(shared: &'a Shared, backend: &Backend) -> impl Iterator<Item = &'a Arc<Backend>> {
    // A pool may lead back to the backend itself.
    let is_peer = |it: &&Arc<Backend>| it.id != backend.id && !it.config.pool;
    shared.fleet.all().iter().filter(is_peer).filter(|peer| peer.state() == State::Healthy)
}

/// Whether the requests that `backend` got wrong all come out right elsewhere. Each goes only
/// where a rescue could have taken it.
async fn is_clean_on_peers(shared: &Shared, backend: &Backend) -> bool {
    let exhibits = std::mem::take(&mut backend.record().exhibits);
    let witness = |exchange: &Exchange| {
        peers(shared, backend)
            .find(|peer| exchange.plan.allows(peer.name()) && !shared.fleet.is_on_trial(peer))
    };
    let mut replays = Vec::new();
    for exchange in &exhibits {
        let Some(peer) = witness(exchange) else { continue };
        if !peer.record().spend(2.0, true) {
            return false;
        }
        replays.push(async move {
            shared.metrics.probes.add([peer.name()], 2);
            shadow::judge_again(exchange, peer).await
        });
    }
    let judged = join_all(replays).await;
    !judged.is_empty() && judged.iter().all(|it| it.as_ref().is_ok_and(Judgement::is_clean))
}
