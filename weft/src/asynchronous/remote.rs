//! Remote memory.

use weft_core::{Error, Memory, Result};
use weft_protocol::{Atomic, Block, Direction, PeerId, RemoteKey, Rights, Tag};

use super::{Failure, Handle};

/// Remote memory. Dropping one of these futures does not stop an operation that has started.
impl Handle {
    /// Lets any peer that has the key use `memory` with `rights`, until it is [revoked](Self::revoke).
    /// A refusal hands the memory back.
    pub fn expose(
        &self,
        memory: impl Into<Memory>,
        rights: Rights,
    ) -> Result<RemoteKey, (Error, Memory)> {
        let memory = memory.into();
        self.call(|endpoint| endpoint.expose(memory, rights))
    }

    /// Copies out of this endpoint's own exposed memory, which peers may be writing.
    pub fn read_exposed(&self, key: RemoteKey, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.with(|inside| inside.engine.read_exposed(key, offset, buffer))
    }

    /// Copies into this endpoint's own exposed memory.
    pub fn write_exposed(&self, key: RemoteKey, offset: u64, bytes: &[u8]) -> Result<()> {
        self.with(|inside| inside.engine.write_exposed(key, offset, bytes))
    }

    /// Ends `key`, and returns its memory once no peer can reach that.
    pub async fn revoke(&self, key: RemoteKey) -> Result<Memory> {
        Ok(self.run(|driver, ticket| driver.engine.post_revoke(key, ticket)).await?.1)
    }

    /// Fills `memory` from `offset` in the peer's memory.
    pub async fn read(
        &self,
        peer: PeerId,
        key: RemoteKey,
        offset: u64,
        memory: impl Into<Memory>,
    ) -> Result<Memory, Failure> {
        self.transfer((peer, key, Direction::Read), offset, memory.into()).await
    }

    /// Writes `memory` at `offset` in the peer's memory, and hands it back once it has landed.
    pub async fn write(
        &self,
        peer: PeerId,
        key: RemoteKey,
        offset: u64,
        memory: impl Into<Memory>,
    ) -> Result<Memory, Failure> {
        self.transfer((peer, key, Direction::Write), offset, memory.into()).await
    }

    /// Reads scattered `blocks`. After the last byte, the peer gets an empty message with the tag
    /// `notice`, if there is one.
    pub async fn read_batch(
        &self,
        peer: PeerId,
        key: RemoteKey,
        memory: impl Into<Memory>,
        blocks: Vec<Block>,
        notice: Option<Tag>,
    ) -> Result<Memory, Failure> {
        self.batch((peer, key, Direction::Read), memory.into(), blocks, notice).await
    }

    /// Like [`read_batch`](Self::read_batch), for writing.
    pub async fn write_batch(
        &self,
        peer: PeerId,
        key: RemoteKey,
        memory: impl Into<Memory>,
        blocks: Vec<Block>,
        notice: Option<Tag>,
    ) -> Result<Memory, Failure> {
        self.batch((peer, key, Direction::Write), memory.into(), blocks, notice).await
    }

    /// Runs `atomic` on the word at `offset` in the peer's memory, and returns its old value.
    pub async fn atomic(
        &self,
        peer: PeerId,
        key: RemoteKey,
        offset: u64,
        atomic: Atomic,
    ) -> Result<u64> {
        let done =
            self.run(|driver, ticket| driver.engine.post_atomic(peer, key, offset, atomic, ticket));
        Ok(done.await?.0.data.unwrap_or_default())
    }

    async fn transfer(
        &self,
        (peer, key, direction): (PeerId, RemoteKey, Direction),
        offset: u64,
        memory: Memory,
    ) -> Result<Memory, Failure> {
        let done = self.run(|driver, ticket| {
            driver.engine.post_move(peer, key, offset, direction, memory, ticket)
        });
        Ok(done.await?.1)
    }

    async fn batch(
        &self,
        (peer, key, direction): (PeerId, RemoteKey, Direction),
        memory: Memory,
        blocks: Vec<Block>,
        notice: Option<Tag>,
    ) -> Result<Memory, Failure> {
        let done = self.run(|driver, ticket| {
            driver.engine.post_batch(peer, key, direction, memory, blocks, notice, ticket)
        });
        Ok(done.await?.1)
    }
}
