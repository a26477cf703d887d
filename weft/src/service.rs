//! The fabric's one thread, which runs an endpoint's engine whenever its owner does not.
//!
//! While the owner is calling, the thread only nudges it once a tick to do its own chores. An owner
//! that misses a nudge is away: the thread visits, and from then on sleeps on that endpoint's
//! descriptors and timers, with no tick, until the owner is back.

use std::{
    collections::BTreeSet,
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::JoinHandle,
    time::{Duration, Instant},
};

use rustix::event::{Timespec, epoll};
use slab::Slab;
use weft_core::{Error, Result};

use crate::{
    asynchronous::Woken,
    driver::Driver,
    guard::{Guarded, Owner, Visit},
    signal::{Signal, new_epoll, sleep},
};

const TICK: Duration = Duration::from_millis(1);
/// How long a visit that traffic has caused waits for more after it has found work, before it sleeps.
const LINGER: Duration = Duration::from_micros(30);
/// The epoll data of the thread's own bell.
const BELL: u64 = u64::MAX;

/// An endpoint, as its owner and the service thread share it.
pub(crate) struct Shared {
    pub driver: Guarded<Driver>,
    /// A provider holds packets back, so the owner's absence must be noticed in half the time.
    pub batches: AtomicBool,
    /// A runtime's reactor sleeps on the same descriptors, and gets one tick to answer them first.
    pub reactor: AtomicBool,
}

struct Watched {
    shared: Arc<Shared>,
    due: Option<Instant>,
}

#[derive(Default)]
struct Roll {
    endpoints: Slab<Watched>,
    /// When to look at which endpoint.
    agenda: BTreeSet<(Instant, usize)>,
    stopping: bool,
}

impl Roll {
    fn schedule(&mut self, key: usize, due: Option<Instant>) {
        let Some(watched) = self.endpoints.get_mut(key) else { return };
        if let Some(old) = std::mem::replace(&mut watched.due, due) {
            self.agenda.remove(&(old, key));
        }
        self.agenda.extend(due.map(|due| (due, key)));
    }

    fn schedule_by(&mut self, key: usize, due: Instant) {
        if self.endpoints.get(key).is_some_and(|watched| watched.due.is_none_or(|old| due < old)) {
            self.schedule(key, Some(due));
        }
    }
}

pub(crate) struct Service {
    epoll: OwnedFd,
    bell: Signal,
    roll: Mutex<Roll>,
    /// Held while the thread has a reference to any endpoint.
    visiting: Mutex<()>,
}

/// Starts a thread on which the application's signal handlers never run.
pub(crate) fn spawn(name: &str, run: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: `sigfillset` initialises `all`, and `pthread_sigmask` reads it and initialises `before`.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let thread = std::thread::Builder::new().name(name.into()).spawn(run);
    // SAFETY: `before` was initialised above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    thread.map_err(|error| Error::os(format_args!("starting the thread {name}"), error))
}

impl Service {
    pub fn start() -> Result<(Arc<Self>, JoinHandle<()>)> {
        let (epoll, bell) = (new_epoll()?, Signal::new()?);
        let service =
            Arc::new(Self { epoll, bell, roll: Mutex::default(), visiting: Mutex::default() });
        service.listen(service.bell.as_fd(), BELL, epoll::EventFlags::ET)?;
        let shared = service.clone();
        Ok((service, spawn("weft-service", move || shared.run())?))
    }

    pub fn stop(&self) {
        self.roll().stopping = true;
        self.bell.raise();
    }

    fn roll(&self) -> MutexGuard<'_, Roll> {
        self.roll.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn listen(&self, fd: BorrowedFd<'_>, data: u64, mode: epoll::EventFlags) -> Result<()> {
        let (data, flags) = (epoll::EventData::new_u64(data), epoll::EventFlags::IN | mode);
        epoll::modify(&self.epoll, fd, data, flags)
            .or_else(|_| epoll::add(&self.epoll, fd, data, flags))
            .map_err(|errno| Error::os("adding to an epoll set", errno))
    }

    /// Waits for the next wake-up of each provider. False if one cannot be heard.
    pub fn listen_to_providers(&self, key: usize, driver: &Driver) -> bool {
        driver
            .provider_fds()
            .all(|fd| self.listen(fd, key as u64, epoll::EventFlags::ONESHOT).is_ok())
    }

