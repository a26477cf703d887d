//! Messages that wait for their receives.

use slab::Slab;

use super::index::{Index, Shape};
use crate::{PeerId, Selector, Tag};

/// The most shapes of selector that are indexed at once. The least recently used gives way.
const INDEXES: usize = 4;
/// So few messages are cheaper to walk than to hash.
const SHORT: usize = 8;
const END: u32 = u32::MAX;

struct Node<T> {
    peer: PeerId,
    tag: Tag,
    age: u64,
    older: u32,
    newer: u32,
    value: T,
}

/// A list in order of arrival, indexed on demand for each shape of selector that searches it.
pub(crate) struct Unmatched<T> {
    nodes: Slab<Node<T>>,
    oldest: u32,
    newest: u32,
    arrivals: u64,
    /// How many messages each space has, so that a search of an empty one needs no index.
    counts: Box<[u32; 256]>,
    /// Most recently used first, each with the age below which it covers every message.
    indexes: Vec<(Index, u64)>,
}

impl<T> Default for Unmatched<T> {
    fn default() -> Self {
        Self {
            nodes: Slab::new(),
            oldest: END,
            newest: END,
            arrivals: 1,
            counts: Box::new([0; 256]),
            indexes: Vec::new(),
        }
    }
}

impl<T> Unmatched<T> {
    #[inline]
    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    /// Adds a message, and returns its place.
    pub fn push(&mut self, peer: PeerId, tag: Tag, value: T) -> u32 {
        let node = Node { peer, tag, age: self.arrivals, older: self.newest, newer: END, value };
        let place = self.nodes.insert(node) as u32;
        self.counts[usize::from(tag.space.0)] += 1;
        self.arrivals += 1;
        match self.nodes.get_mut(self.newest as usize) {
            Some(newest) => newest.newer = place,
            None => self.oldest = place,
        }
        self.newest = place;
        place
    }

    /// Puts a message back where its `age` belongs, and returns its place.
    pub fn insert(&mut self, peer: PeerId, tag: Tag, age: u64, value: T) -> u32 {
        // From both ends at once, so that giving back a long run of messages is quick in either order.
        let (mut front, mut back) = ((END, self.oldest), (self.newest, END));
        let (older, newer) = loop {
            match self.nodes.get(front.1 as usize).filter(|node| node.age < age) {
                Some(node) => front = (front.1, node.newer),
                None => break front,
            }
            match self.nodes.get(back.0 as usize).filter(|node| node.age > age) {
                Some(node) => back = (node.older, back.0),
                None => break back,
            }
        };
        let place = self.nodes.insert(Node { peer, tag, age, older, newer, value }) as u32;
        self.counts[usize::from(tag.space.0)] += 1;
        *self.nodes.get_mut(older as usize).map_or(&mut self.oldest, |node| &mut node.newer) =
            place;
        *self.nodes.get_mut(newer as usize).map_or(&mut self.newest, |node| &mut node.older) =
            place;
        // They only take messages that are newer than all that they have.
        self.indexes.retain(|(index, _)| index.shape.space != tag.space);
        place
    }

    /// The age of a message that is matched as it arrives. Never 0.
    #[inline]
    pub fn next_age(&mut self) -> u64 {
        self.arrivals += 1;
        self.arrivals - 1
    }

    #[inline]
    pub fn age(&self, place: u32) -> u64 {
        self.nodes[place as usize].age
    }

    /// Gives back the memory of a burst that is over.
    pub fn trim(&mut self) {
        if self.nodes.is_empty() && self.nodes.capacity() > 1 << 12 {
            *self = Self { arrivals: self.arrivals, ..Self::default() };
        }
    }

    pub fn get(&self, place: u32) -> &T {
        &self.nodes[place as usize].value
    }

    pub fn get_mut(&mut self, place: u32) -> &mut T {
        &mut self.nodes[place as usize].value
    }

    /// The place of the oldest message that `selector` accepts.
    #[inline(always)]
    pub fn find(&mut self, selector: &Selector) -> Option<u32> {
        let oldest = self.nodes.get(self.oldest as usize)?;
        if selector.matches(oldest.peer, oldest.tag) {
            Some(self.oldest)
        } else {
            self.search(&selector.spill())
        }
    }

    fn search(&mut self, selector: &Selector) -> Option<u32> {
        if self.counts[usize::from(selector.space.0)] == 0 {
            return None;
        }
        if self.len() <= SHORT {
            let mut all = self.walk(self.oldest);
            return all
                .find(|(_, node)| selector.matches(node.peer, node.tag))
                .map(|(place, _)| place);
        }
        let shape = Shape::of(selector);
        match self.indexes.iter().position(|(index, _)| index.shape == shape) {
            Some(0) => {}
            Some(at) => self.indexes[..=at].rotate_right(1),
            None => {
                self.indexes.truncate(INDEXES - 1);
                self.indexes.insert(0, (Index::new(shape), 0));
            }
        }
        let (index, covered) = &mut self.indexes[0];
        if *covered < self.arrivals {
            let (mut next, mut before) = (END, self.newest);
            while let Some(node) =
                self.nodes.get(before as usize).filter(|node| node.age >= *covered)
            {
                (next, before) = (before, node.older);
            }
            while let Some(node) = self.nodes.get(next as usize) {
                if node.tag.space == shape.space {
                    index.push(shape.key(Some(node.peer), node.tag.bits), (node.age, next));
                }
                next = node.newer;
            }
            *covered = self.arrivals;
        }
        index.first(shape.key(selector.source, selector.bits)).map(|(_, place)| place)
    }

    pub fn remove(&mut self, place: u32) -> T {
        let node = self.nodes.remove(place as usize);
        self.counts[usize::from(node.tag.space.0)] -= 1;
        match self.nodes.get_mut(node.older as usize) {
            Some(older) => older.newer = node.newer,
            None => self.oldest = node.newer,
        }
        match self.nodes.get_mut(node.newer as usize) {
            Some(newer) => newer.older = node.older,
            None => self.newest = node.older,
        }
        for (index, covered) in &mut self.indexes {
            if node.age < *covered && node.tag.space == index.shape.space {
                index.remove(index.shape.key(Some(node.peer), node.tag.bits), (node.age, place));
            }
        }
        node.value
    }

    /// The messages of `peer` with their places, oldest first.
    pub fn sent_by(&self, peer: PeerId) -> impl Iterator<Item = (u32, &T)> {
        let all = self.walk(self.oldest);
        all.filter(move |(_, node)| node.peer == peer).map(|(place, node)| (place, &node.value))
    }

    fn walk(&self, from: u32) -> impl Iterator<Item = (u32, &Node<T>)> {
        let at = |place: u32| Some((place, self.nodes.get(place as usize)?));
        std::iter::successors(at(from), move |(_, node)| at(node.newer))
    }
}
