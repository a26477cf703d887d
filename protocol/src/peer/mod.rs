//! A peer's state, how it is added and joins, and its timers.

mod departure;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Instant,
};

use slab::Slab;
use weft_core::{Error, ErrorKind, Memory, Result};

use crate::{
    Engine, Envelope, OpId, Output, PeerId, Ticket,
    channel::Channels,
    credit::{Account, Purse},
    earliest,
    flush::Flushes,
    inbox::Inbox,
    meeting::{Meeting, Path},
    op::State,
    outbox::Outbox,
    remote::Traffic,
    seek::{Held, Seeker},
    transfer::Job,
};

/// So many peers that have left are remembered, for errors and for events that nobody reads.
const REMEMBERED: usize = 1024;

/// A change in who is connected.
#[derive(Clone, Debug)]
pub enum PeerEvent {
    /// Messages can flow to and from this peer, whichever side dialled.
    Joined(PeerId),
    /// A peer that had joined is gone, for this reason. Its id is never valid again.
    Left(PeerId, Error),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    /// Known, and not yet dialled.
    Dormant,
    Meeting,
    Joined,
    /// Takes no new operations, and is dropped once `owed` frames have arrived or time is up.
    Leaving {
        owed: u64,
        by: Instant,
    },
}

pub(crate) struct Peer {
    pub id: PeerId,
    pub stage: Stage,
    pub path: Option<Path>,
    /// The rail of the latest path, whose policies apply.
    pub rail: usize,
    /// The largest packet, or 0 while frames cannot flow.
    pub packet: usize,
    /// The largest packet that a message may take with no further thought, or 0.
    pub quick: usize,
    /// The largest eager message that the peer takes.
    pub eager_limit: usize,
    pub outbox: Outbox,
    pub inbox: Inbox,
    pub purse: Purse,
    pub account: Account,
    pub held: Held,
    pub seeker: Seeker,
    /// Its stored announcements by send, each with its place and the time that it came.
    pub announced: BTreeMap<OpId, (u32, Instant)>,
    pub jobs: VecDeque<Job>,
    pub flushes: Flushes,
    pub remote: Traffic,
    pub channels: Channels,
    pub meeting: Meeting,
    /// Operations that complete when it joins.
    pub connects: Vec<OpId>,
    /// This side asked for the connection.
    dialled: bool,
    /// It has used a provider on which closing does not stop its writes.
    pub unfenced: bool,
    /// A `try_send` was refused for lack of room, or of credit.
    pub wants_room: bool,
    pub wants_credit: bool,
    pub busy: bool,
    pub watched: bool,
}

impl Peer {
    /// Changes whenever traffic gets through, in either direction.
    pub fn position(&self) -> [u64; 3] {
        let partial = self.inbox.sink.as_ref().map_or(0, |sink| sink.done as u64 + 1);
        [self.inbox.frames, partial, self.outbox.acked]
    }

    pub fn has_joined(&self) -> bool {
        matches!(self.stage, Stage::Joined | Stage::Leaving { .. })
    }
}

struct Departed {
    id: PeerId,
    error: Error,
    /// It had received everything.
    delivered: bool,
    /// The last send or remote operation that its departure failed.
    failed: Option<OpId>,
}

/// What outlasts each peer.
pub(crate) struct Roster {
    generation: u32,
    /// Each with whether it is the joining of a peer that this side did not dial.
    events: VecDeque<(PeerEvent, bool)>,
    /// Whether the user has ever asked for an event.
    read: bool,
    /// False only if no event is such a joining, which spares a waiting `accept` the search.
    acceptable: bool,
    /// The most peers that there have been at once, all of whom may leave at once.
    most: usize,
    /// Disconnected peers for [`Engine::part`].
    pub parting: Vec<PeerId>,
    departed: VecDeque<Departed>,
    /// Operations and windows whose memory a lost peer may still write.
    quarantine: BTreeMap<PeerId, (Vec<OpId>, Vec<u64>)>,
}

impl Roster {
    pub fn new(generation: u32) -> Self {
        Self {
            generation,
            events: VecDeque::new(),
            read: false,
            acceptable: false,
            most: 0,
            parting: Vec::new(),
            departed: VecDeque::new(),
            quarantine: BTreeMap::new(),
        }
    }

