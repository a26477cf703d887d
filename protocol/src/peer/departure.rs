//! How a peer leaves, and what becomes of its operations.

use std::time::Duration;

use weft_core::{Error, ErrorKind, Result};

use crate::{Engine, OpId, Output, PeerId, op::State, wire::Control};

use super::{Departed, PeerEvent, REMEMBERED, Stage};

/// What the endpoint holds of a peer that is about to be lost.
#[derive(Clone, Default)]
struct Remains {
    ops: Vec<OpId>,
    /// The places of its unmatched messages, oldest first.
    messages: Vec<u32>,
}

fn disconnected() -> Error {
    Error::new(ErrorKind::PeerLost, "the connection was closed by `disconnect`")
}

impl Engine {
    /// Drops a peer once what has been sent to it has arrived, or after `patience`.
    /// Its operations that are still pending then fail.
    pub fn disconnect(&mut self, id: PeerId, patience: Duration) {
        let Some(p) = self.index_of(id).filter(|_| id != self.own) else { return };
        let peer = &mut *self.peers[p];
        let owed = peer.outbox.owed();
        if patience.is_zero() || !peer.has_joined() {
            self.lose(p, &disconnected());
        } else if peer.stage == Stage::Joined {
            (peer.stage, peer.quick) = (Stage::Leaving { owed, by: self.now + patience }, 0);
            if peer.outbox.acked < owed {
                self.ping(p);
                self.watch(p);
            } else {
                self.roster.parting.push(id);
                self.stir(p);
            }
        }
    }

    /// Drops the disconnected peers that have nothing left to wait for, all in one pass.
    pub(crate) fn part(&mut self) {
        let parting = std::mem::take(&mut self.roster.parting).into_iter();
        let present = parting.filter(|id| self.index_of(*id).is_some());
        self.lose_all(&present.map(|id| (id, disconnected())).collect::<Vec<_>>());
    }

    /// The control connections of these peers have ended: each closed it, exited or vanished, or was
    /// never reached. A call takes one pass over the endpoint, however many it names.
    pub fn on_down(&mut self, peers: &[(PeerId, Error)]) {
        peers.iter().for_each(|(id, _)| self.hear_out(*id));
        let cause = |(id, error): &(PeerId, Error)| {
            let peer = &self.peers[self.index_of(*id)?];
            // A leader that gives up on a connect can only pass on words, but the limit may be ours.
            let exhausted = !peer.has_joined() && peer.meeting.hit_a_limit();
            let kind = if exhausted { ErrorKind::Exhausted } else { error.kind() };
            Some((*id, Error::new(kind, error.to_string())))
        };
        self.lose_all(&peers.iter().filter_map(cause).collect::<Vec<_>>());
    }

    /// Delivers what a peer sent before it went.
    fn hear_out(&mut self, id: PeerId) {
        let mut fruitless = 0;
        for _ in 0..1 << 16 {
            let Some(p) = self.index_of(id) else { return };
            let peer = &self.peers[p];
            let Some(rail) = peer.meeting.rail_in_use(peer.path).filter(|_| fruitless < 64) else {
                break;
            };
            let before = peer.position();
            self.delivered = false;
            if !self.drive(rail) {
                fruitless += 32;
            } else if self.peers.get(p).is_some_and(|peer| peer.position() == before) {
                fruitless += 1;
            } else {
                fruitless = 0;
            }
        }
    }

    /// A peer that was closed has closed its own end, or exited, and so writes no memory any more.
    pub fn on_gone(&mut self, id: PeerId) {
        let (ops, windows) = self.roster.quarantine.remove(&id).unwrap_or_default();
        ops.into_iter().for_each(|op| self.unpin(op));
        windows.into_iter().for_each(|key| self.release_window(key, id));
    }

    /// Whether memory waits for an [`on_gone`](Self::on_gone). Dropping the engine then leaks it.
    pub fn has_quarantine(&self) -> bool {
        !self.roster.quarantine.is_empty()
    }

    /// Ends a peer, and fails every operation that involves it.
    #[cold]
    pub(crate) fn lose(&mut self, p: usize, cause: &Error) {
        self.lose_all(&[(self.peers[p].id, cause.clone())]);
    }

