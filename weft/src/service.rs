//! The fabric's one thread, which runs an endpoint's engine whenever its owner does not.
//!
//! While the owner is calling, it does its own chores now and then, and each time postpones the
//! thread's next look, so the thread never runs. An owner that lets that look happen is nudged, and
//! one that misses the nudge too is away: the thread visits, and from then on sleeps on that
//! endpoint's descriptors and timers until the owner is back.

use std::{
    mem::MaybeUninit,
    os::fd::{BorrowedFd, OwnedFd},
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::JoinHandle,
    time::{Duration, Instant},
};

use rustix::event::epoll;
use slab::Slab;
use weft_core::{Error, Result};

use crate::{
    agenda::Agenda,
    asynchronous::Woken,
    driver::Driver,
    guard::{Guarded, Owner, Visit},
    signal::new_epoll,
};

const TICK: Duration = Duration::from_millis(1);
/// How long a visit that traffic has caused waits for more after it has found work, before it sleeps.
const LINGER: Duration = Duration::from_micros(30);
/// The epoll data of the agenda's timer.
const TIMER: u64 = u64::MAX;
/// Beside an endpoint's key, marks a descriptor that a visit has armed.
const VISITORS: u64 = 1 << 62;

/// Why the thread looks at an endpoint.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Cause {
    Time,
    /// A control connection, or a provider that the owner has armed.
    Call,
    /// A provider that the last visit has armed. An owner that is back takes that traffic itself.
    Traffic,
}

/// An endpoint, as its owner and the service thread share it.
pub(crate) struct Shared {
    pub driver: Guarded<Driver>,
    /// A provider holds packets back, so the owner's absence must be noticed in half the time.
    pub batches: AtomicBool,
    /// A runtime's reactor sleeps on the same descriptors, and gets a moment to answer them first.
    pub reactor: AtomicBool,
}

impl Shared {
    /// About the longest that the owner's absence goes unnoticed.
    fn lease(&self) -> Duration {
        if self.batches.load(Relaxed) { TICK } else { 2 * TICK }
    }
}

struct Roll {
    /// `None` while one is being made.
    endpoints: Slab<Option<Arc<Shared>>>,
    agenda: Agenda,
    stopping: bool,
}

