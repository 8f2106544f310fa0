//! Turns a rescue's deltas into the exact rest of what the client has.
//!
//! Three things can go wrong where two backends' texts meet, and each has its step here: the new
//! parser labels text wrongly, the new text repeats some of the old, or a stop string spans both.

use plumbline_guard::Channel;

use super::transcript::Transcript;
use crate::chat::{CallDelta, Delta, Finish, Silence, think};

/// The new text doesn't begin with what the client has.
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
    pub fn from_the_start(choice: usize, transcript: &Transcript, is_blank: bool) -> Self {
        let past_reasoning =
            !is_blank && (!transcript.content.is_empty() || !transcript.calls.is_empty());
        Self {
            choice,
            tokens_before: 0,
            tokens_added_to_prompt: Some(0),
            labels: if past_reasoning { Labels::DropReasoning } else { Labels::Trusted },
            overlap: Overlap {
                reasoning: Owed::new(if past_reasoning { "" } else { &transcript.reasoning }),
                content: Owed::new(&transcript.content),
                calls: transcript.calls.iter().map(OwedCall::new).collect(),
            },
            channel: Channel::Content,
            lead: String::new(),
            stops: StopStrings::default(),
            is_fresh_start: is_blank,
        }
    }

    /// For a request that goes on within `delivered`: before its last part `repeated`, or after `lead`.
    pub fn within(
        choice: usize,
        channel: Channel,
        delivered: &str,
        repeated: &str,
        lead: &str,
        stops: &[String],
    ) -> Self {
        let owed = |here: Channel| Owed::new(if here == channel { repeated } else { "" });
        Self {
            choice,
            tokens_before: 0,
            tokens_added_to_prompt: None,
            labels: Labels::Trusted,
            overlap: Overlap {
                reasoning: owed(Channel::Reasoning),
                content: owed(Channel::Content),
                calls: Vec::new(),
            },
            channel,
            lead: lead.to_owned(),
            stops: StopStrings::begun_in(delivered, stops),
            is_fresh_start: false,
        }
    }

    /// Corrects a reasoning parser that starts in the wrong state. A `blind` one never sees the prefill.
    pub fn relabelling(mut self, blind: bool) -> Self {
        self.labels = match self.channel {
            Channel::Reasoning if blind => Labels::ReasoningUntilTag { partial_tag: String::new() },
            Channel::Reasoning => Labels::Trusted,
            _ => Labels::AllContent,
        };
        self
    }

    /// Whether the backend was handed no text, so that a loop is its own.
    pub fn is_fresh_start(&self) -> bool {
        self.is_fresh_start
    }

    /// Whether the backend has to write a word again that it might choose differently.
    pub fn repeats_word(&self) -> bool {
        let is_continuation = self.tokens_before > 0;
        is_continuation && !self.overlap.is_settled()
    }

    pub fn met_stop_string(&self) -> bool {
        self.stops.met
    }

    pub fn join(&mut self, delta: &mut Delta) -> Result<(), Diverged> {
        delta.choice = self.choice;
        self.labels.correct(delta);
        let was_overlapping = !self.overlap.is_settled();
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
        if !text.is_empty() || moves_on {
            text.insert_str(0, &std::mem::take(&mut self.lead));
        }
        self.stops.screen(text, moves_on);
        if self.stops.met {
            *delta = Delta {
                choice: self.choice,
                slot: delta.slot,
                finish: Some(Finish::Stop),
                ..Delta::default()
            };
        }
        Ok(())
    }
}

enum Labels {
    Trusted,
    /// The client is past the reasoning, so a second version of it is of no use.
    DropReasoning,
    /// The text goes on in the content, whatever a parser that began in reasoning calls it.
    AllContent,
    /// The text goes on in the reasoning, which a parser that began outside it calls content.
    ReasoningUntilTag {
        partial_tag: String,
    },
}

impl Labels {
    fn correct(&mut self, delta: &mut Delta) {
        match self {
            Self::Trusted => {}
            Self::DropReasoning => delta.reasoning.clear(),
            Self::AllContent => delta.content.insert_str(0, &std::mem::take(&mut delta.reasoning)),
            // This parser began inside the reasoning after all.
            Self::ReasoningUntilTag { .. } if !delta.reasoning.is_empty() => *self = Self::Trusted,
            Self::ReasoningUntilTag { partial_tag } => {
                let mut text = std::mem::take(partial_tag) + &std::mem::take(&mut delta.content);
                if let Some((reasoning, content)) = text.split_once(think::CLOSE) {
                    (delta.reasoning, delta.content) = (reasoning.to_owned(), content.to_owned());
                    *self = Self::Trusted;
                    return;
                }
                let tag_start = text.rfind('<').filter(|&at| think::CLOSE.starts_with(&text[at..]));
                if let Some(at) = tag_start.filter(|_| delta.finish.is_none()) {
                    *partial_tag = text.split_off(at);
                }
                delta.reasoning = text;
            }
        }
    }
}

