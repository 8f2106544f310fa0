//! Who hears of an answer once it has ended.

use http::{HeaderMap, HeaderValue};
use plumbline_net::headers;
use plumbline_request::observer::{FirstAttempt, Outcome, Report};

use super::AnswerLog;

impl AnswerLog {
    /// Counts the answer under its [`AnswerLog::outcome`], once, and tells the observer.
    pub fn conclude(&mut self, prompt_tokens: Option<u64>) {
        if std::mem::replace(&mut self.concluded, true) {
            return;
        }
        let (outcome, label) =
            (self.outcome, self.outcome.name(self.successful_rescue().is_some()));
        if matches!(outcome, Outcome::Ended | Outcome::Failed) {
            self.pay_for_attempts(0);
            let (request_id, trace_id) = (&self.exchange.id, self.exchange.trace_id());
            tracing::warn!(
                request_id,
                trace_id,
                backend = self.origin.name(),
                outcome = label,
                "not rescued"
            );
        }
        let (finding, times) = (self.take_finding(), self.stopwatch.times);
        let Self { exchange, origin, first_tried, .. } = self;
        exchange.span.set("plumbline.outcome", label);
        if let Some(finding) = &finding {
            exchange.span.set("plumbline.incident.kind", finding.kind);
            exchange.span.set("plumbline.incident.reason", finding.reason);
        }
        let metrics = exchange.metrics();
        let series = metrics.of_backend(origin.name());
        series.answers.count(label);
        if outcome == Outcome::Complete {
            series.answer_duration.observe(exchange.arrived.elapsed().as_secs_f64());
        }
        if origin.id == first_tried.id {
            let is_first_turn =
                exchange.request.info.conversation.is_some_and(|it| it.is_first_turn);
            let first_turn = times.first_token.filter(|_| is_first_turn);
            first_turn.into_iter().for_each(|it| series.first_turn_latency.observe(it));
            times.between_tokens.into_iter().for_each(|it| series.time_between_tokens.observe(it));
        }
        if exchange.request.info.stream {
            metrics.of_process().hold_delay.observe(self.longest_hold.as_secs_f64());
        }
        // An answer that was refused or abandoned before anything was seen says nothing.
        let ran_to_end = outcome == Outcome::Complete && origin.id == first_tried.id;
        let first_attempt = self.first_attempt.or(ran_to_end.then(FirstAttempt::default));
        if let Some(attempt) = first_attempt {
            metrics.of_backend(first_tried.name()).first_attempts.count(attempt.name());
        }
        self.observer.concluded(Report {
            exchange,
            outcome,
            first_tried,
            first_attempt,
            was_busy: self.was_busy,
            origin,
            rescued: self.rescued,
            events: std::mem::take(&mut self.events),
            parts: std::mem::take(&mut self.parts),
            prompt_tokens: prompt_tokens.filter(|_| !self.handed_over),
            times,
            finding,
        });
    }

    /// Names the cause in a response's head, if a rescue gave that response.
    pub fn mark(&self, head: &mut HeaderMap) {
        if let Some(cause) = self.successful_rescue() {
            head.insert(headers::RESCUED, HeaderValue::from_static(cause.name()));
        }
    }
}

impl Drop for AnswerLog {
    fn drop(&mut self) {
        self.outcome = Outcome::Abandoned;
        self.conclude(None);
    }
}
