//! Corrects a reasoning parser that starts in another state than the client's text ends in.

use plumbline_protocol::event::Delta;

use super::Diverged;

pub enum Labels {
    Trusted,
    /// The client is past the reasoning, so a second version of it is of no use.
    DropReasoning,
    /// The text goes on in the content, whatever a parser that began in reasoning calls it.
    AllContent {
        in_reasoning: bool,
        close: &'static str,
    },
    /// As before, but a parser that calls it reasoning has started over, or would miss a tool call.
    ContentOrNothing,
    /// The text goes on in the reasoning, which a parser that began outside it calls content.
    ReasoningUntilTag {
        partial_tag: String,
        close: &'static str,
    },
}

impl Labels {
    pub fn correct(&mut self, delta: &mut Delta) -> Result<(), Diverged> {
        match self {
            Self::Trusted => {}
            Self::DropReasoning => delta.reasoning.clear(),
            Self::AllContent { in_reasoning, close } => {
                // A parser leaves reasoning only at the closing tag. The client's own server had
                // no parser, or the text wouldn't be content, so the client expects to see it.
                *in_reasoning |= !delta.reasoning.is_empty();
                if !delta.content.is_empty() && std::mem::take(in_reasoning) {
                    delta.reasoning.push_str(close);
                }
                delta.content.insert_str(0, &std::mem::take(&mut delta.reasoning));
            }
            Self::ContentOrNothing if delta.reasoning.is_empty() => {}
            Self::ContentOrNothing => return Err(Diverged),
            // This parser began inside the reasoning after all.
            Self::ReasoningUntilTag { .. } if !delta.reasoning.is_empty() => *self = Self::Trusted,
            Self::ReasoningUntilTag { partial_tag, close } => {
                let mut text = std::mem::take(partial_tag) + &std::mem::take(&mut delta.content);
                if let Some((reasoning, content)) = text.split_once(*close) {
                    (delta.reasoning, delta.content) = (reasoning.to_owned(), content.to_owned());
                    *self = Self::Trusted;
                    return Ok(());
                }
                let tag_start = text.rfind('<').filter(|&at| close.starts_with(&text[at..]));
                if let Some(at) = tag_start.filter(|_| delta.finish.is_none()) {
                    *partial_tag = text.split_off(at);
                }
                delta.reasoning = text;
            }
        }
        Ok(())
    }
}
