//! Has another backend give the whole answer anew.

use std::sync::Arc;
use std::time::Duration;

use plumbline_fleet::backend::Backend;
use plumbline_protocol::event::Finish;
use plumbline_protocol::request::Medium;
use plumbline_request::exchange::{Outgoing, Overrides};
use plumbline_request::fault::{Cause, Fault, LoopAlarm};
use plumbline_request::upstream::Sending;

use super::Buffer;
use crate::attempt::{self, Attempt, LONG_TIMEOUT, Miss, SHORT_TIMEOUT};
use crate::log::AnswerLog;
use crate::source::Source;

/// A second answer may take this many times as long as the first, on top of the usual timeout.
const SLOWER_FALLBACK: u32 = 4;

pub struct Restart {
    /// The first answer came, and stands unless the second is better.
    keeps_first: bool,
    /// The first answer may be a good one.
    has_way_back: bool,
    /// Whether the first was asked for as a stream, and whether the next one is.
    first_as_stream: bool,
    as_stream: bool,
    timeout: Option<Duration>,
    /// The size of the first answer, if that is kept while the second is read.
    kept_bytes: usize,
}

impl Restart {
    /// `bytes` of the first answer have been read.
    pub fn after(first: &Source, fault: Fault, bytes: usize) -> Self {
        let is_for_loop = fault.cause() == Cause::Loop;
        let is_broken = matches!(fault, Fault::Broken(_));
        let keeps_first = is_for_loop || is_broken;
        let is_suspect = is_broken || matches!(fault, Fault::Loop(alarm) if !alarm.is_proven());
        let can_go_out = !first.upstream.overrides.as_stream;
        let usual = if is_suspect && can_go_out { SHORT_TIMEOUT } else { LONG_TIMEOUT };
        let as_stream = first.upstream.overrides.as_stream;
        Self {
            keeps_first,
            has_way_back: keeps_first || fault == Fault::Frozen,
            first_as_stream: as_stream,
            as_stream,
            timeout: keeps_first
                .then(|| usual + first.upstream.sent_at.elapsed() * SLOWER_FALLBACK),
            kept_bytes: if keeps_first { bytes } else { 0 },
        }
    }
}

impl Attempt for Restart {
    type Answer = Box<Buffer>;

    fn timeout(&self, _: bool) -> Option<Duration> {
        self.timeout
    }

    async fn request(
        &mut self,
        log: &mut AnswerLog,
        backend: &Arc<Backend>,
        _: bool,
    ) -> Result<Outgoing, Miss> {
        let exchange = &log.exchange;
        let limit = exchange.generation.config.limits.buffered_size;
        if self.kept_bytes > 0 && !exchange.process.memory.has_room(self.kept_bytes as u64, limit) {
            return Err(Miss::NoMemory);
        }
        let overrides = Overrides { as_stream: self.as_stream, ..Overrides::default() };
        exchange.outgoing(backend, overrides).await.map_err(|_| Miss::CannotMove)
    }

    async fn accept(&mut self, log: &mut AnswerLog, sending: Sending) -> Result<Box<Buffer>, Miss> {
        let upstream = attempt::success(sending).await?;
        let part = log.begin_part(upstream.backend(), false, Default::default());
        let mut next = Box::new(Buffer::new(&log.exchange, upstream, part));
        // A recording may hold no words, but a text answer has choices.
        let needs_choices = self.has_way_back && log.exchange.request.info.medium == Medium::Text;
        let miss = loop {
            match next.read_until_fault(log).await {
                None if needs_choices && next.tokens.is_empty() => break Miss::Diverged,
                None => return Ok(next),
                Some(_) if next.is_unreadable => break Miss::Diverged,
                Some(fault) if !matches!(fault.cause(), Cause::Loop | Cause::Broken) => {
                    break Miss::Fault(fault);
                }
                // After a break, any answer is better than none. Its fault is dealt with next.
                Some(_) if !self.keeps_first => return Ok(next),
                Some(Fault::Broken(_)) => break Miss::Broken,
                Some(Fault::Loop(alarm)) if may_be_sound(alarm) => _ = next.source.take_fault(),
                Some(_) => break Miss::Repeats,
            }
        };
        log.discarded(next.source.backend(), next.tokens_read());
        Err(miss)
    }

    fn rephrase(&mut self, miss: Miss) -> bool {
        let takes_back_stream = self.as_stream && miss == Miss::Diverged;
        self.as_stream = self.first_as_stream && !takes_back_stream;
        takes_back_stream
    }
}

/// Repetition that has ended, or may yet, is no reason to prefer the answer that looped.
fn may_be_sound(alarm: LoopAlarm) -> bool {
    !(alarm.is_proven() || alarm.is_replaceable() || alarm.finish == Some(Finish::Length))
}
