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
}

/// What one detector makes of the text so far.
#[derive(Clone, Copy)]
pub struct Finding {
    pub level: Level,
    pub kind: LoopKind,
    pub onset: usize,
    pub period: Option<usize>,
}

/// How sure the guard is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// Enough to move the answer to another backend, which costs only compute.
    Suspect,
    /// Enough to change or end the answer.
    Certain,
}

/// The ways in which an answer degenerates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LoopKind {
    /// One unit comes back verbatim.
    Exact,
    /// One unit comes back with other numbers in it.
    Counting,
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

impl LoopKind {
    /// The name in metric labels and logs.
    pub fn name(self) -> &'static str {
        match self {
            Self::Exact => "exact",
            Self::Counting => "counting",
            Self::Drift => "drift",
            Self::Stutter => "stutter",
            Self::Whitespace => "whitespace",
            Self::Garbage => "garbage",
            Self::Empty => "empty",
            Self::Overrun => "overrun",
        }
    }
}
