//! What grades and convictions lead to.

use std::sync::Arc;

use plumbline_config::Mode;
use plumbline_fleet::backend::Backend;
use plumbline_fleet::health::{Condition, Event, Order, State};
use plumbline_request::exchange::Exchange;
use plumbline_request::observer::{Decision, Part};
use tokio::time::Instant;

use crate::context::Audit;
use crate::evidence::{Grade, Reason};
use crate::incidents::{self, Incident};
use crate::noise::Allowance;
use crate::scoring::Assessment;

pub(super) const NO_PROOF: &str = "It diverges, but no peer is sound and it has no `precision`, so the reference may be at fault.";
/// Of a backend's convictions, so many of the latest are told what comes of them.
const OPEN_INCIDENTS: usize = 16;

/// Why a grade keeps a backend out, if it does. A bad grade is reported either way.
pub(super) fn fails(audit: &Audit, backend: &Backend, grade: Grade) -> Option<Reason> {
    let reason = match grade {
        Grade::Garbage => Reason::Garbage,
        Grade::Broken => Reason::Broken,
        Grade::Diverges => Reason::Divergence,
        Grade::Unknown | Grade::Plausible | Grade::Sound => return None,
    };
    if reason == Reason::Divergence && doubts_reference(audit) {
        tracing::warn!(
            "the reference disagrees with every backend, so nobody is ejected: suspect the reference, or model.source and model.revision"
        );
        return None;
    }
    if backend.health().condition != Condition::Ejected {
        convict(audit, backend, reason, None);
    }
    let stands = reason.is_garbage() || is_divergence_proof(audit, backend);
    audit.evidence(backend).awaits_peer = (!stands).then(Instant::now);
    if !stands {
        note_decision(audit, backend, Decision::new("keep", NO_PROOF, true));
    }
    stands.then_some(reason)
}

/// Whether diverging shows a backend to be wrong. One of which nothing is declared may have fewer
/// bits than we allow, or our reference may be wrong, unless a peer shows that it can be matched.
pub(super) fn is_divergence_proof(audit: &Audit, backend: &Backend) -> bool {
    Allowance::of(&backend.config).is_declared()
        || backend.config.baseline.is_some()
        || peers(audit, backend).any(|peer| {
            !audit.fleet().is_on_trial(peer) && audit.evidence(peer).grade == Grade::Sound
        })
}

/// The other backends that are in service, pools among them. A pool has no grade.
pub(super) fn peers<'a>(
    audit: &'a Audit,
    backend: &Backend,
) -> impl Iterator<Item = &'a Arc<Backend>> {
    audit
        .fleet()
        .all()
        .iter()
        .filter(|peer| peer.id != backend.id && peer.state() == State::Healthy)
}

/// Whether several backends have been compared with the reference, and all of them differ.
pub fn doubts_reference(audit: &Audit) -> bool {
    let grades = audit
        .fleet()
        .all()
        .iter()
        .filter(|backend| backend.state() != State::Down)
        .map(|backend| audit.evidence(backend).grade);
    let grades: Vec<Grade> =
        grades.filter(|grade| matches!(grade, Grade::Sound | Grade::Diverges)).collect();
    grades.len() > 1 && grades.iter().all(|&grade| grade == Grade::Diverges)
}

/// Whether the reference's exam found a backend no worse than its peers. `None` if it hasn't said.
pub fn reference_accepts(audit: &Audit, backend: &Backend) -> Option<bool> {
    let grade = audit.evidence(backend).grade;
    match grade {
        Grade::Unknown | Grade::Plausible => None,
        Grade::Sound => Some(true),
        Grade::Diverges => Some(doubts_reference(audit)),
        Grade::Garbage | Grade::Broken => Some(false),
    }
}

/// Whether a backend is out only for differing from the reference, and its peers' exams may yet show, or
/// have shown, that it is the reference that is wrong.
pub fn may_be_cleared(audit: &Audit, backend: &Backend) -> bool {
    let awaits_exam = |peer: &Arc<Backend>| {
        let is_graded = match backend.config.baseline {
            Some(_) => audit.evidence(peer).examined_at.is_some(),
            None => audit.evidence(peer).had_reference,
        };
        peer.state() != State::Down && !peer.config.pool && !is_graded
    };
    let ejection = audit.evidence(backend).ejection;
    backend.health().order != Some(Order::Eject)
        && ejection.is_some_and(|(reason, _)| !reason.is_garbage())
        && (doubts_reference(audit)
            || (audit.config().admission.enabled && audit.fleet().serving().any(awaits_exam)))
}

