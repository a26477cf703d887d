//! How a peer leaves, and what becomes of its operations.

use std::time::Duration;

use weft_core::{Error, ErrorKind, Result};

use crate::{Engine, OpId, Output, PeerId, op::State, wire::Control};

use super::{Departed, PeerEvent, REMEMBERED, Stage};

impl Engine {
    /// Drops a peer once what has been sent to it has arrived, or after `patience`.
    /// Its operations that are still pending then fail.
    pub fn disconnect(&mut self, id: PeerId, patience: Duration) {
        let Some(p) = self.index_of(id).filter(|_| id != self.own) else { return };
        let peer = &mut *self.peers[p];
        let owed = peer.outbox.owed();
        if peer.stage == Stage::Joined && peer.outbox.acked < owed && !patience.is_zero() {
            (peer.stage, peer.quick) = (Stage::Leaving { owed, by: self.now + patience }, 0);
            self.ping(p);
            self.watch(p);
        } else if patience.is_zero() || !matches!(peer.stage, Stage::Leaving { .. }) {
            self.lose(
                p,
                &Error::new(ErrorKind::PeerLost, "the connection was closed by `disconnect`"),
            );
        }
    }

    /// The control connection has ended: the peer closed it, exited or vanished, or was never reached.
    pub fn on_down(&mut self, id: PeerId, error: &Error) {
        // What it sent before it went is still delivered.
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
        if let Some(p) = self.index_of(id) {
            // A leader that gives up on a connect can only pass on words, but the limit may be ours.
            let exhausted = !self.peers[p].has_joined() && self.peers[p].meeting.hit_a_limit();
            let kind = if exhausted { ErrorKind::Exhausted } else { error.kind() };
            self.lose(p, &Error::new(kind, error.to_string()));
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
        self.forget_incomplete(id, &peer);
        self.forget_probes(id);

        let involved = self
            .ops
            .iter()
            .filter(|(_, op)| op.envelope.peer == id && !matches!(op.state, State::Done));
        let mut involved: Vec<OpId> = involved.map(|(op, _)| op).collect();
        involved.sort_unstable();
        let mut delivered =
            peer.outbox.acked >= peer.outbox.owed() && peer.flushes.is_settled() && joined;
        let (mut quarantined, mut failed) = (Vec::new(), None);
        for op in involved {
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
        let all: Vec<usize> = self.peers.iter().map(|(p, _)| p).collect();
        all.into_iter().rev().for_each(|p| self.lose(p, &closed));
    }
}
