//! How often one backend's latest answers were broken, by kind.

use std::time::Duration;

use plumbline_protocol::defect::DefectKind;
use plumbline_request::observer::Inspection;
use tokio::time::Instant;

/// A fault is systematic if so many in a hundred of the latest answers that could show it do.
const SYSTEMATIC_PERCENT: u32 = 80;
const FEWEST_ANSWERS: u32 = 10;
/// A fallback that is no longer asked gets no new answers, so its rate has to lapse.
const LAPSE: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct DefectRates([Rate; DefectKind::ALL.len()]);

#[derive(Clone, Copy, Default)]
struct Rate {
    total: u64,
    /// A bit for each of the latest answers, and how many of those there are.
    latest: u32,
    answers: u32,
    last_seen: Option<Instant>,
}

impl DefectRates {
    pub fn record(&mut self, inspection: Inspection) {
        use DefectKind::{Format, LostCall, RepeatedCalls, RepeatedTurns, Schema, ToolCall};
        for (rate, kind) in self.0.iter_mut().zip(DefectKind::ALL) {
            let has_it = inspection.defect == Some(kind);
            let could_show = match kind {
                ToolCall | Schema | LostCall | RepeatedCalls | RepeatedTurns => {
                    inspection.has_calls
                }
                Format => inspection.has_format,
                _ => true,
            };
            if has_it || could_show {
                rate.latest = rate.latest << 1 | u32::from(has_it);
                rate.answers = u32::BITS.min(rate.answers + 1);
            }
            if has_it {
                (rate.total, rate.last_seen) = (rate.total + 1, Some(Instant::now()));
            }
        }
    }

    pub fn total(&self, kind: DefectKind) -> u64 {
        self.0[kind as usize].total
    }

    /// The percentage of the latest answers that have it, if that makes it systematic.
    pub fn systematic(&self, kind: DefectKind) -> Option<u32> {
        let Rate { latest, answers, last_seen, .. } = self.0[kind as usize];
        let percent = latest.count_ones() * 100 / answers.max(1);
        let holds = answers >= FEWEST_ANSWERS && percent >= SYSTEMATIC_PERCENT;
        (holds && last_seen?.elapsed() < LAPSE).then_some(percent)
    }

    /// For a server that has come up anew.
    pub fn forget_latest(&mut self) {
        self.0 = self.0.map(|rate| Rate { total: rate.total, ..Rate::default() });
    }

    /// A sentence on each systematic fault.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        DefectKind::ALL.into_iter().filter_map(|kind| {
            let (percent, (symptom, cause)) = (self.systematic(kind)?, kind.symptom_and_cause());
            Some(format!("{symptom} in {percent}% of answers: {cause}"))
        })
    }
}
