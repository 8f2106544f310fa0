//! One backend's response as every sink reads it: joined to what the client has, watched by the
//! guard, and entered in the log.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use http::HeaderMap;
use plumbline_config::{Mode, OnBroken, OnLoop};
use plumbline_fleet::backend::Backend;
use plumbline_guard::{Level, LoopKind};
use plumbline_protocol::event::{Chunk, Event, Frame, Payload, Usage};
use plumbline_protocol::request::Medium;
use plumbline_protocol::speech::{self, SpeechLimiter};
use plumbline_request::exchange::Exchange;
use plumbline_request::fault::{Fault, LoopAlarm};
use plumbline_request::upstream::{self, Next, Upstream};

use crate::defect_monitor::DefectMonitor;
use crate::log::AnswerLog;
use crate::loop_monitor::{LoopMonitor, Marks};
use crate::seam::Seam;

const OVERRUN: LoopAlarm = LoopAlarm::on_the_wire(0, Level::Proven, LoopKind::Overrun);

pub struct Source {
    pub upstream: Upstream,
    pub monitor: LoopMonitor,
    pub checks: DefectMonitor,
    /// For speech whose length has a bound.
    pub limiter: Option<Box<SpeechLimiter>>,
    /// Joins a rescue's text to what the client has.
    pub seam: Option<Box<Seam>>,
    pub usage: Option<Usage>,
    /// Tokens that were read and can't be delivered.
    pub discarded: u64,
    /// Its number in the log.
    pub part: usize,
    /// Choices that it is still to finish.
    open: BTreeSet<usize>,
    /// Choices that were taken from it. Their deltas are dropped.
    muted: BTreeSet<usize>,
    /// Each with its choice, in the order in which they were found.
    faults: VecDeque<(usize, Fault)>,
    /// Set once nothing more is to be read. A fault here is that of every open choice.
    end: Option<Result<(), Fault>>,
    diverged: bool,
}

pub enum Read {
    /// With where each of its deltas ends. Take any fault before letting it out.
    Event(Event, Marks),
    /// There is a fault to take, or it has ended.
    NoEvent,
    /// Nothing more has arrived: wait on the upstream.
    Pending,
}

impl Source {
    pub fn new(exchange: &Exchange, upstream: Upstream, part: usize) -> Self {
        Self {
            monitor: LoopMonitor::new(exchange),
            checks: DefectMonitor::new(exchange),
            limiter: limiter(exchange, &upstream.head.headers),
            upstream,
            seam: None,
            usage: None,
            discarded: 0,
            part,
            open: (0..exchange.request.info.choices).collect(),
            muted: BTreeSet::new(),
            faults: VecDeque::new(),
            end: None,
            diverged: false,
        }
    }

    /// Makes this the source of a rescue, which finishes one choice.
    pub fn joined_by(self, seam: Seam) -> Self {
        Self { open: [seam.choice].into(), seam: Some(Box::new(seam)), ..self }
    }

    pub fn backend(&self) -> &Arc<Backend> {
        self.upstream.backend()
    }

    pub fn read(&mut self, log: &mut AnswerLog) -> Read {
        if self.end.is_some() {
            return Read::NoEvent;
        }
        match self.upstream.take_next() {
            Next::Pending => return Read::Pending,
            Next::Event(mut event) => {
                let marks = self.watch(log, &mut event);
                log.note_id_in(&event);
                return Read::Event(event, marks);
            }
            Next::End => {
                self.open.clear();
                self.end = Some(Ok(()));
            }
            Next::Fault(fault) if fault.is_final() => {
                if !self.open.is_empty() {
                    log.fault(self.upstream.backend(), fault);
                }
                self.end = Some(Err(fault));
            }
            // Only the ending is still to come, and that can be written here.
            Next::Fault(Fault::Frozen) if self.open.is_empty() && may_edit(&log.exchange) => {
                self.stop_reading()
            }
            Next::Fault(fault) => {
                self.faults.extend(self.open.first().map(|&choice| (choice, fault)));
                if fault == Fault::Refused {
                    self.open.clear();
                }
            }
        }
        Read::NoEvent
    }

