//! The initiator's side: reads, writes and atomics, which take effect in the order of posting.
//!
//! Requests that travel the same way keep their order by themselves. A request that travels
//! another way waits until those before it are done.

use std::{
    collections::{BTreeMap, VecDeque},
    ptr::NonNull,
};

use foldhash::HashMap;
use weft_core::{Capabilities, Error, ErrorKind, Memory, Posted};

use super::{
    Atomic, Block, Direction, Refusal, RemoteKey, Rights,
    loan::{Direct, Loan},
    share::{Sharing, run},
};
use crate::{
    Engine, Envelope, OpId, PeerId, Tag, Ticket,
    engine::{Checked, Violation},
    flight::Flight,
    op::State,
    outbox::Halt,
    receive::read_only,
    transfer::{SHARE, front},
    wire::{Frame, Piece},
};

/// The most pieces that one initiator has in flight to one target.
pub(super) const IN_FLIGHT: usize = 1024;
/// A first request waits a round trip for direct access if its copy costs so many packets.
const WORTH_A_LOAN: usize = 4;

#[derive(Clone, Copy)]
enum Action {
    Move(Direction),
    Modify(Atomic),
}

#[derive(Clone, Copy, PartialEq, Eq, Default)]
enum Way {
    /// Frames that the target executes as they arrive.
    #[default]
    Put,
    /// Frames that the target answers later.
    Get,
    Provider(Direction),
    Mapped,
}

pub(crate) struct Request {
    pub(super) key: u64,
    action: Action,
    blocks: Vec<Block>,
    pub(super) extent: u64,
    notice: Option<Tag>,
    /// The next block, and how much of it has been issued.
    cursor: (usize, usize),
    pending: usize,
    /// It has begun by frames, or must.
    framed: bool,
}

impl Request {
    pub fn reads(&self) -> bool {
        matches!(self.action, Action::Move(Direction::Read))
    }

    fn right(&self) -> Rights {
        match self.action {
            Action::Move(Direction::Read) => Rights::READ,
            Action::Move(Direction::Write) => Rights::WRITE,
            Action::Modify(_) => Atomic::RIGHT,
        }
    }

    /// The next piece, of at most `most` bytes.
    fn peek(&self, most: usize) -> Option<Block> {
        let (Block { local, remote, len }, done) =
            (*self.blocks.get(self.cursor.0)?, self.cursor.1);
        Some(Block {
            local: local + done,
            remote: remote.saturating_add(done as u64),
            len: most.min(len - done),
        })
    }

    /// Like `peek`, and counts the piece as issued.
    pub(super) fn advance(&mut self, most: usize) -> Option<Block> {
        let (piece, (index, done)) = (self.peek(most)?, self.cursor);
        self.cursor = if done + piece.len == self.blocks[index].len {
            (index + 1, 0)
        } else {
            (index, done + piece.len)
        };
        Some(piece)
    }

    fn is_issued(&self) -> bool {
        self.cursor.0 == self.blocks.len()
    }
}

/// One peer's remote-memory traffic, in both directions.
#[derive(Default)]
pub(crate) struct Traffic {
    /// Requests with pieces yet to be issued.
    pub(super) queue: VecDeque<OpId>,
    pub(super) flying: usize,
    /// How those in flight travel.
    way: Way,
    pub(super) loans: HashMap<u64, Loan>,
    /// The direct loan that was used last.
    pub(super) latest: Option<(u64, Direct)>,
    pub(super) recalled: Vec<u64>,
    /// The windows that the peer has borrowed, and whether it has direct access.
    pub(super) lent: BTreeMap<u64, bool>,
    /// Why the write that is arriving is refused.
    pub(super) refusal: Option<Refusal>,
    pub(super) serving: usize,
    pub(super) sharing: Sharing,
}

impl Traffic {
    pub(super) fn forget(&mut self, key: u64) {
        self.loans.remove(&key);
        self.latest = None;
    }

    pub(super) fn is_using_loans(&self) -> bool {
        self.flying > 0 && matches!(self.way, Way::Provider(_))
    }
}

