//! How a receive reaches past a flood.
//!
//! A sender without credit holds its messages. The receiver then makes passes over their envelopes,
//! a batch at a time and in order, matching them against the receives and probes that were made
//! before the pass began, and storing none. A receive that comes later starts another pass.

use std::collections::{BTreeSet, VecDeque};

use crate::{
    Engine, Envelope, OpId, Selector, Space, Tag,
    codec::Field,
    engine::{Checked, Violation},
    matching::Match,
    op::State,
    table::Ops,
    wire::Frame,
};

/// The most envelopes in one batch.
const BATCH: usize = 128;
/// The most held messages that a sender looks at for one batch.
const SCAN: usize = 1 << 16;
/// Up to this many selectors go with a request, so that the sender offers only what they accept.
const FILTER: usize = 32;
/// With more receives posted than this, they are not searched for a filter.
const FILTER_SCAN: usize = 512;

/// The sends that wait for credit, oldest first, each with its position.
#[derive(Default)]
pub(crate) struct Held {
    /// Behind the first, it may also list sends that have since been taken or cancelled.
    queue: VecDeque<(u64, OpId)>,
    positions: u64,
    stale: usize,
}

fn is_held(ops: &Ops, op: OpId) -> bool {
    ops.get(op).is_some_and(|op| matches!(op.state, State::Held { .. }))
}

impl Held {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn push(&mut self, op: OpId) {
        self.queue.push_back((self.positions, op));
        self.positions += 1;
    }

    pub fn first(&mut self, ops: &Ops) -> Option<OpId> {
        while !is_held(ops, self.queue.front()?.1) {
            self.queue.pop_front();
        }
        self.queue.front().map(|(_, op)| *op)
    }

    pub fn pop(&mut self) {
        self.queue.pop_front();
        if self.queue.is_empty() && self.queue.capacity() > 1024 {
            self.queue = VecDeque::new();
        }
    }
}

/// The receiver's side, for one sender.
#[derive(Default)]
pub(crate) struct Seeker {
    /// A batch has been asked for.
    asking: bool,
    /// The pass serves receives and probes with serials below this.
    horizon: u64,
    cursor: u64,
    /// Where the held messages ended when the pass began.
    end: Option<u64>,
    /// There may be held messages at or after the cursor.
    more: bool,
    /// Offered messages that are matched here, until their sender knows it.
    taken: BTreeSet<OpId>,
}

impl Seeker {
    pub fn has_taken(&self, send: OpId) -> bool {
        self.taken.contains(&send)
    }
}

impl Engine {
    /// A send has stopped being held, other than by getting credit.
    pub(crate) fn unhold(&mut self, p: usize) {
        let held = &mut self.peers[p].held;
        held.stale += 1;
        if held.stale > held.queue.len() / 2 {
            held.queue.retain(|(_, op)| is_held(&self.ops, *op));
            held.stale = 0;
        }
        self.release_held(p);
        let peer = &mut *self.peers[p];
        self.news |= peer.held.is_empty() && std::mem::take(&mut peer.wants_credit);
    }

    pub(crate) fn on_seek(
        &mut self,
        p: usize,
        from: u64,
        attended: bool,
        mut body: &[u8],
    ) -> Checked {
        let filter = Vec::<Selector>::get(&mut body).ok_or(Violation("sent a malformed filter"))?;
        let tagged = filter.is_empty() || filter.iter().any(|one| one.space() == Space::TAGGED);
        self.counters.tagged_searches += u64::from(tagged && attended);
        let (id, held) = (self.peers[p].id, &self.peers[p].held);
        let most = if filter.is_empty() { BATCH } else { filter.len().min(BATCH) };
        let start = held.queue.partition_point(|(position, _)| *position < from);
        let (mut offers, mut next, end) = (Vec::new(), held.positions, held.positions);
        for (looked_at, &(position, send)) in held.queue.range(start..).enumerate() {
            if offers.len() == most || looked_at == SCAN {
                next = position;
                break;
            }
            if let Some(op) = self.ops.get_mut(send)
                && let State::Held { space, offered } = &mut op.state
            {
                let tag = op.envelope.label(*space);
                if filter.is_empty() || filter.iter().any(|selector| selector.matches(id, tag)) {
                    *offered = true;
                    offers.push(Frame::Offer { tag, len: op.envelope.len, send });
                }
            }
        }
        self.counters.envelopes_offered += offers.len() as u64;
        offers.into_iter().for_each(|offer| self.tell(p, offer));
        self.tell(p, Frame::Offered { next, end });
        if next == end {
            // The next message to be held is news to the receiver.
            self.peers[p].purse.told = None;
        }
        Ok(())
    }

