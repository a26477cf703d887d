//! Learns when a buffer recurs, so that it can be unpinned in between (Li et al.).
//!
//! A buffer is used in bursts. The gaps within a burst are short, and those between bursts are long:
//! at least half as long as the longest. Once the long gaps agree, the stretch after every short gap
//! has passed and before any long one ends is safe to spend unpinned.

use std::time::{Duration, Instant};

/// Allows for the helper thread's own delay in waking.
const MARGIN: Duration = Duration::from_millis(1);
/// How many bursts are remembered, and how many it takes to plan.
const REMEMBERED: usize = 6;
const NEEDED: usize = 3;

/// What to do with an idle buffer.
#[derive(Clone, Copy)]
pub(super) struct Plan {
    pub unpin: Instant,
    pub pin: Instant,
    /// A use after this is later than was forecast.
    overdue: Instant,
}

/// One burst: its longest short gap, and the long gap that ended it.
#[derive(Clone, Copy, Default)]
struct Burst {
    short: Duration,
    long: Duration,
}

/// The uses of one buffer.
#[derive(Default)]
pub(super) struct History {
    bursts: Vec<Burst>,
    /// The longest gap of the present burst, and the sum of them.
    short: Duration,
    elapsed: Duration,
    idle_since: Option<Instant>,
    pub plan: Option<Plan>,
}

/// How well plans have held, over all buffers. Plans are always scored and are followed only while
/// they hold, so a workload with no pattern is treated exactly as the plain cache treats it.
#[derive(Default)]
pub(super) struct Trust(u8);

impl Trust {
    pub fn is_earned(&self) -> bool {
        self.0 >= 12
    }

    fn score(&mut self, held: bool) {
        self.0 = if held { (self.0 + 1).min(32) } else { self.0.saturating_sub(4) };
    }
}

impl History {
    /// The buffer, which takes `cost` to pin, has just fallen idle.
    pub fn rest(&mut self, now: Instant, cost: Duration) {
        self.idle_since = Some(now);
        self.plan = self.forecast(now, cost);
    }

    /// The buffer is in use again.
    pub fn wake(&mut self, now: Instant, trust: &mut Trust) {
        if let Some(plan) = self.plan.take().filter(|plan| now > plan.unpin) {
            trust.score((plan.pin..plan.overdue).contains(&now));
        }
        let Some(since) = self.idle_since.take() else { return };
        let (gap, longest) = (now - since, self.longest());
        if gap * 2 < longest {
            self.short = self.short.max(gap);
            self.elapsed += gap;
            // The long gap has not recurred: it was a stall, or the program has moved on.
            if self.elapsed > longest * 4 {
                self.bursts.clear();
                (self.short, self.elapsed) = Default::default();
            }
            return;
        }
        if gap > longest * 2 {
            self.short = self.short.max(longest);
            self.bursts.clear();
        } else if self.bursts.len() == REMEMBERED {
            self.bursts.remove(0);
        }
        self.bursts.push(Burst { short: self.short, long: gap });
        (self.short, self.elapsed) = Default::default();
    }

    fn longest(&self) -> Duration {
        self.bursts.iter().map(|burst| burst.long).max().unwrap_or_default()
    }

    fn forecast(&self, now: Instant, cost: Duration) -> Option<Plan> {
        if self.bursts.len() < NEEDED {
            return None;
        }
        let (soonest, latest) = (self.bursts.iter().map(|burst| burst.long).min()?, self.longest());
        let short = self.bursts.iter().fold(self.short, |short, burst| short.max(burst.short));
        let jitter = latest - soonest + soonest / 16;
        let unpin = short * 3 / 2 + MARGIN;
        let pin = soonest.checked_sub(jitter + cost * 2 + MARGIN)?;
        (pin > unpin + cost * 2 + MARGIN).then(|| Plan {
            unpin: now + unpin,
            pin: now + pin,
            overdue: now + latest * 3 / 2,
        })
    }
}
