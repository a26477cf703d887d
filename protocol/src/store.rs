//! Messages that came before their receives, and what they cost the budget.

use std::time::{Duration, Instant};

use weft_core::{Memory, Result, zeroed};

use crate::{
    Engine, Envelope, OpId, Selector, Tag, Ticket,
    credit::OVERHEAD,
    op::{State, Taker},
    send::copy_small,
    wire::Exported,
};

/// An announced message that stays unmatched for this long is pulled into the budget, so that two
/// peers that each send before they receive do not wait for each other.
const ABSORB_AFTER: Duration = Duration::from_millis(10);
const INLINE: usize = 32;

pub(crate) enum Payload {
    Inline([u8; INLINE]),
    Heap(Vec<u8>),
    /// One of the engine's own receives has it, or soon will.
    Arriving {
        op: OpId,
        eager: bool,
    },
    /// The sender has it.
    Announced {
        send: OpId,
        source: Option<Exported>,
    },
}

impl Payload {
    /// Whether a receive that allocates needs memory for it, rather than taking over its own.
    pub fn is_copied(&self) -> bool {
        matches!(self, Self::Inline(_) | Self::Announced { .. })
    }
}

pub(crate) struct Stored {
    pub envelope: Envelope,
    pub payload: Payload,
}

impl Stored {
    /// Its send, if the sender still has it.
    pub fn announced(&self) -> Option<OpId> {
        if let Payload::Announced { send, .. } = self.payload { Some(send) } else { None }
    }

    pub fn cost(&self) -> usize {
        OVERHEAD
            + if matches!(self.payload, Payload::Announced { .. }) { 0 } else { self.envelope.len }
    }
}

impl Engine {
    #[inline(never)]
    pub(crate) fn store_copy(&mut self, p: usize, tag: Tag, body: &[u8]) {
        if self.catches(self.peers[p].id, tag, body) {
            return;
        }
        self.counters.bytes_copied_in += body.len() as u64;
        let mut inline = [0; INLINE];
        let payload = match inline.get_mut(..body.len()) {
            Some(room) => {
                copy_small(room, body);
                Payload::Inline(inline)
            }
            None => Payload::Heap(body.to_vec()),
        };
        self.store(p, tag, body.len(), payload);
    }

    #[inline]
    pub(crate) fn store(&mut self, p: usize, tag: Tag, len: usize, payload: Payload) -> u32 {
        let envelope = Envelope::new(self.peers[p].id, tag, len);
        let stored = Stored { envelope, payload };
        let announced = stored.announced().map(|send| (p, send));
        self.charge(Some(p), stored.cost());
        let place = self.unmatched.push(envelope.peer, tag, stored);
        self.publish(place, envelope, tag, announced);
        place
    }

    /// Tells whatever waits for a message that one is now at `place`.
    #[inline]
    pub(crate) fn publish(
        &mut self,
        place: u32,
        envelope: Envelope,
        tag: Tag,
        announced: Option<(usize, OpId)>,
    ) {
        self.miss(envelope.peer, tag);
        if let Some((p, send)) = announced {
            self.peers[p].announced.insert(send, (place, self.now));
            self.watch(p);
        }
        self.news = true;
        if self.probes.await_messages() {
            self.answer_probes(envelope, tag);
        }
    }

    /// Takes a message out of the matcher. It still counts against the budget.
    #[inline]
    pub(crate) fn unstore(&mut self, place: u32) -> Stored {
        let stored = self.unmatched.remove(place);
        if let Payload::Announced { send, .. } = stored.payload
            && let Some(p) = self.index_of(stored.envelope.peer)
        {
            self.peers[p].announced.remove(&send);
        }
        stored
    }

    #[inline(never)]
    pub(crate) fn receive_stored(&mut self, op: OpId, place: u32) {
        let Stored { envelope, payload } = self.unmatched.get_mut(place);
        let (envelope, filled) = (*envelope, payload.is_copied());
        if self.accept(op, envelope, filled) {
            self.ops[op].age = self.unmatched.age(place);
            let stored = self.unstore(place);
            self.hand_over(op, stored);
        }
    }

    /// Receives the first stored message that `selector` accepts into `into`, if all of it is in one
    /// piece and fits. Otherwise it does nothing.
    pub fn recv_stored(&mut self, selector: Selector, into: &mut [u8]) -> Option<Envelope> {
        let place = self.unmatched.find(&selector)?;
        let stored @ &Stored { envelope, .. } = self.unmatched.get(place);
        let bytes = match &stored.payload {
            Payload::Inline(bytes) => &bytes[..envelope.len],
            Payload::Heap(bytes) => bytes,
            _ => return None,
        };
        copy_small(into.get_mut(..envelope.len)?, bytes);
        self.counters.messages_received += 1;
        self.counters.bytes_copied_in += envelope.len as u64;
        let cost = stored.cost();
        self.unmatched.remove(place);
        self.discharge(self.index_of(envelope.peer), cost);
        Some(envelope)
    }

