//! Receives that wait for their messages.

use slab::Slab;
use weft_core::private_cache;

use super::{
    fifo::Fifo,
    index::{Entries, Index, Label, Shape},
};
use crate::{OpId, PeerId, Selector, Space, Tag};

/// Empty indexes beyond this many are freed.
const SPARE_INDEXES: usize = 8;
/// About what an indexed receive takes, with its operation.
const FOOTPRINT: usize = 256;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Match {
    /// The oldest receive that accepts the message, now removed.
    Taken(OpId),
    /// Some receive accepts it, but was posted after the horizon.
    TooNew,
    None,
}

type Receive = (Selector, OpId);

impl Entries for Slab<Receive> {
    #[inline(always)]
    fn label(&self, place: u32) -> Label {
        let (selector, _) = &self[place as usize];
        (selector.source, selector.bits)
    }

    #[inline(always)]
    fn age(&self, place: u32) -> u64 {
        self[place as usize].1.serial
    }
}

#[derive(Default)]
pub(crate) struct Posted {
    /// Receives that no message has overtaken, oldest first. All are newer than the indexed ones.
    fresh: Fifo<Receive>,
    /// The others.
    indexed: Slab<Receive>,
    indexes: Vec<Index>,
    /// How many of those each space has, so that a standing receive in one space does not slow the others.
    indexed_by_space: Vec<usize>,
}

impl Posted {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.fresh.front().is_none() && self.indexed.is_empty()
    }

    /// Whether so many receives are indexed that those which messages find are unlikely to be cached.
    #[inline(always)]
    pub fn is_cold(&self) -> bool {
        !self.indexed.is_empty() && self.indexed.len() * FOOTPRINT > private_cache()
    }

    #[inline(always)]
    fn has_indexed(&self, space: Space) -> bool {
        !self.indexed.is_empty()
            && self.indexed_by_space.get(usize::from(space.0)).is_some_and(|count| *count > 0)
    }

    /// False only if no receive is for `space`.
    #[inline]
    pub fn may_await(&self, space: Space) -> bool {
        self.fresh.front().is_some() || self.has_indexed(space)
    }

    #[inline(always)]
    pub fn push(&mut self, selector: Selector, op: OpId) {
        self.fresh.push((selector, op));
    }

    /// The oldest receive in a message's space, if it accepts the message and was never overtaken.
    #[inline(always)]
    pub fn next_for(&self, peer: PeerId, tag: Tag) -> Option<OpId> {
        let (selector, op) = self.fresh.front()?;
        if !self.has_indexed(tag.space) && selector.matches(peer, tag) { Some(*op) } else { None }
    }

    /// Removes the receive that [`next_for`](Self::next_for) gave.
    #[inline(always)]
    pub fn pop(&mut self) {
        self.fresh.pop();
    }

    /// Finds the oldest receive for a message, and takes it if its serial is below `horizon`.
    pub fn take(&mut self, peer: PeerId, tag: Tag, horizon: u64) -> Match {
        if self.has_indexed(tag.space) {
            let found = self.take_indexed(peer, tag, horizon);
            if found != Match::None {
                return found;
            }
        }
        while let Some(&(selector, op)) = self.fresh.front() {
            if !selector.matches(peer, tag) {
                self.index_oldest();
            } else if op.serial < horizon {
                self.fresh.pop();
                return Match::Taken(op);
            } else {
                return Match::TooNew;
            }
        }
        Match::None
    }

    /// The oldest indexed receive for a message, with the number of its index.
    #[inline(always)]
    pub fn oldest_indexed(&self, peer: PeerId, tag: Tag) -> Option<(OpId, usize)> {
        let all = self.indexes.iter().enumerate();
        let heads =
            all.filter(|(_, index)| index.shape.space == tag.space).filter_map(|(at, index)| {
                let place = index.first((Some(peer), tag.bits), &self.indexed)?;
                Some((self.indexed[place as usize].1, at))
            });
        heads.min_by_key(|(op, _)| op.serial)
    }

    fn take_indexed(&mut self, peer: PeerId, tag: Tag, horizon: u64) -> Match {
        match self.oldest_indexed(peer, tag) {
            Some((op, at)) if op.serial < horizon => {
                self.unindex(at, (Some(peer), tag.bits), op);
                Match::Taken(op)
            }
            Some(_) => Match::TooNew,
            None => Match::None,
        }
    }

    #[inline(never)]
    fn index_oldest(&mut self) {
        let Some(&(selector, op)) = self.fresh.front() else { return };
        self.fresh.pop();
        let shape = Shape::of(&selector);
        let at = self.index_of(shape).unwrap_or_else(|| {
            self.indexes.push(Index::new(shape));
            self.indexes.len() - 1
        });
        let place = self.indexed.insert((selector, op));
        self.indexes[at].push(place as u32, &self.indexed);
        let space = usize::from(shape.space.0);
        self.indexed_by_space.resize(self.indexed_by_space.len().max(space + 1), 0);
        self.indexed_by_space[space] += 1;
    }

    fn index_of(&self, shape: Shape) -> Option<usize> {
        self.indexes.iter().position(|index| index.shape == shape)
    }

    fn unindex(&mut self, at: usize, label: Label, op: OpId) {
        let Some(place) = self.indexes[at].remove(label, op.serial, &self.indexed) else { return };
        self.indexed.remove(place as usize);
        self.indexed_by_space[usize::from(self.indexes[at].shape.space.0)] -= 1;
        if self.indexes.len() > SPARE_INDEXES && self.indexes[at].is_empty() {
            self.indexes.swap_remove(at);
        }
    }

    /// Withdraws a receive that is still posted.
    pub fn remove(&mut self, selector: &Selector, op: OpId) {
        let shape = Shape::of(selector);
        if let Ok(at) = self.fresh.binary_search_by_key(&op.serial, |(_, op)| op.serial) {
            self.fresh.remove(at);
        } else if let Some(at) = self.index_of(shape) {
            self.unindex(at, (selector.source, selector.bits), op);
        }
    }

    pub fn len(&self) -> usize {
        self.fresh.len() + self.indexed.len()
    }

    /// Every receive's selector and serial, in no particular order.
    pub fn iter(&self) -> impl Iterator<Item = (Selector, u64)> {
        let indexed = self.indexed.iter().map(|(_, receive)| receive);
        indexed.chain(&*self.fresh).map(|(selector, op)| (*selector, op.serial))
    }
}
