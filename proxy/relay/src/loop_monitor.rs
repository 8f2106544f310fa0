//! Runs the guard over a response's deltas: each choice alone, each channel alone.

use plumbline_config::OnLoop;
use plumbline_guard::{Alarm, Channel, Guard, Level, LoopKind, Prompt};
use plumbline_protocol::event::{Delta, Finish, Silence};
use plumbline_protocol::request::Medium;
use plumbline_request::exchange::Exchange;
use plumbline_request::fault::LoopAlarm;
use smallvec::SmallVec;

use crate::onset::byte_of;
use crate::per_choice::PerChoice;

/// Tokens without text in a row. A healthy run is a few parts of one character, or a few
/// control tokens.
const SILENT_TOKENS_SUSPECT: u64 = 24;
const SILENT_TOKENS_PROVEN: u64 = 96;
/// A whole answer this long without any text is more than one unfinished character. One that is
/// this many copies of a mark is more than an ellipsis.
const MUTE_ANSWER_SUSPECT: u64 = 4;

/// A guard takes a tenth of a millisecond to read this much.
const LONG_PROMPT_BYTES: usize = 4 << 10;

/// Where a delta's text ends.
#[derive(Clone, Copy)]
pub struct Mark {
    pub choice: usize,
    /// Which of the choice's texts it is in: they follow one another, and only the last is held.
    passage: usize,
    end: usize,
    is_silent: bool,
}

/// One for each delta of an event, which nearly always has one.
pub type Marks = SmallVec<[Mark; 1]>;

pub struct LoopMonitor {
    /// `None` if loops aren't looked for.
    prompt: Option<Prompt>,
    is_prompt_long: bool,
    /// Silent tokens that a server's own hold-back explains. `None`: any number may be a parser's.
    silence_allowed: Option<u64>,
    choices: usize,
    watches: PerChoice<Watch>,
}

#[derive(Default)]
struct Watch {
    /// The passage being written: its channel, which tool call it is, and its guard.
    active: Option<(Channel, usize, Box<Guard>)>,
    passage: usize,
    /// Code points in the earlier passages of reasoning and of content.
    earlier: [usize; 2],
    /// The gravest alarm of the earlier passages.
    worst: Option<LoopAlarm>,
    opening: Opening,
    silent_tokens: u64,
    last_withheld: Option<u32>,
    finished: bool,
    /// The alarm that stood after the last delta.
    alarm: Option<LoopAlarm>,
    stretches: usize,
}

/// Whether the whole answer so far is one mark again and again, as NaN logits give.
#[derive(Clone, Copy, Default)]
enum Opening {
    #[default]
    Empty,
    Run(char, u64),
    Other,
}

impl LoopMonitor {
    pub fn new(exchange: &Exchange) -> Self {
        let info = &exchange.request.info;
        // A tool parser sends nothing until a call is whole, and hidden reasoning is all silence.
        // So are the end-of-turn tokens that `ignore_eos` asks for.
        let may_be_silent =
            info.tools > 0 || info.hides_reasoning || exchange.request.chat.uses("ignore_eos");
        let longest_stop = info.stop.iter().map(|stop| stop.len() as u64).max().unwrap_or(0);
        Self {
            prompt: (exchange.plan.guard.on_loop != OnLoop::Off && info.medium != Medium::Speech)
                .then(|| exchange.prompt_text.clone()),
            is_prompt_long: exchange.prompt_text.unread() > LONG_PROMPT_BYTES,
            silence_allowed: (!may_be_silent).then_some(longest_stop),
            choices: info.choices,
            watches: PerChoice::default(),
        }
    }

    /// Shows the guard the `text` that this response goes on from, so that it knows a repeat of it.
    /// The client has `length` code points in that channel.
    ///
    /// It stops short of any loop in that text: this response is judged on its own evidence.
    pub fn recall(&mut self, choice: usize, channel: Channel, text: &str, length: usize) {
        let Some(prompt) = &self.prompt else { return };
        let mut watch = Watch::default();
        watch.push(prompt, channel, 0, text);
        if let Some(found) = watch.guard().and_then(Guard::alarm) {
            watch = Watch::default();
            watch.push(prompt, channel, 0, &text[..byte_of(text, found.onset)]);
        }
        watch.earlier[usize::from(channel == Channel::Content)] =
            length.saturating_sub(watch.position());
        watch.opening = Opening::Other;
        *self.watches.get_or_default(choice) = watch;
    }

