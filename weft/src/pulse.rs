//! How a busy owner notices that its chores are due, while it reads the clock only once in many calls.

use std::time::{Duration, Instant};

/// The time to aim at between two readings.
const INTERVAL: Duration = Duration::from_micros(50);

pub(crate) struct Pulse {
    /// The calls between the last reading and the next, and how many of them are left.
    stride: u32,
    left: u32,
    read: Instant,
    pub chores_due: Instant,
}

impl Pulse {
    pub fn new(now: Instant) -> Self {
        Self { stride: 1, left: 1, read: now, chores_due: now }
    }

    /// Counts a call. True if [`reset`](Self::reset) must follow.
    #[inline(always)]
    pub fn runs_out(&mut self) -> bool {
        self.left -= 1;
        self.left == 0
    }

    /// Takes a reading, and counts as many calls to the next as the pace since the last one suggests.
    /// True if the chores would be due by then.
    pub fn reset(&mut self, now: Instant) -> bool {
        let elapsed = now - std::mem::replace(&mut self.read, now);
        let fit = f64::from(self.stride - self.left) * INTERVAL.div_duration_f64(elapsed);
        // A few quick calls may be a burst, so trust in the pace grows slowly.
        self.stride = (fit as u32).clamp(1, self.stride.saturating_mul(2));
        self.left = self.stride;
        now + elapsed >= self.chores_due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Makes `calls` that are `gap` apart, and returns how many of them read the clock.
    fn readings(pulse: &mut Pulse, now: &mut Instant, calls: usize, gap: Duration) -> usize {
        let mut call = || {
            *now += gap;
            pulse.runs_out().then(|| pulse.reset(*now))
        };
        (0..calls).filter_map(|_| call()).count()
    }

    #[test]
    fn readings_follow_the_time_and_not_the_calls() {
        let mut now = Instant::now();
        let mut pulse = Pulse::new(now);
        let quick = readings(&mut pulse, &mut now, 1_000_000, INTERVAL / 5000);
        assert!((200..220).contains(&quick), "{quick}");
        // After a nudge, a caller that has slowed down reads it on every call.
        now += INTERVAL * 5000;
        pulse.reset(now);
        assert_eq!(readings(&mut pulse, &mut now, 100, INTERVAL * 2), 100);
    }
}
