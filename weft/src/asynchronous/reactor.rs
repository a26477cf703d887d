//! The task that sleeps on tokio's reactor, and polls when no future is on duty.

use std::{
    future::poll_fn,
    os::fd::{AsRawFd, RawFd},
    sync::{Arc, Weak},
    task::{Context, Poll},
};

use tokio::io::{Interest, unix::AsyncFd};

use super::{
    Handle,
    duty::{Duty, Next, Reactor},
    handle::Inner,
    seats::Seat,
};
use crate::driver::Descriptor;

struct Watched(Arc<Descriptor>);

impl AsRawFd for Watched {
    fn as_raw_fd(&self) -> RawFd {
        self.0.epoll.as_raw_fd()
    }
}

struct Watcher {
    descriptor: AsyncFd<Watched>,
    handle: Weak<Inner>,
}

impl Handle {
    /// Starts the task, if this is a tokio runtime and it has not been started.
    pub(super) fn spawn_reactor(&self) {
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        let claim = |reactor: &mut Reactor| {
            matches!(reactor, Reactor::Absent).then(|| *reactor = Reactor::Spawned).is_some()
        };
        if !self.with(|inside| claim(&mut inside.tasks.rota.reactor)) {
            return;
        }
        let (handle, watched) = (Arc::downgrade(&self.0), Watched(self.0.descriptor.clone()));
        runtime.spawn(async move {
            // SAFETY: `watched` owns the descriptor, which never changes.
            let registered =
                unsafe { AsyncFd::register_with_interest(watched, Interest::READABLE) };
            // Without it the service thread does the sleeping.
            let Ok(descriptor) = registered else { return };
            let watcher = Watcher { descriptor, handle };
            poll_fn(|cx| watcher.poll(cx)).await;
        });
    }
}

impl Watcher {
    fn poll(&self, cx: &mut Context<'_>) -> Poll<()> {
        let Some(handle) = self.handle.upgrade().map(Handle) else { return Poll::Ready(()) };
        let mut rung = false;
        while let Poll::Ready(ready) = self.descriptor.poll_read_ready(cx) {
            let Ok(mut ready) = ready else { return Poll::Ready(()) };
            ready.clear_ready();
            rung = true;
        }
        let next = handle.with(|inside| {
            let rota = &mut inside.tasks.rota;
            if !matches!(rota.reactor, Reactor::Running(_)) {
                rota.reactor = Reactor::Running(cx.waker().clone());
            }
            match rota.duty {
                Duty::Held(Seat::REACTOR) => handle.stand_in(inside),
                Duty::Armed if rung => handle.stand_in(inside),
                _ => Next::Sleep,
            }
        });
        handle.follow(next, cx);
        Poll::Pending
    }
}

impl Drop for Watcher {
    /// The runtime is shutting down. Futures on another one go on, and start a new task there.
    fn drop(&mut self) {
        let Some(handle) =
            self.handle.upgrade().map(Handle).filter(|handle| !handle.is_inherited())
        else {
            return;
        };
        let _waker = handle.with(|inside| {
            inside.tasks.rota.duty = Duty::Vacant;
            std::mem::take(&mut inside.tasks.rota.reactor)
        });
    }
}
