//! Whether a server makes the same prompt of a request as the baseline's did.

use plumbline_fleet::backend::Backend;
use plumbline_fleet::tokenize;

use super::asking::Prompt;

/// By so many tokens may one day's date be longer than another's.
pub const DATE_TOKENS: u64 = 2;
const DATE_WORDS: &str = "January February March April May June July August September October \
    November December Monday Tuesday Wednesday Thursday Friday Saturday Sunday";

/// What differs, and at which token. Many templates write today's date, which doesn't count.
pub async fn difference(
    backend: &Backend,
    model: &str,
    theirs: &Prompt,
    recorded: &Prompt,
) -> Option<(String, Option<usize>)> {
    let (Some(ids), Some(expected)) = (&theirs.prompt_ids, &recorded.prompt_ids) else {
        let (count, expected) = theirs.prompt_tokens.zip(recorded.prompt_tokens)?;
        let summary =
            format!("The backend counts {count} prompt tokens, and the baseline {expected}.");
        return (count.abs_diff(expected) > DATE_TOKENS).then_some((summary, None));
    };
    if ids == expected {
        return None;
    }
    let text = async |ids| Some(without_dates(&tokenize::text_of(backend, model, ids).await?));
    if let (Some(text), Some(expected)) = (text(ids).await, text(expected).await)
        && text == expected
    {
        return None;
    }
    let at = ids.iter().zip(expected).take_while(|(a, b)| a == b).count();
    let (count, expected) = (ids.len(), expected.len());
    Some((
        format!(
            "The prompt differs at token {at}: the backend has {count} tokens, and the baseline {expected}."
        ),
        Some(at),
    ))
}

fn without_dates(text: &str) -> String {
    let is_date = |word: &str| DATE_WORDS.split(' ').any(|name| word == name || word == &name[..3]);
    let words = text.split_inclusive(|c: char| !c.is_alphabetic()).flat_map(|piece| {
        let (word, end) =
            piece.split_at(piece.trim_end_matches(|c: char| !c.is_alphabetic()).len());
        [if is_date(word) { "" } else { word }, end.trim_matches(|c: char| c.is_ascii_digit())]
    });
    words.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_day_is_the_same_prompt_and_another_line_break_is_not() {
        let prompt =
            |date: &str, end: &str| without_dates(&format!("Today's Date: {date}.{end}Hi"));
        assert_eq!(prompt("Friday, 9 May 2026", "\n"), prompt("Monday, 28 Dec 2027", "\n"));
        assert_ne!(prompt("2026-05-09", "\n"), prompt("2026-05-09", "\n\n"));
    }
}
