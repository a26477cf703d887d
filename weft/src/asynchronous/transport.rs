//! The handle as a trait object.

use async_trait::async_trait;
use bytes::Bytes;
use futures_core::stream::BoxStream;
use weft_core::{Error, Memory, Result};
use weft_link::Address;
use weft_protocol::{Envelope, PeerEvent, PeerId, RemoteKey, Rights, Selector, Tag};

use super::{Failure, Handle};

/// What a runtime needs of a [`Handle`], for holding it as `dyn` and for wrapping or replacing it.
/// Each call allocates its future.
///
/// ```
/// use std::sync::Arc;
/// use weft::{Selector, Tag, asynchronous::{Handle, Transport}};
/// # futures_executor::block_on(async {
/// let transport: Arc<dyn Transport> = Arc::new(Handle::new(weft::Fabric::new()?.endpoint()?));
/// let itself = transport.connect(&transport.address()).await?;
/// transport.send(itself, Tag::new(1), b"boxed".to_vec().into()).await?;
/// assert_eq!(transport.recv_bytes(Selector::ANY).await?.1, "boxed");
/// # Ok::<(), weft::Error>(()) }).unwrap();
/// ```
#[async_trait]
pub trait Transport: Send + Sync {
    /// See [`Handle::address`].
    fn address(&self) -> Address;
    /// See [`Handle::connect`].
    async fn connect(&self, address: &Address) -> Result<PeerId>;
    /// See [`Handle::disconnect`].
    fn disconnect(&self, peer: PeerId);
    /// See [`Handle::events`].
    fn events(&self) -> BoxStream<'static, PeerEvent>;

    /// See [`Handle::send`].
    async fn send(&self, peer: PeerId, tag: Tag, memory: Memory) -> Result<Memory, Failure>;
    /// See [`Handle::try_send`].
    fn try_send(&self, peer: PeerId, tag: Tag, bytes: &[u8]) -> Result<bool>;
    /// See [`Handle::ready`].
    async fn ready(&self, peer: PeerId, len: usize) -> Result<()>;
    /// See [`Handle::flush`].
    async fn flush(&self, peer: PeerId) -> Result<()>;

    /// See [`Handle::recv`].
    async fn recv(&self, selector: Selector, memory: Memory)
    -> Result<(Envelope, Memory), Failure>;
    /// See [`Handle::recv_bytes`].
    async fn recv_bytes(&self, selector: Selector) -> Result<(Envelope, Bytes)>;
    /// See [`Handle::incoming`].
    fn incoming(&self, selector: Selector) -> BoxStream<'static, Result<(Envelope, Bytes)>>;

    /// See [`Handle::expose`].
    fn expose(&self, memory: Memory, rights: Rights) -> Result<RemoteKey, (Error, Memory)>;
    /// See [`Handle::revoke`].
    async fn revoke(&self, key: RemoteKey) -> Result<Memory>;
    /// See [`Handle::read`].
    async fn read(
        &self,
        peer: PeerId,
        key: RemoteKey,
        offset: u64,
        memory: Memory,
    ) -> Result<Memory, Failure>;
    /// See [`Handle::write`].
    async fn write(
        &self,
        peer: PeerId,
        key: RemoteKey,
        offset: u64,
        memory: Memory,
    ) -> Result<Memory, Failure>;
}

#[async_trait]
impl Transport for Handle {
    fn address(&self) -> Address {
        self.address()
    }

    async fn connect(&self, address: &Address) -> Result<PeerId> {
        self.connect(address).await
    }

    fn disconnect(&self, peer: PeerId) {
        self.disconnect(peer);
    }

    fn events(&self) -> BoxStream<'static, PeerEvent> {
        Box::pin(self.events())
    }

    async fn send(&self, peer: PeerId, tag: Tag, memory: Memory) -> Result<Memory, Failure> {
        self.send(peer, tag, memory).await
    }

    fn try_send(&self, peer: PeerId, tag: Tag, bytes: &[u8]) -> Result<bool> {
        self.try_send(peer, tag, bytes)
    }

    async fn ready(&self, peer: PeerId, len: usize) -> Result<()> {
        self.ready(peer, len).await
    }

    async fn flush(&self, peer: PeerId) -> Result<()> {
        self.flush(peer).await
    }

    async fn recv(
        &self,
        selector: Selector,
        memory: Memory,
    ) -> Result<(Envelope, Memory), Failure> {
        self.recv(selector, memory).await
    }

    async fn recv_bytes(&self, selector: Selector) -> Result<(Envelope, Bytes)> {
        self.recv_bytes(selector).await
    }

    fn incoming(&self, selector: Selector) -> BoxStream<'static, Result<(Envelope, Bytes)>> {
        Box::pin(self.incoming(selector))
    }

    fn expose(&self, memory: Memory, rights: Rights) -> Result<RemoteKey, (Error, Memory)> {
        self.expose(memory, rights)
    }

    async fn revoke(&self, key: RemoteKey) -> Result<Memory> {
        self.revoke(key).await
    }

    async fn read(
        &self,
        peer: PeerId,
        key: RemoteKey,
        offset: u64,
        memory: Memory,
    ) -> Result<Memory, Failure> {
        self.read(peer, key, offset, memory).await
    }

    async fn write(
        &self,
        peer: PeerId,
        key: RemoteKey,
        offset: u64,
        memory: Memory,
    ) -> Result<Memory, Failure> {
        self.write(peer, key, offset, memory).await
    }
}