/// What the new text has to repeat before any of it is new.
struct Overlap {
    reasoning: Owed,
    content: Owed,
    calls: Vec<OwedCall>,
}

struct OwedCall {
    index: usize,
    name: Owed,
    arguments: Owed,
}

impl OwedCall {
    fn new(call: &CallDelta) -> Self {
        Self {
            index: call.index,
            name: Owed::exactly(&call.name),
            arguments: Owed::exactly(&call.arguments),
        }
    }
}

impl Overlap {
    fn is_settled(&self) -> bool {
        self.reasoning.is_settled() && self.content.is_settled() && self.calls_are_settled()
    }

    fn calls_are_settled(&self) -> bool {
        self.calls.iter().all(|call| call.name.is_settled() && call.arguments.is_settled())
    }

    fn remove(&mut self, delta: &mut Delta) -> Result<(), Diverged> {
        self.reasoning.remove(&mut delta.reasoning)?;
        self.content.remove(&mut delta.content)?;
        if !self.calls_are_settled() && delta.content.trim().is_empty() {
            delta.content.clear();
        }
        for piece in &mut delta.calls {
            if let Some(call) = self.calls.iter_mut().find(|call| call.index == piece.index) {
                call.name.remove(&mut piece.name)?;
                call.arguments.remove(&mut piece.arguments)?;
                // Another function whose name only begins the same.
                if !piece.name.is_empty()
                    && piece.name != call.name.text
                    && !call.arguments.text.is_empty()
                {
                    return Err(Diverged);
                }
                piece.name.retain(|_| call.arguments.text.is_empty());
            }
        }
        let is_known = |piece: &CallDelta| self.calls.iter().any(|call| call.index == piece.index);
        delta.calls.retain(|piece| {
            !(is_known(piece) && piece.name.is_empty() && piece.arguments.is_empty())
        });
        let goes_further = delta.has_text() || delta.finish.is_some();
        if goes_further && !self.is_settled() { Err(Diverged) } else { Ok(()) }
    }
}

/// Text that is expected again.
struct Owed {
    text: String,
    matched: usize,
    /// From here on it is trailing whitespace, which the new text needn't repeat exactly.
    required: usize,
}

impl Owed {
    fn new(text: &str) -> Self {
        Self { text: text.to_owned(), matched: 0, required: text.trim_end().len() }
    }

    fn exactly(text: &str) -> Self {
        Self { required: text.len(), ..Self::new(text) }
    }

    fn is_settled(&self) -> bool {
        self.matched >= self.required
    }

    fn remove(&mut self, new: &mut String) -> Result<(), Diverged> {
        let rest = &self.text[self.matched..];
        let same = rest.chars().zip(new.chars()).take_while(|(old, new)| old == new);
        let length: usize = same.map(|(c, _)| c.len_utf8()).sum();
        new.drain(..length);
        self.matched += length;
        if !new.is_empty() && self.matched < self.text.len() {
            if !self.is_settled() {
                return Err(Diverged);
            }
            // The client has other whitespace here already, and needs no space on top of it.
            new.drain(..new.len() - new.trim_start_matches(' ').len());
            self.matched = self.text.len();
        }
        Ok(())
    }
}

/// Stop strings that the client's text ends in the middle of. The new backend can't see those.
#[derive(Default)]
struct StopStrings {
    /// What would complete each.
    endings: Vec<String>,
    withheld: String,
    met: bool,
}

impl StopStrings {
    /// Real stop strings are a few characters. The cap keeps the search for a begun one short.
    const LONGEST_START: usize = 256;

    fn begun_in(delivered: &str, stops: &[String]) -> Self {
        let endings = stops.iter().flat_map(|stop| {
            let splits = stop
                .char_indices()
                .skip(1)
                .take(Self::LONGEST_START)
                .map(|(at, _)| stop.split_at(at));
            splits
                .filter(|(start, _)| delivered.ends_with(start))
                .map(|(_, ending)| ending.to_owned())
        });
        Self { endings: endings.take(Self::LONGEST_START).collect(), ..Self::default() }
    }

    /// Withholds `text` for as long as it might be completing one.
    fn screen(&mut self, text: &mut String, is_last: bool) {
        if self.endings.is_empty() {
            return;
        }
        self.withheld.push_str(&std::mem::take(text));
        self.met = self.endings.iter().any(|ending| self.withheld.starts_with(ending));
        self.endings.retain(|ending| !is_last && ending.starts_with(&self.withheld));
        if self.endings.is_empty() {
            *text = std::mem::take(&mut self.withheld);
        }
    }
}
