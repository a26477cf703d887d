//! Messages as a stream, in which no sender waits for another.

use std::{
    collections::{HashMap, VecDeque},
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures_core::Stream;
use slab::Slab;
use weft_core::Result;
use weft_protocol::{Claim, Engine, Envelope, OpId, PeerId, Selector};

use super::{
    Handle,
    duty::Wait,
    lookout::Lookout,
    operation::{Outcome, outcome, ticket},
    seats::Seat,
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
        let senders = Senders {
            lookout: Lookout::new(selector.into()),
            busy: Slab::new(),
            by_peer: HashMap::new(),
            tray: None,
        };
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

/// Which senders of each stream have had their messages arrive, so that no stream has to search.
#[derive(Default)]
pub(super) struct Arrivals(Slab<Tray>);

struct Tray {
    seat: Seat,
    /// Keys of senders, in the order in which their receives ended.
    senders: VecDeque<usize>,
    /// The engine was reset, which ends every receive with no completion.
    abandoned: bool,
}

impl Arrivals {
    /// The top two bits of a context that names a tray and a sender. No seat has them.
    const MARK: u64 = 0b10;

    fn context(tray: usize, sender: usize) -> u64 {
        Self::MARK << 62 | (tray as u64) << 32 | sender as u64
    }

    /// Notes a completion with `context`, and returns the seat to wake for it.
    #[inline(always)]
    pub fn route(&mut self, context: u64) -> Seat {
        if context >> 62 == Self::MARK { self.note(context) } else { Seat(context) }
    }

    #[inline(never)]
    fn note(&mut self, context: u64) -> Seat {
        self.0.get_mut((context << 2 >> 34) as usize).map_or(Seat::NOBODY, |tray| {
            tray.senders.push_back(context as u32 as usize);
            tray.seat
        })
    }

    pub fn abandon(&mut self) {
        self.0.iter_mut().for_each(|(_, tray)| tray.abandoned = true);
    }
}

struct Senders {
    lookout: Lookout,
    busy: Slab<Sender>,
    by_peer: HashMap<PeerId, usize>,
    /// Its key in [`Arrivals`], once a sender has been busy.
    tray: Option<usize>,
}

/// A peer whose message is on its way. Its later ones stay claims, which count against the budget.
struct Sender {
    peer: PeerId,
    op: OpId,
    later: VecDeque<Claim>,
}

impl Senders {
    /// Takes the message that arrived first, and starts on its sender's next.
    fn take_arrived(&mut self, engine: &mut Engine, arrivals: &mut Arrivals) -> Option<Outcome> {
        let own = self.tray?;
        let tray = &mut arrivals.0[own];
        if std::mem::take(&mut tray.abandoned) {
            tray.senders = self.busy.iter().map(|(key, _)| key).collect();
        }
        let (key, arrived) = std::iter::from_fn(|| tray.senders.pop_front())
            .find_map(|key| Some((key, outcome(engine, self.busy.get(key)?.op)?)))?;
        let sender = &mut self.busy[key];
        match sender.later.pop_front() {
            Some(claim) => {
                let ticket = Arrivals::context(own, key).into();
                sender.op = engine.post_recv_claimed_bytes(claim, ticket);
            }
            None => drop(self.by_peer.remove(&self.busy.remove(key).peer)),
        }
        Some(arrived)
    }

    /// Receives a message, or lines it up behind its sender's last. Returns it if it is all here.
    fn admit(
        &mut self,
        claim: Claim,
        engine: &mut Engine,
        arrivals: &mut Arrivals,
    ) -> Option<Outcome> {
        let peer = claim.envelope().peer;
        if let Some(&key) = self.by_peer.get(&peer) {
            self.busy[key].later.push_back(claim);
            return None;
        }
        let op = engine.post_recv_claimed_bytes(claim, ticket());
        let arrived = outcome(engine, op);
        if arrived.is_none() {
            let empty = || Tray { seat: Seat::NOBODY, senders: VecDeque::new(), abandoned: false };
            let tray = *self.tray.get_or_insert_with(|| arrivals.0.insert(empty()));
            let key = self.busy.insert(Sender { peer, op, later: VecDeque::new() });
            self.by_peer.insert(peer, key);
            engine.set_context(op, Arrivals::context(tray, key));
        }
        arrived
    }

    /// Whether it takes another message now. With one sender, there is nobody to be held up.
    fn is_open(&self) -> bool {
        self.lookout.selector.source().is_none() || self.busy.is_empty()
    }
}

impl Wait for Senders {
    /// The outer error is that of the selector's peer.
    type Output = Result<Outcome>;

    fn check(&mut self, driver: &mut Driver) -> Option<Self::Output> {
        let Driver { engine, tasks, .. } = driver;
        let mut arrived = self.take_arrived(engine, &mut tasks.arrivals);
        while arrived.is_none() && self.is_open() {
            arrived = match engine.try_claim(self.lookout.selector) {
                Ok(claim) => self.admit(claim?, engine, &mut tasks.arrivals),
                Err(error) => return Some(Err(error)),
            };
        }
        tasks.rota.expecting &= arrived.is_none();
        arrived.map(Ok)
    }

    fn enrol(&mut self, driver: &mut Driver, seat: Seat) {
        if let Some(tray) = self.tray {
            driver.tasks.arrivals.0[tray].seat = seat;
        }
        if self.is_open() {
            self.lookout.enrol(&mut driver.engine, seat);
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
        let space = self.senders.lookout.selector.space();
        self.handle.withdraw(&[self.seat], |driver| {
            self.senders.lookout.withdraw(&mut driver.engine);
            self.senders.tray.map(|tray| driver.tasks.arrivals.0.remove(tray));
            for sender in self.senders.busy.drain() {
                driver.engine.abandon_receive(sender.op, space);
                sender.later.into_iter().for_each(|claim| driver.engine.unclaim(claim, space));
            }
        });
    }
}

impl fmt::Debug for Incoming {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Incoming").field(&self.senders.lookout.selector).finish()
    }
}
