//! One direction of a connection: a single-producer, single-consumer queue of packets.
//!
//! Each packet has a record that starts with a header word. A small packet follows its header; a
//! larger one takes the next bytes of the bulk area. Before it publishes a header, the producer has
//! zeroed the place of the next, so the consumer never mistakes old bytes for a record.
//! Positions count bytes, and wrap at 2^32.

use std::{
    ptr::NonNull,
    sync::atomic::Ordering::{Acquire, Release},
    time::Instant,
};

use crate::{
    area::Area,
    bell::{Duty, Request},
    cpu::{self, Barrier},
    layout::{BULK, FETCHED, INLINE, PACKET, RING, STRIDE, WINDOW},
    trial::Trial,
};

const LINE: u32 = 64;
/// Records start at multiples of this.
const SLOT: u32 = 32;
const HEADER: usize = 8;
/// A stream may take the lines for so many packets at a time, if that is a small part of the area.
const BATCH: u32 = 16;
const LARGEST_BATCHED: u32 = BULK / 8 / BATCH;

// A header is the record's position, in the high half so that stray bytes hardly ever pass for
// one, and then these fields above the packet's length.
/// The next packet in the bulk area starts at a multiple of `FETCHED`, at least `GAP` further on.
const SKIP: u64 = 1 << 23;
const GAP: u32 = FETCHED / 4;
const SKEW_SHIFT: u32 = 24;
/// The packet is in the bulk area, and starts its skew into a cache line.
const IN_BULK: u64 = 1 << 30;
/// The next such packet is at the start of the area.
const REWIND: u64 = 1 << 31;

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

/// Where the bulk area's next packet starts, after one with `fields` that ends at `end`.
#[inline(always)]
fn resume(end: u32, fields: u64) -> u32 {
    let (end, unit) = match fields & (REWIND | SKIP) {
        0 => return end,
        SKIP => (end.wrapping_add(GAP), FETCHED),
        _ => (end, BULK),
    };
    end.wrapping_add(unit - 1) & !(unit - 1)
}

/// What a packet is likely part of, which decides where it goes and which lines are prepared.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Traffic {
    /// The ends take turns, so latency counts, and there is spare time after each send.
    Turns,
    /// One end sends packet after packet.
    Stream,
}

