//! A lock that costs its owner two stores and a load, and its one visitor a `membarrier`.
//!
//! The owner marks itself inside and then looks at the flags. The visitor sets a flag and then looks
//! at the mark. One of the two must see the other, which takes a full fence on both sides; the
//! visitor's `membarrier` supplies the owner's. The same flags carry what the two tell each other.

use std::{
    cell::UnsafeCell,
    ops::{Deref, DerefMut},
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, AtomicU8, Ordering::*, compiler_fence, fence},
    },
};

use rustix::thread::{MembarrierCommand, membarrier};

/// The visitor is inside, or about to find out whether it may be.
const VISITED: u8 = 1;
/// The owner has chores to do. If this stays set, the owner is away.
const NUDGED: u8 = 1 << 1;
/// The visitor found the owner away, and stays in charge until it is told of the owner's return.
const PARKED: u8 = 1 << 2;
/// The owner is inside, asleep on the descriptors.
const ASLEEP: u8 = 1 << 3;
/// The visitor has stopped watching a sleeping owner.
const UNWATCHED: u8 = 1 << 4;
/// The owner waits for the visitor to leave.
const WANTED: u8 = 1 << 5;
/// There is no `membarrier`. As it is never cleared, every entry takes the fenced path.
const FENCED: u8 = 1 << 6;

/// Enables the cheap path for this process, and says whether that worked.
pub(crate) fn register() -> bool {
    membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok()
}

pub(crate) struct Guarded<T> {
    inside: AtomicBool,
    flags: AtomicU8,
    /// Held throughout a visit, for the owner to wait on.
    visit: Mutex<()>,
    value: UnsafeCell<T>,
}

// SAFETY: like a mutex, it lets one thread at a time reach the value.
unsafe impl<T: Send> Sync for Guarded<T> {}

/// What the visitor makes of the owner.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Owner {
    /// It has called since the last look, and is now nudged.
    Present,
    /// It sleeps inside, and will say when it wakes.
    Asleep,
    Silent,
}

impl<T> Guarded<T> {
    pub fn new(value: T, registered: bool) -> Self {
        let flags = AtomicU8::new(if registered { 0 } else { FENCED });
        Self {
            inside: AtomicBool::new(false),
            flags,
            visit: Mutex::new(()),
            value: UnsafeCell::new(value),
        }
    }

    /// Enters as the owner, and calls `attend` if the visitor has nudged it or been inside.
    ///
    /// # Safety
    /// There is one owner, and it holds one entry at a time.
    #[inline(always)]
    pub unsafe fn enter(&self, attend: impl FnOnce(&mut T)) -> Entry<'_, T> {
        self.inside.store(true, Relaxed);
        compiler_fence(SeqCst);
        let entry = Entry(self);
        // Acquires the release at the end of a visit.
        if self.flags.load(Acquire) != 0 {
            self.enter_slowly(attend);
        }
        entry
    }

    #[cold]
    #[inline(never)]
    fn enter_slowly(&self, attend: impl FnOnce(&mut T)) {
        if self.wait_for_visitor() & (NUDGED | PARKED) != 0 {
            // SAFETY: the owner is inside, and the visitor has left.
            attend(unsafe { &mut *self.value.get() });
        }
    }

    /// Clears the flags, and returns them.
    #[cold]
    fn wait_for_visitor(&self) -> u8 {
        loop {
            fence(SeqCst);
            let keep = |flags| (flags & VISITED == 0).then_some(flags & FENCED);
            if self.flags.load(Acquire) == FENCED {
                return 0;
            }
            if let Ok(flags) = self.flags.fetch_update(SeqCst, SeqCst, keep) {
                return flags;
            }
            self.flags.fetch_or(WANTED, Relaxed);
            drop(self.visit.lock());
        }
    }

    /// The visitor's look at the owner.
    pub fn look(&self) -> Owner {
        let next = |flags| Some(flags | if flags & ASLEEP != 0 { UNWATCHED } else { NUDGED });
        match self.flags.fetch_update(SeqCst, SeqCst, next) {
            Ok(flags) if flags & ASLEEP != 0 => Owner::Asleep,
            Ok(flags) if flags & (NUDGED | PARKED) == 0 => Owner::Present,
            _ => Owner::Silent,
        }
    }

    /// Enters as the visitor, unless the owner is inside.
    pub fn visit(&self) -> Option<Visit<'_, T>> {
        if self.inside.load(Relaxed) {
            return None;
        }
        let lock = self.visit.lock().unwrap_or_else(PoisonError::into_inner);
        let flags = self.flags.fetch_or(VISITED, SeqCst);
        // An owner that has not cleared `PARKED` is outside, and cannot enter without seeing us.
        let fenced = flags & FENCED != 0
            || flags & PARKED != 0
            || membarrier(MembarrierCommand::PrivateExpedited).is_ok();
        // Acquires the release at the end of the owner's entry.
        if flags & PARKED != 0 || fenced && !self.inside.load(SeqCst) {
            return Some(Visit { guarded: self, _lock: lock });
        }
        self.flags.fetch_and(!VISITED, Release);
        None
    }
}

