//! Sleeping on descriptors, and waking a sleeper.

use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    time::Instant,
};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, epoll, eventfd, poll};
use weft_core::{Error, Result};

/// A descriptor that is readable from `raise` until `lower`.
pub(crate) struct Signal(OwnedFd);

impl Signal {
    pub fn new() -> Result<Self> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        eventfd(0, flags).map(Self).map_err(|errno| Error::os("creating an eventfd", errno))
    }

    pub fn raise(&self) {
        // It fails only if the counter is full, and then it is raised.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub fn lower(&self) {
        // It fails only if it is already low.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Signal {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub(crate) fn new_epoll() -> Result<OwnedFd> {
    epoll::create(epoll::CreateFlags::CLOEXEC)
        .map_err(|errno| Error::os("creating an epoll set", errno))
}

/// Sleeps until a descriptor is readable, `deadline` passes or a signal handler runs.
/// Returns a bit for each readable descriptor.
pub(crate) fn sleep<'a>(
    descriptors: impl IntoIterator<Item = BorrowedFd<'a>>,
    deadline: Option<Instant>,
) -> u64 {
    let mut all: Vec<_> =
        descriptors.into_iter().map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
    let timeout = deadline
        .and_then(|at| Timespec::try_from(at.saturating_duration_since(Instant::now())).ok());
    // Every caller looks again at what it waits for, so an interruption is only an early wake.
    let _ = poll(&mut all, timeout.as_ref());
    all.iter().rev().fold(0, |bits, fd| bits << 1 | u64::from(!fd.revents().is_empty()))
}
