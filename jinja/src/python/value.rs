//! Python's values. All but namespaces and generators are immutable, as in Jinja's sandbox.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::meter::{self, TrackedMemory};
use super::{Dict, Exception, Generator, Result, Text, exception};

/// Dropping a value recurses, so nesting is bounded when values are built.
const MAX_NESTING: u16 = 200;

/// What a template computes with. Clones share their contents.
#[derive(Clone)]
pub enum Value {
    /// Jinja's stand-in for a name, key or attribute that doesn't exist.
    Undefined(Missing),
    /// `None`.
    None,
    /// A `bool`.
    Bool(bool),
    /// An `int`.
    Int(i128),
    /// The digits of an integer too long for `Int`. It prints, but takes part in no arithmetic.
    BigInt(Text),
    /// A `float`.
    Float(f64),
    /// A `str`.
    Str(Text),
    /// The result of `|safe`: a string that HTML-escapes whatever is added to it.
    Markup(Text),
    /// A list, or anything else that has items by position.
    Seq(Arc<Seq>),
    /// A `dict`.
    Dict(Arc<Dict>),
    /// What a filter such as `select` returns.
    Generator(Arc<Generator>),
    /// What `namespace()` returns.
    Namespace(Arc<Namespace>),
    /// A receiver and the name of one of its methods.
    Method(Arc<Value>, &'static str),
    /// A global function, by name.
    Function(&'static str),
    /// A macro's number in its template, and the scope that it was defined in.
    Macro(usize, Option<Handle>),
    /// The `loop` of a `for`.
    Loop(Handle),
}

/// Why a value is undefined.
#[derive(Clone)]
pub enum Missing {
    Unnamed,
    Named(Text),
    /// A method that would change its receiver.
    Forbidden(&'static str),
}

/// Names an entry on one of the renderer's stacks. The serial tells if it is still that entry.
#[derive(Clone, Copy, PartialEq)]
pub struct Handle {
    pub index: u32,
    pub serial: u32,
}

/// A sequence. [`Value::seq`] makes one.
pub struct Seq {
    /// Its Python type.
    pub kind: Kind,
    /// Its items, in order.
    pub items: Vec<Value>,
    nesting: u16,
    _memory: TrackedMemory,
}

/// The Python type of a [`Seq`].
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// A `list`.
    List,
    /// A list of a message's content parts, which must not be printed.
    Parts,
    /// A `tuple`.
    Tuple,
    /// A tuple from `groupby`, whose items also have names.
    Group,
    /// With its start, stop and step if they are known, which only printing needs.
    Range(Option<[i32; 3]>),
    /// `dict_keys`, `dict_values` or `dict_items`.
    View(&'static str),
}

impl Kind {
    /// The Python type, without the marks that only this crate knows.
    pub(crate) fn plain(self) -> Self {
        match self {
            Self::Parts => Self::List,
            Self::Group => Self::Tuple,
            Self::Range(_) => Self::Range(None),
            kind => kind,
        }
    }
}

pub struct Namespace(Mutex<Dict>);

impl Namespace {
    pub fn new(attributes: Dict) -> Self {
        Self(Mutex::new(attributes))
    }

    pub fn attributes(&self) -> MutexGuard<'_, Dict> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Value {
    pub(crate) const UNDEFINED: Self = Self::Undefined(Missing::Unnamed);

    /// Fails if the items nest too deeply.
    pub fn seq(kind: Kind, items: Vec<Self>) -> Result<Self> {
        let memory = TrackedMemory::new(items.capacity() * size_of::<Self>());
        meter::copy(items.len() * size_of::<Self>() / 2)?;
        let nesting = Self::nesting_around(&items)?;
        Ok(Self::Seq(Arc::new(Seq { kind, items, nesting, _memory: memory })))
    }

    /// As [`Self::seq`], for a plain list.
    pub fn list(items: Vec<Self>) -> Result<Self> {
        Self::seq(Kind::List, items)
    }

    pub(crate) fn tuple(items: Vec<Self>) -> Result<Self> {
        Self::seq(Kind::Tuple, items)
    }

    /// The nesting of a container that holds `items`.
    pub(super) fn nesting_around<'a>(items: impl IntoIterator<Item = &'a Self>) -> Result<u16> {
        match items.into_iter().map(Self::nesting).max().unwrap_or(0) {
            MAX_NESTING.. => Err(exception!("stopped: a value nests more than {MAX_NESTING} deep")),
            inner => Ok(inner + 1),
        }
    }

    fn nesting(&self) -> u16 {
        match self {
            Self::Seq(seq) => seq.nesting,
            Self::Dict(dict) => dict.nesting,
            Self::Generator(generator) => generator.seq.nesting,
            Self::Method(receiver, _) => receiver.nesting(),
            _ => 0,
        }
    }

    /// Python's `bool(value)`.
    pub fn is_true(&self) -> bool {
        match self {
            Self::Undefined(_) | Self::None => false,
            Self::Bool(value) => *value,
            Self::Int(value) => *value != 0,
            Self::Float(value) => *value != 0.0,
            Self::Str(text) | Self::Markup(text) => !text.is_empty(),
            Self::Seq(seq) => !seq.items.is_empty(),
            Self::Dict(dict) => dict.len() > 0,
            _ => true,
        }
    }

    pub(crate) fn is_undefined(&self) -> bool {
        matches!(self, Self::Undefined(_))
    }

    /// Whether it is `None`, which an undefined value is not.
    pub fn is_none(&self) -> bool {
        matches!(self, Self::None)
    }

    /// The text of a string, markup or not.
    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::Str(text) | Self::Markup(text) => Some(text),
            _ => None,
        }
    }

