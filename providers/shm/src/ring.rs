//! One direction of a connection: a single-producer, single-consumer queue of packets.
//!
//! Each packet has a record that starts with a header word. A small packet follows its header; a
//! larger one takes the next bytes of the bulk area. Before it publishes a header, the producer has
//! zeroed the place of the next, so the consumer never mistakes old bytes for a record.
//! Positions count bytes, and wrap at 2^32.

use std::{
    ptr::NonNull,
    sync::atomic::Ordering::{Acquire, Relaxed, Release},
};

use crate::{
    area::Area,
    bell::{Duty, Request},
    cpu::{self, Barrier},
    layout::{BULK, INLINE, PACKET, RING},
};

const LINE: u32 = 64;
/// Records start at multiples of this.
const SLOT: u32 = 32;
const HEADER: usize = 8;
/// How far the producer zeroes at a time.
const STRIDE: u32 = if RING < 4096 { SLOT } else { 512 };

/// The shared memory of one direction.
#[derive(Clone, Copy)]
pub struct Lane {
    /// One word: the [`Position`] up to which the consumer has let go.
    pub consumed: Area,
    /// One word: the consumer's [`Request`].
    pub wants_packets: Area,
    /// One word: the producer's [`Request`].
    pub wants_room: Area,
    /// `RING` bytes, and slack for one record.
    pub records: Area,
    /// `BULK` bytes, and slack for one packet and a line.
    pub bulk: Area,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Position {
    record: u32,
    bulk: u32,
}

impl Position {
    fn from_word(word: u64) -> Self {
        Self { record: word as u32, bulk: (word >> 32) as u32 }
    }

    fn to_word(self) -> u64 {
        u64::from(self.record) | u64::from(self.bulk) << 32
    }
}

/// Where the record after one at `at` with `len` bytes of its own starts. One that is longer than a
/// slot ends with its line, so that a run of them takes the fewest lines each.
#[inline(always)]
fn after(at: u32, len: usize) -> u32 {
    let size = (HEADER + len) as u32;
    if size <= SLOT {
        at.wrapping_add(SLOT)
    } else {
        at.wrapping_add(size + LINE - 1) & !(LINE - 1)
    }
}

/// How much of the bulk area a packet takes that starts `skew` bytes into a line.
#[inline(always)]
fn extent(len: usize, skew: usize) -> u32 {
    ((len + skew) as u32).next_multiple_of(LINE)
}

/// The header repeats its own position, so that stray bytes hardly ever pass for one.
#[inline(always)]
fn header(at: u32, len: usize, skew: usize) -> u64 {
    u64::from(at) << 32 | (skew as u64) << 26 | len as u64
}

/// The sending end.
pub struct Producer {
    lane: Lane,
    head: Position,
    /// The consumer's position when it was last read.
    tail: Position,
    /// Every slot from the head up to here is free and starts with zero.
    clean: u32,
    /// The tail at the first refusal that the caller has not been told to retry.
    refused: Option<Position>,
    duty: Duty,
    pub request: Request,
}

impl Producer {
    /// The producer of a lane that is all zeros.
    pub fn new(lane: Lane, barrier: Barrier) -> Self {
        Self {
            lane,
            head: Position::default(),
            tail: Position::default(),
            clean: RING,
            refused: None,
            duty: Duty::new(lane.wants_packets, barrier),
            request: Request::new(lane.wants_room),
        }
    }

    /// Room for a packet of at most `INLINE` bytes.
    #[inline(always)]
    pub fn reserve_inline(&mut self, len: usize) -> Option<NonNull<[u8]>> {
        assert!(len <= INLINE);
        let at = self.head.record;
        // SAFETY: the slack holds a record that starts in the last slot.
        self.has_slots(after(at, len))
            .then(|| unsafe { self.lane.records.bytes((at % RING) as usize + HEADER, len) })
    }

    /// Publishes what `reserve_inline` lent. True if the consumer's bell must be rung.
    #[inline(always)]
    pub fn commit_inline(&mut self, len: usize) -> bool {
        self.publish(len, 0, after(self.head.record, len))
    }

    /// Room for a larger packet, which starts `skew` bytes into a cache line.
    #[inline]
    pub fn reserve_bulk(&mut self, len: usize, skew: usize) -> Option<NonNull<[u8]>> {
        assert!(len <= PACKET && skew < LINE as usize, "a packet of {len} bytes is too large");
        let need = extent(len, skew);
        if self.bulk_room() < need {
            self.read_tail();
            if self.bulk_room() < need {
                self.refused.get_or_insert(self.tail);
                return None;
            }
        }
        // SAFETY: the slack holds a packet that starts in the last line.
        self.has_slots(after(self.head.record, 0))
            .then(|| unsafe { self.lane.bulk.bytes((self.head.bulk % BULK) as usize + skew, len) })
    }

    /// Publishes what `reserve_bulk` lent. True if the consumer's bell must be rung.
    #[inline]
    pub fn commit_bulk(&mut self, len: usize, skew: usize) -> bool {
        self.head.bulk = self.head.bulk.wrapping_add(extent(len, skew));
        self.publish(len, skew, after(self.head.record, 0))
    }

    #[inline(always)]
    fn publish(&mut self, len: usize, skew: usize, next: u32) -> bool {
        let at = self.head.record;
        // SAFETY: a slot of the ring. `Consumer::peek` acquires the store.
        unsafe { self.lane.records.word((at % RING) as usize) }
            .store(header(at, len, skew), Release);
        self.head.record = next;
        if self.clean.wrapping_sub(next) < STRIDE {
            self.clean_ahead();
        }
        self.duty.is_due()
    }

