//! Deadlines, at most one per key.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

pub(crate) struct Timers<K> {
    by_time: BTreeSet<(Instant, K)>,
    by_key: BTreeMap<K, Instant>,
}

impl<K: Copy + Ord> Timers<K> {
    pub fn new() -> Self {
        Self { by_time: BTreeSet::new(), by_key: BTreeMap::new() }
    }

    pub fn set(&mut self, key: K, at: Instant) {
        self.cancel(key);
        self.by_key.insert(key, at);
        self.by_time.insert((at, key));
    }

    pub fn cancel(&mut self, key: K) {
        if let Some(at) = self.by_key.remove(&key) {
            self.by_time.remove(&(at, key));
        }
    }

    pub fn len(&self) -> usize {
        self.by_key.len()
    }

    pub fn next(&self) -> Option<Instant> {
        self.by_time.first().map(|&(at, _)| at)
    }

    /// Removes the earliest timer if it is due.
    pub fn pop(&mut self, now: Instant) -> Option<(Instant, K)> {
        let &(at, key) = self.by_time.first().filter(|&&(at, _)| at <= now)?;
        self.cancel(key);
        Some((at, key))
    }
}
