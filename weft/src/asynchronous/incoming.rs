//! Messages as a stream, in which no sender waits for another.

use std::{
    collections::VecDeque,
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures_core::Stream;
use weft_core::Result;
use weft_protocol::{Claim, Engine, Envelope, OpId, PeerId, Selector};

use super::{
    Handle,
    duty::Wait,
    operation::{Outcome, outcome, ticket},
    seats::Seat,
    tasks::Interest,
};
use crate::driver::Driver;

impl Handle {
    /// The messages that `selector` accepts, each in memory of its own.
    ///
    /// ```
    /// use futures_util::StreamExt;
    /// use weft::{Selector, Tag};
    /// # futures_executor::block_on(async {
    /// let handle = weft::asynchronous::Handle::new(weft::Fabric::new()?.endpoint()?);
    /// handle.send(handle.id(), Tag::UNTAGGED, b"request".to_vec()).await?;
    /// let (_, bytes) = handle.incoming(Selector::UNTAGGED).next().await.expect("it has no end")?;
    /// assert_eq!(bytes, "request");
    /// # Ok::<(), weft::Error>(()) }).unwrap();
    /// ```
    pub fn incoming(&self, selector: impl Into<Selector>) -> Incoming {
        let senders = Senders { selector: selector.into(), busy: VecDeque::new() };
        Incoming { handle: self.clone(), seat: None, senders, ended: false }
    }
}

/// A stream of messages. Each sender's are in order, and one that stops in the middle of a large
/// message holds up no other.
///
/// An error concerns one message, whose sender died or which is above `FABRIC_UNTAGGED_LIMIT`, and
/// the stream goes on. If its selector names a peer, it ends after that peer has left. Dropping it
/// loses no message.
#[must_use = "streams do nothing unless polled"]
pub struct Incoming {
    handle: Handle,
    seat: Option<Seat>,
    senders: Senders,
    ended: bool,
}

struct Senders {
    selector: Selector,
    busy: VecDeque<Sender>,
}

/// A peer whose message is on its way. Its later ones stay claims, which count against the budget.
struct Sender {
    peer: PeerId,
    op: OpId,
    later: VecDeque<Claim>,
}

impl Senders {
    /// Takes the first message that has arrived, and moves its sender to the back.
    fn take_arrived(&mut self, engine: &mut Engine) -> Option<Outcome> {
        let mut all = self.busy.iter().enumerate();
        let (at, arrived) = all.find_map(|(at, sender)| Some((at, outcome(engine, sender.op)?)))?;
        let mut sender = self.busy.remove(at)?;
        if let Some(claim) = sender.later.pop_front() {
            sender.op = engine.post_recv_claimed_bytes(claim, ticket());
            self.busy.push_back(sender);
        }
        Some(arrived)
    }
}

impl Wait for Senders {
    /// The outer error is that of the selector's peer.
    type Output = Result<Outcome>;

    fn check(&mut self, driver: &mut Driver) -> Option<Self::Output> {
        let Driver { engine, tasks, .. } = driver;
        loop {
            if let Some(arrived) = self.take_arrived(engine) {
                tasks.rota.expecting = false;
                return Some(Ok(arrived));
            }
            if self.selector.source().is_some() && !self.busy.is_empty() {
                return None;
            }
            let claim = match engine.try_claim(self.selector) {
                Ok(claim) => claim?,
                Err(error) => return Some(Err(error)),
            };
            let peer = claim.envelope().peer;
            match self.busy.iter_mut().find(|sender| sender.peer == peer) {
                Some(sender) => sender.later.push_back(claim),
                None => {
                    let op = engine.post_recv_claimed_bytes(claim, ticket());
                    self.busy.push_back(Sender { peer, op, later: VecDeque::new() });
                }
            }
        }
    }

    fn enrol(&mut self, driver: &mut Driver, seat: Seat) {
        for sender in &self.busy {
            driver.engine.set_context(sender.op, seat.0);
        }
        if self.selector.source().is_none() || self.busy.is_empty() {
            driver.tasks.interests.insert(seat, Interest::Message(self.selector));
        }
    }
}

impl Stream for Incoming {
    type Item = Result<(Envelope, Bytes)>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self { handle, seat, senders, ended } = self.get_mut();
        if *ended {
            return Poll::Ready(None);
        }
        let next = ready!(handle.poll_until(seat, cx, senders));
        *ended = next.is_err();
        let next = next.and_then(|arrived| Ok(arrived?));
        Poll::Ready(Some(next.map(|(envelope, memory)| (envelope, memory.into_bytes()))))
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        let space = self.senders.selector.space();
        self.handle.withdraw(&[self.seat], |driver| {
            for sender in self.senders.busy.drain(..) {
                driver.engine.abandon_receive(sender.op, space);
                sender.later.into_iter().for_each(|claim| driver.engine.unclaim(claim, space));
            }
        });
    }
}

impl fmt::Debug for Incoming {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Incoming").field(&self.senders.selector).finish()
    }
}
