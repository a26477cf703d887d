//! The endpoint: its life, its completions and its wait descriptor.

mod channels;
mod messages;
mod peers;
mod remote;

use std::{
    fmt,
    ops::{Deref, DerefMut},
    os::fd::{AsFd, BorrowedFd},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

pub use peers::PeerInfo;
use weft_core::{Error, ErrorKind, Result};
use weft_link::Address;
use weft_protocol::{Cancel, Completion, Engine, OpId, PeerId, Polled, Stats, Ticket};

use crate::{
    Fabric,
    driver::{Descriptor, Driver},
    guard::Entry,
    service::Shared,
    wait::Crowding,
};

/// One thread's access to the fabric: an address, its peers, and one matcher for all of them.
///
/// Blocking calls borrow their buffers. The `post_` calls take ownership of theirs, never fail, and
/// end in exactly one [`Completion`] that carries their `context`, their memory and any error.
/// Transfers advance whether or not the endpoint is being called.
///
/// ```
/// let fabric = weft::Fabric::new()?;
/// let (mut left, mut right) = (fabric.endpoint()?, fabric.endpoint()?);
/// let peer = left.add_peer(&right.address());
/// left.post_send(peer, 1, vec![42; 1 << 20], 0);
/// right.post_recv(1, vec![0; 1 << 20], 0);
///
/// let received = right.wait(None).expect("there is no time-out");
/// received.result?;
/// assert_eq!(received.memory.into_vec(), [42; 1 << 20]);
/// # Ok::<(), weft::Error>(())
/// ```
///
/// Dropping it [closes](Self::close) it. A forked child may drop its copy, and must not call it.
pub struct Endpoint {
    owner: Owner,
    crowding: Crowding,
    address: Address,
    id: PeerId,
    pub(crate) descriptor: Arc<Descriptor>,
    closed: bool,
}

/// The owner's end of the guard.
pub(crate) struct Owner {
    shared: Arc<Shared>,
    pub fabric: Fabric,
    key: usize,
}

impl Owner {
    /// # Safety
    /// No other entry of this owner is alive.
    #[inline(always)]
    unsafe fn enter(&self) -> Entry<'_, Driver> {
        // SAFETY: the caller's promise, and there is one owner.
        let mut entry = unsafe { self.shared.driver.enter(|driver| self.keep_time(driver, true)) };
        if entry.pulse.runs_out() {
            self.keep_time(&mut entry, false);
        }
        entry
    }

    /// Has the service thread come as soon as a provider that has been armed has work.
    pub fn listen(&self, driver: &Driver) -> bool {
        self.fabric.0.service.listen_to_providers(self.key, driver)
    }

    /// Has the service thread leave the next wake-up to a runtime's reactor.
    pub fn rely_on_reactor(&self) {
        self.shared.reactor.store(true, Relaxed);
    }

    /// Does the chores if they are due, or if the service thread has `asked` for them.
    #[cold]
    #[inline(never)]
    fn keep_time(&self, driver: &mut Driver, asked: bool) {
        let now = Instant::now();
        if driver.pulse.reset(now) || asked {
            self.attend(driver, now);
        }
    }

    /// Has the service thread keep watch, and stay away for a while longer.
    pub fn check_in(&self, driver: &mut Driver, now: Instant) {
        self.shared.batches.store(driver.engine.batches(), Relaxed);
        driver.pulse.chores_due = self.fabric.0.service.postpone(self.key, &self.shared, now);
    }

    pub fn attend(&self, driver: &mut Driver, now: Instant) {
        self.check_in(driver, now);
        driver.engine.set_attended(true);
        driver.chores(now);
        driver.progress_by(Engine::progress_if_neglected);
        driver.engine.flush_batches();
        driver.tell_user();
    }
}

/// A call in progress.
pub(crate) struct Inside<'a> {
    pub entry: Entry<'a, Driver>,
    pub owner: &'a Owner,
    pub crowding: &'a mut Crowding,
}

impl Deref for Inside<'_> {
    type Target = Driver;

    #[inline(always)]
    fn deref(&self) -> &Driver {
        &self.entry
    }
}

impl DerefMut for Inside<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Driver {
        &mut self.entry
    }
}

