//! Who polls the engine while futures wait.
//!
//! The future that began to wait last is on duty. It polls for a short slice, lets its executor run
//! everything else, and comes back, until there has been no traffic for `FABRIC_SPIN`. It then arms
//! the descriptors, for the runtime's reactor or else the service thread. A future that ends passes
//! the duty on. One that is never polled again does not, but then nobody calls the endpoint, which
//! makes the service thread take over within about 2 ms.

use std::{
    sync::atomic::Ordering::Relaxed,
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use super::{Handle, seats::Seat};
use crate::{
    driver::Driver,
    endpoint::Inside,
    wait::{Advice, Crowding},
};

/// The longest that a future polls before it lets other tasks run.
const SLICE: Duration = Duration::from_micros(4);
/// The clock is read once in this many polls that find nothing.
const POLLS: u32 = 16;
/// After this many futures have finished, the next one yields, so that a busy task starves no other.
const BUDGET: u32 = 128;
/// A task that has been the only one to wait this many times, each soon after the last, is left to
/// poll alone. That is put to the test again after each `STREAK_LIMIT` waits.
const STREAK: u32 = 32;
const STREAK_LIMIT: u32 = 4096;
/// A turn on duty is a single poll at first, since its task may be on its way to other work.
const BRIEF_TURNS: u32 = 4;
/// The most waits that go without a first slice, after those have kept failing.
const LONGEST_PENALTY: u32 = 1024;

/// Something that a future waits for.
pub(super) trait Wait {
    type Output;

    fn check(&mut self, driver: &mut Driver) -> Option<Self::Output>;

    /// Has `seat` woken when a check may succeed.
    fn enrol(&mut self, driver: &mut Driver, seat: Seat);

    /// Called on each poll, also on one that then yields without a check.
    #[inline(always)]
    fn begin(&mut self, _: &mut Driver) {}

    #[inline(always)]
    fn progress(&mut self, driver: &mut Driver) -> bool {
        driver.progress()
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Duty {
    #[default]
    Vacant,
    /// This future has been woken, in order to poll.
    Held(Seat),
    /// The descriptors are armed, and somebody sleeps on them.
    Armed,
    /// A task is polling so steadily that a second poller would only get in its way.
    Streak,
}

/// The task that sleeps on the runtime's reactor.
#[derive(Default)]
#[cfg_attr(not(feature = "tokio"), expect(dead_code, reason = "only tokio starts one"))]
pub(super) enum Reactor {
    #[default]
    Absent,
    /// It is about to start, or could not.
    Spawned,
    Running(Waker),
}

#[derive(Default)]
pub(super) struct Rota {
    pub duty: Duty,
    pub reactor: Reactor,
    /// Something was sent since the last message was received, so an answer is likely on its way.
    pub expecting: bool,
    /// There has been traffic since the last look at the clock.
    stirred: bool,
    idle_since: Option<Instant>,
    /// How often the future on duty has found nothing.
    turns: u32,
    finished: u32,
    /// The task that began to wait last.
    task: usize,
    streak: u32,
    penalty: u32,
    barred: u32,
}

impl Rota {
    /// Something has been sent, which a provider may hold back until it is polled.
    #[inline]
    pub fn note_send(&mut self) {
        (self.expecting, self.stirred) = (true, true);
        self.disarm();
    }

    pub fn note_visit(&mut self, woke: bool) {
        self.streak = 0;
        if woke {
            (self.duty, self.stirred) = (Duty::Vacant, true);
        }
    }

    #[inline]
    fn disarm(&mut self) {
        if self.duty == Duty::Armed {
            self.duty = Duty::Vacant;
        }
    }

    /// How often a future that has just begun to wait should poll before it first yields. A whole
    /// slice pays only for a lone task whose answer comes soon: others may have requests to send first.
    #[inline]
    fn first_polls(&mut self, task: usize) -> u32 {
        let same = std::mem::replace(&mut self.task, task) == task;
        let missed = matches!(self.duty, Duty::Held(_)) && self.turns > 2 * BRIEF_TURNS;
        let steady = same && !missed && self.duty != Duty::Armed;
        (self.streak, self.turns) = (if steady { (self.streak + 1) % STREAK_LIMIT } else { 0 }, 0);
        if self.duty == Duty::Streak && self.streak < STREAK {
            self.duty = Duty::Vacant;
        }
        if !same {
            u32::from(!matches!(self.duty, Duty::Held(_)))
        } else if !self.expecting {
            1
        } else if self.barred > 0 {
            self.barred -= 1;
            1
        } else {
            u32::MAX
        }
    }

    fn later_polls(&self) -> u32 {
        if self.expecting || self.turns >= BRIEF_TURNS { u32::MAX } else { 1 }
    }

    /// A future has finished.
    #[inline]
    fn note_finish(&mut self) {
        self.finished += 1;
        if self.streak >= STREAK && self.duty != Duty::Armed {
            self.duty = Duty::Streak;
        }
    }

    #[inline]
    fn score_first_slice(&mut self, paid: bool) {
        if paid {
            self.penalty = self.penalty.saturating_sub(1);
        } else {
            self.barred = self.penalty;
            self.penalty = (self.penalty * 2 + 1).min(LONGEST_PENALTY);
        }
    }
}

/// What a future that still waits does next.
#[derive(Clone, Copy)]
pub(super) enum Next {
    Sleep,
    Yield,
    /// Lets other threads run too.
    OfferCore(Instant),
}

impl Inside<'_> {
    /// Finds somebody to poll if nobody is, and futures are waiting.
    #[inline(always)]
    pub(super) fn fill_duty(&mut self) {
        let tasks = &mut *self.tasks;
        if tasks.rota.duty == Duty::Vacant && tasks.seats.has_sleepers() {
            tasks.rota.turns = 0;
            tasks.rota.duty = match &tasks.rota.reactor {
                Reactor::Running(waker) => {
                    tasks.seats.push(waker.clone());
                    Duty::Held(Seat::REACTOR)
                }
                _ => tasks.seats.wake_any().map_or(Duty::Vacant, Duty::Held),
            };
        }
    }

    /// Ends a turn on duty that has found nothing.
    fn end_turn(&mut self, seat: Seat) -> Next {
        let rota = &mut self.tasks.rota;
        (rota.duty, rota.turns) = (Duty::Held(seat), rota.turns.saturating_add(1));
        if std::mem::take(&mut rota.stirred) {
            rota.idle_since = None;
            return Next::Yield;
        }
        let now = Instant::now();
        let idle = now - *rota.idle_since.get_or_insert(now);
        match self.crowding.advise(idle, self.owner.fabric.0.spin) {
            Advice::OfferCore => Next::OfferCore(now),
            Advice::Sleep if self.rest(now) => Next::Sleep,
            Advice::Spin | Advice::Sleep => Next::Yield,
        }
    }

    /// Arms the descriptors. False if there is more to do first.
    #[cold]
    fn rest(&mut self, now: Instant) -> bool {
        self.chores(now);
        self.dispatch();
        if self.tasks.seats.has_woken() {
            return false;
        }
        let armed = match self.tasks.rota.reactor {
            Reactor::Running(_) => {
                self.owner.rely_on_reactor();
                self.arm_descriptor()
            }
            _ => self.engine.arm() && self.owner.listen(self),
        };
        if armed {
            self.crowding.note_sleep();
            self.tasks.rota.duty = Duty::Armed;
        }
        armed
    }
}

impl Driver {
    #[inline(always)]
    pub(super) fn dispatch(&mut self) {
        self.tasks.dispatch(&mut self.engine);
    }
}

impl Handle {
    /// Polls for `wait`. `seat` is where the future sits between its polls.
    #[inline(always)]
    pub(super) fn poll_until<W: Wait>(
        &self,
        seat: &mut Option<Seat>,
        cx: &mut Context<'_>,
        wait: &mut W,
    ) -> Poll<W::Output> {
        let (mut old_waker, mut next, mut spawn) = (None, Next::Yield, false);
        let answer = self.with(|inside| {
            old_waker = seat.and_then(|seat| inside.tasks.seats.rouse(seat));
            wait.begin(inside);
            if inside.tasks.rota.finished >= BUDGET {
                inside.tasks.rota.finished = 0;
                inside.tasks.seats.note_yield(cx.waker());
                return None;
            }
            inside.dispatch();
            let answer = wait.check(inside);
            let relieved = match (inside.tasks.rota.duty, *seat) {
                (Duty::Held(other), Some(own)) => other != own,
                _ => false,
            };
            let answer = match answer {
                None if !relieved => self.take_turn(inside, seat.is_none(), cx.waker(), wait),
                answer => answer,
            };
            if answer.is_some() {
                inside.tasks.rota.note_finish();
                seat.take().inspect(|seat| inside.tasks.leave(*seat));
                return answer;
            }
            let own = *seat.get_or_insert_with(|| inside.tasks.seats.take());
            let waker = old_waker.take_if(|old| old.will_wake(cx.waker()));
            inside.tasks.seats.sleep(own, waker.unwrap_or_else(|| cx.waker().clone()));
            wait.enrol(inside, own);
            next = if relieved { Next::Sleep } else { inside.end_turn(own) };
            spawn = matches!(inside.tasks.rota.reactor, Reactor::Absent);
            None
        });
        if let Some(answer) = answer {
            return Poll::Ready(answer);
        }
        if spawn {
            #[cfg(feature = "tokio")]
            self.spawn_reactor();
        }
        self.follow(next, cx);
        Poll::Pending
    }

    #[inline(always)]
    fn take_turn<W: Wait>(
        &self,
        inside: &mut Inside<'_>,
        fresh: bool,
        waker: &Waker,
        wait: &mut W,
    ) -> Option<W::Output> {
        let rota = &mut inside.tasks.rota;
        if !fresh {
            let polls = rota.later_polls();
            return self.spin(inside, polls, wait);
        }
        let polls = rota.first_polls(waker.data().addr());
        let answer = self.spin(inside, polls, wait);
        if polls == u32::MAX {
            inside.tasks.rota.score_first_slice(answer.is_some());
        }
        answer
    }

    /// Polls up to `polls` times, within one slice, and for no longer than nobody else is held up.
    #[inline(always)]
    fn spin<W: Wait>(
        &self,
        inside: &mut Inside<'_>,
        polls: u32,
        wait: &mut W,
    ) -> Option<W::Output> {
        let polls = if inside.crowding.lets_spin(inside.owner.fabric.0.spin) { polls } else { 1 };
        let mut end = None;
        inside.tasks.rota.disarm();
        for poll in 1..=polls {
            let worked = wait.progress(inside);
            inside.tasks.rota.stirred |= worked;
            inside.dispatch();
            if let Some(answer) = wait.check(inside) {
                return Some(answer);
            }
            if poll == polls || inside.tasks.seats.has_woken() || self.0.wanted.load(Relaxed) > 0 {
                break;
            }
            if worked || poll % POLLS == POLLS / 4 {
                let now = Instant::now();
                if now >= *end.get_or_insert(now + SLICE) {
                    break;
                }
            }
        }
        None
    }

    /// The turn of the task that sleeps on the reactor, which waits for nothing of its own.
    #[cfg(feature = "tokio")]
    pub(super) fn stand_in(&self, inside: &mut Inside<'_>) -> Next {
        struct Nothing;
        impl Wait for Nothing {
            type Output = ();
            fn check(&mut self, _: &mut Driver) -> Option<()> {
                None
            }
            fn enrol(&mut self, _: &mut Driver, _: Seat) {}
        }
        let polls = inside.tasks.rota.later_polls();
        self.spin(inside, polls, &mut Nothing);
        if inside.tasks.seats.has_sleepers() {
            return inside.end_turn(Seat::REACTOR);
        }
        inside.tasks.rota.duty = Duty::Vacant;
        Next::Sleep
    }

    pub(super) fn follow(&self, next: Next, cx: &mut Context<'_>) {
        if let Next::OfferCore(now) = next {
            let crowding = Crowding::offer_core(now);
            self.with(|inside| *inside.crowding = crowding);
        }
        if !matches!(next, Next::Sleep) {
            yield_now(cx);
        }
    }

    /// Gives up the seat of a future that is being dropped, and lets it clean up.
    #[cold]
    pub(super) fn withdraw(&self, seats: &[Option<Seat>], clean: impl FnOnce(&mut Driver)) {
        if self.is_inherited() {
            return;
        }
        let _wakers: Vec<_> = self.with(|inside| {
            let leave = |seat: &Seat| {
                let waker = inside.tasks.seats.rouse(*seat);
                inside.tasks.leave(*seat);
                waker
            };
            let wakers = seats.iter().flatten().map(leave).collect();
            clean(inside);
            wakers
        });
    }
}

/// Has the task polled again after its executor has run whatever else is ready.
fn yield_now(cx: &mut Context<'_>) {
    // Waking itself would put a tokio task ahead of I/O and timers, and rouse an idle worker each time.
    #[cfg(feature = "tokio")]
    let _ = std::pin::pin!(tokio::task::yield_now()).poll(cx);
    #[cfg(not(feature = "tokio"))]
    cx.waker().wake_by_ref();
}
