//! Sorts code points by the part that they play in text.

/// One code point of the input, as the detectors see it.
#[derive(Clone, Copy)]
pub struct Symbol {
    pub char: char,
    pub class: Class,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Class {
    Letter,
    /// Han, kana or Hangul: a syllable or a whole word in one code point.
    Ideograph,
    Digit,
    Space,
    /// What rules, tables, drawings and lists of data are made of. Long runs of these are normal.
    Layout,
    /// Any other punctuation, and emoji.
    Sign,
    /// U+FFFD, or a control character that text has no use for.
    Broken,
    /// A part of a JSON escape other than its last code point.
    Escape,
}

impl Class {
    pub fn of(char: char) -> Self {
        match char {
            'a'..='z' | 'A'..='Z' => Self::Letter,
            ' ' | '\t'..='\r' => Self::Space,
            '0'..='9' => Self::Digit,
            '!' | '?' | '@' | '$' | '%' | '&' => Self::Sign,
            '!'..='~' | '\x1b' => Self::Layout,
            '\u{400}'..='\u{481}' => Self::Letter,
            '\0'..='\u{9f}' | char::REPLACEMENT_CHARACTER => Self::Broken,
            '\u{3041}'..='\u{30fa}' | '\u{3400}'..='\u{9fff}' | '\u{ac00}'..='\u{d7a3}' => {
                Self::Ideograph
            }
            // Dashes and dots, box drawing, blocks and shapes, Braille, and coloured squares.
            '·' | '・' | '＿' | '＝' | '－' | '\u{2010}'..='\u{2027}' => Self::Layout,
            '\u{2500}'..='\u{25ff}' | '\u{2800}'..='\u{28ff}' => Self::Layout,
            '⬛' | '⬜' | '\u{1f7e0}'..='\u{1f7eb}' => Self::Layout,
            // Combining marks, without which Indic and Thai words would fall apart.
            '\u{300}'..='\u{36f}' => Self::Letter,
            '\u{900}'..='\u{eff}' if !char.is_numeric() && char != '।' => Self::Letter,
            _ if char.is_alphabetic() => Self::Letter,
            _ if char.is_numeric() => Self::Digit,
            _ if char.is_whitespace() => Self::Space,
            _ => Self::Sign,
        }
    }

    pub fn is_alphanumeric(self) -> bool {
        matches!(self, Self::Letter | Self::Ideograph | Self::Digit)
    }
}

impl Symbol {
    pub fn of(char: char) -> Self {
        Self { char, class: Class::of(char) }
    }

    /// Whether it is more than punctuation, whitespace or damage. An emoji is.
    pub fn says_something(self) -> bool {
        let is_emoji = matches!(self.char, '\u{2600}'..='\u{27bf}' | '\u{1f000}'..);
        self.class.is_alphanumeric() || is_emoji
    }

    /// A hash that is the same for both cases of a letter.
    #[inline]
    pub fn caseless_hash(self) -> u64 {
        let lower = match self.char {
            char @ ('\0'..='\x7f' | 'а'..='я') => char.to_ascii_lowercase(),
            char if self.class == Class::Letter => char.to_lowercase().next().unwrap_or(char),
            char => char,
        };
        mix(u64::from(lower))
    }
}

/// Spreads every bit of `value` over the result.
pub fn mix(value: u64) -> u64 {
    let product = u128::from(value ^ 0x2545_f491_4f6c_dd1d) * 0x9e37_79b9_7f4a_7c15;
    (product >> 64) as u64 ^ product as u64
}

/// Reads through JSON's escapes, so that a file in a tool call is judged as the file itself.
///
/// Every code point still gives one symbol, which keeps positions true. A backslash that was no
/// escape, as in LaTeX, only changes how a word is spelled, and does so each time.
#[derive(Clone, Copy, Default)]
pub enum Unescaper {
    #[default]
    Plain,
    Backslash,
    Unicode {
        digits: u8,
        value: u32,
    },
}

impl Unescaper {
    #[inline]
    pub fn read(&mut self, char: char) -> Symbol {
        let next = match (std::mem::take(self), char) {
            (Self::Backslash, 'n' | 'r') => return Symbol::of('\n'),
            (Self::Backslash, 't') => return Symbol::of('\t'),
            (Self::Backslash, 'u') => Self::Unicode { digits: 0, value: 0 },
            (Self::Plain | Self::Unicode { .. }, '\\') => Self::Backslash,
            (Self::Unicode { digits, value }, _) => match char.to_digit(16) {
                // Half of a surrogate pair is nearly always half of an emoji.
                Some(digit) if digits == 3 => {
                    return Symbol::of(char::from_u32(value << 4 | digit).unwrap_or('☺'));
                }
                Some(digit) => Self::Unicode { digits: digits + 1, value: value << 4 | digit },
                None => return Symbol::of(char),
            },
            _ => return Symbol::of(char),
        };
        *self = next;
        Symbol { char: '\\', class: Class::Escape }
    }
}
