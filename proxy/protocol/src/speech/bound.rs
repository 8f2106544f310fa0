//! The longest speech that a request can explain.
//!
//! A model that has lost its way goes on to its token limit, which is minutes, so nothing is gained
//! by a close bound. Each allowance is at least twice the slowest reading that was measured, and
//! wherever the request may be asking for more, doubt goes to the answer.

use serde_json::{Map, Value};

use crate::json::RequestJson;

/// Twenty hours of speech. A longer text isn't read.
const MAX_TEXT_BYTES: usize = 1 << 20;
/// Parts of the names of fields that set the length themselves, as for a sound effect.
const LENGTH_FIELDS: [&str; 3] = ["duration", "ambient_sound", "length_scale"];

/// For a breath, a hesitation, and the silence that models put around their speech.
const BASE_SECONDS: f64 = 10.0;
/// Instructions can ask for a drawl or for long pauses.
const INSTRUCTED_FACTOR: f64 = 3.0;
/// SSML can set a rate of its own, which engines take down to about a fifth.
const PROSODY_FACTOR: f64 = 5.0;

/// Stems by which instructions ask for something that the text doesn't measure.
#[rustfmt::skip]
const OPEN_ENDED: &[&str] = &[
    "sing", "sung", "song", "music", "melod", "bpm", "instrument", "chant", "repeat", "times",
    "spell", "歌", "唱", "音乐", "音楽", "重复", "繰り返", "노래", "반복",
];
/// What may follow the number of a pause, with its seconds. The first that fits counts.
#[rustfmt::skip]
const TIME_UNITS: &[(&str, f64)] = &[
    ("ms", 0.001), ("milli", 0.001), ("min", 60.0), ("分", 60.0), ("분", 60.0), ("мин", 60.0),
    ("sec", 1.0), ("sek", 1.0), ("seg", 1.0), ("秒", 1.0), ("초", 1.0), ("сек", 1.0),
];

/// In seconds. `None` if any length may be right.
pub fn longest_for(request: &RequestJson) -> Option<f64> {
    let texts = ["input", "ref_text", "instructions"];
    let bytes: usize = texts.iter().filter_map(|name| request.raw(name)).map(|raw| raw.len()).sum();
    let extra: Map<String, Value> = request.get("extra_params").unwrap_or_default();
    let own = request.names().filter(|name| request.uses(name));
    let mut names = own.chain(extra.keys().map(String::as_str));
    if bytes > MAX_TEXT_BYTES
        || names.any(|name| LENGTH_FIELDS.iter().any(|part| name.contains(part)))
    {
        return None;
    }
    // A model that clones a voice may say the sample's text too.
    let [input, sample, instructions] =
        texts.map(|name| request.get::<String>(name).unwrap_or_default());
    // Python's servers take a number in quotes.
    let speed = request.get("speed").or_else(|| request.get::<&str>("speed")?.trim().parse().ok());
    longest_speech(&(input + &sample), &instructions, speed.unwrap_or(1.0))
}

pub fn longest_speech(input: &str, instructions: &str, speed: f64) -> Option<f64> {
    let (markup, wishes) = (input.to_lowercase(), instructions.to_lowercase());
    if markup.contains("<audio") || is_open_ended(&wishes) || speed.is_nan() || speed <= 0.0 {
        return None;
    }
    // Some models read their instructions aloud.
    let reading: f64 = input.chars().chain(instructions.chars()).map(seconds_for).sum();
    // A pause that the instructions name may come after every sentence or line.
    let sentences = 1 + input.matches(['.', '!', '?', '\n', '。', '！', '？']).count();
    let pauses = stated_pauses(&markup) + stated_pauses(&wishes) * sentences as f64;

    let mut seconds = BASE_SECONDS + reading + 2.0 * pauses;
    if !wishes.trim().is_empty() {
        seconds *= INSTRUCTED_FACTOR;
    }
    if markup.contains("<prosody") {
        seconds *= PROSODY_FACTOR;
    }
    // A server may ignore `speed`, so a faster one shortens nothing.
    Some(seconds / speed.min(1.0))
}

