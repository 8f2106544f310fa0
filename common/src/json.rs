//! Finds where JSON values end, without reading them.
//!
//! An agent's request is mostly code in strings, with an escape on every line. serde_json stops at
//! each of those, and would be most of such a request's cost. This accepts the same texts.

use serde::de::IgnoredAny;

/// So many bytes of a string are tested at once, which the compiler turns into vector code.
const BLOCK: usize = 32;

/// A place in a JSON text. Each method gives `None` if the text is not JSON there.
pub struct Scanner<'a> {
    text: &'a str,
    at: usize,
}

impl<'a> Scanner<'a> {
    /// Starts before the text's one value.
    pub fn new(json: &'a [u8]) -> Option<Self> {
        Some(Self { text: str::from_utf8(json).ok()?, at: 0 })
    }

    /// Whether only white space is left.
    pub fn is_at_end(&mut self) -> bool {
        self.peek().is_none()
    }

    /// Passes over a list. `item` has to pass over each of its values.
    pub fn list(&mut self, item: impl FnMut(&mut Self) -> Option<()>) -> Option<()> {
        self.sequence(*b"[]", item)
    }

    /// Passes over an object. `field` gets each name, and has to pass over its value.
    pub fn object(&mut self, mut field: impl FnMut(&str, &mut Self) -> Option<()>) -> Option<()> {
        self.sequence(*b"{}", |scanner| match scanner.name()? {
            name if name.contains('\\') => {
                field(&serde_json::from_str::<String>(name).ok()?, scanner)
            }
            name => field(&name[1..name.len() - 1], scanner),
        })
    }

    /// Passes over a value of any depth, and gives its text.
    pub fn value(&mut self) -> Option<&'a str> {
        self.peek()?;
        let (start, mut closers) = (self.at, Vec::new());
        loop {
            match self.peek()? {
                b'"' => self.string()?,
                opener @ (b'[' | b'{') => {
                    self.at += 1;
                    let closer = if opener == b'[' { b']' } else { b'}' };
                    if !self.takes(closer) {
                        closers.push(closer);
                        self.begin_item(closer)?;
                        continue;
                    }
                }
                _ => self.word()?,
            }
            loop {
                let Some(&closer) = closers.last() else { return Some(&self.text[start..self.at]) };
                if self.takes(b',') {
                    self.begin_item(closer)?;
                    break;
                }
                self.expect(closer)?;
                closers.pop();
            }
        }
    }

    fn sequence(
        &mut self,
        [opener, closer]: [u8; 2],
        mut item: impl FnMut(&mut Self) -> Option<()>,
    ) -> Option<()> {
        self.expect(opener)?;
        if self.takes(closer) {
            return Some(());
        }
        loop {
            item(self)?;
            if !self.takes(b',') {
                return self.expect(closer);
            }
        }
    }

    fn begin_item(&mut self, closer: u8) -> Option<()> {
        if closer == b'}' { self.name().map(drop) } else { Some(()) }
    }

    /// With its quotes, and without the colon that it passes over too.
    fn name(&mut self) -> Option<&'a str> {
        let start = self.peek().filter(|&byte| byte == b'"').map(|_| self.at)?;
        self.string()?;
        let name = &self.text[start..self.at];
        self.expect(b':').map(|()| name)
    }

    fn string(&mut self) -> Option<()> {
        self.at += 1;
        loop {
            self.at += plain_run(self.rest());
            self.at += match self.rest() {
                [b'"', ..] => break,
                [b'\\', b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't', ..] => 2,
                [b'\\', b'u', rest @ ..] if rest.get(..4)?.iter().all(u8::is_ascii_hexdigit) => 6,
                _ => return None,
            };
        }
        self.at += 1;
        Some(())
    }

    /// A number, `true`, `false` or `null`.
    fn word(&mut self) -> Option<()> {
        let is_in_word = |byte: &&u8| byte.is_ascii_alphanumeric() || b"+-.".contains(byte);
        let word = &self.rest()[..self.rest().iter().take_while(is_in_word).count()];
        self.at += word.len();
        let is_count = matches!(word, [b'1'..=b'9', ..]) && word.iter().all(u8::is_ascii_digit);
        (is_count || serde_json::from_slice::<IgnoredAny>(word).is_ok()).then_some(())
    }

    fn rest(&self) -> &'a [u8] {
        &self.text.as_bytes()[self.at..]
    }

    /// The next byte that is not white space.
    fn peek(&mut self) -> Option<u8> {
        loop {
            match *self.text.as_bytes().get(self.at)? {
                b' ' | b'\n' | b'\r' | b'\t' => self.at += 1,
                byte => return Some(byte),
            }
        }
    }

    fn takes(&mut self, byte: u8) -> bool {
        let is_next = self.peek() == Some(byte);
        self.at += usize::from(is_next);
        is_next
    }

    fn expect(&mut self, byte: u8) -> Option<()> {
        self.takes(byte).then_some(())
    }
}

