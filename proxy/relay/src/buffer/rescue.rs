//! How a whole answer is rescued: anew on another backend, or steered from the onset of its loop.

use std::sync::Arc;
use std::time::Duration;

use plumbline_fleet::backend::Backend;
use plumbline_protocol::event::Delta;
use plumbline_request::exchange::Outgoing;
use plumbline_request::upstream::Sending;

use super::{Buffer, Restart};
use crate::attempt::{Attempt, Miss};
use crate::continuation::{ExactJoin, trial};
use crate::delivered::Delivered;
use crate::leg::Leg;
use crate::log::AnswerLog;

pub struct Rescue<'a> {
    pub restart: Restart,
    /// For a loop that can be continued.
    pub join: Option<ExactJoin<'a>>,
    pub steers: bool,
}

pub enum Rescued {
    Anew(Box<Buffer>),
    /// All that follows the onset, and who wrote it.
    Steered(Box<Delta>, Arc<Backend>),
}

impl Attempt for Rescue<'_> {
    type Answer = Rescued;

    fn timeout(&self, steers: bool) -> Option<Duration> {
        self.restart.timeout(steers)
    }

    async fn request(
        &mut self,
        log: &mut AnswerLog,
        backend: &Arc<Backend>,
        steers: bool,
    ) -> Result<Outgoing, Miss> {
        self.steers = steers;
        match self.join.as_mut().filter(|_| steers) {
            Some(join) => join.request(log, backend, steers).await,
            None => self.restart.request(log, backend, steers).await,
        }
    }

    async fn accept(&mut self, log: &mut AnswerLog, sending: Sending) -> Result<Rescued, Miss> {
        let Some(join) = self.join.as_mut().filter(|_| self.steers) else {
            return self.restart.accept(log, sending).await.map(Rescued::Anew);
        };
        let (mut leg, _) = join.accept(log, sending).await?;
        let (rest, backend) = (read_rest(log, &mut leg).await, Arc::clone(leg.source.backend()));
        leg.discard(log);
        Ok(Rescued::Steered(Box::new(rest?), backend))
    }

    fn rephrase(&mut self, miss: Miss) -> bool {
        match self.join.as_mut().filter(|_| self.steers) {
            Some(join) => join.rephrase(miss),
            None => self.restart.rephrase(miss),
        }
    }
}

/// All of a leg's text, as one delta.
async fn read_rest(log: &mut AnswerLog, leg: &mut Leg) -> Result<Delta, Miss> {
    let mut so_far = Delivered::default();
    let mut rest = Delta::default();
    while rest.finish.is_none() {
        trial::await_finish(log, leg).await?;
        for event in std::iter::from_fn(|| leg.hold.pop()) {
            for delta in event.deltas() {
                so_far.record(delta);
                (rest.choice, rest.finish) = (delta.choice, rest.finish.or(delta.finish));
                rest.stop_string = rest.stop_string.take().or(delta.stop_string.clone());
            }
        }
        if so_far.has_gaps {
            return Err(Miss::Diverged);
        }
    }
    let Delivered { reasoning, content, calls, extras, tokens, .. } = so_far;
    Ok(Delta { reasoning, content, calls, extras, tokens, ..rest })
}
