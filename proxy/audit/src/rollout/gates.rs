//! What a rollout depends on apart from its statistics.

use plumbline_config::{CanonicalizeMode, Mode};
use plumbline_fleet::backend::Backend;
use plumbline_fleet::health::State;
use plumbline_verdict::canary::Measure;

use crate::context::Audit;
use crate::ejection;

/// Why no requests can be compared now, if none can.
pub fn pause(audit: &Audit, canary: &Backend) -> Option<&'static str> {
    match canary.state() {
        _ if audit.config().mode != Mode::Guard => Some("the mode is not guard"),
        State::Probing => Some("the canary is being admitted"),
        State::Down => Some("the canary is down"),
        State::Ejected => Some("the canary is ejected"),
        State::Draining => Some("the canary is drained"),
        State::Healthy => (audit.fleet().serving().all(|stable| stable.state() != State::Healthy))
            .then_some("no serving backend is healthy, to compare it with"),
    }
}

/// Why the canary is out, if that is certain enough to roll it back.
pub fn ejection(audit: &Audit, canary: &Backend) -> Option<&'static str> {
    let is_out = canary.state() == State::Ejected && !ejection::may_be_cleared(audit, canary);
    ejection::ejected_for(audit, canary).filter(|_| is_out)
}

/// For each measure, whether proof is waived: a probe has found the canary no worse, or this proxy
/// can't take that measure at all. It locks the backends' evidence, so no trial may be locked.
pub fn waived(audit: &Audit, canary: &Backend) -> [bool; Measure::ALL.len()] {
    Measure::ALL.map(|measure| needs_no_proof(audit, canary, measure))
}

fn needs_no_proof(audit: &Audit, canary: &Backend, measure: Measure) -> bool {
    let config = audit.config();
    match measure {
        Measure::Loops | Measure::Errors | Measure::Length | Measure::Broken => false,
        // Traffic may have no streams, or no first turns. With enough of them the trial wants proof.
        Measure::FirstToken | Measure::BetweenTokens => true,
        Measure::Prompts => {
            config.canonicalize.mode == CanonicalizeMode::Off
                || canary.profile().template_agrees
                || audit.fleet().serving().all(|stable| !stable.profile().template_agrees)
        }
        Measure::Scores => {
            let reference = &audit.reference;
            // One that the operator named is waited for. Our own may never fit this machine.
            let cannot_run = config.shadow.url.is_none() && reference.status() == "down";
            let is_unscored = !reference.is_on() || cannot_run || canary.config.pool;
            ejection::reference_accepts(audit, canary).unwrap_or(is_unscored)
        }
    }
}
