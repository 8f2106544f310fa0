//! Judges text in which one piece comes more times in a row on each line: `subsub`, `subsubsub`, …

use crate::alarm::{Finding, Level, LoopKind};
use crate::novelty::entry;

/// So many runs that are each longer than all before them are suspect.
const GROWTHS: usize = 4;
/// Code points within which the next has to come.
const REACH: usize = 500;

/// A line may have runs of several units, so a few are followed at once.
#[derive(Default)]
pub struct Growth([Runs; 8]);

/// The latest runs of one unit.
#[derive(Clone, Copy, Default)]
struct Runs {
    unit: u64,
    onset: usize,
    /// Where the longest ends, its length, and how many were the longest in their turn.
    end: usize,
    longest: usize,
    growths: usize,
}

impl Growth {
    /// Reads a run of `unit` that ends at `position`, each time that it gets longer.
    pub fn read(&mut self, unit: u64, position: usize, length: usize) -> Option<Finding> {
        let (runs, start) = (entry(&mut self.0, unit), position - length);
        if runs.unit != unit || start > runs.end + REACH {
            *runs = Runs { unit, onset: start, end: position, longest: length, growths: 0 };
        }
        if length <= runs.longest {
            return None;
        }
        runs.growths += usize::from(start > runs.end);
        (runs.end, runs.longest) = (position, length);
        let finding = Finding::new(Level::Suspect, LoopKind::Stutter, runs.onset);
        (runs.growths >= GROWTHS).then_some(finding)
    }
}
