//! Broken answers that are no loops: bad tool calls, leaked markup, no answer at all.
//!
//! [`Expected`] is what a request allows, and is read only as far as an answer makes that matter.
//! An [`Inspector`] holds one choice's deltas to it.

mod calls;
mod expected;
mod format;
mod history;
mod inspector;
mod lost_call;
mod markup;
mod passage;
mod schema;
mod tools;

use plumbline_config::{Checks, OnBroken};
use plumbline_guard::Prompt;

pub use expected::Expected;
pub use inspector::Inspector;

/// What an answer is held to.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub expected: &'a Expected,
    pub checks: &'a Checks,
    pub prompt: &'a Prompt,
    /// Whether a word is one of the model's control tokens.
    pub is_special: &'a (dyn Fn(&str) -> bool + Sync),
}

/// A place in an answer, in bytes. Reasoning comes before all content.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    Reasoning(usize),
    Content(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DefectKind {
    ToolCall,
    /// Arguments that break the schema of a tool that isn't `strict`.
    Schema,
    LostCall,
    RepeatedCalls,
    /// The same call with the same result turn after turn. Polling looks like that.
    RepeatedTurns,
    Markup,
    /// The answer goes on as a dialogue. So does one that was asked to.
    InventedTurns,
    Format,
    Empty,
    Gibberish,
}

/// What is wrong with an answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Defect {
    pub kind: DefectKind,
    /// Which of the kind's rules it breaks, for the log. It never quotes the answer.
    pub detail: &'static str,
    /// Where its text is broken from, if it is the text.
    pub from: Option<Place>,
    /// So many bytes from there on looked sound when they came, so a client may have them.
    pub unnoticed: usize,
}

impl Defect {
    fn at(self, from: Place) -> Self {
        Self { from: Some(from), ..self }
    }

    /// Whether text that ends at `end` has a part that could be told to be broken.
    pub fn shows_before(self, end: Place) -> bool {
        self.from.is_some_and(|from| match from {
            Place::Reasoning(at) => Place::Reasoning(at + self.unnoticed) < end,
            Place::Content(at) => Place::Content(at + self.unnoticed) < end,
        })
    }
}

impl DefectKind {
    pub const ALL: [Self; 10] = [
        Self::ToolCall,
        Self::Schema,
        Self::LostCall,
        Self::RepeatedCalls,
        Self::RepeatedTurns,
        Self::Markup,
        Self::InventedTurns,
        Self::Format,
        Self::Empty,
        Self::Gibberish,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::ToolCall => "tool_call",
            Self::Schema => "schema",
            Self::LostCall => "lost_call",
            Self::RepeatedCalls => "repeated_calls",
            Self::RepeatedTurns => "repeated_turns",
            Self::Markup => "markup",
            Self::InventedTurns => "invented_turns",
            Self::Format => "format",
            Self::Empty => "empty",
            Self::Gibberish => "gibberish",
        }
    }

    /// What it leads to. A kind that a healthy answer can resemble is at most counted.
    pub fn handling(self, checks: &Checks) -> OnBroken {
        let (set, may_be_healthy) = match self {
            Self::ToolCall => (checks.tool_call, false),
            Self::Schema => (checks.tool_call, true),
            Self::LostCall => (checks.lost_call, false),
            Self::RepeatedCalls => (checks.repeated_calls, false),
            Self::RepeatedTurns => (checks.repeated_calls, true),
            Self::Markup => (checks.markup, false),
            Self::InventedTurns => (checks.markup, true),
            Self::Format => (checks.format, false),
            Self::Empty => (checks.empty, false),
            Self::Gibberish => (checks.gibberish, false),
        };
        if may_be_healthy && set == OnBroken::Retry { OnBroken::Observe } else { set }
    }

    /// What an operator sees when a server does it all the time, and where to look.
    pub fn symptom_and_cause(self) -> (&'static str, &'static str) {
        const PARSER: &str = "is `--tool-call-parser` the one for this model?";
        const STOP: &str = "does the server stop at the model's end-of-turn token?";
        match self {
            Self::ToolCall => ("tool calls are malformed", PARSER),
            Self::Schema => ("tool calls break their schemas", PARSER),
            Self::LostCall => (
                "tool calls come as text",
                "is `--tool-call-parser` set, and right for this model?",
            ),
            Self::RepeatedCalls => ("one call comes many times", STOP),
            Self::RepeatedTurns => {
                ("the last turns' call comes again", "does the chat template show tool results?")
            }
            Self::Markup => (
                "control tokens come as text",
                "are the chat template, the stop tokens and `--reasoning-parser` those of this model?",
            ),
            Self::InventedTurns => ("the model writes the next turns too", STOP),
            Self::Format => (
                "the text isn't the JSON that was asked for",
                "is structured output on, and `--reasoning-parser` set?",
            ),
            Self::Empty => (
                "there is no content and no call",
                "are `--reasoning-parser` and `--tool-call-parser` those of this model?",
            ),
            Self::Gibberish => (
                "the text is gibberish",
                "are the weights, their quantization and the tokenizer sound?",
            ),
        }
    }

    pub fn because(self, detail: &'static str) -> Defect {
        Defect { kind: self, detail, from: None, unnoticed: 0 }
    }
}
