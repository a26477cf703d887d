//! A hash table of first-in first-out queues, for selectors of one shape.
//!
//! A row is four bytes, and keys are read from the entries themselves. So even a large table stays
//! in the cache, and a match misses only on the entry that it finds.

use std::{collections::VecDeque, hash::BuildHasher};

use foldhash::fast::RandomState;
use hashbrown::{HashTable, hash_table};
use slab::Slab;

use crate::{PeerId, Selector, Space};

/// What the selectors of one index have in common.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Shape {
    pub space: Space,
    ignore: u64,
    directed: bool,
}

impl Shape {
    pub fn of(selector: &Selector) -> Self {
        Self {
            space: selector.space(),
            ignore: selector.ignore,
            directed: selector.source.is_some(),
        }
    }

    /// The part of `label` that these selectors compare.
    #[inline(always)]
    fn key(&self, (peer, bits): Label) -> (u64, u64) {
        (peer.filter(|_| self.directed).map_or(0, PeerId::to_bits), bits & !self.ignore)
    }
}

/// The source and the tag of a message or a selector.
pub(super) type Label = (Option<PeerId>, u64);

/// The owner's entries, each at a place below 2^31.
pub(super) trait Entries {
    fn label(&self, place: u32) -> Label;
    fn age(&self, place: u32) -> u64;
}

/// A row with this bit is the number of a queue. Any other is the place of its key's only entry.
const QUEUE: u32 = 1 << 31;

pub(super) struct Index {
    pub shape: Shape,
    hasher: RandomState,
    rows: HashTable<u32>,
    /// None is empty.
    queues: Slab<VecDeque<u32>>,
}

#[inline(always)]
fn oldest(queues: &Slab<VecDeque<u32>>, row: u32) -> u32 {
    if row & QUEUE == 0 { row } else { queues[(row ^ QUEUE) as usize][0] }
}

impl Index {
    pub fn new(shape: Shape) -> Self {
        Self { shape, hasher: RandomState::default(), rows: HashTable::new(), queues: Slab::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    /// Adds the entry at `place`, which is newer than all others.
    pub fn push(&mut self, place: u32, entries: &impl Entries) {
        assert!(place < QUEUE, "fewer than 2^31 entries fit in memory");
        let Self { shape, hasher, rows, queues } = self;
        let key_of = |row: &u32| shape.key(entries.label(oldest(queues, *row)));
        let key = key_of(&place);
        let hash_of = |row: &u32| hasher.hash_one(key_of(row));
        match rows.entry(hasher.hash_one(key), |row| key_of(row) == key, hash_of) {
            hash_table::Entry::Vacant(row) => drop(row.insert(place)),
            hash_table::Entry::Occupied(row) => match row.into_mut() {
                row @ ..QUEUE => *row = QUEUE | queues.insert([*row, place].into()) as u32,
                row => queues[(*row ^ QUEUE) as usize].push_back(place),
            },
        }
    }

    /// The place of the oldest entry that agrees with `label`.
    #[inline]
    pub fn first(&self, label: Label, entries: &impl Entries) -> Option<u32> {
        let key = self.shape.key(label);
        let agrees = |row: &u32| self.shape.key(entries.label(oldest(&self.queues, *row))) == key;
        self.rows.find(self.hasher.hash_one(key), agrees).map(|row| oldest(&self.queues, *row))
    }

    /// Removes the entry with `label` and `age`, and returns its place.
    pub fn remove(&mut self, label: Label, age: u64, entries: &impl Entries) -> Option<u32> {
        let Self { shape, hasher, rows, queues } = self;
        let key = shape.key(label);
        let agrees = |row: &u32| shape.key(entries.label(oldest(queues, *row))) == key;
        let row = rows.find_entry(hasher.hash_one(key), agrees).ok()?;
        if *row.get() < QUEUE {
            return (entries.age(*row.get()) == age).then(|| row.remove().0);
        }
        let number = (*row.get() ^ QUEUE) as usize;
        let queue = &mut queues[number];
        let place = if entries.age(queue[0]) == age {
            queue.pop_front()
        } else {
            queue.remove(queue.binary_search_by_key(&age, |place| entries.age(*place)).ok()?)
        };
        if queue.is_empty() {
            queues.remove(number);
            row.remove();
        }
        place
    }
}
