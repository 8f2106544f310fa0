//! Carries out in a stream what has been decided about a fault.

use std::sync::Arc;

use plumbline_config::OnLoop;
use plumbline_guard::Channel;
use plumbline_protocol::request::Medium;
use plumbline_protocol::transcript;
use plumbline_request::fault::{Cause, Fault, LoopAlarm};
use plumbline_request::observer::Outcome;
use serde_json::Value;

use super::{Stream, loose_join};
use crate::attempt::{self, Recovery};
use crate::buffer::{Buffer, Restart};
use crate::continuation::{ExactJoin, Race, ResumePoint};
use crate::onset;
use crate::source;

impl Stream {
    pub(super) async fn recover(&mut self) {
        let Some((choice, fault)) = self.legs.last_mut().and_then(|leg| leg.source.take_fault())
        else {
            return;
        };
        let held_since = self.legs.last().and_then(|leg| leg.hold.since());
        let recovery = match self.log.exchange.request.info.medium {
            Medium::Transcript => self.join_loosely(fault).await,
            Medium::Text | Medium::Speech => self.join_exactly(choice, fault).await,
        };
        if let Some(since) = held_since.filter(|_| fault.cause() == Cause::Loop) {
            self.log.longest_hold = self.log.longest_hold.max(since.elapsed());
        }
        self.client.mark_rescued(self.log.successful_rescue());
        match recovery {
            Recovery::TakenOver(()) => {}
            Recovery::GoOn => {
                if let (Fault::Loop(_), Some(leg)) = (fault, self.legs.last_mut()) {
                    leg.source.monitor.let_series_flow(choice);
                }
            }
            // The server's own finish says so.
            Recovery::End if fault == Fault::EndedAsLoop => {}
            Recovery::End => {
                if let Fault::Loop(alarm) = fault {
                    self.deliver_up_to_loop(alarm, true);
                }
                self.give_up_choice(choice);
                self.client.finish_as_loop(choice);
            }
            Recovery::OutOfTokens => {
                self.give_up_choice(choice);
                self.client.finish_at_length(choice);
            }
            Recovery::Fail(reported) => {
                if fault.cause() == Cause::Loop {
                    self.give_up_choice(choice);
                }
                self.fail(reported);
            }
        }
    }

    async fn join_exactly(&mut self, choice: usize, fault: Fault) -> Recovery<()> {
        let alarm = if let Fault::Loop(alarm) = fault { Some(alarm) } else { None };
        if let Some(alarm) = alarm.filter(|it| it.is_proven()) {
            self.deliver_up_to_loop(alarm, false);
        }
        let Some(leg) = self.legs.last_mut() else { return Recovery::GoOn };
        let (delivered, state) =
            (&*self.client.delivered(choice), self.choices.entry(choice).or_default());
        state.is_rigid = delivered.is_rigid(&self.log.exchange);
        state.is_json = delivered.is_json(&self.log.exchange);
        state.is_running = leg.source.has_open_choices();
        state.keeps_broken |=
            matches!(fault, Fault::Broken(defect) if delivered.has_some_of(defect));
        let (channel, text) = delivered.last_passage();
        let copies =
            alarm.filter(|alarm| alarm.channel == channel && (!state.is_rigid || state.is_json));
        let end = match (copies, fault) {
            (Some(alarm), _) => onset::before_copies(text, alarm),
            (_, Fault::Broken(defect)) => onset::before_defect(text, channel, defect),
            _ => text.len(),
        };
        let shortened = (end < text.len()).then(|| delivered.up_to(channel, end));
        let (from, ahead) = (Arc::clone(leg.source.backend()), leg.held_prose(choice, channel));
        let handed = shortened.as_ref().unwrap_or(delivered);
        let point =
            ResumePoint { left_out: &text[end..], ..ResumePoint::new(choice, handed, &ahead) };
        let (log, seam) = (&mut self.log, text.chars().count());
        let recovery = match alarm {
            Some(alarm) => {
                let mut join = ExactJoin::new(fault, point, Some(Race::new(leg, alarm)));
                attempt::recover(log, &from, fault, state, &mut join, std::future::pending()).await
            }
            None => {
                let (mut join, resumed) =
                    (ExactJoin::new(fault, point, None), leg.source.upstream.resumed());
                attempt::recover(log, &from, fault, state, &mut join, resumed).await
            }
        };
        recovery.map(|(next, method)| {
            self.latest = Arc::clone(next.source.backend());
            let id = self.client.completion_id();
            self.log.took_over(&from, &self.latest, fault.cause(), method, id.as_deref());
            self.log.note_seam(choice, channel, seam);
            self.give_up_choice(choice);
            self.legs.push(*next);
        })
    }

