//! Turns an answer back into the tokens that the model generated, as far as they can be known.

use std::ops::Range;

use plumbline_fleet::model::Model;
use plumbline_protocol::event::Finish;
use plumbline_protocol::json::RequestJson;
use plumbline_protocol::request::is_constrained;
use plumbline_protocol::think;
use plumbline_request::observer::Generated;
use plumbline_verdict::protocol::PositionScores;
use plumbline_verdict::{Sampler, TokenCertainty, Vocabulary};

use super::grammar::{self, FreeKeys};
use super::turn::Turn;
use crate::reference::Skip;

/// Tokens on each side of a place where a parser or a rescue may have changed the whitespace.
const SEAM_TOKENS: usize = 2;
/// The logprob below which a sampled token of markup is taken for our mistake.
const UNLIKELY_MARKUP: f32 = -2.3;

/// How a token came to be where it is.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Origin {
    /// The model chose it among all.
    Free,
    /// It chose it inside a string, which a grammar may have kept it from ending.
    InString,
    /// A grammar may have left it no choice.
    Forced,
    /// We put it there. If the model would not have, what follows is in another context.
    Presumed,
}

#[derive(Default)]
pub struct Tokens {
    /// Those that were handed to the backend, then its own.
    pub ids: Vec<u32>,
    pub handed: usize,
    /// Whether the backend named them itself.
    pub are_exact: bool,
    /// The place, among its own, of an end-of-turn token that didn't end the answer.
    pub ignored_stop: Option<usize>,
    /// One for each id, or none if all are free.
    origins: Vec<Origin>,
    has_reasoning: bool,
}

impl Tokens {
    /// `handed` is the reasoning and content that `answer` continues. At most `limit` are kept.
    pub async fn of(
        model: &Model,
        prompt: &str,
        request: &RequestJson,
        handed: &(String, String),
        answer: &Generated,
        limit: usize,
    ) -> Result<Self, Skip> {
        let (is_whole, is_constrained) =
            (handed.0.is_empty() && handed.1.is_empty(), is_constrained(request));
        let hides_tags =
            !answer.reasoning.is_empty() && !model.think_tags.is_some_and(|tags| tags.are_text);
        let mut tokens = match answer.ids.as_ref().filter(|_| is_whole) {
            Some(ids) => Self::named(model, ids),
            // Whether a rescue kept the grammar is not known here.
            None if is_constrained && !is_whole => return Err("constrained"),
            None if is_whole
                && !is_constrained
                && (hides_tags || !answer.calls.is_empty())
                && let Some(turn) = Turn::of(model, prompt, request, answer).await =>
            {
                Self::of_turn(model, turn).await?
            }
            None => Self::of_text(model, prompt, request, handed, answer).await?,
        };
        tokens.ids.truncate(limit);
        let has_strict_call =
            tokens.are_exact && !answer.calls.is_empty() && grammar::has_strict_tools(request);
        if is_constrained || has_strict_call {
            tokens.mark_grammar(model, request, answer);
        }
        let is_weighed = |origin: &Origin| matches!(origin, Origin::Free | Origin::InString);
        let has_any = tokens.origins.is_empty() || tokens.origins.iter().any(is_weighed);
        match tokens.ids.len() > tokens.handed && has_any {
            true => Ok(tokens),
            false if is_constrained => Err("constrained"),
            false => Err("no_text"),
        }
    }

    fn named(model: &Model, ids: &[u32]) -> Self {
        let stop = ids.iter().position(|&id| model.is_stop(id));
        let kept = stop.map_or(ids.len(), |at| at + 1);
        let ignored_stop = stop.filter(|_| kept < ids.len());
        Self { ids: ids[..kept].to_vec(), are_exact: true, ignored_stop, ..Self::default() }
    }