    fn watch(&mut self, log: &mut AnswerLog, event: &mut Event) -> Marks {
        if self.limiter.is_some() {
            self.measure(log, event);
        }
        match &mut event.payload {
            Payload::Chunk(chunk) => {
                if log.exchange.request.info.is_stored {
                    log.store.note(&log.exchange, &self.upstream, chunk, &event.raw);
                }
                self.usage = chunk.usage.or(self.usage);
                self.join(log, chunk);
                if chunk.is_opaque {
                    self.checks.give_up();
                }
                return self.watch_deltas(log, chunk);
            }
            Payload::Done => self.open.clear(),
            // It may hold text, which would be lost without a word.
            Payload::Unreadable if self.has_open_choices() && self.is_retold(&log.exchange) => {
                *event = Event { raw: Bytes::new(), payload: Payload::Comment };
                (self.diverged, self.end) = (true, Some(Err(Fault::Cut)));
            }
            Payload::Unreadable => self.checks.give_up(),
            Payload::Error { .. } | Payload::Comment => {}
        }
        // The client's stream ends once, after every rescue.
        if self.seam.is_some() && matches!(event.payload, Payload::Done) {
            self.stop_reading();
        }
        Marks::new()
    }

    /// Whether its events can reach the client's stream only by being written anew.
    fn is_retold(&self, exchange: &Exchange) -> bool {
        let request = &exchange.request;
        (self.seam.is_some() && request.original.is_some())
            || (self.upstream.overrides.as_chat && request.info.stream)
    }

    fn join(&mut self, log: &mut AnswerLog, chunk: &mut Chunk) {
        let Some(seam) = &mut self.seam else {
            return chunk.deltas.iter().for_each(|delta| log.written(self.part, delta));
        };
        // Events that we can't write anew would be lost without a word.
        self.diverged |= chunk.is_opaque && log.exchange.request.original.is_some();
        if chunk.usage.is_some_and(|usage| seam.check_prompt(usage.prompt_tokens).is_err()) {
            self.diverged = true;
            self.upstream.backend().is_profile_doubted.store(true, Ordering::Relaxed);
        }
        chunk.deltas.truncate(self.open.len());
        if let Some(delta) = chunk.deltas.first_mut() {
            let before = delta.tokens;
            self.diverged |= seam.join(delta, |delta| log.written(self.part, delta)).is_err();
            self.discarded += before - delta.tokens;
        }
        if self.diverged {
            log.lost_context(self.part);
            chunk.deltas.clear();
            self.end = Some(Err(Fault::Cut));
        } else if seam.met_stop_string() {
            self.end = Some(Ok(()));
        }
    }

    fn watch_deltas(&mut self, log: &mut AnswerLog, chunk: &mut Chunk) -> Marks {
        if !self.muted.is_empty() {
            let muted = chunk.deltas.extract_if(.., |delta| self.muted.contains(&delta.choice));
            self.discarded += muted.map(|delta| delta.tokens).sum::<u64>();
        }
        let (backend, mut marks) = (self.upstream.backend(), Marks::new());
        for delta in &chunk.deltas {
            let (mark, alarm) = self.monitor.read(delta);
            marks.extend(mark);
            log.record(backend, self.part, delta, alarm.is_some());
            let is_own = self.seam.as_ref().is_none_or(|seam| seam.is_fresh_start());
            if let Some(alarm) = alarm.filter(|_| is_own) {
                log.backend_looped(backend, &alarm);
            }
            // Only the latest word on a choice's repetition needs a decision.
            if !self.faults.is_empty()
                && (alarm.is_some() || self.monitor.alarm(delta.choice).is_none())
            {
                self.faults.retain(
                    |it| !matches!(it, (choice, Fault::Loop(_)) if *choice == delta.choice),
                );
            }
            let fault = match (upstream::finish_fault(delta), alarm) {
                // The server has the proof, and the guard knows where the loop began.
                (Some(Fault::EndedAsLoop), Some(alarm)) => {
                    Some(Fault::Loop(LoopAlarm { level: Level::Proven, ..alarm }))
                }
                (fault, alarm) => fault.or(alarm.map(Fault::Loop)),
            };
            if let Some(fault) = fault
                && self.open.contains(&delta.choice)
            {
                log.fault(backend, fault);
                self.faults.push_back((delta.choice, fault));
            }
            if let Some((inspection, defect)) = self.checks.read(&log.exchange, delta) {
                // What a proven loop does to a call or to JSON is no second fault.
                let is_lost = self.monitor.alarm(delta.choice).is_some_and(LoopAlarm::is_proven);
                if !is_lost && self.open.contains(&delta.choice) {
                    log.inspected(backend, inspection, defect);
                    let checks = &log.exchange.plan.guard.checks;
                    let retried = defect.filter(|it| it.kind.handling(checks) == OnBroken::Retry);
                    self.faults.extend(retried.map(|defect| (delta.choice, Fault::Broken(defect))));
                }
            }
            if delta.finish.is_some() {
                self.open.remove(&delta.choice);
            }
        }
        if chunk.frame == Frame::Last {
            self.open.clear();
        }
        if !self.faults.is_empty() {
            self.abort_if_proven(&log.exchange);
        }
        marks
    }

