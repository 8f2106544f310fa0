//! A guard that is looked at after every code point, so that an alarm that lapses is seen too.

use plumbline_guard::{Alarm, Channel, Guard, Level, Prompt};

pub struct Watched {
    pub guard: Guard,
    /// The first alarm of each level that was higher than any before.
    pub rises: Vec<Alarm>,
}

impl Watched {
    pub fn new(channel: Channel, prompt: &str) -> Self {
        Self { guard: Guard::new(channel, Prompt::new(prompt.into())), rises: Vec::new() }
    }

    /// Where `level` was first reached.
    #[allow(dead_code, reason = "not every test file needs it")]
    pub fn reached(&self, level: Level) -> Option<Alarm> {
        self.rises.iter().copied().find(|alarm| alarm.level >= level)
    }

    pub fn push(&mut self, text: &str) {
        for char in text.chars() {
            self.guard.push(char.encode_utf8(&mut [0; 4]));
            let highest = self.rises.last().map(|alarm| alarm.level);
            self.rises.extend(self.guard.alarm().filter(|alarm| Some(alarm.level) > highest));
        }
    }
}
