//! Tagged and untagged messages.

use std::{
    io::{IoSlice, IoSliceMut},
    mem::ManuallyDrop,
    time::Duration,
};

use bytes::Bytes;
use weft_core::{Error, ErrorKind, Memory, Result};
use weft_protocol::{
    Claim, Completion, Engine, Envelope, OpId, PeerId, Selector, Space, Tag, Ticket,
};

use super::{Endpoint, lend, lend_mut};

#[inline(always)]
fn envelope(done: Completion) -> Result<Envelope> {
    done.result.map(|()| done.envelope)
}

/// Sending.
impl Endpoint {
    /// Sends `bytes`, and returns once they have been copied or received.
    #[inline]
    pub fn send(&mut self, peer: PeerId, tag: impl Into<Tag>, bytes: &[u8]) -> Result<()> {
        let tag = tag.into();
        if self.enter().engine.send_at_once(peer, tag, bytes) {
            return Ok(());
        }
        // SAFETY: lent for this call.
        self.send_lent(peer, tag, unsafe { lend(bytes) })
    }

    /// Sends several slices as one message.
    pub fn send_vectored(
        &mut self,
        peer: PeerId,
        tag: impl Into<Tag>,
        slices: &[IoSlice<'_>],
    ) -> Result<()> {
        // SAFETY: lent for this call.
        self.send_lent(
            peer,
            tag.into(),
            Memory::vectored(slices.iter().map(|slice| unsafe { lend(slice) })),
        )
    }

    #[inline(never)]
    fn send_lent(&mut self, peer: PeerId, tag: Tag, memory: Memory) -> Result<()> {
        self.block_on(None, |engine, ticket| engine.post_send(peer, tag, memory, ticket)).result
    }

    /// Copies and sends a message of up to the eager limit, with no completion.
    /// False if that would mean waiting: for the connection, for credit or for room.
    #[inline(always)]
    pub fn try_send(&mut self, peer: PeerId, tag: impl Into<Tag>, bytes: &[u8]) -> Result<bool> {
        self.enter().engine.try_send(peer, tag.into(), bytes)
    }

    /// Posts a send, which completes when its memory is free. Any number may be waiting.
    #[inline(always)]
    pub fn post_send(
        &mut self,
        peer: PeerId,
        tag: impl Into<Tag>,
        memory: impl Into<Memory>,
        context: u64,
    ) -> OpId {
        let (tag, memory) = (tag.into(), memory.into());
        self.enter().engine.post_send(peer, tag, memory, context.into())
    }

    /// As [`post_send`](Self::post_send), but completes only once the peer's endpoint has the whole
    /// message, matched or not. Unlike a flush, it does not wait for earlier sends to be matched.
    ///
    /// ```
    /// let fabric = weft::Fabric::new()?;
    /// let (mut sender, mut receiver) = (fabric.endpoint()?, fabric.endpoint()?);
    /// let peer = sender.connect(&receiver.address())?;
    /// let op = sender.post_send_confirmed(peer, 7, b"there".to_vec(), 0);
    /// sender.wait_for(op)?.result?;
    /// assert_eq!(receiver.stats().get("unmatched_messages"), 1);
    /// # Ok::<(), weft::Error>(())
    /// ```
    pub fn post_send_confirmed(
        &mut self,
        peer: PeerId,
        tag: impl Into<Tag>,
        memory: impl Into<Memory>,
        context: u64,
    ) -> OpId {
        let (tag, memory) = (tag.into(), memory.into());
        self.enter().engine.post_send(peer, tag, memory, Ticket::from(context).confirmed())
    }

    /// Waits until all that was sent to `peer` has been delivered to its endpoint.
    pub fn flush(&mut self, peer: PeerId) -> Result<()> {
        self.block_on(None, |engine, ticket| engine.post_flush(peer, ticket)).result
    }

    /// Posts a [`flush`](Self::flush) of the operations that were posted before it.
    pub fn post_flush(&mut self, peer: PeerId, context: u64) -> OpId {
        self.enter().engine.post_flush(peer, context.into())
    }
}

/// Receiving. Of the messages that a selector accepts, those of one sender arrive in order, and of
/// the receives that accept a message, the oldest gets it.
impl Endpoint {
    /// Receives a message into `buffer`. A longer one is cut short, with [`ErrorKind::Truncated`].
    #[inline]
    pub fn recv(&mut self, selector: impl Into<Selector>, buffer: &mut [u8]) -> Result<Envelope> {
        let selector = selector.into();
        let patience = self.crowding.patience_ns(self.owner.fabric.0.spin);
        if let Some(envelope) = self.enter().engine.recv_at_once(selector, buffer, patience) {
            return Ok(envelope);
        }
        self.recv_slowly(selector, buffer, None)
    }

