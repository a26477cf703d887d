use std::{net::IpAddr, os::fd::OwnedFd, ptr::NonNull};

use crate::{Access, CompletionQueue, Error, Reach, RemoteSpan, Result, Span};

/// A connection of one endpoint. Ids are small, like a slab's, and are reused after a close.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ConnId(pub u32);

impl ConnId {
    /// The id as an index.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// The caller's name for an operation, returned in [`Notice::Done`](crate::Notice::Done).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Token(pub u64);

/// What one end of a connection must tell the other. The bytes come from a peer: check them.
#[derive(Debug, Default)]
pub struct Blob {
    /// At most 4 KiB.
    pub bytes: Vec<u8>,
    /// At most eight, and only where the [`Route`] is nearer than the network.
    pub descriptors: Vec<OwnedFd>,
}

/// What is known of the way to a peer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    /// How near the peer is.
    pub reach: Reach,
    /// True at exactly one end. That end offers first and sends the first packet.
    pub leads: bool,
    /// This end's addresses, best first. Loopback if the two share a network namespace.
    pub local: Vec<IpAddr>,
    /// The peer's addresses, best first.
    pub remote: Vec<IpAddr>,
}

/// What became of a gather, read, write or lane receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Posted {
    /// It is complete, and no notice follows.
    Done,
    /// Exactly one [`Notice::Done`](crate::Notice::Done) follows, unless the connection is closed first.
    Pending,
    /// There is no room now. Nothing happened; poll and try again.
    Full,
}

/// Connections to peers, and the ways to send on them. No call waits for a peer.
///
/// The leading end calls [`offer`](Self::offer); the other end calls `offer` and then
/// [`connect`](Self::connect); the leading end calls `connect` and sends the first packet.
/// Packets are never empty. Those of one connection keep their order, however they were sent.
/// A send that meets a broken connection is dropped or refused, and a poll reports the failure.
///
/// # Safety
/// The provider touches a [`Span`] only until its operation is done, its connection is closed or the
/// endpoint is dropped. With [`FENCE`](crate::Capabilities::FENCE), the last two also stop the peer.
pub unsafe trait Endpoint: CompletionQueue {
    /// Creates this end of a connection, and the blob for the other end.
    fn offer(&mut self, route: &Route) -> Result<(ConnId, Blob)>;

    /// Joins `conn` to the end that made `blob`. Sends may be refused until the two have met.
    fn connect(&mut self, conn: ConnId, blob: Blob) -> Result<()>;

    /// Ends `conn` and everything in flight on it. No later event names it, until its id is reused.
    fn close(&mut self, conn: ConnId);

    /// Lends exactly `len` bytes to fill in place, or `None` if there is no room now.
    /// The next call on this endpoint is [`commit`](Self::commit).
    fn reserve(&mut self, conn: ConnId, len: usize) -> Option<&mut [u8]>;

    /// Sends the `len` bytes that were just reserved on `conn` as one packet.
    fn commit(&mut self, conn: ConnId, len: usize);

    /// Sends `head` and `body` as one packet, keeping neither. False if there is no room now.
    fn send(&mut self, conn: ConnId, head: &[u8], body: &[u8]) -> bool {
        let len = head.len() + body.len();
        let Some(room) = self.reserve(conn, len) else { return false };
        let (front, back) = room.split_at_mut(head.len());
        front.copy_from_slice(head);
        back.copy_from_slice(body);
        self.commit(conn, len);
        true
    }

    /// Starts whatever was held back for batching.
    fn flush(&mut self) {}

    /// Sends a copy of `head` (at most 128 bytes) and then `body` itself, as one packet.
    /// On a lane, `head` is empty and `body`, which may be too, is one message.
    ///
    /// # Safety
    /// `body` and its region stay valid, and the bytes unchanged, until the operation ends.
    unsafe fn gather(
        &mut self,
        conn: ConnId,
        head: &[u8],
        body: Span<'_>,
        token: Token,
    ) -> Result<Posted> {
        let _ = (conn, head, body, token);
        Err(Error::lacks("gathered sends"))
    }

    /// Moves what has arrived of the rest of a packet into `into`, and returns how much that was.
    /// It never reads beyond that packet. See [`Notice::More`](crate::Notice::More).
    fn take(&mut self, conn: ConnId, into: &mut [u8]) -> usize {
        let _ = (conn, into);
        0
    }

    /// Names `span` so that the peer on `conn` can read or write it.
    ///
    /// # Safety
    /// `span` and its region stay valid until the peer has said that it is done, or is fenced or gone.
    /// If `access` is only reading, closing `conn` is enough: a read that overlaps the close fails.
    unsafe fn export(
        &mut self,
        conn: ConnId,
        span: Span<'_>,
        access: Access,
    ) -> Result<RemoteSpan> {
        let _ = (conn, span, access);
        Err(Error::lacks("remote access"))
    }

    /// Copies from the peer's memory into `into`. An immediate error leaves the connection usable.
    ///
    /// # Safety
    /// `into` and its region stay valid and otherwise unused until the operation ends.
    unsafe fn read(
        &mut self,
        conn: ConnId,
        into: Span<'_>,
        from: RemoteSpan,
        token: Token,
    ) -> Result<Posted> {
        let _ = (conn, into, from, token);
        Err(Error::lacks("remote reads"))
    }

    /// Copies `from` into the peer's memory. The writes of a connection land in order.
    /// An immediate error leaves the connection usable.
    ///
    /// # Safety
    /// `from` and its region stay valid until the operation ends, and the peer exported all of `into`.
    unsafe fn write(
        &mut self,
        conn: ConnId,
        from: Span<'_>,
        into: RemoteSpan,
        token: Token,
    ) -> Result<Posted> {
        let _ = (conn, from, into, token);
        Err(Error::lacks("remote writes"))
    }

    /// The local address of `len` bytes of a peer's mapped memory, valid until `conn` is closed.
    fn map(&mut self, conn: ConnId, remote: RemoteSpan, len: usize) -> Option<NonNull<u8>> {
        let _ = (conn, remote, len);
        None
    }

    /// Like [`offer`](Self::offer), for a lane: an ordered queue whose receives are the caller's
    /// buffers. It carries only [`gather`](Self::gather)ed messages, each of which waits, holding up
    /// no other connection, until the peer has posted a receive, and is done once it has landed.
    fn offer_lane(&mut self, route: &Route) -> Result<(ConnId, Blob)> {
        let _ = route;
        Err(Error::lacks("lanes"))
    }

    /// Posts `into` as the next receive of a lane. A longer message breaks the lane.
    ///
    /// # Safety
    /// `into` and its region stay valid and otherwise unused until the operation ends.
    unsafe fn receive(&mut self, lane: ConnId, into: Span<'_>, token: Token) -> Result<Posted> {
        let _ = (lane, into, token);
        Err(Error::lacks("lanes"))
    }

    /// Stops a lane, broken or not. Each of its pending operations is then reported as done, with no
    /// help from the peer: with success if a receive's message had landed, else possibly with an error.
    fn halt(&mut self, lane: ConnId) {
        let _ = lane;
    }

    /// Reports each of the provider's counters and gauges by name. `receive_buffer_bytes` is the
    /// memory that the endpoint holds for arriving packets.
    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        let _ = report;
    }
}
