//! Receiving into borrowed memory with no operation, for a reader that cannot lend it past one call.

use std::{mem::MaybeUninit, ptr::NonNull};

use crate::{Engine, PeerId, Selector, Tag};

/// What [`Engine::progress_into`] did.
#[derive(Clone, Copy, Default)]
pub struct Caught {
    /// Whether there was any work.
    pub worked: bool,
    /// How many messages it copied.
    pub messages: usize,
    /// How many bytes those have.
    pub bytes: usize,
}

pub(crate) struct Catch {
    selector: Selector,
    /// Ends once a message has been missed, since no later one may overtake it.
    room: Option<NonNull<[MaybeUninit<u8>]>>,
    caught: Caught,
}

// SAFETY: it is in the engine only during one call, which has borrowed `room`.
unsafe impl Send for Catch {}

/// Takes the borrowed memory out of the engine, also on a panic.
struct Lent<'a>(&'a mut Engine);

impl Drop for Lent<'_> {
    fn drop(&mut self) {
        self.0.catch = None;
    }
}

impl Engine {
    /// Like [`progress`](Self::progress), and copies unmatched messages that `selector` accepts into
    /// `room`, end to end, for as long as each comes in one packet and fits. The rest are stored as
    /// usual. The caller has already taken any stored message that `selector` accepts.
    #[inline]
    pub fn progress_into(&mut self, selector: Selector, room: &mut [MaybeUninit<u8>]) -> Caught {
        let lent = Lent(self);
        lent.0.catch = Some(Catch { selector, room: Some(room.into()), caught: Caught::default() });
        let worked = lent.0.progress();
        Caught { worked, ..lent.0.catch.as_ref().map(|catch| catch.caught).unwrap_or_default() }
    }

    /// Offers an unmatched message to the borrowed memory. False if it must be stored.
    #[inline]
    pub(crate) fn catches(&mut self, peer: PeerId, tag: Tag, body: &[u8]) -> bool {
        let Some(Catch { selector, room: Some(room), caught }) = &mut self.catch else {
            return false;
        };
        if !selector.matches(peer, tag) || room.len() - caught.bytes < body.len() {
            return false;
        }
        // SAFETY: `room` is borrowed exclusively, and has that many bytes left.
        unsafe {
            let next = room.cast::<u8>().add(caught.bytes);
            next.copy_from_nonoverlapping(NonNull::from(body).cast(), body.len());
        }
        caught.messages += 1;
        caught.bytes += body.len();
        self.counters.messages_received += 1;
        self.counters.bytes_copied_in += body.len() as u64;
        // If another such message would not fit, it is better left with its provider.
        self.delivered |= room.len() - caught.bytes < body.len();
        true
    }

    /// A message is being stored.
    #[inline]
    pub(crate) fn miss(&mut self, peer: PeerId, tag: Tag) {
        if let Some(catch) = self.catch.as_mut().filter(|catch| catch.selector.matches(peer, tag)) {
            catch.room = None;
        }
    }
}
