//! Remembers in which requests a backend refused what Plumbline had added, until its next probe.

use std::sync::atomic::Ordering::Relaxed;

use plumbline_protocol::request::ParsedRequest;
use serde_json::Value;

use super::BackendState;

/// What Plumbline adds to a request.
#[derive(Clone, Copy)]
pub enum Change {
    /// The prompt's ids, or those that end a turn.
    Ids,
    /// A stream in place of a whole answer.
    Stream,
}

/// What a server's refusal may depend on.
#[derive(Clone, Copy)]
pub struct Shape(u32);

impl Shape {
    pub fn of(ParsedRequest { info, chat, .. }: &ParsedRequest) -> Self {
        let choice: Value = chat.get("tool_choice").unwrap_or_default();
        let traits = [
            info.tools > 0,
            choice.is_object() || choice == "required",
            info.constrained,
            info.media > 0,
            info.choices > 1,
            chat.uses("logprobs"),
        ];
        Self(traits.into_iter().fold(0, |bits, has_it| bits << 1 | u32::from(has_it)))
    }
}

impl BackendState {
    pub fn refuses(&self, change: Change, request: &ParsedRequest) -> bool {
        let shapes = self.refusals[change as usize].load(Relaxed);
        shapes != 0 && shapes >> Shape::of(request).0 & 1 == 1
    }

    pub fn refuses_some(&self, change: Change) -> bool {
        self.refusals[change as usize].load(Relaxed) != 0
    }

    pub fn note_refusal(&self, change: Change, request: &ParsedRequest) {
        self.refusals[change as usize].fetch_or(1 << Shape::of(request).0, Relaxed);
    }

    pub(crate) fn forget_refusals(&self) {
        self.refusals.iter().for_each(|shapes| shapes.store(0, Relaxed));
    }
}
