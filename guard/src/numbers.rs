//! Finds the numbers in a request, in digits of any script or spelled out.

use crate::symbol::Class;
use crate::words::{self, Shape};

#[rustfmt::skip]
const NUMBER_WORDS: &[(&str, usize)] = &[
    ("two", 2), ("three", 3), ("four", 4), ("five", 5), ("six", 6), ("seven", 7), ("eight", 8),
    ("nine", 9), ("ten", 10), ("twelve", 12), ("dozen", 12), ("fifteen", 15), ("twenty", 20),
    ("thirty", 30), ("forty", 40), ("fifty", 50), ("sixty", 60), ("seventy", 70), ("eighty", 80),
    ("ninety", 90), ("hundred", 100), ("thousand", 1000),
    ("десять", 10), ("двадцать", 20), ("тридцать", 30), ("сорок", 40), ("пятьдесят", 50),
    ("сто", 100), ("двести", 200), ("триста", 300), ("пятьсот", 500), ("тысячу", 1000),
    ("cien", 100), ("cent", 100), ("cem", 100), ("cento", 100), ("hundert", 100), ("mil", 1000),
    ("mille", 1000), ("tausend", 1000), ("مئة", 100), ("مائة", 100), ("ألف", 1000),
    ("二", 2), ("两", 2), ("三", 3), ("四", 4), ("五", 5), ("六", 6), ("七", 7), ("八", 8),
    ("九", 9), ("十", 10), ("百", 100), ("千", 1000), ("백", 100),
    // Series whose length goes without saying.
    ("alphabet", 33), ("алфавит", 33), ("month", 31), ("месяц", 31),
];

/// Each number in `text`, which is in lower case, between the text before and after it.
///
/// A number of several parts comes once for each: "five hundred" gives 5, then 500.
pub fn numbers(text: &str) -> impl Iterator<Item = (&str, usize, &str)> {
    let offsets: Vec<_> = text.char_indices().map(|(offset, _)| offset).collect();
    let mut before: usize = 0;
    words::of(text).filter_map(move |word| {
        let (head, rest) = text.split_at(*offsets.get(word.start)?);
        let end = match word.shape {
            Shape::Number(_) => rest.find(|char| Class::of(char) != Class::Digit),
            Shape::Letters => rest.find(|char| Class::of(char) != Class::Letter),
            Shape::Ideograph => rest.chars().next().map(char::len_utf8),
        };
        let (spelling, rest) = rest.split_at(end.unwrap_or(rest.len()));
        let before_this = std::mem::take(&mut before);
        before = match word.shape {
            Shape::Number(0) if spelling.len() == 3 && head.ends_with([',', '.', ' ']) => {
                before_this.saturating_mul(1000)
            }
            Shape::Number(value) => value as usize,
            _ => match NUMBER_WORDS.iter().find(|(name, _)| *name == spelling)?.1 {
                scale @ (10 | 100 | 1000) if before_this < scale => scale * before_this.max(1),
                value => before_this.saturating_add(value),
            },
        };
        Some((head, before, rest))
    })
}
