//! Allows for not knowing a backend's tokens: we see text, and tokenize it again.
//!
//! A model may spell "tokens" as `tok` `ens` where the tokenizer writes one token, and the
//! reference would find that one token unlikely. Such a difference is ours, not the backend's.

use crate::answer::TokenCertainty;
use crate::protocol::PositionScores;

/// What has to be known about a vocabulary.
pub trait Vocabulary {
    /// The bytes that a token adds to the text.
    fn spelling(&self, id: u32) -> &[u8];
    /// Whether servers leave it out of the text.
    fn is_hidden(&self, id: u32) -> bool;
    /// Whether it ends a turn.
    fn is_stop(&self, id: u32) -> bool;
}

/// How much of each position to believe. The list stops where the rest can't be known.
pub fn certainties(
    positions: &[PositionScores],
    vocabulary: &impl Vocabulary,
) -> Vec<TokenCertainty> {
    let visible = |id: u32| if vocabulary.is_stop(id) { &[][..] } else { vocabulary.spelling(id) };
    let text: Vec<u8> =
        positions.iter().flat_map(|position| visible(position.token.id)).copied().collect();
    let is_complete =
        positions.last().is_some_and(|position| vocabulary.is_stop(position.token.id));

    let mut certainties = Vec::new();
    // Up to here the backend may have been in the middle of other tokens.
    let mut unsure_until = None;
    let mut offset = 0;
    for position in positions {
        let (token, rest) = (position.token, &text[offset..]);
        let likelier =
            || position.top.iter().take_while(|top| top.logprob > token.logprob).map(|top| top.id);
        if likelier().take(3).any(|id| vocabulary.is_hidden(id) && !vocabulary.is_stop(id)) {
            break;
        }
        let fits = |&id: &u32| {
            let mut spelling = vocabulary.spelling(id);
            if vocabulary.is_stop(id) {
                return rest.is_empty();
            }
            // Parsers strip the whitespace around an answer.
            if offset == 0 || (rest.is_empty() && is_complete) {
                spelling = spelling.trim_ascii_start();
            }
            rest.starts_with(spelling) || (!is_complete && spelling.starts_with(rest))
        };
        let others: Vec<u32> = likelier().filter(fits).collect();
        let end = offset + visible(token.id).len();
        let is_unsure = unsure_until.is_some_and(|until| offset <= until);
        if let Some(&other) = others.first() {
            unsure_until = Some(end.max(offset + visible(other).len()));
        }
        certainties.push(match others {
            _ if is_unsure => TokenCertainty::Unknown,
            others if others.is_empty() => TokenCertainty::Exact,
            others => TokenCertainty::Or(others),
        });
        offset = end;
    }
    certainties
}
