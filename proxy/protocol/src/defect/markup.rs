//! Finds control tokens and the markup of tool calls in text, outside code.

use crate::control_tokens::{self, MAX_BYTES};

/// How the families begin or end a call. Those with a bar are told by their words instead.
const CALL_MARKERS: [&str; 14] = [
    "<tool_call>",
    "</tool_call>",
    "<tool_calls>",
    "<function=",
    "<function_call",
    "<invoke name=",
    "<minimax:tool_call>",
    "<seed:tool_call>",
    "<longcat_tool_call>",
    "<start_function_call>",
    "<TOOLCALL>",
    "[TOOL_CALLS]",
    "[TOOL_REQUEST]",
    "[Calling tool:",
];
const CALL_WORDS: [&str; 6] = ["tool", "python_tag", "DSML", "ACTION", "action_start", "|call|"];
/// Tokens that healthy answers have: thoughts with no parser, boxes in images, and HTML.
const HEALTHY_WORDS: [&str; 7] = ["think", "box", "ref|", "_ref_", "det|", "quad", "point"];
const HTML: [&str; 2] = ["<s>", "<unk>"];

/// A marker, by its bytes in the text.
#[derive(Clone, Copy)]
pub struct Marker {
    pub start: usize,
    pub end: usize,
    pub is_call: bool,
}

/// Reads a text as it grows. Each byte is looked at about once.
#[derive(Default)]
pub struct Scanner {
    /// Up to here the text has been judged.
    scanned: usize,
    code: Code,
    has_strikethrough: bool,
}

/// Whether a place is in code, by the backticks and indentation before it.
#[derive(Default)]
struct Code {
    read: usize,
    line_start: usize,
    /// The lengths of the runs of backticks that opened the block and the span that are open.
    block: usize,
    span: usize,
}

impl Scanner {
    /// Where the text may be in the middle of a marker.
    pub fn pending(&self, text: &str) -> Option<usize> {
        (self.scanned < text.len()).then_some(self.scanned)
    }

    /// The next marker. `is_special` knows the model's own control tokens. The tags of a thought
    /// are markers only in text that `is_parsed`, so that its thoughts have been taken out.
    pub fn next(
        &mut self,
        text: &str,
        is_parsed: bool,
        is_special: impl Fn(&str) -> bool,
    ) -> Option<Marker> {
        while let Some(offset) = memchr::memchr2(b'<', b'[', &text.as_bytes()[self.scanned..]) {
            let start = self.scanned + offset;
            let rest = &text[start..];
            let found = match self.code.covers(text, start) {
                true => Candidate::None,
                false => Candidate::at(rest),
            };
            self.scanned = start + usize::from(!matches!(found, Candidate::Unfinished));
            let (word, is_call) = match found {
                Candidate::Unfinished => return None,
                Candidate::None => continue,
                Candidate::Call(marker) => (marker, true),
                Candidate::Word(word) => (word, CALL_WORDS.iter().any(|it| word.contains(it))),
            };
            self.has_strikethrough |= word == "<s>";
            let is_healthy = HEALTHY_WORDS.iter().any(|it| word.contains(it))
                || HTML.contains(&word)
                || (word == "</s>" && self.has_strikethrough);
            let is_token = || control_tokens::is_common(word) || is_special(word);
            let is_thought = is_parsed && matches!(word, "<think>" | "</think>");
            if matches!(found, Candidate::Call(_)) || is_thought || (!is_healthy && is_token()) {
                return Some(Marker { start, end: start + word.len(), is_call });
            }
        }
        self.scanned = text.len();
        None
    }
}

#[derive(Clone, Copy)]
enum Candidate<'a> {
    None,
    Unfinished,
    Call(&'a str),
    /// In brackets, with a letter and without a space.
    Word(&'a str),
}

impl<'a> Candidate<'a> {
    /// `rest` begins with a bracket.
    fn at(rest: &'a str) -> Self {
        if let Some(marker) = CALL_MARKERS.iter().find(|marker| rest.starts_with(*marker)) {
            return Self::Call(marker);
        }
        let inner = &rest[1..rest.floor_char_boundary(MAX_BYTES)];
        let closing = if rest.starts_with('<') { '>' } else { ']' };
        // A word in square brackets is a token only in capitals.
        let fits = |char: char| match closing {
            '>' => !char.is_whitespace() && !"<>".contains(char),
            _ => char.is_ascii_uppercase() || "/_g".contains(char),
        };
        match inner.find(|char| !fits(char)) {
            _ if CALL_MARKERS.iter().any(|marker| marker.starts_with(rest)) => Self::Unfinished,
            None if rest.len() < MAX_BYTES => Self::Unfinished,
            Some(end)
                if inner[end..].starts_with(closing)
                    && inner[..end].contains(char::is_alphabetic) =>
            {
                Self::Word(&rest[..end + 2])
            }
            _ => Self::None,
        }
    }
}

impl Code {
    /// `at` never falls from one call to the next.
    fn covers(&mut self, text: &str, at: usize) -> bool {
        let bytes = &text.as_bytes()[..at];
        while let Some(offset) = memchr::memchr2(b'`', b'\n', &bytes[self.read..]) {
            let start = self.read + offset;
            let run = bytes[start..].iter().take_while(|&&byte| byte == b'`').count();
            self.read = start + run.max(1);
            match run {
                0 => (self.line_start, self.span) = (self.read, 0),
                3.. if self.block == 0 && self.span == 0 => self.block = run,
                _ if self.block > 0 => self.block *= usize::from(run < self.block),
                _ if self.span == 0 => self.span = run,
                _ => self.span *= usize::from(run != self.span),
            }
        }
        self.read = at;
        let line = &bytes[self.line_start..];
        let is_quoted = matches!(line.last(), Some(b'"' | b'\''));
        self.block > 0 || self.span > 0 || line.starts_with(b"    ") || is_quoted
    }
}
