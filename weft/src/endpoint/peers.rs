//! Meeting peers and parting from them.

use std::time::Duration;

use weft_core::Result;
use weft_link::{Address, Name};
use weft_protocol::{OpId, PeerEvent, PeerId};

use super::Endpoint;

/// What an endpoint knows of a peer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PeerInfo {
    /// Its address.
    pub address: Address,
    /// The provider that carries its traffic, unless it is connecting or reconnecting.
    pub provider: Option<String>,
    /// For people: why that provider, or why none.
    pub reason: String,
}

impl Endpoint {
    /// What peers need in order to connect. It contains a secret: whoever has it can connect.
    pub fn address(&self) -> Address {
        self.address
    }

    /// The endpoint itself, as a peer to send to.
    pub fn id(&self) -> PeerId {
        self.id
    }

    /// Also admits those who connect to `name`, and returns it as bound, with its real port.
    ///
    /// ```
    /// let fabric = weft::Fabric::new()?;
    /// let (mut server, mut client) = (fabric.endpoint()?, fabric.endpoint()?);
    /// let name = server.listen(&"127.0.0.1:0".parse()?)?;
    /// client.connect_name(&name)?;
    /// let peer = server.accept();
    /// assert_eq!(server.peer(peer)?.address, client.address());
    /// # Ok::<(), weft::Error>(())
    /// ```
    pub fn listen(&mut self, name: &Name) -> Result<Name> {
        self.enter().links.listen(name)
    }

    /// The peer at `address`, which is dialled on first use. One address has one id until it leaves.
    pub fn add_peer(&mut self, address: &Address) -> PeerId {
        self.enter().peer_at(address)
    }

    /// Connects to `address`. After a failure it can be called again.
    pub fn connect(&mut self, address: &Address) -> Result<PeerId> {
        let peer = self.add_peer(address);
        let op = self.post_connect(peer, 0);
        self.wait_for(op)?.result.map(|()| peer)
    }

    /// Connects to whoever listens at `name`.
    pub fn connect_name(&mut self, name: &Name) -> Result<PeerId> {
        let op = self.post_connect_name(name, 0);
        let done = self.wait_for(op)?;
        done.result.map(|()| done.envelope.peer)
    }

    /// Posts a connect, which completes when `peer` has joined.
    pub fn post_connect(&mut self, peer: PeerId, context: u64) -> OpId {
        self.enter().post_connect(peer, context.into())
    }

    /// Posts a connect to `name`. Its completion's envelope has the peer.
    pub fn post_connect_name(&mut self, name: &Name, context: u64) -> OpId {
        self.enter().post_connect_name(name, context.into())
    }

    /// Waits for a peer that dialled this endpoint. It takes that peer's [`PeerEvent::Joined`], and
    /// leaves other events queued. [`wait_event`](Self::wait_event) has a time-out.
    pub fn accept(&mut self) -> PeerId {
        self.enter().wait(None, |driver| driver.engine.accepted()).expect("there is no time-out")
    }

    /// Ends the connection to `peer`, without waiting. What has been sent still arrives, within
    /// `FABRIC_CLOSE_TIMEOUT`; operations that are pending then fail.
    pub fn disconnect(&mut self, peer: PeerId) {
        let patience = self.owner.fabric.0.close_timeout;
        self.enter().engine.disconnect(peer, patience);
    }

    /// Describes `peer`, or says how it left.
    pub fn peer(&mut self, peer: PeerId) -> Result<PeerInfo> {
        let inside = self.enter();
        let (provider, reason) = inside.engine.provider_of(peer)?;
        Ok(PeerInfo {
            address: inside.address_of(peer),
            provider: provider.map(Into::into),
            reason,
        })
    }

    /// The next change in who is connected, if there is one.
    pub fn next_event(&mut self) -> Option<PeerEvent> {
        self.enter().engine.event()
    }

    /// The next change in who is connected, or `None` after `timeout`.
    pub fn wait_event(&mut self, timeout: Option<Duration>) -> Option<PeerEvent> {
        self.enter().wait(timeout, |driver| driver.engine.event())
    }
}