    #[inline(never)]
    fn recv_slowly(
        &mut self,
        selector: Selector,
        buffer: &mut [u8],
        timeout: Option<Duration>,
    ) -> Result<Envelope> {
        if let Some(envelope) = self.enter().engine.recv_stored(selector, buffer) {
            return Ok(envelope);
        }
        // SAFETY: lent for this call.
        self.recv_lent(selector, unsafe { lend_mut(buffer) }, timeout)
    }

    #[inline(never)]
    fn recv_lent(
        &mut self,
        selector: Selector,
        memory: Memory,
        timeout: Option<Duration>,
    ) -> Result<Envelope> {
        envelope(
            self.block_on(timeout, |engine, ticket| engine.post_recv(selector, memory, ticket)),
        )
    }

    /// Like [`recv`](Self::recv), with [`ErrorKind::TimedOut`] if no message has matched after `timeout`.
    /// One that has matched is received to its end.
    pub fn recv_timeout(
        &mut self,
        selector: impl Into<Selector>,
        buffer: &mut [u8],
        timeout: Duration,
    ) -> Result<Envelope> {
        let received = self.recv_slowly(selector.into(), buffer, Some(timeout));
        received.map_err(|error| match error.kind() {
            ErrorKind::Cancelled => {
                Error::new(ErrorKind::TimedOut, format!("no message matched within {timeout:?}"))
            }
            _ => error,
        })
    }

    /// Receives one message into several slices.
    pub fn recv_vectored(
        &mut self,
        selector: impl Into<Selector>,
        slices: &mut [IoSliceMut<'_>],
    ) -> Result<Envelope> {
        // SAFETY: lent for this call.
        let memory = Memory::vectored(slices.iter_mut().map(|slice| unsafe { lend_mut(slice) }));
        self.recv_lent(selector.into(), memory, None)
    }

    /// Receives a message into memory of its own, which can be kept for any time.
    ///
    /// ```
    /// use weft::{Selector, Space, Tag};
    /// let mut endpoint = weft::Fabric::new()?.endpoint()?;
    /// endpoint.send(endpoint.id(), Tag::UNTAGGED, b"no receive was posted")?;
    /// let (_, bytes) = endpoint.recv_bytes(Selector::UNTAGGED)?;
    /// assert_eq!(bytes, "no receive was posted");
    /// # Ok::<(), weft::Error>(())
    /// ```
    pub fn recv_bytes(&mut self, selector: impl Into<Selector>) -> Result<(Envelope, Bytes)> {
        let op = self.post_recv_bytes(selector, 0);
        let done = self.wait_for(op)?;
        done.result.map(|()| (done.envelope, done.memory.into_bytes()))
    }

    /// The next message in `space`, such as [`Space::UNTAGGED`], if all of it is here. If only its
    /// envelope is, the rest is sent for.
    pub fn try_recv_bytes(&mut self, space: Space) -> Result<Option<(Envelope, Bytes)>> {
        self.look(space, Engine::try_recv_bytes)
    }

    /// Posts a receive into `memory`.
    #[inline(always)]
    pub fn post_recv(
        &mut self,
        selector: impl Into<Selector>,
        memory: impl Into<Memory>,
        context: u64,
    ) -> OpId {
        // With nothing to drop if entering panics, the memory stays in registers.
        let (selector, memory) = (selector.into(), ManuallyDrop::new(memory.into()));
        self.enter().engine.post_recv(selector, ManuallyDrop::into_inner(memory), context.into())
    }

    /// Posts a receive whose completion has newly allocated memory of the message's length.
    pub fn post_recv_bytes(&mut self, selector: impl Into<Selector>, context: u64) -> OpId {
        let selector = selector.into();
        self.enter().engine.post_recv_bytes(selector, context.into())
    }
}

/// Probing and claiming.
impl Endpoint {
    /// Waits for a message, and describes it without receiving it.
    pub fn probe(&mut self, selector: impl Into<Selector>) -> Result<Envelope> {
        let selector = selector.into();
        envelope(self.block_on(None, |engine, ticket| engine.post_probe(selector, ticket)))
    }

