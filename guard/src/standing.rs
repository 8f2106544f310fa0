//! Turns the detectors' findings into one alarm, which rises and falls with the text.

use crate::alarm::{Alarm, Finding, Level, LoopKind};

/// A level outlasts its last finding by this many code points, to bridge a loop's variations.
const LINGER: usize = 64;
/// The same for stutter and soup, whose signs are scattered.
const LINGER_SCATTERED: usize = 400;

/// The alarm that stands at each level.
#[derive(Default)]
pub struct Standing([Option<Raised>; Level::ALL.len()]);

#[derive(Clone, Copy)]
struct Raised {
    alarm: Alarm,
    /// Where a detector last found it.
    found_at: usize,
}

impl Standing {
    /// Raises the finding's level and those below it. `position` is the end of the text.
    pub fn raise(&mut self, finding: Finding, position: usize) {
        let Finding { kind, onset, period, is_senseless, .. } = finding;
        for (slot, level) in self.0.iter_mut().zip(Level::ALL).take(finding.level as usize + 1) {
            let mut alarm = Alarm { level, kind, at: position, onset, period, is_senseless };
            if let Some(old) = slot {
                // A verbatim run also reuses phrases, and says more about the text.
                if old.alarm.period.is_some() && old.found_at == position {
                    alarm = old.alarm;
                }
                // A series that turns into a loop is no part of it.
                if old.alarm.kind.is_series() == kind.is_series() {
                    (alarm.at, alarm.onset) = (old.alarm.at, old.alarm.onset.min(onset));
                }
            }
            *slot = Some(Raised { alarm, found_at: position });
        }
    }

    /// Withdraws what is no longer found. A suspicion stays while the text `still_repeats`.
    pub fn lapse(&mut self, position: usize, still_repeats: bool) {
        for slot in &mut self.0[usize::from(still_repeats)..] {
            slot.take_if(|Raised { alarm, found_at }| {
                let is_scattered = matches!(alarm.kind, LoopKind::Stutter | LoopKind::Garbage)
                    && alarm.period.is_none();
                position > *found_at + if is_scattered { LINGER_SCATTERED } else { LINGER }
            });
        }
    }

    pub fn at(&self, level: Level) -> Option<Alarm> {
        Some(self.0[level as usize]?.alarm)
    }

    pub fn highest(&self) -> Option<Alarm> {
        self.0.iter().rev().flatten().next().map(|raised| raised.alarm)
    }
}
