//! The initiator's direct access to a peer's windows.

use std::ptr::NonNull;

use weft_core::{RemoteSpan, copy_part};

use super::{Atomic, RemoteKey, Rights};
use crate::{
    Engine, PeerId,
    wire::{Exported, Frame},
};

#[derive(Clone, Copy)]
pub(super) enum Loan {
    Asked,
    /// Requests go by frames.
    Declined,
    Direct(Direct),
}

#[derive(Clone, Copy)]
pub(super) struct Direct {
    pub span: RemoteSpan,
    pub mapped: Option<NonNull<u8>>,
    len: usize,
    rights: Rights,
}

// SAFETY: the pointer leads into a mapping that the provider's endpoint owns, which moves with the engine.
unsafe impl Send for Direct {}

impl Direct {
    #[inline]
    pub fn allows(&self, extent: u64, right: Rights) -> bool {
        extent <= self.len as u64 && self.rights.contains(right)
    }
}

impl Engine {
    /// The address of a peer's bytes, if they are mapped here and no earlier request is unfinished.
    #[inline(always)]
    pub(super) fn mapped(
        &mut self,
        id: PeerId,
        key: RemoteKey,
        offset: u64,
        len: usize,
        right: Rights,
    ) -> Option<NonNull<u8>> {
        let peer = self.peers.get_mut(id.index()).filter(|peer| peer.id == id && peer.quick > 0)?;
        let remote = &mut peer.remote;
        let direct = match &remote.latest {
            Some((latest, direct)) if *latest == key.0 => direct,
            _ => match remote.loans.get(&key.0)? {
                Loan::Direct(direct) => &remote.latest.insert((key.0, *direct)).1,
                _ => return None,
            },
        };
        let idle = remote.flying == 0 && remote.queue.is_empty();
        let start = direct
            .mapped
            .filter(|_| idle && direct.allows(offset.saturating_add(len as u64), right))?;
        self.counters.remote_operations += 1;
        // SAFETY: the offset is within the mapped window.
        Some(unsafe { start.add(offset as usize) })
    }

    /// Reads a peer's memory if one copy can do it. False if it did nothing.
    #[inline(always)]
    pub fn read_at_once(
        &mut self,
        id: PeerId,
        key: RemoteKey,
        offset: u64,
        into: &mut [u8],
    ) -> bool {
        let Some(from) = self.mapped(id, key, offset, into.len(), Rights::READ) else {
            return false;
        };
        let from = NonNull::slice_from_raw_parts(from, into.len());
        // SAFETY: the mapped window holds that many bytes.
        unsafe { copy(from, NonNull::from(into).cast(), 0) };
        true
    }

    /// Writes a peer's memory if one copy can do it. False if it did nothing.
    #[inline(always)]
    pub fn write_at_once(&mut self, id: PeerId, key: RemoteKey, offset: u64, from: &[u8]) -> bool {
        if from.len() >= self.shared_from {
            return false;
        }
        let Some(into) = self.mapped(id, key, offset, from.len(), Rights::WRITE) else {
            return false;
        };
        // SAFETY: as in `read_at_once`, and the window is writable.
        unsafe { copy(from.into(), into, 0) };
        true
    }

    /// Runs an atomic on a peer's memory if this core can, and returns the old value.
    #[inline(always)]
    pub fn atomic_at_once(
        &mut self,
        id: PeerId,
        key: RemoteKey,
        offset: u64,
        atomic: Atomic,
    ) -> Option<u64> {
        let at = self.mapped(id, key, offset, atomic.size(), Atomic::RIGHT)?;
        // SAFETY: the word is within a mapped, writable window.
        unsafe { atomic.apply(at) }
    }

    pub(crate) fn on_lend(
        &mut self,
        p: usize,
        key: u64,
        len: usize,
        rights: u8,
        direct: Option<Exported>,
    ) {
        let peer = &mut *self.peers[p];
        let Some(path) = peer.path else { return };
        let loan = match direct {
            Some(Exported { span, generation }) if generation == path.generation => {
                let mapped =
                    span.mapped.then(|| self.rails[path.rail].endpoint().map(path.conn, span, len));
                Loan::Direct(Direct {
                    span,
                    mapped: mapped.flatten(),
                    len,
                    rights: Rights::from_bits_truncate(rights),
                })
            }
            _ => Loan::Declined,
        };
        if let Some(asked @ Loan::Asked) = peer.remote.loans.get_mut(&key) {
            *asked = loan;
        }
        self.stir(p);
    }

    pub(crate) fn on_recall(&mut self, p: usize, key: u64) {
        let remote = &mut self.peers[p].remote;
        remote.forget(key);
        remote.recalled.push(key);
        self.return_loans(p);
        self.stir(p);
    }

    /// Returns the loans that were recalled, unless the provider is still using one.
    pub(super) fn return_loans(&mut self, p: usize) {
        let remote = &mut self.peers[p].remote;
        if !remote.is_using_loans() {
            std::mem::take(&mut remote.recalled)
                .into_iter()
                .for_each(|key| self.tell(p, Frame::Return { key }));
        }
    }
}

/// Copies to or from memory that another process uses too, in order with what came before and after.
///
/// # Safety
/// As for [`copy_part`].
#[inline(always)]
pub(super) unsafe fn copy(from: NonNull<[u8]>, to: NonNull<u8>, whole: usize) {
    use std::sync::atomic::{Ordering, fence};
    fence(Ordering::Release);
    // SAFETY: the caller's promise.
    unsafe {
        if from.len() == 8 {
            to.cast::<u64>().write_unaligned(from.cast::<u64>().read_unaligned());
        } else {
            copy_part(from, to, whole);
        }
    }
    fence(Ordering::Acquire);
}
