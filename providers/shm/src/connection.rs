//! How two ends meet, and what each then holds.

use std::{
    os::fd::OwnedFd,
    ptr::NonNull,
    sync::atomic::{Ordering, fence},
    time::Duration,
};

use weft_core::{Blob, ConnId, Error, ErrorKind, Events, Packet, Result, prefetch};

use crate::{
    area::Area,
    bell::Bell,
    cpu::{self, Barrier},
    domain::Host,
    layout::{self, FETCHED, INLINE, SEGMENT, VERSION},
    process::Process,
    remote::Remote,
    ring::{Consumer, Corrupt, Producer, Traffic},
    segment::{self, Segment},
    socket::Socket,
};

/// The most packets that one poll takes from one connection.
const BATCH: usize = 64;
/// How many packets must arrive unanswered to count as a stream. Below it, the sender may be waiting.
const STREAM: usize = 128;
/// A pause for each packet so far, so that it adds no more than the stream has taken if that ends.
const PAUSE: Duration = Duration::from_nanos(16);
/// A sender that takes more such pauses for a packet is not held up by a look, and gets no more.
const SLOWEST: usize = 32;
/// Packets of this size take so long to write that looking for the next costs the producer little.
const CROWDED: usize = 24 << 10;
/// From this size the processor fetches ahead of a copy by itself, and hints for each line delay it.
const HINTED: u32 = FETCHED / 2;

/// An end that has not seen the other's blob yet. The leading end makes what the two share.
pub struct Offer(Option<(Segment, Socket)>);

impl Offer {
    /// The blob is six words, then the file of the endpoint's bell and, from the leading end, the
    /// segment and the other end of the socket.
    pub fn new(host: &Host, id: ConnId, leads: bool, bell: &OwnedFd) -> Result<(Self, Blob)> {
        let bell = bell.try_clone().map_err(|cause| Error::os("sharing a doorbell", cause))?;
        let mut descriptors = vec![bell];
        let mut shared = None;
        if leads {
            let (segment, file) = Segment::create("weft-rings", SEGMENT)?;
            let (ours, theirs) = Socket::pair()?;
            descriptors.extend([file, theirs]);
            shared = Some((segment, ours));
        }
        let Process { pid, address, word } = host.heap.identity.process();
        let pid = if host.cross_memory { pid } else { 0 };
        let kernel = u64::from(host.barrier == Barrier::Kernel);
        let words = [VERSION, id.0.into(), kernel, pid, address, word];
        let bytes = words.into_iter().flat_map(u64::to_le_bytes).collect();
        Ok((Self(shared), Blob { bytes, descriptors }))
    }

    /// Joins this end to the one that made `blob`.
    pub fn accept(self, host: &Host, blob: Blob) -> Result<Connection> {
        let refuse =
            |why: &str| Error::new(ErrorKind::Protocol, format!("the peer's shm offer {why}"));
        let (words, rest) = blob.bytes.as_chunks();
        let words: Vec<u64> = words.iter().copied().map(u64::from_le_bytes).collect();
        let (&[VERSION, id, kernel, pid, address, word], []) = (&words[..], rest) else {
            return Err(refuse(&format!(
                "is not of version {VERSION}; run one Weft release at both ends"
            )));
        };
        let leads = self.0.is_some();
        let mut files = blob.descriptors.into_iter();
        let (bell, (segment, socket)) = match (self.0, [(); 4].map(|()| files.next())) {
            (Some(shared), [Some(bell), None, ..]) => (bell, shared),
            (None, [Some(bell), Some(file), Some(socket), None]) => {
                (bell, (Segment::open(file, SEGMENT)?, Socket(socket)))
            }
            _ => return Err(refuse("has the wrong number of descriptors")),
        };
        let bell_segment = Segment::open(bell, Bell::SIZE)?;
        let barrier = if kernel == 1 { host.barrier } else { Barrier::Fences };
        let process = (host.cross_memory && pid != 0).then_some(Process { pid, address, word });
        // SAFETY: the connection owns both segments along with everything that points into them.
        let (area, bell) = unsafe { (segment.area(), bell_segment.area()) };
        let outgoing = layout::lane(area, leads);
        Ok(Connection {
            producer: Producer::new(outgoing, barrier),
            consumer: Consumer::new(layout::lane(area, !leads), barrier),
            marks: Marks::default(),
            heard: 0,
            crowding: false,
            remote: Remote::new(socket, layout::closed(area, !leads), process),
            bulk: outgoing.bulk,
            closed: layout::closed(area, leads),
            bell: Bell::new(bell),
            id_there: id as usize,
            _segments: [segment, bell_segment],
        })
    }
}

/// What the endpoint remembers of a connection. Most of it says which of its lists name it.
#[derive(Default)]
pub struct Marks {
    pub watched: bool,
    pub starved: bool,
    pub bulky: bool,
    /// Its end has been noticed: it is listed as ending, or has failed.
    pub ended: bool,
    /// Its failure has been reported.
    pub failed: bool,
    /// The last look found a packet.
    pub busy: bool,
    /// A look since the last sweep found one.
    pub recent: bool,
    /// How far the bulk area had been written at the last trim.
    pub trimmed_at: Option<u32>,
}

