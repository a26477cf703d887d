//! Sending messages: eagerly, or by announcing them.

use std::ptr::NonNull;

use weft_core::{Access, Capabilities, Error, ErrorKind, Memory, Result};

use crate::{
    EagerCopy, Engine, Envelope, OpId, PeerId, Rendezvous, Space, Tag, Ticket,
    credit::OVERHEAD,
    op::State,
    outbox::Body,
    transfer::front,
    wire::{Frame, MAX_BODY, eager},
};

/// Packets up to this size are filled in place.
const IN_PLACE: usize = 256;

impl Engine {
    /// Sends a message that fits one packet, if nothing is in its way. False if it did nothing.
    #[inline(always)]
    pub fn send_at_once(&mut self, id: PeerId, tag: Tag, bytes: &[u8]) -> bool {
        let peer = self.peers.get_mut(id.index()).map(|peer| &mut **peer);
        let Some(peer) = peer.filter(|peer| peer.id == id) else { return false };
        let (head_len, cost) = (eager::head_len(tag), bytes.len() + OVERHEAD);
        let len = head_len + bytes.len();
        if len > peer.quick
            || cost > peer.purse.credit
            || !peer.held.is_empty()
            || !peer.outbox.is_clear()
        {
            return false;
        }
        let Some(path) = &peer.path else { return false };
        let endpoint = self.rails[path.rail].endpoint();
        if len <= IN_PLACE {
            let Some(room) = endpoint.reserve(path.conn, len) else { return false };
            put_message(room.split_at_mut(head_len), tag, bytes);
            endpoint.commit(path.conn, len);
        } else {
            let mut head = [0; 24];
            eager::put(&mut head, tag, bytes.len());
            if !endpoint.send(path.conn, &head[..head_len], bytes) {
                return false;
            }
        }
        self.turns.note_send(path.rail);
        peer.purse.credit -= cost;
        peer.outbox.sent += 1;
        if let Some(log) = &mut peer.outbox.log {
            put_message(log.room(head_len, bytes.len()), tag, bytes);
        }
        self.counters.eager_sends += 1;
        self.counters.bytes_copied_out += bytes.len() as u64;
        true
    }

    /// Copies and sends an eager message, or returns false if it would have to wait.
    #[inline(always)]
    pub fn try_send(&mut self, id: PeerId, tag: Tag, bytes: &[u8]) -> Result<bool> {
        if self.send_at_once(id, tag, bytes) {
            Ok(true)
        } else {
            self.try_send_slowly(id, tag, bytes)
        }
    }

    /// Whether [`try_send`](Self::try_send) would take `len` bytes now. If not, news follows when it may.
    pub fn can_send(&mut self, id: PeerId, len: usize) -> Result<bool> {
        let p = self.admit(id)?;
        let (limit, cost) = (self.eager_limit(p), len + OVERHEAD);
        if self.peers[p].has_joined() && len > limit {
            let why = format!(
                "try_send takes at most {limit} bytes for {id}, not {len}; use send or post_send, or \
                 raise FABRIC_EAGER_LIMIT and the receiver's FABRIC_BUDGET"
            );
            return Err(Error::new(ErrorKind::Invalid, why));
        }
        self.drain(p);
        let peer = &mut *self.peers[p];
        if cost > peer.purse.credit || !peer.held.is_empty() || !peer.outbox.is_clear() {
            *if peer.outbox.is_clear() { &mut peer.wants_credit } else { &mut peer.wants_room } =
                true;
            if cost > peer.purse.credit && peer.held.is_empty() {
                self.report_blocked(p, cost, false);
            }
            return Ok(false);
        }
        Ok(true)
    }

    #[inline(never)]
    fn try_send_slowly(&mut self, id: PeerId, tag: Tag, bytes: &[u8]) -> Result<bool> {
        if !self.can_send(id, bytes.len())? {
            return Ok(false);
        }
        let p = id.index();
        self.peers[p].purse.credit -= bytes.len() + OVERHEAD;
        self.counters.eager_sends += 1;
        self.enqueue(p, &Frame::Eager { tag }, Body::Passing(bytes.into()));
        // Taking one message more than the provider does means that its room is ours to report.
        if let Some(last) = self.peers[p].outbox.queue.back_mut()
            && matches!(last.body, Body::Passing(_))
        {
            last.body = Body::copy_of(bytes);
        }
        Ok(true)
    }

    fn eager_limit(&self, p: usize) -> usize {
        let peer = &self.peers[p];
        self.rails[peer.rail].offered.policies.eager_limit.min(peer.eager_limit)
    }

    /// Posts a send. It completes when its memory is free.
    #[inline(always)]
    pub fn post_send(&mut self, id: PeerId, tag: Tag, memory: Memory, ticket: Ticket) -> OpId {
        let envelope = Envelope::new(id, tag, memory.len());
        let copied =
            envelope.len <= IN_PLACE || memory.allocation().is_none() || !self.is_adaptive(id);
        let op = self.ops.insert(ticket, memory, envelope, State::Waiting);
        let bytes = self.ops[op]
            .memory
            .as_slice()
            .filter(|_| copied && !ticket.confirmed)
            .map(NonNull::from);
        if let Some(bytes) = bytes
            // SAFETY: sending at once touches no operation, so the bytes stay where they are.
            && self.send_at_once(id, tag, unsafe { bytes.as_ref() })
        {
            self.finish(op);
        } else {
            self.submit(op, tag.space);
        }
        op
    }

