//! Messages that wait for their receives.

use slab::Slab;

use super::index::{Entries, Index, Label, Shape};
use crate::{PeerId, Selector, Space, Tag};

/// The most shapes of selector that are indexed at once. The least recently used gives way.
const INDEXES: usize = 4;
/// So few messages are cheaper to walk than to hash.
const SHORT: usize = 8;
const END: u32 = u32::MAX;

struct Node<T> {
    peer: PeerId,
    space: Space,
    bits: u64,
    age: u64,
    value: T,
}

impl<T> Node<T> {
    #[inline(always)]
    fn suits(&self, selector: &Selector) -> bool {
        selector.matches(self.peer, Tag::new(self.bits).in_space(self.space))
    }
}

impl<T> Entries for Slab<Node<T>> {
    #[inline(always)]
    fn label(&self, place: u32) -> Label {
        let node = &self[place as usize];
        (Some(node.peer), node.bits)
    }

    #[inline(always)]
    fn age(&self, place: u32) -> u64 {
        self[place as usize].age
    }
}

#[derive(Clone, Copy)]
struct Links {
    older: u32,
    newer: u32,
}

/// A list in order of arrival, indexed on demand for each shape of selector that searches it.
pub(crate) struct Unmatched<T> {
    nodes: Slab<Node<T>>,
    /// By place. Apart from the nodes, so that unlinking one does not fetch its neighbours.
    links: Vec<Links>,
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
            links: Vec::new(),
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
        let age = self.next_age();
        self.link(peer, tag, age, value, Links { older: self.newest, newer: END })
    }

    /// Puts a message back where its `age` belongs, and returns its place.
    pub fn insert(&mut self, peer: PeerId, tag: Tag, age: u64, value: T) -> u32 {
        // From both ends at once, so that giving back a long run of messages is quick in either order.
        let mut front = Links { older: END, newer: self.oldest };
        let mut back = Links { older: self.newest, newer: END };
        let links = loop {
            if front.newer == END || self.age(front.newer) > age {
                break front;
            }
            front = Links { older: front.newer, newer: self.links[front.newer as usize].newer };
            if back.older == END || self.age(back.older) < age {
                break back;
            }
            back = Links { older: self.links[back.older as usize].older, newer: back.older };
        };
        // They only take messages that are newer than all that they have.
        self.indexes.retain(|(index, _)| index.shape.space != tag.space);
        self.link(peer, tag, age, value, links)
    }

    #[inline(always)]
    fn link(&mut self, peer: PeerId, tag: Tag, age: u64, value: T, links: Links) -> u32 {
        let place = self.nodes.insert(Node { peer, space: tag.space, bits: tag.bits, age, value });
        match self.links.get_mut(place) {
            Some(own) => *own = links,
            None => self.links.push(links),
        }
        self.counts[usize::from(tag.space.0)] += 1;
        self.join(links.older, place as u32);
        self.join(place as u32, links.newer);
        place as u32
    }

    /// Makes neighbours of two places, either of which may be the end.
    #[inline(always)]
    fn join(&mut self, older: u32, newer: u32) {
        let links = &mut self.links;
        *links.get_mut(older as usize).map_or(&mut self.oldest, |links| &mut links.newer) = newer;
        *links.get_mut(newer as usize).map_or(&mut self.newest, |links| &mut links.older) = older;
    }

    /// The age of a message that is matched as it arrives. Never 0.
    #[inline]
    pub fn next_age(&mut self) -> u64 {
        self.arrivals += 1;
        self.arrivals - 1
    }

    #[inline]
    pub fn age(&self, place: u32) -> u64 {
        self.nodes.age(place)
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
        if oldest.suits(selector) { Some(self.oldest) } else { self.search(&selector.spill()) }
    }

    fn search(&mut self, selector: &Selector) -> Option<u32> {
        if self.counts[usize::from(selector.space().0)] == 0 {
            return None;
        }
        if self.len() <= SHORT {
            return self.walk().find(|(_, node)| node.suits(selector)).map(|(place, _)| place);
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
            while before != END && self.nodes.age(before) >= *covered {
                (next, before) = (before, self.links[before as usize].older);
            }
            while let Some(node) = self.nodes.get(next as usize) {
                if node.space == shape.space {
                    index.push(next, &self.nodes);
                }
                next = self.links[next as usize].newer;
            }
            *covered = self.arrivals;
        }
        index.first((selector.source, selector.bits), &self.nodes)
    }

    pub fn remove(&mut self, place: u32) -> T {
        let Node { space, age, .. } = self.nodes[place as usize];
        for (index, covered) in &mut self.indexes {
            if age < *covered && space == index.shape.space {
                index.remove(self.nodes.label(place), age, &self.nodes);
            }
        }
        self.counts[usize::from(space.0)] -= 1;
        let Links { older, newer } = self.links[place as usize];
        self.join(older, newer);
        self.nodes.remove(place as usize).value
    }

    /// The place and the sender of each message, oldest first.
    pub fn senders(&self) -> impl Iterator<Item = (u32, PeerId)> {
        self.walk().map(|(place, node)| (place, node.peer))
    }

    fn walk(&self) -> impl Iterator<Item = (u32, &Node<T>)> {
        let at = |place: u32| Some((place, self.nodes.get(place as usize)?));
        std::iter::successors(at(self.oldest), move |(place, _)| {
            at(self.links[*place as usize].newer)
        })
    }
}
