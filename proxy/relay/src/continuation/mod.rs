//! Has a backend go on from the very text that there is.
//!
//! A loop that has to be steered goes on in two requests. The first writes a bridge of a few tokens
//! under a repetition penalty, so that the repeat doesn't start again. The second writes the rest
//! with the client's own settings, since a penalty on all of it would spoil code and JSON.

mod by_ids;
mod by_prefill;
mod by_prompt;
mod race;
mod request;
mod resume_point;
pub mod trial;

use std::sync::Arc;
use std::time::Duration;

use plumbline_fleet::backend::Backend;
use plumbline_protocol::event::{Event, Finish, Payload};
use plumbline_request::exchange::Outgoing;
use plumbline_request::fault::{Cause, Fault};
use plumbline_request::upstream::{FROZEN_AFTER, Sending, Upstream};
use tokio::time::Instant;

use crate::attempt::{self, Attempt, LONG_TIMEOUT, Miss};
use crate::leg::Leg;
use crate::log::AnswerLog;
use crate::loop_monitor::Marks;
use crate::source::Source;
pub use race::Race;
use request::{Continuation, Plan};
use resume_point::Means;
pub use resume_point::ResumePoint;

pub struct ExactJoin<'a> {
    fault: Fault,
    point: ResumePoint<'a>,
    /// With the response that it is to replace, if that loops.
    race: Option<Race<'a>>,
    /// Of the request that has just been written.
    plan: Option<Plan>,
    /// What to try on the same backend if it refuses that request, or writes something else.
    second_best: Option<Means>,
}

impl<'a> ExactJoin<'a> {
    pub fn new(fault: Fault, point: ResumePoint<'a>, race: Option<Race<'a>>) -> Self {
        Self { fault, point, race, plan: None, second_best: None }
    }

    /// Has the answer go on from a `bridge` that has been written, with the client's own settings.
    async fn cross(&self, log: &mut AnswerLog, bridge: &mut Leg) -> Result<Box<Leg>, Miss> {
        let (mut so_far, events) = (self.point.delivered.clone(), take_prose(bridge));
        events.iter().flat_map(Event::deltas).for_each(|delta| so_far.record(delta));
        let point = ResumePoint { delivered: &so_far, ahead: "", ..self.point };
        let (exchange, backend) = (Arc::clone(&log.exchange), bridge.source.backend());
        let Continuation { request, plan, .. } =
            Continuation::plan(&exchange, backend, false, point).await?;
        // From the start, and with the same settings, it would only loop again.
        if !plan.goes_on {
            return Err(Miss::CannotMove);
        }
        let upstream = attempt::success(Sending::new(&exchange, backend, request, FROZEN_AFTER));
        let mut leg = point.join(log, upstream.await?, plan);
        let now = Instant::now();
        events
            .into_iter()
            .for_each(|event| leg.hold.push(&exchange, event, (Marks::new(), None), now));
        Ok(leg)
    }

    async fn steer(&self, log: &mut AnswerLog, leg: &mut Box<Leg>) -> Result<(), Miss> {
        trial::await_finish(log, leg).await?;
        if trial::finish_of(leg) != Some(Finish::Length) {
            return Ok(());
        }
        let next = self.cross(log, leg).await?;
        std::mem::replace(leg, next).discard(log);
        trial::await_soundness(log, leg, self.point.choice).await
    }
}

impl Attempt for ExactJoin<'_> {
    type Answer = (Box<Leg>, &'static str);

    /// A race keeps its own time.
    fn timeout(&self, steers: bool) -> Option<Duration> {
        (steers || self.race.is_none()).then_some(LONG_TIMEOUT)
    }

    async fn request(
        &mut self,
        log: &mut AnswerLog,
        backend: &Arc<Backend>,
        steers: bool,
    ) -> Result<Outgoing, Miss> {
        self.second_best = None;
        self.race.take_if(|_| steers);
        if steers && self.point.delivered.is_json(&log.exchange) {
            self.point.means.lacks_grammar = true;
        }
        let exchange = Arc::clone(&log.exchange);
        let planning = Continuation::plan(&exchange, backend, steers, self.point);
        let Continuation { request, plan, second_best } = match &mut self.race {
            Some(race) => {
                race.next_second();
                race.beside(log, planning).await?
            }
            None => planning.await?,
        };
        // A grammar can't be taken up in the middle. If writing all of it again fails, it is dropped.
        let may_drop_grammar = self.fault.cause() == Cause::Loop
            && !plan.lacks_grammar
            && self.point.delivered.is_json(&exchange);
        let without_grammar = Means { lacks_grammar: true, ..Means::default() };
        self.second_best = second_best.or(may_drop_grammar.then_some(without_grammar));
        self.plan = Some(plan);
        Ok(request)
    }

    async fn accept(
        &mut self,
        log: &mut AnswerLog,
        sending: Sending,
    ) -> Result<Self::Answer, Miss> {
        let upstream = match &mut self.race {
            Some(race) => race.beside(log, attempt::success(sending)).await?,
            None => attempt::success(sending).await?,
        };
        let plan = self.plan.take().ok_or(Miss::CannotMove)?;
        let Plan { method, is_bridge, lacks_grammar, .. } = plan;
        let (choice, steers) = (self.point.choice, upstream.overrides.is_nudged);
        let mut leg = self.point.join(log, upstream, plan);
        let tried = match self.fault.cause() {
            _ if is_bridge => self.steer(log, &mut leg).await,
            _ if steers => trial::await_soundness(log, &mut leg, choice).await,
            Cause::Loop => trial::await_news(log, &mut leg, choice, self.race.as_mut()).await,
            Cause::Broken => trial::await_finish(log, &mut leg).await,
            _ => trial::await_text(log, &mut leg).await,
        };
        let tried = match tried {
            Ok(()) if lacks_grammar => trial::await_valid_finish(log, &mut leg).await,
            tried => tried,
        };
        match tried {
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
        self.point.means = means.unwrap_or_default();
        means.is_some()
    }
}

impl ResumePoint<'_> {
    /// Makes a leg of the response that goes on from here.
    fn join(self, log: &mut AnswerLog, upstream: Upstream, mut plan: Plan) -> Box<Leg> {
        let Self { choice, delivered, left_out, .. } = self;
        let handed = std::mem::take(&mut plan.seam.handed);
        let part = log.begin_part(upstream.backend(), upstream.overrides.is_nudged, handed);
        let mut source = Source::new(&log.exchange, upstream, part).joined_by(plan.seam);
        let (channel, text) = delivered.last_passage();
        let length = text.chars().count() + left_out.chars().count();
        source.monitor.recall(choice, channel, text, length);
        source.checks.recall(&log.exchange, choice, delivered);
        Box::new(Leg::new(&log.exchange, source))
    }
}

/// A bridge's events without its finish, and up to any tool call, which nothing could continue.
fn take_prose(bridge: &mut Leg) -> Vec<Event> {
    let is_prose = |event: &Event| {
        event.deltas().iter().all(|delta| delta.calls.is_empty() && !delta.extras.has_content())
    };
    let mut events: Vec<_> =
        std::iter::from_fn(|| bridge.hold.pop()).take_while(is_prose).collect();
    for event in &mut events {
        if let Payload::Chunk(chunk) = &mut event.payload {
            chunk.deltas.iter_mut().for_each(|delta| delta.finish = None);
        }
    }
    events
}
