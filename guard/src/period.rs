//! Finds the distance at which the newest text repeats earlier text, code point for code point.
//!
//! Trying every distance would cost thousands of steps per code point. As in an LZ compressor,
//! a hash of the last few code points proposes one distance, which is tracked until it fails.

use crate::symbol::{Class, Symbol, mix};

/// How much text is kept, which bounds the period.
const WINDOW: usize = 4096;
const SLOTS: usize = 1024;
/// Room for so many code points is made at once, and spares most answers six reallocations.
const SHORT_ANSWER: usize = 256;
/// How far back a proposed distance is checked, which bounds the cost of one code point.
const MAX_LOOK_BACK: usize = 256;
/// A short context finds short periods at once. A long one finds the period of a unit that is
/// itself repetitive, such as a row of a matrix.
const CONTEXTS: [usize; 2] = [4, 32];

/// The newest `length` code points equal those that came `distance` earlier.
#[derive(Clone, Copy, Default)]
pub struct Run {
    pub distance: usize,
    pub length: usize,
}

impl Run {
    /// Whether it has made a whole copy, and is long enough to be worth a look.
    pub fn is_cycle(self) -> bool {
        self.length >= self.distance.max(8)
    }
}

pub struct Periods {
    history: History,
    trackers: [PeriodTracker; 2],
    /// For each tracker, where each context was last seen: in 12 bits, under 4 more bits of its hash.
    seen: Box<[[u16; SLOTS]; 2]>,
}

impl Default for Periods {
    fn default() -> Self {
        let history = History { text: Vec::with_capacity(SHORT_ANSWER), read: 0 };
        Self { history, trackers: Default::default(), seen: Box::new([[0; SLOTS]; 2]) }
    }
}

impl Periods {
    #[inline]
    pub fn read(&mut self, symbol: Symbol) {
        let newest = narrow(symbol.char);
        self.history.push(newest);
        self.trackers[0].track(&self.history, &mut self.seen[0], newest, CONTEXTS[0]);
        self.trackers[1].track(&self.history, &mut self.seen[1], newest, CONTEXTS[1]);
    }

    /// The runs that reach the end of the text. They may be empty, or the same.
    pub fn runs(&self) -> [Run; 2] {
        [self.trackers[0].run, self.trackers[1].run]
    }

    /// The shortest unit that `run` repeats, without the padding of escapes.
    pub fn unit(&self, run: Run) -> Unit {
        let back = |distance| self.history.back(distance);
        let repeats = |&period: &usize| {
            run.distance.is_multiple_of(period)
                && (period..run.distance).all(|distance| back(distance) == back(distance - period))
        };
        let period = (1..run.distance).find(repeats).unwrap_or(run.distance);
        let chars = (0..period).rev().map(|distance| widen(back(distance)));
        Unit { period, symbols: chars.filter(|&char| char != '\\').map(Symbol::of).collect() }
    }

    /// Whether the newest code point equals the one `distance` before it.
    pub fn repeats_at(&self, distance: usize) -> bool {
        distance < self.history.text.len() && self.history.back(0) == self.history.back(distance)
    }
}

/// What a run repeats. It may begin anywhere in the cycle.
pub struct Unit {
    pub period: usize,
    pub symbols: Vec<Symbol>,
}

impl Unit {
    pub fn has(&self, class: Class) -> bool {
        self.symbols.iter().any(|symbol| symbol.class == class)
    }

    pub fn has_words(&self) -> bool {
        self.has(Class::Letter) || self.has(Class::Ideograph)
    }

    /// A hash that ignores case, spacing and where in the cycle the unit begins.
    pub fn signature(&self) -> u64 {
        let visible = self.symbols.iter().filter(|symbol| symbol.class != Class::Space);
        mix(visible.fold(0, |sum, symbol| symbol.caseless_hash().wrapping_add(sum)))
    }
}

/// The last [`WINDOW`] code points, in 16 bits each.
struct History {
    text: Vec<u16>,
    read: usize,
}

impl History {
    fn push(&mut self, code: u16) {
        match self.text.get_mut(self.read % WINDOW) {
            Some(oldest) => *oldest = code,
            None => self.text.push(code),
        }
        self.read += 1;
    }

    /// The code point `distance` before the newest, or 0 if there was none.
    fn back(&self, distance: usize) -> u16 {
        self.text.get(self.read.wrapping_sub(distance + 1) % WINDOW).copied().unwrap_or(0)
    }
}

/// Folds the other planes into the surrogates' range, which has just the room for the emoji.
fn narrow(char: char) -> u16 {
    u16::try_from(char).unwrap_or(0xd800 | (char as u16 & 0x7ff))
}

fn widen(code: u16) -> char {
    let emoji = 0x1f300 + (u32::from(code).wrapping_sub(0x300) & 0x7ff);
    char::from_u32(code.into()).or(char::from_u32(emoji)).unwrap_or_default()
}

#[derive(Default)]
struct PeriodTracker {
    context_hash: u64,
    run: Run,
}

impl PeriodTracker {
    #[inline(always)] // Makes `context` a constant.
    fn track(&mut self, history: &History, seen: &mut [u16; SLOTS], newest: u16, context: usize) {
        const BASE: u64 = 0x9e37_79b9_7f4a_7c15;
        let leaving =
            u64::from(history.back(context)).wrapping_mul(BASE.wrapping_pow(context as u32));
        let sum = self.context_hash.wrapping_add(newest.into()).wrapping_sub(leaving);
        self.context_hash = sum.wrapping_mul(BASE);

        let slot = &mut seen[(self.context_hash >> 48) as usize % SLOTS];
        let tag = (self.context_hash >> 60) as usize;
        let now = (tag * WINDOW + history.read % WINDOW) as u16;
        let before = std::mem::replace(slot, now);

        if self.run.length > 0 && history.back(self.run.distance) == newest {
            self.run.length += 1;
            return;
        }
        self.run.length = 0;
        if usize::from(before) / WINDOW == tag {
            self.propose(history, context, usize::from(now.wrapping_sub(before)) % WINDOW);
        }
    }

    #[inline(never)]
    fn propose(&mut self, history: &History, context: usize, distance: usize) {
        let reach = history.text.len().saturating_sub(distance).min(MAX_LOOK_BACK);
        let same = |&back: &usize| history.back(back) == history.back(back + distance);
        let length = (0..reach).take_while(same).count();
        if distance > 0 && length >= context {
            self.run = Run { distance, length };
        }
    }
}
