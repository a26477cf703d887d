//! Whether a stream takes over its lines in batches, by trying both ways.
//!
//! That doubles the rate between cores that share no cache, and costs a tenth between those that do.
//! The two ends may be moved at any time, so the trial is repeated.

use std::time::{Duration, Instant};

/// The laps of the bulk area from one trial to the next.
const PERIOD: u32 = 256;
/// A change takes one lap to show, since it leaves lines in the other core's cache or not.
const TRIAL: u32 = 2;

pub struct Trial {
    pub batching: bool,
    laps: u32,
    lap_began: Option<Instant>,
    /// The quickest of the last laps before the trial.
    to_beat: Duration,
}

impl Default for Trial {
    fn default() -> Self {
        Self { batching: true, laps: 0, lap_began: None, to_beat: Duration::MAX }
    }
}

impl Trial {
    /// The stream has gone once more round the bulk area.
    pub fn lap(&mut self, now: Instant) {
        let took = self.lap_began.replace(now).map_or(Duration::MAX, |began| now - began);
        self.laps = (self.laps + 1) % PERIOD;
        match self.laps {
            // The best of several, so that an interrupted lap does not hand the other way a win.
            1..8 => self.to_beat = self.to_beat.min(took),
            8 => self.batching = !self.batching,
            laps if laps == 8 + TRIAL => {
                self.batching ^= took >= self.to_beat;
                self.to_beat = Duration::MAX;
            }
            _ => {}
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn the_quicker_way_takes_nearly_all_laps() {
        let (mut trial, mut now) = (Trial::default(), Instant::now());
        for quicker in [false, true, false] {
            let mut lap = || {
                let right = trial.batching == quicker;
                now += Duration::from_micros(if right { 20 } else { 22 });
                trial.lap(now);
                right
            };
            let wrong = (0..10 * PERIOD).filter(|_| !lap()).count() as u32;
            assert_eq!(wrong, 8 + 9 * TRIAL);
        }
    }
}
