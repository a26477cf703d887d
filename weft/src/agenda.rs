//! When the service thread next looks at each endpoint, and the timer that wakes it for the first.

use std::{
    collections::BTreeSet,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    time::{Duration, Instant},
};

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};
use weft_core::{Error, Result};

pub(crate) struct Agenda {
    /// By the endpoint's key.
    dues: Vec<Option<Instant>>,
    order: BTreeSet<(Instant, usize)>,
    /// Any thread can move the alarm, without waking the one that sleeps on it. Setting the idle timer
    /// and then stopping the first reprograms the hardware once, and moving one would do it twice.
    timers: [OwnedFd; 2],
    /// What the first is known to be set to.
    alarm: Option<Instant>,
    epoch: Instant,
}

impl Agenda {
    pub fn new() -> Result<Self> {
        let timer = || {
            timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)
                .map_err(|errno| Error::os("creating a timer", errno))
        };
        let (dues, order) = Default::default();
        Ok(Self { dues, order, timers: [timer()?, timer()?], alarm: None, epoch: Instant::now() })
    }

    /// One of these has an edge each time that the timer goes off.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.timers.iter().map(AsFd::as_fd)
    }

    /// The last multiple of `unit` up to `time`. Endpoints that are due at the same one share a wake-up.
    pub fn round_down(&self, time: Instant, unit: Duration) -> Instant {
        time - Duration::from_nanos(((time - self.epoch).as_nanos() % unit.as_nanos()) as u64)
    }

    /// Replaces the time for `key`. [`set_timer`](Self::set_timer) makes that take effect.
    pub fn put(&mut self, key: usize, due: Option<Instant>) {
        self.dues.resize(self.dues.len().max(key + 1), None);
        if let Some(old) = std::mem::replace(&mut self.dues[key], due) {
            self.order.remove(&(old, key));
        }
        self.order.extend(due.map(|due| (due, key)));
    }

    /// Like [`put`](Self::put), unless `key` is due sooner.
    pub fn put_by(&mut self, key: usize, due: Instant) {
        if self.dues.get(key).copied().flatten().is_none_or(|old| due < old) {
            self.put(key, Some(due));
        }
    }

    /// The timer has gone off. Returns the endpoints whose time has come.
    pub fn due(&mut self, now: Instant) -> Vec<usize> {
        self.alarm = None;
        self.order.range(..=(now, usize::MAX)).map(|(_, key)| *key).collect()
    }

    /// Has the timer go off when the first endpoint is due.
    pub fn set_timer(&mut self) {
        if let Some(&(first, _)) = self.order.first().filter(|(due, _)| self.alarm != Some(*due)) {
            self.ring_at(first);
        }
    }

    pub fn ring_at(&mut self, time: Instant) {
        let left = time.saturating_duration_since(Instant::now());
        self.timers.swap(0, 1);
        set(&self.timers[0], left.max(Duration::from_nanos(1)));
        if self.alarm.replace(time).is_some() {
            set(&self.timers[1], Duration::ZERO);
        }
    }
}

/// Has `timer` go off once `left` has passed, or stops it if that is zero.
fn set(timer: &OwnedFd, left: Duration) {
    let it_value = Timespec::try_from(left).expect("the span between two instants fits");
    let once = Itimerspec { it_value, it_interval: Timespec::default() };
    timerfd_settime(timer, TimerfdTimerFlags::empty(), &once).expect("the time is valid");
}