    /// Starts to watch the endpoint that `make` builds, given its key.
    pub fn add(
        &self,
        make: impl FnOnce(usize) -> Result<Driver>,
        registered: bool,
    ) -> Result<(usize, Arc<Shared>)> {
        let mut roll = self.roll();
        let key = roll.endpoints.vacant_key();
        let driver = make(key)?;
        self.listen(driver.links.wait_fd(), key as u64, epoll::EventFlags::ET)?;
        let shared = Arc::new(Shared {
            driver: Guarded::new(driver, registered),
            batches: AtomicBool::new(false),
            reactor: AtomicBool::new(false),
        });
        roll.endpoints.insert(Watched { shared: shared.clone(), due: None });
        drop(roll);
        self.resume(key);
        Ok((key, shared))
    }

    /// Stops watching an endpoint. The thread has no reference to it afterwards.
    pub fn remove(&self, key: usize) {
        let mut roll = self.roll();
        roll.schedule(key, None);
        let watched = roll.endpoints.remove(key);
        drop(roll);
        if Arc::strong_count(&watched.shared) > 2 {
            drop(self.visiting.lock());
        }
    }

    /// Has the thread look at an endpoint now, and tick for it again if its owner is there.
    pub fn resume(&self, key: usize) {
        self.roll().schedule_by(key, Instant::now());
        self.bell.raise();
    }

    fn run(&self) {
        let mut space = [MaybeUninit::uninit(); 64];
        loop {
            let roll = self.roll();
            let (stopping, deadline) = (roll.stopping, roll.agenda.first().map(|(due, _)| *due));
            drop(roll);
            if stopping {
                return;
            }
            // Unlike `epoll_wait`, this takes a time-out of less than a millisecond on every kernel.
            if sleep([self.epoll.as_fd()], deadline) != 0
                && let Ok((events, _)) =
                    epoll::wait(&self.epoll, &mut space, Some(&Timespec::default()))
            {
                let keys = events.iter().map(|event| event.data.u64());
                keys.filter(|key| *key != BELL).for_each(|key| self.attend(key as usize, true));
            }
            let now = Instant::now();
            let due: Vec<usize> =
                self.roll().agenda.range(..=(now, usize::MAX)).map(|(_, key)| *key).collect();
            due.into_iter().for_each(|key| self.attend(key, false));
        }
    }

    /// Looks at one endpoint, because a descriptor has `woken` or because its time has come.
    fn attend(&self, key: usize, woken: bool) {
        // A waker may drop the endpoint, so nothing of that is held any more.
        if let Some(futures) = self.look_at(key, woken) {
            let _ = catch_unwind(AssertUnwindSafe(|| futures.wake()));
        }
    }

    fn look_at(&self, key: usize, woken: bool) -> Option<Woken> {
        let _visiting = self.visiting.lock();
        let mut roll = self.roll();
        let shared = roll.endpoints.get(key)?.shared.clone();
        roll.schedule(key, None);
        drop(roll);
        let mut visit = match shared.driver.look() {
            Owner::Asleep => return None,
            Owner::Present if !woken => None,
            _ if woken && shared.reactor.swap(false, Relaxed) => None,
            Owner::Present | Owner::Silent => shared.driver.visit(),
        };
        let due = match &mut visit {
            Some(visit) => catch_unwind(AssertUnwindSafe(|| self.work(key, visit, woken)))
                .unwrap_or_else(|_| {
                    visit.abandon();
                    None
                }),
            None => {
                Some(Instant::now() + if shared.batches.load(Relaxed) { TICK / 2 } else { TICK })
            }
        };
        let futures = visit.and_then(|mut visit| visit.tasks.take_woken());
        if let Some(due) = due {
            self.roll().schedule_by(key, due);
        }
        futures
    }

    /// Runs the engine until it can sleep, or for one tick. Returns when to come back.
    fn work(&self, key: usize, driver: &mut Visit<'_, Driver>, woken: bool) -> Option<Instant> {
        let (start, linger) = (Instant::now(), if woken { LINGER } else { Duration::ZERO });
        let (mut now, mut busy_until) = (start, start);
        driver.service_visits += 1;
        driver.engine.set_time(now);
        loop {
            if driver.progress() {
                busy_until = now + linger;
            } else if now >= busy_until {
                let due = driver.chores(now);
                if !report(driver) && driver.engine.arm() {
                    let heard = self.listen_to_providers(key, driver);
                    return if heard { due } else { Some(now + TICK) };
                }
            }
            if report(driver) {
                // The futures that are woken take over.
                return Some(now + TICK);
            }
            now = Instant::now();
            if driver.is_wanted() || now - start > TICK {
                driver.chores(now);
                report(driver);
                return Some(now);
            }
        }
    }
}

/// Tells whoever waits what has been done for them. True if there are futures to wake.
fn report(driver: &mut Driver) -> bool {
    driver.tell_user();
    driver.tasks.serve(&mut driver.engine)
}
