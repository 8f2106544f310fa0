//! What is known of a backend's answers, in the words that operators see.

use std::time::SystemTime;

use plumbline_fleet::backend::Backend;

use super::decision::{doubts_reference, is_divergence_proof};
use crate::context::Audit;
use crate::evidence::{Grade, Reason};
use crate::scoring::Flaw;

pub struct Verdict {
    /// `sound`, `unverified`, `suspect` or `wrong`. No client has a hand in the last.
    pub word: &'static str,
    /// A metric's label.
    pub reason: &'static str,
    pub explanation: &'static str,
    pub since: SystemTime,
}

pub fn verdict(audit: &Audit, backend: &Backend) -> Verdict {
    let (is_doubted, is_proof) = (doubts_reference(audit), is_divergence_proof(audit, backend));
    let has_judge = audit.reference.is_up() || backend.config.baseline.is_some();
    let mut evidence = audit.evidence(backend);
    let wrong = |reason: Reason| ("wrong", reason.name(), explain(reason));
    let (word, reason, explanation) = match evidence.grade {
        _ if let Some((reason, _)) = evidence.ejection => wrong(reason),
        Grade::Garbage => wrong(Reason::Garbage),
        Grade::Broken => wrong(Reason::Broken),
        Grade::Diverges if is_doubted => {
            ("suspect", "reference_doubted", "it diverges, and so does every other backend")
        }
        Grade::Diverges if is_proof => wrong(Reason::Divergence),
        Grade::Diverges => (
            "suspect",
            "no_sound_peer",
            "it diverges, and stays until a peer is sound or its `precision` is set",
        ),
        _ if evidence.standing_conviction().is_some() => (
            "suspect",
            "unconfirmed",
            "live samples convicted it, which no exam or peer has confirmed",
        ),
        Grade::Sound => ("sound", "passed_exam", "it passed its latest exam"),
        _ if has_judge => ("unverified", "no_exam", "no exam of it has been graded"),
        _ => ("unverified", "no_reference", "there is no reference or baseline to compare it with"),
    };
    if evidence.verdict.0 != word {
        evidence.verdict = (word, SystemTime::now());
    }
    Verdict { word, reason, explanation, since: evidence.verdict.1 }
}

pub(super) fn explain(reason: Reason) -> &'static str {
    match reason {
        Reason::Divergence => {
            "its logits differ from the reference's, or its baseline's, by more than rounding explains"
        }
        Reason::Flaw(Flaw::NanLogprobs) => "its logprobs are NaN",
        Reason::Flaw(Flaw::ImpossibleToken) => "it chose a token that its sampler could not have",
        Reason::Flaw(Flaw::IgnoredStop) => "it went on past the end of its turn",
        Reason::Garbage => "its answers to an exam were NaN, empty or loops",
        Reason::Broken => "it broke answers that a peer gets right",
    }
}
