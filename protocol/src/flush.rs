//! Waiting until everything sent so far has been delivered.

use std::collections::VecDeque;

use weft_core::{Memory, Result};

use crate::{Engine, Envelope, OpId, PeerId, Ticket, op::State, wire::Frame};

struct Flush {
    op: OpId,
    /// How many operations, posted since the flush before it, are not over.
    waiting: usize,
    /// How many frames must be acknowledged, once no earlier operation is left.
    frames: Option<u64>,
}

#[derive(Default)]
pub(crate) struct Flushes {
    queue: VecDeque<Flush>,
    /// How many operations, posted since the last flush, are not over.
    waiting: usize,
}

impl Flushes {
    pub fn is_settled(&self) -> bool {
        self.waiting == 0 && self.queue.iter().all(|flush| flush.waiting == 0)
    }

    /// Whether no more than one operation is under way.
    pub fn is_quiet(&self) -> bool {
        self.waiting <= 1 && self.queue.is_empty()
    }

    /// The count that an operation of `rank` is in.
    fn count_of(&mut self, rank: u64) -> &mut usize {
        let at = self.queue.partition_point(|flush| flush.op.serial < rank);
        self.queue.get_mut(at).map_or(&mut self.waiting, |flush| &mut flush.waiting)
    }

    /// Withdraws a flush. False if `op` is none.
    pub fn remove(&mut self, op: OpId) -> bool {
        let at = self.queue.binary_search_by_key(&op, |flush| flush.op).ok();
        let removed = at.and_then(|at| self.queue.remove(at));
        removed.map(|flush| *self.count_of(op.serial) += flush.waiting).is_some()
    }
}

impl Engine {
    /// Posts a flush: it completes when every earlier send, channel send and remote operation to
    /// this peer has been delivered.
    pub fn post_flush(&mut self, id: PeerId, ticket: Ticket) -> OpId {
        let op = self.ops.insert(ticket, Memory::Empty, Envelope::blank(id), State::Waiting);
        match self.start_flush(id, op) {
            Ok(()) => {}
            Err(_) if self.roster.left_satisfied(id) => self.finish(op),
            Err(error) => self.fail(op, error),
        }
        op
    }

    fn start_flush(&mut self, id: PeerId, op: OpId) -> Result<()> {
        if self.index_of(id).is_none() {
            return self.check_peer(id);
        }
        let flushes = &mut self.peers[id.index()].flushes;
        flushes.queue.push_back(Flush {
            op,
            waiting: std::mem::take(&mut flushes.waiting),
            frames: None,
        });
        self.advance_flushes(id.index());
        Ok(())
    }

    /// The peers that have not acknowledged everything, other than the endpoint itself.
    pub fn unflushed(&self) -> Vec<PeerId> {
        let peers = self.peers.iter().map(|(_, peer)| peer).filter(|peer| peer.id != self.own);
        let owed = peers
            .filter(|peer| !peer.flushes.is_settled() || peer.outbox.acked < peer.outbox.owed());
        owed.map(|peer| peer.id).collect()
    }

    /// Makes later flushes of `p` wait for `id`.
    pub(crate) fn rank(&mut self, p: usize, id: OpId) {
        let op = &mut self.ops[id];
        if op.rank == 0 {
            op.rank = id.serial;
            self.peers[p].flushes.waiting += 1;
        }
    }

    pub(crate) fn settle_rank(&mut self, id: PeerId, rank: u64) {
        if let Some(p) = self.index_of(id) {
            *self.peers[p].flushes.count_of(rank) -= 1;
            self.advance_flushes(p);
        }
    }

    pub(crate) fn advance_flushes(&mut self, p: usize) {
        loop {
            let peer = &mut *self.peers[p];
            let Some(flush) = peer.flushes.queue.front_mut().filter(|flush| flush.waiting == 0)
            else {
                break;
            };
            let asked = flush.frames.is_some();
            if peer.outbox.acked < *flush.frames.get_or_insert(peer.outbox.owed()) {
                if !asked {
                    self.ping(p);
                }
                break;
            }
            let op = flush.op;
            peer.flushes.queue.pop_front();
            self.finish(op);
        }
    }

    /// Asks for an acknowledgement of all frames so far.
    pub(crate) fn ping(&mut self, p: usize) {
        self.tell(p, Frame::Ping {});
    }
}
