//! Turns tokens' bytes into text, holding back half characters and what may become a stop string.

pub struct Text<'a> {
    stops: &'a [String],
    include_stop: bool,
    /// The first bytes of a character.
    partial: Vec<u8>,
    pending: String,
}

impl<'a> Text<'a> {
    pub fn new(stops: &'a [String], include_stop: bool) -> Self {
        Self { stops, include_stop, partial: Vec::new(), pending: String::new() }
    }

    /// Adds a token. If that completes a stop string, cuts the text there and returns the string.
    pub fn push(&mut self, bytes: &[u8]) -> Option<&'a str> {
        self.partial.extend_from_slice(bytes);
        let tail = self.partial.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_complete = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let complete = self.partial.len() - if may_complete { tail.len() } else { 0 };
        self.pending.push_str(&String::from_utf8_lossy(&self.partial[..complete]));
        self.partial.drain(..complete);

        let found = self.stops.iter().filter_map(|stop| Some((self.pending.find(stop)?, stop)));
        let (start, stop) = found.min()?;
        self.pending.truncate(if self.include_stop { start + stop.len() } else { start });
        self.partial.clear();
        Some(stop)
    }

    /// Takes the text that no later token can make part of a stop string.
    pub fn take_settled(&mut self) -> String {
        let mut starts = self.pending.char_indices().map(|(start, _)| start);
        let open =
            starts.find(|&start| self.stops.iter().any(|s| s.starts_with(&self.pending[start..])));
        self.pending.drain(..open.unwrap_or(self.pending.len())).collect()
    }

    /// Takes the rest. A character that was never finished is dropped, as vLLM drops it.
    pub fn take_all(&mut self) -> String {
        std::mem::take(&mut self.pending)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The text and the stop string, which must be the same wherever the tokens are cut.
    #[track_caller]
    fn check(bytes: &[u8], stops: &[&str], expected: &str, expected_stop: Option<&str>) {
        let stops: Vec<_> = stops.iter().map(|&stop| stop.to_owned()).collect();
        for size in 1..=bytes.len() {
            let (mut text, mut out) = (Text::new(&stops, false), String::new());
            let stop = bytes.chunks(size).find_map(|token| {
                let stop = text.push(token);
                out += &text.take_settled();
                stop
            });
            assert_eq!((&*(out + &text.take_all()), stop), (expected, expected_stop), "by {size}");
        }
    }

    #[test]
    fn characters_come_out_whole() {
        check("a🦀 日本".as_bytes(), &[], "a🦀 日本", None);
        check(b"a\xF0\x9Fb\xFFc\xE6\x97", &[], "a\u{FFFD}b\u{FFFD}c", None);
    }

    #[test]
    fn no_part_of_a_stop_string_gets_out() {
        check(b"of France is Paris", &["Paris", "France is"], "of ", Some("France is"));
        check("aaa日本語".as_bytes(), &["aa日本"], "a", Some("aa日本"));
        check(b"of France", &["France is"], "of France", None);
    }
}