    /// Describes the message that a receive would get now. Repeated calls find every message that
    /// has been sent, also one that its sender still holds.
    #[inline(always)]
    pub fn try_probe(&mut self, selector: impl Into<Selector>) -> Result<Option<Envelope>> {
        let selector = selector.into();
        if let Some(envelope) = self.enter().engine.probe_at_once(selector) {
            return Ok(Some(envelope));
        }
        self.look(selector, Engine::try_probe)
    }

    /// Posts a [`probe`](Self::probe).
    pub fn post_probe(&mut self, selector: impl Into<Selector>, context: u64) -> OpId {
        let selector = selector.into();
        self.enter().engine.post_probe(selector, context.into())
    }

    /// Waits for a message, and takes it out of matching for [`recv_claimed`](Self::recv_claimed).
    ///
    /// ```
    /// let mut endpoint = weft::Fabric::new()?.endpoint()?;
    /// endpoint.send(endpoint.id(), 3, b"of unknown length")?;
    /// let claim = endpoint.claim(3)?;
    /// let mut buffer = vec![0; claim.envelope().len];
    /// endpoint.recv_claimed(claim, &mut buffer)?;
    /// assert_eq!(buffer, b"of unknown length");
    /// # Ok::<(), weft::Error>(())
    /// ```
    pub fn claim(&mut self, selector: impl Into<Selector>) -> Result<Claim> {
        let selector = selector.into();
        let claim = self.enter().wait(None, |driver| driver.engine.try_claim(selector).transpose());
        claim.expect("there is no time-out")
    }

    /// Like [`claim`](Self::claim) if the message is known now.
    pub fn try_claim(&mut self, selector: impl Into<Selector>) -> Result<Option<Claim>> {
        self.look(selector.into(), Engine::try_claim)
    }

    /// Receives a claimed message.
    pub fn recv_claimed(&mut self, claim: Claim, buffer: &mut [u8]) -> Result<Envelope> {
        // SAFETY: lent for this call.
        let memory = unsafe { lend_mut(buffer) };
        envelope(
            self.block_on(None, |engine, ticket| engine.post_recv_claimed(claim, memory, ticket)),
        )
    }

    /// Posts the receive of a claimed message.
    pub fn post_recv_claimed(
        &mut self,
        claim: Claim,
        memory: impl Into<Memory>,
        context: u64,
    ) -> OpId {
        let memory = memory.into();
        self.enter().engine.post_recv_claimed(claim, memory, context.into())
    }

    /// Asks the engine, and on a miss asks again after one round of progress.
    #[inline(never)]
    fn look<S: Copy, T>(
        &mut self,
        selector: S,
        ask: impl Fn(&mut Engine, S) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let mut inside = self.enter();
        match ask(&mut inside.engine, selector)? {
            None if inside.progress() => ask(&mut inside.engine, selector),
            found => Ok(found),
        }
    }
}
