//! Streaming loop detectors: text in, decisions out.
//!
//! No rule on text can tell a loop from a table or a chorus. But those end, and a loop doesn't. So
//! text only raises suspicion, proof takes a stated length or the token limit, and a [`Guard`] says
//! which text should wait meanwhile.
//!
//! There is no I/O and no clock, and all work is done per code point, so the result is the same
//! however the text is chunked.
//!
//! ```
//! use plumbline_guard::{Channel, Guard, Level, Prompt};
//!
//! let mut guard = Guard::new(Channel::Content, Prompt::new("What is DNA?".into()));
//! guard.push("DNA is a molecule. It has two strands. ");
//! assert_eq!(guard.hold_from(), None);
//!
//! guard.push("It has");
//! assert_eq!(guard.hold_from(), Some(39));
//!
//! guard.push(&" two strands. It has".repeat(30));
//! assert_eq!(guard.alarm().map(|alarm| alarm.level), Some(Level::Certain));
//! ```

mod alarm;
mod clause;
mod cusum;
mod gibberish;
mod growth;
mod guard;
mod noise;
mod novelty;
mod numbers;
mod period;
mod prompt;
mod requested;
mod reuse;
mod score;
mod standing;
mod stutter;
mod symbol;
mod variation;
mod verbatim;
mod words;

pub use alarm::{Alarm, Level, LoopKind};
pub use gibberish::{Gibberish, GibberishFinding};
pub use guard::{Channel, Guard, MAX_LAG};
pub use prompt::Prompt;
pub use reuse::COUNTING_PROOF;
