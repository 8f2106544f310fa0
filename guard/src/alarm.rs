//! What the guard says about an answer.

/// A finding that the answer has degenerated. Positions are in code points.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Alarm {
    /// How sure the guard is.
    pub level: Level,
    /// What the text looks like.
    pub kind: LoopKind,
    /// How much had been read when the alarm reached this level.
    pub at: usize,
    /// Where the redundant text begins.
    pub onset: usize,
    /// The length of the repeated unit, if it comes back verbatim.
    pub period: Option<usize>,
    /// Whether that unit is words or signs, which unlike data and layout have no reason to repeat.
    pub is_senseless: bool,
}

/// What one detector makes of the text so far.
#[derive(Clone, Copy)]
pub struct Finding {
    pub level: Level,
    pub kind: LoopKind,
    pub onset: usize,
    pub period: Option<usize>,
    pub is_senseless: bool,
}

impl Finding {
    /// For text that has no period.
    pub fn new(level: Level, kind: LoopKind, onset: usize) -> Self {
        Self { level, kind, onset, period: None, is_senseless: false }
    }
}

/// How sure the guard is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// Enough to ask another backend, which costs only compute.
    Suspect,
    /// The text looks endless. So does a menu of years, until it ends.
    Certain,
    /// It has repeated for longer than healthy answers do, or up to its token limit. Only this is
    /// enough to steer or end an answer.
    Proven,
}

/// The ways in which an answer degenerates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LoopKind {
    /// One unit comes back verbatim.
    Exact,
    /// One unit comes back with other numbers in it.
    Counting,
    /// One unit comes back with a new word in it.
    Frame,
    /// The same sentences come back, reworded or reordered.
    Drift,
    /// Words double.
    Stutter,
    /// Nothing but whitespace.
    Whitespace,
    /// Token soup, or characters that could not be decoded.
    Garbage,
    /// Tokens that carry no text. Only the wire shows this, so the guard never raises it.
    Empty,
    /// Speech that is far longer than its text. Only the wire shows this too.
    Overrun,
}

impl Level {
    /// From the least sure to the most.
    pub const ALL: [Self; 3] = [Self::Suspect, Self::Certain, Self::Proven];

    /// The name in metric labels and logs.
    pub fn name(self) -> &'static str {
        match self {
            Self::Suspect => "suspect",
            Self::Certain => "certain",
            Self::Proven => "proven",
        }
    }
}

impl LoopKind {
    /// Whether something changes from copy to copy, so that it may be real data of any length.
    pub fn is_series(self) -> bool {
        matches!(self, Self::Counting | Self::Frame)
    }

    /// The name in metric labels and logs.
    pub fn name(self) -> &'static str {
        match self {
            Self::Exact => "exact",
            Self::Counting => "counting",
            Self::Frame => "frame",
            Self::Drift => "drift",
            Self::Stutter => "stutter",
            Self::Whitespace => "whitespace",
            Self::Garbage => "garbage",
            Self::Empty => "empty",
            Self::Overrun => "overrun",
        }
    }
}
