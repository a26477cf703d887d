//! The target's side: exposed memory, the requests that it serves, and revoking it.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, RandomState},
    ptr::NonNull,
    sync::atomic::{Ordering, fence},
    time::{Duration, Instant},
};

use foldhash::HashMap;
use weft_core::{Access, Capabilities, Error, ErrorKind, Memory, MemoryRegion, Result, Span};

use super::{Atomic, Refusal, RemoteKey, Rights, request::IN_FLIGHT};
use crate::{
    Engine, Envelope, OpId, PeerId, Ticket, earliest,
    engine::{Checked, Violation},
    inbox::Target,
    op::State,
    outbox::Body,
    peer::Peer,
    receive::read_only,
    transfer::Job,
    wire::{Exported, Frame, Piece},
};

/// A borrower that has not returned its loan after this long is fenced, where it can reconnect.
const RECALL_TIMEOUT: Duration = Duration::from_secs(1);
/// No window has this key.
const NO_KEY: u64 = 0;

struct Window {
    // Before `memory`, so that they are dropped first. A cached registration would reach too far.
    regions: Vec<(usize, Box<dyn MemoryRegion>)>,
    memory: Memory,
    rights: Rights,
    /// Who has asked for it, and whether they got direct access.
    borrowers: BTreeMap<PeerId, bool>,
    revoke: Option<OpId>,
}

#[derive(Default)]
pub(crate) struct Windows {
    open: HashMap<u64, Window>,
    /// A keyed hash of a counter gives keys that cannot be guessed.
    secret: RandomState,
    made: u64,
    /// Revokes that wait for borrowers, and when to stop waiting.
    recalls: Vec<(u64, Instant)>,
}

impl Windows {
    fn live(&mut self, key: u64) -> Option<&mut Window> {
        self.open.get_mut(&key).filter(|window| window.revoke.is_none())
    }

    /// The memory from `offset` on, unless it has been revoked.
    pub fn room(&mut self, key: u64, offset: usize) -> Option<NonNull<[u8]>> {
        Some(self.live(key)?.memory.range_at(offset))
    }

    /// The address of `len` bytes at `offset`, if they and all up to `extent` allow `right`.
    #[inline(always)]
    pub(super) fn reach(
        &mut self,
        key: u64,
        offset: u64,
        len: usize,
        extent: u64,
        right: Rights,
    ) -> Result<NonNull<u8>, Refusal> {
        let window = self.live(key).ok_or(Refusal::Unknown {})?;
        let size = window.memory.range_at(0).len();
        if !window.rights.contains(right) {
            Err(Refusal::Right { rights: window.rights.bits() })
        } else if offset.saturating_add(len as u64).max(extent) > size as u64 {
            Err(Refusal::Range { len: size })
        } else {
            Ok(window.memory.range_at(offset as usize).cast())
        }
    }

    /// The windows that a peer which cannot be fenced may still reach.
    pub fn lent(&self, unfenced: impl Fn(PeerId) -> bool) -> Vec<u64> {
        let reached = |window: &Window| {
            window.borrowers.iter().any(|(peer, direct)| *direct && unfenced(*peer))
        };
        self.open.iter().filter(|(_, window)| reached(window)).map(|(key, _)| *key).collect()
    }

    pub fn leak(&mut self, keys: &[u64]) {
        keys.iter()
            .filter_map(|key| self.open.remove(key))
            .for_each(|window| std::mem::forget(window.memory));
    }
}

impl Engine {
    /// Lets the holders of the returned key reach `memory`, until it is revoked.
    pub fn expose(&mut self, memory: Memory, rights: Rights) -> Result<RemoteKey, (Error, Memory)> {
        let windows = &mut self.windows;
        let mut key = NO_KEY;
        while key == NO_KEY || windows.open.contains_key(&key) {
            windows.made += 1;
            key = windows.secret.hash_one(windows.made);
        }
        self.expose_as(RemoteKey(key), memory, rights).map(|()| RemoteKey(key))
    }

    /// As [`expose`](Self::expose), under a key that is neither zero nor in use.
    pub fn expose_as(
        &mut self,
        key: RemoteKey,
        memory: Memory,
        rights: Rights,
    ) -> Result<(), (Error, Memory)> {
        if key.0 == NO_KEY || self.windows.open.contains_key(&key.0) {
            let why = "this remote key is zero or in use; choose another, or revoke it first";
            return Err((Error::new(ErrorKind::Invalid, why), memory));
        }
        if memory.as_slice().is_none() {
            return Err((
                Error::new(ErrorKind::Invalid, "exposed memory must be in one piece"),
                memory,
            ));
        }
        if rights.intersects(Rights::WRITE | Rights::ATOMIC) && !memory.is_writable() {
            return Err((read_only(), memory));
        }
        self.windows.open.insert(
            key.0,
            Window {
                regions: Vec::new(),
                memory,
                rights,
                borrowers: BTreeMap::new(),
                revoke: None,
            },
        );
        Ok(())
    }

