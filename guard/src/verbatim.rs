//! Judges text that repeats one unit verbatim, with nothing in between.

use crate::alarm::{Finding, Level, LoopKind};
use crate::growth::Growth;
use crate::period::{Periods, Run, Unit};
use crate::prompt::Prompt;
use crate::symbol::{Class, Symbol};
use crate::words::IDEOGRAPH_WEIGHT;

// How much redundant text makes each level. Suspicion takes so many whole copies, and then so many
// letters. Certainty takes both so many copies and so many letters.
const PROSE: ((usize, usize), (usize, usize)) = ((1, 36), (2, 160));
const DATA: ((usize, usize), (usize, usize)) = ((2, 36), (4, 120));
/// The bytes of redundant text that prove a loop.
const PROOF: usize = 4 << 10;
/// The same for one or two signs, which banners are made of. What NaN logits give needs none.
const SIGNS_PROOF: usize = 1 << 10;
/// The same in a table of numbers, of which generated files have pages that are all alike.
const TABLE_PROOF: usize = 16 << 10;
/// So many redundant copies of words, over so many code points, are a loop if the token limit cuts them.
const AT_LIMIT: (usize, usize) = (3, 200);
/// This many code points of layout or data weigh as much as one letter of prose.
const LETTER: usize = 6;

/// A run that begins within this many code points is the answer's opening.
const OPENING: usize = 16;
/// A shorter period turns up in all layout, so its run waits only once it is long: this many
/// letters, or this many code points that aren't whitespace.
const SHORT_PERIOD: usize = 5;
const SHORT_HOLD: (usize, usize) = (12, 24);
/// A long unit's second copy waits once it has this many code points, and an eighth of the unit.
const LONG_HOLD: usize = 24;
/// Indentation, padding and rules grow for good reasons, up to this width.
const WIDE: usize = 72;
/// A run of this length is more than indentation or a rule inside some other repetition.
const DOMINANT_RUN: usize = 64;

#[derive(Default)]
pub struct Verbatim {
    periods: Periods,
    /// One for each of the periods' runs, from when it has made a whole copy.
    cycles: [Option<Cycle>; 2],
    growth: Growth,
}

/// What is known about a run that has come full circle.
#[derive(Clone, Copy)]
struct Cycle {
    /// The run's start and distance. The distance may be several periods.
    run: (usize, usize),
    period: usize,
    kind: LoopKind,
    /// The run's lengths at which it is held, suspect, certain and proven.
    hold: usize,
    suspect: usize,
    certain: usize,
    proven: usize,
    is_senseless: bool,
    has_words: bool,
    /// The length from which a run that outgrows earlier ones of its unit counts.
    grows: usize,
    signature: u64,
    /// How much of the run the prompt explains. `None` until that matters.
    explained: Option<usize>,
}

impl Verbatim {
    /// Reads the symbol that ends at `position`.
    #[inline(always)]
    pub fn read(&mut self, symbol: Symbol, position: usize, prompt: &Prompt) -> Option<Finding> {
        self.periods.read(symbol);
        let [near, far] = self.periods.runs();
        if !near.is_cycle() && !far.is_cycle() {
            self.cycles = [None; 2];
            return None;
        }
        self.judge(position, prompt)
    }

    #[cold]
    fn judge(&mut self, position: usize, prompt: &Prompt) -> Option<Finding> {
        let mut strongest: Option<Finding> = None;
        for (run, slot) in self.periods.runs().into_iter().zip(&mut self.cycles) {
            if !run.is_cycle() {
                *slot = None;
                continue;
            }
            let onset = position - run.length;
            let cycle = match slot {
                Some(cycle) if cycle.run == (onset, run.distance) => cycle,
                _ => slot.insert(Cycle::new(&self.periods.unit(run), onset, run.distance)),
            };
            if run.length >= cycle.grows {
                strongest = strongest.or(self.growth.read(cycle.signature, position, run.length));
            }
            if run.length < cycle.suspect {
                continue;
            }
            let explained = *cycle.explained.get_or_insert_with(|| {
                prompt.digest().copies_of(&self.periods.unit(run)) * cycle.period
            });
            let level = match run.length.saturating_sub(explained) {
                length if length >= cycle.proven => Level::Proven,
                length if length >= cycle.certain => Level::Certain,
                length if length >= cycle.suspect => Level::Suspect,
                _ => continue,
            };
            if strongest.is_none_or(|other| other.level < level || other.period.is_none()) {
                let Cycle { kind, period, is_senseless, .. } = *cycle;
                let (onset, period) = (onset + explained, Some(period));
                strongest = Some(Finding { level, kind, onset, period, is_senseless });
            }
        }
        strongest
    }

    /// The suspect run of words that is a loop if the token limit cuts it at `position`.
    pub fn at_limit(&self, position: usize) -> Option<Finding> {
        self.cycles.iter().flatten().find_map(|cycle| {
            let Cycle { kind, period, is_senseless, .. } = *cycle;
            let onset = cycle.run.0 + cycle.explained?;
            let least = cycle.suspect.max(AT_LIMIT.0 * period).max(AT_LIMIT.1);
            let finding =
                Finding { level: Level::Proven, kind, onset, period: Some(period), is_senseless };
            (cycle.has_words && position >= onset + least).then_some(finding)
        })
    }

    pub fn nears_prompt(&self, position: usize) -> bool {
        self.cycles.iter().flatten().any(|cycle| position - cycle.run.0 >= cycle.suspect * 2 / 3)
    }

    pub fn periods(&self) -> &Periods {
        &self.periods
    }

