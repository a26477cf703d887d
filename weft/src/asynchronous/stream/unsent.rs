//! What has been queued for a peer and has not left.
//!
//! Credit keeps this small for a peer that follows the protocol. One that asks for streams or grants
//! credit, and takes nothing, would let it grow for ever.

use std::collections::VecDeque;

use weft_protocol::{Engine, OpId};

use super::flow::OVERHEAD;

/// Well above a stream's window plus the sends that may have arrived and await their acknowledgement.
const LIMIT: usize = 8 << 20;

#[derive(Default)]
pub(super) struct Unsent {
    /// From the oldest, each with its cost.
    sends: VecDeque<(OpId, usize)>,
    cost: usize,
}

impl Unsent {
    /// Notes a send of `len` bytes whose completion nobody takes. False if too much is now waiting.
    pub fn add(&mut self, engine: &Engine, send: OpId, len: usize) -> bool {
        while let Some(&(oldest, cost)) = self.sends.front()
            && !engine.is_pending(oldest)
        {
            self.sends.pop_front();
            self.cost -= cost;
        }
        if engine.is_pending(send) {
            self.sends.push_back((send, len + OVERHEAD));
            self.cost += len + OVERHEAD;
        }
        self.cost <= LIMIT
    }
}
