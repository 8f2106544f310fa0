//! Quotes the file's lines without its secrets.
//!
//! Hiding the values of `api_key` and its like is not enough: the lines that get quoted are those
//! with a misspelt key or a missing quote. So everything is hidden that isn't known to be harmless.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;
use toml::de::DeValue;

use super::external;
use super::tree::Node;
use crate::shape::Shape;
use crate::{condition, values};

const HIDDEN: &str = "***";
/// In bytes, with any quotes: `false`, `0.05`, `"30s"`.
const TOO_SHORT_FOR_A_KEY: usize = 5;

/// A quoted text, a comment, a word, or one mark.
static TOKEN: LazyLock<Option<Regex>> =
    LazyLock::new(|| Regex::new(r#""(?:[^"\\]|\\.)*"?|'[^']*'?|#.*|[^\s=\[\]{},."'#]+|."#).ok());

pub(super) struct Mask<'t> {
    text: &'t str,
    /// Parts of the text that may be shown, in order.
    harmless: Vec<Range<usize>>,
    known_keys: HashSet<&'static str>,
}

impl<'t> Mask<'t> {
    /// `root` has the lines of `text` that are TOML.
    pub fn new(text: &'t str, root: &Node) -> Self {
        let keys = Shape::root().descendants().into_iter().flat_map(|(path, _)| path);
        let known_keys = keys.chain(["env", "file"]).collect();
        let mut mask = Self { text, harmless: Vec::new(), known_keys };
        mask.find_harmless(root, Shape::root());
        mask.harmless.sort_by_key(|span| span.start);
        mask
    }

    fn find_harmless(&mut self, node: &Node, shape: Shape) {
        match node.get_ref() {
            _ if shape.is_secret() => {}
            DeValue::Table(table) if shape.one().is_section() => {
                for (key, value) in table {
                    match shape.one().key(key.get_ref()) {
                        Some(inner) => self.find_harmless(value, inner),
                        None if value.span().len() <= TOO_SHORT_FOR_A_KEY => {
                            self.harmless.extend([key.span(), value.span()]);
                        }
                        None => self.harmless.push(key.span()),
                    }
                }
            }
            DeValue::Array(items) => {
                items.iter().for_each(|it| self.find_harmless(it, shape.one()))
            }
            DeValue::Table(_) => {}
            _ if shape.one().is_section() => {}
            _ if may_hold_secret(self.text.get(node.span()).unwrap_or_default(), shape) => {}
            _ => self.harmless.push(node.span()),
        }
    }

    /// The text at `line`, and where `marked` lies in what is shown.
    pub fn show(&self, line: Range<usize>, marked: &Range<usize>) -> (String, Range<usize>) {
        let mut shown = String::new();
        let (mut first, mut last) = (None, 0);
        let mut put = |part: Range<usize>, instead: Option<&str>| {
            let before = shown.len();
            match instead {
                Some(HIDDEN) if shown.ends_with(HIDDEN) => {}
                _ => shown.push_str(instead.or(self.text.get(part.clone())).unwrap_or_default()),
            }
            let within = |at: usize| before + at.clamp(part.start, part.end) - part.start;
            if part.end > marked.start && first.is_none() {
                first = Some(if instead.is_some() { before } else { within(marked.start) });
            }
            if part.start < marked.end {
                last = if instead.is_some() { shown.len() } else { within(marked.end) };
            }
        };
        let end = line.end..line.end;
        let harmless = self.harmless.iter().filter(|it| it.end > line.start && it.start < line.end);
        let mut at = line.start;
        for span in harmless.chain([&end]) {
            let span = span.start.max(at)..span.end.clamp(at, line.end);
            let gap = self.text.get(at..span.start).unwrap_or_default();
            for token in TOKEN.iter().flat_map(|pattern| pattern.find_iter(gap)) {
                put(at + token.start()..at + token.end(), self.placeholder(token.as_str()));
            }
            at = span.end;
            put(span, None);
        }
        let first = first.unwrap_or(shown.len());
        (shown, first..last.max(first))
    }

    fn placeholder(&self, token: &str) -> Option<&'static str> {
        match token.chars().next()? {
            '#' => Some(""),
            '"' | '\'' => Some("\"***\""),
            mark if mark.is_whitespace() || "=[]{},.".contains(mark) => None,
            _ if self.known_keys.contains(token.trim_end_matches(':')) => None,
            _ => Some(HIDDEN),
        }
    }
}

/// A URL can carry a password, a condition can compare a header with a key, and a PEM key can be
/// pasted in place of its path.
fn may_hold_secret(written: &str, shape: Shape) -> bool {
    match shape.title() {
        Some(values::CONDITION) => condition::may_hold_secret(written),
        Some(values::URL) => written.contains(['@', '?', '=']),
        _ => external::is_key_material(written),
    }
}
