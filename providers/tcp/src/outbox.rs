//! What waits to be written to one socket: copied bytes, with the caller's own between them.

use std::{collections::VecDeque, io::IoSlice, ptr::NonNull};

use rustix::{
    io::Errno,
    net::{SendAncillaryBuffer, SendFlags, send, sendmsg},
};
use weft_core::Token;

use crate::{PREFIX, socket::Socket};

/// Packets are refused once this many copied bytes, or this many bodies, are waiting.
const MOST_BYTES: usize = 128 << 10;
const MOST_BODIES: usize = 8;
/// Bodies shorter than this make longer writes if they are copied.
pub(crate) const UNCOPIED: usize = MOST_BYTES / MOST_BODIES;
/// The kernel gains little from longer writes than this.
const LONG_WRITE: usize = 256 << 10;
/// How many emptied buffers an endpoint keeps.
const SPARE: usize = 8;

/// The caller's memory, which goes out after the first `at` copied bytes.
struct Body {
    at: usize,
    rest: NonNull<[u8]>,
    /// Without one it is only lent, for the length of the call that sends it.
    token: Option<Token>,
}

// SAFETY: the poster of a gather keeps its bytes valid and unchanged, for whichever thread polls.
unsafe impl Send for Body {}

/// Buffers that all streams share, so that an idle one holds none.
#[derive(Default)]
pub(crate) struct Spares(Vec<Vec<u8>>);

impl Spares {
    pub fn bytes(&self) -> usize {
        self.0.iter().map(Vec::capacity).sum()
    }
}

#[derive(Default)]
pub(crate) struct Outbox {
    /// Only `start..end` waits. The length is kept, so that lent room needs no zeroing.
    bytes: Vec<u8>,
    start: usize,
    end: usize,
    bodies: VecDeque<Body>,
}

impl Outbox {
    pub fn is_empty(&self) -> bool {
        self.start == self.end && self.bodies.is_empty()
    }

    #[inline(always)]
    pub fn is_full(&self) -> bool {
        self.end - self.start >= MOST_BYTES || !self.bodies.is_empty() && self.is_full_of_bodies()
    }

    #[inline(never)]
    fn is_full_of_bodies(&self) -> bool {
        let lent = self.bodies.back().filter(|body| body.token.is_none());
        self.end - self.start + lent.map_or(0, |body| body.rest.len()) >= MOST_BYTES
            || self.bodies.len() >= MOST_BODIES
    }

    #[inline(always)]
    pub fn is_worth_a_write(&self) -> bool {
        self.is_full() || !self.bodies.is_empty() && self.has_long_bodies()
    }

    #[inline(never)]
    fn has_long_bodies(&self) -> bool {
        self.bodies.iter().map(|body| body.rest.len()).sum::<usize>() >= LONG_WRITE
    }

    pub fn capacity(&self) -> usize {
        self.bytes.capacity()
    }

    /// Room for a packet of `len` bytes, to be [`fill`](Self::fill)ed.
    #[inline]
    pub fn room(&mut self, len: usize, spares: &mut Spares) -> &mut [u8] {
        let (prefix, room) = self.space(PREFIX + len, spares).split_at_mut(PREFIX);
        prefix.copy_from_slice(&(len as u32).to_le_bytes());
        room
    }

    /// Adds `head`, as the start of a packet of `len` bytes.
    #[inline]
    pub fn begin(&mut self, head: &[u8], len: usize, spares: &mut Spares) {
        self.append(&(len as u32).to_le_bytes(), spares);
        self.append(head, spares);
    }

    #[inline]
    pub fn append(&mut self, bytes: &[u8], spares: &mut Spares) {
        self.space(bytes.len(), spares).copy_from_slice(bytes);
        self.end += bytes.len();
    }

    #[inline(always)]
    fn space(&mut self, len: usize, spares: &mut Spares) -> &mut [u8] {
        if self.bytes.len() < self.end + len {
            self.grow(len, spares);
        }
        &mut self.bytes[self.end..][..len]
    }

    #[cold]
    fn grow(&mut self, more: usize, spares: &mut Spares) {
        if self.bytes.is_empty() {
            self.bytes = spares.0.pop().unwrap_or_default();
        } else if self.start > 0 {
            self.bytes.copy_within(self.start..self.end, 0);
            self.bodies.iter_mut().for_each(|body| body.at -= self.start);
            (self.start, self.end) = (0, self.end - self.start);
        }
        if self.bytes.len() < self.end + more {
            self.bytes.resize(self.end + more, 0);
        }
    }

    #[inline]
    pub fn fill(&mut self, len: usize) {
        self.end += PREFIX + len;
    }

    /// # Safety
    /// `body` stays valid and unchanged until its token is handed back, or the outbox is dropped.
    /// With no token, [`reclaim`](Self::reclaim) comes before that ends and before the next packet.
    pub unsafe fn attach(&mut self, body: NonNull<[u8]>, token: Option<Token>) {
        self.bodies.push_back(Body { at: self.end, rest: body, token });
    }

    /// Copies what has not been written of a lent body.
    #[inline]
    pub fn reclaim(&mut self, spares: &mut Spares) {
        if let Some(&Body { rest, token: None, .. }) = self.bodies.back() {
            self.bodies.pop_back();
            // SAFETY: it is still lent.
            self.append(unsafe { rest.as_ref() }, spares);
        }
    }

    /// Writes what the socket takes in one call, and hands back the tokens of finished bodies.
    pub fn write(&mut self, socket: &Socket, done: impl FnMut(Token)) -> Result<(), Errno> {
        let written = if self.bodies.is_empty() {
            send(&**socket, &self.bytes[self.start..self.end], SendFlags::NOSIGNAL)
        } else {
            let mut slices = [IoSlice::new(&[]); 2 * MOST_BODIES + 1];
            let mut from = self.start;
            for (pair, body) in slices.chunks_exact_mut(2).zip(&self.bodies) {
                pair[0] = IoSlice::new(&self.bytes[from..body.at]);
                // SAFETY: it has been neither handed back nor reclaimed.
                pair[1] = IoSlice::new(unsafe { body.rest.as_ref() });
                from = body.at;
            }
            let last = 2 * self.bodies.len();
            slices[last] = IoSlice::new(&self.bytes[from..self.end]);
            sendmsg(
                &**socket,
                &slices[..=last],
                &mut SendAncillaryBuffer::default(),
                SendFlags::NOSIGNAL,
            )
        };
        match written {
            Ok(len) => self.advance(len, done),
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(cause) => return Err(cause),
        }
        Ok(())
    }

    fn advance(&mut self, mut len: usize, mut done: impl FnMut(Token)) {
        while let Some(body) = self.bodies.front_mut().filter(|body| body.at <= self.start + len) {
            len -= body.at - self.start;
            self.start = body.at;
            if len < body.rest.len() {
                // SAFETY: `len` is within the body.
                let rest = unsafe { body.rest.cast::<u8>().add(len) };
                body.rest = NonNull::slice_from_raw_parts(rest, body.rest.len() - len);
                return;
            }
            len -= body.rest.len();
            body.token.map(&mut done);
            self.bodies.pop_front();
        }
        self.start += len;
    }

    /// Drops whatever waits, hands back its tokens, and gives up the buffer.
    pub fn clear(&mut self, spares: &mut Spares, done: impl FnMut(Token)) {
        self.bodies.drain(..).filter_map(|body| body.token).for_each(done);
        (self.start, self.end) = (0, 0);
        let bytes = std::mem::take(&mut self.bytes);
        if spares.0.len() < SPARE && !bytes.is_empty() {
            spares.0.push(bytes);
        }
    }
}
