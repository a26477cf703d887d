//! The frames that go to one peer: queued, cut into packets, and acknowledged.

use std::{collections::VecDeque, ptr::NonNull};

use bytes::Bytes;
use weft_core::{Capabilities, Posted, Span};

use crate::{
    Engine, OpId,
    engine::{Checked, Violation},
    flight::Flight,
    replay::Log,
    wire::{Frame, Head, eager},
};

pub(crate) enum Body {
    Owned(Bytes),
    /// An operation's memory, pinned until it has been sent, and copied into the log.
    Lent(OpId, NonNull<[u8]>),
    /// An operation's memory, pinned until the provider and the log are done with it, and so never copied.
    Held(OpId, NonNull<[u8]>),
    /// The caller's memory, which is queued only for the length of that call.
    Passing(NonNull<[u8]>),
}

// SAFETY: the pointers lead into `Memory`, which is `Send` and moves with the engine.
unsafe impl Send for Body {}

impl Default for Body {
    fn default() -> Self {
        Self::Owned(Bytes::new())
    }
}

impl Body {
    pub fn copy_of(bytes: &[u8]) -> Self {
        Self::Owned(Bytes::copy_from_slice(bytes))
    }

    pub fn as_slice(&self) -> &[u8] {
        match self {
            Self::Owned(bytes) => bytes,
            // SAFETY: the operation is pinned, or the caller's call has not returned.
            Self::Lent(_, range) | Self::Held(_, range) | Self::Passing(range) => unsafe {
                range.as_ref()
            },
        }
    }

    pub fn owned(&self) -> usize {
        if let Self::Owned(bytes) = self { bytes.len() } else { 0 }
    }

    fn op(&self) -> Option<OpId> {
        if let Self::Lent(op, _) | Self::Held(op, _) = self { Some(*op) } else { None }
    }
}

pub(crate) struct Queued {
    pub head: Head,
    pub body: Body,
}

#[derive(Default)]
pub(crate) struct Outbox {
    /// Frames that have not wholly left.
    pub queue: VecDeque<Queued>,
    /// How much of the first one's body has left, once its head has.
    partial: Option<usize>,
    /// How many frames have wholly left.
    pub sent: u64,
    pub acked: u64,
    /// The numbers of the latest run of incidental frames.
    incidental: std::ops::Range<u64>,
    /// Confirmed sends, each pinned until so many frames are acknowledged.
    confirming: VecDeque<(u64, OpId)>,
    /// Present while the peer is resilient.
    pub log: Option<Log>,
}

impl Outbox {
    fn numbered(&self) -> u64 {
        self.sent + self.queue.len() as u64
    }

    /// How many frames must be acknowledged for all that matters to have been delivered.
    pub fn owed(&self) -> u64 {
        if self.incidental.end == self.numbered() { self.incidental.start } else { self.numbered() }
    }

    /// Whether a new frame would be the next to leave.
    #[inline]
    pub fn is_clear(&self) -> bool {
        self.queue.is_empty() && !self.log.as_ref().is_some_and(Log::is_full)
    }

    /// Whether a frame waits to leave, or keeps its body until it is acknowledged.
    pub fn is_pipelined(&self) -> bool {
        !self.queue.is_empty() || self.log.as_ref().is_some_and(Log::keeps_bodies)
    }

    pub fn replay_bytes(&self) -> usize {
        self.log.as_ref().map_or(0, Log::size)
    }
}

/// Why a peer's traffic stopped moving.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Halt {
    /// There is no more, or the rest waits for a frame from the peer.
    Idle,
    /// The provider has no room.
    Full,
    /// It has had its share of this poll.
    Yield,
}

/// How much of `len` bytes goes into a packet with `room`. Large copies are cut between pages, which
/// keeps the source and the target of the next one aligned alike.
fn cut(len: usize, room: usize) -> usize {
    const PAGE: usize = 4096;
    if len <= room {
        len
    } else if room >= 8 * PAGE {
        room - room % PAGE
    } else {
        room
    }
}

impl Engine {
    /// Sends a control frame, at once if nothing is ahead of it.
    pub(crate) fn tell(&mut self, p: usize, frame: Frame) {
        self.tell_with(p, frame, Bytes::new());
    }