impl Engine {
    /// Posts a read into, or a write from, all of `memory`.
    #[inline(always)]
    pub fn post_move(
        &mut self,
        id: PeerId,
        key: RemoteKey,
        offset: u64,
        direction: Direction,
        memory: Memory,
        ticket: Ticket,
    ) -> OpId {
        let len = memory.len();
        let op = self.ops.insert(
            ticket,
            memory,
            Envelope { len, ..Envelope::blank(id) },
            State::Waiting,
        );
        let memory = &mut self.ops[op].memory;
        // SAFETY: copying at once touches no operation, so the bytes stay where they are.
        let done = unsafe {
            match direction {
                Direction::Read => match memory.as_mut_slice().map(NonNull::from) {
                    Some(mut into) if len < self.shared_from => {
                        self.read_at_once(id, key, offset, into.as_mut())
                    }
                    _ => false,
                },
                Direction::Write => match memory.as_slice().map(NonNull::from) {
                    Some(from) => self.write_at_once(id, key, offset, from.as_ref()),
                    None => false,
                },
            }
        };
        if done {
            self.finish(op);
        } else {
            self.request(
                op,
                key,
                Action::Move(direction),
                vec![Block { local: 0, remote: offset, len }],
                None,
            );
        }
        op
    }

    /// Posts a read or write of scattered blocks. After the last byte, `notice` goes as an empty message.
    #[expect(clippy::too_many_arguments, reason = "each is one part of the request")]
    pub fn post_batch(
        &mut self,
        id: PeerId,
        key: RemoteKey,
        direction: Direction,
        memory: Memory,
        mut blocks: Vec<Block>,
        notice: Option<Tag>,
        ticket: Ticket,
    ) -> OpId {
        let size = memory.len();
        if let Some(block) =
            blocks.iter().find(|block| block.local.saturating_add(block.len) > size)
        {
            let error = Error::new(
                ErrorKind::Invalid,
                format!("{block:?} goes beyond the {size} bytes of local memory"),
            );
            return self.refuse(ticket, memory, Envelope::blank(id), error);
        }
        if blocks.is_empty() {
            blocks.push(Block { local: 0, remote: 0, len: 0 });
        }
        let len = blocks.iter().fold(0usize, |sum, block| sum.saturating_add(block.len));
        let op = self.ops.insert(
            ticket,
            memory,
            Envelope { len, ..Envelope::blank(id) },
            State::Waiting,
        );
        self.request(op, key, Action::Move(direction), blocks, notice);
        op
    }

    /// Posts an atomic. Its completion has the old value in `envelope.data`.
    #[inline(always)]
    pub fn post_atomic(
        &mut self,
        id: PeerId,
        key: RemoteKey,
        offset: u64,
        atomic: Atomic,
        ticket: Ticket,
    ) -> OpId {
        let (data, len) = (self.atomic_at_once(id, key, offset, atomic), atomic.size());
        let op = self.ops.insert(
            ticket,
            Memory::Empty,
            Envelope { data, len, ..Envelope::blank(id) },
            State::Waiting,
        );
        if data.is_some() {
            self.finish(op);
        } else {
            self.request(
                op,
                key,
                Action::Modify(atomic),
                vec![Block { local: 0, remote: offset, len }],
                None,
            );
        }
        op
    }

    #[inline(never)]
    fn request(
        &mut self,
        op: OpId,
        key: RemoteKey,
        action: Action,
        blocks: Vec<Block>,
        notice: Option<Tag>,
    ) {
        if matches!(action, Action::Move(Direction::Read)) && !self.ops[op].memory.is_writable() {
            return self.fail(op, read_only());
        }
        let p = match self.admit(self.ops[op].envelope.peer) {
            Ok(p) => p,
            Err(error) => return self.fail(op, error),
        };
        let extent = blocks
            .iter()
            .map(|block| block.remote.saturating_add(block.len as u64))
            .max()
            .unwrap_or(0);
        let request = Request {
            key: key.0,
            action,
            blocks,
            extent,
            notice,
            cursor: (0, 0),
            pending: 0,
            framed: false,
        };
        self.ops[op].state = State::Remote;
        self.ops[op].rare.get_or_insert_default().request = Some(request);
        self.counters.remote_operations += 1;
        self.rank(p, op);
        self.peers[p].remote.queue.push_back(op);
        self.pump(p);
    }

    pub(super) fn request_of(&mut self, op: OpId) -> &mut Request {
        self.ops[op].request().expect("only requests are queued or in flight")
    }

