//! The copies of injected transfers that could not leave at once.
//!
//! An injection has no completion to slow its caller, so `-FI_EAGAIN` must. But MPI libraries spin
//! on that inside a non-blocking send, and the peer may be waiting for a later message before it
//! takes any of these. So the limit is firm while the backlog moves, and gives way when it does
//! not, ever more slowly: the backlog then grows with the square root of the time.

use std::time::{Duration, Instant};

/// The limit of a backlog that moves.
const LIMIT: usize = 16 << 20;
/// What one standstill adds to the limit.
const STEP: usize = 1 << 20;
/// The length of a standstill, for each `STEP` that is already held.
const STANDSTILL: Duration = Duration::from_micros(250);
/// About what a queued operation costs apart from its payload.
const OVERHEAD: usize = 256;

#[derive(Default)]
pub struct Backlog {
    held: usize,
    extra: usize,
    /// Since when it has been full.
    stuck: Option<Instant>,
}

impl Backlog {
    pub fn is_full(&self) -> bool {
        self.held >= LIMIT + self.extra
    }

    /// Makes room for a copy of `len` bytes, and returns what to release when it has left.
    pub fn admit(&mut self, len: usize) -> Option<u32> {
        if self.is_full() {
            let stuck = self.stuck.get_or_insert_with(Instant::now);
            if stuck.elapsed() < STANDSTILL * (self.held / STEP) as u32 {
                return None;
            }
            self.extra += STEP;
        }
        self.stuck = None;
        self.held += len + OVERHEAD;
        Some((len + OVERHEAD) as u32)
    }

    #[inline]
    pub fn release(&mut self, cost: u32) {
        self.held -= cost as usize;
        // Half of what leaves pays back the extra room, and the other half lets the caller go on.
        self.extra = self.extra.saturating_sub(cost as usize / 2);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn full() -> (Backlog, u32) {
        let mut backlog = Backlog::default();
        let mut cost = 0;
        while !backlog.is_full() {
            cost = backlog.admit(1000).unwrap();
        }
        (backlog, cost)
    }

    #[test]
    fn a_backlog_that_moves_keeps_its_limit() {
        let (mut backlog, cost) = full();
        for _ in 0..100_000 {
            backlog.release(cost);
            assert_eq!(backlog.admit(1000), Some(cost));
        }
        assert!(backlog.is_full() && backlog.extra == 0);
    }

    #[test]
    fn a_standstill_adds_one_step() {
        let (mut backlog, cost) = full();
        backlog.stuck = Some(Instant::now() + Duration::from_secs(3600));
        assert_eq!(backlog.admit(1000), None);
        backlog.stuck = Some(Instant::now() - Duration::from_secs(1));
        assert_eq!((backlog.admit(1000), backlog.extra), (Some(cost), STEP));
    }
}