/// Why a backend is ejected, or would be if the mode were `guard`.
pub fn ejected_for(audit: &Audit, backend: &Backend) -> Option<&'static str> {
    let reason = audit.evidence(backend).ejection.map(|(reason, _)| reason.name());
    reason.or((backend.health().order == Some(Order::Eject)).then_some("operator"))
}

/// Lifts the operator's order or, if there is none, an ejection.
pub fn readmit(audit: &Audit, backend: &Backend) {
    if backend.apply(Event::Readmit) {
        audit.evidence(backend).clear();
        audit.failed_requests.take(backend.id);
    }
}

pub(super) fn convict(
    audit: &Audit,
    backend: &Backend,
    reason: Reason,
    sample: Option<(&Exchange, &Part, &Assessment)>,
) {
    audit.metrics.convictions.count([backend.name(), reason.name()]);
    audit.evidence(backend).convictions += 1;
    let hint = match reason == Reason::Divergence && !is_divergence_proof(audit, backend) {
        true => "; it can be ejected for this beside a sound peer, or once its `precision` is set",
        false => "",
    };
    tracing::warn!(
        request_id = sample.map(|(exchange, ..)| &exchange.id),
        trace_id = sample.and_then(|(exchange, ..)| exchange.trace_id()),
        backend = backend.name(),
        reason = reason.name(),
        engine = backend.profile().engine,
        model_revision = audit.generation.model_revision(),
        "backend convicted{hint}"
    );
    let mut incident = Incident::new(&audit.generation, "conviction", reason.name(), backend);
    let why = "Clients write the requests, so an exam or a peer has to confirm it first.";
    incident.decision = Some(Decision::new("examine", why, true));
    if let Some((exchange, part, assessment)) = sample {
        incident = incident.about(exchange, std::slice::from_ref(part));
        incident.scores = Some(incidents::scores(assessment));
    }
    let mut evidence = audit.evidence(backend);
    evidence.open_incidents.insert(0, incident.id.clone());
    evidence.open_incidents.truncate(OPEN_INCIDENTS);
    audit.incidents.add(incident, sample.map(|(exchange, ..)| exchange));
}

/// Enters it, with the latest exam, in the incidents that wait for it.
pub(super) fn note_decision(audit: &Audit, backend: &Backend, decision: Decision) {
    let mut evidence = audit.evidence(backend);
    for id in &evidence.open_incidents {
        let (decision, exam) = (Some(decision.clone()), evidence.exam.clone());
        audit.incidents.amend(id.clone(), |it| (it.decision, it.exam) = (decision, exam));
    }
    let may_change = decision.action == "keep" && evidence.awaits_peer.is_some();
    evidence.open_incidents.truncate(usize::from(may_change));
}

/// In `observe` it is carried out too, but routing and the backend's state take no notice of it
/// until the mode is `guard`.
pub(super) fn eject(audit: &Audit, backend: &Backend, reason: Reason, event: Event) {
    let may_eject = audit.config().shadow.eject || event == Event::Rejected;
    let takes_effect = may_eject && audit.config().mode == Mode::Guard;
    let action = if takes_effect { "ejected" } else { "observed" };
    audit.metrics.ejections.count([backend.name(), reason.name(), action]);
    let why = format!("It is confirmed: {}.", super::verdict::explain(reason));
    note_decision(audit, backend, Decision::new("eject", why, takes_effect));
    // Held, so that whoever sees the ejection finds its reason.
    let mut evidence = audit.evidence(backend);
    if !may_eject || !backend.apply(event) {
        return;
    }
    evidence.eject_for(backend, reason, audit.config().admission.retry);
    if takes_effect {
        tracing::warn!(
            backend = backend.name(),
            reason = reason.name(),
            "backend ejected: it gets requests only if no other can"
        );
    }
}
