//! The lock around a domain's state.
//!
//! Under `FI_THREAD_DOMAIN` the application keeps its transfers apart, but fi_domain(3) still lets
//! any thread make a control call at any time. So a transfer only marks itself inside and looks at
//! a flag, and a control call sets the flag and looks at the mark. One must see the other, which
//! takes a fence on both sides; the control call's `membarrier` supplies the transfer's.

use std::sync::{
    Mutex, MutexGuard, PoisonError,
    atomic::{AtomicBool, Ordering::*, compiler_fence},
};

use rustix::thread::{MembarrierCommand, membarrier};

pub struct Lock {
    /// Whether transfers may go without the mutex.
    biased: bool,
    /// Whether they must take it for now.
    contested: AtomicBool,
    /// Whether one is running without it.
    inside: AtomicBool,
    mutex: Mutex<()>,
}

/// Clears a flag when it is dropped, and releases what was written until then.
struct Lower<'a>(&'a AtomicBool);

impl Drop for Lower<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.store(false, Release);
    }
}

impl Lock {
    /// `serialized` means that no two transfers ever overlap.
    pub fn new(serialized: bool) -> Self {
        let biased = serialized && membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok();
        Self { biased, contested: (!biased).into(), inside: false.into(), mutex: Mutex::default() }
    }

    /// Held for a transfer.
    #[inline(always)]
    pub fn transfer(&self) -> impl Sized {
        self.inside.store(true, Relaxed);
        compiler_fence(SeqCst);
        // Acquires the end of the last control call.
        let held = self.contested.load(Acquire).then(|| self.step_back());
        (Lower(&self.inside), held)
    }

    #[cold]
    fn step_back(&self) -> MutexGuard<'_, ()> {
        self.inside.store(false, Release);
        self.mutex.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Held for a control call.
    pub fn control(&self) -> impl Sized {
        let held = self.mutex.lock().unwrap_or_else(PoisonError::into_inner);
        // In this order, so that the flag is not cleared under the next holder of the mutex.
        let held = (self.biased.then(|| Lower(&self.contested)), held);
        if self.biased {
            self.contested.store(true, SeqCst);
            membarrier(MembarrierCommand::PrivateExpedited).expect("the process has registered");
            // Acquires the end of the last transfer.
            while self.inside.load(SeqCst) {
                std::thread::yield_now();
            }
        }
        held
    }
}

#[cfg(test)]
mod tests {
    use std::{hint::black_box, sync::atomic::AtomicU64, thread};

    use super::*;

    #[test]
    fn a_transfer_and_control_calls_never_overlap() {
        const CALLS: u64 = 300;
        for serialized in [true, false] {
            let (lock, count) = (Lock::new(serialized), AtomicU64::new(0));
            // Loses counts unless the lock keeps its callers apart.
            let bump =
                || count.store((0..50).fold(count.load(Relaxed), |n, _| black_box(n)) + 1, Relaxed);
            let control = || {
                for _ in 0..CALLS {
                    let _held = lock.control();
                    bump();
                }
            };
            let mut transfers = 0;
            thread::scope(|scope| {
                let others = [scope.spawn(control), scope.spawn(control)];
                while !others.iter().all(|other| other.is_finished()) {
                    let _held = lock.transfer();
                    bump();
                    transfers += 1;
                }
            });
            assert_eq!(count.into_inner(), transfers + 2 * CALLS);
        }
    }
}