pub(crate) struct Service {
    epoll: OwnedFd,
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
        let roll = Roll { endpoints: Slab::new(), agenda: Agenda::new()?, stopping: false };
        let service =
            Arc::new(Self { epoll: new_epoll()?, roll: roll.into(), visiting: Mutex::default() });
        for timer in service.roll().agenda.descriptors() {
            service.listen(timer, TIMER, epoll::EventFlags::ET)?;
        }
        let shared = service.clone();
        Ok((service, spawn("weft-service", move || shared.run())?))
    }

    pub fn stop(&self) {
        let mut roll = self.roll();
        roll.stopping = true;
        roll.agenda.ring_at(Instant::now());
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
        self.listen_to_all(key as u64, driver)
    }

    fn listen_to_all(&self, data: u64, driver: &Driver) -> bool {
        driver.provider_fds().all(|fd| self.listen(fd, data, epoll::EventFlags::ONESHOT).is_ok())
    }

    /// Starts to watch the endpoint that `make` builds, given its key.
    pub fn add(
        &self,
        make: impl FnOnce(usize) -> Result<Driver>,
        registered: bool,
    ) -> Result<(usize, Arc<Shared>)> {
        // Not under the lock, which every other owner takes to postpone.
        let key = self.roll().endpoints.insert(None);
        let driver = make(key).and_then(|driver| {
            self.listen(driver.links.wait_fd(), key as u64, epoll::EventFlags::ET).map(|()| driver)
        });
        let driver = driver.inspect_err(|_| drop(self.roll().endpoints.remove(key)))?;
        let shared = Arc::new(Shared {
            driver: Guarded::new(driver, registered),
            batches: AtomicBool::new(false),
            reactor: AtomicBool::new(false),
        });
        self.roll().endpoints[key] = Some(shared.clone());
        self.postpone(key, &shared, Instant::now());
        Ok((key, shared))
    }

    /// Stops watching an endpoint. The thread has no reference to it afterwards.
    pub fn remove(&self, key: usize) {
        let mut roll = self.roll();
        roll.agenda.put(key, None);
        let shared = roll.endpoints.remove(key);
        drop(roll);
        if shared.is_some_and(|shared| Arc::strong_count(&shared) > 2) {
            drop(self.visiting.lock());
        }
    }

    /// Has the thread look at an endpoint now.
    pub fn summon(&self, key: usize) {
        let mut roll = self.roll();
        if roll.endpoints.contains(key) {
            roll.agenda.put_by(key, Instant::now());
            roll.agenda.set_timer();
        }
    }

    /// Leaves an endpoint to its owner, and returns when the owner should say so again.
    pub fn postpone(&self, key: usize, shared: &Shared, now: Instant) -> Instant {
        let (agenda, lease) = (&mut self.roll().agenda, shared.lease());
        agenda.put(key, Some(agenda.round_down(now + lease, lease / 8)));
        agenda.set_timer();
        now + lease * 3 / 4
    }

    fn run(&self) {
        let mut space = [MaybeUninit::uninit(); 64];
        loop {
            // It can only be interrupted, and then the next wait finds the same events.
            let (events, _) = epoll::wait(&self.epoll, &mut space, None).unwrap_or_default();
            for event in events {
                match event.data.u64() {
                    TIMER => {
                        let due = self.roll().agenda.due(Instant::now());
                        due.into_iter().for_each(|key| self.attend(key, Cause::Time));
                    }
                    key @ ..VISITORS => self.attend(key as usize, Cause::Call),
                    marked => self.attend((marked - VISITORS) as usize, Cause::Traffic),
                }
            }
            let mut roll = self.roll();
            if roll.stopping {
                return;
            }
            roll.agenda.set_timer();
        }
    }

    fn attend(&self, key: usize, cause: Cause) {
        // A waker may drop the endpoint, so nothing of that is held any more.
        if let Some(futures) = self.look_at(key, cause) {
            let _ = catch_unwind(AssertUnwindSafe(|| futures.wake()));
        }
    }

    fn look_at(&self, key: usize, cause: Cause) -> Option<Woken> {
        let woken = cause != Cause::Time;
        let _visiting = self.visiting.lock();
        let mut roll = self.roll();
        let shared = roll.endpoints.get(key)?.clone()?;
        roll.agenda.put(key, None);
        drop(roll);
        let owner = shared.driver.look();
        let mut visit = match owner {
            Owner::Asleep => return None,
            Owner::Present if cause != Cause::Call => None,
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
                // A silent owner that is inside has been preempted, or is in a long copy.
                let (lease, eighths) =
                    (shared.lease(), if owner == Owner::Present { 1 } else { 4 });
                let due = Instant::now() + lease * eighths / 8 + lease / 16;
                Some(self.roll().agenda.round_down(due, lease / 8))
            }
        };
        let futures = visit.and_then(|mut visit| visit.tasks.take_woken());
        if let Some(due) = due {
            self.roll().agenda.put_by(key, due);
        }
        futures
    }

    /// Runs the engine until it can sleep, or for one tick. Returns when to come back.
    fn work(&self, key: usize, driver: &mut Visit<'_, Driver>, woken: bool) -> Option<Instant> {
        let (start, linger) = (Instant::now(), if woken { LINGER } else { Duration::ZERO });
        let (mut now, mut busy_until) = (start, start);
        driver.service_visits += 1;
        driver.engine.set_attended(false);
        driver.engine.set_time(now);
        loop {
            if driver.progress() {
                busy_until = now + linger;
            } else if now >= busy_until {
                let due = driver.chores(now);
                if !report(driver) && driver.engine.arm() {
                    let heard = self.listen_to_all(VISITORS + key as u64, driver);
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