    /// Booleans are integers in Python.
    pub(crate) fn as_int(&self) -> Option<i128> {
        match self {
            Self::Int(value) => Some(*value),
            Self::Bool(value) => Some(i128::from(*value)),
            _ => None,
        }
    }

    pub(crate) fn as_float(&self) -> Option<f64> {
        match self {
            Self::Float(value) => Some(*value),
            _ => self.as_int().map(|value| value as f64),
        }
    }

    /// The items of a list, but not of another sequence.
    pub fn as_list(&self) -> Option<&[Self]> {
        match self {
            Self::Seq(seq) if seq.kind.plain() == Kind::List => Some(&seq.items),
            _ => None,
        }
    }

    pub(crate) fn as_tuple(&self) -> Option<&[Self]> {
        match self {
            Self::Seq(seq) if seq.kind.plain() == Kind::Tuple => Some(&seq.items),
            _ => None,
        }
    }

    /// The entries of a dict.
    pub fn as_dict(&self) -> Option<&Dict> {
        match self {
            Self::Dict(dict) => Some(dict),
            _ => None,
        }
    }

    /// An entry of a dict, unless it is null.
    pub fn field(&self, key: &str) -> Option<&Self> {
        self.as_dict()?.get(key).filter(|value| !value.is_none())
    }

    /// As [`Self::as_str`], with an error that names what it is instead.
    pub fn str(&self) -> Result<&str> {
        self.as_str().ok_or_else(|| self.is_not("a string"))
    }

    pub(crate) fn int(&self) -> Result<i128> {
        self.as_int().ok_or_else(|| self.is_not("an integer"))
    }

    /// An integer as a width or a number of repeats, where negative means none.
    pub(crate) fn count(&self) -> Result<usize> {
        Ok(usize::try_from(self.int()?.max(0)).unwrap_or(usize::MAX))
    }

    /// As [`Self::as_dict`], with an error that names what it is instead.
    pub fn dict(&self) -> Result<&Dict> {
        self.as_dict().ok_or_else(|| self.is_not("a mapping"))
    }

    pub(crate) fn length(&self) -> Result<usize> {
        match self {
            Self::Undefined(_) => Ok(0),
            Self::Str(text) | Self::Markup(text) => {
                meter::copy(text.len()).map(|()| text.chars().count())
            }
            Self::Seq(seq) => Ok(seq.items.len()),
            Self::Dict(dict) => Ok(dict.len()),
            _ => Err(self.is_not("something with a length")),
        }
    }

    /// A new string that is markup if this one is.
    pub(crate) fn like(&self, text: impl Into<Text>) -> Self {
        if matches!(self, Self::Markup(_)) {
            Self::Markup(text.into())
        } else {
            Self::Str(text.into())
        }
    }

    /// The error for using this value where `wanted` is needed.
    pub fn is_not(&self, wanted: &str) -> Exception {
        match self {
            Self::Undefined(Missing::Named(name)) => exception!("'{}' is undefined", &**name),
            Self::Undefined(Missing::Forbidden(name)) => {
                exception!("'{name}' would change a value, which the sandbox forbids")
            }
            _ => exception!("expected {wanted}, got {}", self.type_name()),
        }
    }

    /// Its type as an error names it, such as "a list".
    pub fn type_name(&self) -> &'static str {
        match self {
            Self::Undefined(_) => "an undefined value",
            Self::None => "none",
            Self::Bool(_) => "a boolean",
            Self::Int(_) => "an integer",
            Self::BigInt(_) => "an integer of more than 127 bits",
            Self::Float(_) => "a float",
            Self::Str(_) | Self::Markup(_) => "a string",
            Self::Seq(seq) => match seq.kind {
                Kind::List | Kind::Parts => "a list",
                Kind::Tuple | Kind::Group => "a tuple",
                Kind::Range(_) => "a range",
                Kind::View(name) => name,
            },
            Self::Dict(_) => "a dict",
            Self::Generator(_) => "a generator",
            Self::Namespace(_) => "a namespace",
            Self::Method(..) => "a method",
            Self::Function(_) => "a function",
            Self::Macro(..) => "a macro",
            Self::Loop(_) => "the loop object",
        }
    }
}

impl From<bool> for Value {
    fn from(value: bool) -> Self {
        Self::Bool(value)
    }
}

impl From<usize> for Value {
    fn from(value: usize) -> Self {
        Self::Int(value as i128)
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Str(text.into())
    }
}

impl From<String> for Value {
    fn from(text: String) -> Self {
        Self::Str(text.into())
    }
}

impl From<Dict> for Value {
    fn from(dict: Dict) -> Self {
        Self::Dict(Arc::new(dict))
    }
}
