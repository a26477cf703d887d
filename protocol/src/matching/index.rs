//! A hash table of first-in first-out queues, for selectors of one shape.

use std::collections::{VecDeque, hash_map::Entry};

use foldhash::HashMap;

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
        Self { space: selector.space, ignore: selector.ignore, directed: selector.source.is_some() }
    }

    pub fn key(&self, peer: Option<PeerId>, bits: u64) -> Key {
        let source = peer.filter(|_| self.directed).map_or(0, PeerId::to_bits);
        (source, bits & !self.ignore)
    }
}

pub(super) type Key = (u64, u64);

/// An entry's age and its place in some slab.
pub(super) type Item = (u64, u32);

struct Bucket {
    first: Item,
    /// Most keys have one entry, and then allocate nothing.
    #[expect(clippy::box_collection, reason = "keeps the table's rows small")]
    rest: Option<Box<VecDeque<Item>>>,
}

pub(super) struct Index {
    pub shape: Shape,
    buckets: HashMap<Key, Bucket>,
}

impl Index {
    pub fn new(shape: Shape) -> Self {
        Self { shape, buckets: HashMap::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.buckets.is_empty()
    }

    /// Adds `item`, which is newer than all others.
    pub fn push(&mut self, key: Key, item: Item) {
        match self.buckets.entry(key) {
            Entry::Occupied(bucket) => {
                bucket.into_mut().rest.get_or_insert_default().push_back(item)
            }
            Entry::Vacant(place) => drop(place.insert(Bucket { first: item, rest: None })),
        }
    }

    #[inline]
    pub fn first(&self, key: Key) -> Option<Item> {
        self.buckets.get(&key).map(|bucket| bucket.first)
    }

    pub fn remove(&mut self, key: Key, item: Item) {
        let Entry::Occupied(mut entry) = self.buckets.entry(key) else { return };
        let Bucket { first, rest } = entry.get_mut();
        if *first == item {
            match rest.as_mut().and_then(|rest| rest.pop_front()) {
                Some(next) => *first = next,
                None => drop(entry.remove()),
            }
        } else if let Some(rest) = rest
            && let Ok(at) = rest.binary_search(&item)
        {
            rest.remove(at);
        }
    }

    /// Each key with each of its items.
    pub fn iter(&self) -> impl Iterator<Item = (Key, Item)> {
        self.buckets.iter().flat_map(|(key, bucket)| {
            let rest = bucket.rest.iter().flat_map(|rest| rest.iter().copied());
            std::iter::once(bucket.first).chain(rest).map(|item| (*key, item))
        })
    }

    /// The selector that `key` stands for.
    pub fn selector(&self, (source, bits): Key) -> Selector {
        let source = self.shape.directed.then(|| PeerId::from_bits(source));
        Selector { space: self.shape.space, bits, ignore: self.shape.ignore, source }
    }
}
