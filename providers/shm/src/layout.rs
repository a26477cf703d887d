//! Where everything lies in a connection's segment. A change here needs a new `VERSION`.

use crate::{area::Area, ring::Lane};

/// Ends with different versions refuse each other.
pub const VERSION: u64 = 1;

/// The bytes of records that one direction holds.
pub const RING: u32 = 64 << 10;
/// The largest packet that lies in its record, which then fills one cache line.
pub const INLINE: usize = 56;
/// The bytes of larger packets that one direction holds.
pub const BULK: u32 = 1 << 20;
/// The largest packet: a power of two, and a line for its head.
pub const PACKET: usize = (64 << 10) + 64;

/// How many bytes of records the producer zeroes at a time.
pub const STRIDE: u32 = 8 << 10;
/// How much of the bulk area a conversation of small packets keeps to, and the least that a stream
/// zeroes at a time.
pub const WINDOW: u32 = 32 << 10;

/// A processor that fetches lines ahead of a reader stops at multiples of this, unless the reader gets close.
pub const FETCHED: u32 = 4 << 10;

/// Words that different ends write lie this far apart, since processors fetch lines in pairs.
const APART: usize = 128;
const CONTROL: usize = 4 * APART;
/// The largest page size in common use, so that a bulk area can be given back on its own.
const PAGE: usize = 64 << 10;
// A packet never wraps: it runs on into slack after the end.
const RING_AREA: usize = (RING as usize + INLINE + 8).next_multiple_of(APART);
const BULK_AREA: usize = (BULK as usize + PACKET + 64).next_multiple_of(PAGE);
const BULK_START: usize = (2 * (CONTROL + RING_AREA)).next_multiple_of(PAGE);

/// The size of a connection's segment.
pub const SEGMENT: usize = BULK_START + 2 * BULK_AREA;

/// The direction in which the leading end, or the other, sends.
pub fn lane(segment: Area, leader: bool) -> Lane {
    let side = usize::from(leader);
    let control = side * CONTROL;
    Lane {
        consumed: segment.part(control, 8),
        wants_packets: segment.part(control + APART, 8),
        wants_room: segment.part(control + 2 * APART, 8),
        records: segment.part(2 * CONTROL + side * RING_AREA, RING_AREA),
        bulk: segment.part(BULK_START + side * BULK_AREA, BULK_AREA),
    }
}

/// The word that the leading end, or the other, sets when it closes.
pub fn closed(segment: Area, leader: bool) -> Area {
    segment.part(usize::from(leader) * CONTROL + 3 * APART, 8)
}
