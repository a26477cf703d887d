//! How long to wait for an acknowledgement, and when to stop asking.

use std::time::Duration;

/// The longest that an acknowledgement waits for a packet to ride on.
pub(super) const ACK_DELAY: Duration = Duration::from_micros(500);
/// Covers the delayed acknowledgement, and a peer that looks at its timers once a millisecond.
const SLACK: Duration = Duration::from_millis(2);
const UNMEASURED: Duration = Duration::from_millis(10);
/// Backing off stops here, which leaves 20 tries before the path counts as broken.
const LONGEST_BACK_OFF: Duration = Duration::from_millis(100);
/// A longer round trip is a pause of one of the two processes.
const LONGEST_TRIP: Duration = Duration::from_millis(250);
pub(super) const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Timer {
    /// The smoothed round trip and its mean deviation.
    measured: Option<(Duration, Duration)>,
    expiries: u32,
    /// The sum of the waits that we chose, so that time in which we did not run is not in it.
    silence: Duration,
}

impl Timer {
    pub fn measure(&mut self, trip: Duration) {
        let trip = trip.min(LONGEST_TRIP);
        self.measured = Some(match self.measured {
            None => (trip, trip / 2),
            Some((mean, spread)) => ((mean * 7 + trip) / 8, (spread * 3 + mean.abs_diff(trip)) / 4),
        });
    }

    /// How long a packet may trail a later one before it counts as lost.
    pub fn overdue(&self) -> Duration {
        self.measured.map_or(UNMEASURED, |(mean, _)| mean + mean / 4)
    }

    pub fn wait(&self) -> Duration {
        let base = self.measured.map_or(UNMEASURED, |(mean, spread)| mean + spread * 4 + SLACK);
        (base * (1 << self.expiries.min(8))).min(LONGEST_BACK_OFF.max(base.min(2 * LONGEST_TRIP)))
    }

    pub fn answered(&mut self) {
        (self.expiries, self.silence) = (0, Duration::ZERO);
    }

    /// Notes a wait that went unanswered. False once it is time to give up.
    pub fn expire(&mut self) -> bool {
        self.silence += self.wait();
        self.expiries += 1;
        self.silence < PATIENCE
    }
}