    async fn of_turn(model: &Model, Turn { text, prose, strings, .. }: Turn) -> Result<Self, Skip> {
        let mut ids = model.encode(text.clone()).await.ok_or("render_failed")?;
        let origin = |(&id, span): (&u32, Range<usize>)| match (
            lies_in(&prose, &span),
            lies_in(&strings, &span),
        ) {
            (false, false) => Some(Origin::Presumed),
            _ if model.is_hidden(id) => None,
            (true, _) => Some(Origin::Free),
            _ => Some(Origin::InString),
        };
        let origins: Vec<_> =
            ids.iter().zip(spelt_spans(model, &ids, &text)).map_while(origin).collect();
        ids.truncate(origins.len());
        Ok(Self { ids, origins, ..Self::default() })
    }

    async fn of_text(
        model: &Model,
        prompt: &str,
        request: &RequestJson,
        handed: &(String, String),
        answer: &Generated,
    ) -> Result<Self, Skip> {
        let (reasoning, content) =
            (handed.0.clone() + &answer.reasoning, handed.1.clone() + &answer.content);
        let tags = model.think_tags.filter(|tags| tags.are_text);
        let (has_tags, tags) = (tags.is_some(), tags.unwrap_or(think::THINK));
        // Reasoning that we can't put back, or that the server kept to itself.
        let is_hidden = reasoning.is_empty()
            && tags.is_open(prompt)
            && request.get("include_reasoning") == Some(false);
        if is_hidden || (!reasoning.is_empty() && !has_tags) {
            return Err("parsed");
        }
        let text = tags.put_back(prompt, &reasoning, &content);
        let handed_bytes = tags.put_back(prompt, &handed.0, &handed.1).len();
        let mut ids = encode_apart(model, &text, handed_bytes).await.ok_or("render_failed")?;

        // A special token's name may have been written out in letters.
        let spelt = ids.iter().zip(spelt_spans(model, &ids, &text));
        let spelt: Vec<_> = spelt
            .take_while(|&(&id, _)| !model.is_hidden(id) && !model.is_stop(id))
            .map(|it| it.1)
            .collect();
        let ended_by_itself = answer.finish == Some(Finish::Stop)
            // A plain completion may end in any of the model's stop tokens.
            && request.raw("messages").is_some()
            && !request.uses("stop")
            && !request.uses("stop_token_ids");
        let is_complete = ended_by_itself && spelt.len() == ids.len() && !content.is_empty();
        ids.truncate(spelt.len());
        ids.extend(model.stop_ids().first().filter(|_| is_complete));
        let handed = spelt.partition_point(|span| span.start < handed_bytes);
        Ok(Self { handed, ids, has_reasoning: !reasoning.is_empty(), ..Self::default() })
    }

    /// Leaves the reasoning free, and after it only the strings that the schemas do.
    fn mark_grammar(&mut self, model: &Model, request: &RequestJson, answer: &Generated) {
        let text: Vec<u8> = self.ids.iter().flat_map(|&id| model.spelling(id)).copied().collect();
        let close = model.think_tags.unwrap_or(think::THINK).close.as_bytes();
        let thought_end = match answer.reasoning.is_empty() {
            true => 0,
            false => text
                .windows(close.len())
                .position(|it| it == close)
                .unwrap_or(text.len().min(answer.reasoning.len())),
        };
        // A grammar may have forbidden the line breaks that we put after a thought.
        let is_in_context = self.are_exact || thought_end == 0;
        let strings = if is_in_context {
            FreeKeys::of(request).spans(&text, thought_end)
        } else {
            Vec::new()
        };
        let origin = |span: Range<usize>| match span {
            _ if span.end <= thought_end => Origin::Free,
            _ if lies_in(&strings, &span) => Origin::InString,
            _ => Origin::Forced,
        };
        self.origins = spans(model, &self.ids).map(origin).collect();
    }

