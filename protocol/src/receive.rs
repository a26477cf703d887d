//! Receiving messages: posting receives, and giving each message to its receive.

use weft_core::{Error, ErrorKind, Memory, Result, zeroed};

use crate::{
    Completion, Engine, Envelope, OpId, PeerId, Selector, Tag, Ticket,
    abandon::trimmed,
    credit::OVERHEAD,
    engine::{Checked, Violation},
    inbox::Target,
    matching::Match,
    op::{Receiving, State},
    rail::Use,
    send::copy_small,
    store::Payload,
    wire::{Exported, eager},
};

impl Engine {
    /// Posts a receive into `memory`.
    #[inline(always)]
    pub fn post_recv(&mut self, selector: Selector, memory: Memory, ticket: Ticket) -> OpId {
        let envelope = Envelope::blank(selector.source.unwrap_or(self.own));
        let op = self.ops.insert(ticket, memory, envelope, State::Posted(selector));
        // Looking at it before the move would split that into words, which stalls the next read.
        if self.ops[op].memory.is_writable() {
            self.match_receive(op, selector);
        } else {
            self.fail(op, read_only());
        }
        op
    }

    /// Posts a receive that allocates as much memory as its message needs.
    pub fn post_recv_bytes(&mut self, selector: Selector, ticket: Ticket) -> OpId {
        let envelope = Envelope::blank(selector.source.unwrap_or(self.own));
        let op = self.ops.insert(ticket, Memory::Empty, envelope, State::Posted(selector));
        self.ops[op].allocates = true;
        self.match_receive(op, selector);
        op
    }

    #[inline(always)]
    fn match_receive(&mut self, op: OpId, selector: Selector) {
        if let Some(place) = self.unmatched.find(&selector) {
            return self.receive_stored(op, place);
        }
        if let Some(source) = selector.source
            && let Err(error) = self.admit(source)
        {
            return self.fail(op, error);
        }
        self.posted.push(selector, op);
        if self.probes.is_busy() {
            self.note_receive(&selector.spill(), op);
        }
    }

    /// Starts fetching the receives for a batch of packets, so that their cache misses overlap.
    #[inline(never)]
    pub(crate) fn fetch_receives(&self, index: usize) {
        let rail = &self.rails[index];
        for packet in &rail.events.packets {
            // SAFETY: the provider has not been polled or armed since it reported the packet.
            if let Some((tag, _)) = eager::plain(unsafe { packet.bytes.as_ref() })
                && let Use::Live(p) = rail.use_of(packet.conn)
                && let Some((op, _)) = self.posted.oldest_indexed(self.peers[p].id, tag)
            {
                self.ops.prefetch(op);
            }
        }
    }

    /// Takes the oldest receive for a message, if it was posted before `horizon`, and readies it.
    #[inline(always)]
    pub(crate) fn match_message(
        &mut self,
        peer: PeerId,
        tag: Tag,
        len: usize,
        horizon: u64,
    ) -> Match {
        loop {
            let found = self.posted.take(peer, tag, horizon);
            let Match::Taken(op) = found else { return found };
            if self.accept(op, Envelope::new(peer, tag, len), true) {
                self.ops[op].age = self.unmatched.next_age();
                return found;
            }
        }
    }

    /// Gives a receive its envelope, and its memory if it allocates and is to be `filled`.
    /// False if the receive has failed instead, and the message is still to be matched.
    #[inline(always)]
    pub(crate) fn accept(&mut self, id: OpId, envelope: Envelope, filled: bool) -> bool {
        let op = &mut self.ops[id];
        op.envelope = envelope;
        op.state = State::Waiting;
        op.memory.len() >= envelope.len || self.accept_oversized(id, filled)
    }

    #[inline(never)]
    fn accept_oversized(&mut self, id: OpId, filled: bool) -> bool {
        let (len, room) = (self.ops[id].envelope.len, self.ops[id].memory.len());
        if !self.ops[id].allocates {
            let why = format!(
                "a message of {len} bytes was cut to its receive's {room}; probe for its length first"
            );
            self.ops[id].error = Some(Error::new(ErrorKind::Truncated, why));
            return true;
        }
        match self.check_allocation(len).and_then(|()| zeroed(if filled { len } else { 0 })) {
            Ok(bytes) => self.ops[id].memory = bytes.into(),
            Err(error) => {
                self.fail(id, error);
                return false;
            }
        }
        true
    }

    pub(crate) fn check_allocation(&self, len: usize) -> Result<()> {
        let limit = self.allocation_limit;
        if len <= limit {
            return Ok(());
        }
        let why = format!(
            "the next message has {len} bytes, and a receive allocates at most {limit}; it is still \
             there: receive it into a buffer, claim and drop it, or raise FABRIC_UNTAGGED_LIMIT"
        );
        Err(Error::new(ErrorKind::Exhausted, why))
    }

