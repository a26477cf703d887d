//! How a queue that is empty gets polled. MPI libraries never sleep, so the pace is ours to set.
//!
//! Their loops take far longer between two reads than a reply takes to cross shared memory, so the
//! first empty read after a post lingers, and a read that is not full gathers the rest of a burst,
//! each for as long as that keeps paying. And they put more ranks on a host than it has cores, so a
//! caller that finds nothing for long offers its core to others.

use std::time::{Duration, Instant};

/// The longest that one read lingers.
const LINGER: Duration = Duration::from_micros(8);
/// The polls between two readings of the clock.
const POLLS: u32 = 32;
/// The empty polls that end a burst.
pub const GAP: u32 = 16;
/// The most chances that are passed up after one was in vain.
const MOST_SKIPPED: u32 = 255;
/// Empty polls before a caller is taken to be waiting for a process that may need its core.
const PATIENCE: u32 = 256;
/// From then on, the polls between two offers of the core.
const YIELD_EVERY: u32 = 16;

#[derive(Default)]
pub struct Pace {
    /// Whether an operation was posted since the last read.
    pub expecting: bool,
    pub lingering: Bet,
    pub gathering: Bet,
    /// How many polls in a row found no work.
    idle: u32,
}

/// Polling on in the hope of more, which is tried ever more rarely while it is in vain.
#[derive(Default)]
pub struct Bet {
    back_off: u32,
    skipped: u32,
}

impl Bet {
    /// Notes a chance, and says whether to take it.
    #[inline]
    pub fn is_due(&mut self) -> bool {
        self.skipped += 1;
        self.skipped > self.back_off
    }

    #[inline]
    pub fn settle(&mut self, paid: bool) {
        self.back_off =
            if paid { self.back_off / 2 } else { MOST_SKIPPED.min(2 * self.back_off + 1) };
        self.skipped = if paid { self.back_off } else { 0 };
    }
}

impl Pace {
    #[inline]
    pub fn polled(&mut self, worked: bool) {
        self.idle = if worked { 0 } else { self.idle.wrapping_add(1) };
    }

    /// Whether a read that has found nothing should linger. If so, the bet is to be settled.
    #[inline]
    pub fn lingers(&mut self) -> bool {
        std::mem::take(&mut self.expecting) && self.lingering.is_due()
    }

    /// Whether the next poll must say if there was any work, lest a busy caller be taken for idle.
    #[inline]
    pub fn is_in_doubt(&self) -> bool {
        self.idle >= PATIENCE / 2
    }

    /// Whether it is time to offer the core.
    #[inline]
    pub fn is_tired(&self) -> bool {
        self.idle >= PATIENCE && self.idle.is_multiple_of(YIELD_EVERY)
    }
}

/// The polls of one read that lingers.
#[derive(Default)]
pub struct Linger {
    polls: u32,
    start: Option<Instant>,
}

impl Linger {
    /// Notes a poll that found nothing, and says whether there is time for another.
    #[inline(always)]
    pub fn goes_on(&mut self) -> bool {
        self.polls += 1;
        !self.polls.is_multiple_of(POLLS) || self.has_time()
    }

    #[inline(never)]
    fn has_time(&mut self) -> bool {
        let now = Instant::now();
        now - *self.start.get_or_insert(now) < LINGER
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn taken(bet: &mut Bet, chances: usize, pays: bool) -> usize {
        let mut chance = || bet.is_due().then(|| bet.settle(pays));
        (0..chances).filter_map(|_| chance()).count()
    }

    #[test]
    fn polling_on_continues_only_while_it_pays() {
        let mut bet = Bet::default();
        assert_eq!(taken(&mut bet, 1000, true), 1000);
        assert!(taken(&mut bet, 10_000, false) < 50);
        assert!(taken(&mut bet, 1000, true) > 700);
    }
}
