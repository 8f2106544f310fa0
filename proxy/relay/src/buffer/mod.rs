//! The sink that holds a whole answer. The client has seen none of it, so a move starts over.

mod rescue;
mod respond;
mod restart;

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use plumbline_fleet::backend::Backend;
use plumbline_guard::Channel;
use plumbline_net::body::Response;
use plumbline_net::memory::Reservation;
use plumbline_net::offload::offload;
use plumbline_protocol::dialect;
use plumbline_protocol::event::{Delta, Event, Payload};
use plumbline_protocol::format::Whole;
use plumbline_protocol::json::RequestJson;
use plumbline_protocol::request::Medium;
use plumbline_request::exchange::Exchange;
use plumbline_request::fault::{Fault, LoopAlarm};
use plumbline_request::observer::Outcome;
use plumbline_request::upstream::{MAX_RESPONSE_BYTES, Upstream, WholeBody};

use rescue::{Rescue, Rescued};
pub use restart::Restart;

use crate::attempt::{self, ChoiceState, Recovery};
use crate::continuation::{ExactJoin, ResumePoint};
use crate::delivered::Delivered;
use crate::log::AnswerLog;
use crate::onset;
use crate::source::{Read, Source};

/// `None` if the stream that we asked for in place of a whole answer can't be made into one.
pub async fn answer(log: &mut AnswerLog, upstream: Upstream) -> Option<Response> {
    let mut buffer = Buffer::new(&log.exchange, upstream, 0);
    let filled = buffer.fill(log).await;
    if buffer.is_unreadable && buffer.source.upstream.overrides.as_stream {
        return None;
    }
    Some(match filled {
        Ok(()) => buffer.respond(log).await,
        Err(fault) => buffer.fail(log, fault),
    })
}

/// One backend's answer, as far as it has been read.
pub struct Buffer {
    pub source: Source,
    body: Body,
    /// The bytes that have been read into it.
    size: usize,
    /// The tokens that have been read of each choice.
    tokens: BTreeMap<usize, u64>,
    /// The text of each choice, where a loop may have to be cut out of it.
    texts: BTreeMap<usize, Delivered>,
    /// The choices that are cut where they loop, each with the rest that steering gave it.
    cuts: Vec<(LoopAlarm, Option<Box<Delta>>)>,
    /// Its stream has data that we can't read, and so can't put into a whole answer.
    is_unreadable: bool,
}

enum Body {
    /// As the backend sent it.
    Whole(Bytes),
    /// Being put together from a stream, so that it can be dropped early.
    Assembled(Box<dyn Whole>, Reservation),
    /// A stream's error event that blames the request.
    Refusal(Event),
    Audio(WholeBody),
}

impl Buffer {
    pub fn new(exchange: &Exchange, upstream: Upstream, part: usize) -> Self {
        let memory = &exchange.process.memory;
        let body = if exchange.request.info.medium == Medium::Speech {
            Body::Audio(WholeBody::new(memory.reserve()))
        } else if upstream.is_event_stream() {
            let empty =
                exchange.format_of(upstream.overrides).whole(exchange.answer_context(), None);
            Body::Assembled(empty, memory.reserve())
        } else {
            Body::Whole(Bytes::new())
        };
        let source = Source::new(exchange, upstream, part);
        Self {
            source,
            body,
            size: 0,
            tokens: BTreeMap::new(),
            texts: BTreeMap::new(),
            cuts: Vec::new(),
            is_unreadable: false,
        }
    }

    /// Reads it, and puts other answers in its place for as long as they are needed and may be had.
    pub async fn fill(&mut self, log: &mut AnswerLog) -> Result<(), Fault> {
        let mut choice = ChoiceState { is_whole: true, ..ChoiceState::default() };
        while let Some(fault) = self.read_until_fault(log).await {
            if self.is_unreadable && self.source.upstream.overrides.as_stream {
                break;
            }
            // Boxed, since few answers come this way.
            Box::pin(self.recover(log, fault, &mut choice)).await?;
        }
        Ok(())
    }

    async fn recover(
        &mut self,
        log: &mut AnswerLog,
        fault: Fault,
        choice: &mut ChoiceState,
    ) -> Result<(), Fault> {
        self.source.take_fault();
        log.fault(self.source.backend(), fault);
        if fault.is_final() {
            self.body = Body::Whole(Bytes::new());
        }
        let (from, restart) =
            (Arc::clone(self.source.backend()), Restart::after(&self.source, fault, self.size));
        let (alarm, kept) = match fault {
            Fault::Loop(alarm) => self.cut(&log.exchange, alarm),
            _ => (None, None),
        };
        let join = alarm.zip(kept.as_ref()).map(|(LoopAlarm { choice, channel, .. }, kept)| {
            let whole = self.texts.get(&choice).map_or("", |it| it.prose(channel));
            let ahead = whole.get(kept.prose(channel).len()..).unwrap_or_default();
            ExactJoin::new(fault, ResumePoint::new(choice, kept, ahead), None)
        });
        (choice.cannot_steer, choice.is_running) = (join.is_none(), self.source.has_open_choices());
        let (mut rescue, resumed) =
            (Rescue { restart, join, steers: false }, self.source.upstream.resumed());
        let recovery = attempt::recover(log, &from, fault, choice, &mut rescue, resumed).await;
        // All of its choices start over together, so that is tried once for all of their loops.
        choice.has_moved_for_loop |= choice.times_asked > 0 || fault == Fault::EndedAsLoop;
        let rest = match recovery {
            Recovery::TakenOver(Rescued::Anew(next)) => {
                log.discarded(&from, self.tokens_read());
                *self = *next;
                self.take_over(log, &from, fault).await;
                log.outcome = Outcome::Complete;
                return Ok(());
            }
            Recovery::TakenOver(Rescued::Steered(rest, backend)) => {
                log.took_over(&from, &backend, fault.cause(), "nudge", self.id().await.as_deref());
                alarm.iter().for_each(|it| log.note_seam(it.choice, it.channel, it.onset));
                Some(rest)
            }
            Recovery::End => None,
            Recovery::GoOn | Recovery::OutOfTokens => return Ok(()),
            Recovery::Fail(fault) => return Err(fault),
        };
        if let Some(alarm) = alarm {
            self.source.mute(alarm.choice);
            self.cuts.push((alarm, rest));
        }
        Ok(())
    }