    pub(crate) fn tell_with(&mut self, p: usize, frame: Frame, body: Bytes) {
        self.counters.control_frames += 1;
        let outbox = &mut self.peers[p].outbox;
        if frame.is_incidental() {
            outbox.incidental = outbox.owed()..outbox.numbered() + 1;
        }
        self.enqueue(p, &frame, Body::Owned(body));
    }

    /// Queues a frame, pins its body, and sends what can be sent.
    pub(crate) fn enqueue(&mut self, p: usize, frame: &Frame, body: Body) {
        self.enqueue_last(p, frame, body, None);
    }

    /// As [`enqueue`](Self::enqueue), for a frame that may hold the last bytes of a `send`.
    pub(crate) fn enqueue_last(&mut self, p: usize, frame: &Frame, body: Body, send: Option<OpId>) {
        let outbox = &mut self.peers[p].outbox;
        let confirmed = send.filter(|send| self.ops[*send].confirmed);
        if let Some(send) = confirmed {
            self.ops[send].pins += 1;
            outbox.confirming.push_back((outbox.numbered() + 1, send));
        }
        let last = send.is_some() || !matches!(frame, Frame::Data { .. } | Frame::Announce { .. });
        let held = matches!(body, Body::Held(..)) && outbox.log.is_some();
        let awaited = confirmed.is_some() || held && last;
        let head =
            Head::new(frame, body.as_slice().len(), awaited || matches!(frame, Frame::Ping {}));
        if let Some(op) = body.op() {
            self.ops[op].pins += 1;
        }
        outbox.queue.push_back(Queued { head, body });
        if outbox.queue.len() > 1 || self.drain(p) != Halt::Idle {
            self.stir(p);
        }
    }

    /// Moves queued frames into the provider.
    pub(crate) fn drain(&mut self, p: usize) -> Halt {
        loop {
            let peer = &mut *self.peers[p];
            let Some(path) = peer.path.filter(|_| peer.packet > 0) else { return Halt::Idle };
            let outbox = &mut peer.outbox;
            let (inbox, starts) = (&mut peer.inbox, outbox.partial.is_none());
            let ack = Frame::Ack { frames: inbox.frames };
            let stalled = starts && outbox.log.as_ref().is_some_and(Log::is_full);
            let Some(frame) = outbox.queue.front().filter(|_| !stalled) else {
                if inbox.ack_due {
                    if !self.rails[path.rail].signal(path.conn, ack) {
                        return Halt::Full;
                    }
                    inbox.acknowledged();
                }
                return Halt::Idle;
            };
            self.turns.note_send(path.rail);
            // An acknowledgement rides for nothing, except that it takes a message off the short way.
            let free = || inbox.is_owing() && eager::space(frame.head.as_slice()).is_none();
            let carrier = (starts && (inbox.ack_due || free())).then(|| frame.head.behind(&ack));
            let head =
                if starts { carrier.as_ref().unwrap_or(&frame.head).as_slice() } else { &[] };
            let start = outbox.partial.unwrap_or(0);
            let rest = &frame.body.as_slice()[start..];
            let rail = &mut self.rails[path.rail];

            let mut gathered = None;
            if rail.has(Capabilities::GATHER) && rest.len() > rail.offered.policies.inline_limit {
                let long = head.len() + rest.len() > peer.packet;
                let (op, bytes) = match &frame.body {
                    Body::Held(op, _) => (Some(*op), None),
                    // In one piece, it is copied into no packet at either end.
                    Body::Lent(op, _) if long && rail.has(Capabilities::PIECES) => {
                        (Some(*op), None)
                    }
                    Body::Owned(bytes) if long => (None, Some(bytes.clone())),
                    _ => (None, None),
                };
                let region =
                    op.and_then(|op| self.ops[op].lease(path.rail)).map(|lease| lease.region());
                let usable = region.is_some() || !rail.has(Capabilities::REGISTRATION);
                if usable && (op.is_some() || bytes.is_some()) {
                    let pieces = rail.has(Capabilities::PIECES);
                    let most =
                        rail.info.limits.gather.min(if pieces { usize::MAX } else { peer.packet });
                    let range = NonNull::from(&rest[..rest.len().min(most - head.len())]);
                    let token = self.flights.token();
                    // SAFETY: the flight pins the operation, with its lease, or keeps the bytes.
                    match unsafe {
                        rail.endpoint().gather(path.conn, head, Span { range, region }, token)
                    } {
                        Ok(Posted::Full) => return Halt::Full,
                        Ok(Posted::Done) => gathered = Some((range.len(), None)),
                        Ok(Posted::Pending) => gathered = Some((range.len(), Some((op, bytes)))),
                        Err(_) => {}
                    }
                }
            }
            let (len, pending) = match gathered {
                Some(gathered) => {
                    self.counters.bytes_gathered += gathered.0 as u64;
                    gathered
                }
                None => {
                    let len = cut(rest.len(), peer.packet - head.len());
                    if !rail.endpoint().send(path.conn, head, &rest[..len]) {
                        return Halt::Full;
                    }
                    self.counters.bytes_copied_out += len as u64;
                    (len, None)
                }
            };
            if carrier.is_some() {
                inbox.acknowledged();
            }
            outbox.partial = (len < rest.len()).then_some(start + len);
            let whole = outbox.partial.is_none();
            if let Some((op, bytes)) = pending {
                op.inspect(|op| self.ops[*op].pins += 1);
                self.flights.push(path.rail, path.conn, Flight::Gather(op, bytes));
            }
            if whole {
                self.retire_front(p);
            }
        }
    }

