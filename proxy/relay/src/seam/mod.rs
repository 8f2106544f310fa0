//! Turns a rescue's deltas into the exact rest of what the client has.
//!
//! Three things can go wrong where two backends' texts meet, and each has its file here: the new
//! parser labels text wrongly, the new text repeats some of the old, or a stop string spans both.

mod labels;
mod overlap;
mod owed;
mod stop_strings;

use plumbline_guard::Channel;
use plumbline_protocol::event::{Delta, Finish, Silence};
use plumbline_protocol::request::RequestInfo;

use crate::delivered::Delivered;
use labels::Labels;
use overlap::Overlap;
use stop_strings::StopStrings;

/// The new text can't follow what the client has.
pub struct Diverged;

pub struct Seam {
    pub choice: usize,
    /// Tokens of the answer that this request takes as given.
    pub tokens_before: u64,
    /// By how much its prompt is longer than the client's, if that is known exactly.
    pub tokens_added_to_prompt: Option<u64>,
    labels: Labels,
    overlap: Overlap,
    /// The channel that the client's text ends in.
    channel: Channel,
    /// Text of that channel that the client is owed before anything new.
    lead: String,
    stops: StopStrings,
    is_fresh_start: bool,
}

impl Seam {
    /// For a request that generates the answer from its first token.
    pub fn from_the_start(choice: usize, delivered: &Delivered, is_blank: bool) -> Self {
        let past_reasoning =
            !is_blank && (!delivered.content.is_empty() || !delivered.calls.is_empty());
        Self {
            choice,
            tokens_before: 0,
            tokens_added_to_prompt: Some(0),
            labels: if past_reasoning { Labels::DropReasoning } else { Labels::Trusted },
            overlap: Overlap::new(
                if past_reasoning { "" } else { &delivered.reasoning },
                &delivered.content,
                &delivered.calls,
                &delivered.extras,
            ),
            channel: Channel::Content,
            lead: String::new(),
            stops: StopStrings::default(),
            is_fresh_start: is_blank,
        }
    }

    /// For a request that goes on within the last passage: before its end `repeated`, or after `lead`.
    ///
    /// A `blind` parser may not know that the text that it is handed ends in reasoning.
    pub fn within(
        choice: usize,
        delivered: &Delivered,
        info: &RequestInfo,
        (repeated, lead): (&str, &str),
        blind: bool,
    ) -> Self {
        let (channel, delivered) = delivered.last_passage();
        Self {
            choice,
            tokens_before: 0,
            tokens_added_to_prompt: None,
            labels: match channel {
                Channel::Reasoning if blind => {
                    Labels::ReasoningUntilTag { partial_tag: String::new() }
                }
                Channel::Reasoning => Labels::Trusted,
                _ if info.tools > 0 => Labels::ContentOrNothing,
                _ => Labels::AllContent { in_reasoning: false },
            },
            overlap: Overlap::within(channel, repeated),
            channel,
            lead: lead.to_owned(),
            stops: StopStrings::begun_in(&[delivered, lead].concat(), &info.stop),
            is_fresh_start: false,
        }
    }

    /// Whether the backend was handed no text, so that a loop is its own.
    pub fn is_fresh_start(&self) -> bool {
        self.is_fresh_start
    }

    /// Whether the backend has yet to write some of the client's text again.
    pub fn overlaps(&self) -> bool {
        !self.overlap.is_settled()
    }

    pub fn met_stop_string(&self) -> bool {
        self.stops.met.is_some()
    }

    pub fn join(&mut self, delta: &mut Delta) -> Result<(), Diverged> {
        delta.choice = self.choice;
        self.labels.correct(delta)?;
        let was_overlapping = self.overlaps();
        let had_text = delta.has_text();
        self.overlap.remove(delta)?;
        if !delta.has_text() && (had_text || was_overlapping) {
            // The client has these tokens already, logprobs and all.
            (delta.tokens, delta.silence) = (0, Silence::None);
        }

        let is_last = delta.finish.is_some();
        let moves_on = is_last
            || !delta.calls.is_empty()
            || (self.channel == Channel::Reasoning && !delta.content.is_empty());
        let text = if self.channel == Channel::Reasoning {
            &mut delta.reasoning
        } else {
            &mut delta.content
        };
        self.stops.screen(text, moves_on);
        if self.met_stop_string() {
            text.clear();
        }
        if !text.is_empty() || moves_on || self.met_stop_string() {
            text.insert_str(0, &std::mem::take(&mut self.lead));
        }
        if self.met_stop_string() {
            if self.channel == Channel::Reasoning {
                delta.content.clear();
            }
            delta.calls.clear();
            (delta.tokens, delta.finish) = (0, Some(Finish::Stop));
            delta.stop_string.clone_from(&self.stops.met);
        }
        Ok(())
    }
}
