//! How far a stream's choices have come, and so whether it may end.

use plumbline_protocol::event::{Event, Payload};
use smallvec::{SmallVec, smallvec};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Choice {
    Unseen,
    Begun,
    Finished,
}

pub struct Progress {
    choices: SmallVec<[Choice; 8]>,
    unfinished: usize,
    has_output: bool,
    has_events: bool,
    /// The latest data can't be read, and may have held the finish.
    ends_unread: bool,
}

impl Progress {
    pub fn new(choices: usize) -> Self {
        Self {
            choices: smallvec![Choice::Unseen; choices],
            unfinished: choices,
            has_output: false,
            has_events: false,
            ends_unread: false,
        }
    }

    pub fn note(&mut self, event: &Event) {
        self.has_output = self.has_output || has_output(event);
        self.has_events |= !matches!(event.payload, Payload::Comment);
        match &event.payload {
            Payload::Unreadable => self.ends_unread = true,
            Payload::Chunk(chunk) => {
                for delta in &chunk.deltas {
                    self.ends_unread = false;
                    // A lone choice is the one that was asked for, whatever the server numbers it.
                    let index = if self.choices.len() == 1 { 0 } else { delta.choice };
                    let open = self.choices.get_mut(index).filter(|it| **it != Choice::Finished);
                    if let Some(choice) = open {
                        *choice =
                            if delta.finish.is_some() { Choice::Finished } else { Choice::Begun };
                        self.unfinished -= usize::from(delta.finish.is_some());
                    }
                }
            }
            Payload::Error { .. } | Payload::Done | Payload::Comment => {}
        }
    }

    /// Whether the server has generated anything.
    pub fn has_output(&self) -> bool {
        self.has_output
    }

    pub fn has_events(&self) -> bool {
        self.has_events
    }

    pub fn is_finished(&self) -> bool {
        self.unfinished == 0
    }

    /// Expects no more of any choice.
    pub fn finish(&mut self) {
        self.choices.clear();
        self.unfinished = 0;
    }

    /// Whether a server that says that it is done can be believed. It may have ignored `n`.
    pub fn may_be_done(&self) -> bool {
        let finished_all_it_began =
            self.choices.contains(&Choice::Finished) && !self.choices.contains(&Choice::Begun);
        self.is_finished() || finished_all_it_began || self.ends_unread
    }
}

/// Whether an event shows the model at work, as a keep-alive or the opening of an answer doesn't.
/// What we can't read, such as a server's own tool call, does.
pub fn has_output(event: &Event) -> bool {
    match &event.payload {
        Payload::Chunk(chunk) => {
            chunk.is_opaque
                || chunk.deltas.iter().any(|delta| delta.tokens > 0 || delta.finish.is_some())
        }
        payload => matches!(payload, Payload::Unreadable),
    }
}
