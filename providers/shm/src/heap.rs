//! Buffers that peers can map.
//!
//! Each segment is at least as large as all before it, so they are few, and they stay until the
//! heap goes: a peer's mapping is never stale. Free memory is zero, and whole free pages take no room.

use std::{
    ops::Range,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    ptr::NonNull,
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError},
};

use rustix::{param::page_size, system::sysinfo};
use weft_core::{Buffer, Error, ErrorKind, Result};

use crate::{
    extents::Extents,
    process::Identity,
    segment::{self, Segment},
};

const SEGMENTS: usize = 32;
const FIRST: u64 = 16 << 20;
/// No two buffers share a cache line.
const GRAIN: u64 = 64;
/// A place in the heap is a segment's number, above this many bits of offset.
const OFFSET_BITS: u32 = 56;

pub struct Heap {
    pub identity: Identity,
    segments: [OnceLock<(Segment, OwnedFd)>; SEGMENTS],
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    free: Extents,
    segments: usize,
    capacity: u64,
}

impl Heap {
    pub fn new(identity: Identity) -> Self {
        Self { identity, segments: Default::default(), state: Mutex::default() }
    }

    /// `len` zero bytes, aligned to a page if they fill one.
    pub fn allocate(self: &Arc<Self>, len: usize) -> Result<Buffer> {
        self.identity.check()?;
        if len as u64 > FIRST {
            check_size(len)?;
        }
        let size = (len as u64).max(1).next_multiple_of(GRAIN);
        let align = if len >= page_size() { page_size() as u64 } else { GRAIN };
        let mut state = self.lock();
        let start = match state.free.take(size, align) {
            Some(start) => start,
            None => self.grow(&mut state, size)?,
        };
        let block = Block { heap: self.clone(), place: start..start + size };
        // SAFETY: the range was free, so it is zero and unused, and the block keeps it mapped.
        Ok(unsafe { Buffer::from_raw(self.range(start..start + len as u64), block) })
    }

    /// Adds a segment, and takes its first `size` bytes.
    fn grow(&self, state: &mut State, size: u64) -> Result<u64> {
        let len = size.max(state.capacity).next_multiple_of(FIRST);
        let segment = Segment::create("weft-heap", usize::try_from(len).unwrap_or(usize::MAX))?;
        // Doubling exhausts the address space before the table.
        self.segments[state.segments].get_or_init(|| segment);
        let start = (state.segments as u64) << OFFSET_BITS;
        state.free.give(start + size..start + len);
        state.segments += 1;
        state.capacity += len;
        Ok(start)
    }

    /// The number and the file of the segment that holds all of `range`, and its offset there.
    #[inline]
    pub fn locate(&self, range: NonNull<[u8]>) -> Option<(u8, BorrowedFd<'_>, usize)> {
        (0..).zip(self.segments.iter().map_while(OnceLock::get)).find_map(
            |(number, (segment, file))| Some((number, file.as_fd(), segment.offset_of(range)?)),
        )
    }

    fn free(&self, place: Range<u64>) {
        // The pages are the parent's too, and so may the lock have been.
        if self.identity.is_forked() {
            return;
        }
        let page = page_size() as u64;
        let down = |at: u64| at - at % page;
        let mut state = self.lock();
        let merged = state.free.give(place.clone());
        let pages = merged.start.next_multiple_of(page).max(down(place.start))
            ..down(merged.end).min(place.end.next_multiple_of(page));
        // SAFETY: all of `merged` is free, and the lock keeps it so.
        unsafe {
            let zero = |part: Range<u64>| {
                if !part.is_empty() {
                    let range = self.range(part);
                    range.cast::<u8>().write_bytes(0, range.len());
                }
            };
            if !pages.is_empty() && segment::discard(self.range(pages.clone())) {
                zero(place.start..pages.start);
                zero(pages.end..place.end);
            } else {
                zero(place);
            }
        }
    }

    fn range(&self, place: Range<u64>) -> NonNull<[u8]> {
        let (at, len) = (place.start % (1 << OFFSET_BITS), place.end - place.start);
        self.segments[(place.start >> OFFSET_BITS) as usize]
            .get()
            .and_then(|(segment, _)| segment.get(at as usize, len as usize))
            .expect("every place lies in a segment")
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The kernel grants a memory file of any size, and kills whoever then touches too much of it.
fn check_size(len: usize) -> Result<()> {
    let host = sysinfo();
    let most = (host.totalram as u128 + host.totalswap as u128) * u128::from(host.mem_unit);
    if len as u128 > most {
        let message = format!("cannot allocate {len} bytes: this host has {most}, with swap");
        return Err(Error::new(ErrorKind::Exhausted, message));
    }
    Ok(())
}

/// The owner of one buffer's bytes.
struct Block {
    heap: Arc<Heap>,
    place: Range<u64>,
}

impl Drop for Block {
    fn drop(&mut self) {
        self.heap.free(self.place.clone());
    }
}