/// The owner's access.
pub(crate) struct Entry<'a, T>(&'a Guarded<T>);

impl<T> Entry<'_, T> {
    /// Whether the visitor has nudged the owner since it entered. It says so once.
    #[inline(always)]
    pub fn take_nudge(&mut self) -> bool {
        let flags = &self.0.flags;
        flags.load(Relaxed) & NUDGED != 0 && flags.fetch_and(!NUDGED, Relaxed) & NUDGED != 0
    }

    /// Runs `sleep`, and also returns whether the visitor has stopped watching meanwhile.
    pub fn asleep<R>(&mut self, sleep: impl FnOnce(&T) -> R) -> (R, bool) {
        self.0.flags.fetch_or(ASLEEP, SeqCst);
        let result = sleep(self);
        (result, self.0.flags.fetch_and(FENCED | VISITED, SeqCst) & UNWATCHED != 0)
    }
}

impl<T> Drop for Entry<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.inside.store(false, Release);
    }
}

/// The visitor's access. The owner finds the guard parked afterwards.
pub(crate) struct Visit<'a, T> {
    guarded: &'a Guarded<T>,
    _lock: MutexGuard<'a, ()>,
}

impl<T> Visit<'_, T> {
    /// Whether the owner is waiting to enter.
    pub fn is_wanted(&self) -> bool {
        self.guarded.flags.load(Relaxed) & WANTED != 0
    }
}

impl<T> Drop for Visit<'_, T> {
    fn drop(&mut self) {
        let _ = self
            .guarded
            .flags
            .fetch_update(Release, Relaxed, |flags| Some(flags & !VISITED | PARKED));
    }
}

macro_rules! access {
    ($($guard:ident.$field:tt),*) => {$(
        impl<T> Deref for $guard<'_, T> {
            type Target = T;

            #[inline(always)]
            fn deref(&self) -> &T {
                // SAFETY: an entry and a visit exclude each other and their own kind.
                unsafe { &*self.$field.value.get() }
            }
        }

        impl<T> DerefMut for $guard<'_, T> {
            #[inline(always)]
            fn deref_mut(&mut self) -> &mut T {
                // SAFETY: as in `deref`.
                unsafe { &mut *self.$field.value.get() }
            }
        }
    )*};
}
access!(Entry.0, Visit.guarded);

#[cfg(test)]
mod tests {
    use std::{
        hint::black_box,
        time::{Duration, Instant},
    };

    use super::*;

    #[test]
    fn the_owner_and_the_visitor_never_overlap() {
        for registered in [register(), false] {
            let (guarded, done) = (Guarded::new(0u64, registered), AtomicBool::new(false));
            let bump = |count: &mut u64| *count = black_box(black_box(*count) + 1);
            let give_up = Instant::now() + Duration::from_secs(60);
            let (mut entries, mut visits) = (0, 0);
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    while visits < 2000 && Instant::now() < give_up {
                        visits +=
                            guarded.visit().map(|mut count| bump(&mut count)).map_or(0, |()| 1);
                        std::thread::yield_now();
                    }
                    done.store(true, Relaxed);
                });
                while !done.load(Relaxed) {
                    // SAFETY: only this thread enters.
                    bump(&mut *unsafe { guarded.enter(|_| {}) });
                    entries += 1;
                    // On one core, the visitor would otherwise get in only once in a time slice.
                    if entries % 64 == 0 {
                        std::thread::yield_now();
                    }
                }
            });
            assert_eq!((visits, *guarded.visit().unwrap()), (2000, entries + visits));
        }
    }
}
