//! Allows for not knowing a backend's tokens: we see text, and tokenize it again.
//!
//! A model may spell "tokens" as `tok` `ens` where the tokenizer writes one token, and the
//! reference would find that one token unlikely. Such a difference is ours, not the backend's.

use crate::Sampler;
use crate::answer::TokenCertainty;
use crate::protocol::PositionScores;

/// Another way to begin a word may differ from ours for so many tokens. As many more are then
/// still out of context.
const LINGERING: usize = 2;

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
    sampler: &Sampler,
) -> Vec<TokenCertainty> {
    let visible = |id: u32| if vocabulary.is_stop(id) { &[][..] } else { vocabulary.spelling(id) };
    let text: Vec<u8> =
        positions.iter().flat_map(|position| visible(position.token.id)).copied().collect();
    let is_complete =
        positions.last().is_some_and(|position| vocabulary.is_stop(position.token.id));

    let mut certainties = Vec::new();
    // Up to here the backend may have been in the middle of other tokens.
    let mut unsure_until = None;
    // By how much other spellings, which parted from ours at the last tokens, may be likelier so far.
    let mut rivals = [f32::NEG_INFINITY; LINGERING];
    let (mut offset, mut lingering) = (0, 0usize);
    for position in positions {
        let (token, rest) = (position.token, &text[offset..]);
        // Almost any token has a prefix somewhere in the list, which would excuse almost any fault.
        let lowest = position.top.first().map_or(0.0, |best| best.logprob - sampler.reach());
        let plausible = || position.top.iter().take_while(|top| top.logprob >= lowest);
        let likelier =
            || plausible().take_while(|top| top.logprob > token.logprob).map(|top| top.id);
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
        let is_in_word = offset > 0
            && text.get(offset - 1..=offset).is_some_and(|pair| pair.iter().all(is_letter));
        rivals =
            rivals.map(|lead| if is_in_word { lead - token.logprob } else { f32::NEG_INFINITY });
        if rivals.iter().any(|&lead| lead > 0.0) {
            lingering = 1 + LINGERING;
        }
        let is_unsure = lingering > 0 || unsure_until.is_some_and(|until| offset <= until);
        lingering = lingering.saturating_sub(1);
        let begins_rest = |id| !visible(id).is_empty() && rest.starts_with(visible(id));
        let rival = plausible().find(|top| top.id != token.id && begins_rest(top.id));
        rivals.rotate_right(1);
        rivals[0] = rival.map_or(f32::NEG_INFINITY, |rival| rival.logprob - token.logprob);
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

fn is_letter(byte: &u8) -> bool {
    byte.is_ascii_alphabetic() || !byte.is_ascii()
}
