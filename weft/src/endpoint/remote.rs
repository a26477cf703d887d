//! Remote memory.

use weft_core::{Error, Memory, Result};
use weft_protocol::{Atomic, Block, Direction, OpId, PeerId, RemoteKey, Rights, Tag};

use super::{Endpoint, lend, lend_mut};

/// Exposing memory.
impl Endpoint {
    /// Lets any peer that has the key use `memory` with `rights`, until it is [revoked](Self::revoke).
    /// Memory from [`Fabric::alloc`](crate::Fabric::alloc) is fastest. A refusal hands the memory back.
    ///
    /// ```
    /// use weft::{Atomic, AtomicOp, Rights};
    /// let fabric = weft::Fabric::new()?;
    /// let (mut owner, mut visitor) = (fabric.endpoint()?, fabric.endpoint()?);
    /// let key = owner.expose(fabric.alloc(16)?, Rights::all()).map_err(|(error, _)| error)?;
    ///
    /// let peer = visitor.connect(&owner.address())?;
    /// visitor.write(peer, key, 8, b"remotely")?;
    /// assert_eq!(visitor.atomic(peer, key, 0, Atomic::u64(AtomicOp::Add(1)))?, 0);
    /// assert_eq!(&owner.revoke(key)?.into_buffer()[8..], b"remotely");
    /// # Ok::<(), weft::Error>(())
    /// ```
    pub fn expose(
        &mut self,
        memory: impl Into<Memory>,
        rights: Rights,
    ) -> Result<RemoteKey, (Error, Memory)> {
        let memory = memory.into();
        self.enter().engine.expose(memory, rights)
    }

    /// As [`expose`](Self::expose), under a key of the caller's choice, which must be neither zero
    /// nor in use. Any peer that guesses the key has its rights.
    ///
    /// ```
    /// use weft::{RemoteKey, Rights};
    /// let (mut owner, key) = (weft::Fabric::new()?.endpoint()?, RemoteKey::from_bits(7));
    /// assert!(owner.expose_as(key, vec![1], Rights::READ).is_ok());
    /// assert!(owner.expose_as(key, vec![2], Rights::READ).is_err());
    /// assert_eq!(owner.revoke(key)?.into_vec(), [1]);
    /// # Ok::<(), weft::Error>(())
    /// ```
    pub fn expose_as(
        &mut self,
        key: RemoteKey,
        memory: impl Into<Memory>,
        rights: Rights,
    ) -> Result<(), (Error, Memory)> {
        let memory = memory.into();
        self.enter().engine.expose_as(key, memory, rights)
    }

    /// Copies out of this endpoint's own exposed memory, which peers may be writing.
    #[inline]
    pub fn read_exposed(&mut self, key: RemoteKey, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.enter().engine.read_exposed(key, offset, buffer)
    }

    /// Copies into this endpoint's own exposed memory.
    #[inline]
    pub fn write_exposed(&mut self, key: RemoteKey, offset: u64, bytes: &[u8]) -> Result<()> {
        self.enter().engine.write_exposed(key, offset, bytes)
    }

    /// Ends `key`, and returns its memory once no peer can reach that. A peer on the same host that
    /// has used the key must answer or exit first.
    pub fn revoke(&mut self, key: RemoteKey) -> Result<Memory> {
        let done = self.block_on(None, |engine, ticket| engine.post_revoke(key, ticket));
        done.result.map(|()| done.memory)
    }

    /// Posts a [`revoke`](Self::revoke), whose completion has the memory.
    pub fn post_revoke(&mut self, key: RemoteKey, context: u64) -> OpId {
        self.enter().engine.post_revoke(key, context.into())
    }
}

/// Using a peer's exposed memory. The operations on one peer take effect in the order of posting,
/// and need no call from it. A range or a right outside the key fails that operation alone.
impl Endpoint {
    /// Fills `buffer` from `offset` in the peer's memory.
    #[inline(always)]
    pub fn read(
        &mut self,
        peer: PeerId,
        key: RemoteKey,
        offset: u64,
        buffer: &mut [u8],
    ) -> Result<()> {
        if self.enter().engine.read_at_once(peer, key, offset, buffer) {
            return Ok(());
        }
        // SAFETY: lent for this call.
        self.move_lent(peer, key, offset, Direction::Read, unsafe { lend_mut(buffer) })
    }

