//! The short way for the common case: a whole message whose receive is the next in line.
//!
//! Anything else is left untouched, for the general path in `inbox` and `receive`. The helpers
//! borrow the engine's parts one by one, so that each is looked up once for a message.

use slab::Slab;
use weft_core::Packet;

use crate::{
    Completion, Engine, Envelope, OpId, PeerId, Selector, Tag,
    credit::{OVERHEAD, Pool},
    matching::Posted,
    op::{State, Taker},
    peer::Peer,
    rail::{Rail, Use},
    send::copy_small,
    stats::Counters,
    table::Ops,
    wire::eager,
};

/// What [`Engine::receive_at_once`] came to.
pub enum Polled {
    /// A receive has its message. [`Engine::take_polled`] comes next.
    Received(OpId, Envelope),
    /// There is nothing to do.
    Idle,
    /// A completion is queued, or it takes [`Engine::progress`].
    Other,
}

/// The next packet of `rail` and its sender, if it starts a frame on a live connection.
#[inline(always)]
fn next_packet<'a>(rail: &Rail, peers: &'a mut Slab<Box<Peer>>) -> Option<(&'a mut Peer, Packet)> {
    let packet = *rail.events.packets.get(rail.cursor)?;
    let Use::Live(p) = rail.use_of(packet.conn) else { return None };
    let peer = &mut **peers.get_mut(p)?;
    if peer.inbox.sink.is_none() { Some((peer, packet)) } else { None }
}

/// The tag and the body of `packet`, if it is a whole message within `credit`.
///
/// # Safety
/// It is among its rail's events, and the provider is not called while the body is in use.
#[inline(always)]
unsafe fn message<'a>(packet: Packet, credit: usize) -> Option<(Tag, &'a [u8])> {
    // SAFETY: the caller's promise.
    let (tag, body) = eager::plain(unsafe { packet.bytes.as_ref() })?;
    if body.len() + OVERHEAD <= credit { Some((tag, body)) } else { None }
}

/// Copies a message to the oldest posted receive and unposts that, if it suits and `wanted` agrees.
#[inline(always)]
fn fill_oldest(
    (posted, ops): (&mut Posted, &mut Ops),
    from: PeerId,
    (tag, body): (Tag, &[u8]),
    wanted: impl Fn(Taker) -> bool,
) -> Option<OpId> {
    let receive = posted.next_for(from, tag)?;
    let op = &mut ops[receive];
    if !wanted(op.taker) {
        return None;
    }
    // A receive that is still posted has no pins, rank or registrations to settle.
    let room = op.memory.as_mut_slice()?.get_mut(..body.len())?;
    op.state = State::Done;
    posted.pop();
    copy_small(room, body);
    Some(receive)
}

/// Accounts for `count` delivered messages of so many `bytes`, which are within their sender's
/// credit. True if [`Engine::answer_sender`] must follow.
#[inline(always)]
#[must_use]
fn book(
    (pool, counters): (&mut Pool, &mut Counters),
    peer: &mut Peer,
    count: usize,
    bytes: usize,
) -> bool {
    counters.messages_received += count as u64;
    counters.bytes_copied_in += bytes as u64;
    pool.spend(&mut peer.account, bytes + count * OVERHEAD);
    peer.count_frames(count, bytes, false) || peer.account.is_low()
}

impl Engine {
    /// Gives a run of packets from one peer to the oldest posted receives, one each. False if it took none.
    #[inline(always)]
    pub(crate) fn receive_run(&mut self, index: usize) -> bool {
        let rail = &mut self.rails[index];
        let Some((peer, first)) = next_packet(rail, &mut self.peers) else { return false };
        let (id, mut credit, mut count, mut bytes) = (peer.id, peer.account.granted, 0, 0);
        for &packet in &rail.events.packets[rail.cursor..] {
            if packet.conn != first.conn {
                break;
            }
            // SAFETY: the packet is among the rail's events, and the body is copied at once.
            let Some((tag, body)) = (unsafe { message(packet, credit) }) else { break };
            let (tables, wanted) = ((&mut self.posted, &mut self.ops), |by| by != Taker::Nobody);
            let Some(receive) = fill_oldest(tables, id, (tag, body), wanted) else { break };
            let op = &mut self.ops[receive];
            (op.envelope, op.age) = (Envelope::new(id, tag, body.len()), self.unmatched.next_age());
            if op.taker == Taker::Queue {
                self.ops.enqueue(receive);
            }
            credit -= body.len() + OVERHEAD;
            (count, bytes) = (count + 1, bytes + body.len());
        }
        if count > 0 {
            rail.cursor += count;
            self.delivered = true;
            if book((&mut self.pool, &mut self.counters), peer, count, bytes) {
                self.answer_sender(id);
            }
        }
        count > 0
    }