    /// Moves the frame that has just left from the queue to the log.
    fn retire_front(&mut self, p: usize) {
        let outbox = &mut self.peers[p].outbox;
        let Some(Queued { head, body }) = outbox.queue.pop_front() else { return };
        outbox.sent += 1;
        match (&mut outbox.log, &body) {
            (Some(log), Body::Held(..)) => return log.keep(head.as_slice(), body),
            (Some(log), Body::Owned(bytes)) if !bytes.is_empty() => {
                return log.keep(head.as_slice(), body);
            }
            (Some(log), _) => log.copy(head.as_slice(), body.as_slice()),
            (None, _) => {}
        }
        if let Some(op) = body.op() {
            self.unpin(op);
        }
    }

    /// The peer has `frames` whole frames.
    pub(crate) fn acknowledge(&mut self, p: usize, frames: u64) -> Checked {
        let outbox = &mut self.peers[p].outbox;
        if frames > outbox.sent {
            return Err(Violation("acknowledged frames that were never sent"));
        }
        let fresh = frames.saturating_sub(outbox.acked);
        outbox.acked += fresh;
        let mut released = Vec::new();
        if let Some(log) = &mut outbox.log {
            log.release(fresh as usize, |body| released.extend(body.op()));
        }
        let confirmed = outbox.confirming.partition_point(|(needed, _)| *needed <= outbox.acked);
        self.delivered |= confirmed > 0;
        released.extend(outbox.confirming.drain(..confirmed).map(|(_, send)| send));
        released.into_iter().for_each(|op| self.unpin(op));
        self.advance_flushes(p);
        self.watch(p);
        self.stir(p);
        Ok(())
    }

    /// Makes the next packet continue from where the peer says that it is.
    pub(crate) fn rewind(&mut self, p: usize, frames: u64, partial: Option<usize>) -> Checked {
        let outbox = &self.peers[p].outbox;
        if frames < outbox.acked || outbox.log.is_none() && frames != outbox.sent {
            return Err(Violation("resumed from a frame that is no longer kept"));
        }
        self.acknowledge(p, frames)?;
        let outbox = &mut self.peers[p].outbox;
        let again = outbox.log.as_mut().map(Log::rewind).unwrap_or_default();
        self.counters.replayed_frames += again.len() as u64;
        again.into_iter().rev().for_each(|frame| outbox.queue.push_front(frame));
        outbox.sent = frames;
        let len = outbox.queue.front().map_or(0, |frame| frame.body.as_slice().len());
        if partial.is_some_and(|partial| partial >= len) {
            return Err(Violation("resumed beyond the end of a frame"));
        }
        outbox.partial = partial;
        Ok(())
    }
}
