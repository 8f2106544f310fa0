//! Has another backend go on from the very text that the client has.

use std::sync::Arc;
use std::time::Duration;

use plumbline_fleet::backend::Backend;
use plumbline_guard::Level;
use plumbline_request::exchange::{Exchange, Outgoing};
use plumbline_request::fault::{Cause, Fault};
use plumbline_request::upstream::Sending;
use tokio::time::Instant;

use super::continuation::Continuation;
use super::leg::Leg;
use super::resume_point::{Means, ResumePoint};
use crate::attempt::{self, Attempt, LONG_TIMEOUT, Miss, SHORT_TIMEOUT};
use crate::log::AnswerLog;
use crate::loop_monitor::first_chars;
use crate::seam::Seam;
use crate::source::Source;

pub struct ExactJoin<'a> {
    fault: Fault,
    point: ResumePoint<'a>,
    /// Of the request that has just been written: its seam, and the name of its method.
    planned: Option<(Seam, &'static str)>,
    /// What to try on the same backend if it refuses that request, or writes something else.
    second_best: Option<Means>,
}

impl<'a> ExactJoin<'a> {
    pub fn new(fault: Fault, point: ResumePoint<'a>) -> Self {
        Self { fault, point, planned: None, second_best: None }
    }

    /// Reads a leg until it has text for the client, or shows a fault first.
    ///
    /// After a loop, text that repeats doesn't count however long it has waited, or a slow backend
    /// would win the answer by repeating.
    async fn await_first_text(&self, log: &mut AnswerLog, leg: &mut Leg) -> Result<(), Miss> {
        let (is_for_loop, start) = (self.fault.cause() == Cause::Loop, Instant::now());
        loop {
            let now = Instant::now();
            match leg.source.fault() {
                Some(_) if leg.source.diverged() => return Err(Miss::Diverged),
                Some((_, Fault::Refused)) => return Err(Miss::Rejected),
                Some((_, fault)) if fault.cause() != Cause::Loop => return Err(Miss::Fault(fault)),
                Some(_) if is_for_loop => return Err(Miss::Repeats),
                // After a break, text that repeats is better than none. It is dealt with next.
                Some(_) => return Ok(()),
                None if leg.ended_unfinished() => return Err(Miss::Diverged),
                None if leg.offers_text(if is_for_loop { start } else { now }) => return Ok(()),
                None => {}
            }
            if !leg.read(log, now) {
                leg.wait(log, now).await;
            }
        }
    }
}

impl Attempt for ExactJoin<'_> {
    type Answer = (Box<Leg>, &'static str);

    fn timeout(&self) -> Option<Duration> {
        let is_suspect = matches!(self.fault, Fault::Loop(alarm) if alarm.level == Level::Suspect);
        Some(if is_suspect { SHORT_TIMEOUT } else { LONG_TIMEOUT })
    }

    async fn request(
        &mut self,
        exchange: &Arc<Exchange>,
        backend: &Arc<Backend>,
        steers: bool,
    ) -> Result<Outgoing, Miss> {
        self.second_best = None;
        let Continuation { request, method, seam, second_best } =
            Continuation::plan(exchange, backend, steers, self.point).await?;
        (self.planned, self.second_best) = (Some((seam, method)), second_best);
        Ok(request)
    }

    async fn accept(
        &mut self,
        log: &mut AnswerLog,
        sending: Sending,
    ) -> Result<Self::Answer, Miss> {
        let upstream = attempt::success(sending).await?;
        let (seam, method) = self.planned.take().ok_or(Miss::CannotMove)?;
        let ResumePoint { choice, delivered, .. } = self.point;
        let handed = (&*delivered.reasoning, &*delivered.content);
        let part = log.begin_part(upstream.backend(), upstream.overrides.is_nudged, handed);
        let source = Source::new(&log.exchange, upstream, part).joined_by(seam);
        let mut leg = Box::new(Leg::new(&log.exchange, source));
        let (channel, text) = delivered.last_passage();
        let before_loop = match self.fault {
            Fault::Loop(alarm) if alarm.channel == channel => first_chars(text, alarm.onset),
            _ => text,
        };
        leg.source.monitor.recall(choice, channel, before_loop);
        match self.await_first_text(log, &mut leg).await {
            Ok(()) => Ok((leg, method)),
            Err(miss) => {
                leg.discard(log);
                Err(miss)
            }
        }
    }

    /// A template may refuse an open message, and still answer the request itself.
    fn rephrase(&mut self, miss: Miss) -> bool {
        let means =
            self.second_best.take().filter(|_| matches!(miss, Miss::Rejected | Miss::Diverged));
        self.point.means = means.unwrap_or(Means::WholeWords);
        means.is_some()
    }
}
