//! Polling, and sleeping until a queue or a counter has news.

use std::{
    ffi::c_int,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, epoll};

use crate::{
    abi::*,
    call::{self, Out, Result, ensure},
    counter::Counter,
    cq::Cq,
    domain::{Domain, Sink, State},
    fabric::Fabric,
};

/// How long a blocking call polls before it sleeps.
const SPIN: Duration = Duration::from_micros(100);
/// Calls on the domain after which a sleeper is woken, to spare later ones the cost of re-arming.
const DISTURBANCES: u32 = 8;

/// A wait object: one descriptor for the bound endpoints' descriptors and a bell.
pub struct Waiter {
    kind: c_int,
    all: OwnedFd,
    bell: OwnedFd,
    /// Set by `fi_cq_signal`.
    interrupted: AtomicBool,
    /// The threads inside a blocking call.
    blocked: AtomicUsize,
}

/// What queues and counters have in common.
#[derive(Default)]
pub struct Watch {
    /// The endpoints that report to it.
    pub ports: Vec<usize>,
    /// Whether it changed since it was last armed.
    pub news: bool,
    waiter: Option<Arc<Waiter>>,
    /// The threads that sleep on it in one of our calls.
    sleepers: usize,
    /// The calls on the domain since it was armed.
    disturbed: u32,
}

#[derive(Clone, Copy)]
pub struct Deadline(Option<Instant>);

impl Deadline {
    /// A negative time means never.
    pub fn after(milliseconds: c_int) -> Self {
        Self(u64::try_from(milliseconds).ok().map(|ms| Instant::now() + Duration::from_millis(ms)))
    }

    pub fn passed(self) -> bool {
        self.left() == Some(Duration::ZERO)
    }

    fn left(self) -> Option<Duration> {
        self.0.map(|end| end.saturating_duration_since(Instant::now()))
    }
}

fn failed(cause: rustix::io::Errno) -> c_int {
    call::explain(c"wait object", &weft::Error::os("setting up a wait descriptor", cause))
}

impl Waiter {
    pub fn open(kind: c_int) -> Result<Option<Arc<Self>>> {
        if kind == FI_WAIT_NONE {
            return Ok(None);
        }
        ensure(matches!(kind, FI_WAIT_UNSPEC | FI_WAIT_FD | FI_WAIT_YIELD), FI_ENOSYS)?;
        let all = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(failed)?;
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        let bell = rustix::event::eventfd(0, flags).map_err(failed)?;
        let waiter = Self { kind, all, bell, interrupted: false.into(), blocked: 0.into() };
        waiter.add(&waiter.bell)?;
        Ok(Some(Arc::new(waiter)))
    }

    fn add(&self, source: impl AsFd) -> Result {
        epoll::add(&self.all, source, epoll::EventData::new_u64(0), epoll::EventFlags::IN)
            .map_err(failed)
    }

    /// `fi_control`, for any object that may have a wait object.
    pub fn control(waiter: Option<&Self>, command: c_int, out: Out<c_int>) -> Result {
        let value = match (command, waiter) {
            (FI_GETWAIT, _) => waiter.ok_or(FI_ENODATA)?.all.as_raw_fd(),
            (FI_GETWAITOBJ, None) => FI_WAIT_NONE,
            (FI_GETWAITOBJ, Some(Self { kind: FI_WAIT_YIELD, .. })) => FI_WAIT_YIELD,
            (FI_GETWAITOBJ, Some(_)) => FI_WAIT_FD,
            _ => return Err(FI_ENOSYS),
        };
        out.ok_or(FI_EINVAL)?.write(value);
        Ok(())
    }

    fn ring(&self) {
        // It fails only when the bell has been rung 2^64 times, and is then still readable.
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }

    /// Makes the blocking calls that are running, or else the next one, return.
    pub fn interrupt(&self) {
        self.interrupted.store(true, SeqCst);
        self.ring();
    }

    /// Returns false if a signal handler ran.
    pub fn sleep(&self, deadline: Deadline) -> bool {
        let left = deadline.left().and_then(|left| Timespec::try_from(left).ok());
        rustix::event::poll(&mut [PollFd::new(&self.all, PollFlags::IN)], left.as_ref()).is_ok()
    }

    /// Calls `check` until it has an answer. `None` means a time-out or an interruption.
    pub fn block<T>(
        &self,
        domain: &Domain,
        sink: Sink,
        deadline: Deadline,
        mut check: impl FnMut(&mut State) -> Option<T>,
    ) -> Option<T> {
        let start = Instant::now();
        self.blocked.fetch_add(1, SeqCst);
        let answer = loop {
            let drowsy = self.kind != FI_WAIT_YIELD && start.elapsed() > SPIN;
            let (answer, armed) = domain.poll(|state| {
                let answer = check(state);
                let armed = answer.is_none() && drowsy && state.arm(sink);
                state.sinks.watch(sink).sleepers += usize::from(armed);
                (answer, armed)
            });
            let mut over = answer.is_some() || self.interrupted.load(SeqCst) || deadline.passed();
            if armed {
                over = over || !self.sleep(deadline);
                domain.enter(|state| state.sinks.watch(sink).sleepers -= 1);
            }
            if over {
                break answer;
            }
        };
        let last = self.blocked.fetch_sub(1, SeqCst) == 1;
        if answer.is_none() && self.interrupted.load(SeqCst) {
            if last { self.interrupted.store(false, SeqCst) } else { self.ring() }
        }
        answer
    }
}

