//! A queue in one slice, whose ends take a third of the instructions that a `VecDeque`'s do.

use std::ops::Deref;

pub(super) struct Fifo<T> {
    items: Vec<T>,
    /// Those before this have left.
    first: usize,
}

impl<T> Default for Fifo<T> {
    fn default() -> Self {
        Self { items: Vec::new(), first: 0 }
    }
}

impl<T: Copy> Fifo<T> {
    #[inline(always)]
    pub fn front(&self) -> Option<&T> {
        self.items.get(self.first)
    }

    #[inline(always)]
    pub fn push(&mut self, item: T) {
        if self.items.len() == self.items.capacity() {
            self.make_room();
        }
        self.items.push(item);
    }

    /// Leaves room for as many items as it has moved, so that a push takes constant time on average.
    #[cold]
    fn make_room(&mut self) {
        self.items.drain(..std::mem::take(&mut self.first));
        self.items.reserve(self.items.len().max(64));
    }

    /// Removes the first item, which is there.
    #[inline(always)]
    pub fn pop(&mut self) {
        debug_assert!(self.front().is_some());
        self.first += 1;
    }

    /// Removes the item at `at`, moving the shorter side.
    pub fn remove(&mut self, at: usize) {
        if at < self.len() / 2 {
            self.items.copy_within(self.first..self.first + at, self.first + 1);
            self.pop();
        } else {
            self.items.remove(self.first + at);
        }
    }
}

impl<T> Deref for Fifo<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.items[self.first..]
    }
}