/// The sending end.
pub struct Producer {
    lane: Lane,
    head: Position,
    /// The consumer's position when it was last read.
    tail: Position,
    /// Every slot from the head up to here is free and starts with zero.
    clean: u32,
    /// How far a stream has zeroed the bulk area ahead of itself.
    claimed: u32,
    trial: Trial,
    /// How much of the bulk area the first packet of the last turn took.
    answer: u32,
    /// The lines for the next turn have yet to be taken over.
    unprepared: bool,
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
            claimed: 0,
            trial: Trial::default(),
            answer: 0,
            unprepared: false,
            refused: None,
            duty: Duty::new(lane.wants_packets, barrier),
            request: Request::new(lane.wants_room),
        }
    }

    /// Room for a packet of at most `INLINE` bytes.
    #[inline(always)]
    pub fn reserve_inline(&mut self, len: usize) -> Option<NonNull<[u8]>> {
        assert!(len <= INLINE);
        self.has_slots(after(self.head.record, len)).then(|| self.ready_inline(len)).flatten()
    }

    /// That room, if the packet is so small and its slots are clean already.
    #[inline(always)]
    pub fn ready_inline(&self, len: usize) -> Option<NonNull<[u8]>> {
        let at = self.head.record;
        // SAFETY: the slack holds a record that starts in the last slot.
        (len <= INLINE && self.is_clean(after(at, len)))
            .then(|| unsafe { self.lane.records.bytes((at % RING) as usize + HEADER, len) })
    }

    /// Publishes what `reserve_inline` lent. True if the consumer's bell must be rung.
    #[inline(always)]
    pub fn commit_inline(&mut self, len: usize) -> bool {
        self.answer = 0;
        self.publish(len as u64, after(self.head.record, len))
    }

    /// Room for a larger packet, which starts `skew` bytes into a cache line.
    #[inline]
    pub fn reserve_bulk(&mut self, len: usize, skew: usize) -> Option<NonNull<[u8]>> {
        assert!(len <= PACKET && skew < LINE as usize, "a packet of {len} bytes is too large");
        if !self.has_bulk(extent(len, skew)) {
            self.refused.get_or_insert(self.tail);
            return None;
        }
        // SAFETY: the slack holds a packet that starts in the last line.
        self.has_slots(after(self.head.record, 0))
            .then(|| unsafe { self.lane.bulk.bytes((self.head.bulk % BULK) as usize + skew, len) })
    }

    /// Publishes what `reserve_bulk` lent. True if the consumer's bell must be rung.
    #[inline]
    pub fn commit_bulk(&mut self, len: usize, skew: usize, traffic: Traffic) -> bool {
        let size = extent(len, skew);
        let mut fields = IN_BULK | (skew as u64) << SKEW_SHIFT | len as u64;
        self.head.bulk = self.head.bulk.wrapping_add(size);
        if traffic == Traffic::Turns {
            // A conversation needs little room, so it goes back to pages that are in memory already.
            let (at, window) = (self.head.bulk % BULK, WINDOW.max(size.saturating_mul(8)));
            if at >= window && self.has_bulk(BULK - at + window / 2) {
                fields |= REWIND;
            } else if self.has_bulk(GAP + FETCHED) {
                // The consumer's processor reads on past this packet, and would take the next one's lines.
                fields |= SKIP;
            }
            self.head.bulk = resume(self.head.bulk, fields);
        }
        let due = self.publish(fields, after(self.head.record, 0));
        match traffic {
            Traffic::Turns => (self.answer, self.unprepared) = (size, true),
            Traffic::Stream => self.prepare_stream(size),
        }
        due
    }

    /// Takes over the lines ahead of a stream whose packets each take `size`.
    #[inline(always)]
    fn prepare_stream(&mut self, size: u32) {
        let head = self.head.bulk;
        // A connection's first few packets are no stream, and should touch no further pages.
        if size > LARGEST_BATCHED || head < WINDOW / 4 {
            return;
        }
        if head % BULK < size {
            self.trial.lap(Instant::now());
        }
        if !self.trial.batching {
            return;
        }
        let done = Some(self.claimed.wrapping_sub(head)).filter(|done| *done < BULK / 4);
        let (done, batch) = (done.unwrap_or(0), WINDOW.max(BATCH * size));
        if done < size && self.has_bulk(done + batch) {
            let at = head.wrapping_add(done) % BULK;
            let len = batch.min(BULK - at);
            // SAFETY: this room is free, and ends within the area.
            unsafe { self.lane.bulk.zero(at as usize, len as usize) };
            self.claimed = head.wrapping_add(done + len);
        }
    }

    /// Uses spare time to take over the lines for the next turn, guessing that it starts like the last.
    #[inline(always)]
    pub fn prepare_turn(&mut self) {
        if std::mem::take(&mut self.unprepared) && self.has_bulk(self.answer) {
            // SAFETY: this room is free, and the slack holds it.
            unsafe { self.lane.bulk.zero((self.head.bulk % BULK) as usize, self.answer as usize) };
            // Otherwise the turn that rewinds would wait for this line.
            self.read_tail();
        }
    }

    #[inline(always)]
    fn publish(&mut self, fields: u64, next: u32) -> bool {
        let at = self.head.record;
        let header = u64::from(at) << 32 | fields;
        // SAFETY: a slot of the ring. `Consumer::peek` acquires the store.
        unsafe { self.lane.records.word((at % RING) as usize) }.store(header, Release);
        self.head.record = next;
        if self.clean.wrapping_sub(next) <= SLOT.max(STRIDE / 16) {
            self.clean_ahead();
        }
        self.duty.is_due()
    }

    /// Whether the record at the head can end at `next`.
    #[inline(always)]
    fn has_slots(&mut self, next: u32) -> bool {
        self.is_clean(next) || self.find_slots(next)
    }

    #[inline(always)]
    fn is_clean(&self, next: u32) -> bool {
        self.clean.wrapping_sub(next) as i32 > 0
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
        self.clean_to(self.clean.wrapping_add(STRIDE));
    }

    /// Zeroes the slots up to `end`, if they are free.
    fn clean_to(&mut self, end: u32) -> bool {
        if end.wrapping_sub(self.tail.record) > RING {
            self.read_tail();
            if end.wrapping_sub(self.tail.record) > RING {
                return false;
            }
        }
        while self.clean != end {
            let at = self.clean % RING;
            let len = end.wrapping_sub(self.clean).min(RING - at);
            // SAFETY: slots of the ring, which the consumer has let go of and not yet reached again.
            unsafe { self.lane.records.zero(at as usize, len as usize) };
            self.clean = self.clean.wrapping_add(len);
        }
        true
    }

    #[inline(always)]
    fn has_bulk(&mut self, size: u32) -> bool {
        let fits =
            |ring: &Self| BULK.saturating_sub(ring.head.bulk.wrapping_sub(ring.tail.bulk)) >= size;
        fits(self) || {
            self.read_tail();
            fits(self)
        }
    }

    #[inline(always)]
    fn read_tail(&mut self) {
        // SAFETY: the area is one word. `Consumer::release` releases it.
        self.tail = Position::from_word(unsafe { self.lane.consumed.word(0) }.load(Acquire));
    }

    /// Starts taking up to `most` bytes of the next packet's lines, and the record's from the consumer,
    /// who is watching it.
    #[inline(always)]
    pub fn claim_next(&self, most: u32) {
        let start = self.head.bulk % BULK;
        for at in (start..start + self.answer.min(most)).step_by(LINE as usize) {
            cpu::claim(self.lane.bulk.hint(at as usize));
        }
        cpu::claim(self.lane.records.hint((self.head.record % RING) as usize));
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
#[derive(Debug)]
pub struct Corrupt(pub u64);

/// What one [`Consumer::take`] found.
#[derive(Default)]
pub struct Taken {
    pub packets: usize,
    /// The bytes of them in the bulk area.
    pub bulk: u32,
    /// It stopped for want of records.
    pub caught_up: bool,
}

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

    /// Hands over up to `most` packets, each readable until the next `release`. It stops early so
    /// as not to hold much of the bulk area.
    #[inline(always)]
    pub fn take(
        &mut self,
        most: usize,
        mut deliver: impl FnMut(NonNull<[u8]>),
    ) -> Result<Taken, Corrupt> {
        let (mut at, mut taken) = (self.next, Taken::default());
        while taken.packets < most && taken.bulk < BULK / 8 {
            let header = self.peek(at.record);
            if header == 0 {
                taken.caught_up = true;
                break;
            }
            taken.packets += 1;
            let fields = header ^ u64::from(at.record) << 32;
            if fields.wrapping_sub(1) < INLINE as u64 {
                let start = (at.record % RING) as usize + HEADER;
                // SAFETY: the length was checked, and the slack holds such a record.
                deliver(unsafe { self.lane.records.bytes(start, fields as usize) });
                at.record = after(at.record, fields as usize);
                continue;
            }
            let len = (fields % SKIP) as usize;
            let skew = (fields >> SKEW_SHIFT) as usize % LINE as usize;
            if fields >> 32 != 0 || fields & IN_BULK == 0 || len == 0 || len > PACKET {
                return Err(Corrupt(header));
            }
            // SAFETY: the length was checked, and the slack holds such a packet.
            deliver(unsafe { self.lane.bulk.bytes((at.bulk % BULK) as usize + skew, len) });
            taken.bulk += extent(len, skew);
            at.record = after(at.record, 0);
            at.bulk = resume(at.bulk.wrapping_add(extent(len, skew)), fields);
        }
        self.next = at;
        Ok(taken)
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

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::{layout, segment::Segment};

    #[test]
    fn positions_wrap_at_the_end_of_their_range() {
        for traffic in [Traffic::Stream, Traffic::Turns] {
            let (segment, _) = Segment::create("test", layout::SEGMENT).unwrap();
            // SAFETY: the segment outlives both ends.
            let lane = layout::lane(unsafe { segment.area() }, true);
            let start = Position { record: RING.wrapping_neg(), bulk: BULK.wrapping_neg() };
            let mut producer = Producer::new(lane, Barrier::Fences);
            let mut consumer = Consumer::new(lane, Barrier::Fences);
            (producer.head, producer.tail, producer.clean) = (start, start, 0);
            (consumer.next, consumer.published) = (start, start);
            // SAFETY: the area is one word.
            unsafe { lane.consumed.word(0) }.store(start.to_word(), Release);
            for len in 1..3000 {
                let bytes = vec![len as u8; len];
                // SAFETY: the room is lent until the commit, and the packet until the release.
                unsafe {
                    if len <= INLINE {
                        producer.reserve_inline(len).unwrap().as_mut().copy_from_slice(&bytes);
                        producer.commit_inline(len);
                    } else {
                        producer.reserve_bulk(len, 5).unwrap().as_mut().copy_from_slice(&bytes);
                        producer.commit_bulk(len, 5, traffic);
                    }
                    let taken = consumer.take(2, |packet| assert_eq!(packet.as_ref(), bytes));
                    assert_eq!(taken.unwrap().packets, 1);
                }
                consumer.release();
            }
            assert!(producer.head.record < start.record && producer.head.bulk < start.bulk);
        }
    }
}
