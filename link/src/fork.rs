//! Keeps a forked child from holding its parent's sockets, which would hide the parent's death.

use std::{
    cell::Cell,
    collections::BTreeSet,
    mem::ManuallyDrop,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd},
    sync::{
        Mutex, MutexGuard, Once, PoisonError,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use rustix::io::Result;

type Guard = MutexGuard<'static, BTreeSet<RawFd>>;

static GENERATION: AtomicU64 = AtomicU64::new(0);
static OPEN: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

thread_local! {
    /// Held across `fork`. It has no destructor, so that a thread may fork while it exits.
    static FORKING: Cell<Option<ManuallyDrop<Guard>>> = const { Cell::new(None) };
}

/// A number that changes in a child forked after the first [`Links`](crate::Links) was opened.
/// It costs one relaxed load.
#[inline]
pub fn fork_generation() -> u64 {
    GENERATION.load(Relaxed)
}

/// A descriptor that in a forked child refers to something inert instead.
pub(crate) struct PrivateFd {
    fd: ManuallyDrop<OwnedFd>,
    generation: u64,
}

impl PrivateFd {
    /// Runs `open`, which must not block, while no thread can fork.
    pub fn open(open: impl FnOnce() -> Result<OwnedFd>) -> Result<Self> {
        static HANDLERS: Once = Once::new();
        HANDLERS.call_once(|| {
            // SAFETY: the handlers are plain functions, and the child's is async-signal-safe.
            unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
        });
        let mut all = lock();
        let fd = open()?;
        all.insert(fd.as_raw_fd());
        Ok(Self { fd: ManuallyDrop::new(fd), generation: fork_generation() })
    }

    /// True in a child of the process that opened it.
    pub fn is_inherited(&self) -> bool {
        self.generation != fork_generation()
    }
}

impl AsFd for PrivateFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Drop for PrivateFd {
    fn drop(&mut self) {
        // A child may have closed the number and reused it, as daemons do.
        if !self.is_inherited() {
            let mut all = lock();
            all.remove(&self.fd.as_raw_fd());
            // SAFETY: this is the field's last use.
            unsafe { ManuallyDrop::drop(&mut self.fd) };
        }
    }
}

fn lock() -> Guard {
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before() {
    FORKING.set(Some(ManuallyDrop::new(lock())));
}

extern "C" fn in_parent() {
    drop(FORKING.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Relaxed);
    let Some(mut all) = FORKING.take().map(ManuallyDrop::into_inner) else { return };
    if let Some(&first) = all.first() {
        // SAFETY: every number belongs to a `PrivateFd`, and is left open. No other thread exists.
        unsafe {
            // Closing one first makes room even in a full table.
            libc::close(first);
            let inert = libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK);
            for &fd in all.iter().filter(|&&fd| fd != inert) {
                if libc::dup3(inert, fd, libc::O_CLOEXEC) < 0 {
                    libc::close(fd);
                }
            }
            if !all.contains(&inert) {
                libc::close(inert);
            }
        }
    }
    // Freeing is not async-signal-safe.
    std::mem::forget(std::mem::take(&mut *all));
}
