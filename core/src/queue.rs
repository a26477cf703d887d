use std::{os::fd::BorrowedFd, ptr::NonNull, time::Instant};

use crate::{ConnId, Error, Result, Token};

/// A packet that arrived, still in the provider's own memory.
#[derive(Clone, Copy, Debug)]
pub struct Packet {
    /// The connection that it came on.
    pub conn: ConnId,
    /// Its bytes, readable until the next `poll` or `arm`, or until `conn` is closed.
    pub bytes: NonNull<[u8]>,
}

// SAFETY: a packet is only an address; reading through it takes an `unsafe` block of its own.
unsafe impl Send for Packet {}

impl Packet {
    /// A packet of `bytes` on `conn`.
    #[inline]
    pub fn new(conn: ConnId, bytes: &[u8]) -> Self {
        Self { conn, bytes: bytes.into() }
    }
}

/// Anything that a poll reports other than a packet.
#[derive(Debug)]
pub enum Notice {
    /// A gather, read, write or lane receive that was [`Pending`](crate::Posted::Pending) ended, and
    /// the provider no longer touches its memory. A write's bytes are in the peer's memory.
    Done {
        /// Its connection.
        conn: ConnId,
        /// The token that it was posted with.
        token: Token,
        /// The length of the message for a lane's receive; any number otherwise.
        result: Result<usize>,
    },
    /// The last [`Packet`] on this connection was only the first piece, of 256 bytes or more, and
    /// more may be ready for [`Endpoint::take`](crate::Endpoint::take). Repeats while that holds.
    /// Nothing else arrives on the connection until the rest has been taken.
    More(ConnId),
    /// The connection is broken: it carries no more packets, and the caller should close it.
    Failed(ConnId, Error),
}

/// What one poll found. The packets happened before the notices.
#[derive(Debug, Default)]
pub struct Events {
    /// Packets, in order of arrival.
    pub packets: Vec<Packet>,
    /// Everything else, in order.
    pub notices: Vec<Notice>,
}

/// The side of an [`Endpoint`](crate::Endpoint) that reports what happened. No call blocks.
///
/// # Safety
/// Each [`Packet`] is readable for as long as it says, whatever is sent meanwhile, and
/// [`Notice::Done`] is never reported while the memory is still in use.
pub unsafe trait CompletionQueue: Send + 'static {
    /// Flushes, takes back the packets of the last poll, and appends a bounded batch to `events`.
    fn poll(&mut self, events: &mut Events);

    /// Flushes and prepares to sleep. Returns false if a poll or a refused send should be tried first.
    ///
    /// After true, [`wait_fd`](Self::wait_fd) is quiet until a poll would report something, a
    /// refused operation could be accepted, or the provider needs a poll or a service call.
    fn arm(&mut self) -> bool;

    /// The descriptor to sleep on after [`arm`](Self::arm). It never changes, and can join an epoll set.
    fn wait_fd(&self) -> BorrowedFd<'_>;

    /// Does the slow chores: timers, device events, trimming. Returns when it is next needed, if ever.
    ///
    /// It is called about once a millisecond while the endpoint is in use, after each sleep, and
    /// before each [`arm`](Self::arm).
    fn service(&mut self, now: Instant) -> Option<Instant> {
        let _ = now;
        None
    }
}