pub struct Connection {
    pub producer: Producer,
    pub consumer: Consumer,
    pub marks: Marks,
    /// How many packets have arrived since the last send, or since a pause that was in vain.
    heard: usize,
    /// The last poll caught up with a stream.
    crowding: bool,
    pub remote: Remote,
    bulk: Area,
    closed: Area,
    bell: Bell,
    /// The peer's id for this connection.
    id_there: usize,
    _segments: [Segment; 2],
}

impl Connection {
    /// Rings the peer's bell, and wakes it if it sleeps.
    #[cold]
    pub fn announce(&self) {
        if self.bell.ring(self.id_there) {
            self.remote.socket.wake();
        }
    }

    #[inline(always)]
    fn traffic(&self) -> Traffic {
        if self.heard == 0 { Traffic::Stream } else { Traffic::Turns }
    }

    /// Room for a packet. In the bulk area it starts `skew` bytes into a cache line.
    #[inline(always)]
    pub fn reserve(&mut self, len: usize, skew: usize) -> Option<NonNull<[u8]>> {
        if len <= INLINE {
            self.producer.reserve_inline(len)
        } else {
            self.producer.reserve_bulk(len, skew)
        }
    }

    /// Sends what was reserved. True if it went into the bulk area.
    #[inline(always)]
    pub fn commit(&mut self, len: usize, skew: usize) -> bool {
        let inline = len <= INLINE;
        let due = if inline {
            self.producer.commit_inline(len)
        } else {
            self.producer.commit_bulk(len, skew, self.traffic())
        };
        if due {
            self.announce();
        }
        (self.heard, self.crowding) = (0, false);
        !inline
    }

    /// Lets go of the last packets, and appends some more. False if there were none.
    #[inline(always)]
    pub fn poll(
        &mut self,
        conn: ConnId,
        alone: bool,
        events: &mut Events,
    ) -> Result<bool, (ConnId, Corrupt)> {
        let packets = &mut events.packets;
        let taken = if self.marks.busy {
            self.release();
            // Right behind a streaming producer, each look would take the line that it is writing.
            let pause = if self.crowding && alone { self.heard.min(4 * STREAM) } else { 0 };
            if pause > 0 {
                cpu::hang_back(PAUSE * pause as u32);
            }
            let taken = self.consumer.take(BATCH, |bytes| packets.push(Packet { conn, bytes }));
            if taken.as_ref().is_ok_and(|taken| taken.caught_up && taken.packets * SLOWEST < pause)
            {
                self.heard = 1;
            }
            taken
        } else if self.consumer.is_ready() {
            // After a pause one packet is likely all there is, and looking further is a cache miss.
            self.consumer.take(1, |bytes| {
                if self.heard == 0 {
                    expect_answer(&self.producer, bytes);
                }
                packets.push(Packet { conn, bytes });
            })
        } else {
            self.producer.prepare_turn();
            return Ok(false);
        };
        let taken = taken.map_err(|record| (conn, record))?;
        self.heard = self.heard.saturating_add(taken.packets);
        let small = (taken.bulk as usize) < taken.packets * CROWDED;
        // A packet that was waited for had been caught up with.
        self.crowding = (taken.caught_up || !self.marks.busy) && small && self.heard > STREAM;
        self.marks.busy = taken.packets > 0;
        self.marks.recent = true;
        Ok(self.marks.busy)
    }

    /// Lets go of the packets that were taken.
    #[inline(always)]
    pub fn release(&mut self) {
        if self.consumer.release() {
            self.announce();
        }
    }

    /// Gives back the pages of the outgoing bulk area, if it is empty and has been unused since the
    /// last call.
    pub fn trim(&mut self) -> bool {
        let (written, empty) = self.producer.bulk_use();
        let idle = self.marks.trimmed_at.replace(written) == Some(written) && empty;
        if idle {
            // SAFETY: the area is whole pages, and the peer has let go of every packet in it.
            unsafe { segment::discard(self.bulk.range()) };
        }
        idle
    }

    /// Tells the peer that nothing more comes, and that exported memory is no longer to be trusted.
    pub fn close(&self) {
        // SAFETY: the area is one word. `Remote::has_closed` acquires the store.
        unsafe { self.closed.word(0) }.store(1, Ordering::Release);
        // Before anything that the caller now writes to memory that it had exported.
        fence(Ordering::SeqCst);
        self.announce();
    }
}

/// Has the lines of `packet`, and those for its likely answer, on their way while it is handled.
#[inline(always)]
fn expect_answer(producer: &Producer, packet: NonNull<[u8]>) {
    let (start, len) = (packet.cast::<u8>().as_ptr(), packet.len());
    let short = len < HINTED as usize;
    if short && len > INLINE {
        (0..len).step_by(64).for_each(|at| prefetch(start.wrapping_add(at)));
        prefetch(start.wrapping_add(len - 1));
        // A claim that arrives before the answer is ready is lost again to the waiting peer.
        cpu::in_order();
    }
    producer.claim_next(if short { FETCHED } else { 0 });
}
