//! Large copies between mapped memories, shared with the target's core if that has time.
//!
//! The initiator lists a round of copies on a board that both map, and works it from the front. The
//! target is invited to work it from the back. A target that does not come costs nothing but the
//! invitation, so the transfer never depends on one that is stopped or busy.

use std::{
    ptr::NonNull,
    sync::atomic::{AtomicU64, Ordering::*},
};

use weft_core::{Access, Capabilities, RemoteSpan};

use super::{Direction, Rights, loan::copy};
use crate::{
    Engine, Envelope, OpId, Ticket,
    codec::record,
    op::State,
    rail::Rail,
    wire::{Exported, Frame},
};

/// A copy that costs less than so many packets is over before a second core could join in.
const WORTH_SHARING: usize = 16;
const TASKS: usize = 128;
/// The most bytes in one round, which each side works through without a pause.
const ROUND: usize = 8 << 20;
/// After so many rounds in a row without help, only one in as many is offered.
const PATIENCE: u32 = 16;

#[repr(C)]
struct Board {
    /// The round's number, and the first and the end of the tasks that nobody has taken.
    open: AtomicU64,
    _own_line: [u64; 15],
    /// The offset in the initiator's memory, the offset in the window, and the length.
    tasks: [[AtomicU64; 3]; TASKS],
}

impl Board {
    /// Takes the first or the last open task of `round`, if `allowed` accepts it.
    fn take<T>(
        &self,
        round: u32,
        last: bool,
        mut allowed: impl FnMut([u64; 3]) -> Option<T>,
    ) -> Option<T> {
        let mut open = self.open.load(Acquire);
        loop {
            let (first, end) = (usize::from((open >> 16) as u16), usize::from(open as u16));
            if (open >> 32) as u32 != round || first >= end {
                return None;
            }
            // Read before it is taken, because a later round may overwrite it afterwards.
            let task = self
                .tasks
                .get(if last { end - 1 } else { first })?
                .each_ref()
                .map(|word| word.load(Relaxed));
            let task = allowed(task)?;
            match self.open.compare_exchange(
                open,
                if last { open - 1 } else { open + (1 << 16) },
                AcqRel,
                Acquire,
            ) {
                Ok(_) => return Some(task),
                Err(changed) => open = changed,
            }
        }
    }
}

/// An invitation to help with a round.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Invitation {
    op: OpId,
    key: u64,
    round: u32,
    reads: bool,
    /// The initiator's memory, and its board as an address and a key on the same path.
    memory: Exported,
    len: usize,
    board: u64,
    board_key: u64,
}
record!(Invitation { op, key, round, reads, memory, len, board, board_key });

/// The initiator's side, for one target.
#[derive(Default)]
pub(super) struct Sharing {
    /// Owns the board. It never completes, so the board lasts until the target is gone.
    board: Option<OpId>,
    round: u32,
    unhelped: u32,
}

/// The size from which a copy between mapped memories is offered to the target.
pub(crate) fn shared_from(rails: &[Rail]) -> usize {
    let mapping = rails.iter().filter(|rail| rail.has(Capabilities::MAP));
    let sizes = mapping.map(|rail| rail.info.costs.packet_bytes.saturating_mul(WORTH_SHARING));
    sizes.min().unwrap_or(usize::MAX)
}

