//! Giving up on operations, as a dropped future does, without losing a message.
//!
//! Each message has an age, its place in the order of arrival. One that was matched or claimed and is
//! then given back goes to the oldest posted receive that accepts it, or else back to that place.

use weft_core::{ErrorKind, Memory};

use crate::{
    Claim, Engine, OpId, Selector, Space, Ticket,
    matching::Match,
    op::{State, Taker},
    store::{Payload, Stored},
};

/// The first `len` bytes of `memory`, in memory of just that size.
pub(crate) fn trimmed(memory: Memory, len: usize) -> Memory {
    match memory {
        Memory::Vec(bytes) if bytes.len() == len => bytes.into(),
        other => copied(&other, len),
    }
}

fn copied(memory: &Memory, len: usize) -> Memory {
    let front = |bytes: &[u8]| bytes[..len.min(bytes.len())].to_vec();
    memory.as_slice().map_or_else(|| front(&memory.to_vec()), front).into()
}

impl Engine {
    /// Cancels `id` if that is still possible, and drops its completion and its memory when it ends.
    pub fn abandon(&mut self, id: OpId) {
        self.cancel(id);
        if self.take(id).is_none()
            && let Some(op) = self.ops.get_mut(id)
        {
            op.taker = Taker::Nobody;
        }
    }

    /// Like [`abandon`](Self::abandon) for a receive in `space`. If it has matched a message, a later
    /// receive gets that, or the news that it was truncated.
    pub fn abandon_receive(&mut self, id: OpId, space: Space) {
        let usable = |op: &&mut crate::op::Op| {
            op.age != 0
                && op.error.as_ref().is_none_or(|error| error.kind() == ErrorKind::Truncated)
        };
        let Some(op) = self.ops.get_mut(id).filter(usable) else { return self.abandon(id) };
        let (envelope, age) = (op.envelope, op.age);
        if matches!(op.state, State::Done) {
            op.memory = trimmed(std::mem::take(&mut op.memory), envelope.len);
            self.ops.keep(id);
        } else {
            op.taker = Taker::Direct;
        }
        let stored = Stored { envelope, payload: Payload::Arriving { op: id, eager: false } };
        self.charge(self.index_of(envelope.peer), stored.cost());
        self.restore(stored, space, age);
    }

    /// Undoes the claim of a message in `space`.
    pub fn unclaim(&mut self, mut claim: Claim, space: Space) {
        let Some(stored) = claim.take() else { return };
        self.restore(stored, space, claim.age);
    }

    /// Matches a message again. The budget is already charged for it.
    fn restore(&mut self, stored: Stored, space: Space, age: u64) {
        let (envelope, tag) = (stored.envelope, stored.envelope.label(space));
        let p = self.index_of(envelope.peer);
        if p.is_none() && !self.is_whole(&stored.payload) {
            self.receive_claimed(stored, Memory::Empty, Ticket::IGNORED);
            return;
        }
        self.restored_at = self.ops.next_serial();
        if let Match::Taken(op) = self.match_message(envelope.peer, tag, envelope.len, u64::MAX) {
            self.ops[op].age = age;
            return self.hand_over(op, stored);
        }
        let send = stored.announced();
        let place = self.unmatched.insert(envelope.peer, tag, age, stored);
        self.publish(place, envelope, tag, p.zip(send));
    }

    /// Keeps a finished receive from overtaking an older message that was given back after it had
    /// matched. If there is one, it gives its own back too, and is posted again under a new id.
    #[inline]
    pub fn defer_to_older(&mut self, id: OpId, selector: Selector) -> OpId {
        if id.serial > self.restored_at { id } else { self.receive_older(id, selector) }
    }

    #[cold]
    fn receive_older(&mut self, id: OpId, selector: Selector) -> OpId {
        let older = self.unmatched.find(&selector).map(|place| self.unmatched.age(place));
        if !self.is_done(id) || older.is_none_or(|older| older > self.ops[id].age) {
            return id;
        }
        let op = &mut self.ops[id];
        let ticket = Ticket::from(op.context);
        let own = (!op.allocates).then(|| {
            let copy = copied(&op.memory, op.envelope.len);
            std::mem::replace(&mut op.memory, copy)
        });
        self.abandon_receive(id, selector.space());
        match own {
            Some(memory) => self.post_recv(selector, memory, ticket),
            None => self.post_recv_bytes(selector, ticket),
        }
    }
}
