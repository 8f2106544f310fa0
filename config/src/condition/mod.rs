//! A rule's `when`: a CEL expression, checked when the file is read and worked out per request.
//!
//! The `cel` crate parses and interprets, but it checks no types, and at run time every error just
//! makes a rule false. So `check` finds what could never work, and bounds the cost. `prepare` then
//! does once what the interpreter would do for each request.

mod check;
mod facts;
mod prepare;
mod types;
mod unread;

use std::ops::Range;
use std::sync::OnceLock;

use cel::parser::Parser;
use cel::{ParseError, ParseErrors};
use schemars::JsonSchema;
use serde::Deserialize;

pub use facts::RequestFacts;
use prepare::Prepared;
use unread::Outcomes;

/// Room for a list of several hundred tenants.
const MAX_BYTES: usize = 16 << 10;
/// Of brackets, and of operators in a chain. The interpreter recurses on a request's own stack.
const MAX_DEPTH: u16 = 24;

#[derive(Deserialize, JsonSchema)]
#[serde(transparent)]
#[schemars(with = "String", title = crate::values::CONDITION)]
pub(crate) struct Condition {
    source: String,
    #[serde(skip)]
    compiled: OnceLock<Result<Prepared, Vec<CompileError>>>,
}

/// Something wrong in a condition.
pub(crate) struct CompileError {
    /// Bytes of the condition's text.
    pub span: Option<Range<usize>>,
    pub message: String,
    pub help: Option<String>,
}

impl Condition {
    /// A condition that can't be worked out, as when a header is missing, doesn't hold.
    pub fn holds(&self, request: &RequestFacts) -> bool {
        self.compiled().as_ref().is_ok_and(|prepared| prepared.holds(request))
    }

    /// What it could come to, for a request of which only the route and the headers are known.
    pub fn without_body(&self, known: &RequestFacts) -> Outcomes {
        let compiled = self.compiled().as_ref();
        compiled.map_or(Outcomes::ERROR, |prepared| prepared.without_body(known))
    }

    pub fn reads_body(&self) -> bool {
        self.compiled().as_ref().is_ok_and(|prepared| prepared.reads_body)
    }

    pub fn errors(&self) -> &[CompileError] {
        self.compiled().as_ref().err().map_or(&[], Vec::as_slice)
    }

    fn compiled(&self) -> &Result<Prepared, Vec<CompileError>> {
        self.compiled.get_or_init(|| compile(&self.source))
    }
}

/// The text may compare a header with a key, so it doesn't print.
impl std::fmt::Debug for Condition {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Condition(..)")
    }
}

/// Whether a condition looks at a header that carries credentials.
pub(crate) fn may_hold_secret(source: &str) -> bool {
    let lower = source.to_ascii_lowercase();
    let mut names =
        lower.split("header").skip(1).filter_map(|rest| rest.split([']', '=', '(']).next());
    let is_credential = |name: &str| {
        ["auth", "key", "token", "cookie", "secret"].iter().any(|it| name.contains(it))
    };
    lower.contains("bearer") || names.any(is_credential)
}

fn compile(source: &str) -> Result<Prepared, Vec<CompileError>> {
    if source.len() > MAX_BYTES {
        return Err(CompileError::of_whole("a condition can have at most 16 KiB"));
    }
    let parsed = Parser::new().max_recursion_depth(MAX_DEPTH).parse_with_source_info(source);
    let (mut expression, places) = parsed.map_err(|ParseErrors { errors }| {
        // The later errors follow from the first.
        Vec::from_iter(errors.first().map(|error| CompileError::of_syntax(source, error)))
    })?;
    check::check(&mut expression, &places)?;
    Prepared::new(expression)
        .ok_or_else(|| CompileError::of_whole("this condition can't be worked out"))
}

impl CompileError {
    fn of_whole(message: &str) -> Vec<Self> {
        vec![Self { span: None, message: message.to_owned(), help: None }]
    }

    /// The parser's own words are a grammar's, and quote text that may be a key.
    fn of_syntax(source: &str, error: &ParseError) -> Self {
        if format!("{} {:?}", error.msg, error.source).contains("ecursion") {
            let message =
                format!("a condition can have at most {MAX_DEPTH} levels of brackets or operators");
            return Self { span: None, message, help: None };
        }
        let [line, column] =
            [error.pos.0, error.pos.1].map(|from_one| from_one.max(1) as usize - 1);
        let line_start: usize = source.split_inclusive('\n').take(line).map(str::len).sum();
        let rest = source.get(line_start..).unwrap_or_default();
        let at = rest.char_indices().nth(column).map_or(source.len(), |(at, _)| line_start + at);
        let rest = source.get(at..).unwrap_or_default();
        let word = rest.split(|c: char| !c.is_ascii_alphabetic()).next().unwrap_or_default();
        let help = match (word.to_ascii_lowercase().as_str(), rest.chars().next()) {
            ("and", _) | (_, Some('&')) => Some("write `&&`"),
            ("or", _) | (_, Some('|')) => Some("write `||`"),
            ("not", _) => Some("write `!(...)`"),
            _ if source.trim_start().starts_with("not ") => Some("write `!(...)`"),
            (_, Some('=')) => Some("compare with `==`, or with a pattern as `.matches(\"...\")`"),
            (_, Some('"' | '\'')) => Some("close each quote, and write a backslash twice"),
            (_, Some('“' | '”' | '‘' | '’')) => Some("use straight quotes"),
            (_, None) => Some("it ends too soon"),
            _ => None,
        };
        let width = word.len().max(rest.chars().next().map_or(0, char::len_utf8));
        Self {
            span: Some(at..at + width),
            message: "this condition is not CEL".into(),
            help: help.map(str::to_owned),
        }
    }
}