    /// Gives a stored message to a receive that has accepted its envelope.
    #[inline]
    pub(crate) fn hand_over(&mut self, id: OpId, stored: Stored) {
        let Envelope { peer, len, .. } = stored.envelope;
        let (p, cost) = (self.index_of(peer), stored.cost());
        match (stored.payload, p) {
            (Payload::Inline(bytes), _) => {
                self.fill(id, &bytes[..len]);
                self.deliver(id);
            }
            (Payload::Heap(bytes), _) => {
                if self.ops[id].allocates {
                    self.ops[id].memory = bytes.into();
                } else {
                    self.fill(id, &bytes);
                }
                self.deliver(id);
            }
            (Payload::Arriving { op, eager }, _) => self.take_over(id, op, p.filter(|_| eager)),
            (Payload::Announced { send, source }, Some(p)) => {
                self.begin_rendezvous(p, id, send, source, 0)
            }
            (Payload::Announced { .. }, None) => {
                let lost = self.check_peer(peer).expect_err("it has no index");
                self.fail(id, lost);
            }
        }
        self.discharge(p, cost);
    }

    /// Hands what `arriving` has, or will have, to `id`. `streaming` is the peer whose open frame feeds it.
    #[inline(never)]
    fn take_over(&mut self, id: OpId, arriving: OpId, streaming: Option<usize>) {
        if let Some(done) = self.take(arriving) {
            return self.forward(done, id);
        }
        self.ops[arriving].taker = Taker::Nobody;
        // `try_recv_bytes` may have been waiting for it, and the message behind it may be whole.
        self.news = true;
        let Some(p) = streaming.filter(|_| !self.ops[id].allocates) else {
            self.ops[arriving].rare.get_or_insert_default().forward = Some(id);
            return;
        };
        // The rest of the message can go straight to the receive.
        let target = self.expect_body(id);
        let sink =
            self.peers[p].inbox.sink.as_mut().expect("an eager message in arrival has a sink");
        let (so_far, done) = (std::mem::take(&mut self.ops[arriving].memory), sink.done);
        sink.target = target;
        self.fill(id, &so_far.as_slice().unwrap_or_default()[..done]);
        self.finish(arriving);
        self.unpin(arriving);
    }

    /// Starts to receive an announced message into the budget.
    pub(crate) fn absorb(&mut self, p: usize, place: u32) -> Result<()> {
        let stored = self.unmatched.get_mut(place);
        let Payload::Announced { send, source } = stored.payload else { return Ok(()) };
        let (envelope, memory) = (stored.envelope, Memory::from(zeroed(stored.envelope.len)?));
        let op = self.ops.insert(Ticket::KEPT, memory, envelope, State::Waiting);
        stored.payload = Payload::Arriving { op, eager: false };
        self.peers[p].announced.remove(&send);
        self.charge(Some(p), envelope.len);
        self.counters.absorbed_messages += 1;
        self.begin_rendezvous(p, op, send, source, 0);
        Ok(())
    }

    /// Absorbs the announced messages of `p` that are overdue and fit, and returns when the next is due.
    pub(crate) fn absorb_overdue(&mut self, p: usize) -> Option<Instant> {
        loop {
            let (_, &(place, since)) = self.peers[p].announced.first_key_value()?;
            if self.now < since + ABSORB_AFTER {
                return Some(since + ABSORB_AFTER);
            }
            let len = self.unmatched.get_mut(place).envelope.len;
            self.can_absorb(p, len).then(|| self.absorb(p, place).ok())??;
        }
    }

    /// Whether all of a stored message's bytes are here.
    pub(crate) fn is_whole(&self, payload: &Payload) -> bool {
        match payload {
            Payload::Inline(_) | Payload::Heap(_) => true,
            Payload::Arriving { op, .. } => self.is_done(*op),
            Payload::Announced { .. } => false,
        }
    }

    /// Drops a lost peer's messages from the first that is incomplete on, which leaves a prefix.
    pub(crate) fn forget_incomplete(&mut self, places: &[u32]) {
        let whole = |place: &&u32| self.is_whole(&self.unmatched.get(**place).payload);
        for &place in &places[places.iter().take_while(whole).count()..] {
            let stored = self.unmatched.remove(place);
            if let Payload::Arriving { op, .. } = stored.payload
                && self.take(op).is_none()
            {
                self.ops[op].taker = Taker::Nobody;
            }
            self.discharge(None, stored.cost());
        }
    }
}
