//! The words of a transcript that isn't streamed: JSON, plain text, SRT or WebVTT.
//!
//! The body says which it is. vLLM answers a request for `text` with JSON.

use bytes::Bytes;
use plumbline_common::text::without_bom;
use serde::Deserialize;
use serde_json::Value;

use crate::event::LOOP_STOP_REASON;

#[derive(Deserialize)]
struct Json {
    text: String,
}

/// What was said, without the numbers and times of cues, which would look like a count.
pub fn words(body: &[u8]) -> String {
    match serde_json::from_slice(without_bom(body)) {
        Ok(Json { text }) => text,
        // Some other shape, whose keys and times aren't speech.
        Err(_) if body.trim_ascii_start().starts_with(b"{") => String::new(),
        Err(_) => spoken(&String::from_utf8_lossy(body)).map(|(_, char)| char).collect(),
    }
}

/// The transcript up to so many code points of its [`words`], in the same format.
pub fn cut(body: &[u8], kept: usize) -> Bytes {
    let Ok(Value::Object(mut json)) = serde_json::from_slice(without_bom(body)) else {
        let text = String::from_utf8_lossy(body);
        let last = spoken(&text).take(kept).filter(|(_, char)| !char.is_whitespace()).last();
        let end = last.map_or(0, |(at, char)| at + char.len_utf8());
        return [&text[..end], "\n"].concat().into();
    };
    let text: String = words(body).chars().take(kept).collect();
    for (list, key) in [("segments", "text"), ("words", "word")] {
        if let Some(items) = json.get_mut(list).and_then(Value::as_array_mut) {
            keep_letters(items, key, letters(&text).count());
        }
    }
    json.insert("text".into(), text.into());
    json.insert("stop_reason".into(), LOOP_STOP_REASON.into());
    Value::Object(json).to_string().into()
}

/// Segments and words have the text's letters, but not its spaces and punctuation.
fn keep_letters(items: &mut Vec<Value>, key: &str, mut left: usize) {
    items.retain_mut(|item| {
        let Some(Value::String(text)) = item.get_mut(key).filter(|_| left > 0) else {
            return false;
        };
        let end = letters(text).nth(left);
        text.truncate(end.unwrap_or(text.len()));
        left -= letters(text).count();
        true
    });
}

fn letters(text: &str) -> impl Iterator<Item = usize> {
    text.match_indices(char::is_alphanumeric).map(|(at, _)| at)
}

/// Each code point that was spoken, with where it stands in `text`.
fn spoken(text: &str) -> impl Iterator<Item = (usize, char)> {
    let has_cues = text.contains("-->");
    let (mut end, mut in_cue) = (0, false);
    let lines = text.split_inclusive('\n').filter_map(move |line| {
        let (start, is_times) = (end, line.contains("-->"));
        end += line.len();
        in_cue = is_times || (in_cue && !line.trim().is_empty());
        (!has_cues || (in_cue && !is_times)).then_some((start, line))
    });
    let chars =
        lines.flat_map(|(start, line)| line.char_indices().map(move |(at, c)| (start + at, c)));
    chars.filter(|(_, char)| !matches!(char, '\r' | '\u{feff}'))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn cues_give_their_words_alone() {
        let srt =
            "1\n00:00:00,000 --> 00:00:01,000\nGo\n12\n\n2\n00:00:01,000 --> 00:00:02,000\nnow\n";
        let vtt = "WEBVTT\n\nNOTE x\n\n00:00.000 --> 00:01.000\nGo\n12\n\n\n00:01.000 --> 00:02.000\nnow\n";
        for text in [srt, vtt, "Go\n12\nnow\n"] {
            let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
            assert_eq!(words(text.as_bytes()), "Go\n12\nnow\n");
            assert_eq!(words(windows.as_bytes()), "Go\n12\nnow\n");
            assert_eq!(cut(text.as_bytes(), 6), text[..text.find("12\n").unwrap() + 3]);
        }
    }

    #[test]
    fn segments_and_words_are_cut_with_the_text() {
        let body = json!({
            "text": "Hi. Go, go, go.",
            "segments": [{"text": " Hi."}, {"text": " Go, go,"}, {"text": " go."}],
            "words": [{"word": "Hi"}, {"word": "Go"}, {"word": "go"}, {"word": "go"}],
        });
        let cut: Value = serde_json::from_slice(&cut(body.to_string().as_bytes(), 8)).unwrap();
        assert_eq!(cut["text"], "Hi. Go, ");
        assert_eq!(cut["segments"], json!([{"text": " Hi."}, {"text": " Go, "}]));
        assert_eq!(cut["words"], json!([{"word": "Hi"}, {"word": "Go"}]));
    }
}