    /// Whether `position`, the end of the text, is in a run that the prompt explains.
    pub fn is_explained(&self, position: usize) -> bool {
        let mut cycles = self.cycles.iter().flatten();
        cycles.any(|cycle| position < cycle.run.0 + cycle.explained.unwrap_or(0))
    }

    /// The period of a long run that reaches `position`, the end of the text.
    pub fn period(&self, position: usize) -> Option<usize> {
        let long =
            self.cycles.iter().flatten().filter(|cycle| position - cycle.run.0 >= DOMINANT_RUN);
        long.map(|cycle| cycle.period).max()
    }

    pub fn hold_from(&self, position: usize) -> Option<usize> {
        let is_held = |run: Run, cycle: &Option<Cycle>| match cycle {
            Some(cycle) => run.length >= cycle.hold,
            None => run.distance >= SHORT_PERIOD && run.length >= hold_length(run.distance),
        };
        let runs = self.periods.runs().into_iter().zip(&self.cycles);
        runs.filter(|&(run, cycle)| is_held(run, cycle)).map(|(run, _)| position - run.length).min()
    }
}

/// How much of a second copy shows that it may become a whole one. Healthy text shares a word or
/// two with what came just before all the time, so a short unit needs a larger part.
fn hold_length(period: usize) -> usize {
    (period * 45 / 100).min(LONG_HOLD + period / 8).max((period * 70 / 100).clamp(4, 12))
}

impl Cycle {
    fn new(unit: &Unit, onset: usize, distance: usize) -> Self {
        let only = |class| unit.has(class) && unit.symbols.iter().all(|each| each.class == class);
        let kind = if only(Class::Space) {
            LoopKind::Whitespace
        } else if only(Class::Broken) {
            LoopKind::Garbage
        } else {
            LoopKind::Exact
        };
        let (period, weight) = (unit.period, weight(unit, onset <= OPENING).max(1));
        let length = |(copies, letters)| copies * period + letters * LETTER * period / weight;
        let hold = match kind {
            _ if period >= SHORT_PERIOD => hold_length(period),
            LoopKind::Whitespace => length((0, SHORT_HOLD.0)),
            _ => length((0, SHORT_HOLD.0)).min(SHORT_HOLD.1),
        };
        let is_senseless = weight >= period * LETTER / 2;
        let (suspect, certain) = if is_senseless { PROSE } else { DATA };
        let suspect = length(suspect);
        let certain = length((0, certain.1)).max(certain.0 * period).max(suspect);
        let is_flood = period <= 2 && is_senseless && !unit.has_words();
        let bytes: usize = unit.symbols.iter().map(|symbol| symbol.char.len_utf8()).sum();
        let is_fault = |symbol: &Symbol| symbol.char == '!' || symbol.class == Class::Broken;
        let proof = match is_flood {
            true if onset <= OPENING || unit.symbols.iter().any(is_fault) => 0,
            true => SIGNS_PROOF,
            false if is_table(unit) => TABLE_PROOF,
            false => PROOF,
        };
        let proven = certain.max(proof * period / bytes.max(period));
        let run = (onset, distance);
        let grows = match period {
            1 => WIDE,
            _ if is_table(unit) => usize::MAX,
            _ => 2 * period,
        };
        let signature = unit.signature();
        Self {
            run,
            period,
            kind,
            hold,
            suspect,
            certain,
            proven,
            is_senseless,
            has_words: unit.has_words() && !is_table(unit),
            grows,
            signature,
            explained: None,
        }
    }
}

/// How much one copy says, in code points of data.
///
/// Prose has no reason to repeat, while rules, padding, zeros, base64 and DNA do it all the time.
/// Still, few answers have a reason to open with a flood of one or two such code points,
/// other than a banner.
fn weight(unit: &Unit, opens_answer: bool) -> usize {
    let count = |class| unit.symbols.iter().filter(|symbol| symbol.class == class).count();
    let (letters, spaces) = (count(Class::Letter), count(Class::Space));
    let is_mostly_letters = letters > spaces && letters * 4 >= (unit.symbols.len() - spaces) * 3;
    let is_prose = spaces > 0 && is_mostly_letters && !is_table(unit);
    let is_opening_flood = opens_answer && unit.period <= 2;
    let is_rule = |char| "-=_*#~/+—".contains(char) || char >= '\u{2500}';
    let weigh = |symbol: &Symbol| match symbol.class {
        Class::Ideograph => LETTER * IDEOGRAPH_WEIGHT as usize,
        Class::Broken => LETTER * 2,
        Class::Sign if symbol.says_something() => LETTER * 2 / 3, // Emoji also make borders.
        Class::Sign => LETTER,
        Class::Letter if is_prose => LETTER,
        Class::Layout if is_opening_flood && !is_rule(symbol.char) => LETTER,
        Class::Digit if is_opening_flood => LETTER / 3,
        _ => 1,
    };
    unit.symbols.iter().map(weigh).sum()
}

/// Whether it is numbers, decimal or hexadecimal, with something between them.
fn is_table(unit: &Unit) -> bool {
    let is_hex = unit.symbols.iter().any(|symbol| symbol.char == '0');
    let fits = |symbol: &Symbol| match symbol.class {
        Class::Letter => is_hex && (symbol.char.is_ascii_hexdigit() || symbol.char == 'x'),
        class => class != Class::Ideograph,
    };
    let has_separator = unit.has(Class::Layout) || unit.has(Class::Space);
    unit.has(Class::Digit) && has_separator && unit.period > 2 && unit.symbols.iter().all(fits)
}