/// How many bytes go by within a string, up to its closing quote, a control character, or perhaps
/// an escape. `text` must not begin inside an escape, and the run never ends inside one.
pub fn plain_run(text: &[u8]) -> usize {
    let ends_run = |byte: &u8| matches!(byte, b'"' | b'\\' | ..b' ');
    if text.first().is_none_or(ends_run) {
        return 0;
    }
    let mut at = 0;
    while let Some(block) = text[at..].first_chunk::<{ BLOCK + 1 }>()
        && is_plain(block)
    {
        at += BLOCK + usize::from(block[BLOCK - 1] == b'\\');
    }
    at + text[at..].iter().position(ends_run).unwrap_or(text.len() - at)
}

/// An escaped backslash is not plain, so each backslash in a plain block begins an escape.
#[inline]
fn is_plain(block: &[u8; BLOCK + 1]) -> bool {
    let is_text = |byte: u8| (byte != b'"') & (byte >= b' ');
    let is_usual_escape = |byte: u8| (byte == b'n') | (byte == b'"') | (byte == b't');
    let fits = |at: usize| {
        let (is_escaped, byte) = (block[at] == b'\\', block[at + 1]);
        (is_escaped & is_usual_escape(byte)) | (!is_escaped & is_text(byte))
    };
    is_text(block[0]) & (0..BLOCK).fold(true, |all, at| all & fits(at))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_accepts_what_serde_json_does() {
        let words = r#"{ } [ ] , : "a": " \ 0 12 01 -1.5e+400 1. true nul é {} [1] "b""#;
        let text = r#"é a \n \" \\ \r \u00e9 \ud83d \" \n abcdefghijk abcdefghijklmnopqrstuvw"#;
        let spoilers = ["\\", "\"", "\n", "\\x", "\\u12g4"];
        let [words, text] = [words, text].map(|list| Vec::from_iter(list.split(' ')));
        let (mut random, mut valid) = (fastrand::Rng::with_seed(22), 0);
        for _ in 0..30_000 {
            let mut string =
                Vec::from_iter((0..random.usize(..40)).map(|_| *random.choice(&text).unwrap()));
            if random.bool() {
                string.insert(random.usize(..=string.len()), random.choice(spoilers).unwrap());
            }
            let string = format!("\"{}\"", string.concat());
            let mut parts = vec!["{", r#""k":"#, "[", &string, ",", "\n", "2", "]", "}"];
            for _ in 0..random.usize(..3) {
                let at = random.usize(..parts.len());
                parts.splice(at..at + random.usize(..2), [*random.choice(&words).unwrap()]);
            }
            let json = parts.concat();
            let is_json = serde_json::from_str::<IgnoredAny>(&json).is_ok();
            let mut scanner = Scanner::new(json.as_bytes()).unwrap();
            assert_eq!(scanner.value().is_some() && scanner.is_at_end(), is_json, "{json}");
            valid += usize::from(is_json);
        }
        assert!(valid > 4_000, "{valid}");
    }
}