    /// How much to believe each of the backend's own tokens, given the reference's scores for them.
    /// Those scores lose the tokens that a grammar may have forbidden.
    pub fn certainties(
        &self,
        model: &Model,
        own: &mut [PositionScores],
        sampler: &Sampler,
    ) -> Result<Vec<TokenCertainty>, Skip> {
        let is_masked = |id| model.is_hidden(id) || !grammar::is_always_allowed(model.spelling(id));
        let temperature = if sampler.is_greedy() { 1.0 } else { sampler.temperature as f32 };
        let mut certainties = self.by_spelling(model, own, sampler)?;
        for (at, (position, origin)) in own.iter_mut().zip(&self.origins).enumerate() {
            let token = position.token;
            let is_doubted = position.top.first().is_some_and(|best| best.id != token.id)
                && (sampler.is_greedy() || token.logprob < UNLIKELY_MARKUP);
            match (origin, certainties.get_mut(at)) {
                (Origin::Free, _) | (_, None) => {}
                (Origin::Presumed, _) if is_doubted => certainties.truncate(at),
                (Origin::InString, _)
                    if !is_masked(token.id)
                        && let Some(left) = position.without(is_masked, temperature) =>
                {
                    *position = left;
                }
                (_, Some(certainty)) => *certainty = TokenCertainty::Unknown,
            }
        }
        Ok(certainties)
    }

    fn by_spelling(
        &self,
        model: &Model,
        own: &[PositionScores],
        sampler: &Sampler,
    ) -> Result<Vec<TokenCertainty>, Skip> {
        if self.are_exact {
            return Ok(vec![TokenCertainty::Exact; own.len()]);
        }
        // A model that surely began with markup, in an answer that has none, had it parsed away.
        let parsed_away =
            own.first().and_then(|first| first.top.first().filter(|top| top.id != first.token.id));
        let is_markup = |id: u32| {
            matches!(model.spelling(id), [b'<', _, .., b'>'] | [b'[', _, .., b']'])
                && !model.is_stop(id)
        };
        if self.handed == 0 && parsed_away.is_some_and(|top| is_markup(top.id)) {
            return Err("parsed");
        }
        let mut certainties = plumbline_verdict::certainties(own, model, sampler);
        let close = model.think_tags.unwrap_or(think::THINK).close.as_bytes();
        let close = own.iter().position(|position| model.spelling(position.token.id) == close);
        let start = (self.has_reasoning || self.handed > 0).then_some(0);
        for seam in start.into_iter().chain(close) {
            let near = certainties
                .iter_mut()
                .take(seam + SEAM_TOKENS + 1)
                .skip(seam.saturating_sub(SEAM_TOKENS));
            near.for_each(|certainty| *certainty = TokenCertainty::Unknown);
        }
        Ok(certainties)
    }
}

/// No token spans the byte `at`, as none did for a backend that was handed the text up to there.
async fn encode_apart(model: &Model, text: &str, at: usize) -> Option<Vec<u32>> {
    let ids = model.encode(text.to_owned()).await?;
    let is_spanned = spans(model, &ids).any(|span| span.start < at && at < span.end);
    let Some((before, after)) = text.split_at_checked(at).filter(|_| is_spanned) else {
        return Some(ids);
    };
    Some([model.encode(before.to_owned()).await?, model.encode(after.to_owned()).await?].concat())
}

/// The bytes that each token spells.
fn spans(model: &Model, ids: &[u32]) -> impl Iterator<Item = Range<usize>> {
    ids.iter().scan(0, |end, &id| {
        let start = std::mem::replace(end, *end + model.spelling(id).len());
        Some(start..*end)
    })
}

/// The same, as long as they spell `text`. Past a lost byte or a normalised letter, we would be
/// scoring another answer.
fn spelt_spans(model: &Model, ids: &[u32], text: &str) -> impl Iterator<Item = Range<usize>> {
    let readable = text.split('\u{FFFD}').next().unwrap_or_default().as_bytes();
    let pairs = ids.iter().zip(spans(model, ids));
    pairs.map_while(|(&id, span)| {
        (readable.get(span.clone())? == model.spelling(id)).then_some(span)
    })
}

/// `sorted` don't overlap.
fn lies_in(sorted: &[Range<usize>], span: &Range<usize>) -> bool {
    sorted
        .get(sorted.partition_point(|it| it.end < span.end))
        .is_some_and(|it| it.start <= span.start)
}
