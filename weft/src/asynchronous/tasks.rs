//! Turns what the engine has done into wake-ups.

use std::collections::BTreeMap;

use weft_protocol::{Engine, PeerId};

use super::{
    channels::Spares,
    duty::{Duty, Rota},
    incoming::Arrivals,
    seats::{Seat, Seats, Woken},
    stream::Streams,
};

/// What a future waits for, other than an operation, a message or a byte stream of its own.
#[derive(Clone, Copy)]
pub(super) enum Interest {
    Event,
    Room(PeerId, usize),
    Connection(u16),
}

/// The state of an endpoint's futures. Whoever runs the engine also runs this.
#[derive(Default)]
pub(crate) struct Tasks {
    pub(super) seats: Seats,
    pub(super) interests: BTreeMap<Seat, Interest>,
    pub(super) rota: Rota,
    pub(super) streams: Streams,
    pub(super) spares: Spares,
    pub(super) arrivals: Arrivals,
    /// The last peer that is known to have left.
    departed: Option<PeerId>,
    /// The endpoint belongs to a handle, so its completions and news are for futures.
    pub(super) active: bool,
}

impl Tasks {
    /// Notes which futures can go on.
    #[inline(always)]
    pub(super) fn dispatch(&mut self, engine: &mut Engine) {
        while engine.take_news() {
            self.review(engine);
        }
        while let Some(context) = engine.next_context() {
            self.seats.wake(self.arrivals.route(context));
        }
    }

    /// Looks again at everything that no completion announces.
    #[inline(never)]
    pub(super) fn review(&mut self, engine: &mut Engine) {
        self.streams.receive(engine, &mut self.seats);
        if std::mem::replace(&mut self.departed, engine.last_departed()) != engine.last_departed() {
            self.streams.fail_departed(engine, &mut self.seats);
            self.spares.prune(engine);
        }
        self.interests.retain(|seat, interest| {
            let met = match *interest {
                Interest::Event => engine.has_event(),
                Interest::Room(peer, len) => engine.can_send(peer, len) != Ok(false),
                Interest::Connection(port) => self.streams.has_connection(port),
            };
            if met {
                self.seats.wake(*seat);
            }
            !met
        });
    }

    /// Gives up a seat that has no waker.
    #[inline]
    pub(super) fn leave(&mut self, seat: Seat) {
        self.seats.free(seat);
        if !self.interests.is_empty() {
            self.interests.remove(&seat);
        }
        if self.rota.duty == Duty::Held(seat) {
            self.rota.duty = Duty::Vacant;
        }
    }

    /// For the service thread, after it has run the engine. True if there are futures to wake.
    pub fn serve(&mut self, engine: &mut Engine) -> bool {
        if self.active {
            self.dispatch(engine);
            self.rota.note_visit(self.seats.has_woken());
            self.seats.wake_yielded();
        }
        self.seats.has_woken()
    }

    /// The wakers to call once the endpoint has been let go.
    #[inline]
    pub fn take_woken(&mut self) -> Option<Woken> {
        self.seats.take_woken()
    }

    /// The engine has dropped every operation and peer.
    pub fn abandon(&mut self) {
        self.streams.abandon();
        self.arrivals.abandon();
        while self.seats.wake_any().is_some() {}
    }
}
