//! The short way for the common case: a whole message whose receive is the next in line.
//!
//! Anything else is left untouched, for the general path in `inbox` and `receive`.

use weft_core::Packet;

use crate::{
    Completion, Engine, Envelope, OpId, PeerId, Selector, Tag,
    credit::OVERHEAD,
    matching::Posted,
    op::{State, Taker},
    rail::Use,
    send::copy_small,
    table::Ops,
    wire::eager,
};

/// What [`Engine::receive_at_once`] came to.
pub enum Polled {
    /// A receive has its message. [`Engine::take_received`] comes next.
    Received(OpId, Envelope),
    /// There is nothing to do.
    Idle,
    /// It takes [`Engine::progress`].
    Other,
}

/// A peer that is between frames, and what it may still spend.
#[derive(Clone, Copy)]
struct Sender {
    id: PeerId,
    credit: usize,
}

impl Sender {
    /// The tag and the body of `packet`, if it is a whole message within the sender's credit.
    ///
    /// # Safety
    /// The provider has not been polled or armed since it reported the packet, and is not while the
    /// body is in use.
    #[inline(always)]
    unsafe fn message<'a>(self, packet: Packet) -> Option<(Tag, &'a [u8])> {
        // SAFETY: the caller's promise.
        let (tag, body) = eager::plain(unsafe { packet.bytes.as_ref() })?;
        if body.len() + OVERHEAD <= self.credit { Some((tag, body)) } else { None }
    }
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

impl Engine {
    /// The next packet of a rail, if it starts a frame on a live connection.
    #[inline(always)]
    fn next_packet(&self, index: usize) -> Option<(Sender, Packet)> {
        let rail = &self.rails[index];
        let packet = *rail.events.packets.get(rail.cursor)?;
        let Use::Live(p) = rail.use_of(packet.conn) else { return None };
        let peer = &*self.peers[p];
        let sender = Sender { id: peer.id, credit: peer.account.granted };
        if peer.inbox.sink.is_none() { Some((sender, packet)) } else { None }
    }

    /// Gives a run of packets from one peer to the oldest posted receives, one each. False if it took none.
    #[inline(always)]
    pub(crate) fn receive_run(&mut self, index: usize) -> bool {
        let Some((mut sender, first)) = self.next_packet(index) else { return false };
        let rail = &mut self.rails[index];
        let (mut count, mut bytes) = (0, 0);
        for &packet in &rail.events.packets[rail.cursor..] {
            if packet.conn != first.conn {
                break;
            }
            // SAFETY: the packet is among the rail's events, and the body is copied at once.
            let Some((tag, body)) = (unsafe { sender.message(packet) }) else { break };
            let tables = (&mut self.posted, &mut self.ops);
            let wanted = |taker| taker != Taker::Nobody;
            let Some(receive) = fill_oldest(tables, sender.id, (tag, body), wanted) else { break };
            let op = &mut self.ops[receive];
            op.envelope = Envelope::new(sender.id, tag, body.len());
            op.age = self.unmatched.next_age();
            if op.taker == Taker::Queue {
                self.ops.enqueue(receive);
            }
            sender.credit -= body.len() + OVERHEAD;
            (count, bytes) = (count + 1, bytes + body.len());
        }
        if count > 0 {
            rail.cursor += count;
            self.delivered = true;
            self.book(sender.id.index(), count, bytes);
        }
        count > 0
    }

    /// Polls up to `patience_ns` for the next packet, and gives it to the oldest posted receive.
    /// The caller has seen that no completion is queued.
    #[inline(always)]
    pub fn receive_at_once(&mut self, patience_ns: u32) -> Polled {
        let Some(index) = self.sole_rail() else { return Polled::Other };
        if !self.rails[index].await_events(patience_ns) {
            return Polled::Idle;
        }
        let Some((sender, packet)) = self.next_packet(index) else { return Polled::Other };
        // SAFETY: as in `receive_run`.
        let Some((tag, body)) = (unsafe { sender.message(packet) }) else { return Polled::Other };
        let (tables, wanted) = ((&mut self.posted, &mut self.ops), |taker| taker == Taker::Queue);
        let Some(receive) = fill_oldest(tables, sender.id, (tag, body), wanted) else {
            return Polled::Other;
        };
        self.rails[index].cursor += 1;
        self.book(sender.id.index(), 1, body.len());
        Polled::Received(receive, Envelope::new(sender.id, tag, body.len()))
    }

    /// The completion of what [`receive_at_once`](Self::receive_at_once) has just received.
    #[inline(always)]
    pub fn take_received(&mut self, receive: OpId, envelope: Envelope) -> Completion {
        Completion { envelope, ..self.ops.vacate(receive) }
    }

    /// Polls up to `patience_ns` for the next packet. Returns its rail, envelope and body if it is a
    /// whole message for `selector` that nothing else has a right to.
    #[inline(always)]
    fn next_in_line(
        &mut self,
        selector: Selector,
        patience_ns: u32,
    ) -> Option<(usize, Envelope, &[u8])> {
        if !self.posted.is_empty()
            || self.probes.is_busy()
            || self.unmatched.find(&selector).is_some()
        {
            return None;
        }
        let index = self.sole_rail()?;
        if !self.rails[index].await_events(patience_ns) {
            return None;
        }
        let (sender, packet) = self.next_packet(index)?;
        // SAFETY: the packet is among the rail's events, and the body borrows the engine.
        let (tag, body) = unsafe { sender.message(packet) }?;
        if selector.matches(sender.id, tag) {
            Some((index, Envelope::new(sender.id, tag, body.len()), body))
        } else {
            None
        }
    }

    /// Describes the next message if `selector` accepts it, and leaves it with its provider, from
    /// where its receive copies it once. `None` says nothing about other messages.
    #[inline(always)]
    pub fn probe_at_once(&mut self, selector: Selector) -> Option<Envelope> {
        Some(self.next_in_line(selector, 1)?.1)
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
        let (index, envelope, body) = self.next_in_line(selector, patience_ns)?;
        copy_small(into.get_mut(..body.len())?, body);
        self.rails[index].cursor += 1;
        self.book(envelope.peer.index(), 1, envelope.len);
        Some(envelope)
    }

    /// Accounts for `count` delivered messages of so many `bytes`, which are within their sender's credit.
    #[inline(always)]
    fn book(&mut self, p: usize, count: usize, bytes: usize) {
        self.counters.messages_received += count as u64;
        self.counters.bytes_copied_in += bytes as u64;
        let peer = &mut *self.peers[p];
        self.pool.spend(&mut peer.account, bytes + count * OVERHEAD);
        let low = peer.account.is_low();
        self.count_frames(p, count, bytes, false);
        if low {
            self.top_up(p);
        }
    }
}
