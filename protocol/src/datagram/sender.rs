//! The sending half of a connection: the window, finding losses, and backing off.

use std::{collections::VecDeque, time::Instant};

use super::{
    Counters,
    header::{Ack, Data},
    pool::Pool,
    timer::Timer,
};

/// The window starts here, and loss never shrinks it further.
pub(super) const LEAST_WINDOW: usize = 8;
/// A packet is lost once this many later transmissions have overtaken it.
const REORDERING: u64 = 3;

/// A packet that is kept until everything up to it has arrived.
struct Flight {
    bytes: Vec<u8>,
    /// Of its last transmission; 0 before the first.
    stamp: u64,
    /// The first time that we were told after that transmission.
    sent: Option<Instant>,
    repeated: bool,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Queued,
    Sent,
    Arrived,
}

pub(super) struct Sender {
    /// The number of the first flight.
    first: u64,
    flights: VecDeque<Flight>,
    /// No flight before this index is queued, and none before that one lacks its time.
    queued_from: usize,
    untimed_from: usize,
    stamp: u64,
    echo: u64,
    window: usize,
    largest: usize,
    /// The window doubles each round trip up to here, and then grows by one.
    threshold: usize,
    growth: usize,
    /// Losses up to this stamp have already shrunk the window.
    recovery: u64,
    timer: Timer,
    pub due: Option<Instant>,
}

impl Sender {
    pub fn new(largest: usize) -> Self {
        Self {
            first: 0,
            flights: VecDeque::new(),
            queued_from: 0,
            untimed_from: 0,
            stamp: 0,
            echo: 0,
            window: LEAST_WINDOW,
            largest,
            threshold: largest,
            growth: 0,
            recovery: 0,
            timer: Timer::default(),
            due: None,
        }
    }

    pub fn has_room(&self) -> bool {
        self.flights.len() < self.window
    }

    pub fn push(&mut self, bytes: Vec<u8>) {
        let flight = Flight { bytes, stamp: 0, sent: None, repeated: false, state: State::Queued };
        self.flights.push_back(flight);
    }

    /// Offers each queued packet to `send`, with `next` riding on it. False if one was refused.
    pub fn transmit(
        &mut self,
        next: u64,
        counters: &mut Counters,
        mut send: impl FnMut(Data, &[u8]) -> bool,
    ) -> bool {
        while let Some(flight) = self.flights.get_mut(self.queued_from) {
            if flight.state == State::Queued {
                let (repeated, count) = (flight.stamp != 0, self.queued_from + 1);
                let number = self.first + self.queued_from as u64;
                let urgent = repeated || count == self.window / 2 || count == self.window;
                if !send(Data { next, stamp: self.stamp + 1, number, urgent }, &flight.bytes) {
                    return false;
                }
                self.stamp += 1;
                (flight.stamp, flight.sent) = (self.stamp, None);
                (flight.repeated, flight.state) = (repeated, State::Sent);
                self.untimed_from = self.untimed_from.min(self.queued_from);
                counters.sent += 1;
                counters.retransmitted += u64::from(repeated);
            }
            self.queued_from += 1;
        }
        true
    }

    /// Dates what was sent since the last call. A send reads no clock, and the last time that we
    /// were told may be long ago.
    pub fn date(&mut self, now: Instant) {
        for flight in self.flights.range_mut(self.untimed_from..) {
            flight.sent.get_or_insert(now);
        }
        self.untimed_from = self.flights.len();
        if !self.flights.is_empty() && self.due.is_none() {
            self.due = Some(now + self.timer.wait());
        }
    }

    /// Takes in an acknowledgement. False if it names what was never sent.
    pub fn acknowledge(&mut self, ack: Ack, now: Instant, pool: &mut Pool) -> bool {
        // An older one has been overtaken, and says nothing new.
        let Some(count) = ack.next.checked_sub(self.first) else { return true };
        if count > self.flights.len() as u64 || ack.echo > self.stamp {
            return false;
        }
        let count = count as usize;
        if count == 0 && ack.echo <= self.echo {
            return true;
        }
        let mut sent = None;
        let mut arrive = |flight: &mut Flight| {
            if flight.state != State::Arrived && (!flight.repeated || flight.stamp == ack.echo) {
                sent = sent.max(flight.sent);
            }
            flight.state = State::Arrived;
        };
        let limited = self.flights.len() * 2 >= self.window;
        for mut flight in self.flights.drain(..count) {
            arrive(&mut flight);
            pool.put(flight.bytes);
        }
        self.first = ack.next;
        self.queued_from = self.queued_from.saturating_sub(count);
        self.untimed_from = self.untimed_from.saturating_sub(count);
        if ack.early != 0 {
            // The first flight is what the peer lacks, whatever it claims.
            let flights = self.flights.iter_mut().enumerate().skip(1);
            flights
                .filter(|(at, _)| ack.early >> at & 1 == 1)
                .for_each(|(_, flight)| arrive(flight));
        }
        if let Some(sent) = sent {
            self.timer.measure(now.saturating_duration_since(sent));
        }
        self.timer.answered();
        self.due = None;
        if limited {
            self.grow(count);
        }
        if ack.echo > self.echo {
            self.echo = ack.echo;
            self.find_losses(now);
        }
        true
    }

    fn grow(&mut self, count: usize) {
        if self.window < self.threshold {
            self.window = self.threshold.min(self.window + count);
            return;
        }
        self.growth += count;
        if self.growth >= self.window {
            (self.growth, self.window) = (0, self.largest.min(self.window + 1));
        }
    }

    fn find_losses(&mut self, now: Instant) {
        let overdue = self.timer.overdue();
        for (index, flight) in self.flights.iter_mut().enumerate() {
            let late = || flight.sent.is_some_and(|sent| now > sent + overdue);
            if flight.state == State::Sent
                && flight.stamp < self.echo
                && (flight.stamp + REORDERING <= self.echo || late())
            {
                flight.state = State::Queued;
                self.queued_from = self.queued_from.min(index);
                if flight.stamp > self.recovery {
                    self.window = LEAST_WINDOW.max(self.window / 2);
                    (self.threshold, self.growth, self.recovery) = (self.window, 0, self.stamp);
                }
            }
        }
    }

    /// Repeats only the oldest packet: the peer may just be away, and its answer shows what else is
    /// missing. False once it is time to give up.
    pub fn expire(&mut self) -> bool {
        self.due = None;
        if let Some(oldest) = self.flights.front_mut() {
            (oldest.state, self.queued_from) = (State::Queued, 0);
        }
        self.timer.expire()
    }

    /// Frees the window's own memory if nothing is in it.
    pub fn trim(&mut self) {
        if self.flights.is_empty() {
            self.flights = VecDeque::new();
        }
    }

    pub fn held_bytes(&self) -> usize {
        let packets: usize = self.flights.iter().map(|flight| flight.bytes.capacity()).sum();
        packets + self.flights.capacity() * size_of::<Flight>()
    }
}
