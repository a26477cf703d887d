//! Cutting one socket's bytes into packets, in memory that all the sockets share.

use std::{io::IoSliceMut, mem};

use rustix::{
    io::{Errno, readv},
    net::{RecvFlags, recv},
};
use weft_core::{ConnId, Error, ErrorKind, Events, Notice, Packet, Result};

use crate::{GATHER, PACKET, PREFIX, socket::Socket};

const ARENA: usize = 256 << 10;
/// The least of a large packet that is worth reporting.
const FIRST_PIECE: usize = 256;
/// How far we read while packets are large: anything more would have to be copied again.
const PEEK: usize = 1 << 10;
/// The empty reads in a row after which the rest of a large packet is waited for through epoll.
const PATIENCE: u8 = 32;

/// Where the packets of one poll lie.
#[derive(Default)]
pub(crate) struct Arena {
    bytes: Vec<u8>,
    used: usize,
    /// Packets that began in an earlier poll.
    joined: Vec<Vec<u8>>,
}

impl Arena {
    pub fn reclaim(&mut self) {
        self.used = 0;
        self.joined.clear();
    }

    pub fn has_room(&self) -> bool {
        self.used + 2 * PEEK <= ARENA
    }

    pub fn bytes(&self) -> usize {
        self.bytes.capacity() + self.joined.iter().map(Vec::capacity).sum::<usize>()
    }

    /// What is unused, reached without borrowing the packets that are lent before it.
    fn free(&mut self) -> &mut [u8] {
        if self.bytes.is_empty() {
            self.bytes = vec![0; ARENA];
        }
        // SAFETY: `used` never passes the length, and nothing beyond it is lent.
        unsafe {
            std::slice::from_raw_parts_mut(
                self.bytes.as_mut_ptr().add(self.used),
                ARENA - self.used,
            )
        }
    }
}

#[derive(Default)]
pub(crate) struct Inbox {
    /// A packet that has begun, with its prefix. If it is long, it has its full size, of which
    /// `missing` bytes are still to come.
    begun: Vec<u8>,
    missing: usize,
    /// What the caller has yet to take of a large packet.
    owed: usize,
    /// How often in a row it has taken none of that.
    in_vain: u8,
    peeking: bool,
}

/// The bytes that a read moved, which are none if it would have blocked.
fn moved(read: Result<usize, Errno>) -> Result<usize> {
    match read {
        Ok(0) => Err(Error::new(ErrorKind::PeerLost, "the peer closed the TCP connection")),
        Ok(len) => Ok(len),
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        Err(cause) => Err(Error::os("reading a TCP connection", cause)),
    }
}

fn read(socket: &Socket, into: &mut [u8]) -> Result<usize> {
    moved(recv(&**socket, into, RecvFlags::empty()).map(|(len, _)| len))
}

impl Inbox {
    pub fn is_owed(&self) -> bool {
        self.owed > 0
    }

    /// Whether the rest of a large packet is late. Offering it at every poll would keep the caller awake.
    pub fn is_stalled(&self) -> bool {
        self.is_owed() && self.in_vain >= PATIENCE
    }

    pub fn capacity(&self) -> usize {
        self.begun.capacity()
    }

    pub fn take(&mut self, socket: &Socket, into: &mut [u8]) -> Result<usize> {
        let want = into.len().min(self.owed);
        let len = if want == 0 { 0 } else { read(socket, &mut into[..want])? };
        self.owed -= len;
        self.in_vain = if len > 0 { 0 } else { self.in_vain.saturating_add(1) };
        Ok(len)
    }

    /// Reads once, into an arena that has room, and reports the packets. True if anything came.
    pub fn receive(
        &mut self,
        socket: &Socket,
        conn: ConnId,
        arena: &mut Arena,
        events: &mut Events,
    ) -> Result<bool> {
        let free = arena.free();
        let limit = if self.peeking { 2 * PEEK } else { free.len() };
        let (free, mut joined) = (&mut free[..limit], None);
        let filled = if self.missing > 0 {
            let at = self.begun.len() - self.missing;
            let mut both = [IoSliceMut::new(&mut self.begun[at..]), IoSliceMut::new(free)];
            let len = moved(readv(&**socket, &mut both))?;
            if len < self.missing {
                self.missing -= len;
                return Ok(len > 0);
            }
            let packet = joined.insert(mem::take(&mut self.begun));
            events.packets.push(Packet::new(conn, &packet[PREFIX..]));
            len - mem::take(&mut self.missing)
        } else {
            let (front, back) = free.split_at_mut(self.begun.len());
            let len = read(socket, back)?;
            if len == 0 {
                return Ok(false);
            }
            front.copy_from_slice(&mem::take(&mut self.begun));
            front.len() + len
        };
        self.peeking &= filled < limit;
        let cut = self.cut(&free[..filled], conn, events);
        arena.used += filled;
        arena.joined.extend(joined);
        cut.map(|()| true)
    }

    fn cut(&mut self, mut bytes: &[u8], conn: ConnId, events: &mut Events) -> Result<()> {
        while let Some((prefix, rest)) = bytes.split_first_chunk() {
            let len = u32::from_le_bytes(*prefix) as usize;
            if !(1..=GATHER).contains(&len) {
                let why =
                    format!("the peer announced a packet of {len} bytes, not of 1 to {GATHER}");
                return Err(Error::new(ErrorKind::Protocol, why));
            }
            self.peeking |= len > PACKET;
            if let Some((packet, rest)) = rest.split_at_checked(len) {
                events.packets.push(Packet::new(conn, packet));
                bytes = rest;
            } else if len > PACKET && rest.len() >= FIRST_PIECE {
                events.packets.push(Packet::new(conn, rest));
                events.notices.push(Notice::More(conn));
                self.owed = len - rest.len();
                return Ok(());
            } else {
                // A short beginning is moved back to the arena; a long one is finished where it is.
                self.missing = if bytes.len() > PEEK { len - rest.len() } else { 0 };
                break;
            }
        }
        self.begun.reserve_exact(bytes.len() + self.missing);
        self.begun.extend_from_slice(bytes);
        self.begun.resize(bytes.len() + self.missing, 0);
        Ok(())
    }
}
