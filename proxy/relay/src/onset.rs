//! Where a text that loops or breaks is cut. The guard's onset may lie inside a word.

use plumbline_guard::Channel;
use plumbline_protocol::defect::{Defect, Place};
use plumbline_request::fault::LoopAlarm;

/// No sentence is followed for more bytes than this.
const LONGEST_SENTENCE: usize = 300;
/// So many code points show the place in a copy at which a text ends.
const PLACE: usize = 24;

/// The byte at which `text` should end: at the onset or, if the client has more, after its
/// `delivered` bytes, and then at the end of that sentence, clause or word.
pub fn clean_end(text: &str, delivered: usize, alarm: LoopAlarm) -> usize {
    let from = byte_of(text, alarm.onset).max(delivered.min(text.len()));
    let (before, after) = text.split_at(from);
    // What one copy has, every copy has.
    let copy = &after[..byte_of(after, alarm.period.unwrap_or(LONGEST_SENTENCE))];
    let copy = &copy[..copy.floor_char_boundary(LONGEST_SENTENCE)];
    if !copy.contains(char::is_alphabetic) || before.trim().is_empty() {
        return from;
    }
    let ends_with = |marks: &str| {
        let ends_at = |&at: &usize| {
            let (before, after) = text.split_at(at);
            let last = before.trim_end_matches(' ').chars().next_back().unwrap_or(' ');
            let is_spaced = before.ends_with(' ') || after.starts_with(char::is_whitespace);
            last == '\n' || marks.contains(last) && (is_spaced || !last.is_ascii())
        };
        let mut places = copy.char_indices().map(|(at, _)| from + at);
        places.find(|at| ends_at(at) || text[*at..].starts_with('\n'))
    };
    let word_end = || match before.ends_with(char::is_whitespace) {
        true => None,
        false => Some(from + copy.find(char::is_whitespace)?),
    };
    ends_with(".!?。！？؟।").or_else(|| ends_with(",;:，、；،")).or_else(word_end).unwrap_or(from)
}

/// How many bytes of `text`, which the client has of `channel`, come before `defect`.
pub fn before_defect(text: &str, channel: Channel, defect: Defect) -> usize {
    match (channel, defect.from.filter(|_| defect.unnoticed > 0)) {
        (Channel::Reasoning, Some(Place::Reasoning(at)))
        | (Channel::Content, Some(Place::Content(at))) => text.floor_char_boundary(at),
        _ => text.len(),
    }
}

/// How many bytes of `text`, which the client has, a backend is handed: up to where the text first
/// ended as it ends now. That leaves out the copies, and still fits what follows.
pub fn before_copies(text: &str, alarm: LoopAlarm) -> usize {
    let onset = byte_of(text, alarm.onset);
    let start = text.char_indices().rev().nth(PLACE - 1).map_or(0, |(at, _)| at);
    // A series goes on from its last item.
    if alarm.kind.is_series() || start < onset {
        return text.len();
    }
    let ending = &text[start..];
    let from = text.ceil_char_boundary(onset.saturating_sub(ending.len()));
    text[from..].find(ending).map_or(text.len(), |at| from + at + ending.len())
}

/// The byte at which `text` has had so many code points.
pub fn byte_of(text: &str, chars: usize) -> usize {
    text.char_indices().nth(chars).map_or(text.len(), |(at, _)| at)
}

#[cfg(test)]
mod tests {
    use plumbline_guard::{Level, LoopKind};

    use super::*;

    /// `marked` has a bar at the onset.
    fn alarm(marked: &str, period: usize) -> (String, LoopAlarm) {
        let onset = marked.chars().position(|char| char == '|').unwrap();
        let alarm = LoopAlarm::on_the_wire(0, Level::Proven, LoopKind::Exact);
        (marked.replace('|', ""), LoopAlarm { onset, period: Some(period), ..alarm })
    }

    #[test]
    fn an_answer_ends_with_its_sentence_clause_or_word() {
        for (marked, period, kept) in [
            ("He is kind. Sh|e is kind. She is kind. She is", 13, "He is kind. She is kind."),
            ("It sank.| It sank. It sank.", 9, "It sank."),
            ("Use 3.14 her|e, use 3.14 here, use 3.14", 15, "Use 3.14 here,"),
            ("It went on a|nd on and on and", 7, "It went on and"),
            ("- one\n- t|wo\n- two\n- two", 6, "- one\n- two"),
            ("他来了。她|来了。她来了。她来了。", 4, "他来了。她来了。"),
            ("It sank|!!!!!!", 1, "It sank"),
            ("|aaaa", 1, ""),
        ] {
            let (text, alarm) = alarm(marked, period);
            assert_eq!(&text[..clean_end(&text, 0, alarm)], kept);
        }
    }

    #[test]
    fn copies_that_went_out_are_not_handed_on() {
        let copy = " The tide was out, and the boats lay dry.";
        let (text, alarm) = alarm(&format!("Dawn.{copy}|{} The tide", copy.repeat(3)), copy.len());
        assert_eq!(text[..before_copies(&text, alarm)], format!("Dawn.{copy} The tide"));
        let series = LoopAlarm { kind: LoopKind::Counting, ..alarm };
        assert_eq!(before_copies(&text, series), text.len());
    }
}
