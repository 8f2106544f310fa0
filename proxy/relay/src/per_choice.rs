//! A value for each choice of an answer.

use std::collections::BTreeMap;

/// Nearly every answer has one choice, whose value is found without following a pointer.
pub struct PerChoice<T> {
    first: Option<T>,
    others: BTreeMap<usize, T>,
}

impl<T> Default for PerChoice<T> {
    fn default() -> Self {
        Self { first: None, others: BTreeMap::new() }
    }
}

impl<T: Default> PerChoice<T> {
    pub fn get(&self, choice: usize) -> Option<&T> {
        if choice == 0 { self.first.as_ref() } else { self.others.get(&choice) }
    }

    pub fn get_or_default(&mut self, choice: usize) -> &mut T {
        match choice {
            0 => self.first.get_or_insert_default(),
            _ => self.others.entry(choice).or_default(),
        }
    }

    /// In the order of the choices.
    pub fn iter(&self) -> impl Iterator<Item = (usize, &T)> {
        let others = self.others.iter().map(|(&choice, value)| (choice, value));
        self.first.iter().map(|value| (0, value)).chain(others)
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.first.iter().chain(self.others.values())
    }
}
