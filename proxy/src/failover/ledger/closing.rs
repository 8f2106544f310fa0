//! Who hears of an answer once it has ended.

use super::{Ledger, Outcome};
use crate::failover::Cause;
use crate::incidents::Incident;
use crate::rollout::FirstAttempt;

impl Ledger {
    /// Closes the books, once, and hands the exchange to the checks that run after it.
    pub fn conclude(&mut self, outcome: Outcome, prompt_tokens: Option<u64>) {
        if std::mem::replace(&mut self.concluded, true) {
            return;
        }
        let (exchange, origin) = (&self.exchange, &self.origin);
        let shared = &exchange.shared;
        let label = match outcome {
            Outcome::Complete if self.rescued.is_some() => "rescued",
            Outcome::Complete => "complete",
            Outcome::Ended => "ended",
            Outcome::Failed => "failed",
            Outcome::Refused => "refused",
            Outcome::Abandoned => "abandoned",
        };
        let series = shared.metrics.of_backend(origin.name());
        series.answers.count(label);
        if outcome == Outcome::Complete {
            series.answer_duration.observe(exchange.arrived.elapsed().as_secs_f64());
        }
        if exchange.asked.stream {
            shared.metrics.of_process().hold_delay.observe(self.longest_hold.as_secs_f64());
        }
        origin.tally().answers += 1;
        // An answer that was refused or abandoned before anything was seen says nothing.
        let ran_to_end = outcome == Outcome::Complete && origin.id == self.first_tried.id;
        if let Some(attempt) = self.first_attempt.or(ran_to_end.then(FirstAttempt::default)) {
            shared.metrics.of_backend(self.first_tried.name()).first_attempts.count(attempt.name());
            exchange.ticket.first_attempt(attempt);
        }
        if matches!(outcome, Outcome::Ended | Outcome::Failed) {
            tracing::warn!(
                request_id = exchange.id,
                trace_id = exchange.trace_id(),
                backend = origin.name(),
                outcome = label,
                "not rescued"
            );
        }
        if outcome == Outcome::Complete && self.rescued.is_some() && self.paid {
            shared.budget.refund();
        }
        if let Some(cause) = self
            .rescued
            .or((outcome == Outcome::Ended).then_some(Cause::Loop))
            .filter(|_| !self.events.is_empty())
        {
            let incident =
                Incident::new(shared, "rescue", cause.name(), &self.first_tried).about(exchange);
            let events = std::mem::take(&mut self.events).into();
            shared
                .incidents
                .file(shared, incident.with("outcome", label.into()).with("events", events));
        }
        origin.record().earn(shared.config.shadow.probe_share.get());
        let prompt_tokens = prompt_tokens.filter(|_| !self.handed_over);
        if matches!(outcome, Outcome::Complete | Outcome::Ended) {
            shared.verifier.offer(exchange, origin, prompt_tokens);
        }
        // Abandoned answers are scored too, or a client could keep the unlikely ones and drop the rest.
        if outcome != Outcome::Refused && self.parts.iter().any(|part| part.was_heard) {
            shared.shadow.offer(exchange, std::mem::take(&mut self.parts), prompt_tokens);
        }
    }
}

impl Drop for Ledger {
    fn drop(&mut self) {
        self.conclude(Outcome::Abandoned, None);
    }
}
