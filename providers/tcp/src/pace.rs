//! Recognising a sender that polls once after each packet of a stream.
//!
//! Writing at each of its polls would cost a system call for every packet. So its packets linger for
//! as long as each poll follows another packet. Whoever waits for an answer polls twice, and so never
//! waits for a packet that lingers.

use std::time::{Duration, Instant};

/// So many writes in a row, with nothing read and never two polls between packets, make a stream.
const STREAK: u8 = 4;
/// A sender that is slower than this per packet gains too little by waiting.
const SLOWEST: Duration = Duration::from_micros(10);
const MOST_PACKETS: u32 = 64;

#[derive(Default)]
pub(crate) struct Pace {
    /// The round of the latest packet.
    round: u64,
    /// Packets since the last write.
    packets: u32,
    streak: u8,
    written: Option<Instant>,
}

impl Pace {
    /// Counts a packet, and says whether it should leave at once.
    #[inline]
    pub fn is_urgent(&mut self, round: u64) -> bool {
        let polls = round - std::mem::replace(&mut self.round, round);
        self.packets = self.packets.saturating_add(1);
        if polls > 1 {
            self.interrupt();
        }
        polls > 0 && self.streak < STREAK
    }

    /// Whether the poll that ends `round` may leave the packets where they are.
    pub fn lingers(&self, round: u64) -> bool {
        self.streak >= STREAK && self.round == round && self.packets < MOST_PACKETS
    }

    pub fn interrupt(&mut self) {
        (self.streak, self.written) = (0, None);
    }

    /// The clock is read only here, after a system call that has sent the packets on their way.
    pub fn wrote(&mut self) {
        let (now, packets) = (Instant::now(), std::mem::take(&mut self.packets));
        let quick = self.written.replace(now).is_some_and(|last| now - last < SLOWEST * packets);
        self.streak = if quick { self.streak.saturating_add(1) } else { 0 };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// After the given writes, each one round after the last and each at once.
    fn streaming(writes: u8) -> Pace {
        let mut pace = Pace::default();
        for round in 1..=writes {
            pace.is_urgent(round.into());
            pace.written = Some(Instant::now() + Duration::from_secs(3600));
            pace.wrote();
        }
        pace
    }

    #[test]
    fn a_stream_lingers_until_a_poll_follows_no_packet() {
        assert!(streaming(3).is_urgent(4));
        let mut pace = streaming(4);
        assert!(!pace.is_urgent(5) && pace.lingers(5) && !pace.lingers(6));
        assert!(pace.is_urgent(7) && !pace.lingers(7));
    }

    #[test]
    fn lingering_ends_with_a_full_batch_an_answer_or_a_slow_sender() {
        let mut pace = streaming(4);
        let lingered = (5..200).take_while(|round| !pace.is_urgent(*round) && pace.lingers(*round));
        assert_eq!(lingered.count(), 63);
        let mut answered = streaming(4);
        answered.interrupt();
        let mut slow = streaming(4);
        slow.written = Some(Instant::now() - SLOWEST);
        slow.wrote();
        assert!(answered.is_urgent(5) && slow.is_urgent(5));
    }
}
