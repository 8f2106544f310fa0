//! Streaming loop detectors: text in, decisions out.

mod alarm;

use std::collections::HashMap;
use std::sync::Arc;

pub use alarm::{Alarm, Level, LoopKind};

/// The part of an answer that a guard reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Channel {
    /// What the user reads.
    Content,
    /// What the model thinks first.
    Reasoning,
    /// The JSON arguments of a tool call.
    ToolArguments,
}

/// What the model was asked.
#[derive(Clone, Default)]
pub struct Prompt(#[expect(dead_code)] Arc<String>);

impl Prompt {
    /// Takes the text of all messages.
    pub fn new(text: String) -> Self {
        Self(Arc::new(text))
    }
}

/// Watches one channel of one answer.
#[derive(Default)]
pub struct Guard {
    patience: usize,
    text: Vec<char>,
    seen: HashMap<[char; 4], usize>,
    period: usize,
    run: usize,
    score: usize,
    onset: usize,
    opened: bool,
    alarm: Option<Alarm>,
    worst: Option<Alarm>,
}

impl Guard {
    /// Starts at the beginning of an answer.
    pub fn new(channel: Channel, _prompt: Prompt) -> Self {
        Self { patience: if channel == Channel::Reasoning { 3 } else { 1 }, ..Self::default() }
    }

    /// Reads the next piece of the answer.
    pub fn push(&mut self, text: &str) {
        text.chars().for_each(|c| self.read(c));
    }

    fn read(&mut self, c: char) {
        self.opened |= c.is_alphanumeric();
        self.text.push(if c.is_numeric() { '0' } else { c });
        let (text, at) = (&self.text, self.text.len());
        let earlier = text.last_chunk().and_then(|gram| self.seen.insert(*gram, at));
        if self.run > 0 && text[at - 1] == text[at - 1 - self.period] {
            self.run += 1;
        } else {
            (self.period, self.run) = earlier.map_or((0, 0), |earlier| (at - earlier, 4));
        }
        if self.score == 0 {
            self.onset = at - self.run;
            self.alarm = self.alarm.filter(|alarm| alarm.level == Level::Certain);
        }
        self.score = if self.run >= 20 { self.score + 1 } else { self.score.saturating_sub(2) };
        let short = !c.is_ascii() && self.run >= 4 * self.period && self.run >= 20;
        let exact = self.run >= 4 * self.period && self.run >= 300;
        let level = match self.score / self.patience {
            score if score >= 1000 || exact => Level::Certain,
            score if score >= 150 || short => Level::Suspect,
            _ => return,
        };
        let kind = if self.run >= self.period { LoopKind::Exact } else { LoopKind::Drift };
        for slot in [&mut self.alarm, &mut self.worst] {
            if slot.is_none_or(|alarm| alarm.level < level) {
                *slot = Some(Alarm { level, kind, at, onset: self.onset });
            }
        }
    }

    /// Code points read so far.
    pub fn position(&self) -> usize {
        self.text.len()
    }

    /// Text from this position on has begun to repeat and should wait.
    pub fn hold_from(&self) -> Option<usize> {
        let (text, at) = (&self.text, self.text.len());
        if !self.opened {
            return Some(0);
        }
        let clause = (1..4.min(at)).find(|&run| {
            let start = at - run;
            text[start - 1] == '，' && start > 5 && text[start..] == text[start - 5..at - 5]
        });
        let run = (self.run >= 20 || (self.run > 0 && self.period < 20)).then_some(self.run);
        self.alarm.map(|alarm| alarm.onset).or(run.or(clause).map(|run| at - run))
    }

    /// The strongest alarm that stands now.
    pub fn alarm(&self) -> Option<Alarm> {
        self.alarm
    }

    /// The strongest, earliest alarm ever raised.
    pub fn worst(&self) -> Option<Alarm> {
        self.worst
    }
}
