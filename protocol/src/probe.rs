//! Looking at messages without receiving them, and claiming them for later.

use std::{
    collections::{BTreeSet, VecDeque},
    fmt,
    sync::{Arc, Mutex, PoisonError},
};

use bytes::Bytes;
use foldhash::HashMap;
use weft_core::{Error, ErrorKind, Memory, Result};

use crate::{
    Engine, Envelope, OpId, PeerId, Selector, Space, Tag, Ticket,
    matching::{Match, Posted},
    op::State,
    receive::read_only,
    store::{Payload, Stored},
};

/// So many selectors of calls that found nothing are pursued at once.
const INTERESTS: usize = 1024;

/// A message that has been taken out of matching, for one later receive. Dropping it discards the message.
#[must_use = "dropping a claim discards its message"]
pub struct Claim {
    envelope: Envelope,
    payload: Option<Payload>,
    pub(crate) age: u64,
    bin: Arc<Bin>,
}

/// Where dropped claims go.
struct Bin {
    dropped: Mutex<Vec<Stored>>,
    wake: Arc<dyn Fn() + Send + Sync>,
}

impl Claim {
    /// The message's sender, tag and length.
    pub fn envelope(&self) -> Envelope {
        self.envelope
    }

    pub(crate) fn take(&mut self) -> Option<Stored> {
        Some(Stored { envelope: self.envelope, payload: self.payload.take()? })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Some(stored) = self.take() {
            self.bin.dropped.lock().unwrap_or_else(PoisonError::into_inner).push(stored);
            (self.bin.wake)();
        }
    }
}

impl fmt::Debug for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Claim").field(&self.envelope).finish()
    }
}

/// The interest that a call leaves while senders hold messages.
struct Probe {
    selector: Selector,
    serial: u64,
    /// The first held message that it accepts.
    found: Option<(Envelope, Tag, OpId)>,
}

pub(crate) struct Probes {
    waiting: VecDeque<Probe>,
    /// The posted probes, each under its operation's slot and the serial of the pass that it awaits.
    posted: Posted,
    /// The selector, the operation and that serial, by slot.
    by_slot: HashMap<u32, (Selector, OpId, u64)>,
    /// Peers that hold messages for lack of credit.
    pub holders: BTreeSet<usize>,
    /// The serial of the latest receive or probe that a pass should serve.
    pub newest: u64,
    pub seek_due: bool,
    pub unattended: bool,
    bin: Arc<Bin>,
}

impl Probes {
    pub fn new(wake: Arc<dyn Fn() + Send + Sync>) -> Self {
        let bin = Arc::new(Bin { dropped: Mutex::default(), wake });
        Self {
            waiting: VecDeque::new(),
            posted: Posted::default(),
            by_slot: HashMap::default(),
            holders: BTreeSet::new(),
            newest: 0,
            seek_due: false,
            unattended: false,
            bin,
        }
    }

    /// Whether new receives are of any concern here.
    #[inline]
    pub fn is_busy(&self) -> bool {
        !self.waiting.is_empty() || !self.holders.is_empty()
    }

    /// Whether new messages are of any concern here.
    #[inline]
    pub fn await_messages(&self) -> bool {
        !self.waiting.is_empty() || !self.by_slot.is_empty()
    }

    pub fn unanswered(&self) -> impl Iterator<Item = (Selector, u64)> {
        self.waiting
            .iter()
            .filter(|probe| probe.found.is_none())
            .map(|probe| (probe.selector, probe.serial))
            .chain(self.posted.iter())
    }

    /// Withdraws a posted probe. False if `op` is none.
    pub fn remove(&mut self, op: OpId) -> bool {
        let Some(&(selector, _, serial)) =
            self.by_slot.get(&op.slot).filter(|(_, own, _)| *own == op)
        else {
            return false;
        };
        self.posted.remove(&selector, OpId { serial, ..op });
        self.by_slot.remove(&op.slot).is_some()
    }

    /// Takes the oldest posted probe that accepts a message, if it is older than `horizon`.
    fn take(&mut self, peer: PeerId, tag: Tag, horizon: u64) -> Option<(Selector, OpId, u64)> {
        let Match::Taken(key) = self.posted.take(peer, tag, horizon) else { return None };
        self.by_slot.remove(&key.slot)
    }
}

/// Where the first message that a selector accepts is.
enum Sighting {
    Stored(u32),
    Held(Envelope, Tag, OpId),
}

impl Engine {
    fn sight(&mut self, selector: Selector) -> Result<Option<Sighting>> {
        if let Some(place) = self.unmatched.find(&selector) {
            return Ok(Some(Sighting::Stored(place)));
        }
        selector.source.map(|source| self.admit(source)).transpose()?;
        if let Some(probe) = self.probes.waiting.iter().find(|probe| probe.selector == selector) {
            return Ok(probe
                .found
                .map(|(envelope, tag, send)| Sighting::Held(envelope, tag, send)));
        }
        if !self.probes.holders.is_empty() {
            if self.probes.waiting.len() >= INTERESTS {
                self.probes.waiting.pop_front();
            }
            let serial = self.renew();
            self.probes.waiting.push_back(Probe { selector, serial, found: None });
        }
        Ok(None)
    }