fn seconds_for(char: char) -> f64 {
    match char {
        ' ' => 0.2,
        'a'..='z' => 0.4,
        // It may be spelt out.
        'A'..='Z' => 0.8,
        // It may open a tag such as `[long pause]` or `(laughs)`.
        '[' | '(' | '<' | '{' | '【' | '（' => 6.0,
        // "Eight hundred million".
        _ if char.is_numeric() => 3.0,
        // The other alphabets: Latin with accents, Greek, Cyrillic, Armenian.
        '\u{80}'..'\u{590}' if char.is_alphabetic() => 1.2,
        // It may be read by name, or stand for a pause.
        _ if char.is_ascii() => 2.0,
        // A syllable or a word. An emoji is a phrase.
        _ if char.is_alphabetic() => 4.0,
        _ => 5.0,
    }
}

fn is_open_ended(wishes: &str) -> bool {
    let mut found = OPEN_ENDED.iter().flat_map(|stem| wishes.match_indices(stem));
    found.any(|(at, _)| !wishes[..at].ends_with(|char: char| char.is_ascii_alphabetic()))
}

/// The sum of every time in `text`: `time="8s"`, `2 minutes`, and in a tag a bare number, `<#8#>`.
fn stated_pauses(text: &str) -> f64 {
    let (mut rest, mut in_tag, mut seconds) = (text, false, 0.0);
    while let Some(start) = rest.find(|char: char| char.is_ascii_digit()) {
        let (before, number) = rest.split_at(start);
        if let Some(bracket) = before.rmatches(['<', '[', '{', '>', ']', '}']).next() {
            in_tag = "<[{".contains(bracket);
        }
        rest = number.trim_start_matches(|char: char| char.is_ascii_digit() || char == '.');
        let number: f64 = number[..number.len() - rest.len()].parse().unwrap_or(0.0);
        let word = rest.trim_start_matches([' ', '-']);
        let is_s = word.strip_prefix('s').is_some_and(|end| !end.starts_with(char::is_alphabetic));
        let unit = TIME_UNITS.iter().find(|(name, _)| word.starts_with(name)).map(|unit| unit.1);
        if let Some(unit) = unit.or((is_s || in_tag).then_some(1.0)) {
            seconds += number * unit;
        }
    }
    seconds
}

#[cfg(test)]
mod tests {
    use super::*;

    const SENTENCE: &str = "The keeper climbed the tower every evening, and ships passed below.";

    #[test]
    fn a_sentence_of_five_seconds_may_not_take_a_minute() {
        assert!(longest_speech(SENTENCE, "", 1.0).unwrap() < 45.0);
        assert_eq!(longest_speech(SENTENCE, "", 4.0), longest_speech(SENTENCE, "", 1.0));
        assert!(longest_speech(SENTENCE, "Sound amused, using a low voice.", 1.0).unwrap() < 200.0);
    }

    #[test]
    fn every_way_to_state_a_pause_is_read() {
        for (text, seconds) in [
            (r#"a <break time="1500ms"/> b <break time="90s"/>"#, 91.5),
            ("a <#7.5#> b [pause:20] 99 bottles", 27.5),
            ("a 2-minute silence, then 10 seconds. 3 ships, 1.2.3", 130.0),
            ("停顿30秒", 30.0),
        ] {
            assert_eq!(stated_pauses(text), seconds, "{text}");
        }
    }

    #[test]
    fn songs_and_recordings_have_no_bound() {
        assert_eq!(longest_speech("La la", "Synth pop at 92 BPM", 1.0), None);
        assert_eq!(longest_speech(r#"<speak><audio src="a.wav"/></speak>"#, "", 1.0), None);
        assert_eq!(longest_speech(SENTENCE, "", 0.0), None);
    }
}
