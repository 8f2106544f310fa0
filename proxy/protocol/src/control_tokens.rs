//! What the control tokens of models look like, for when a model's tokenizer isn't at hand.

use std::collections::BTreeSet;

/// Longer than any published one.
pub const MAX_BYTES: usize = 64;

/// Those of well-known models that have no bar inside their brackets.
const KNOWN: &str = "<s> </s> <unk> <pad> <bos> <eos> <sop> <eop> <start_of_turn> <end_of_turn> \
    <start_of_image> <end_of_image> <end_of_utterance> [INST] [/INST] [SYSTEM_PROMPT] \
    [/SYSTEM_PROMPT] [TOOL_CALLS] [TOOL_RESULTS] [/TOOL_RESULTS] [AVAILABLE_TOOLS] \
    [/AVAILABLE_TOOLS] [IMG] [IMG_END] [gMASK]";
/// Tags that some models have one token for, and write into their answers as that token.
const SHOWN: &str = "think tool_call tool_response answer a b blockquote body caption code div em \
    footer h1 h2 h3 h4 h5 h6 html i iframe li span strong sub sup table tbody td tfoot th thead tr \
    u ul";

/// Whether a word from [`candidates`] is a control token of some well-known model.
pub fn is_common(word: &str) -> bool {
    let has_bar = ["<|", "<｜"].iter().any(|start| word.starts_with(start)) || word.ends_with("|>");
    has_bar || KNOWN.split(' ').any(|known| known == word)
}

/// The words in brackets that may be control tokens, each once, and the common ones first.
pub fn candidates(text: &str) -> Vec<&str> {
    let word_at = |(start, opening): (usize, &str)| {
        let rest = &text[start + 1..];
        let is_edge = |c: char| c.is_whitespace() || "<>[]".contains(c);
        let (inner, after) = rest.split_at(rest.find(is_edge)?);
        let is_word = match opening {
            "<" if after.starts_with('>') => {
                !SHOWN.split(' ').any(|tag| tag == inner.trim_start_matches('/'))
            }
            "[" if after.starts_with(']') => inner.contains(|c: char| c.is_ascii_uppercase()),
            _ => false,
        };
        let is_word =
            is_word && inner.len() + 2 <= MAX_BYTES && inner.contains(char::is_alphabetic);
        is_word.then(|| &text[start..start + inner.len() + 2])
    };
    let words: BTreeSet<&str> = text.match_indices(['<', '[']).filter_map(word_at).collect();
    let mut words = Vec::from_iter(words);
    words.sort_by_key(|word| !is_common(word));
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn markup_and_comparisons_are_no_candidates() {
        let text = "a <b>x</b> 1 < 2 > [1] [link] Vec<T> <<|im_end|> <｜User｜> [INST] <think> <é";
        assert_eq!(candidates(text), ["<|im_end|>", "<｜User｜>", "[INST]", "<T>"]);
    }
}
