//! The short way for the common case: a whole message whose receive is the next in line.
//!
//! Anything else is left untouched, for the general path in `inbox` and `receive`.

use std::ptr::NonNull;

use crate::{
    Engine, Envelope, Selector,
    credit::OVERHEAD,
    op::{State, Taker},
    rail::Use,
    send::copy_small,
    wire::eager,
};

impl Engine {
    /// Gives a run of packets from `p` to the oldest posted receives, one each. False if it took none.
    #[inline(always)]
    pub(crate) fn receive_run(&mut self, index: usize, p: usize) -> bool {
        let (rail, peer) = (&mut self.rails[index], &*self.peers[p]);
        let packets = &rail.events.packets[rail.cursor..];
        let Some(conn) =
            packets.first().map(|first| first.conn).filter(|_| peer.inbox.sink.is_none())
        else {
            return false;
        };
        let (id, credit) = (peer.id, peer.account.granted);
        let (mut count, mut cost) = (0, 0);
        for packet in packets {
            // SAFETY: the provider has not been polled or armed since it reported the packet.
            let Some((tag, body)) = eager::plain(unsafe { packet.bytes.as_ref() }) else { break };
            let Some(receive) = self.posted.next_for(id, tag) else { break };
            let op = &mut self.ops[receive];
            let dropped = op.taker == Taker::Nobody;
            let Some(room) = op.memory.as_mut_slice().and_then(|room| room.get_mut(..body.len()))
            else {
                break;
            };
            if packet.conn != conn || cost + body.len() + OVERHEAD > credit || dropped {
                break;
            }
            copy_small(room, body);
            (op.envelope, op.age) = (Envelope::new(id, tag, body.len()), self.unmatched.next_age());
            // A receive that is still posted has no pins, rank or registrations to settle.
            op.state = State::Done;
            if op.taker == Taker::Queue {
                self.ops.enqueue(receive);
            }
            self.posted.pop();
            (count, cost) = (count + 1, cost + body.len() + OVERHEAD);
        }
        rail.cursor += count;
        if count > 0 {
            self.delivered = true;
            self.book(p, count, cost);
        }
        count > 0
    }

    /// Polls up to `patience_ns` for the next packet. Returns its rail, envelope and body if it is a
    /// whole message for `selector` that nothing else has a right to.
    #[inline(always)]
    fn next_in_line(
        &mut self,
        selector: Selector,
        patience_ns: u32,
    ) -> Option<(usize, Envelope, NonNull<[u8]>)> {
        if !self.posted.is_empty()
            || self.probes.is_busy()
            || self.unmatched.find(&selector).is_some()
        {
            return None;
        }
        let index = self.await_events(patience_ns)?;
        let rail = &self.rails[index];
        let packet = rail.events.packets.get(rail.cursor)?;
        let Use::Live(p) = rail.use_of(packet.conn) else { return None };
        // SAFETY: as in `receive_run`.
        let (tag, body) = eager::plain(unsafe { packet.bytes.as_ref() })?;
        let peer = &*self.peers[p];
        let due = peer.inbox.sink.is_none() && body.len() + OVERHEAD <= peer.account.granted;
        if due && selector.matches(peer.id, tag) {
            Some((index, Envelope::new(peer.id, tag, body.len()), body.into()))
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
        // SAFETY: as in `receive_run`.
        copy_small(into.get_mut(..envelope.len)?, unsafe { body.as_ref() });
        self.rails[index].cursor += 1;
        self.book(envelope.peer.index(), 1, envelope.len + OVERHEAD);
        Some(envelope)
    }

    /// Accounts for `count` delivered messages, whose `cost` is within their sender's credit.
    #[inline(always)]
    fn book(&mut self, p: usize, count: usize, cost: usize) {
        let bytes = cost - count * OVERHEAD;
        self.counters.messages_received += count as u64;
        self.counters.bytes_copied_in += bytes as u64;
        let _within_credit = self.spend(p, cost);
        self.count_frames(p, count, bytes, false);
        self.refill(p);
    }
}
