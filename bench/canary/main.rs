//! How often, and how soon, simulated canaries are promoted and rolled back.
//!
//!     cargo bench -p plumbline-verdict --bench canary

mod simulation;

use plumbline_verdict::canary::Measure::{Errors, Length, Loops, Prompts};
use simulation::{EQUAL, HEALTHY, Scenario, with};

const ROLLOUTS: u64 = 1000;

fn main() {
    let hard = Scenario { stable: with(with(HEALTHY, Loops, 0.05), Length, 0.3), ..EQUAL };
    let long = Scenario { min_step: 3000, pace: 10.0, ..EQUAL };
    let looping = EQUAL.worse(Loops, 0.095);
    let scenarios = [
        ("equal", EQUAL),
        ("equal, 3,000 requests a step", long),
        ("equal, 5% loops and 30% at the limit", hard),
        ("the same, drifting", Scenario { drifts: true, ..hard }),
        ("the same, and 3 times as fast", Scenario { drifts: true, durations: [1, 4, 12], ..hard }),
        ("10% loops", looping),
        ("10% loops, from a share of 10%", Scenario { steps: &[0.1, 0.5], ..looping }),
        ("10% loops, from a share of 50%", Scenario { steps: &[0.5], ..looping }),
        ("10% loops after 2,000 good", Scenario { onset: 2000, min_step: 3000, ..looping }),
        ("every request fails", EQUAL.worse(Errors, 1.0)),
        ("every prompt is wrong", EQUAL.worse(Prompts, 1.0)),
        ("first tokens take twice as long", Scenario { slowdown: [2.0, 1.0], ..EQUAL }),
        ("later tokens take twice as long", Scenario { slowdown: [1.0, 2.0], ..EQUAL }),
        ("both take a quarter longer", Scenario { slowdown: [1.25; 2], ..EQUAL }),
        ("loops at the margin", EQUAL.worse(Loops, 0.02)),
        ("errors at the margin", EQUAL.worse(Errors, 0.02)),
        ("length at the margin", EQUAL.worse(Length, 0.1)),
        ("loops at the margin, one step", Scenario { steps: &[0.1], ..EQUAL.worse(Loops, 0.02) }),
        (
            "the same, on 5% drifting, and slow",
            Scenario {
                steps: &[0.1],
                drifts: true,
                durations: [1, 12, 4],
                ..hard.worse(Loops, 0.02)
            },
        ),
    ];
    println!("{ROLLOUTS} rollouts each. Requests are the canary's, as medians.");
    println!("{:38} promoted  rolled back  requests  to pass each step", "canary");
    for (name, scenario) in scenarios {
        let summary = scenario.simulate(ROLLOUTS);
        println!(
            "{name:38} {:7.1}%  {:10.1}%  {:8}  {:?}",
            100.0 * summary.promoted,
            100.0 * summary.rolled_back,
            summary.requests,
            summary.per_step,
        );
    }
}