    /// Frees the server's slot of a proven loop, so that no rescue has to queue behind it.
    fn abort_if_proven(&mut self, exchange: &Exchange) {
        let is_lost =
            |&choice: &usize| self.monitor.alarm(choice).is_some_and(LoopAlarm::is_proven);
        let is_acted_on = may_edit(exchange)
            && acts_on_loops(exchange)
            && exchange.request.info.medium == Medium::Text;
        if is_acted_on && self.has_open_choices() && self.open.iter().all(is_lost) {
            self.upstream.abort();
            self.stop_reading();
        }
    }

    /// Leaves in `event` only the audio that is within the bound, unless loops are only counted.
    fn measure(&mut self, log: &mut AnswerLog, event: &mut Event) {
        let Some(limiter) = &mut self.limiter else { return };
        let (before, within) = (limiter.state(), limiter.pass(event.raw.clone()));
        match limiter.state() {
            state if state == before => {}
            speech::State::Overrun => {
                log.backend_looped(self.upstream.backend(), &OVERRUN);
                self.faults.push_back((0, Fault::Loop(OVERRUN)));
                if acts_on_loops(&log.exchange) {
                    event.raw = within;
                }
            }
            speech::State::Lost => log.exchange.metrics().speech_skipped.count(["format"]),
            speech::State::Measuring | speech::State::Done | speech::State::Failed => {}
        }
    }

    /// What has to be decided before anything more goes out.
    pub fn fault(&self) -> Option<(usize, Fault)> {
        self.faults.front().copied().or_else(|| {
            let fault = self.end?.err()?;
            Some((*self.open.first()?, fault))
        })
    }

    /// The same, which then counts as seen. A final fault stays until its choices are muted.
    pub fn take_fault(&mut self) -> Option<(usize, Fault)> {
        let fault = self.fault();
        self.faults.pop_front();
        fault
    }

    /// Takes a choice from it.
    pub fn mute(&mut self, choice: usize) {
        self.open.remove(&choice);
        self.muted.insert(choice);
        self.faults.retain(|&(other, _)| other != choice);
    }

    /// For a response whose last event has come, though its server may keep it open.
    pub fn stop_reading(&mut self) {
        self.end.get_or_insert(Ok(()));
    }

    /// Whether nothing more is to be read.
    pub fn has_ended(&self) -> bool {
        self.end.is_some()
    }

    pub fn has_open_choices(&self) -> bool {
        !self.open.is_empty()
    }

    pub fn has_muted_choices(&self) -> bool {
        !self.muted.is_empty()
    }

    /// Whether nothing more is wanted from it. A muted choice isn't waited for.
    pub fn is_spent(&self) -> bool {
        self.open.is_empty()
            && self.faults.is_empty()
            && (self.end.is_some() || !self.muted.is_empty())
    }

    /// Whether a rescue's text turned out not to begin with what the client has.
    pub fn diverged(&self) -> bool {
        self.diverged
    }

    /// The size of the client's own prompt, if its `usage` shows that.
    pub fn prompt_tokens(&self) -> Option<u64> {
        let added = self.seam.as_ref().map_or(Some(0), |seam| seam.tokens_added_to_prompt)?;
        self.usage?.prompt_tokens.checked_sub(added)
    }
}

/// False for an answer that is passed on as it comes, whatever happens.
pub fn may_edit(exchange: &Exchange) -> bool {
    exchange.plan.mode == Mode::Guard && !exchange.request.info.is_watched_only
}

pub fn acts_on_loops(exchange: &Exchange) -> bool {
    exchange.plan.mode == Mode::Guard
        && matches!(exchange.plan.guard.on_loop, OnLoop::Failover | OnLoop::Stop)
}

fn limiter(exchange: &Exchange, head: &HeaderMap) -> Option<Box<SpeechLimiter>> {
    let is_watched = exchange.request.info.medium == Medium::Speech
        && exchange.plan.guard.on_loop != OnLoop::Off;
    let request = exchange.request.original_json().filter(|_| is_watched)?;
    let Some(seconds) = speech::longest_for(request) else {
        exchange.metrics().speech_skipped.count(["request"]);
        return None;
    };
    let is_pcm = request.get::<&str>("response_format").is_some_and(|it| it.starts_with("pcm"));
    Some(Box::new(SpeechLimiter::new(
        seconds,
        head,
        is_pcm,
        exchange.generation.config.limits.event_size,
    )))
}