    /// Reads one delta. Gives an alarm that is new, has risen, or stands at the finish.
    pub fn read(&mut self, delta: &Delta) -> (Option<Mark>, Option<LoopAlarm>) {
        let Some(prompt) = self.prompt.as_ref().filter(|_| delta.choice < self.choices) else {
            return (None, None);
        };
        let watch = self.watches.get_or_default(delta.choice);
        let finish = if delta.ends_window { Some(Finish::Length) } else { delta.finish };
        let (is_whole, passage) = (watch.active.is_none() && finish.is_some(), watch.passage);
        watch.push(prompt, Channel::Reasoning, 0, &delta.reasoning);
        watch.push(prompt, Channel::Content, 0, &delta.content);
        for call in &delta.calls {
            watch.push(prompt, Channel::ToolArguments, call.index, &call.arguments);
        }
        watch.count_silence(delta, self.silence_allowed.is_some());
        watch.finished |= delta.finish.is_some();
        if let (Some(Finish::Length), Some((.., guard))) = (finish, &mut watch.active) {
            guard.reach_limit();
        }

        let silence = watch.silence_alarm(delta, self.silence_allowed.unwrap_or(0));
        // A flood without any text is no answer, though it came to an end. Some APIs show it only then.
        let is_mute = watch.active.is_none() && silence.is_some_and(LoopAlarm::is_proven);
        let finish = finish.map(|finish| if is_mute { Finish::Length } else { finish });
        let mut alarm = silence.or_else(|| watch.text_alarm()).or_else(|| watch.run_alarm(delta));
        if is_whole && alarm.is_none_or(|alarm| alarm.level < Level::Proven) {
            alarm = watch.lapsed_alarm().or(alarm);
        }
        let mark = Mark {
            choice: delta.choice,
            passage: watch.passage,
            end: watch.position(),
            is_silent: watch.silent_tokens > 0 && !delta.has_role,
        };
        let before = watch.alarm.take().filter(|_| passage == watch.passage);
        let Some(alarm) = alarm else { return (Some(mark), None) };
        watch.stretches += usize::from(before.is_none());
        let reported = before.and_then(|before| before.reported.max(Some(before.level)));
        let (choice, stretch) = (delta.choice, watch.stretches);
        watch.alarm = Some(LoopAlarm { choice, stretch, reported, finish, ..alarm });
        (Some(mark), watch.alarm.filter(|_| Some(alarm.level) > reported || finish.is_some()))
    }

    /// A long prompt that a guard is about to read, which is better done on another thread: a
    /// faulty server makes all of its streams loop at once.
    pub fn prompt_to_read(&self) -> Option<Prompt> {
        let is_near = || self.watches.values().filter_map(Watch::guard).any(Guard::nears_prompt);
        self.prompt
            .as_ref()
            .filter(|it| self.is_prompt_long && is_near() && it.unread() > 0)
            .cloned()
    }

    /// The alarm that stands on a choice.
    pub fn alarm(&self, choice: usize) -> Option<LoopAlarm> {
        self.watches.get(choice)?.alarm
    }

    pub fn has_alarm(&self) -> bool {
        self.watches.values().any(|watch| watch.alarm.is_some())
    }

    /// The code points of a choice's last channel that have been read.
    pub fn length(&self, choice: usize) -> usize {
        self.watches.get(choice).map_or(0, |it| it.before(it.channel()) + it.position())
    }

    /// For a series that no other backend is going to replace.
    pub fn let_series_flow(&mut self, choice: usize) {
        if let Some((.., guard)) = &mut self.watches.get_or_default(choice).active {
            guard.let_series_flow();
        }
    }

    /// Whether the delta that ended at `mark` should still wait.
    pub fn holds(&self, mark: Mark) -> bool {
        self.watches.get(mark.choice).is_some_and(|watch| {
            let repeats =
                || watch.guard().and_then(Guard::hold_from).is_some_and(|from| from < mark.end);
            let is_still_silent =
                mark.is_silent && watch.silent_tokens > 0 && mark.end == watch.position();
            !watch.finished && mark.passage == watch.passage && (is_still_silent || repeats())
        })
    }
}