    /// A whole eager message has come in one packet.
    #[inline(always)]
    pub(crate) fn on_whole_message(&mut self, p: usize, tag: Tag, body: &[u8]) -> Checked {
        self.spend(p, body.len() + OVERHEAD)?;
        match self.match_message(self.peers[p].id, tag, body.len(), u64::MAX) {
            Match::Taken(op) => {
                self.fill(op, body);
                self.deliver(op);
            }
            _ => self.store_copy(p, tag, body),
        }
        self.refill(p);
        Ok(())
    }

    /// The first packet of a longer eager message has come.
    pub(crate) fn on_message_start(
        &mut self,
        p: usize,
        tag: Tag,
        len: usize,
    ) -> Result<Target, Violation> {
        self.spend(p, len + OVERHEAD)?;
        let peer = self.peers[p].id;
        let op = match self.match_message(peer, tag, len, u64::MAX) {
            Match::Taken(op) => op,
            _ => {
                // The sender's credit bounds this length.
                let memory = vec![0; len].into();
                let op = self.ops.insert(
                    Ticket::KEPT,
                    memory,
                    Envelope::new(peer, tag, len),
                    State::Waiting,
                );
                self.store(p, tag, len, Payload::Arriving { op, eager: true });
                op
            }
        };
        self.refill(p);
        Ok(self.expect_body(op))
    }

    /// Makes `id` the target of an eager message's body.
    pub(crate) fn expect_body(&mut self, id: OpId) -> Target {
        let op = &mut self.ops[id];
        op.state = State::Receiving(Receiving { want: op.envelope.len, moved: 0, release: None });
        op.pins += 1;
        Target::Op(id, 0)
    }

    /// A message has been announced. Returns where its first `early` bytes go.
    pub(crate) fn on_announce(
        &mut self,
        p: usize,
        (tag, len): (Tag, usize),
        (send, source): (OpId, Option<Exported>),
        early: usize,
    ) -> Result<Target, Violation> {
        if early > if source.is_some() { 0 } else { len } {
            return Err(Violation("sent too much with an announcement"));
        }
        self.spend(p, OVERHEAD)?;
        let (peer, mut target) = (self.peers[p].id, Target::Nowhere);
        if !self.peers[p].seeker.has_taken(send) {
            self.forget_found(peer, send);
            if let Match::Taken(op) = self.match_message(peer, tag, len, u64::MAX) {
                if early > 0 {
                    self.ops[op].pins += 1;
                    target = Target::Op(op, 0);
                }
                self.begin_rendezvous(p, op, send, source, early);
            } else {
                self.store(p, tag, len, Payload::Announced { send, source });
            }
        }
        self.refill(p);
        Ok(target)
    }

    /// Copies as much of `bytes` as fits to the start of a receive's memory.
    #[inline(always)]
    pub(crate) fn fill(&mut self, id: OpId, bytes: &[u8]) {
        self.counters.bytes_copied_in += bytes.len() as u64;
        let memory = &mut self.ops[id].memory;
        match memory.as_mut_slice().and_then(|room| room.get_mut(..bytes.len())) {
            Some(room) => copy_small(room, bytes),
            None => scatter(memory, bytes),
        }
    }

    /// Completes a receive.
    #[inline(always)]
    pub(crate) fn deliver(&mut self, id: OpId) {
        self.counters.messages_received += 1;
        self.delivered = true;
        self.finish(id);
    }

    /// Hands a message that was received into the budget to the receive that matched it.
    pub(crate) fn forward(&mut self, done: Completion, receive: OpId) {
        let Some(op) = self.ops.get_mut(receive).filter(|op| !op.is_over()) else { return };
        match done.result {
            Err(error) => return self.fail(receive, error),
            Ok(()) if op.allocates => op.memory = trimmed(done.memory, done.envelope.len),
            Ok(()) => self.fill(receive, &trimmed(done.memory, done.envelope.len).into_vec()),
        }
        self.deliver(receive);
    }
}

#[inline(never)]
fn scatter(memory: &mut Memory, bytes: &[u8]) {
    let mut done = 0;
    loop {
        let room = memory.range_at(done);
        let len = room.len().min(bytes.len() - done);
        if len == 0 {
            return;
        }
        // SAFETY: a receive's memory is writable and its own, and both ranges hold `len` bytes.
        unsafe { room.cast::<u8>().as_ptr().copy_from_nonoverlapping(bytes[done..].as_ptr(), len) };
        done += len;
    }
}

#[cold]
pub(crate) fn read_only() -> Error {
    Error::new(ErrorKind::Invalid, "this memory is read-only; use a Vec or a Buffer")
}
