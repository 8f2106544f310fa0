//! Turns a rescue's deltas into the exact rest of what the client has.
//!
//! Four things can go wrong where two backends' texts meet, and each has its file here: the new
//! parser labels text wrongly, the new text repeats some of the old, it starts over, or a stop string
//! spans both.

mod labels;
mod overlap;
mod owed;
mod restart;
mod stop_strings;

use std::ops::RangeInclusive;

use plumbline_guard::Channel;
use plumbline_protocol::event::{Delta, Finish, Silence};
use plumbline_protocol::request::RequestInfo;
use plumbline_protocol::think::{self, Tags};

use crate::delivered::Delivered;
use labels::Labels;
use overlap::Overlap;
use restart::Restart;
use stop_strings::StopStrings;

/// The new text can't follow what the client has.
pub struct Diverged;

/// The next backend's reasoning parser.
#[derive(Clone, Copy)]
pub struct Parser {
    pub tags: Tags,
    /// It starts in a fixed state, whatever it is handed.
    pub is_blind: bool,
}

impl Parser {
    pub const NONE: Self = Self { tags: think::THINK, is_blind: true };
}

/// What becomes of a new thought that doesn't begin as the client's does.
#[derive(Clone, Copy, PartialEq, Eq)]
enum OtherThought {
    Diverges,
    /// The client has nothing but a thought, so the answer that follows any other fits it.
    MayBeDropped,
    /// One is being dropped, and no answer has followed yet.
    IsDropped,
}

pub struct Seam {
    pub choice: usize,
    /// Tokens of the answer that this request takes as given.
    pub tokens_before: u64,
    /// By how much its prompt is longer than the client's, if that is known exactly.
    pub tokens_added_to_prompt: Option<u64>,
    /// The reasoning and content that the backend is given. The client's may end in other whitespace.
    pub handed: (String, String),
    labels: Labels,
    overlap: Overlap,
    /// The channel that the client's text ends in.
    channel: Channel,
    /// Text of that channel that the client is owed before anything new.
    lead: String,
    stops: StopStrings,
    is_fresh_start: bool,
    restart: Restart,
    /// The lengths that its prompt may have, until the backend has told or some text has come.
    prompt_tokens: Option<RangeInclusive<u64>>,
    has_right_length: bool,
    other_thought: OtherThought,
}

impl Seam {
    /// For a request that generates the answer from its first token.
    pub fn from_the_start(choice: usize, delivered: &Delivered, is_blank: bool) -> Self {
        let past_reasoning =
            !is_blank && (!delivered.content.is_empty() || !delivered.calls.is_empty());
        Self {
            choice,
            tokens_before: 0,
            handed: Default::default(),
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
            restart: Restart::default(),
            prompt_tokens: None,
            has_right_length: false,
            other_thought: match is_blank || past_reasoning || delivered.extras.has_content() {
                true => OtherThought::Diverges,
                false => OtherThought::MayBeDropped,
            },
        }
    }

    /// For a request that goes on within the last passage: before its end `repeated`, or after `lead`.
    pub fn within(
        choice: usize,
        delivered: &Delivered,
        info: &RequestInfo,
        (repeated, lead): (&str, &str),
        Parser { tags, is_blind }: Parser,
    ) -> Self {
        let (restart, close) =
            (Restart::after([&delivered.reasoning, &delivered.content]), tags.close);
        let (channel, delivered) = delivered.last_passage();
        Self {
            choice,
            tokens_before: 0,
            handed: Default::default(),
            tokens_added_to_prompt: None,
            labels: match channel {
                Channel::Reasoning if is_blind => {
                    Labels::ReasoningUntilTag { partial_tag: String::new(), close }
                }
                Channel::Reasoning => Labels::Trusted,
                _ if info.tools == 0
                    && ((is_blind && tags.are_text) || tags.is_unclosed(delivered)) =>
                {
                    Labels::AllContent { in_reasoning: false, close }
                }
                _ => Labels::ContentOrNothing,
            },
            overlap: Overlap::within(channel, repeated),
            channel,
            lead: lead.to_owned(),
            stops: StopStrings::begun_in(&[delivered, lead].concat(), &info.stop),
            is_fresh_start: false,
            restart,
            prompt_tokens: None,
            has_right_length: false,
            other_thought: OtherThought::Diverges,
        }
    }

    /// For a request that closes the client's thought, and goes on with the content.
    pub fn leave_thought(&mut self) {
        (self.labels, self.channel) = (Labels::ContentOrNothing, Channel::Content);
        (self.overlap, self.lead) = (Overlap::within(Channel::Content, ""), String::new());
        self.stops = StopStrings::default();
    }

    /// `ahead` is what came next in the first response.
    pub fn before(mut self, ahead: &str) -> Self {
        self.restart.note_ahead(ahead);
        self
    }

    pub fn expect_prompt(&mut self, tokens: RangeInclusive<u64>) {
        self.prompt_tokens = Some(tokens);
    }

    pub fn expects_prompt(&self) -> bool {
        self.prompt_tokens.is_some()
    }

    /// Holds the backend's count of its prompt to the one that was meant.
    pub fn check_prompt(&mut self, tokens: u64) -> Result<(), Diverged> {
        let Some(expected) = self.prompt_tokens.take().filter(|_| tokens > 0) else {
            return Ok(());
        };
        self.has_right_length = expected.contains(&tokens);
        if self.has_right_length { Ok(()) } else { Err(Diverged) }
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

    /// `written` is shown the delta as the backend wrote it, before it is fitted to the client's text.
    pub fn join(
        &mut self,
        delta: &mut Delta,
        written: impl FnOnce(&Delta),
    ) -> Result<(), Diverged> {
        delta.choice = self.choice;
        let drops_reasoning = matches!(self.labels, Labels::DropReasoning);
        let had_text = delta.has_text() && drops_reasoning;
        if drops_reasoning {
            written(delta);
            self.labels.correct(delta)?;
        } else {
            self.labels.correct(delta)?;
            written(delta);
        }
        let (was_overlapping, had_text) = (self.overlaps(), had_text || delta.has_text());
        self.remove_overlap(delta)?;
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
        self.restart.screen(text, moves_on, self.has_right_length)?;
        if !text.trim().is_empty() {
            self.prompt_tokens = None;
        }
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

    fn remove_overlap(&mut self, delta: &mut Delta) -> Result<(), Diverged> {
        let may_drop = self.other_thought == OtherThought::MayBeDropped && self.overlaps();
        let spare = may_drop.then(|| delta.clone());
        if let Err(diverged) = self.overlap.remove(delta) {
            *delta = Delta { reasoning: String::new(), ..spare.ok_or(diverged)? };
            (self.labels, self.other_thought) = (Labels::DropReasoning, OtherThought::IsDropped);
            self.overlap = Overlap::within(Channel::Content, "");
        }
        if self.other_thought == OtherThought::IsDropped {
            if !delta.content.trim().is_empty() || !delta.calls.is_empty() {
                self.other_thought = OtherThought::Diverges;
            } else if delta.finish.is_some() {
                return Err(Diverged);
            }
        }
        Ok(())
    }
}