    fn is_adaptive(&self, id: PeerId) -> bool {
        let policies = |p: usize| &self.rails[self.peers[p].rail].offered.policies;
        self.index_of(id).is_some_and(|p| policies(p).eager_copy == EagerCopy::Adaptive)
    }

    /// Starts a send, or holds it until there is credit.
    #[inline(never)]
    pub(crate) fn submit(&mut self, op: OpId, space: Space) {
        let p = match self.admit(self.ops[op].envelope.peer) {
            Ok(p) => p,
            Err(error) => return self.fail(op, error),
        };
        self.rank(p, op);
        self.ops[op].state = State::Held { space, offered: false };
        if !self.peers[p].held.is_empty() || self.launch(p, op).is_err() {
            self.peers[p].held.push(op);
            self.release_held(p);
        }
    }

    /// Starts held sends, in order, for as long as there is credit.
    pub(crate) fn release_held(&mut self, p: usize) {
        while let Some(op) = self.peers[p].held.first(&self.ops) {
            match self.launch(p, op) {
                Ok(()) => self.peers[p].held.pop(),
                Err(need) => return self.report_blocked(p, need, true),
            }
        }
    }

    /// Starts a held send, or says how much credit it needs.
    fn launch(&mut self, p: usize, id: OpId) -> Result<(), usize> {
        let op = &self.ops[id];
        let State::Held { space, offered } = op.state else { return Ok(()) };
        let (tag, len, index) = (op.envelope.label(space), op.envelope.len, self.peers[p].rail);
        let (policies, capabilities) =
            (self.rails[index].offered.policies, self.rails[index].info.capabilities);
        let mut eager = !offered && len <= self.eager_limit(p);
        let credit = self.peers[p].purse.credit;
        if credit < OVERHEAD {
            return Err(OVERHEAD + if eager { len } else { 0 });
        }

        let copies = capabilities.contains(Capabilities::CPU_COPY);
        let readable = capabilities.contains(Capabilities::READ)
            && !matches!(policies.rendezvous, Rendezvous::Write | Rendezvous::Pipeline)
            && len > if eager { policies.mapped_limit } else { 0 };
        // A copy through the kernel is no faster than two cores working a pipeline.
        let mapped_only = eager || copies && policies.rendezvous == Rendezvous::Auto;
        let source = (readable && (!mapped_only || capabilities.contains(Capabilities::MAP)))
            .then(|| self.export(p, id, Access::REMOTE_READ))
            .flatten()
            .filter(|source| source.span.mapped || !mapped_only);
        eager &= source.is_none();

        let cost = OVERHEAD + if eager { len } else { 0 };
        self.peers[p].purse.credit = credit.checked_sub(cost).ok_or(cost)?;
        // Whoever has other operations under way does not wait for this one. Keeping a long message
        // until it is acknowledged then costs less than copying it for replay.
        let peer = &self.peers[p];
        let unhurried = len >= self.rails[index].info.costs.packet_bytes
            && peer.outbox.log.is_some()
            && capabilities.contains(Capabilities::PIECES)
            && (peer.outbox.is_pipelined() || self.ops.has_queued());
        let op = &mut self.ops[id];
        if !eager {
            op.state = State::Announced;
            self.counters.rendezvous_sends += 1;
            // A lone stream would leave its path idle until the answer, so a first part goes ahead.
            let lone = source.is_none() && !offered && self.peers[p].flushes.is_quiet();
            let most = self.rails[index].info.costs.packet_bytes.min(MAX_BODY).min(len / 4);
            let early = front(op.memory.range_at(0), if lone { most } else { 0 });
            let body = if early.is_empty() { Body::default() } else { Body::Held(id, early) };
            self.counters.control_frames += 1;
            self.enqueue(p, &Frame::Announce { tag, len, send: id, source }, body);
            return Ok(());
        }
        op.state = State::Waiting;
        let frequent = policies.eager_copy == EagerCopy::Adaptive && len > policies.inline_limit;
        let body = match op.memory.as_slice().map(NonNull::from) {
            Some(range) if frequent && self.rails[index].pin_if_frequent(index, op) => {
                self.counters.zero_copy_eager_sends += 1;
                Body::Held(id, range)
            }
            // A confirmed send is pinned until the acknowledgement anyway.
            Some(range)
                if (op.confirmed || unhurried && !op.borrowed)
                    && !capabilities.contains(Capabilities::REGISTRATION) =>
            {
                Body::Held(id, range)
            }
            Some(range) => Body::Lent(id, range),
            None => Body::Owned(op.memory.to_vec().into()),
        };
        self.counters.eager_sends += 1;
        self.enqueue_last(p, &Frame::Eager { tag }, body, Some(id));
        self.finish(id);
        Ok(())
    }
}

#[inline(always)]
fn put_message((head, body): (&mut [u8], &mut [u8]), tag: Tag, bytes: &[u8]) {
    eager::put(head, tag, bytes.len());
    copy_small(body, bytes);
}

/// Copies between slices of one length, without a call where they are a few words.
#[inline(always)]
pub(crate) fn copy_small(to: &mut [u8], from: &[u8]) {
    let len = from.len();
    match len {
        0 => {}
        8..=16 => {
            to[..8].copy_from_slice(&from[..8]);
            to[len - 8..len].copy_from_slice(&from[len - 8..]);
        }
        17..=32 => {
            to[..16].copy_from_slice(&from[..16]);
            to[len - 16..len].copy_from_slice(&from[len - 16..]);
        }
        _ => to.copy_from_slice(from),
    }
}
