//! Meeting peers, and hearing of them.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
};

use futures_core::Stream;
use weft_core::Result;
use weft_link::{Address, Name};
use weft_protocol::{PeerEvent, PeerId};

use super::{Handle, operation::Question, seats::Seat, tasks::Interest};
use crate::{PeerInfo, driver::Driver};

impl Handle {
    /// Also admits those who connect to `name`, and returns it as bound, with its real port.
    pub fn listen(&self, name: &Name) -> Result<Name> {
        self.call(|endpoint| endpoint.listen(name))
    }

    /// The peer at `address`, which is dialled on first use.
    pub fn add_peer(&self, address: &Address) -> PeerId {
        self.call(|endpoint| endpoint.add_peer(address))
    }

    /// Connects to `address`. After a failure it can be called again.
    pub async fn connect(&self, address: &Address) -> Result<PeerId> {
        self.join(self.add_peer(address)).await
    }

    /// Waits until `peer` has joined.
    pub(super) async fn join(&self, peer: PeerId) -> Result<PeerId> {
        self.run(|driver, ticket| driver.post_connect(peer, ticket)).await?;
        Ok(peer)
    }

    /// Connects to whoever listens at `name`.
    pub async fn connect_name(&self, name: &Name) -> Result<PeerId> {
        let connected = self.run(|driver, ticket| driver.post_connect_name(name, ticket));
        Ok(connected.await?.0.peer)
    }

    /// Ends the connection to `peer`, without waiting. What has been sent still arrives.
    pub fn disconnect(&self, peer: PeerId) {
        self.call(|endpoint| endpoint.disconnect(peer));
    }

    /// Describes `peer`, or says how it left.
    pub fn peer(&self, peer: PeerId) -> Result<PeerInfo> {
        self.call(|endpoint| endpoint.peer(peer))
    }

    /// The changes in who is connected, from the first that has not been read.
    pub fn events(&self) -> Events {
        Events { handle: self.clone(), seat: None }
    }
}

/// A stream of [`PeerEvent`]s that never ends. If an endpoint has several, each event goes to one.
#[must_use = "streams do nothing unless polled"]
pub struct Events {
    handle: Handle,
    seat: Option<Seat>,
}

impl Stream for Events {
    type Item = PeerEvent;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<PeerEvent>> {
        let Self { handle, seat } = self.get_mut();
        let mut next = Question(Interest::Event, |driver: &mut Driver| driver.engine.event());
        handle.poll_until(seat, cx, &mut next).map(Some)
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        self.handle.withdraw(&[self.seat], |_| {});
    }
}

impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Events").field(&self.handle).finish()
    }
}
