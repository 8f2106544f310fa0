//! Which names start out undefined in each scope.
//!
//! As in Python, assigning a name makes it local to the whole scope. If a scope assigns a name
//! before reading it, outside any `if`, and no scope around it mentions that name, the request's
//! variable is hidden from the start: a loop or a macro that runs earlier finds it undefined.

use std::collections::HashMap;

use crate::ast::{SPECIAL_NAMES, Symbol};

#[derive(Default)]
pub struct Scopes(Vec<Scope>);

struct Scope {
    parent: Option<usize>,
    /// Each name that the scope itself mentions, and whether the first mention hides it.
    mentions: HashMap<Symbol, bool>,
}

impl Scopes {
    pub fn open(&mut self, parent: Option<usize>) -> usize {
        self.0.push(Scope { parent, mentions: HashMap::new() });
        self.0.len() - 1
    }

    pub fn mention(&mut self, scope: usize, symbol: Symbol, hides: bool) {
        self.0[scope].mentions.entry(symbol).or_insert(hides && symbol >= SPECIAL_NAMES.len());
    }

    /// The hidden names, by scope.
    pub fn hidden(&self) -> Vec<Vec<Symbol>> {
        let hidden_in = |scope: &Scope| {
            let outer = || std::iter::successors(scope.parent, |&index| self.0[index].parent);
            let is_new =
                |symbol: &Symbol| outer().all(|index| !self.0[index].mentions.contains_key(symbol));
            scope
                .mentions
                .iter()
                .filter(|(_, hides)| **hides)
                .map(|(symbol, _)| *symbol)
                .filter(is_new)
                .collect()
        };
        self.0.iter().map(hidden_in).collect()
    }
}