    pub fn enrol(&mut self, peers: &mut Slab<Box<Peer>>) -> PeerId {
        self.generation = self.generation.checked_add(1).unwrap_or(1);
        let id = PeerId::new(peers.vacant_key(), self.generation);
        peers.insert(Box::new(Peer {
            id,
            stage: Stage::Dormant,
            path: None,
            rail: 0,
            packet: 0,
            quick: 0,
            eager_limit: 0,
            outbox: Outbox::default(),
            inbox: Inbox::default(),
            purse: Purse::default(),
            account: Account::default(),
            held: Held::default(),
            seeker: Seeker::default(),
            announced: BTreeMap::new(),
            jobs: VecDeque::new(),
            flushes: Flushes::default(),
            remote: Traffic::default(),
            channels: Channels::default(),
            meeting: Meeting::default(),
            connects: Vec::new(),
            dialled: false,
            unfenced: false,
            wants_room: false,
            wants_credit: false,
            busy: false,
            watched: false,
        }));
        id
    }

    /// Whether `id` has left, having received everything.
    pub fn left_satisfied(&self, id: PeerId) -> bool {
        self.departed.iter().any(|departed| departed.id == id && departed.delivered)
    }

    /// Forgets peers that came and went long ago without either event being read. If the user only
    /// ever accepts, it also forgets the departures of those that were accepted.
    fn forget_unread(&mut self, alive: usize) {
        self.most = self.most.max(alive);
        if self.events.len() < 2 * self.most + 2 * REMEMBERED {
            return;
        }
        let (mut unread, mut stale) = (BTreeSet::new(), BTreeSet::new());
        for (event, _) in self.events.iter().take(self.events.len() - self.most - REMEMBERED) {
            match event {
                PeerEvent::Joined(id) => unread.insert(*id),
                PeerEvent::Left(id, _) => (!self.read || unread.contains(id)) && stale.insert(*id),
            };
        }
        self.events
            .retain(|(PeerEvent::Joined(id) | PeerEvent::Left(id, _), _)| !stale.contains(id));
    }
}

impl Engine {
    /// The endpoint itself, as a peer.
    pub fn id(&self) -> PeerId {
        self.own
    }

    /// A new peer, for which [`Output::Dial`] follows on first use.
    pub fn add_peer(&mut self) -> PeerId {
        self.roster.enrol(&mut self.peers)
    }

    /// The next change in who is connected.
    pub fn event(&mut self) -> Option<PeerEvent> {
        self.roster.read = true;
        self.roster.events.pop_front().map(|(event, _)| event)
    }

    /// Whether [`event`](Self::event) would return one.
    pub fn has_event(&self) -> bool {
        !self.roster.events.is_empty()
    }

    /// The peer that left last. It changes whenever one leaves.
    #[inline]
    pub fn last_departed(&self) -> Option<PeerId> {
        self.roster.departed.back().map(|departed| departed.id)
    }

    /// Whether `id` is a peer that has not left, though it may be leaving.
    pub fn has_peer(&self, id: PeerId) -> bool {
        self.index_of(id).is_some()
    }

    /// Takes the next [`PeerEvent::Joined`] of a peer that this side did not dial, and leaves all others.
    pub fn accepted(&mut self) -> Option<PeerId> {
        std::mem::take(&mut self.roster.acceptable).then_some(())?;
        let at = self.roster.events.iter().position(|(_, accepted)| *accepted)?;
        self.roster.acceptable = true;
        self.roster.events.remove(at).map(|(PeerEvent::Joined(id) | PeerEvent::Left(id, _), _)| id)
    }

    #[inline]
    pub(crate) fn index_of(&self, id: PeerId) -> Option<usize> {
        self.peers.get(id.index()).filter(|peer| peer.id == id).map(|_| id.index())
    }

    /// The index of a peer that takes new operations, dialling it if this is its first.
    #[inline]
    pub(crate) fn admit(&mut self, id: PeerId) -> Result<usize> {
        match self.peers.get(id.index()) {
            Some(peer) if peer.id == id && matches!(peer.stage, Stage::Joined) => Ok(id.index()),
            _ => self.admit_stranger(id),
        }
    }

    #[cold]
    fn admit_stranger(&mut self, id: PeerId) -> Result<usize> {
        self.check_peer(id)?;
        let p = id.index();
        if self.peers[p].stage == Stage::Dormant {
            if id == self.own {
                self.meet_self()?;
            } else {
                (self.peers[p].stage, self.peers[p].dialled) = (Stage::Meeting, true);
                self.outputs.push_back(Output::Dial(id));
            }
        }
        Ok(p)
    }