    /// Copies out of this endpoint's own exposed memory.
    #[inline]
    pub fn read_exposed(&mut self, key: RemoteKey, offset: u64, into: &mut [u8]) -> Result<()> {
        let from = self.windows.reach(key.0, offset, into.len(), 0, Rights::empty())?;
        // SAFETY: the range is within the window, to which no reference exists.
        unsafe { from.as_ptr().copy_to(into.as_mut_ptr(), into.len()) };
        fence(Ordering::Acquire);
        Ok(())
    }

    /// Copies into this endpoint's own exposed memory.
    #[inline]
    pub fn write_exposed(&mut self, key: RemoteKey, offset: u64, from: &[u8]) -> Result<()> {
        if self.windows.live(key.0).is_some_and(|window| !window.memory.is_writable()) {
            return Err(read_only());
        }
        let into = self.windows.reach(key.0, offset, from.len(), 0, Rights::empty())?;
        fence(Ordering::Release);
        // SAFETY: the range is within the window, which is writable and to which no reference exists.
        unsafe { into.as_ptr().copy_from(from.as_ptr(), from.len()) };
        Ok(())
    }

    /// Posts a revoke. It completes, with the memory, once no peer can reach that any more.
    pub fn post_revoke(&mut self, key: RemoteKey, ticket: Ticket) -> OpId {
        let op = self.ops.insert(ticket, Memory::Empty, Envelope::blank(self.own), State::Waiting);
        let Some(window) = self.windows.live(key.0) else {
            self.fail(op, Refusal::Unknown {}.into());
            return op;
        };
        window.revoke = Some(op);
        for (peer, direct) in window.borrowers.clone() {
            let Some(p) = self.index_of(peer) else { continue };
            self.tell(p, Frame::Recall { key: key.0 });
            if !direct {
                self.peers[p].remote.lent.remove(&key.0);
            }
        }
        self.windows.recalls.push((key.0, self.now + RECALL_TIMEOUT));
        self.release_window(key.0, PeerId::from_bits(0));
        op
    }

    /// `peer` can no longer reach a window directly. Completes a revoke that waited only for that.
    pub(crate) fn release_window(&mut self, key: u64, peer: PeerId) {
        let Some(window) = self.windows.open.get_mut(&key) else { return };
        window.borrowers.remove(&peer);
        if let Some(op) = window.revoke.filter(|_| !window.borrowers.values().any(|direct| *direct))
            && let Some(Window { regions, memory, .. }) = self.windows.open.remove(&key)
            && self.ops.get(op).is_some_and(|op| !op.is_over())
        {
            drop(regions);
            self.ops[op].memory = memory;
            self.finish(op);
        }
    }

    /// Fences the borrowers that revokes have waited too long for, and returns when the next is due.
    pub(crate) fn hurry_revokes(&mut self) -> Option<Instant> {
        let mut next = None;
        for (key, by) in std::mem::take(&mut self.windows.recalls) {
            let Some(window) = self.windows.open.get(&key) else { continue };
            if self.now < by {
                self.windows.recalls.push((key, by));
                next = earliest(next, Some(by));
                continue;
            }
            let late: Vec<PeerId> =
                window.borrowers.iter().filter(|(_, direct)| **direct).map(|(id, _)| *id).collect();
            for id in late {
                let can_resume =
                    |p: &usize| self.peers[*p].outbox.log.is_some() && !self.peers[*p].unfenced;
                if let Some(p) = self.index_of(id).filter(can_resume) {
                    self.break_path(
                        p,
                        &Error::new(
                            ErrorKind::TimedOut,
                            "closed to revoke memory from a silent peer",
                        ),
                    );
                }
            }
        }
        next
    }

    /// The path to `p` has closed, and with it all direct access.
    pub(crate) fn fence_borrower(&mut self, p: usize) {
        let id = self.peers[p].id;
        std::mem::take(&mut self.peers[p].remote.lent)
            .into_keys()
            .for_each(|key| self.release_window(key, id));
    }

    /// Releases the loans of a lost peer, and returns those that must wait until it is gone.
    pub(crate) fn forget_borrower(&mut self, peer: &Peer) -> Vec<u64> {
        let (kept, released): (Vec<_>, Vec<_>) =
            peer.remote.lent.iter().partition(|(_, direct)| **direct && peer.unfenced);
        released.into_iter().for_each(|(key, _)| self.release_window(*key, peer.id));
        kept.into_iter().map(|(key, _)| *key).collect()
    }

    pub(crate) fn on_borrow(&mut self, p: usize, key: u64) {
        let (direct, peer) = (self.export_window(p, key), &mut *self.peers[p]);
        let Some(window) = self.windows.live(key) else {
            return self.tell(p, Frame::Lend { key, len: 0, rights: 0, direct: None });
        };
        let reaches = window.borrowers.entry(peer.id).or_default();
        *reaches |= direct.is_some();
        peer.remote.lent.insert(key, *reaches);
        let (len, rights) = (window.memory.range_at(0).len(), window.rights.bits());
        self.tell(p, Frame::Lend { key, len, rights, direct });
    }

