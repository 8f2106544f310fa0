//! The rollout's promises, on fewer rollouts than `bench/canary` runs.

#[path = "../../bench/canary/simulation.rs"]
mod simulation;

use plumbline_verdict::canary::Measure::{Errors, Length, Loops, Scores};
use plumbline_verdict::canary::{Decision, Direction, Group, Measure, Trial};
use simulation::{EQUAL, HEALTHY, MARGINS, STEPS, Scenario, with};

#[test]
fn equal_canaries_are_promoted_within_1500_requests_a_step() {
    let summary = Scenario { pace: 10.0, ..EQUAL }.simulate(100);
    assert!(summary.rolled_back <= 0.01 && summary.promoted >= 0.99);
    assert!(summary.per_step.iter().all(|&requests| (100..=1500).contains(&requests)));
}

#[test]
fn high_rates_drift_and_a_faster_canary_roll_nothing_back() {
    let stable = with(with(HEALTHY, Loops, 0.05), Length, 0.3);
    let hard = Scenario { stable, drifts: true, durations: [0, 0, 3], pace: 40.0, ..EQUAL };
    assert!(Scenario { steps: &[0.05], limit: 1000, ..hard }.simulate(100).rolled_back <= 0.01);
}

#[test]
fn ten_percent_of_loops_are_rolled_back_within_100_requests() {
    let summary = EQUAL.worse(Loops, 0.095).simulate(100);
    assert!(summary.rolled_back == 1.0 && summary.requests <= 100, "{}", summary.requests);
}

#[test]
fn a_good_start_does_not_hide_a_late_fault() {
    let late = Scenario { steps: &[0.1], onset: 5000, min_step: 9000, pace: 20.0, ..EQUAL };
    let summary = late.worse(Loops, 0.095).simulate(15);
    assert!(summary.rolled_back == 1.0 && summary.requests <= 300, "{}", summary.requests);
}

#[test]
fn a_canary_at_the_margin_seldom_passes_even_if_its_faults_show_late() {
    let slow = Scenario { steps: &[0.3], durations: [0, 8, 0], pace: 50.0, limit: 1000, ..EQUAL };
    for measure in [Loops, Errors, Length] {
        let summary = slow.worse(measure, MARGINS[measure as usize]).simulate(100);
        assert!(summary.promoted <= 0.05, "{measure:?} {}", summary.promoted);
    }
}

#[test]
fn a_slow_canary_is_rolled_back_and_one_within_the_margin_is_not() {
    let slower = |slowdown| Scenario { slowdown, steps: &[0.2], pace: 20.0, ..EQUAL }.simulate(50);
    assert_eq!(slower([3.0, 1.0]).rolled_back, 1.0);
    assert_eq!(slower([1.0, 2.0]).rolled_back, 1.0);
    assert_eq!(slower([1.25, 1.25]).promoted, 1.0);
}

fn trial() -> Trial {
    Trial::new(&STEPS, 2, |measure| MARGINS[measure as usize])
}

fn feed(trial: &mut Trial, group: Group, times: usize, outcome: impl Fn(Measure) -> Option<bool>) {
    for _ in 0..times {
        let enrolment = trial.enrol(group);
        Measure::ALL
            .into_iter()
            .for_each(|measure| trial.record(enrolment, measure, outcome(measure)));
    }
}

#[test]
fn no_data_is_not_a_pass() {
    let mut trial = trial();
    assert_eq!(trial.review(true, |_| true), None);
    feed(&mut trial, Group::Stable, 5000, |_| Some(false));
    feed(&mut trial, Group::Canary, 5000, |_| None);
    assert_eq!(trial.review(true, |_| true), None);
    assert!(trial.evidence(Loops, Direction::Promotion) < 1e-9);
}

#[test]
fn a_sampled_measure_needs_a_probe_and_no_sign_against_it() {
    let mut trial = trial();
    for group in Group::ALL {
        feed(&mut trial, group, 1000, |measure| (!measure.is_sampled()).then_some(false));
    }
    assert_eq!(trial.review(true, |measure| measure != Scores), None);
    assert_eq!(trial.review(false, |_| true), None);
    assert_eq!(trial.review(true, |_| true), Some(Decision::Promote));
    feed(&mut trial, Group::Canary, 1, |measure| Some(measure == Scores));
    assert_eq!(trial.review(true, |_| true), None);
}
