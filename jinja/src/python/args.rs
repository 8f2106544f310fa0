//! The arguments of a call, matched to parameters as Python does it.

use super::{Result, Text, Value, exception};

#[derive(Clone, Default)]
pub struct Args {
    pub positional: Vec<Value>,
    pub keywords: Vec<(Text, Value)>,
}

impl Args {
    pub fn of(positional: impl IntoIterator<Item = Value>) -> Self {
        Self { positional: positional.into_iter().collect(), keywords: Vec::new() }
    }

    /// One slot for each named parameter, empty where the caller gave nothing.
    pub fn bind<const N: usize>(self, names: [&str; N]) -> Result<[Option<Value>; N]> {
        if self.positional.len() > N {
            return Err(exception!(
                "expected at most {N} arguments, got {}",
                self.positional.len()
            ));
        }
        let mut given = self.positional.into_iter();
        let mut slots = std::array::from_fn(|_| given.next());
        for (name, value) in self.keywords {
            let slot = names.iter().position(|known| *known == &*name).map(|at| &mut slots[at]);
            *slot
                .filter(|slot| slot.is_none())
                .ok_or_else(|| exception!("unexpected keyword argument '{}'", &*name))? =
                Some(value);
        }
        Ok(slots)
    }

    /// Like [`Self::bind`], for a function that takes no keywords.
    pub fn unnamed<const N: usize>(self) -> Result<[Option<Value>; N]> {
        self.bind([""; N])
    }

    pub fn none(self) -> Result<()> {
        self.bind([]).map(drop)
    }

    /// The only argument.
    pub fn one(self, name: &str) -> Result<Value> {
        let [value] = self.bind([name])?;
        required(value)
    }

    /// Removes the first positional argument.
    pub fn shift(&mut self) -> Option<Value> {
        (!self.positional.is_empty()).then(|| self.positional.remove(0))
    }

    /// Removes a keyword argument.
    pub fn take(&mut self, name: &str) -> Option<Value> {
        let at = self.keywords.iter().position(|(key, _)| &**key == name)?;
        Some(self.keywords.remove(at).1)
    }
}

pub fn required(argument: Option<Value>) -> Result<Value> {
    argument.ok_or_else(|| exception!("a required argument is missing"))
}