    fn export_window(&mut self, p: usize, key: u64) -> Option<Exported> {
        let (path, window) = (self.peers[p].path?, self.windows.live(key)?);
        let (rail, range) = (&mut self.rails[path.rail], window.memory.range_at(0));
        let mut access = Access::empty();
        access.set(Access::REMOTE_READ, window.rights.contains(Rights::READ));
        // Only a peer that maps the memory runs atomics itself.
        let maps = rail.has(Capabilities::MAP) && window.rights.contains(Rights::ATOMIC);
        access.set(
            Access::LOCAL_WRITE | Access::REMOTE_WRITE,
            maps || window.rights.contains(Rights::WRITE),
        );
        if access.is_empty()
            || range.is_empty()
            || !rail.info.capabilities.intersects(Capabilities::READ | Capabilities::WRITE)
        {
            return None;
        }
        window.regions.retain(|(_, region)| region.is_live());
        if rail.has(Capabilities::REGISTRATION)
            && window.regions.iter().all(|(on, _)| *on != path.rail)
        {
            // SAFETY: the window drops its regions before its memory, and checked that it is writable.
            window
                .regions
                .push((path.rail, unsafe { rail.offered.domain.register(range, access) }.ok()?));
        }
        let region =
            window.regions.iter().find(|(on, _)| *on == path.rail).map(|(_, region)| &**region);
        // SAFETY: the window stays until this peer has returned the loan, is fenced or is gone.
        let span =
            unsafe { rail.endpoint().export(path.conn, Span { range, region }, access) }.ok()?;
        Some(Exported { span, generation: path.generation })
    }

    pub(crate) fn on_return(&mut self, p: usize, key: u64) {
        self.peers[p].remote.lent.remove(&key);
        self.release_window(key, self.peers[p].id);
    }

    pub(crate) fn on_put(
        &mut self,
        p: usize,
        mut piece: Piece,
        len: usize,
        last: bool,
    ) -> Result<Target, Violation> {
        if let Err(refusal) =
            self.windows.reach(piece.key, piece.offset, len, piece.extent, Rights::WRITE)
        {
            self.peers[p].remote.refusal.get_or_insert(refusal);
            (piece.key, piece.offset) = (NO_KEY, 0);
        }
        Ok(Target::Window { piece, last })
    }

    pub(crate) fn on_put_end(&mut self, p: usize, piece: Piece, last: bool) {
        let refusal = &mut self.peers[p].remote.refusal;
        if self.windows.live(piece.key).is_none() {
            refusal.get_or_insert(Refusal::Unknown {});
        }
        if last {
            let refusal = refusal.take();
            self.tell(p, Frame::Outcome { op: piece.op, refusal, value: None });
        }
    }

    pub(crate) fn on_modify(&mut self, p: usize, op: OpId, key: u64, offset: u64, atomic: Atomic) {
        let at = self.windows.reach(key, offset, atomic.size(), 0, Atomic::RIGHT);
        // SAFETY: the word is within a writable window.
        let old = at.and_then(|at| unsafe { atomic.apply(at) }.ok_or(Refusal::Alignment {}));
        self.tell(p, Frame::Outcome { op, refusal: old.err(), value: old.ok() });
    }

    pub(crate) fn on_get(&mut self, p: usize, piece: Piece, len: usize, local: usize) -> Checked {
        let serving = &mut self.peers[p].remote.serving;
        *serving += 1;
        if *serving > IN_FLIGHT {
            return Err(Violation("has too many reads in flight"));
        }
        self.add_job(p, Job::Serve { piece, len, local });
        Ok(())
    }

    /// Sends the next part of the answer to a `Get`, and returns its length.
    pub(crate) fn serve(&mut self, p: usize, piece: Piece, len: usize, local: usize) -> usize {
        let part = len.min(self.chunk(p) / 4);
        let from = self.windows.reach(piece.key, piece.offset, len, piece.extent, Rights::READ);
        if let Ok(from) = from {
            // A copy, since the window may change or be revoked before this frame has been acknowledged.
            let mut bytes = Vec::with_capacity(part);
            // SAFETY: the range is within the window, and fills the new allocation.
            unsafe {
                from.as_ptr().copy_to_nonoverlapping(bytes.as_mut_ptr(), part);
                bytes.set_len(part);
            }
            self.enqueue(
                p,
                &Frame::Data { op: piece.op, offset: local, total: 0 },
                Body::Owned(bytes.into()),
            );
        }
        if from.is_ok() && part < len {
            let piece = Piece { offset: piece.offset + part as u64, ..piece };
            self.peers[p].jobs.push_front(Job::Serve {
                piece,
                len: len - part,
                local: local + part,
            });
        } else {
            self.peers[p].remote.serving -= 1;
            self.tell(p, Frame::Outcome { op: piece.op, refusal: from.err(), value: None });
        }
        part
    }
}