    fn pursue(&mut self, selector: Selector, op: OpId) {
        let serial = self.renew();
        self.probes.posted.push(selector, OpId { serial, ..op });
        self.probes.by_slot.insert(op.slot, (selector, op, serial));
    }

    /// A serial for a probe, which starts another pass.
    pub(crate) fn renew(&mut self) -> u64 {
        self.probes.newest = self.ops.next_serial();
        self.probes.seek_due |= !self.probes.holders.is_empty();
        self.probes.newest
    }

    /// The envelope of the message that a receive with `selector` would get.
    /// One that its sender still holds shows up on a later call.
    pub fn try_probe(&mut self, selector: Selector) -> Result<Option<Envelope>> {
        Ok(self.sight(selector)?.map(|sighting| match sighting {
            Sighting::Stored(place) => self.unmatched.get_mut(place).envelope,
            Sighting::Held(envelope, ..) => envelope,
        }))
    }

    /// Posts a probe, which completes with the envelope once there is a message.
    pub fn post_probe(&mut self, selector: Selector, ticket: Ticket) -> OpId {
        let envelope = Envelope::blank(selector.source.unwrap_or(self.own));
        let op = self.ops.insert(ticket, Memory::Empty, envelope, State::Waiting);
        match self.try_probe(selector) {
            Ok(Some(envelope)) => self.answer(op, envelope),
            Ok(None) => self.pursue(selector, op),
            Err(error) => self.fail(op, error),
        }
        op
    }

    fn answer(&mut self, op: OpId, envelope: Envelope) {
        self.ops[op].envelope = envelope;
        self.finish(op);
    }

    /// Like [`try_probe`](Self::try_probe), and takes the message out of matching.
    pub fn try_claim(&mut self, selector: Selector) -> Result<Option<Claim>> {
        let (age, Stored { envelope, payload }) = match self.sight(selector)? {
            None => return Ok(None),
            Some(Sighting::Stored(place)) => (self.unmatched.age(place), self.unstore(place)),
            // Storing it first would show it to the posted probes.
            Some(Sighting::Held(envelope, _, send)) => {
                let stored =
                    Stored { envelope, payload: Payload::Announced { send, source: None } };
                self.take_offered(envelope.peer.index(), send);
                self.charge(Some(envelope.peer.index()), stored.cost());
                (self.unmatched.next_age(), stored)
            }
        };
        Ok(Some(Claim { envelope, payload: Some(payload), age, bin: self.probes.bin.clone() }))
    }

    /// The next message in `space`, if all of it is here. If not, it is sent for.
    pub fn try_recv_bytes(&mut self, space: Space) -> Result<Option<(Envelope, Bytes)>> {
        // A narrower selector would leave a held message stored ahead of older ones in its space.
        let selector = Selector::ANY.in_space(space);
        let place = match self.sight(selector)? {
            None => return Ok(None),
            Some(Sighting::Stored(place)) => place,
            Some(Sighting::Held(envelope, tag, send)) => {
                let p = envelope.peer.index();
                self.take_offered(p, send);
                self.store(p, tag, envelope.len, Payload::Announced { send, source: None })
            }
        };
        let Envelope { peer, len, .. } = self.unmatched.get_mut(place).envelope;
        self.check_allocation(len)?;
        self.absorb(peer.index(), place)?;
        if !self.is_whole(&self.unmatched.get(place).payload) {
            return Ok(None);
        }
        let op = self.post_recv_bytes(selector, Ticket::KEPT);
        let done = self.take(op).expect("the message was whole");
        done.result.map(|()| Some((done.envelope, done.memory.into_bytes())))
    }

    /// Posts the receive for a claimed message.
    pub fn post_recv_claimed(&mut self, mut claim: Claim, memory: Memory, ticket: Ticket) -> OpId {
        if !Arc::ptr_eq(&claim.bin, &self.probes.bin) {
            let error = Error::new(ErrorKind::Invalid, "this claim belongs to another endpoint");
            return self.refuse(ticket, memory, claim.envelope, error);
        }
        if !memory.is_writable() {
            return self.refuse(ticket, memory, claim.envelope, read_only());
        }
        let stored = claim.take().expect("a claim is used once");
        let id = self.receive_claimed(stored, memory, ticket);
        if let Some(op) = self.ops.get_mut(id) {
            op.age = claim.age;
        }
        id
    }