    /// Lets out what is held from before a proven loop, to the end of its sentence. If the client
    /// has some of the loop already, that sentence is finished only where the answer `ends` with it.
    fn deliver_up_to_loop(&mut self, alarm: LoopAlarm, ends: bool) {
        let LoopAlarm { choice, channel, .. } = alarm;
        let exchange = &self.log.exchange;
        let is_cut =
            source::acts_on_loops(exchange) && exchange.request.info.medium == Medium::Text;
        let Some(leg) = self.legs.last_mut().filter(|_| is_cut) else { return };
        let delivered = self.client.delivered(choice);
        if delivered.has_gaps || delivered.is_rigid(exchange) {
            return;
        }
        let is_in_call = channel == Channel::ToolArguments;
        let channel = if is_in_call { Channel::Content } else { channel };
        let text = [delivered.prose(channel), &leg.held_prose(choice, channel)].concat();
        let had = delivered.prose(channel).len();
        let end = match is_in_call {
            true => text.len(),
            false => onset::clean_end(&text, if ends { had } else { 0 }, alarm),
        };
        let more = text[..end].trim_end_matches(' ').len().saturating_sub(had);
        self.client.start_rewriting();
        for event in leg.hold.take_start(choice, channel, more) {
            self.client.deliver(event);
        }
    }

    /// No server can continue a transcript, so another hears the whole recording.
    async fn join_loosely(&mut self, fault: Fault) -> Recovery<()> {
        let Some(leg) = self.legs.last_mut() else { return Recovery::GoOn };
        if self.client.delivered(0).has_gaps {
            return attempt::without_rescue(&mut self.log, fault);
        }
        let (from, state) = (Arc::clone(leg.source.backend()), self.choices.entry(0).or_default());
        let mut restart = Restart::after(&leg.source, fault, 0);
        let resumed = leg.source.upstream.resumed();
        match attempt::recover(&mut self.log, &from, fault, state, &mut restart, resumed).await {
            Recovery::TakenOver(mut second) => {
                second.take_over(&mut self.log, &from, fault).await;
                self.client.mark_rescued(Some(fault.cause()));
                self.add_what_is_missing(&mut second)
                    .await
                    .map_or_else(Recovery::Fail, Recovery::TakenOver)
            }
            other => {
                // That covered the whole recording, so nothing more can come of waiting.
                if fault.cause() == Cause::Loop
                    && self.log.exchange.plan.guard.on_loop == OnLoop::Failover
                {
                    state.has_moved_for_loop = true;
                    leg.hold.stop_holding();
                }
                other.map(drop)
            }
        }
    }

    async fn add_what_is_missing(&mut self, second: &mut Buffer) -> Result<(), Fault> {
        second.fill(&mut self.log).await?;
        let bytes = second.write_anew(&mut self.log).await.ok_or(Fault::Error)?;
        let mut whole =
            serde_json::from_slice(&bytes).ok().filter(Value::is_object).unwrap_or_default();
        let text = transcript::words(&bytes);
        let (at, needs_space) = loose_join::resume(&self.client.delivered(0).content, &text);
        let rest = [if needs_space { " " } else { "" }, &text[at..]].concat();
        whole["text"] = text.into();
        self.give_up_choice(0);
        self.client.finish_with(rest, &whole, self.log.outcome == Outcome::Ended);
        Ok(())
    }

    fn give_up_choice(&mut self, choice: usize) {
        self.client.start_rewriting();
        if let Some(leg) = self.legs.last_mut() {
            leg.mute(choice);
            if leg.is_spent() {
                self.retire();
            }
        }
    }

    /// Ends the whole stream with an error event: the backend's own, if it sent one.
    pub(super) fn fail(&mut self, fault: Fault) {
        self.log.outcome = Outcome::Failed;
        let mut theirs = None;
        if let Some(leg) = self.legs.last_mut() {
            std::iter::from_fn(|| leg.hold.pop()).for_each(|event| self.client.deliver(event));
            theirs = leg.source.upstream.take_error();
        }
        self.client.fail(theirs, &fault.to_api_error());
        while !self.legs.is_empty() {
            self.retire();
        }
    }
}