    pub(crate) fn on_take(&mut self, p: usize, send: OpId) {
        let id = self.peers[p].id;
        self.tell(p, Frame::Taken { send });
        if let Some(op) = self.ops.get_mut(send).filter(|op| op.envelope.peer == id)
            && matches!(op.state, State::Held { .. })
        {
            op.state = State::Announced;
            self.counters.rendezvous_sends += 1;
            self.unhold(p);
        }
    }

    /// Records whether `p` holds messages that this side cannot give credit for.
    pub(crate) fn set_holding(&mut self, p: usize, holding: bool) {
        if holding {
            if !self.probes.is_busy() {
                // Receives have gone unrecorded, so any may be new.
                self.probes.newest = self.ops.next_serial();
            }
            self.probes.holders.insert(p);
            (self.peers[p].seeker.more, self.probes.seek_due, self.news) = (true, true, true);
        } else {
            self.probes.holders.remove(&p);
        }
    }

    /// Says whether the endpoint's user is the one who calls. A sender that holds messages is told,
    /// since it may take a user who calls, and receives none of them, to be waiting for a later one.
    pub fn set_attended(&mut self, attended: bool) {
        if std::mem::replace(&mut self.probes.unattended, !attended) && attended {
            self.renew();
        }
    }

    pub(crate) fn seek_all(&mut self) {
        self.probes.seek_due = false;
        for p in self.probes.holders.clone() {
            self.seek(p);
        }
    }

    /// Asks `p` for the next batch, if any receive or probe could use it.
    fn seek(&mut self, p: usize) {
        while !self.peers[p].seeker.asking {
            let peer = &mut *self.peers[p];
            let seeker = &mut peer.seeker;
            let finished = !seeker.more || seeker.end.is_some_and(|end| seeker.cursor >= end);
            if finished && self.probes.newest >= seeker.horizon {
                (seeker.cursor, seeker.end, seeker.more) = (0, None, true);
                seeker.horizon = self.ops.next_serial();
            }
            if !seeker.more {
                return;
            }
            let mut filter = Vec::new();
            if self.posted.len() <= FILTER_SCAN {
                let all = self.posted.iter().chain(self.probes.unanswered());
                let served = all.filter(|(selector, serial)| {
                    *serial < seeker.horizon && selector.admits(peer.id)
                });
                filter.extend(served.map(|(selector, _)| selector).take(FILTER + 1));
                if filter.is_empty() {
                    seeker.more = false;
                    continue;
                }
                if filter.len() > FILTER {
                    filter.clear();
                }
            }
            seeker.asking = true;
            let from = seeker.cursor;
            self.tell_with(
                p,
                Frame::Seek { from, attended: !self.probes.unattended },
                Field::to_vec(&filter).into(),
            );
        }
    }

    pub(crate) fn on_offer(&mut self, p: usize, tag: Tag, len: usize, send: OpId) -> Checked {
        let (peer, seeker) = (self.peers[p].id, &self.peers[p].seeker);
        if !seeker.asking {
            return Err(Violation("offered a message unasked"));
        }
        if !seeker.has_taken(send) {
            let horizon = seeker.horizon;
            match self.match_message(peer, tag, len, horizon) {
                Match::Taken(op) => {
                    self.take_offered(p, send);
                    self.begin_rendezvous(p, op, send, None, 0);
                }
                found => self.offer_to_probes(
                    Envelope::new(peer, tag, len),
                    tag,
                    send,
                    horizon,
                    found == Match::TooNew,
                ),
            }
        }
        Ok(())
    }

    /// Makes an offered message this side's, so that its sender treats it as announced.
    pub(crate) fn take_offered(&mut self, p: usize, send: OpId) {
        self.forget_found(self.peers[p].id, send);
        self.peers[p].seeker.taken.insert(send);
        self.tell(p, Frame::Take { send });
    }

    pub(crate) fn on_taken(&mut self, p: usize, send: OpId) {
        self.peers[p].seeker.taken.remove(&send);
    }

    pub(crate) fn on_offered(&mut self, p: usize, next: u64, end: u64) {
        let seeker = &mut self.peers[p].seeker;
        (seeker.asking, seeker.cursor, seeker.more) = (false, next, next < end);
        seeker.end.get_or_insert(end);
        if self.probes.holders.contains(&p) {
            self.seek(p);
        }
    }
}