    /// Writes `bytes` at `offset` in the peer's memory, and returns once they have landed.
    #[inline(always)]
    pub fn write(&mut self, peer: PeerId, key: RemoteKey, offset: u64, bytes: &[u8]) -> Result<()> {
        if self.enter().engine.write_at_once(peer, key, offset, bytes) {
            return Ok(());
        }
        // SAFETY: lent for this call.
        self.move_lent(peer, key, offset, Direction::Write, unsafe { lend(bytes) })
    }

    #[inline(never)]
    fn move_lent(
        &mut self,
        peer: PeerId,
        key: RemoteKey,
        offset: u64,
        direction: Direction,
        memory: Memory,
    ) -> Result<()> {
        self.block_on(None, |engine, ticket| {
            engine.post_move(peer, key, offset, direction, memory, ticket)
        })
        .result
    }

    /// Runs `atomic` on the word at `offset` in the peer's memory, and returns its old value.
    #[inline(always)]
    pub fn atomic(
        &mut self,
        peer: PeerId,
        key: RemoteKey,
        offset: u64,
        atomic: Atomic,
    ) -> Result<u64> {
        let old = self.enter().engine.atomic_at_once(peer, key, offset, atomic);
        old.map_or_else(|| self.atomic_slowly(peer, key, offset, atomic), Ok)
    }

    #[inline(never)]
    fn atomic_slowly(
        &mut self,
        peer: PeerId,
        key: RemoteKey,
        offset: u64,
        atomic: Atomic,
    ) -> Result<u64> {
        let done = self
            .block_on(None, |engine, ticket| engine.post_atomic(peer, key, offset, atomic, ticket));
        done.result.map(|()| done.envelope.data.unwrap_or_default())
    }

    /// Posts a [`read`](Self::read) into all of `memory`.
    #[inline(always)]
    pub fn post_read(
        &mut self,
        peer: PeerId,
        key: RemoteKey,
        offset: u64,
        memory: impl Into<Memory>,
        context: u64,
    ) -> OpId {
        let memory = memory.into();
        self.enter().engine.post_move(peer, key, offset, Direction::Read, memory, context.into())
    }

    /// Posts a [`write`](Self::write) of all of `memory`.
    #[inline(always)]
    pub fn post_write(
        &mut self,
        peer: PeerId,
        key: RemoteKey,
        offset: u64,
        memory: impl Into<Memory>,
        context: u64,
    ) -> OpId {
        let memory = memory.into();
        self.enter().engine.post_move(peer, key, offset, Direction::Write, memory, context.into())
    }

    /// Posts a read of scattered `blocks`, in any order, with one completion. After the last byte, the peer gets
    /// an empty message with the tag `notice`, if there is one.
    pub fn post_read_batch(
        &mut self,
        peer: PeerId,
        key: RemoteKey,
        memory: impl Into<Memory>,
        blocks: Vec<Block>,
        notice: Option<Tag>,
        context: u64,
    ) -> OpId {
        let memory = memory.into();
        self.enter().engine.post_batch(
            peer,
            key,
            Direction::Read,
            memory,
            blocks,
            notice,
            context.into(),
        )
    }

    /// Like [`post_read_batch`](Self::post_read_batch), for writing.
    pub fn post_write_batch(
        &mut self,
        peer: PeerId,
        key: RemoteKey,
        memory: impl Into<Memory>,
        blocks: Vec<Block>,
        notice: Option<Tag>,
        context: u64,
    ) -> OpId {
        let memory = memory.into();
        self.enter().engine.post_batch(
            peer,
            key,
            Direction::Write,
            memory,
            blocks,
            notice,
            context.into(),
        )
    }

    /// Posts an [`atomic`](Self::atomic). Its completion has the old value in `envelope.data`.
    #[inline(always)]
    pub fn post_atomic(
        &mut self,
        peer: PeerId,
        key: RemoteKey,
        offset: u64,
        atomic: Atomic,
        context: u64,
    ) -> OpId {
        self.enter().engine.post_atomic(peer, key, offset, atomic, context.into())
    }
}
