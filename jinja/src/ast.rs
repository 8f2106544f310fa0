//! A parsed template.

use crate::builtins::filters::Filter;
use crate::builtins::predicates::Predicate;
use crate::python::numbers::Arithmetic;
use crate::python::operators::Comparison;
use crate::python::{Kind, Text, Value};

/// A variable's index in [`Program::names`].
pub type Symbol = usize;

/// The names that Jinja binds itself. They are the first symbols of every program.
pub const SPECIAL_NAMES: [&str; 4] = ["loop", "caller", "varargs", "kwargs"];
pub const LOOP: Symbol = 0;
pub const CALLER: Symbol = 1;
pub const VARARGS: Symbol = 2;
pub const KWARGS: Symbol = 3;

pub struct Program {
    pub body: Block,
    pub names: Vec<Text>,
    /// By scope, the names that start out undefined in it.
    pub hidden: Vec<Vec<Symbol>>,
    pub macros: Vec<Macro>,
    pub loops: Vec<Loop>,
}

/// Statements, each with its line.
pub type Block = Vec<(Statement, u32)>;

pub enum Statement {
    /// Begins a scope's body. An index into [`Program::hidden`].
    Hide(usize),
    Text(String),
    Print(Expr),
    If(Vec<(Expr, Block)>, Block),
    /// An index into [`Program::loops`].
    For(usize),
    Set(Target, Expr),
    /// `{% set x %}` or `{% filter %}`: a body's output goes through filters, to a target or out.
    Capture(Option<Target>, Vec<Applied<Filter>>, Block),
    With(Vec<(Target, Expr)>, Block),
    /// Defines the macro at this index of [`Program::macros`].
    Macro(Symbol, usize),
    /// `{% call %}`: a call, and the macro to pass as `caller`.
    Call(Expr, Arguments, usize),
    Break,
    Continue,
}

pub struct Loop {
    pub target: Target,
    pub items: Expr,
    pub condition: Option<Expr>,
    pub recursive: bool,
    pub body: Block,
    pub otherwise: Block,
}

pub struct Macro {
    pub parameters: Vec<(Symbol, Option<Expr>)>,
    /// A macro takes a caller or extra arguments only if its body mentions them.
    pub mentions: [bool; SPECIAL_NAMES.len()],
    pub body: Block,
}

pub enum Target {
    Name(Symbol),
    Attribute(Symbol, Text),
    Tuple(Vec<Target>),
}

pub enum Expr {
    Constant(Value),
    Name(Symbol),
    Seq(Kind, Vec<Expr>),
    Dict(Vec<(Expr, Expr)>),
    Attribute(Box<Expr>, Text),
    Item(Box<Expr>, Box<Expr>),
    Slice(Box<Expr>, Box<[Expr; 3]>),
    Call(Box<Expr>, Arguments),
    Filter(Box<Expr>, Applied<Filter>),
    Test(Box<Expr>, Applied<Predicate>),
    Not(Box<Expr>),
    /// Unary plus or minus, as a factor.
    Sign(i8, Box<Expr>),
    Arithmetic(Box<Expr>, Vec<(Arithmetic, Expr)>),
    Concat(Vec<Expr>),
    Compare(Box<Expr>, Vec<(Comparison, Expr)>),
    /// Gives the first operand whose truth is this, or else the last: `true` is `or`.
    Until(bool, Vec<Expr>),
    /// The condition, then the two results.
    Conditional(Box<[Expr; 3]>),
}

/// A filter or a test with its arguments. An unknown one is an error only if it is reached.
pub struct Applied<F> {
    pub name: String,
    pub function: Option<F>,
    pub arguments: Arguments,
}

pub type Arguments = Vec<(Passing, Expr)>;

pub enum Passing {
    Positional,
    Keyword(Text),
    /// `*items`
    Items,
    /// `**entries`
    Entries,
}
