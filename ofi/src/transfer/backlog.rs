//! The copies of injected transfers that could not leave at once.
//!
//! An injection has no completion to slow its caller, so `-FI_EAGAIN` must. But MPI libraries spin
//! on that inside a non-blocking send, and the peer may be waiting for a later message before it
//! takes any of these. So the limit is firm while the backlog moves, and gives way when it does
//! not, ever more slowly, up to a ceiling. That gives way only while a peer's program is calling
//! and looking for a tagged message, which may be still to come. Otherwise the caller waits for its peers.

use std::time::{Duration, Instant};

/// The limit of a backlog that moves.
const LIMIT: usize = 16 << 20;
/// What one standstill adds to the limit.
const STEP: usize = 1 << 20;
/// The length of a standstill, for each `STEP` that is already held.
const STANDSTILL: Duration = Duration::from_micros(250);
/// About what a queued operation costs apart from its payload.
const OVERHEAD: usize = 256;

pub struct Backlog {
    held: usize,
    /// What standstills have added to the limit.
    extra: usize,
    ceiling: usize,
    /// What searches have added to that, and how many there had been at the last standstill.
    beyond: usize,
    searches: u64,
    /// Since when it has been full.
    stuck: Option<Instant>,
}

impl Backlog {
    pub fn new(ceiling: usize) -> Self {
        Self { held: 0, extra: 0, ceiling, beyond: 0, searches: 0, stuck: None }
    }

    /// Whether a copy of `len` bytes is within the limit as it stands.
    pub fn fits(&self, len: usize) -> bool {
        self.held + len + OVERHEAD <= self.ceiling.min(LIMIT + self.extra) + self.beyond
    }

    /// Makes room for a copy of `len` bytes, and returns what to release when it has left. `searches`
    /// counts how often peers have looked for a tagged message, which each new one makes them do again.
    pub fn admit(
        &mut self,
        len: usize,
        now: impl FnOnce() -> Instant,
        searches: impl FnOnce() -> u64,
    ) -> Option<u32> {
        if !self.fits(len) {
            self.stand_still(now(), searches);
        }
        self.fits(len).then(|| {
            self.stuck = None;
            self.held += len + OVERHEAD;
            (len + OVERHEAD) as u32
        })
    }

    fn stand_still(&mut self, now: Instant, searches: impl FnOnce() -> u64) {
        let waited = now - *self.stuck.get_or_insert(now);
        if waited < STANDSTILL * self.held.div_ceil(STEP) as u32 {
            return;
        }
        if LIMIT + self.extra < self.ceiling {
            self.extra += STEP;
        } else {
            let searches = searches();
            self.beyond += if searches > self.searches { STEP } else { 0 };
            (self.searches, self.stuck) = (searches, None);
        }
    }

    #[inline]
    pub fn release(&mut self, cost: u32) {
        self.held -= cost as usize;
        // Half of what leaves pays back the extra room, and the other half lets the caller go on.
        let room = if self.beyond > 0 { &mut self.beyond } else { &mut self.extra };
        *room = room.saturating_sub(cost as usize / 2);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEN: usize = 1000;
    const COST: usize = LEN + OVERHEAD;

    /// Admits all that it can at `now`, and returns what is then held.
    fn fill(backlog: &mut Backlog, now: Instant) -> usize {
        while backlog.admit(LEN, || now, || 0).is_some() {}
        backlog.held
    }

    #[test]
    fn a_backlog_that_moves_keeps_its_limit() {
        let (mut backlog, start) = (Backlog::new(usize::MAX), Instant::now());
        for round in 0..100_000 {
            assert_eq!(fill(&mut backlog, start + STANDSTILL * round), LIMIT / COST * COST);
            backlog.release(COST as u32);
        }
    }

    #[test]
    fn each_standstill_adds_one_step_until_the_ceiling() {
        for ceiling in [LIMIT / 4, LIMIT, LIMIT + 5 * STEP / 2] {
            let (mut backlog, start) = (Backlog::new(ceiling), Instant::now());
            for hours in 0..10 {
                let now = start + Duration::from_secs(3600) * hours as u32;
                let limit = ceiling.min(LIMIT + hours * STEP);
                assert_eq!(fill(&mut backlog, now), limit / COST * COST);
            }
        }
    }

    #[test]
    fn the_ceiling_gives_way_once_for_each_standstill_with_a_search() {
        let (mut backlog, start) = (Backlog::new(STEP), Instant::now());
        for (hours, searches, steps) in
            [(0, 0, 1), (1, 0, 1), (2, 0, 1), (3, 5, 2), (4, 5, 2), (5, 5, 2), (6, 6, 3)]
        {
            let now = start + Duration::from_secs(3600) * hours;
            (0..2 * STEP / COST).for_each(|_| _ = backlog.admit(LEN, || now, || searches));
            assert_eq!(backlog.held, steps * STEP / COST * COST, "after {hours} h");
        }
    }
}
