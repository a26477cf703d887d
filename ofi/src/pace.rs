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
const GAP: u32 = 16;
/// The most chances that are passed up after one was in vain.
const MOST_SKIPPED: u32 = 255;
/// Empty polls before a caller is taken to be waiting for a process that may need its core.
const PATIENCE: u32 = 256;
/// From then on, the polls between two offers of the core.
const YIELD_EVERY: u32 = 16;

#[derive(Default)]
pub struct Pace {
    /// Whether an operation was posted since a read last found something or lingered.
    pub expecting: bool,
    lingering: Bet,
    gathering: Bet,
    /// How many polls in a row found no work.
    idle: u32,
}

/// Polling on in the hope of more, which is tried ever more rarely while it is in vain.
#[derive(Default)]
struct Bet {
    back_off: u32,
    skipped: u32,
}

impl Bet {
    /// Notes a chance, and says whether to take it.
    #[inline]
    fn is_due(&mut self) -> bool {
        self.skipped += 1;
        self.skipped > self.back_off
    }

    #[inline]
    fn settle(&mut self, paid: bool) {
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

    fn bet(&mut self, gathering: bool) -> &mut Bet {
        if gathering { &mut self.gathering } else { &mut self.lingering }
    }

    /// A poll has found nothing. Says whether to poll on: for the rest of a burst if the read is
    /// `gathering` one, else for its first entry.
    #[inline(always)]
    pub fn waits(&mut self, wait: &mut Option<Wait>, gathering: bool) -> bool {
        let chance = gathering || std::mem::take(&mut self.expecting);
        if wait.is_none() && chance && self.bet(gathering).is_due() {
            *wait = Some(Wait::default());
        }
        let Some(wait) = wait else { return false };
        let goes_on = wait.goes_on(gathering);
        if !goes_on {
            self.bet(gathering).settle(false);
        }
        goes_on
    }

    /// A poll has found something, perhaps at the end of a `wait`.
    #[inline(always)]
    pub fn found(&mut self, wait: Option<Wait>, gathering: bool) {
        (self.expecting, self.idle) = (false, 0);
        if wait.is_some() {
            self.bet(gathering).settle(true);
        }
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

/// Polls in a row, within one read, that have found nothing.
#[derive(Default)]
pub struct Wait {
    polls: u32,
    start: Option<Instant>,
}

impl Wait {
    #[inline(always)]
    fn goes_on(&mut self, gathering: bool) -> bool {
        self.polls += 1;
        if gathering {
            self.polls < GAP
        } else {
            !self.polls.is_multiple_of(POLLS) || self.has_time()
        }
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