impl Watch {
    pub fn new(waiter: &Option<Arc<Waiter>>) -> Self {
        Self { waiter: waiter.clone(), ..Self::default() }
    }

    pub fn attach(&mut self, port: usize, endpoint: &weft::Endpoint) -> Result {
        if !self.ports.contains(&port) {
            self.waiter.iter().try_for_each(|waiter| waiter.add(endpoint))?;
            self.ports.push(port);
        }
        Ok(())
    }

    pub fn detach(&mut self, port: usize, endpoint: &weft::Endpoint) {
        self.ports.retain(|known| *known != port);
        if let Some(waiter) = &self.waiter {
            // It fails only if the endpoint was not attached.
            let _ = epoll::delete(&waiter.all, endpoint);
        }
    }
}

impl State {
    /// Advances the endpoints that report to `sink`, for a caller that may be spinning.
    pub fn poll(&mut self, sink: Sink) {
        let mut worked = false;
        for at in 0..self.sinks.watch(sink).ports.len() {
            let port = &mut self.ports[self.sinks.watch(sink).ports[at]];
            worked |= port.progress(&mut self.sinks);
        }
        self.pace.polled(worked);
    }

    /// Prepares a sleep on `sink`. False means that it should be read again instead.
    fn arm(&mut self, sink: Sink) -> bool {
        let watch = self.sinks.watch(sink);
        let Some(waiter) = &watch.waiter else { return false };
        // Silencing the bell must not rob another sleeper of the news.
        if watch.news && watch.sleepers > 0 {
            return false;
        }
        // It fails only if the bell was silent.
        let _ = rustix::io::read(&waiter.bell, &mut [0; 8]);
        (watch.news, watch.disturbed) = (false, 0);
        if !self.armed.contains(&sink) {
            self.armed.push(sink);
        }
        true
    }

    /// Ends every call while something is armed. The call may have used up a wake-up that was meant
    /// for a sleeper, so each is either woken or has its endpoints armed again.
    #[cold]
    pub fn serve_sleepers(&mut self) {
        let Self { armed, ports, sinks, .. } = self;
        for sink in &*armed {
            for port in sinks.watch(*sink).ports.clone() {
                let quiet = (0..DISTURBANCES).any(|_| {
                    ports[port].progress(sinks);
                    ports[port].weft.arm()
                });
                sinks.watch(*sink).news |= !quiet;
            }
        }
        armed.retain(|sink| {
            let watch = sinks.watch(*sink);
            watch.disturbed += 1;
            watch.news |= watch.disturbed > DISTURBANCES;
            watch.waiter.iter().filter(|_| watch.news).for_each(|waiter| waiter.ring());
            !watch.news
        });
    }

    /// Fails if an endpoint reports to `sink`, which is about to close.
    pub fn forget(&mut self, sink: Sink) -> Result {
        ensure(self.sinks.watch(sink).ports.is_empty(), FI_EBUSY)?;
        self.armed.retain(|armed| *armed != sink);
        Ok(())
    }
}

/// `fi_trywait`.
pub unsafe extern "C" fn trywait(_: &Fabric, all: *const *const fid, count: c_int) -> c_int {
    let arm = |domain: &Domain, sink| {
        domain.enter(|state| {
            ensure(state.sinks.watch(sink).waiter.is_some(), FI_EINVAL)?;
            state.poll(sink);
            let unread = match sink {
                Sink::Queue(key) => !state.sinks.queues[key].is_empty(),
                Sink::Counter(key) => std::mem::take(&mut state.sinks.counters[key].unread),
            };
            ensure(!unread && state.arm(sink), FI_EAGAIN)
        })
    };
    // SAFETY: the array has `count` objects, and an object's class tells its type.
    call::status(|| unsafe {
        let all = call::array(all, usize::try_from(count).map_err(|_| FI_EINVAL)?)?;
        all.iter().try_for_each(|object| match object.as_ref().ok_or(FI_EINVAL)?.fclass {
            FI_CLASS_CQ => {
                let cq = &*object.cast::<Cq>();
                arm(cq.domain(), Sink::Queue(cq.key))
            }
            FI_CLASS_CNTR => {
                let counter = &*object.cast::<Counter>();
                arm(counter.domain(), Sink::Counter(counter.key))
            }
            class => ensure(class == FI_CLASS_EQ, FI_EINVAL),
        })
    })
}