    /// Moves a loop's onset to a clean end. Gives the text before it too, if that can be continued.
    fn cut(&self, exchange: &Exchange, alarm: LoopAlarm) -> (Option<LoopAlarm>, Option<Delivered>) {
        let (request, channel) = (&exchange.request, alarm.channel);
        let is_prose = request.info.medium == Medium::Text && channel != Channel::ToolArguments;
        let Some(whole) = self.texts.get(&alarm.choice).filter(|it| is_prose && !it.has_gaps)
        else {
            return (Some(alarm), None);
        };
        let text = whole.prose(channel);
        let kept = text[..onset::clean_end(text, 0, alarm)].trim_end_matches(' ');
        // These would describe only a part of the answer.
        let has_lists = ["logprobs", "return_token_ids"].iter().any(|it| request.chat.uses(it));
        let can_go_on =
            !has_lists && !request.info.constrained && dialect::can_stream(&request.chat);
        let alarm = LoopAlarm { onset: kept.chars().count(), ..alarm };
        (Some(alarm), can_go_on.then(|| whole.up_to(channel, kept.len())))
    }

    /// Enters in the log that it replaces the answer of `from`.
    pub async fn take_over(&self, log: &mut AnswerLog, from: &Backend, fault: Fault) {
        let id = self.id().await;
        log.took_over(from, self.source.backend(), fault.cause(), "restart", id.as_deref());
    }

    /// The id under which the client will know it.
    async fn id(&self) -> Option<String> {
        match &self.body {
            _ if self.source.upstream.overrides.as_chat => None,
            Body::Whole(bytes) => {
                let bytes = bytes.clone();
                offload(bytes.len(), move || RequestJson::parse(bytes)?.get("id")).await
            }
            Body::Assembled(whole, _) => whole.id(),
            Body::Refusal(_) | Body::Audio(_) => None,
        }
    }

    /// `None` once there is enough to answer with. The fault is left for the caller to take.
    async fn read_until_fault(&mut self, log: &mut AnswerLog) -> Option<Fault> {
        loop {
            if let Some((_, fault)) = self.source.fault() {
                return Some(fault);
            }
            if self.is_unreadable
                || (self.size > MAX_RESPONSE_BYTES && matches!(self.body, Body::Assembled(..)))
            {
                return Some(Fault::Cut);
            }
            if self.source.is_spent() || self.has_enough_audio() {
                return None;
            }
            match self.source.read(log) {
                Read::Event(event, _) => self.absorb(event),
                Read::NoEvent => {}
                Read::Pending => _ = self.source.upstream.wait(None).await,
            }
        }
    }

    fn absorb(&mut self, event: Event) {
        // A keep-alive is no audio, and mustn't rule out starting over.
        if !matches!((&self.body, &event.payload), (Body::Audio(_), Payload::Comment)) {
            self.size += event.raw.len();
        }
        let may_be_cut = matches!(self.body, Body::Assembled(..)) || self.source.fault().is_some();
        for delta in event.deltas() {
            if may_be_cut {
                self.texts.entry(delta.choice).or_default().record(delta);
            }
            let tokens = self.tokens.entry(delta.choice).or_default();
            // Capped so that no reported count can overflow a sum.
            *tokens = tokens.saturating_add(delta.tokens).min(u32::MAX.into());
        }
        match (&mut self.body, &event.payload) {
            (Body::Whole(bytes), _) => *bytes = event.raw,
            (Body::Audio(audio), _) => audio.push(&event.raw),
            (Body::Assembled(whole, reservation), Payload::Chunk(_)) => {
                reservation.force(event.raw.len());
                whole.absorb(&event);
            }
            (Body::Assembled(..), Payload::Error { is_clients: true })
                if self.tokens.values().all(|&it| it == 0) =>
            {
                self.body = Body::Refusal(event);
            }
            (Body::Assembled(..), Payload::Unreadable) => {
                self.is_unreadable = self.source.has_open_choices()
            }
            (Body::Assembled(whole, _), Payload::Done) => {
                self.is_unreadable |= self.cuts.is_empty() && whole.has_gaps();
                self.source.stop_reading();
            }
            (Body::Assembled(..) | Body::Refusal(_), _) => {}
        }
    }

    /// A file is measured whole, and a stream of audio only up to its first bytes.
    fn has_enough_audio(&self) -> bool {
        let is_file =
            || self.source.upstream.head.headers.contains_key(http::header::CONTENT_LENGTH);
        match &self.body {
            Body::Audio(audio) => {
                audio.size() > MAX_RESPONSE_BYTES || (self.size > 0 && !is_file())
            }
            _ => false,
        }
    }

    /// The audio that has been read.
    pub fn take_audio(&mut self) -> Bytes {
        match std::mem::replace(&mut self.body, Body::Whole(Bytes::new())) {
            Body::Audio(audio) => audio.into_bytes(),
            _ => Bytes::new(),
        }
    }

    fn tokens_read(&self) -> u64 {
        self.tokens.values().sum::<u64>() + self.source.discarded
    }
}