impl Engine {
    /// Copies the next round of request `id` together with its target, whose window is mapped at
    /// `window`. Returns the bytes copied and whether an `Outcome` will follow, or `None` if it did nothing.
    pub(super) fn share_round(
        &mut self,
        p: usize,
        id: OpId,
        direction: Direction,
        window: NonNull<u8>,
    ) -> Option<(usize, bool)> {
        let (op, peer) = (&self.ops[id], &mut *self.peers[p]);
        let (reads, total, len) = (direction == Direction::Read, op.envelope.len, op.memory.len());
        if total < self.shared_from || reads && op.borrowed || !peer.outbox.is_clear() {
            return None;
        }
        let sharing = &mut peer.remote.sharing;
        sharing.round = sharing.round.wrapping_add(1);
        let round = sharing.round;
        if sharing.unhelped >= PATIENCE && !round.is_multiple_of(PATIENCE) {
            return None;
        }
        let access =
            if reads { Access::LOCAL_WRITE | Access::REMOTE_WRITE } else { Access::REMOTE_READ };
        let memory = self.export(p, id, access).filter(|memory| memory.span.mapped)?;
        let (board, remote) = self.board(p)?;
        // SAFETY: the buffer is large enough and aligned, lasts as long as the peer, and is used only atomically.
        let board = unsafe { board.as_ref() };

        let local = self.ops[id].memory.range_at(0).cast::<u8>();
        let request = self.request_of(id);
        let (key, most) = (request.key, (total / 16).clamp(32 << 10, 256 << 10));
        let (mut count, mut bytes) = (0, 0);
        while count < TASKS
            && bytes < ROUND
            && let Some(block) = request.advance(most)
        {
            for (word, value) in
                board.tasks[count].iter().zip([block.local as u64, block.remote, block.len as u64])
            {
                word.store(value, Relaxed);
            }
            (count, bytes) = (count + 1, bytes + block.len);
        }
        let extent = request.extent;
        board.open.store(u64::from(round) << 32 | count as u64, Release);
        self.ops[id].exposed = reads;
        let invitation = Invitation {
            op: id,
            key,
            round,
            reads,
            memory,
            len,
            board: remote.address,
            board_key: remote.key,
        };
        self.tell(p, Frame::Help { invitation });

        let mut mine = 0;
        let within = |[here, there, size]: [u64; 3]| {
            let fits = here.checked_add(size)? <= len as u64 && there.checked_add(size)? <= extent;
            // SAFETY: both offsets are within their memories.
            fits.then(|| unsafe {
                (local.add(here as usize), window.add(there as usize), size as usize)
            })
        };
        while let Some(task) = board.take(round, false, within) {
            // SAFETY: the task is within both memories, and nobody else has it.
            unsafe { run(task, reads, total) };
            mine += 1;
        }
        let sharing = &mut self.peers[p].remote.sharing;
        sharing.unhelped = if mine < count { 0 } else { sharing.unhelped.saturating_add(1) };
        Some((bytes, mine < count))
    }

    fn board(&mut self, p: usize) -> Option<(NonNull<Board>, RemoteSpan)> {
        let peer = &mut *self.peers[p];
        let owner = match peer.remote.sharing.board {
            Some(owner) => owner,
            None => {
                let memory =
                    self.rails[peer.rail].offered.domain.allocate(size_of::<Board>()).ok()?;
                let owner = self.ops.insert(
                    Ticket::IGNORED,
                    memory.into(),
                    Envelope::blank(peer.id),
                    State::Waiting,
                );
                self.ops[owner].exposed = true;
                *peer.remote.sharing.board.insert(owner)
            }
        };
        let remote = self.export(p, owner, Access::all())?.span;
        let board = self.ops[owner].memory.range_at(0).cast::<Board>();
        (remote.mapped && board.is_aligned()).then_some((board, remote))
    }

    /// Takes what is left of a round from the back, and answers if that was anything.
    pub(crate) fn on_help(&mut self, p: usize, invitation: Invitation) {
        let Invitation { op, key, round, reads, memory, len, board, board_key } = invitation;
        let Some(path) = self.peers[p].path.filter(|path| path.generation == memory.generation)
        else {
            return;
        };
        let endpoint = self.rails[path.rail].endpoint();
        let board = RemoteSpan { address: board, key: board_key, mapped: true };
        let board = endpoint.map(path.conn, board, size_of::<Board>()).map(NonNull::cast::<Board>);
        let (Some(board), Some(theirs)) =
            (board.filter(|at| at.is_aligned()), endpoint.map(path.conn, memory.span, len))
        else {
            return;
        };
        // SAFETY: it stays mapped until the connection closes, and is used only atomically.
        let board = unsafe { board.as_ref() };
        let right = if reads { Rights::READ } else { Rights::WRITE };
        let mut within = |[here, there, size]: [u64; 3]| {
            let window = self.windows.reach(key, there, size as usize, 0, right).ok()?;
            // SAFETY: the offset is within the initiator's memory.
            (here.checked_add(size)? <= len as u64)
                .then(|| (unsafe { theirs.add(here as usize) }, window, size as usize))
        };
        let mut helped = false;
        while let Some(task) = board.take(round, true, &mut within) {
            // SAFETY: the task is within both memories and the key's rights, and nobody else has it.
            unsafe { run(task, reads, len) };
            helped = true;
        }
        if helped {
            self.counters.copies_shared += 1;
            self.tell(p, Frame::Outcome { op, refusal: None, value: None });
        }
    }
}

/// Copies one part of a request of `whole` bytes.
///
/// # Safety
/// Both addresses are valid for the length, and the one that is copied to is writable.
pub(super) unsafe fn run(
    (local, window, len): (NonNull<u8>, NonNull<u8>, usize),
    reads: bool,
    whole: usize,
) {
    let (from, to) = if reads { (window, local) } else { (local, window) };
    // SAFETY: the caller's promise.
    unsafe { copy(NonNull::slice_from_raw_parts(from, len), to, whole) };
}
