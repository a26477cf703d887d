//! `src/area.rs` as `loom` can watch it. Each word is an atomic, and has a cell that stands for
//! plain accesses to it, so that a race on a payload is reported.

use std::{
    ptr::{self, NonNull},
    sync::{Mutex, atomic::Ordering::Relaxed},
};

pub use loom::sync::atomic::fence;
use loom::{cell::UnsafeCell, sync::atomic::AtomicU64};

type Word = (AtomicU64, UnsafeCell<()>);

/// All the areas of one run. A byte's address is its area's number, from 1, times `SPAN`, plus its offset.
#[derive(Default)]
pub struct Memory(Mutex<Vec<Box<[Word]>>>);

// SAFETY: the cells hold nothing, and `loom` runs one thread at a time.
unsafe impl Sync for Memory {}

const SPAN: usize = 1 << 12;

impl Memory {
    pub fn area(&self, len: usize) -> Area {
        let words = (0..len / 8).map(|_| Word::default()).collect();
        let mut areas = self.0.lock().unwrap();
        areas.push(words);
        Area { words: NonNull::from(&*areas[areas.len() - 1]), address: areas.len() * SPAN }
    }

    fn words(&self, bytes: NonNull<[u8]>) -> &[Word] {
        let address = bytes.addr().get();
        let words = NonNull::from(&*self.0.lock().unwrap()[address / SPAN - 1]);
        // SAFETY: areas last as long as the memory.
        let words = unsafe { words.as_ref() };
        &words[address % SPAN / 8..][..bytes.len().div_ceil(8)]
    }

    pub fn fill(&self, bytes: NonNull<[u8]>, fill: u8) {
        for (word, cell) in self.words(bytes) {
            cell.with_mut(|_| ());
            word.store(u64::from_ne_bytes([fill; 8]), Relaxed);
        }
    }

    pub fn read(&self, bytes: NonNull<[u8]>) -> Vec<u8> {
        let read = |(word, cell): &Word| {
            cell.with(|_| ());
            word.load(Relaxed).to_ne_bytes()
        };
        self.words(bytes).iter().flat_map(read).take(bytes.len()).collect()
    }
}

#[derive(Clone, Copy)]
pub struct Area {
    words: NonNull<[Word]>,
    address: usize,
}

// SAFETY: as for `Memory`.
unsafe impl Send for Area {}

impl Area {
    pub fn part(self, at: usize, len: usize) -> Self {
        assert_eq!((at, len), (0, 8 * self.words.len()));
        self
    }

    pub unsafe fn word(&self, at: usize) -> &AtomicU64 {
        // SAFETY: each test keeps its memory until its threads have ended.
        unsafe { &self.words.as_ref()[at / 8].0 }
    }

    pub unsafe fn bytes(&self, at: usize, len: usize) -> NonNull<[u8]> {
        let start = NonNull::new(ptr::without_provenance_mut(self.address + at)).unwrap();
        NonNull::slice_from_raw_parts(start, len)
    }

    pub unsafe fn zero(&self, at: usize, len: usize) {
        // SAFETY: as in `word`.
        for (word, cell) in unsafe { &self.words.as_ref()[at / 8..][..len / 8] } {
            cell.with_mut(|_| ());
            word.store(0, Relaxed);
        }
    }

    pub fn hint(&self, _: usize) -> *const u8 {
        ptr::null()
    }
}
