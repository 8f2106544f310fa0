//! Notices, from its first letter, a clause that begins as the one before it did.
//!
//! Any other evidence of a repeat needs some of the repeat, which by then has reached the client.

use crate::period::Periods;
use crate::symbol::{Class, Symbol};

/// After a longer clause, a shared beginning is too weak a sign to make text wait.
const MAX_CLAUSE: usize = 100;

#[derive(Default)]
pub struct Clause {
    /// Where the current clause's first letter is.
    start: Option<usize>,
    ended: bool,
    /// The distance to the clause before, while the two have been equal.
    echo: Option<usize>,
}

impl Clause {
    /// Reads the symbol at `position`, which `periods` has read already.
    #[inline(always)]
    pub fn read(&mut self, symbol: Symbol, position: usize, periods: &Periods) {
        if !matches!(symbol.class, Class::Letter | Class::Ideograph) {
            self.ended |= ends_clause(symbol.char);
        } else if std::mem::take(&mut self.ended) || self.start.is_none() {
            let before = self.start.replace(position);
            self.echo = before.map(|start| position - start).filter(|&length| length <= MAX_CLAUSE);
        }
        // List items that differ only in their numbers are an echo too.
        let is_digit = symbol.class == Class::Digit;
        self.echo = self.echo.filter(|&distance| is_digit || periods.repeats_at(distance));
    }

    pub fn hold_from(&self) -> Option<usize> {
        self.echo.and(self.start)
    }
}

fn ends_clause(char: char) -> bool {
    matches!(char, '\n' | ',' | '.' | ';' | '!' | '?')
        || matches!(char, '，' | '。' | '、' | '；' | '！' | '？' | '،' | '؟' | '।')
}
