//! How a blocking call waits: it spins while that is likely to pay, yields to whoever shares its
//! core, and then sleeps on the descriptors.

use std::time::{Duration, Instant};

use weft_protocol::earliest;

use crate::{driver::Driver, endpoint::Inside, signal::sleep};

/// The clock is read once in this many polls.
const POLLS: u32 = 64;
/// After this long, a spin starts to offer its core to others.
const YIELD_AFTER: Duration = Duration::from_micros(20);
/// A yield that takes longer than this has run another thread.
const SWITCHED: Duration = Duration::from_micros(2);
/// One that takes longer than this has lost a time slice to a thread that does not yield.
const PREEMPTED: Duration = Duration::from_micros(750);
/// So many later waits then sleep instead, since a sleeper is woken ahead of such a thread.
const SHY_WAITS: u32 = 256;

/// What earlier waits have learnt about this thread's core.
#[derive(Default)]
pub(crate) struct Crowding {
    shared: bool,
    shy: u32,
}

pub(crate) enum Advice {
    Spin,
    OfferCore,
    Sleep,
}

impl Crowding {
    /// How long a receive may spin before it is even posted.
    #[inline(always)]
    pub fn patience_ns(&self, spin: Duration) -> u32 {
        if self.lets_spin(spin) { 4000 } else { 1 }
    }

    /// Whether an answer can come while this thread keeps its core.
    #[inline(always)]
    pub fn lets_spin(&self, spin: Duration) -> bool {
        !self.shared && !spin.is_zero()
    }

    /// What a wait that has found nothing for `idle` does next.
    pub fn advise(&self, idle: Duration, spin: Duration) -> Advice {
        let polite = self.shared || idle >= YIELD_AFTER;
        match polite {
            _ if idle >= spin => Advice::Sleep,
            true if self.shy > 0 => Advice::Sleep,
            true => Advice::OfferCore,
            false => Advice::Spin,
        }
    }

    /// Lets other threads run, and learns from how long that took since `now`.
    pub fn offer_core(now: Instant) -> Self {
        std::thread::yield_now();
        let away = now.elapsed();
        Self { shared: away > SWITCHED, shy: if away > PREEMPTED { SHY_WAITS } else { 0 } }
    }

    pub fn note_sleep(&mut self) {
        self.shy = self.shy.saturating_sub(1);
        self.shared &= self.shy > 0;
    }
}

impl Inside<'_> {
    /// Makes progress until `ready` has an answer, or until `timeout` has passed.
    #[inline(always)]
    pub(crate) fn wait<T>(
        &mut self,
        timeout: Option<Duration>,
        mut ready: impl FnMut(&mut Driver) -> Option<T>,
    ) -> Option<T> {
        let mut pace = Pace { timeout, deadline: None, idle_since: None, due: None, worked: false };
        let mut polls = 0;
        loop {
            if let Some(answer) = ready(self) {
                return Some(answer);
            }
            if polls
                >= if self.crowding.shared || timeout == Some(Duration::ZERO) { 1 } else { POLLS }
            {
                if !self.pause(&mut pace) {
                    return ready(self);
                }
                if pace.due.is_none() {
                    polls = 0;
                }
                continue;
            }
            pace.worked |= self.progress();
            polls += 1;
        }
    }

    /// Does chores, and yields or sleeps if it is time to. False once the time-out has passed.
    #[inline(never)]
    fn pause(&mut self, pace: &mut Pace) -> bool {
        let now = Instant::now();
        if let Some(timeout) = pace.timeout.take() {
            pace.deadline = now.checked_add(timeout);
        }
        if pace.deadline.is_some_and(|deadline| deadline <= now) {
            return false;
        }
        if self.entry.take_nudge() || now >= self.pulse.chores_due {
            pace.due = None;
            self.owner.attend(&mut self.entry, now);
            // The chores may have finished what is waited for.
            return true;
        }
        if std::mem::take(&mut pace.worked) {
            pace.idle_since = None;
            return true;
        }
        let idle = now - *pace.idle_since.get_or_insert(now);
        match self.crowding.advise(idle, self.owner.fabric.0.spin) {
            Advice::Spin => {}
            Advice::OfferCore => *self.crowding = Crowding::offer_core(now),
            Advice::Sleep => self.sleep(now, pace),
        }
        true
    }

    /// Does the chores that precede a sleep, or sleeps if it has just done them.
    fn sleep(&mut self, now: Instant, pace: &mut Pace) {
        // Chores can finish what is waited for, so that is looked at between them and the sleep.
        let Some(due) = pace.due.take() else {
            pace.due = Some(self.chores(now));
            return;
        };
        if !self.engine.arm() {
            return;
        }
        self.crowding.note_sleep();
        let deadline = earliest(earliest(due, self.links.deadline()), pace.deadline);
        let (readable, unwatched) = self.entry.asleep(|driver| sleep(driver.all_fds(), deadline));
        if readable & 1 != 0 {
            self.lower_signal();
        }
        let now = Instant::now();
        if unwatched {
            self.owner.check_in(&mut self.entry, now);
        }
        // A provider's descriptor alone means traffic, which should not wait for chores.
        if readable & !3 == 0 || readable & 3 != 0 {
            self.chores(now);
        } else {
            self.engine.set_time(now);
        }
    }
}

struct Pace {
    /// Becomes the deadline when the clock is first read.
    timeout: Option<Duration>,
    deadline: Option<Instant>,
    idle_since: Option<Instant>,
    /// When the chores that were just done are next due.
    due: Option<Option<Instant>>,
    worked: bool,
}
