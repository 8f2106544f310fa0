//! What grades and convictions lead to.

use std::sync::Arc;

use plumbline_config::Mode;

use super::exam::Grade;
use super::record::Charge;
use crate::backend::{Backend, Condition, Event, Order, State};
use crate::exchange::Exchange;
use crate::incidents::Incident;
use crate::shadow::judge::Judgement;
use crate::shared::Shared;

/// The charge on which a grade keeps a backend out. A bad grade is reported either way.
pub(super) fn fails(shared: &Shared, backend: &Backend, grade: Grade) -> Option<Charge> {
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
    if backend.health().condition != Condition::Ejected {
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

/// Whether the reference's exam found a backend no worse than its peers. `None` if it hasn't said.
pub fn reference_accepts(shared: &Shared, backend: &Backend) -> Option<bool> {
    let grade = backend.record().grade;
    match grade {
        Grade::Unknown | Grade::Plausible => None,
        Grade::Sound => Some(true),
        Grade::Diverges => Some(doubts_reference(shared)),
        Grade::Garbage => Some(false),
    }
}

/// Whether a backend is out on the reference's word alone, and its peers' exams may yet show, or
/// have shown, that it is the reference that is wrong.
pub fn may_be_acquitted(shared: &Shared, backend: &Backend) -> bool {
    let awaits_exam = |peer: &Arc<Backend>| {
        peer.state() != State::Down && !peer.config.pool && !peer.record().met_reference
    };
    let ejection = backend.record().ejection;
    backend.health().order != Some(Order::Eject)
        && ejection.is_some_and(|(charge, _)| !charge.is_garbage())
        && (doubts_reference(shared)
            || (shared.config.admission.enabled && shared.fleet.serving().any(awaits_exam)))
}

/// Why a backend is ejected, or would be if the mode were `guard`.
pub fn ejected_for(backend: &Backend) -> Option<&'static str> {
    let charge = backend.record().ejection.map(|(charge, _)| charge.name());
    charge.or((backend.health().order == Some(Order::Eject)).then_some("operator"))
}

/// Lifts the operator's order or, if there is none, an ejection.
pub fn readmit(backend: &Backend) {
    if backend.apply(Event::Readmit) {
        backend.record().acquit();
    }
}

pub(super) fn convict(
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
        trace_id = evidence.and_then(|(exchange, _)| exchange.trace_id()),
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

/// In `observe` it is carried out too, but routing and the backend's state take no notice of it
/// until the mode is `guard`.
pub(super) fn eject(shared: &Shared, backend: &Backend, charge: Charge, event: Event) {
    let may_eject = shared.config.shadow.eject || event == Event::TurnedAway;
    let takes_effect = may_eject && shared.config.mode == Mode::Guard;
    let action = if takes_effect { "ejected" } else { "observed" };
    shared.metrics.ejections.count([backend.name(), charge.name(), action]);
    // Held, so that whoever sees the ejection finds its reason.
    let mut record = backend.record();
    if !may_eject || !backend.apply(event) {
        return;
    }
    record.strike(charge, shared.config.admission.retry);
    if takes_effect {
        tracing::warn!(
            backend = backend.name(),
            reason = charge.name(),
            "backend ejected: it gets requests only if no other can"
        );
    }
}
