//! A template's way from its source to its text.

use crate::clock::LocalTime;
use crate::python::meter::{self, Budget};
use crate::python::{Dict, Result, exception};
use crate::{ast, lexer, parser, render};

/// The longest published chat templates are under 30 KiB.
const MAX_SOURCE_BYTES: usize = 1 << 20;

/// A parsed template, which many threads may render at once.
pub struct Template(ast::Program);

impl Template {
    /// Parses at most 1 MiB. An unknown filter or test fails only the render that reaches it.
    pub fn parse(source: &str) -> Result<Self> {
        if source.len() > MAX_SOURCE_BYTES {
            return Err(exception!("longer than {} MiB", MAX_SOURCE_BYTES >> 20));
        }
        meter::nested(|| parser::parse(lexer::tokenize(source)?)).map(Self)
    }

    /// Renders, or fails after `steps`: one is about an expression, or 32 bytes copied.
    ///
    /// `strftime_now` sees `now`, or else the system's clock.
    pub fn render(&self, variables: &Dict, now: Option<LocalTime>, steps: usize) -> Result<String> {
        let _budget = Budget::new(steps);
        meter::nested(|| render::run(&self.0, variables, now))
    }
}
