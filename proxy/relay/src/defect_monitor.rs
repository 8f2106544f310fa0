//! Runs the checks for broken answers over a response's deltas, each choice alone.

use plumbline_protocol::defect::{Defect, Inspector, Place};
use plumbline_protocol::event::Delta;
use plumbline_protocol::request::{Medium, Resume};
use plumbline_request::exchange::Exchange;
use plumbline_request::observer::Inspection;

use crate::delivered::Delivered;
use crate::per_choice::PerChoice;

#[derive(Default)]
pub struct DefectMonitor {
    /// None if the answer isn't checked.
    choices: usize,
    inspectors: PerChoice<Box<Inspector>>,
    /// Of an answer with one choice: how far it has come, and from where it may turn out broken.
    place: Option<Place>,
    doubts_from: Option<Place>,
    is_settled: bool,
}

impl DefectMonitor {
    pub fn new(exchange: &Exchange) -> Self {
        let info = &exchange.request.info;
        // A plain completion has no calls, and its prompt may be any markup.
        let is_checked = info.medium == Medium::Text
            && info.resume != Resume::ByPrompt
            && !info.is_watched_only
            && !exchange.plan.guard.checks.are_off();
        Self { choices: if is_checked { info.choices } else { 0 }, ..Self::default() }
    }

    /// Shows the checks what came before this response.
    pub fn recall(&mut self, exchange: &Exchange, choice: usize, delivered: &Delivered) {
        if choice >= self.choices {
            return;
        }
        let inspector = self.inspectors.get_or_default(choice);
        exchange.with_checks(|context| {
            inspector.recall(context, &delivered.reasoning, &delivered.content, &delivered.calls)
        });
        if delivered.extras.has_content() {
            inspector.close();
        }
    }

    /// Gives what the checks made of a choice, once.
    pub fn read(
        &mut self,
        exchange: &Exchange,
        delta: &Delta,
    ) -> Option<(Inspection, Option<Defect>)> {
        if delta.choice >= self.choices {
            return None;
        }
        let inspector = self.inspectors.get_or_default(delta.choice);
        if inspector.is_closed() {
            return None;
        }
        let defect = exchange.with_checks(|context| {
            let defect = inspector.read(context, delta);
            self.doubts_from = inspector.doubts_from(context);
            defect
        });
        (self.place, self.is_settled) = (Some(inspector.place()), inspector.is_closed());
        (defect.is_some() || delta.finish.is_some()).then(|| {
            let inspection = Inspection {
                defect: defect.map(|defect| defect.kind),
                has_calls: inspector.has_calls(),
                has_format: exchange.expected.format().is_some(),
            };
            (inspection, defect)
        })
    }

    /// For a response with a part that we can't read, which may be what the request asked for.
    pub fn give_up(&mut self) {
        (self.choices, self.is_settled) = (0, true);
    }

    /// Where the text that has been read ends.
    pub fn place(&self) -> Option<Place> {
        self.place
    }

    /// Whether text that ends at `place`, or a call, should wait for the finish.
    pub fn holds(&self, place: Option<Place>, has_calls: bool) -> bool {
        let is_doubted = self.doubts_from.is_some_and(|from| Some(from) < place);
        self.choices == 1 && !self.is_settled && (has_calls || is_doubted)
    }
}