    pub(crate) fn issue_requests(&mut self, p: usize) -> Halt {
        let mut share = SHARE;
        while let Some(&op) = self.peers[p].remote.queue.front() {
            let Some((way, direct)) = self.choose_way(p, op) else { break };
            let peer = &mut *self.peers[p];
            let remote = &mut peer.remote;
            let framed = matches!(way, Way::Put | Way::Get);
            let ordered = remote.flying == 0
                || remote.way == way && way != Way::Mapped && remote.recalled.is_empty();
            if !ordered || remote.flying >= IN_FLIGHT || framed && !peer.outbox.is_clear() {
                break;
            }
            if share == 0 {
                return Halt::Yield;
            }
            remote.way = way;
            let shared = match (self.request_of(op).action, direct.and_then(|direct| direct.mapped))
            {
                (Action::Move(direction), Some(window)) => {
                    self.share_round(p, op, direction, window)
                }
                _ => None,
            };
            let Some((len, answered)) = shared.or_else(|| self.issue_piece(p, op, way, direct))
            else {
                return Halt::Full;
            };
            self.peers[p].remote.flying += usize::from(answered);
            self.request_of(op).pending += usize::from(answered);
            share = share.saturating_sub(len + 256);
            if self.request_of(op).is_issued() {
                self.peers[p].remote.queue.pop_front();
                self.conclude(op);
            }
        }
        Halt::Idle
    }

    /// How the next piece of `op` travels, unless it must wait for a loan.
    fn choose_way(&mut self, p: usize, id: OpId) -> Option<(Way, Option<Direct>)> {
        let (len, contiguous) =
            (self.ops[id].envelope.len, !matches!(self.ops[id].memory, Memory::Vectored(_)));
        let capabilities = self.rails[self.peers[p].rail].info.capabilities;
        let request = self.request_of(id);
        let (key, action, extent, right) =
            (request.key, request.action, request.extent, request.right());
        let framed = Some((if request.reads() { Way::Get } else { Way::Put }, None));
        let able = capabilities.contains(match action {
            Action::Move(Direction::Read) => Capabilities::READ,
            Action::Move(Direction::Write) => Capabilities::WRITE,
            Action::Modify(_) => Capabilities::MAP,
        });
        if request.framed || !able || len == 0 {
            return framed;
        }
        let loan = self.peers[p].remote.loans.get(&key).copied();
        if loan.is_none() {
            self.peers[p].remote.loans.insert(key, Loan::Asked);
            self.tell(p, Frame::Borrow { key });
        }
        let packet = self.rails[self.peers[p].rail].info.costs.packet_bytes;
        match (loan, action) {
            (None | Some(Loan::Asked), _) if len / WORTH_A_LOAN >= packet => None,
            // The target words the refusal of anything else.
            (Some(Loan::Direct(direct)), _) if !direct.allows(extent, right) => framed,
            (Some(Loan::Direct(direct)), _) if direct.mapped.is_some() => {
                Some((Way::Mapped, Some(direct)))
            }
            (Some(Loan::Direct(direct)), Action::Move(direction)) if contiguous => {
                Some((Way::Provider(direction), Some(direct)))
            }
            _ => framed,
        }
    }

