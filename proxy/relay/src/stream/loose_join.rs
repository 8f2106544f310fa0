//! Finds where a second hearing of a recording goes on from what the client has of the first.
//!
//! No server can continue a transcript, and two hearings differ in a comma or a word, so the second
//! can't be required to begin as the first did. It is taken up after the last stretch of letters
//! that both have at about the same place. In doubt, words come twice rather than not at all.

/// In bytes: about three words.
const ANCHOR: usize = 16;
/// How many of the client's last letters may be the start of the loop, or misheard.
const REACH: usize = 400;

/// The offset in `second` of the first byte that the client lacks, and whether to put a space
/// before it.
pub fn resume(delivered: &str, second: &str) -> (usize, bool) {
    let (ours, (theirs, offsets)) = (letters(delivered).0, letters(second));
    let mut ends = (1..=ours.len()).rev().filter(|&end| ours.is_char_boundary(end)).take(REACH);
    let shared = ends.find_map(|end| Some((end, offsets[place_of(&ours, end, &theirs)? - 1])));
    let at = match shared {
        Some((end, at)) if end == ours.len() => {
            let marks =
                &delivered[delivered.trim_end_matches(|c: char| !c.is_alphanumeric()).len()..];
            let same = second[at..].chars().zip(marks.chars()).take_while(|(a, b)| a == b);
            return (at + same.map(|(char, _)| char.len_utf8()).sum::<usize>(), false);
        }
        Some((_, at)) if second[at..].starts_with(is_spaced) => {
            second[..at].trim_end_matches(is_spaced).len()
        }
        Some((_, at)) => at,
        None => 0,
    };
    let touches = delivered.ends_with(|char: char| !char.is_whitespace());
    (at, touches && second[at..].starts_with(is_spaced))
}

/// Where the letters that end at `end` of `ours` end in `theirs`.
fn place_of(ours: &str, end: usize, theirs: &str) -> Option<usize> {
    if theirs.starts_with(&ours[..end]) && (end == ours.len() || end >= ANCHOR / 2) {
        return Some(end);
    }
    let anchor = &ours[ours.floor_char_boundary(end.checked_sub(ANCHOR)?)..end];
    let slack = ANCHOR + end / 4;
    let from = theirs.floor_char_boundary(end.saturating_sub(slack + anchor.len()));
    let near = &theirs[from..theirs.floor_char_boundary(end + slack)];
    let places = near.match_indices(anchor).map(|(at, _)| from + at + anchor.len());
    places.min_by_key(|place| place.abs_diff(end))
}

/// The letters and digits in lower case, and for each of their bytes where it ends in `text`.
fn letters(text: &str) -> (String, Vec<usize>) {
    let (mut letters, mut ends) = (String::new(), Vec::new());
    for (at, char) in text.char_indices().filter(|(_, char)| char.is_alphanumeric()) {
        letters.extend(char.to_lowercase());
        ends.resize(letters.len(), at + char.len_utf8());
    }
    (letters, ends)
}

/// Whether it belongs to a script that puts spaces between words.
fn is_spaced(char: char) -> bool {
    char.is_alphanumeric() && char < '\u{0E00}'
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: &str =
        "The keeper climbed 214 steps each evening, carrying oil. 上海的船静静驶过。";

    fn joined(delivered: &str) -> String {
        let (at, needs_space) = resume(delivered, SECOND);
        [delivered, if needs_space { " " } else { "" }, &SECOND[at..]].concat()
    }

    #[test]
    fn the_same_hearing_is_joined_exactly_at_any_place() {
        for (at, _) in SECOND.char_indices() {
            assert_eq!(joined(&SECOND[..at]), SECOND);
        }
    }

    #[test]
    fn another_hearing_loses_no_word() {
        for (delivered, whole) in [
            ("A keeper climbed two hundred steps each evening", ", carrying oil."),
            ("the keeper, climbed 214 steps each evening, carrot", " carrying oil."),
            ("The keeper climbed 214 steps each evening, and so, and", ", carrying oil."),
            ("iding....le.com", " The keeper climbed"),
            ("Oil.", " The keeper climbed"),
        ] {
            let joined = joined(delivered);
            assert!(joined[delivered.len()..].starts_with(whole), "{joined}");
        }
    }
}