impl Drop for Inside<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.settle();
        self.tell_user();
    }
}

/// Drops the engine if a panic unwinds through a call that has lent it memory.
struct Lending<'a>(Option<Inside<'a>>);

impl Drop for Lending<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(inside) = &mut self.0 {
            inside.abandon();
        }
    }
}

impl Endpoint {
    pub(crate) fn new(
        fabric: Fabric,
        key: usize,
        shared: Arc<Shared>,
        address: Address,
        descriptor: Arc<Descriptor>,
    ) -> Self {
        let (owner, id) = (Owner { shared, fabric, key }, PeerId::from_bits(0));
        let mut endpoint =
            Self { owner, crowding: Crowding::default(), address, id, descriptor, closed: false };
        let id = endpoint.enter().engine.id();
        endpoint.id = id;
        endpoint
    }

    #[inline(always)]
    pub(crate) fn enter(&mut self) -> Inside<'_> {
        let owner = &self.owner;
        // SAFETY: only this endpoint enters, and the entry borrows it exclusively.
        Inside { entry: unsafe { owner.enter() }, owner, crowding: &mut self.crowding }
    }

    /// Enters with nothing to do on the way out, which lets a completion be built in its final place.
    #[inline(always)]
    fn enter_quietly(&mut self) -> Entry<'_, Driver> {
        // SAFETY: as in `enter`.
        unsafe { self.owner.enter() }
    }

    /// Posts an operation and waits for it, cancelling it after `timeout`. The engine has no use of
    /// its memory once this returns or unwinds, so `post` may lend it borrowed memory.
    #[inline(always)]
    fn block_on(
        &mut self,
        timeout: Option<Duration>,
        post: impl FnOnce(&mut Engine, Ticket) -> OpId,
    ) -> Completion {
        let mut lending = Lending(None);
        let inside = lending.0.insert(self.enter());
        let op = post(&mut inside.engine, Ticket::BLOCKING);
        let mut timeout = timeout;
        let completion = loop {
            if inside
                .wait(timeout.take(), |driver| driver.engine.is_done(op).then_some(()))
                .is_some()
            {
                break inside.engine.take(op).expect("it is done");
            }
            inside.engine.cancel(op);
        };
        lending.0 = None;
        completion
    }

    /// The fabric that it was opened on.
    pub fn fabric(&self) -> &Fabric {
        &self.owner.fabric
    }

    /// Does a bounded amount of work, and says whether there was any. Other calls do this as needed.
    #[inline]
    pub fn progress(&mut self) -> bool {
        self.enter().progress()
    }

    /// The next completion, after one round of progress if none was waiting.
    #[inline(always)]
    pub fn poll(&mut self) -> Option<Completion> {
        let mut entry = self.enter_quietly();
        let polled = entry.engine.receive_at_once(1);
        if matches!(polled, Polled::Other) && !entry.engine.has_completion() {
            entry.progress_and_tell();
        }
        entry.engine.take_polled(polled)
    }

    /// The next completion, if one is already waiting. It makes no progress.
    #[inline(always)]
    pub fn completed(&mut self) -> Option<Completion> {
        self.enter_quietly().engine.completion()
    }

    /// The next completion, or `None` after `timeout`. It spins briefly and then sleeps.
    #[inline(always)]
    pub fn wait(&mut self, timeout: Option<Duration>) -> Option<Completion> {
        let patience = self.crowding.patience_ns(self.owner.fabric.0.spin);
        let patience = timeout.map_or(patience, |time| time.as_nanos().min(patience.into()) as u32);
        let mut inside = self.enter();
        let mut polled = inside.engine.receive_at_once(patience);
        if !matches!(polled, Polled::Received(..)) {
            inside.wait(timeout, |driver| driver.engine.has_completion().then_some(()))?;
            polled = Polled::Other;
        }
        inside.engine.take_polled(polled)
    }

    /// Waits for one operation. Other completions stay queued. An error means that `op` is not pending.
    #[inline]
    pub fn wait_for(&mut self, op: OpId) -> Result<Completion> {
        let mut inside = self.enter();
        if inside.engine.is_pending(op) {
            inside.wait(None, |driver| driver.engine.is_done(op).then_some(()));
        }
        let taken =
            || Error::new(ErrorKind::Invalid, "this operation's completion has already been taken");
        inside.engine.take(op).ok_or_else(taken)
    }

    /// Withdraws a receive or probe that has not matched, a send that has not left, or a flush.
    pub fn cancel(&mut self, op: OpId) -> Cancel {
        self.enter().engine.cancel(op)
    }

    /// Prepares to sleep on the [descriptor](AsFd), in `poll`, `epoll` or any reactor.
    ///
    /// False means that something has happened: look for completions, events and messages, and call
    /// it again. After true, the descriptor becomes readable when there is a completion or a peer
    /// event, when a probe may have a new answer, or when a refused [`try_send`](Self::try_send)
    /// may work. It can also wake for the engine's own traffic, which the next `arm` handles.
    pub fn arm(&mut self) -> bool {
        self.enter().arm()
    }

    /// The endpoint's counters and gauges.
    pub fn stats(&mut self) -> Stats {
        let inside = self.enter();
        let mut stats = inside.engine.stats();
        stats.add("service_visits", inside.service_visits);
        stats
    }

    /// Delivers what has been sent and closes, within `FABRIC_CLOSE_TIMEOUT`.
    /// An error says what could not be confirmed; the endpoint is closed all the same.
    pub fn close(mut self) -> Result<()> {
        self.finish(self.owner.fabric.0.close_timeout)
    }

    /// Like [`close`](Self::close), within `timeout`.
    pub fn close_within(mut self, timeout: Duration) -> Result<()> {
        self.finish(timeout)
    }

    fn finish(&mut self, timeout: Duration) -> Result<()> {
        if std::mem::replace(&mut self.closed, true) {
            return Ok(());
        }
        if self.owner.fabric.0.is_inherited() {
            // Its destructors would close the parent's connections.
            std::mem::forget(self.owner.shared.clone());
            return Ok(());
        }
        let start = Instant::now();
        let left = || Some(timeout.saturating_sub(start.elapsed()));
        let late = |what: String| {
            Error::new(
                ErrorKind::TimedOut,
                format!("closing took over {timeout:?}: {what}; see FABRIC_CLOSE_TIMEOUT"),
            )
        };
        let mut inside = self.enter();
        let peers = inside.engine.unflushed();
        let flushes: Vec<_> = peers
            .into_iter()
            .map(|peer| (peer, inside.engine.post_flush(peer, Ticket::BLOCKING)))
            .collect();
        let mut result = inside.engine.unreported_loss();
        for (peer, flush) in flushes {
            let done = inside.wait(left(), |driver| driver.engine.take(flush));
            result = result.and(done.map_or_else(
                || Err(late(format!("{peer} has not received everything"))),
                |done| done.result,
            ));
        }
        inside.engine.shut_down();
        inside.settle();
        if inside.wait(left(), |driver| (!driver.engine.has_quarantine()).then_some(())).is_none() {
            result = result
                .and(Err(late("a peer may still write exposed memory, which is leaked".into())));
        }
        drop(inside);
        self.owner.fabric.0.service.remove(self.owner.key);
        result
    }
}

impl AsFd for Endpoint {
    /// The wait descriptor. See [`arm`](Endpoint::arm).
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.epoll.as_fd()
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if let Err(error) = self.finish(self.owner.fabric.0.close_timeout) {
            tracing::warn!(%error, "endpoint dropped");
        }
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Endpoint").field(&self.address).finish()
    }
}

/// Lends `bytes` to [`Endpoint::block_on`].
///
/// # Safety
/// The result goes to the operation that `block_on` waits for, within the borrow.
#[inline(always)]
unsafe fn lend(bytes: &[u8]) -> weft_core::Memory {
    // SAFETY: the operation is over before the borrow ends.
    unsafe { weft_core::Memory::from_raw(bytes.as_ptr(), bytes.len()) }
}

/// Like [`lend`], for writing.
///
/// # Safety
/// As for [`lend`].
#[inline(always)]
unsafe fn lend_mut(bytes: &mut [u8]) -> weft_core::Memory {
    // SAFETY: the operation is over before the borrow ends, and its ticket keeps unfenced peers out.
    unsafe { weft_core::Memory::from_raw_mut(bytes.as_mut_ptr(), bytes.len()) }
}
