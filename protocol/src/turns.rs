//! Which providers a poll looks at.
//!
//! The one that had the latest traffic is the favourite. While the others are quiet it is polled
//! alone, for so long that their turns take a small part of the time.

use weft_core::Capabilities;

use crate::Engine;

/// The favourite is polled alone for this many times what a poll of the others costs.
const SHARE: u32 = 4;
/// But for no more polls than this, since a caller may take its time between them.
const MOST_LEAD: u32 = 16;
/// So many rounds after the favourite has changed, all are polled each time.
const CONTEST: u32 = 16;

#[derive(Default)]
pub(crate) struct Turns {
    /// The rails that have connections.
    active: Vec<usize>,
    pub favourite: usize,
    /// How many more polls it has to itself.
    pub lead: u32,
    contested: u32,
    /// One of them must be told the time.
    timed: bool,
}

impl Turns {
    /// Something has been sent on `rail`, which may hold it back or bring an answer.
    #[inline(always)]
    pub fn note_send(&mut self, rail: usize) {
        if rail != self.favourite {
            self.lead = 0;
        }
    }
}

impl Engine {
    /// Drives the rails whose turn it is.
    #[inline(always)]
    pub(crate) fn take_turn(&mut self) -> bool {
        let Some(left) = self.turns.lead.checked_sub(1) else { return self.drive_all() };
        self.turns.lead = left;
        self.drive(self.turns.favourite)
    }

    #[inline(never)]
    fn drive_all(&mut self) -> bool {
        let (mut worked, mut at) = (false, 0);
        self.turns.contested = self.turns.contested.saturating_sub(1);
        while let Some(&index) = self.turns.active.get(at) {
            at += 1;
            if self.drive(index) {
                worked = true;
                if std::mem::replace(&mut self.turns.favourite, index) != index {
                    self.turns.contested = CONTEST;
                }
            }
        }
        self.turns.lead = match self.rails[self.turns.favourite].connections {
            0 => 0,
            _ if self.turns.active.len() == 1 => u32::MAX,
            _ if self.turns.contested > 0 => 0,
            _ => self.fair_lead(),
        };
        worked
    }

    fn fair_lead(&self) -> u32 {
        let Turns { active, favourite, .. } = &self.turns;
        let cost = |index: &usize| self.rails[*index].info.costs.poll_ns.max(1);
        // What the endpoint sends to itself ends the lead, so that rail need not shorten it.
        let others =
            active.iter().filter(|index| ![*favourite, self.rails.len() - 1].contains(index));
        let others = others.map(cost).reduce(u32::saturating_add).unwrap_or(u32::MAX);
        (others.saturating_mul(SHARE) / cost(favourite)).min(MOST_LEAD)
    }

    /// Drives the providers that have not been polled since the last call. Whoever polled the others
    /// is receiving, and takes messages faster than they can be stored.
    pub fn progress_if_neglected(&mut self) {
        self.delivered = false;
        for index in 0..self.rails.len() {
            if self.rails[index].connections > 0 && !self.rails[index].polled {
                self.drive(index);
            }
            self.rails[index].polled = false;
        }
        self.catch_up();
    }

    /// A rail has gained or lost a connection.
    pub(crate) fn choose_rails(&mut self) {
        let used = (0..self.rails.len()).filter(|index| self.rails[*index].connections > 0);
        let active: Vec<usize> = used.collect();
        let favourite = Some(self.turns.favourite).filter(|index| active.contains(index));
        self.turns = Turns {
            favourite: favourite.or(active.first().copied()).unwrap_or(0),
            timed: active.iter().any(|index| self.rails[*index].timed),
            active,
            ..Turns::default()
        };
    }

    /// Whether the engine needs [`set_time`](Self::set_time) before each `progress`.
    #[inline]
    pub fn is_timed(&self) -> bool {
        self.turns.timed
    }

    /// Whether a provider in use holds packets back until it is called again.
    pub fn batches(&self) -> bool {
        self.turns.active.iter().any(|index| self.rails[*index].has(Capabilities::BATCHES))
    }

    /// Starts whatever providers hold back for batching.
    pub fn flush_batches(&mut self) {
        for &index in &self.turns.active {
            self.rails[index].endpoint().flush();
        }
    }
}
