//! An endpoint that tasks share.

use std::{
    fmt,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError, TryLockError,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use weft_link::Address;
use weft_protocol::{PeerId, Stats};

use super::duty::Reactor;
use crate::{Endpoint, Fabric, endpoint::Inside};

/// An [`Endpoint`] for async code. Clones are the same endpoint, and may be used from any thread.
///
/// Each method does what the endpoint's method of that name does. An operation starts when its future
/// is first polled, and operations take effect in that order. Once started it needs no further poll.
///
/// Every future may be dropped, as `select!` and time-outs do: a receive then leaves its message for
/// the next one, and a send arrives whole or not at all. The future's memory is freed once nothing
/// uses it. Raw memory must therefore stay valid until its future has finished or the endpoint has closed.
///
/// Dropping the last clone [closes](Endpoint::close) the endpoint, which blocks while anything that
/// was sent is undelivered. Await [`flush_all`](Self::flush_all) first, and it does not.
#[derive(Clone)]
pub struct Handle(pub(super) Arc<Inner>);

pub(super) struct Inner {
    endpoint: Mutex<Endpoint>,
    /// How many threads wait for the lock, so that a future which spins can make way.
    pub wanted: AtomicU32,
    #[cfg(feature = "tokio")]
    pub descriptor: Arc<crate::driver::Descriptor>,
    fabric: Fabric,
    address: Address,
    id: PeerId,
}

impl Handle {
    /// Takes over an endpoint, with its peers and its unmatched messages. The completions of
    /// operations that it has posted can no longer be had.
    pub fn new(mut endpoint: Endpoint) -> Self {
        {
            let driver = &mut *endpoint.enter();
            driver.tasks.active = true;
            driver.tasks.review(&mut driver.engine);
        }
        Self(Arc::new(Inner {
            wanted: AtomicU32::new(0),
            #[cfg(feature = "tokio")]
            descriptor: endpoint.descriptor.clone(),
            fabric: endpoint.fabric().clone(),
            address: endpoint.address(),
            id: endpoint.id(),
            endpoint: Mutex::new(endpoint),
        }))
    }

    /// The fabric that it was opened on.
    pub fn fabric(&self) -> &Fabric {
        &self.0.fabric
    }

    /// What peers need in order to connect. It contains a secret: whoever has it can connect.
    pub fn address(&self) -> Address {
        self.0.address
    }

    /// The endpoint itself, as a peer to send to.
    pub fn id(&self) -> PeerId {
        self.0.id
    }

    /// The endpoint's counters and gauges.
    pub fn stats(&self) -> Stats {
        self.call(Endpoint::stats)
    }

    /// Whether this is a forked child's copy, which must leave the parent's connections alone.
    pub(super) fn is_inherited(&self) -> bool {
        self.0.fabric.0.is_inherited()
    }

    #[inline(always)]
    fn lock(&self) -> MutexGuard<'_, Endpoint> {
        match self.0.endpoint.try_lock() {
            Ok(endpoint) => endpoint,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => self.wait_for_lock(),
        }
    }

    #[cold]
    fn wait_for_lock(&self) -> MutexGuard<'_, Endpoint> {
        self.0.wanted.fetch_add(1, Relaxed);
        let endpoint = self.0.endpoint.lock().unwrap_or_else(PoisonError::into_inner);
        self.0.wanted.fetch_sub(1, Relaxed);
        endpoint
    }

    /// Runs `work` on the engine, and then wakes the futures that can go on.
    #[inline(always)]
    pub(super) fn with<T>(&self, work: impl FnOnce(&mut Inside<'_>) -> T) -> T {
        let (result, woken) = {
            let mut endpoint = self.lock();
            let mut inside = endpoint.enter();
            let result = work(&mut inside);
            inside.settle();
            inside.dispatch();
            inside.fill_duty();
            (result, inside.tasks.take_woken())
        };
        if let Some(woken) = woken {
            woken.wake();
        }
        result
    }

    /// Calls a method of the endpoint that does not wait.
    pub(super) fn call<T>(&self, method: impl FnOnce(&mut Endpoint) -> T) -> T {
        let result = method(&mut self.lock());
        self.with(|_| result)
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if self.fabric.0.is_inherited() {
            return;
        }
        let endpoint = self.endpoint.get_mut().unwrap_or_else(PoisonError::into_inner);
        let reactor = {
            let mut inside = endpoint.enter();
            inside.tasks.active = false;
            std::mem::take(&mut inside.tasks.rota.reactor)
        };
        if let Reactor::Running(waker) = reactor {
            waker.wake();
        }
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Handle").field(&self.0.address).finish()
    }
}
