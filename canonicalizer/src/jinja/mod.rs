//! Jinja2 as transformers sets it up: the immutable sandbox, `trim_blocks`, `lstrip_blocks`, loop
//! controls, `{% generation %}`, `tojson`, `raise_exception` and `strftime_now`.
//!
//! minijinja was the alternative. Its values and operators are its own rather than Python's (none
//! is iterable, a dict's keys hide its methods, `|safe` doesn't spread), and they can't be
//! replaced from outside. Nor does its fuel bound memory, so a template could abort the process.

mod ast;
mod filters;
mod functions;
mod lexer;
mod literal;
mod parser;
mod predicates;
mod render;
mod stateful;

use crate::LocalTime;
use crate::python::meter::{self, Allowance};
use crate::python::{Dict, Result, fault};

/// The longest published chat templates are under 30 KiB.
const MAX_SOURCE_BYTES: usize = 1 << 20;

pub struct Template(ast::Program);

impl Template {
    pub fn parse(source: &str) -> Result<Self> {
        if source.len() > MAX_SOURCE_BYTES {
            return Err(fault!("longer than {} MiB", MAX_SOURCE_BYTES >> 20));
        }
        meter::nested(|| parser::parse(lexer::tokenize(source)?)).map(Self)
    }

    pub fn render(&self, variables: &Dict, now: Option<LocalTime>, steps: usize) -> Result<String> {
        let _allowance = Allowance::new(steps);
        meter::nested(|| render::run(&self.0, variables, now))
    }
}
