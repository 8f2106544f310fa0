//! A response that only may be looping runs on while another backend is asked.
//!
//! It wins if it finishes or brings news. The second wins once it has news of its own, and the first
//! has forfeited. So a list that is about to end never loses to "and so on".

use std::time::Duration;

use plumbline_guard::{COUNTING_PROOF, Level, MAX_LAG};
use plumbline_protocol::event::Finish;
use plumbline_request::fault::{Fault, LoopAlarm};
use tokio::time::Instant;

use crate::attempt::{LONG_TIMEOUT, Miss, SHORT_TIMEOUT};
use crate::leg::Leg;
use crate::log::AnswerLog;

/// However fast the first writes, the second has this long to bring news.
const HEAD_START: Duration = Duration::from_secs(2);
/// A first that is silent for this long is not about to finish, unless a tool parser is at work.
const SILENCE: Duration = Duration::from_secs(5);

pub struct Race<'a> {
    pub first: &'a mut Leg,
    alarm: LoopAlarm,
    started: Instant,
    /// When the current second was asked.
    asked: Instant,
}

impl<'a> Race<'a> {
    pub fn new(first: &'a mut Leg, alarm: LoopAlarm) -> Self {
        let now = Instant::now();
        Self { first, alarm, started: now, asked: now }
    }

    pub fn next_second(&mut self) {
        self.asked = Instant::now();
    }

    /// Does `work` for a second that has nothing to show yet.
    pub async fn beside<T>(
        &mut self,
        log: &mut AnswerLog,
        work: impl Future<Output = Result<T, Miss>>,
    ) -> Result<T, Miss> {
        let mut work = std::pin::pin!(work);
        loop {
            self.has_second_won(log, false)?;
            tokio::select! {
                done = &mut work => return done,
                () = self.wait() => {}
            }
        }
    }

    /// Reads what has come of the first. The error says that the second is out.
    pub fn has_second_won(&mut self, log: &mut AnswerLog, has_news: bool) -> Result<bool, Miss> {
        let now = Instant::now();
        loop {
            // Repetition that has been followed by news has ended.
            let stands = self.first.source.monitor.alarm(self.alarm.choice);
            let alarm = stands
                .filter(|it| it.stretch == self.alarm.stretch && it.finish != Some(Finish::Stop))
                .ok_or(Miss::NotNeeded)?;
            self.alarm = if self.alarm.is_proven() { self.alarm } else { alarm };
            if !(self.is_running() && self.first.read(log, now)) {
                break;
            }
        }
        let (alarm, waited) = (self.alarm, now - self.asked);
        let length = self.first.source.monitor.length(alarm.choice).saturating_sub(alarm.onset);
        let is_out_of_time =
            self.first.hold.max_hold.is_some_and(|most| now >= self.started + most);
        let is_silent = log.exchange.request.info.tools == 0
            && self.first.hold.last_arrival().is_none_or(|at| now >= at + SILENCE);
        let has_forfeited = !self.is_running()
            || is_silent
            || alarm.is_replaceable()
            || (alarm.is_senseless && is_out_of_time)
            || (alarm.level == Level::Certain && length >= COUNTING_PROOF);
        // A second that has left the pattern is some evidence, and buys more time.
        let most_lag = if has_news { 2 * MAX_LAG } else { MAX_LAG };
        let lags = alarm.level == Level::Suspect && length > most_lag && self.is_running();
        match alarm.is_proven() {
            false if self.first.hold.is_full() && !alarm.is_replaceable() => Err(Miss::NotNeeded),
            _ if has_news && has_forfeited => Ok(true),
            true if waited >= LONG_TIMEOUT => Err(Miss::TimedOut),
            false if is_out_of_time || (lags && waited >= HEAD_START) => Err(Miss::NotNeeded),
            false if !has_news && waited >= SHORT_TIMEOUT => Err(Miss::TimedOut),
            _ => Ok(false),
        }
    }

    /// Whether the first is a series, which a second can't improve on by just stopping.
    pub fn is_series(&self) -> bool {
        self.alarm.kind.is_series()
    }

    /// Returns when more of the first has come, or it is time to look again.
    pub async fn wait(&mut self) {
        let now = Instant::now();
        let limits =
            [HEAD_START, SHORT_TIMEOUT, LONG_TIMEOUT].map(|limit| Some(self.asked + limit));
        let silence = self.first.hold.last_arrival().map(|at| at + SILENCE);
        let cap = self.first.hold.max_hold.map(|most| self.started + most);
        // A time that has only just passed may not have been looked at, so no wait is long.
        let times = limits.into_iter().chain([silence, cap]).flatten().filter(|&at| at > now);
        let wake = times.fold(now + HEAD_START, Instant::min);
        if self.is_running() {
            self.first.wait(Some(wake)).await;
        } else {
            tokio::time::sleep_until(wake).await;
        }
    }

    /// Whether the first may yet finish, and is being read.
    fn is_running(&self) -> bool {
        let Leg { source, hold, .. } = &*self.first;
        let has_broken = source
            .fault()
            .is_some_and(|(_, fault)| !matches!(fault, Fault::Loop(_) | Fault::Broken(_)));
        let is_over = self.alarm.is_proven() || self.alarm.finish.is_some() || source.has_ended();
        !(is_over || has_broken || hold.is_full())
    }
}
