//! The free ranges of a heap: best fit, with neighbours merged.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

#[derive(Default)]
pub struct Extents {
    /// The end of each range, by its start.
    by_start: BTreeMap<u64, u64>,
    /// The length and the start of each.
    by_len: BTreeSet<(u64, u64)>,
}

impl Extents {
    /// Takes `len` bytes that start at a multiple of `align`.
    pub fn take(&mut self, len: u64, align: u64) -> Option<u64> {
        // The tightest few may be misaligned; one that is longer by `align` always fits.
        let tight = self.by_len.range((len, 0)..).take(8);
        let &(size, start) = tight
            .chain(self.by_len.range((len + align, 0)..))
            .find(|(size, start)| start.next_multiple_of(align) + len <= start + size)?;
        let at = start.next_multiple_of(align);
        self.remove(start..start + size);
        self.insert(start..at);
        self.insert(at + len..start + size);
        Some(at)
    }

    /// Frees `range`, and returns the whole free range that it is now part of.
    pub fn give(&mut self, mut range: Range<u64>) -> Range<u64> {
        if let Some((&start, &end)) = self.by_start.range(..range.start).next_back()
            && end == range.start
        {
            self.remove(start..end);
            range.start = start;
        }
        if let Some(&end) = self.by_start.get(&range.end) {
            self.remove(range.end..end);
            range.end = end;
        }
        self.insert(range.clone());
        range
    }

    fn insert(&mut self, range: Range<u64>) {
        if !range.is_empty() {
            self.by_start.insert(range.start, range.end);
            self.by_len.insert((range.end - range.start, range.start));
        }
    }

    fn remove(&mut self, range: Range<u64>) {
        self.by_start.remove(&range.start);
        self.by_len.remove(&(range.end - range.start, range.start));
    }
}