    /// Whether the record at the head can end at `next`.
    #[inline(always)]
    fn has_slots(&mut self, next: u32) -> bool {
        self.clean.wrapping_sub(next) as i32 > 0 || self.find_slots(next)
    }

    #[cold]
    fn find_slots(&mut self, next: u32) -> bool {
        let found = self.clean_to(next.wrapping_add(SLOT));
        if !found {
            self.refused.get_or_insert(self.tail);
        }
        found
    }

    /// Does the next packets' slow work now, while this one is on its way.
    #[inline(never)]
    fn clean_ahead(&mut self) {
        if self.clean_to(self.clean.wrapping_add(STRIDE)) {
            for ahead in (STRIDE..2 * STRIDE).step_by(LINE as usize) {
                cpu::claim(
                    self.lane.records.hint((self.clean.wrapping_add(ahead) % RING) as usize),
                );
            }
        }
    }

    #[inline(always)]
    fn clean_to(&mut self, end: u32) -> bool {
        if end.wrapping_sub(self.tail.record) > RING {
            self.read_tail();
            if end.wrapping_sub(self.tail.record) > RING {
                return false;
            }
        }
        let mut at = self.clean;
        while at != end {
            // SAFETY: a slot of the ring, which the consumer has let go of.
            unsafe { self.lane.records.word((at % RING) as usize) }.store(0, Relaxed);
            at = at.wrapping_add(SLOT);
        }
        self.clean = end;
        true
    }

    #[inline(always)]
    fn bulk_room(&self) -> u32 {
        BULK.saturating_sub(self.head.bulk.wrapping_sub(self.tail.bulk))
    }

    #[inline(always)]
    fn read_tail(&mut self) {
        // SAFETY: the area is one word. `Consumer::release` releases it.
        self.tail = Position::from_word(unsafe { self.lane.consumed.word(0) }.load(Acquire));
    }

    /// Whether room has appeared since a refusal. It says so once.
    pub fn may_retry(&mut self) -> bool {
        self.read_tail();
        self.refused.take_if(|then| *then != self.tail).is_some()
    }

    /// How far the bulk area has been written, and whether the consumer has let go of all that.
    pub fn bulk_use(&mut self) -> (u32, bool) {
        self.read_tail();
        (self.head.bulk, self.head.bulk == self.tail.bulk)
    }
}

/// A header that no producer wrote.
#[derive(Debug, PartialEq, Eq)]
pub struct Corrupt(pub u64);

/// The receiving end.
pub struct Consumer {
    lane: Lane,
    next: Position,
    published: Position,
    duty: Duty,
    pub request: Request,
}

impl Consumer {
    /// The consumer of a lane that started as all zeros.
    pub fn new(lane: Lane, barrier: Barrier) -> Self {
        Self {
            lane,
            next: Position::default(),
            published: Position::default(),
            duty: Duty::new(lane.wants_room, barrier),
            request: Request::new(lane.wants_packets),
        }
    }

    #[inline(always)]
    fn peek(&self, at: u32) -> u64 {
        // SAFETY: a slot of the ring.
        unsafe { self.lane.records.word((at % RING) as usize) }.load(Acquire)
    }

    /// Whether a record is waiting.
    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        self.peek(self.next.record) != 0
    }

    /// Hands over up to `most` packets, each readable until the next `release`, and counts them.
    /// It stops early so as not to hold much of the bulk area.
    #[inline(always)]
    pub fn take(
        &mut self,
        most: usize,
        mut deliver: impl FnMut(NonNull<[u8]>),
    ) -> Result<usize, Corrupt> {
        let (mut at, mut count) = (self.next, 0);
        while count < most {
            let word = self.peek(at.record);
            if word == 0 {
                break;
            }
            count += 1;
            let small = word ^ header(at.record, 0, 0);
            if small.wrapping_sub(1) < INLINE as u64 {
                let start = (at.record % RING) as usize + HEADER;
                // SAFETY: the length was checked, and the slack holds such a record.
                deliver(unsafe { self.lane.records.bytes(start, small as usize) });
                at.record = after(at.record, small as usize);
                continue;
            }
            let (len, skew) = (small as usize % (1 << 26), (small >> 26) as usize);
            if small >> 32 != 0 || len <= INLINE || len > PACKET {
                return Err(Corrupt(word));
            }
            // SAFETY: the length and the skew were checked, and the slack holds such a packet.
            deliver(unsafe { self.lane.bulk.bytes((at.bulk % BULK) as usize + skew, len) });
            at.record = after(at.record, 0);
            at.bulk = at.bulk.wrapping_add(extent(len, skew));
            if at.bulk.wrapping_sub(self.next.bulk) >= BULK / 8 {
                break;
            }
        }
        self.next = at;
        Ok(count)
    }

    /// Lets go of every packet taken. True if the producer's bell must be rung.
    ///
    /// Records are published a quarter of the ring at a time. That strands nobody: the producer is
    /// refused only when far more is outstanding, and taking that leads here again.
    #[inline(always)]
    pub fn release(&mut self) -> bool {
        if self.next.record.wrapping_sub(self.published.record) < RING / 4
            && self.next.bulk == self.published.bulk
        {
            return false;
        }
        self.published = self.next;
        // SAFETY: the area is one word. `Producer::read_tail` acquires the store.
        unsafe { self.lane.consumed.word(0) }.store(self.next.to_word(), Release);
        self.duty.is_due()
    }
}