    /// Says why `id` takes no operations, if it does not.
    pub fn check_peer(&self, id: PeerId) -> Result<()> {
        let lost = |why| Err(Error::new(ErrorKind::PeerLost, format!("{id} {why}")));
        match self.index_of(id).map(|p| self.peers[p].stage) {
            Some(Stage::Leaving { .. }) => lost("was disconnected; connect again for a new id"),
            Some(_) => Ok(()),
            None => match self.roster.departed.iter().rfind(|departed| departed.id == id) {
                Some(departed) => Err(departed.error.clone()),
                None => lost("has left, or is not a peer of this endpoint"),
            },
        }
    }

    /// Posts an operation that waits for [`resolve_connect`](Self::resolve_connect).
    pub fn post_connect(&mut self, ticket: Ticket) -> OpId {
        self.ops.insert(ticket, Memory::Empty, Envelope::blank(self.own), State::Waiting)
    }

    /// Makes `op` complete when `peer` has joined, or with the error.
    pub fn resolve_connect(&mut self, op: OpId, peer: Result<PeerId>) {
        if self.ops.get(op).is_none_or(|op| op.is_over()) {
            return;
        }
        self.ops[op].envelope.peer = *peer.as_ref().unwrap_or(&self.own);
        match peer.and_then(|id| self.admit(id)) {
            Ok(p) if self.peers[p].has_joined() => self.finish(op),
            Ok(p) => {
                self.peers[p].dialled = true;
                self.peers[p].connects.push(op);
            }
            Err(error) => self.fail(op, error),
        }
    }

    /// The first connection to `p` is open.
    pub(crate) fn join(&mut self, p: usize) {
        let peer = &mut *self.peers[p];
        peer.stage = Stage::Joined;
        if peer.id != self.own {
            self.roster.events.push_back((PeerEvent::Joined(peer.id), !peer.dialled));
            self.roster.acceptable |= !peer.dialled;
        }
        self.news = true;
        std::mem::take(&mut peer.connects).into_iter().for_each(|op| self.finish(op));
        self.open_account(p);
        self.step_channels(p);
    }

    /// Runs the timers of `p`, and returns when the next one is due.
    pub(crate) fn tend(&mut self, p: usize) -> Option<Instant> {
        let peer = &mut *self.peers[p];
        let (id, mut next) = (peer.id, None);
        if let Stage::Leaving { owed, by } = peer.stage {
            if peer.outbox.acked >= owed || by <= self.now {
                self.roster.parting.push(id);
                return None;
            }
            next = Some(by);
        }
        if peer.inbox.ack_at.take_if(|at| *at <= self.now).is_some() {
            peer.inbox.ack_due = true;
            self.stir(p);
        }
        next = earliest(earliest(next, self.peers[p].inbox.ack_at), self.absorb_overdue(p));
        if self.peers[p].account.is_blocked() {
            self.top_up(p);
        }
        if let Some(log) = &mut self.peers[p].outbox.log {
            next = earliest(next, log.trim(self.now));
        }
        next = earliest(next, self.tend_meeting(p));
        let peer = &self.peers[self.index_of(id)?];
        if next.is_some() || peer.account.is_blocked() || !peer.announced.is_empty() {
            self.watch(p);
        }
        next
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        // Dropping a provider's endpoint ends all local access to the operations' memory.
        self.rails.iter_mut().for_each(|rail| rail.close());
        let unfenced = |id| self.index_of(id).is_none_or(|p| self.peers[p].unfenced);
        let exposed = self.ops.iter().filter(|(_, op)| {
            op.exposed && !matches!(op.state, State::Done) && unfenced(op.envelope.peer)
        });
        let (exposed, windows): (Vec<_>, _) =
            (exposed.map(|(op, _)| op).collect(), self.windows.lent(unfenced));
        exposed
            .into_iter()
            .for_each(|op| std::mem::forget(std::mem::take(&mut self.ops[op].memory)));
        self.windows.leak(&windows);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn departures_pile_up_only_for_a_user_who_reads_events() {
        for read in [false, true] {
            let mut roster = Roster { read, ..Roster::new(0) };
            for generation in 1..=2500 {
                let error = Error::new(ErrorKind::PeerLost, "gone");
                roster
                    .events
                    .push_back((PeerEvent::Left(PeerId::new(1, generation), error), false));
                roster.forget_unread(1);
            }
            assert_eq!(roster.events.len() > 2 * REMEMBERED + 2, read);
        }
    }
}
