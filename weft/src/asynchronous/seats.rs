//! The wakers of the futures that wait.
//!
//! Waking or dropping a waker can run any code, such as the drop of another future. So none is woken
//! or dropped here: each is handed out, for after the endpoint has been let go.

use std::task::Waker;

/// Where a future keeps its waker. Its number is also the context of the future's operation.
/// A stale one wakes nobody, or somebody early.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Seat(pub u64);

impl Seat {
    pub const NOBODY: Self = Self(u64::MAX);
    /// The task that sleeps on the runtime's reactor.
    pub const REACTOR: Self = Self(u64::MAX - 1);
}

#[derive(Default)]
struct Place {
    waker: Option<Waker>,
    /// It is in `recent`.
    listed: bool,
}

/// Wakers that are due. One alone takes no allocation.
#[derive(Default)]
#[must_use]
pub(crate) struct Woken {
    first: Option<Waker>,
    rest: Vec<Waker>,
}

impl Woken {
    #[inline]
    pub fn wake(self) {
        self.first.into_iter().chain(self.rest).for_each(Waker::wake);
    }
}

#[derive(Default)]
pub(super) struct Seats {
    places: Vec<Place>,
    free: Vec<Seat>,
    /// Every seat that has a waker, and some that had one.
    recent: Vec<Seat>,
    asleep: usize,
    /// The last task that yielded with no seat to wake it by.
    yielded: Option<Waker>,
    woken: Woken,
}

impl Seats {
    pub fn take(&mut self) -> Seat {
        self.free.pop().unwrap_or_else(|| {
            self.places.push(Place::default());
            Seat(self.places.len() as u64 - 1)
        })
    }

    /// Frees a seat that has no waker.
    pub fn free(&mut self, seat: Seat) {
        self.free.push(seat);
    }

    /// Leaves a waker in a seat that has none.
    pub fn sleep(&mut self, seat: Seat, waker: Waker) {
        let place = &mut self.places[seat.0 as usize];
        place.waker = Some(waker);
        self.asleep += 1;
        if !std::mem::replace(&mut place.listed, true) {
            self.recent.push(seat);
        }
    }

    /// Takes the waker out of a seat.
    #[inline]
    pub fn rouse(&mut self, seat: Seat) -> Option<Waker> {
        let waker = self.places.get_mut(seat.0 as usize)?.waker.take()?;
        self.asleep -= 1;
        Some(waker)
    }

    #[inline]
    pub fn wake(&mut self, seat: Seat) {
        if let Some(waker) = self.rouse(seat) {
            self.push(waker);
        }
    }

    /// Wakes some future, preferably one that went to sleep lately.
    pub fn wake_any(&mut self) -> Option<Seat> {
        loop {
            let seat = self.recent.pop()?;
            self.places[seat.0 as usize].listed = false;
            if let Some(waker) = self.rouse(seat) {
                self.push(waker);
                return Some(seat);
            }
        }
    }

    /// Keeps the waker of a task that yields. Tokio puts that wake-up off until it has its thread back,
    /// which is never if another executor blocks the thread for this very task.
    pub fn note_yield(&mut self, waker: &Waker) {
        if !self.yielded.as_ref().is_some_and(|last| last.will_wake(waker)) {
            self.wake_yielded();
            self.yielded = Some(waker.clone());
        }
    }

    pub fn wake_yielded(&mut self) {
        if let Some(waker) = self.yielded.take() {
            self.push(waker);
        }
    }

    pub fn push(&mut self, waker: Waker) {
        match self.woken.first {
            None => self.woken.first = Some(waker),
            Some(_) => self.woken.rest.push(waker),
        }
    }

    #[inline]
    pub fn has_sleepers(&self) -> bool {
        self.asleep > 0
    }

    #[inline]
    pub fn has_woken(&self) -> bool {
        self.woken.first.is_some()
    }

    #[inline]
    pub fn take_woken(&mut self) -> Option<Woken> {
        self.has_woken().then(|| std::mem::take(&mut self.woken))
    }
}
