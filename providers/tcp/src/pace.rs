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

/// How often an endpoint has been polled, and flushed.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Round {
    pub polls: u64,
    pub flushes: u64,
}

#[derive(Default)]
pub(crate) struct Pace {
    /// The round of the latest packet.
    round: Round,
    /// Packets since the last write.
    packets: u32,
    streak: u8,
    written: Option<Instant>,
}

impl Pace {
    /// Counts a packet, and says whether it should leave at once.
    #[inline]
    pub fn is_urgent(&mut self, round: Round) -> bool {
        self.packets = self.packets.saturating_add(1);
        if round == self.round {
            return false;
        }
        if round.polls - std::mem::replace(&mut self.round, round).polls > 1 {
            self.interrupt();
        }
        self.streak < STREAK
    }

    /// Whether the poll that ends `round` may leave the packets where they are.
    pub fn lingers(&self, round: Round) -> bool {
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

    fn at(polls: u64) -> Round {
        Round { polls, flushes: 0 }
    }

    #[test]
    fn a_packet_after_a_flush_leaves_at_once() {
        let (mut pace, flushed) = (Pace::default(), Round { polls: 1, flushes: 1 });
        assert_eq!(
            [at(1), at(1), flushed, flushed].map(|round| pace.is_urgent(round)),
            [true, false, true, false]
        );
    }

    /// After the given writes, each one round after the last and each at once.
    fn streaming(writes: u8) -> Pace {
        let mut pace = Pace::default();
        for round in 1..=writes {
            pace.is_urgent(at(round.into()));
            pace.written = Some(Instant::now() + Duration::from_secs(3600));
            pace.wrote();
        }
        pace
    }

    #[test]
    fn a_stream_lingers_until_a_poll_follows_no_packet() {
        assert!(streaming(3).is_urgent(at(4)));
        let mut pace = streaming(4);
        assert!(!pace.is_urgent(at(5)) && pace.lingers(at(5)) && !pace.lingers(at(6)));
        assert!(pace.is_urgent(at(7)) && !pace.lingers(at(7)));
    }

    #[test]
    fn lingering_ends_with_a_full_batch_an_answer_or_a_slow_sender() {
        let mut pace = streaming(4);
        let lingered =
            (5..200).take_while(|round| !pace.is_urgent(at(*round)) && pace.lingers(at(*round)));
        assert_eq!(lingered.count(), 63);
        let mut answered = streaming(4);
        answered.interrupt();
        let mut slow = streaming(4);
        slow.written = Some(Instant::now() - SLOWEST);
        slow.wrote();
        assert!(answered.is_urgent(at(5)) && slow.is_urgent(at(5)));
    }
}