    /// Nothing lists operations or messages by peer, so one search serves all who leave together.
    /// What it finds stays complete, since ending a peer posts nothing and matches nothing.
    fn lose_all(&mut self, lost: &[(PeerId, Error)]) {
        let mut ids: Vec<PeerId> = lost.iter().map(|(id, _)| *id).collect();
        ids.sort_unstable();
        let (Some(&first), Some(&last)) = (ids.first(), ids.last()) else { return };
        // The bounds spare a lone departure the search.
        let find = |id| if id < first || id > last { None } else { ids.binary_search(&id).ok() };
        let mut remains = vec![Remains::default(); ids.len()];
        for (id, op) in self.ops.iter().filter(|(_, op)| !matches!(op.state, State::Done)) {
            if let Some(at) = find(op.envelope.peer) {
                remains[at].ops.push(id);
            }
        }
        if ids.iter().any(|id| self.peers[id.index()].account.stored > 0) {
            for (place, sender) in self.unmatched.senders() {
                if let Some(at) = find(sender) {
                    remains[at].messages.push(place);
                }
            }
        }
        for (id, cause) in lost {
            if let (Some(p), Some(at)) = (self.index_of(*id), find(*id)) {
                self.end_peer(p, cause, std::mem::take(&mut remains[at]));
            }
        }
    }

    fn end_peer(&mut self, p: usize, cause: &Error, Remains { mut ops, messages }: Remains) {
        self.sever(p);
        let peer = self.peers.remove(p);
        let (id, joined) = (peer.id, peer.has_joined());
        let error = cause.context(if joined {
            format!("{id} is lost")
        } else {
            format!("connecting to {id}")
        });
        tracing::debug!(%error, "peer left");
        self.close_account(&peer);
        self.forget_incomplete(&messages);
        self.forget_probes(id);

        ops.sort_unstable();
        let mut delivered =
            peer.outbox.acked >= peer.outbox.owed() && peer.flushes.is_settled() && joined;
        let (mut quarantined, mut failed) = (Vec::new(), None);
        for op in ops {
            let Some(state) = self.ops.get_mut(op).filter(|op| !matches!(op.state, State::Done))
            else {
                continue;
            };
            if let State::Posted(selector) = &state.state {
                self.posted.remove(selector, op);
            }
            self.probes.remove(op);
            delivered &= state.rank == 0;
            failed = (state.rank != 0).then_some(op).or(failed);
            // All that pinned it went with the peer.
            state.pins = u32::from(state.exposed && peer.unfenced);
            if state.pins > 0 {
                quarantined.push(op);
            }
            self.fail(op, error.clone());
        }
        let windows = self.forget_borrower(&peer);
        if !quarantined.is_empty() || !windows.is_empty() {
            self.roster.quarantine.insert(id, (quarantined, windows));
        }

        self.say(id, &Control::Goodbye { frames: peer.inbox.frames }, Vec::new());
        self.outputs.push_back(Output::Close(id, cause.clone()));
        if joined && id != self.own {
            self.roster.events.push_back((PeerEvent::Left(id, error.clone()), false));
            self.roster.forget_unread(self.peers.len());
        }
        if self.roster.departed.len() == REMEMBERED {
            self.roster.departed.pop_front();
        }
        self.roster.departed.push_back(Departed { id, error, delivered, failed });
        self.news = true;
    }

    /// The loss of a peer that failed a send whose completion has not been taken, if there is one.
    pub fn unreported_loss(&self) -> Result<()> {
        let untaken = |op| self.ops.get(op).is_some();
        let lost = self.roster.departed.iter().find(|peer| peer.failed.is_some_and(untaken));
        lost.map_or(Ok(()), |peer| Err(peer.error.clone()))
    }

    /// Ends every peer at once. Only [`on_gone`](Self::on_gone) and outputs are of use afterwards.
    pub fn shut_down(&mut self) {
        let closed = Error::new(ErrorKind::PeerLost, "the endpoint was closed");
        let all = self.peers.iter().rev().map(|(_, peer)| (peer.id, closed.clone()));
        self.lose_all(&all.collect::<Vec<_>>());
    }
}
