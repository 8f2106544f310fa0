//! A map that forgets what hasn't been used for longest.

use std::collections::HashMap;

/// Two generations. When the young one weighs `LIMIT`, the old one goes. So at least `LIMIT` of
/// the latest entries is always there, and never more than twice that.
pub struct Recent<V, const LIMIT: usize> {
    young: HashMap<u64, V>,
    old: HashMap<u64, V>,
    weight: usize,
}

impl<V, const LIMIT: usize> Default for Recent<V, LIMIT> {
    fn default() -> Self {
        Self { young: HashMap::new(), old: HashMap::new(), weight: 0 }
    }
}

impl<V: Clone, const LIMIT: usize> Recent<V, LIMIT> {
    pub fn insert(&mut self, key: u64, value: V, weight: usize) {
        if weight > LIMIT {
            return;
        }
        if self.weight + weight > LIMIT {
            self.old = std::mem::take(&mut self.young);
            self.weight = 0;
        }
        self.weight += weight;
        self.young.insert(key, value);
    }

    pub fn get(&mut self, key: u64, weigh: impl Fn(&V) -> usize) -> Option<V> {
        if let Some(value) = self.young.get(&key) {
            return Some(value.clone());
        }
        let value = self.old.remove(&key)?;
        self.insert(key, value.clone(), weigh(&value));
        Some(value)
    }

    pub fn remove(&mut self, key: u64) {
        self.young.remove(&key);
        self.old.remove(&key);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_what_is_in_use_and_never_twice_its_limit() {
        let mut recent = Recent::<u64, 10>::default();
        for key in 0..1000 {
            recent.insert(key, key, 1);
            assert_eq!(recent.get(0, |_| 1), Some(0));
            assert!(recent.young.len() + recent.old.len() <= 20);
        }
        assert_eq!(recent.get(995, |_| 1), Some(995));
        assert_eq!(recent.get(500, |_| 1), None);
        recent.insert(1000, 1000, 11);
        assert_eq!(recent.get(1000, |_| 1), None);
    }
}
