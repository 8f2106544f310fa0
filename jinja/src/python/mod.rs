//! The part of Python that chat templates see: its values, operators, methods and printing.
//!
//! What is here behaves as in CPython. What is not here is an error, never a guess, because a
//! wrong prompt is worse than none. Every operation pays the [`meter`] for its work.

pub mod access;
mod args;
mod dict;
pub mod dumps;
pub mod format;
mod iter;
pub mod loads;
pub mod meter;
pub mod methods;
pub mod numbers;
pub mod operators;
pub mod print;
pub mod strings;
mod text;
mod value;

pub use args::{Args, required};
pub use dict::Dict;
pub use iter::{Generator, Iter, collect};
pub use text::{Buffer, MAX_TEXT_BYTES, Text};
pub use value::{Handle, Kind, Missing, Namespace, Seq, Value};

/// An error may quote a whole message.
const MAX_MESSAGE_BYTES: usize = 1000;

/// A value, or the exception that Python would have raised.
pub type Result<T> = std::result::Result<T, Exception>;

/// Why something failed. Templates cannot catch one, so all that matters of it is the message.
#[derive(Clone, Debug)]
pub struct Exception {
    message: Box<str>,
    line: Option<u32>,
}

impl Exception {
    /// Keeps the first 1,000 bytes of `message`.
    pub fn new(message: &str) -> Self {
        Self {
            message: message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)].into(),
            line: None,
        }
    }

    /// Notes the template's line, unless an inner statement already has.
    pub(crate) fn at(mut self, line: u32) -> Self {
        self.line.get_or_insert(line);
        self
    }
}

impl std::fmt::Display for Exception {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)?;
        self.line.map_or(Ok(()), |line| write!(f, " (line {line})"))
    }
}

impl std::error::Error for Exception {}

/// Makes an [`Exception`] as `format!` makes a string.
#[macro_export]
macro_rules! exception {
    ($($message:tt)*) => { $crate::Exception::new(&format!($($message)*)) };
}
pub(crate) use exception;
