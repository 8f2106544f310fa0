//! Iteration, and the generators that filters such as `select` return.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::meter::{self, TrackedMemory};
use super::{Exception, Result, Seq, Text, Value, exception};

const MAX_ITEMS: usize = 2 << 20;

/// Computed at once, but used as Python's are: it is always true, has no length, can be read only
/// once, and fails only when the reader gets to the item that failed.
pub struct Generator {
    pub(super) seq: Arc<Seq>,
    next: AtomicUsize,
    failure: Option<Exception>,
}

impl Generator {
    /// Makes a generator of what `produce` yields through its argument.
    pub fn of(
        produce: impl FnOnce(&mut dyn FnMut(Value) -> Result<()>) -> Result<()>,
    ) -> Result<Value> {
        let mut list = ListBuilder::default();
        let failure = produce(&mut |item| list.push(item)).err();
        Ok(match Value::list(list.items)? {
            Value::Seq(seq) => Value::Generator(Arc::new(Self { seq, next: 0.into(), failure })),
            other => other,
        })
    }
}

pub enum Iter {
    Empty,
    Items(Arc<Seq>, usize),
    Chars(Text, usize),
    Generator(Arc<Generator>),
}

impl Value {
    pub(crate) fn iter(&self) -> Result<Iter> {
        Ok(match self {
            Self::Undefined(_) => Iter::Empty,
            Self::Str(text) | Self::Markup(text) => Iter::Chars(text.clone(), 0),
            Self::Seq(seq) => Iter::Items(Arc::clone(seq), 0),
            Self::Dict(dict) => {
                Self::list(dict.iter().map(|(key, _)| key.clone()).collect())?.iter()?
            }
            Self::Generator(generator) => Iter::Generator(Arc::clone(generator)),
            _ => return Err(self.is_not("something to iterate over")),
        })
    }

    pub(crate) fn to_vec(&self) -> Result<Vec<Self>> {
        collect(self.iter()?)
    }
}

impl Iterator for Iter {
    type Item = Result<Value>;

    fn next(&mut self) -> Option<Self::Item> {
        let item = match self {
            Self::Empty => return None,
            Self::Items(seq, next) => {
                let item = seq.items.get(*next)?.clone();
                *next += 1;
                item
            }
            Self::Chars(text, next) => {
                let c = text[*next..].chars().next()?;
                *next += c.len_utf8();
                c.to_string().into()
            }
            Self::Generator(generator) => {
                match generator.seq.items.get(generator.next.fetch_add(1, Ordering::Relaxed)) {
                    Some(item) => item.clone(),
                    None => return generator.failure.clone().map(Err),
                }
            }
        };
        Some(meter::spend(1).map(|()| item))
    }
}

/// Gathers items, up to the limit for one list.
pub fn collect(items: impl IntoIterator<Item = Result<Value>>) -> Result<Vec<Value>> {
    let mut list = ListBuilder::default();
    items.into_iter().try_for_each(|item| list.push(item?))?;
    Ok(list.items)
}

#[derive(Default)]
struct ListBuilder {
    items: Vec<Value>,
    memory: TrackedMemory,
}

impl ListBuilder {
    fn push(&mut self, item: Value) -> Result<()> {
        if self.items.len() >= MAX_ITEMS {
            return Err(exception!("stopped: a list grows past {MAX_ITEMS} items"));
        }
        self.items.push(item);
        self.memory.set(size_of_val(&*self.items));
        meter::spend(1)
    }
}