    /// Like [`post_recv_claimed`](Self::post_recv_claimed), into memory of the message's length.
    /// A message above the allocation limit is discarded, with an error.
    pub fn post_recv_claimed_bytes(&mut self, mut claim: Claim, ticket: Ticket) -> OpId {
        if !Arc::ptr_eq(&claim.bin, &self.probes.bin) {
            return self.post_recv_claimed(claim, Memory::Empty, ticket);
        }
        let (Envelope { len, .. }, limit) = (claim.envelope, self.allocation_limit);
        if len > limit {
            let why = format!(
                "a message of {len} bytes was discarded, as a receive allocates at most {limit}; \
                 raise FABRIC_UNTAGGED_LIMIT"
            );
            let error = Error::new(ErrorKind::Exhausted, why);
            return self.refuse(ticket, Memory::Empty, claim.envelope, error);
        }
        let op = self.ops.insert(ticket, Memory::Empty, claim.envelope, State::Waiting);
        self.ops[op].allocates = true;
        if self.accept(op, claim.envelope, claim.payload.as_ref().is_some_and(Payload::is_copied)) {
            self.ops[op].age = claim.age;
            self.hand_over(op, claim.take().expect("a claim is used once"));
        }
        op
    }

    pub(crate) fn receive_claimed(
        &mut self,
        stored: Stored,
        memory: Memory,
        ticket: Ticket,
    ) -> OpId {
        let op = self.ops.insert(ticket, memory, stored.envelope, State::Waiting);
        self.accept(op, stored.envelope, true);
        self.hand_over(op, stored);
        op
    }

    pub(crate) fn discard_dropped_claims(&mut self) {
        let dropped = std::mem::take(
            &mut *self.probes.bin.dropped.lock().unwrap_or_else(PoisonError::into_inner),
        );
        for stored in dropped {
            self.receive_claimed(stored, Memory::Empty, Ticket::IGNORED);
        }
        if self.probes.holders.is_empty() {
            self.probes.waiting.retain(|probe| probe.found.is_some());
        }
    }

    /// A receive has been posted. It comes before any probe, so what those found may be its message.
    #[cold]
    pub(crate) fn note_receive(&mut self, selector: &Selector, op: OpId) {
        (self.probes.newest, self.probes.seek_due) = (op.serial, true);
        self.forget_sightings(|(envelope, tag, _)| selector.matches(envelope.peer, *tag));
    }

    /// A held message has been sent, taken or cancelled.
    pub(crate) fn forget_found(&mut self, peer: PeerId, send: OpId) {
        self.forget_sightings(|(envelope, _, found)| (envelope.peer, *found) == (peer, send));
    }

    pub(crate) fn forget_probes(&mut self, peer: PeerId) {
        self.probes.holders.remove(&peer.index());
        self.probes.waiting.retain(|probe| probe.selector.source != Some(peer));
        self.forget_sightings(|(envelope, ..)| envelope.peer == peer);
    }

    fn forget_sightings(&mut self, stale: impl Fn(&(Envelope, Tag, OpId)) -> bool) {
        let before = self.probes.waiting.len();
        self.probes.waiting.retain(|probe| !probe.found.as_ref().is_some_and(&stale));
        // Whoever still waits for such a message must ask again.
        self.news |= self.probes.waiting.len() < before;
    }

    /// Completes the posted probes that accept a message which has just been stored.
    pub(crate) fn answer_probes(&mut self, envelope: Envelope, tag: Tag) {
        self.probes.waiting.retain(|probe| !probe.selector.matches(envelope.peer, tag));
        while let Some((_, op, _)) = self.probes.take(envelope.peer, tag, u64::MAX) {
            self.answer(op, envelope);
        }
    }

    /// Shows the probes a held message that no receive of this pass took. If a newer receive is
    /// `contending` for it, they must wait for the pass that settles that.
    pub(crate) fn offer_to_probes(
        &mut self,
        envelope: Envelope,
        tag: Tag,
        send: OpId,
        horizon: u64,
        contending: bool,
    ) {
        for at in 0..self.probes.waiting.len() {
            let probe = &self.probes.waiting[at];
            if probe.found.is_some()
                || probe.serial >= horizon
                || !probe.selector.matches(envelope.peer, tag)
            {
                continue;
            }
            if contending {
                self.probes.waiting[at].serial = self.renew();
                continue;
            }
            (self.probes.waiting[at].found, self.news) = (Some((envelope, tag, send)), true);
        }
        while let Some((selector, op, serial)) = self.probes.take(envelope.peer, tag, horizon) {
            if contending {
                self.pursue(selector, op);
                continue;
            }
            // An immediate call that follows the completion must see the message too.
            let found = Some((envelope, tag, send));
            match self.probes.waiting.iter_mut().find(|probe| probe.selector == selector) {
                Some(probe) => probe.found = probe.found.or(found),
                None => self.probes.waiting.push_back(Probe { selector, serial, found }),
            }
            self.news = true;
            self.answer(op, envelope);
        }
    }
}
