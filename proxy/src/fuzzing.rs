//! What must hold for any incident or baseline. `fuzz/` searches for a file where it doesn't.
#![allow(clippy::unwrap_used)]

use plumbline_audit::baseline::Baseline;
use plumbline_audit::incidents::Incident;

use crate::admin::ui::incident::describe;

/// An incident that opens can be shown, and shows the same when it has been saved again. A baseline
/// that opens can be compared with itself.
pub fn evidence(file: &[u8]) {
    if let Ok(incident) = Incident::parse(file) {
        let again = Incident::parse(&serde_json::to_vec(&incident).unwrap()).unwrap();
        for quotes_text in [false, true] {
            assert_eq!(describe(&incident, quotes_text), describe(&again, quotes_text));
        }
    }
    if let Ok(baseline) = Baseline::parse(&String::from_utf8_lossy(file)) {
        baseline.noise();
        for answer in baseline.questions.iter().flat_map(|question| &question.answers) {
            assert!(answer.errors_beside(answer).len() <= answer.tokens.len());
        }
    }
}

#[test]
fn the_properties_hold_for_the_seeds() {
    for seed in std::fs::read_dir("../fuzz/seeds/evidence").unwrap() {
        evidence(&std::fs::read(seed.unwrap().path()).unwrap());
    }
}