impl Watch {
    fn push(&mut self, prompt: &Prompt, channel: Channel, call: usize, text: &str) {
        if text.is_empty() {
            return;
        }
        let goes_on = self.active.as_ref().is_some_and(|now| (now.0, now.1) == (channel, call));
        // Each tool call gets a guard of its own: parallel calls to one tool are alike by design.
        if !goes_on {
            self.end_passage();
        }
        let fresh = || (channel, call, Box::new(Guard::new(channel, prompt.clone())));
        self.active.get_or_insert_with(fresh).2.push(text);
        for c in text.chars() {
            self.opening = match self.opening {
                Opening::Other => break,
                Opening::Empty if !c.is_alphanumeric() => Opening::Run(c, 1),
                Opening::Run(mark, copies) if mark == c => Opening::Run(c, copies + 1),
                _ => Opening::Other,
            };
        }
    }

    fn end_passage(&mut self) {
        self.worst = self.lapsed_alarm();
        match (self.channel(), self.position()) {
            (Channel::Reasoning, length) => self.earlier[0] += length,
            (Channel::Content, length) => self.earlier[1] += length,
            (Channel::ToolArguments, _) => {}
        }
        self.active = None;
        self.passage += 1;
    }

    /// Code points of `channel` before the passage being written.
    fn before(&self, channel: Channel) -> usize {
        match channel {
            Channel::Reasoning => self.earlier[0],
            Channel::Content => self.earlier[1],
            Channel::ToolArguments => 0,
        }
    }

    fn channel(&self) -> Channel {
        self.active.as_ref().map_or(Channel::Content, |(channel, ..)| *channel)
    }

    fn guard(&self) -> Option<&Guard> {
        self.active.as_ref().map(|(.., guard)| &**guard)
    }

    fn position(&self) -> usize {
        self.guard().map_or(0, Guard::position)
    }

    /// NaN logits give one token again and again, and often it is a special one without text.
    fn count_silence(&mut self, delta: &Delta, empty_text_counts: bool) {
        let counts = match delta.silence {
            Silence::None => !delta.has_text(),
            Silence::EmptyText => empty_text_counts,
            Silence::Withheld { id } => {
                id.is_some()
                    && std::mem::replace(&mut self.last_withheld, id) == id
                    && empty_text_counts
            }
            Silence::NanLogprob => true,
        };
        self.silent_tokens =
            if counts { self.silent_tokens.saturating_add(delta.tokens) } else { 0 };
    }

    fn silence_alarm(&self, delta: &Delta, allowed: u64) -> Option<LoopAlarm> {
        let ran_out_mute = self.active.is_none() && delta.finish == Some(Finish::Length);
        let level = match self.silent_tokens.saturating_sub(allowed) {
            SILENT_TOKENS_PROVEN.. => Level::Proven,
            SILENT_TOKENS_SUSPECT.. => Level::Suspect,
            _ if ran_out_mute && self.silent_tokens >= MUTE_ANSWER_SUSPECT => Level::Suspect,
            _ => return None,
        };
        let channel = self.channel();
        let onset = self.before(channel) + self.position();
        Some(LoopAlarm { channel, onset, ..LoopAlarm::on_the_wire(0, level, LoopKind::Empty) })
    }

    /// An answer that ran out of tokens before the guard had seen enough of it.
    fn run_alarm(&self, delta: &Delta) -> Option<LoopAlarm> {
        let is_run = matches!(self.opening, Opening::Run(_, MUTE_ANSWER_SUSPECT..));
        (is_run && delta.finish == Some(Finish::Length)).then(|| LoopAlarm {
            channel: self.channel(),
            ..LoopAlarm::on_the_wire(0, Level::Suspect, LoopKind::Exact)
        })
    }

    fn text_alarm(&self) -> Option<LoopAlarm> {
        Some(self.placed(self.guard()?.alarm()?))
    }

    /// The gravest stretch that looked endless. It may have ended, so it proves nothing.
    fn lapsed_alarm(&self) -> Option<LoopAlarm> {
        let own = self.guard().and_then(Guard::worst).filter(|it| it.level >= Level::Certain);
        let own = own.map(|alarm| LoopAlarm { level: Level::Certain, ..self.placed(alarm) });
        own.into_iter().chain(self.worst).max_by_key(|alarm| alarm.is_senseless)
    }

    /// An alarm of the passage being written, in terms of its whole channel.
    fn placed(&self, alarm: Alarm) -> LoopAlarm {
        let (Alarm { level, kind, period, is_senseless, .. }, channel) = (alarm, self.channel());
        let onset = alarm.onset + self.before(channel);
        LoopAlarm { channel, onset, period, is_senseless, ..LoopAlarm::on_the_wire(0, level, kind) }
    }
}
