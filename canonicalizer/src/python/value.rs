//! Python's values. All but namespaces and generators are immutable, as in Jinja's sandbox.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::meter::{self, Held};
use super::{Dict, Fault, Generator, Result, Text, fault};

/// Dropping a value recurses, so nesting is bounded when values are built.
const MAX_NESTING: u16 = 200;

#[derive(Clone)]
pub enum Value {
    Undefined(Missing),
    None,
    Bool(bool),
    Int(i128),
    /// The digits of an integer too long for `Int`. It prints, but takes part in no arithmetic.
    BigInt(Text),
    Float(f64),
    Str(Text),
    /// The result of `|safe`: a string that HTML-escapes whatever is added to it.
    Markup(Text),
    Seq(Arc<Seq>),
    Dict(Arc<Dict>),
    Generator(Arc<Generator>),
    Namespace(Arc<Namespace>),
    /// A receiver and the name of one of its methods.
    Method(Arc<Value>, &'static str),
    Function(&'static str),
    /// A macro's number in its template, and the scope that it was defined in.
    Macro(usize, Option<Handle>),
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

pub struct Seq {
    pub kind: Kind,
    pub items: Vec<Value>,
    nesting: u16,
    _held: Held,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    List,
    /// A list of a message's content parts, which must not be printed.
    Parts,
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
    pub fn plain(self) -> Self {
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
    pub const UNDEFINED: Self = Self::Undefined(Missing::Unnamed);

    pub fn seq(kind: Kind, items: Vec<Self>) -> Result<Self> {
        let held = Held::new(items.capacity() * size_of::<Self>());
        meter::copy(items.len() * size_of::<Self>() / 2)?;
        let nesting = Self::nesting_around(&items)?;
        Ok(Self::Seq(Arc::new(Seq { kind, items, nesting, _held: held })))
    }

    pub fn list(items: Vec<Self>) -> Result<Self> {
        Self::seq(Kind::List, items)
    }

    pub fn tuple(items: Vec<Self>) -> Result<Self> {
        Self::seq(Kind::Tuple, items)
    }

    /// The nesting of a container that holds `items`.
    pub(super) fn nesting_around<'a>(items: impl IntoIterator<Item = &'a Self>) -> Result<u16> {
        match items.into_iter().map(Self::nesting).max().unwrap_or(0) {
            MAX_NESTING.. => Err(fault!("stopped: a value nests more than {MAX_NESTING} deep")),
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

    pub fn is_undefined(&self) -> bool {
        matches!(self, Self::Undefined(_))
    }

    pub fn is_none(&self) -> bool {
        matches!(self, Self::None)
    }

    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::Str(text) | Self::Markup(text) => Some(text),
            _ => None,
        }
    }

    /// Booleans are integers in Python.
    pub fn as_int(&self) -> Option<i128> {
        match self {
            Self::Int(value) => Some(*value),
            Self::Bool(value) => Some(i128::from(*value)),
            _ => None,
        }
    }

    pub fn as_float(&self) -> Option<f64> {
        match self {
            Self::Float(value) => Some(*value),
            _ => self.as_int().map(|value| value as f64),
        }
    }

    pub fn as_list(&self) -> Option<&[Self]> {
        match self {
            Self::Seq(seq) if seq.kind.plain() == Kind::List => Some(&seq.items),
            _ => None,
        }
    }

    pub fn as_tuple(&self) -> Option<&[Self]> {
        match self {
            Self::Seq(seq) if seq.kind.plain() == Kind::Tuple => Some(&seq.items),
            _ => None,
        }
    }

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

    pub fn str(&self) -> Result<&str> {
        self.as_str().ok_or_else(|| self.is_not("a string"))
    }

    pub fn int(&self) -> Result<i128> {
        self.as_int().ok_or_else(|| self.is_not("an integer"))
    }

    /// An integer as a width or a number of repeats, where negative means none.
    pub fn count(&self) -> Result<usize> {
        Ok(usize::try_from(self.int()?.max(0)).unwrap_or(usize::MAX))
    }

    pub fn dict(&self) -> Result<&Dict> {
        self.as_dict().ok_or_else(|| self.is_not("a mapping"))
    }

    pub fn length(&self) -> Result<usize> {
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
    pub fn like(&self, text: impl Into<Text>) -> Self {
        if matches!(self, Self::Markup(_)) {
            Self::Markup(text.into())
        } else {
            Self::Str(text.into())
        }
    }

    /// The error for using this value where `wanted` is needed.
    pub fn is_not(&self, wanted: &str) -> Fault {
        match self {
            Self::Undefined(Missing::Named(name)) => fault!("'{}' is undefined", &**name),
            Self::Undefined(Missing::Forbidden(name)) => {
                fault!("'{name}' would change a value, which the sandbox forbids")
            }
            _ => fault!("expected {wanted}, got {}", self.type_name()),
        }
    }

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
