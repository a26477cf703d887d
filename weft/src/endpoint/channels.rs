//! Channels.

use weft_core::{Memory, Result};
use weft_protocol::{ChannelId, OpId, PeerId};

use super::{Endpoint, lend, lend_mut};

/// Channels: two-way, ordered streams of messages outside tag matching. A message moves only when
/// its receive is posted, and goes straight into it, so a stalled channel holds up nothing else.
impl Endpoint {
    /// Opens this end of channel `number` to `peer`, without waiting. The peer opens the same number
    /// with the same `largest` message. At most 4,096 channels are open to one peer.
    ///
    /// ```
    /// let fabric = weft::Fabric::new()?;
    /// let (mut left, mut right) = (fabric.endpoint()?, fabric.endpoint()?);
    /// let (to_right, to_left) = (left.connect(&right.address())?, right.accept());
    /// let (near, far) = (left.open_channel(to_right, 1, 64)?, right.open_channel(to_left, 1, 64)?);
    ///
    /// let receive = right.post_channel_recv(far, vec![0; 64], 0);
    /// left.channel_send(near, b"no matching")?;
    /// assert_eq!(right.wait_for(receive)?.envelope.len, 11);
    /// # Ok::<(), weft::Error>(())
    /// ```
    pub fn open_channel(&mut self, peer: PeerId, number: u64, largest: usize) -> Result<ChannelId> {
        self.enter().engine.open_channel(peer, number, largest)
    }

    /// Whether the provider carries this channel by itself. `None` until both ends have opened it.
    pub fn is_lane(&mut self, channel: ChannelId) -> Result<Option<bool>> {
        let mut inside = self.enter();
        inside.progress();
        inside.engine.is_lane(channel)
    }

    /// Closes a channel. At both ends, operations whose bytes have not begun to move fail.
    pub fn close_channel(&mut self, channel: ChannelId) {
        self.enter().engine.close_channel(channel);
    }

    /// Sends on a channel, waiting for the peer to post a receive.
    pub fn channel_send(&mut self, channel: ChannelId, bytes: &[u8]) -> Result<()> {
        // SAFETY: lent for this call.
        let memory = unsafe { lend(bytes) };
        self.block_on(None, |engine, ticket| engine.post_channel_send(channel, memory, ticket))
            .result
    }

    /// Receives the channel's next message and returns its length. `buffer` must hold the largest.
    pub fn channel_recv(&mut self, channel: ChannelId, buffer: &mut [u8]) -> Result<usize> {
        // SAFETY: lent for this call.
        let memory = unsafe { lend_mut(buffer) };
        let done =
            self.block_on(None, |engine, ticket| engine.post_channel_recv(channel, memory, ticket));
        done.result.map(|()| done.envelope.len)
    }

    /// Posts a [`channel_send`](Self::channel_send).
    pub fn post_channel_send(
        &mut self,
        channel: ChannelId,
        memory: impl Into<Memory>,
        context: u64,
    ) -> OpId {
        let memory = memory.into();
        self.enter().engine.post_channel_send(channel, memory, context.into())
    }

    /// Posts a [`channel_recv`](Self::channel_recv). Only closing the channel withdraws it.
    pub fn post_channel_recv(
        &mut self,
        channel: ChannelId,
        memory: impl Into<Memory>,
        context: u64,
    ) -> OpId {
        let memory = memory.into();
        self.enter().engine.post_channel_recv(channel, memory, context.into())
    }
}
