//! Remembers the ids of pieces of text, so that a chat's next turn encodes only what is new.

use std::sync::{Arc, Mutex, PoisonError};

use foldhash::HashMap;

/// Two generations make 64 MiB: some seventy conversations of 100,000 tokens.
const GENERATION_BYTES: usize = 32 << 20;
const ENTRY_OVERHEAD: usize = 128;

/// Keyed by the whole text, so there are no collisions. When the young generation is full the old
/// one is dropped, and with it whatever was not used since it was young.
#[derive(Default)]
pub struct Cache(Mutex<Generations>);

#[derive(Default)]
struct Generations {
    young: HashMap<Box<str>, Arc<[u32]>>,
    young_bytes: usize,
    old: HashMap<Box<str>, Arc<[u32]>>,
}

impl Cache {
    pub fn get(&self, text: &str) -> Option<Arc<[u32]>> {
        let mut generations = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(ids) = generations.young.get(text) {
            return Some(Arc::clone(ids));
        }
        let (text, ids) = generations.old.remove_entry(text)?;
        generations.insert(text, Arc::clone(&ids));
        Some(ids)
    }

    pub fn insert(&self, text: &str, ids: &[u32]) {
        if weight(text, ids) <= GENERATION_BYTES {
            let (text, ids) = (text.into(), ids.into());
            self.0.lock().unwrap_or_else(PoisonError::into_inner).insert(text, ids);
        }
    }
}

impl Generations {
    fn insert(&mut self, text: Box<str>, ids: Arc<[u32]>) {
        let bytes = weight(&text, &ids);
        if self.young_bytes + bytes > GENERATION_BYTES {
            self.old = std::mem::take(&mut self.young);
            self.young_bytes = 0;
        }
        self.young_bytes += bytes;
        self.young.insert(text, ids);
    }
}

fn weight(text: &str, ids: &[u32]) -> usize {
    text.len() + size_of_val(ids) + ENTRY_OVERHEAD
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_what_is_used_and_forgets_the_rest() {
        let cache = Cache::default();
        cache.insert("used", &[1]);
        cache.insert("unused", &[2]);
        for round in 0..9 {
            cache.insert(&round.to_string().repeat(GENERATION_BYTES / 4), &[]);
            assert_eq!(cache.get("used").as_deref(), Some(&[1][..]));
        }
        assert!(cache.get("unused").is_none());
        let generations = cache.0.lock().unwrap();
        let entries = generations.young.iter().chain(&generations.old);
        assert!(
            entries.map(|(text, ids)| weight(text, ids)).sum::<usize>() <= 2 * GENERATION_BYTES
        );
    }
}
