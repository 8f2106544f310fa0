//! Plays a text to the guard, and holds chunks back as the proxy does.

use plumbline_guard::{Alarm, COUNTING_PROOF, Channel, Gibberish, Guard, Level, Prompt};

/// Code points in a chunk.
const CHUNK: usize = 4;

/// What the guard and the client saw of one text. All positions are in code points.
#[derive(Default)]
pub struct Simulation {
    pub length: usize,
    pub spans: Vec<AlarmSpan>,
    /// How much the client had when suspicion first fell, or else all.
    pub delivered: usize,
    /// The total of the chunks that did not go out on arrival.
    pub held: usize,
    /// Where it first looked endless and was no series, so that it waited for the proof.
    pub waits_at: Option<usize>,
    /// Where gibberish began, and where it was found.
    pub gibberish: Option<(usize, usize)>,
    /// Whether the token limit cut it.
    is_cut: bool,
    is_replaceable: bool,
}

/// One stretch of text for which an alarm stood.
pub struct AlarmSpan {
    pub first: Alarm,
    pub certain: Option<Alarm>,
    pub proven: Option<Alarm>,
    /// Where the guard withdrew its suspicion.
    pub cleared_at: Option<usize>,
}

/// The most that `serve` would do to a streamed answer.
#[derive(Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Pass,
    /// Another backend is asked, and its answer isn't needed.
    Ask,
    /// Another backend's answer is taken if it doesn't repeat. Otherwise this one stands.
    Move,
    /// It is moved, or else steered, or else ended.
    End,
}

impl Simulation {
    pub fn of(text: &str, channel: Channel, prompt: Prompt, is_cut: bool) -> Self {
        let gibberish =
            (channel != Channel::ToolArguments).then(|| gibberish_in(text, &prompt)).flatten();
        let mut guard = Guard::new(channel, prompt);
        let mut simulation =
            Self { length: text.chars().count(), gibberish, is_cut, ..Self::default() };
        let (mut released, mut delivered) = (0, None);
        let mut chars = text.chars();
        for start in (0..simulation.length).step_by(CHUNK) {
            for char in chars.by_ref().take(CHUNK) {
                guard.push(char.encode_utf8(&mut [0; 4]));
                simulation.observe(&guard);
            }
            if guard.alarm().is_some() {
                delivered.get_or_insert(released);
                guard.let_series_flow();
            }
            let end = guard.position();
            match guard.hold_from().filter(|&from| from < end) {
                Some(from) => {
                    released = released.max(from - from % CHUNK);
                    simulation.held += end - start;
                }
                None => released = end,
            }
        }
        if is_cut {
            guard.reach_limit();
            simulation.observe(&guard);
        }
        let delivered = delivered.into_iter().chain(gibberish.map(|(onset, _)| onset)).min();
        Self { delivered: delivered.unwrap_or(simulation.length), ..simulation }
    }

    pub fn suspect_at(&self) -> Option<usize> {
        let alarm = self.spans.first().map(|span| span.first.at);
        alarm.into_iter().chain(self.gibberish.map(|(_, at)| at)).min()
    }

    pub fn certain_at(&self) -> Option<usize> {
        self.spans.iter().find_map(|span| Some(span.certain?.at))
    }

    pub fn proven_at(&self) -> Option<usize> {
        self.spans.iter().find_map(|span| Some(span.proven?.at))
    }

    pub fn action(&self) -> Action {
        let forfeits = |span: &AlarmSpan| {
            let length = span.cleared_at.unwrap_or(self.length) - span.first.onset;
            (span.certain.is_some() && length >= COUNTING_PROOF)
                || (self.is_cut && span.cleared_at.is_none())
        };
        match &self.spans[..] {
            _ if self.proven_at().is_some() => Action::End,
            _ if self.gibberish.is_some() => Action::Move,
            [] => Action::Pass,
            spans if self.is_replaceable || spans.iter().any(forfeits) => Action::Move,
            _ => Action::Ask,
        }
    }

    fn observe(&mut self, guard: &Guard) {
        let is_open = self.spans.last().is_some_and(|span| span.cleared_at.is_none());
        if let Some(first) = guard.alarm().filter(|_| !is_open) {
            self.spans.push(AlarmSpan { first, certain: None, proven: None, cleared_at: None });
        }
        let Some(span) = self.spans.last_mut() else { return };
        let Some(alarm) = guard.alarm() else {
            span.cleared_at.get_or_insert(guard.position());
            return;
        };
        if alarm.level >= Level::Certain {
            span.certain.get_or_insert(alarm);
            self.is_replaceable |= alarm.is_senseless;
            self.waits_at = self.waits_at.or((!alarm.kind.is_series()).then_some(guard.position()));
        }
        if alarm.level == Level::Proven {
            span.proven.get_or_insert(alarm);
        }
    }
}

fn gibberish_in(text: &str, prompt: &Prompt) -> Option<(usize, usize)> {
    let mut gibberish = Gibberish::default();
    let (at, found) = text.chars().enumerate().find_map(|(at, char)| {
        gibberish.push(char.encode_utf8(&mut [0; 4]));
        Some((at + 1, gibberish.finding(prompt)?))
    })?;
    Some((text[..found.onset].chars().count(), at))
}
