//! Turns an answer back into the tokens that the model generated, as far as they can be known.

use plumbline_fleet::model::Model;
use plumbline_protocol::event::Finish;
use plumbline_protocol::json::RequestJson;
use plumbline_protocol::think;
use plumbline_request::observer::Generated;
use plumbline_verdict::protocol::PositionScores;
use plumbline_verdict::{TokenCertainty, Vocabulary};

use crate::reference::Skip;

/// Tokens on each side of a place where a parser or a rescue may have changed the whitespace.
const SEAM_TOKENS: usize = 2;

#[derive(Default)]
pub struct Tokens {
    /// Those that were handed to the backend, then its own.
    pub ids: Vec<u32>,
    pub handed: usize,
    /// Whether the backend named them itself.
    pub are_exact: bool,
    /// The place, among its own, of an end-of-turn token that didn't end the answer.
    pub ignored_stop: Option<usize>,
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
        let is_whole = handed.0.is_empty() && handed.1.is_empty();
        if let Some(ids) = answer.ids.as_ref().filter(|_| is_whole) {
            let stop = ids.iter().position(|&id| model.is_stop(id));
            let kept = stop.map_or(ids.len(), |at| at + 1);
            let ids_kept = ids[..kept.min(limit)].to_vec();
            return Ok(Self {
                ids: ids_kept,
                are_exact: true,
                ignored_stop: stop.filter(|_| kept < ids.len()),
                ..Self::default()
            });
        }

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
        let mut ids = model.encode(text.clone()).await.ok_or("render_failed")?;
        let handed_bytes = tags.put_back(prompt, &handed.0, &handed.1).len();

        // The tokens must spell the text: past a lost byte, a normalised letter, or a special
        // token's name written out in letters, we would be scoring another answer.
        let readable = text.split('\u{FFFD}').next().unwrap_or_default().as_bytes();
        let (mut offset, mut handed) = (0, 0);
        let spelt = ids.iter().take_while(|&&id| {
            let spelling = model.spelling(id);
            let is_spelt = !model.is_hidden(id)
                && !model.is_stop(id)
                && readable[offset..].starts_with(spelling);
            if is_spelt {
                handed += usize::from(offset < handed_bytes);
                offset += spelling.len();
            }
            is_spelt
        });
        let spelt = spelt.count();
        let ended_by_itself = answer.finish == Some(Finish::Stop)
            // A plain completion may end in any of the model's stop tokens.
            && request.raw("messages").is_some()
            && !request.uses("stop")
            && !request.uses("stop_token_ids");
        let is_complete = ended_by_itself && spelt == ids.len() && !content.is_empty();
        ids.truncate(spelt);
        ids.extend(model.stop_ids().first().filter(|_| is_complete));
        ids.truncate(limit);
        Ok(Self {
            handed: handed.min(ids.len()),
            ids,
            has_reasoning: !reasoning.is_empty(),
            ..Self::default()
        })
    }

    /// How much to believe each of the backend's own tokens, given the reference's scores for them.
    pub fn certainties(
        &self,
        model: &Model,
        own: &[PositionScores],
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
        let mut certainties = plumbline_verdict::certainties(own, model);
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
