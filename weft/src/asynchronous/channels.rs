//! Channels. A device may own a channel's posted receive, so a dropped one stays posted as a spare.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use weft_core::{Memory, Result};
use weft_protocol::{ChannelId, Engine, Envelope, OpId, PeerId};

use super::{
    Failure, Handle,
    duty::Wait,
    operation::{Outcome, Undo, outcome, ticket},
    seats::{Seat, Seats},
    tasks::Tasks,
};
use crate::driver::Driver;

/// The receives of each channel. Ids are in the order of posting.
#[derive(Default)]
pub(super) struct Spares {
    /// Those that no future waits for.
    idle: HashMap<ChannelId, BTreeSet<OpId>>,
    /// Those whose futures sleep, and must change to an older one that becomes idle.
    awaited: BTreeMap<(ChannelId, OpId), Seat>,
}

impl Spares {
    /// Whether `channel` has a spare that is older than `own`.
    fn precedes(&self, channel: ChannelId, own: OpId) -> bool {
        self.idle.get(&channel).and_then(BTreeSet::first).is_some_and(|first| *first < own)
    }

    fn add(&mut self, channel: ChannelId, op: OpId, seats: &mut Seats) {
        self.idle.entry(channel).or_default().insert(op);
        self.awaited.remove(&(channel, op));
        while let Some((&later, &seat)) = self.awaited.range((channel, op)..).next()
            && later.0 == channel
        {
            self.awaited.remove(&later);
            seats.wake(seat);
        }
    }

    fn take_oldest(&mut self, channel: ChannelId) -> Option<OpId> {
        let spares = self.idle.get_mut(&channel)?;
        let oldest = spares.pop_first();
        if spares.is_empty() {
            self.idle.remove(&channel);
        }
        oldest
    }

    /// Drops the spares of a channel that has been closed or has failed.
    fn forget(&mut self, engine: &mut Engine, channel: ChannelId) {
        self.idle.remove(&channel).into_iter().flatten().for_each(|op| engine.abandon(op));
    }

    /// Drops the spares that can no longer get a message, since their peer has left.
    pub fn prune(&mut self, engine: &mut Engine) {
        self.idle.retain(|_, spares| {
            spares.retain(|op| !engine.has_failed(*op) || engine.take(*op).is_none());
            !spares.is_empty()
        });
    }
}

struct Receive {
    channel: ChannelId,
    memory: Option<Memory>,
    op: Option<OpId>,
}

impl Wait for Receive {
    type Output = Outcome;

    fn begin(&mut self, driver: &mut Driver) {
        if self.op.is_none() {
            self.op = driver.tasks.spares.take_oldest(self.channel).or_else(|| {
                Some(driver.engine.post_channel_recv(self.channel, self.memory.take()?, ticket()))
            });
        }
    }

    fn check(&mut self, driver: &mut Driver) -> Option<Outcome> {
        let (Tasks { spares, seats, .. }, op) = (&mut *driver.tasks, self.op.as_mut()?);
        if spares.precedes(self.channel, *op) {
            let older = spares.take_oldest(self.channel)?;
            spares.add(self.channel, std::mem::replace(op, older), seats);
        }
        let outcome = outcome(&mut driver.engine, *op)?;
        spares.awaited.remove(&(self.channel, *op));
        self.op = None;
        driver.tasks.rota.expecting = false;
        Some(outcome)
    }

    fn enrol(&mut self, driver: &mut Driver, seat: Seat) {
        if let Some(op) = self.op {
            driver.engine.set_context(op, seat.0);
            driver.tasks.spares.awaited.insert((self.channel, op), seat);
        }
    }
}

impl Undo for Receive {
    fn is_under_way(&self) -> bool {
        self.op.is_some()
    }

    fn undo(&mut self, driver: &mut Driver) {
        if let Some(op) = self.op {
            driver.tasks.spares.add(self.channel, op, &mut driver.tasks.seats);
        }
    }
}

/// Channels.
impl Handle {
    /// Opens this end of channel `number` to `peer`, without waiting. The peer opens the same number
    /// with the same `largest` message.
    pub fn open_channel(&self, peer: PeerId, number: u64, largest: usize) -> Result<ChannelId> {
        self.call(|endpoint| endpoint.open_channel(peer, number, largest))
    }

    /// Whether the provider carries this channel by itself. `None` until both ends have opened it.
    pub fn is_lane(&self, channel: ChannelId) -> Result<Option<bool>> {
        self.with(|inside| inside.engine.is_lane(channel))
    }

    /// Closes a channel. At both ends, operations whose bytes have not begun to move fail.
    pub fn close_channel(&self, channel: ChannelId) {
        self.with(|inside| {
            let Driver { engine, tasks, .. } = &mut **inside;
            engine.close_channel(channel);
            tasks.spares.forget(engine, channel);
        });
    }

    /// Sends on a channel, and hands `memory` back once the peer has received it.
    pub async fn channel_send(
        &self,
        channel: ChannelId,
        memory: impl Into<Memory>,
    ) -> Result<Memory, Failure> {
        let memory = memory.into();
        let sent =
            self.run(|driver, ticket| driver.engine.post_channel_send(channel, memory, ticket));
        Ok(sent.await?.1)
    }

    /// Receives the channel's next message. `memory` must hold the largest.
    ///
    /// The memory of a dropped future stays posted, and the next call returns that in place of its own.
    pub async fn channel_recv(
        &self,
        channel: ChannelId,
        memory: impl Into<Memory>,
    ) -> Result<(Envelope, Memory), Failure> {
        self.wait(Receive { channel, memory: Some(memory.into()), op: None }).await
    }
}