    /// Polls up to `patience_ns` for the next packet, and gives it to the oldest posted receive.
    #[inline(always)]
    pub fn receive_at_once(&mut self, patience_ns: u32) -> Polled {
        if self.ops.has_queued() || self.is_behind() {
            return Polled::Other;
        }
        let rail = &mut self.rails[self.turns.favourite];
        match rail.await_events(patience_ns, &mut self.turns.lead) {
            Some(true) => {}
            Some(false) => return Polled::Idle,
            None => return Polled::Other,
        }
        let Some((peer, packet)) = next_packet(rail, &mut self.peers) else { return Polled::Other };
        // SAFETY: as in `receive_run`.
        let Some((tag, body)) = (unsafe { message(packet, peer.account.granted) }) else {
            return Polled::Other;
        };
        let envelope = Envelope::new(peer.id, tag, body.len());
        let (tables, wanted) = ((&mut self.posted, &mut self.ops), |by| by == Taker::Queue);
        let Some(receive) = fill_oldest(tables, peer.id, (tag, body), wanted) else {
            return Polled::Other;
        };
        rail.cursor += 1;
        if book((&mut self.pool, &mut self.counters), peer, 1, envelope.len) {
            self.answer_sender(envelope.peer);
        }
        Polled::Received(receive, envelope)
    }

    /// The completion that [`receive_at_once`](Self::receive_at_once) has just come to, or else the
    /// next in the queue. Built in one place, it is not copied on its way to the caller.
    #[inline(always)]
    pub fn take_polled(&mut self, polled: Polled) -> Option<Completion> {
        let (id, envelope) = match polled {
            Polled::Received(id, envelope) => (id, envelope),
            Polled::Idle => return None,
            Polled::Other => self.ops.dequeue()?,
        };
        Some(self.ops.vacate(id, envelope))
    }

    /// Polls up to `patience_ns` for the next packet. If it is a whole message for `selector` that
    /// nothing else has a right to, it shows `take` the body, and is consumed if that says so.
    #[inline(always)]
    fn next_in_line(
        &mut self,
        selector: Selector,
        patience_ns: u32,
        take: impl FnOnce(&[u8]) -> Option<bool>,
    ) -> Option<Envelope> {
        if !self.posted.is_empty()
            || self.probes.is_busy()
            || self.is_behind()
            || self.unmatched.find(&selector).is_some()
        {
            return None;
        }
        let rail = &mut self.rails[self.turns.favourite];
        if !rail.await_events(patience_ns, &mut self.turns.lead)? {
            return None;
        }
        let (peer, packet) = next_packet(rail, &mut self.peers)?;
        // SAFETY: as in `receive_run`.
        let (tag, body) = unsafe { message(packet, peer.account.granted) }?;
        if !selector.matches(peer.id, tag) {
            return None;
        }
        let envelope = Envelope::new(peer.id, tag, body.len());
        if take(body)? {
            rail.cursor += 1;
            if book((&mut self.pool, &mut self.counters), peer, 1, envelope.len) {
                self.answer_sender(envelope.peer);
            }
        }
        Some(envelope)
    }

    /// Describes the next message if `selector` accepts it, and leaves it with its provider, from
    /// where its receive copies it once. `None` says nothing about other messages.
    #[inline(always)]
    pub fn probe_at_once(&mut self, selector: Selector) -> Option<Envelope> {
        self.next_in_line(selector, 1, |_| Some(false))
    }

    /// Polls up to `patience_ns` for the next message, and receives it straight into `into` if
    /// `selector` accepts it and it fits. Otherwise it does nothing.
    #[inline(always)]
    pub fn recv_at_once(
        &mut self,
        selector: Selector,
        into: &mut [u8],
        patience_ns: u32,
    ) -> Option<Envelope> {
        self.next_in_line(selector, patience_ns, |body| {
            copy_small(into.get_mut(..body.len())?, body);
            Some(true)
        })
    }

    /// Sees to the acknowledgement and the credit that a sender is due.
    #[cold]
    #[inline(never)]
    fn answer_sender(&mut self, id: PeerId) {
        self.schedule_ack(id.index());
        self.refill(id.index());
    }
}
