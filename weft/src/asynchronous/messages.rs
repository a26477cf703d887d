//! Tagged and untagged messages.

use bytes::Bytes;
use weft_core::{Memory, Result};
use weft_protocol::{Claim, Engine, Envelope, PeerId, Selector, Tag};

use super::{Failure, Handle, tasks::Interest};

impl Handle {
    /// Sends `memory`, and hands it back once it has been copied or received.
    #[inline]
    pub async fn send(
        &self,
        peer: PeerId,
        tag: impl Into<Tag>,
        memory: impl Into<Memory>,
    ) -> Result<Memory, Failure> {
        let (tag, memory) = (tag.into(), memory.into());
        let sent =
            self.run(move |driver, ticket| driver.engine.post_send(peer, tag, memory, ticket));
        sent.await.map(|(_, memory)| memory)
    }

    /// Copies and sends a message of up to the eager limit.
    /// False if that would mean waiting: for the connection, for credit or for room.
    #[inline]
    pub fn try_send(&self, peer: PeerId, tag: impl Into<Tag>, bytes: &[u8]) -> Result<bool> {
        let tag = tag.into();
        self.with(|inside| {
            inside.tasks.rota.note_send();
            inside.engine.try_send(peer, tag, bytes)
        })
    }

    /// Waits until [`try_send`](Self::try_send) would take `len` bytes. It reserves nothing, so
    /// another task may use that room first.
    ///
    /// ```
    /// # futures_executor::block_on(async {
    /// # let handle = weft::asynchronous::Handle::new(weft::Fabric::new()?.endpoint()?);
    /// # let peer = handle.id();
    /// while !handle.try_send(peer, 7, b"no allocation")? {
    ///     handle.ready(peer, 13).await?;
    /// }
    /// # Ok::<(), weft::Error>(()) }).unwrap();
    /// ```
    pub async fn ready(&self, peer: PeerId, len: usize) -> Result<()> {
        self.ask(Interest::Room(peer, len), |driver| {
            driver.engine.can_send(peer, len).map(|can| can.then_some(())).transpose()
        })
        .await
    }

    /// Waits until all that was sent to `peer` has been delivered to its endpoint.
    pub async fn flush(&self, peer: PeerId) -> Result<()> {
        self.run(|driver, ticket| driver.engine.post_flush(peer, ticket)).await?;
        Ok(())
    }

    /// [Flushes](Self::flush) every peer, and returns the first error.
    pub async fn flush_all(&self) -> Result<()> {
        let mut result = Ok(());
        for peer in self.with(|inside| inside.engine.unflushed()) {
            result = result.and(self.flush(peer).await);
        }
        result
    }

    /// Receives a message into the first `envelope.len` bytes of `memory`.
    ///
    /// If the future is dropped after a message has matched, the next receive that accepts that
    /// message gets it, ahead of later ones. One that was too long for `memory` stays truncated.
    #[inline]
    pub async fn recv(
        &self,
        selector: impl Into<Selector>,
        memory: impl Into<Memory>,
    ) -> Result<(Envelope, Memory), Failure> {
        let (selector, memory) = (selector.into(), memory.into());
        self.receive(selector, move |driver, ticket| {
            driver.engine.post_recv(selector, memory, ticket)
        })
        .await
    }

    /// Receives a message into memory of its own, which can be kept for any time.
    pub async fn recv_bytes(&self, selector: impl Into<Selector>) -> Result<(Envelope, Bytes)> {
        let selector = selector.into();
        let received = self.receive(selector, move |driver, ticket| {
            driver.engine.post_recv_bytes(selector, ticket)
        });
        let (envelope, memory) = received.await?;
        Ok((envelope, memory.into_bytes()))
    }

    /// Waits for a message, and describes it without receiving it.
    pub async fn probe(&self, selector: impl Into<Selector>) -> Result<Envelope> {
        self.look(selector.into(), Engine::try_probe).await
    }

    /// Waits for a message, and takes it out of matching for [`recv_claimed`](Self::recv_claimed).
    pub async fn claim(&self, selector: impl Into<Selector>) -> Result<Claim> {
        self.look(selector.into(), Engine::try_claim).await
    }

    /// Receives a claimed message. Dropping the future discards it, as dropping the claim does.
    pub async fn recv_claimed(
        &self,
        claim: Claim,
        memory: impl Into<Memory>,
    ) -> Result<(Envelope, Memory), Failure> {
        let memory = memory.into();
        self.run(|driver, ticket| driver.engine.post_recv_claimed(claim, memory, ticket)).await
    }
}