    /// Issues the next piece of `id`. Returns how much this core copied and whether the piece is still
    /// in flight, or `None` if there is no room.
    fn issue_piece(
        &mut self,
        p: usize,
        id: OpId,
        way: Way,
        direct: Option<Direct>,
    ) -> Option<(usize, bool)> {
        let path = self.peers[p].path?;
        let rail = &self.rails[path.rail];
        let most = match way {
            Way::Put => self.chunk(p),
            Way::Get => usize::MAX,
            Way::Provider(_) if !rail.has(Capabilities::CPU_COPY) => rail.info.limits.transfer,
            Way::Provider(_) => rail.info.limits.transfer.min(SHARE),
            Way::Mapped => SHARE,
        };
        let request = self.request_of(id);
        let (action, Block { local: at, remote: offset, len }) =
            (request.action, request.peek(most)?);
        let piece = Piece { op: id, key: request.key, offset, extent: request.extent };
        let local = front(self.ops[id].memory.range_at(at), len);
        let whole = way == Way::Get || matches!(action, Action::Modify(_));
        let len = if whole { len } else { local.len() };
        let request = self.request_of(id);
        let before = request.cursor;
        request.advance(len);
        request.framed |= direct.is_none();
        let last = request.is_issued();

        // SAFETY: the loan allows the request's whole extent.
        let mapped = direct
            .and_then(|direct| direct.mapped)
            .map(|start| unsafe { start.add(offset as usize) });
        let (mut answered, mut copied) = (true, len);
        match (action, mapped, direct) {
            (Action::Modify(atomic), Some(word), _) => {
                let op = &mut self.ops[id];
                // SAFETY: the word is within a mapped, writable window.
                op.envelope.data = unsafe { atomic.apply(word) };
                op.error = op.envelope.data.is_none().then(|| Refusal::Alignment {}.into());
                answered = false;
            }
            (Action::Modify(atomic), None, _) => {
                self.tell(p, Frame::Modify { op: id, key: piece.key, offset, atomic })
            }
            (Action::Move(direction), Some(there), _) => {
                let (reads, whole) = (direction == Direction::Read, self.ops[id].envelope.len);
                // SAFETY: both hold `len` bytes, and the side that is written is writable.
                unsafe { run((local.cast(), there, len), reads, whole) };
                answered = false;
            }
            (Action::Move(direction), None, Some(direct)) => {
                let (remote, reads) = (direct.span.at(offset), direction == Direction::Read);
                match self.post_transfer(p, id, local, remote, reads) {
                    Ok(Posted::Done) => answered = false,
                    Ok(Posted::Pending) => {
                        self.flights.push(path.rail, path.conn, Flight::Remote(id));
                        copied = 0;
                    }
                    refused => {
                        let request = self.request_of(id);
                        (request.cursor, request.framed) = (before, refused.is_err());
                        return refused.is_err().then_some((0, false));
                    }
                }
            }
            (Action::Move(Direction::Read), None, None) => {
                self.tell(p, Frame::Get { piece, len, local: at });
                copied = 0;
            }
            (Action::Move(Direction::Write), None, None) => {
                answered = last;
                self.enqueue(p, &Frame::Put { piece, last: answered }, self.body_of(p, id, local));
            }
        }
        Some((copied, answered))
    }

    pub(crate) fn on_outcome(
        &mut self,
        p: usize,
        id: OpId,
        refusal: Option<Refusal>,
        value: Option<u64>,
    ) -> Checked {
        let peer = &mut *self.peers[p];
        let op = self
            .ops
            .get_mut(id)
            .filter(|op| op.envelope.peer == peer.id && !peer.remote.is_using_loans());
        let Some(op) = op else { return Err(Violation("answered an unknown request")) };
        let key = match op.request() {
            Some(request) if request.pending > 0 => request.key,
            _ => return Err(Violation("answered a request twice")),
        };
        op.envelope.data = value;
        if let Some(refusal) = refusal {
            op.error.get_or_insert_with(|| refusal.into());
            if matches!(refusal, Refusal::Unknown {}) {
                peer.remote.forget(key);
            }
        }
        self.on_piece_done(p, id);
        Ok(())
    }

    pub(crate) fn on_piece_done(&mut self, p: usize, op: OpId) {
        self.peers[p].remote.flying -= 1;
        self.request_of(op).pending -= 1;
        self.conclude(op);
        self.return_loans(p);
        if !self.peers[p].remote.queue.is_empty() {
            self.stir(p);
        }
    }

    /// Completes a request, and sends its notice, if all of its pieces are done.
    fn conclude(&mut self, id: OpId) {
        let request = self.request_of(id);
        if !request.is_issued() || request.pending > 0 {
            return;
        }
        let notice = request.notice;
        if notice.is_some()
            && let Err(leaving) = self.check_peer(self.ops[id].envelope.peer)
        {
            return self.fail(id, leaving);
        }
        if let Some(tag) = notice.filter(|_| self.ops[id].error.is_none()) {
            let envelope = Envelope::new(self.ops[id].envelope.peer, tag, 0);
            let notice = self.ops.insert(Ticket::IGNORED, Memory::Empty, envelope, State::Waiting);
            // Flushes that waited for the request now wait for its notice.
            self.ops[notice].rank = std::mem::take(&mut self.ops[id].rank);
            self.submit(notice, tag.space);
        }
        self.finish(id);
    }

    /// The path has closed with these pieces in flight. Reads and writes can safely be done again.
    pub(crate) fn restart_requests(&mut self, p: usize, mut pieces: Vec<OpId>) {
        let remote = &mut self.peers[p].remote;
        remote.flying -= pieces.len();
        (remote.loans, remote.latest) = Default::default();
        pieces.dedup();
        for op in pieces.into_iter().rev() {
            let request = self.request_of(op);
            let was_issued = request.is_issued();
            (request.cursor, request.pending) = ((0, 0), 0);
            if was_issued {
                self.peers[p].remote.queue.push_front(op);
            }
        }
        self.return_loans(p);
    }
}
