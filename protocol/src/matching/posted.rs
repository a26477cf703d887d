//! Receives that wait for their messages.

use std::collections::VecDeque;

use super::index::{Index, Shape};
use crate::{OpId, PeerId, Selector, Space, Tag};

/// Empty indexes beyond this many are freed.
const SPARE_INDEXES: usize = 8;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Match {
    /// The oldest receive that accepts the message, now removed.
    Taken(OpId),
    /// Some receive accepts it, but was posted after the horizon.
    TooNew,
    None,
}

#[derive(Default)]
pub(crate) struct Posted {
    /// Receives that no message has overtaken, oldest first. All are newer than the indexed ones.
    fresh: VecDeque<(Selector, OpId)>,
    indexes: Vec<Index>,
    indexed: usize,
    /// The same by space, so that a standing receive in one space does not slow the others.
    indexed_by_space: Vec<usize>,
}

impl Posted {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.fresh.is_empty() && self.indexed == 0
    }

    #[inline(always)]
    fn has_indexed(&self, space: Space) -> bool {
        self.indexed > 0
            && self.indexed_by_space.get(usize::from(space.0)).is_some_and(|count| *count > 0)
    }

    /// False only if no receive is for `space`.
    #[inline]
    pub fn may_await(&self, space: Space) -> bool {
        !self.fresh.is_empty() || self.has_indexed(space)
    }

    #[inline(always)]
    pub fn push(&mut self, selector: Selector, op: OpId) {
        self.fresh.push_back((selector, op));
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
        self.fresh.pop_front();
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
                self.fresh.pop_front();
                return Match::Taken(op);
            } else {
                return Match::TooNew;
            }
        }
        Match::None
    }

    fn take_indexed(&mut self, peer: PeerId, tag: Tag, horizon: u64) -> Match {
        let heads = self.indexes.iter().enumerate().filter_map(|(at, index)| {
            let key = index.shape.key(Some(peer), tag.bits);
            Some(((index.shape.space == tag.space).then(|| index.first(key))??, at, key))
        });
        match heads.min_by_key(|(item, ..)| item.0) {
            Some(((serial, slot), at, key)) if serial < horizon => {
                self.indexes[at].remove(key, (serial, slot));
                self.unindexed(at);
                Match::Taken(OpId { serial, slot })
            }
            Some(_) => Match::TooNew,
            None => Match::None,
        }
    }

    #[inline(never)]
    fn index_oldest(&mut self) {
        let Some((selector, op)) = self.fresh.pop_front() else { return };
        let shape = Shape::of(&selector);
        let at = self.index_of(shape).unwrap_or_else(|| {
            self.indexes.push(Index::new(shape));
            self.indexes.len() - 1
        });
        self.indexes[at].push(shape.key(selector.source, selector.bits), (op.serial, op.slot));
        self.indexed += 1;
        let space = usize::from(shape.space.0);
        self.indexed_by_space.resize(self.indexed_by_space.len().max(space + 1), 0);
        self.indexed_by_space[space] += 1;
    }

    fn index_of(&self, shape: Shape) -> Option<usize> {
        self.indexes.iter().position(|index| index.shape == shape)
    }

    fn unindexed(&mut self, at: usize) {
        self.indexed -= 1;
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
            self.indexes[at]
                .remove(shape.key(selector.source, selector.bits), (op.serial, op.slot));
            self.unindexed(at);
        }
    }

    pub fn len(&self) -> usize {
        self.fresh.len() + self.indexed
    }

    /// Every receive's selector and serial, in no particular order.
    pub fn iter(&self) -> impl Iterator<Item = (Selector, u64)> {
        let indexed = self.indexes.iter().flat_map(|index| {
            index.iter().map(move |(key, (serial, _))| (index.selector(key), serial))
        });
        indexed.chain(self.fresh.iter().map(|(selector, op)| (*selector, op.serial)))
    }
}
