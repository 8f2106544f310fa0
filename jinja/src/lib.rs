//! Jinja2 as transformers sets it up: the immutable sandbox, `trim_blocks`, `lstrip_blocks`, loop
//! controls, `{% generation %}`, `tojson`, `raise_exception` and `strftime_now`.
//!
//! minijinja was the alternative. Its values and operators are its own rather than Python's (none
//! is iterable, a dict's keys hide its methods, `|safe` doesn't spread), and they can't be
//! replaced from outside. Nor does its fuel bound memory, so a template could abort the process.
//!
//! A [`Template`] is parsed once, and rendered with a [`Dict`] of variables. Those are Python's
//! [`Value`]s, which a [`Loader`] reads from JSON. Steps, memory and depth are bounded, so any
//! template ends in its text or in an [`Exception`].
//!
//! ```
//! use plumbline_jinja::{Loader, Template};
//!
//! let template = Template::parse("{% for x in items %}{{ x }} {% endfor %}")?;
//! let variables = Loader::default().load(r#"{"items": [0.00001, null, true]}"#)?;
//! assert_eq!(template.render(variables.dict()?, None, 10_000)?, "1e-05 None True ");
//! # Ok::<(), plumbline_jinja::Exception>(())
//! ```
//!
//! Source goes through `lexer` and `parser` to an `ast`, which `render` walks. Below those are
//! Jinja's `builtins`, and below everything is `python`, which knows nothing of templates.

mod ast;
mod builtins;
mod clock;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod lexer;
mod literal;
mod parser;
mod python;
mod render;
mod template;

pub use clock::LocalTime;
pub use python::dumps::to_json;
pub use python::loads::Loader;
pub use python::print::to_text;
pub use python::strings::is_space;
pub use python::{Buffer, Dict, Exception, Kind, MAX_TEXT_BYTES, Result, Seq, Text, Value};
pub use template::Template;
