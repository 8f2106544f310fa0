//! A backend's counts over the last hours, for showing its rates beside its peers'.

use std::collections::VecDeque;
use std::time::Duration;

use plumbline_protocol::defect::DefectKind;

use crate::evidence::Counts;

pub const PERIOD: Duration = Duration::from_secs(15 * 60);
pub const PERIODS: usize = 24;

pub const MEASURES: [&str; 5] =
    ["Loops", "Broken answers", "Failures", "Wrong prompts", "Wrong answers"];

/// For each measure, how many went wrong, and of how many.
pub type Tallies = [(u64, u64); MEASURES.len()];

/// The totals at the start of each period, oldest first.
pub struct History(VecDeque<Tallies>);

impl Default for History {
    fn default() -> Self {
        Self([Tallies::default(); PERIODS].into())
    }
}

impl History {
    pub(crate) fn begin_period(&mut self, totals: Tallies) {
        self.0.pop_front();
        self.0.push_back(totals);
    }

    /// What each period has added. The last is still running.
    pub(crate) fn periods(&self, totals: Tallies) -> Vec<Tallies> {
        let ends = self.0.iter().skip(1).chain([&totals]);
        let added = |(start, end): (&Tallies, &Tallies)| {
            std::array::from_fn(|at| {
                (end[at].0.saturating_sub(start[at].0), end[at].1.saturating_sub(start[at].1))
            })
        };
        self.0.iter().zip(ends).map(added).collect()
    }
}

pub(crate) fn totals(counts: &Counts, attempts: u64) -> Tallies {
    [
        (counts.loops, attempts),
        (
            DefectKind::ALL.into_iter().map(|kind| counts.defects.total(kind)).sum(),
            counts.inspected,
        ),
        (counts.failures, attempts),
        (counts.prompt_mismatches, counts.prompt_checks),
        (counts.answer_mismatches, counts.answer_checks),
    ]
}
