//! The receiving half of a connection: putting packets in order, and choosing when to acknowledge.

use std::{collections::VecDeque, time::Instant};

use super::{
    Counters,
    header::{Ack, Data},
    pool::Pool,
    timer::ACK_DELAY,
};

/// As many packets as an acknowledgement has bits.
pub(super) const LARGEST_WINDOW: usize = u128::BITS as usize;
/// The most packets that one acknowledgement waits for.
const ACK_EVERY: u32 = 16;

#[derive(Default)]
pub(super) struct Receiver {
    /// What an acknowledgement would say now.
    pub ack: Ack,
    /// The packets from `ack.next` on. Those that have not arrived are empty.
    early: VecDeque<Vec<u8>>,
    unacknowledged: u32,
    /// Whether an acknowledgement of its own should leave at once, and else by when.
    pub urgent: bool,
    pub due: Option<Instant>,
}

impl Receiver {
    /// Takes in a packet. True if it is the next one, which the caller then delivers.
    pub fn accept(
        &mut self,
        data: Data,
        payload: &[u8],
        now: Instant,
        pool: &mut Pool,
        counters: &mut Counters,
    ) -> bool {
        let ahead = data.number.checked_sub(self.ack.next);
        if ahead.is_some_and(|ahead| ahead >= LARGEST_WINDOW as u64) {
            counters.malformed += 1;
            return false;
        }
        self.ack.echo = self.ack.echo.max(data.stamp);
        self.unacknowledged = self.unacknowledged.saturating_add(1);
        self.due.get_or_insert(now + ACK_DELAY);
        let in_order = ahead == Some(0) && self.ack.early == 0;
        self.urgent |= data.urgent || !in_order || self.unacknowledged >= ACK_EVERY;
        match ahead.map(|ahead| ahead as usize) {
            Some(0) => {
                self.advance();
                return true;
            }
            Some(ahead) if self.ack.early >> ahead & 1 == 0 => {
                if self.early.len() <= ahead {
                    self.early.resize_with(ahead + 1, Vec::new);
                }
                self.early[ahead] = pool.get();
                self.early[ahead].extend_from_slice(payload);
                self.ack.early |= 1 << ahead;
                counters.reordered += 1;
            }
            _ => counters.duplicates += 1,
        }
        false
    }

    fn advance(&mut self) -> Option<Vec<u8>> {
        self.ack.next += 1;
        self.ack.early >>= 1;
        let packet = self.early.pop_front()?;
        if self.early.is_empty() {
            self.early = VecDeque::new();
        }
        Some(packet)
    }

    /// The next packet, if it came early.
    pub fn release(&mut self) -> Option<Vec<u8>> {
        if self.ack.early & 1 == 1 { self.advance() } else { None }
    }

    /// Notes that the peer has been told `ack.next`.
    pub fn told(&mut self) {
        (self.unacknowledged, self.due) = (0, None);
    }

    pub fn held_bytes(&self) -> usize {
        let packets: usize = self.early.iter().map(Vec::capacity).sum();
        packets + self.early.capacity() * size_of::<Vec<u8>>()
    }
}
