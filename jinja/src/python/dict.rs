//! Python's `dict`: insertion order, and `1`, `1.0` and `True` as one key.

use std::hash::{Hash, Hasher};

use indexmap::{Equivalent, IndexMap};

use super::meter::{self, TrackedMemory};
use super::{Result, Value, operators};

/// A mapping that keeps the order of insertion.
#[derive(Default)]
pub struct Dict {
    entries: IndexMap<Key, Value, foldhash::fast::RandomState>,
    pub(super) nesting: u16,
    memory: TrackedMemory,
}

impl Dict {
    /// A dict whose keys are strings.
    pub fn of<'a>(entries: impl IntoIterator<Item = (&'a str, Value)>) -> Result<Self> {
        let mut dict = Self::default();
        entries.into_iter().try_for_each(|(key, value)| dict.insert(key.into(), value))?;
        Ok(dict)
    }

    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    /// The entry with this string as its key.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.entries.get(&Name(key))
    }

    /// Fails if the key is unhashable.
    pub(crate) fn lookup(&self, key: &Value) -> Result<Option<&Value>> {
        check_hashable(key)?;
        Ok(match key.as_str() {
            Some(name) => self.get(name),
            None => self.entries.get(&Key(key.clone())),
        })
    }

    /// Fails if the key is unhashable, or the value nests too deeply.
    pub fn insert(&mut self, key: Value, value: Value) -> Result<()> {
        check_hashable(&key)?;
        self.nesting = self.nesting.max(Value::nesting_around([&key, &value])?);
        self.entries.insert(Key(key), value);
        self.memory.set((self.entries.capacity() + 1) * 3 * size_of::<Value>());
        Ok(())
    }

    /// Keys and values, in order.
    pub fn iter(&self) -> impl Iterator<Item = (&Value, &Value)> {
        self.entries.iter().map(|(key, value)| (&key.0, value))
    }

    /// A copy with the entries that `keep` accepts.
    pub fn filtered(&self, keep: impl Fn(&Value, &Value) -> bool) -> Result<Self> {
        let mut dict = Self::default();
        for (key, value) in self.iter().filter(|(key, value)| keep(key, value)) {
            dict.insert(key.clone(), value.clone())?;
        }
        Ok(dict)
    }

    /// A copy with one entry set.
    pub fn with(&self, key: &str, value: Value) -> Result<Self> {
        let mut dict = self.filtered(|_, _| true)?;
        dict.insert(key.into(), value)?;
        Ok(dict)
    }
}

/// Also pays for hashing the key, which can't fail halfway.
fn check_hashable(key: &Value) -> Result<()> {
    match key {
        Value::Str(text) | Value::Markup(text) | Value::BigInt(text) => meter::copy(text.len()),
        Value::Undefined(_) | Value::None | Value::Bool(_) | Value::Int(_) | Value::Float(_) => {
            meter::spend(1)
        }
        _ => {
            let items = key.as_tuple().ok_or_else(|| key.is_not("a hashable key"))?;
            meter::nested(|| items.iter().try_for_each(check_hashable))
        }
    }
}

struct Key(Value);

impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        hash(&self.0, state);
    }
}

fn hash(key: &Value, state: &mut impl Hasher) {
    match key {
        Value::Str(text) | Value::Markup(text) | Value::BigInt(text) => (**text).hash(state),
        Value::Seq(seq) => seq.items.iter().for_each(|item| hash(item, state)),
        // Adding zero turns -0.0 into 0.0.
        _ => key.as_float().map(|number| (number + 0.0).to_bits()).hash(state),
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        // Only the meter can fail here, and it fails again at the next step.
        operators::equal(&self.0, &other.0).unwrap_or(false)
    }
}

impl Eq for Key {}

/// Looks up a string key without making a value of it.
#[derive(Hash)]
struct Name<'a>(&'a str);

impl Equivalent<Key> for Name<'_> {
    fn equivalent(&self, key: &Key) -> bool {
        key.0.as_str() == Some(self.0)
    }
}
