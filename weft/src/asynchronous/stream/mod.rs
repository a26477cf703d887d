//! Byte streams, as a replacement for TCP sockets. `table` opens them and `flow` moves their bytes.
//! `unsent` bounds what either queues for a peer.

mod flow;
mod io;
mod table;
mod unsent;

use std::fmt;

use weft_core::Result;
use weft_protocol::PeerId;

use self::flow::Rest;
pub(super) use self::table::Streams;
use super::{Handle, duty::Wait, operation::Undo, seats::Seat, tasks::Interest};
use crate::driver::Driver;

/// Accepts [`ByteStream`]s at a port of one endpoint. Ports belong to the endpoint, not to the host.
///
/// ```
/// use futures_util::{AsyncReadExt, AsyncWriteExt};
/// use weft::asynchronous::{ByteStream, Handle, Listener};
/// # futures_executor::block_on(async {
/// let fabric = weft::Fabric::new()?;
/// let (server, client) = (Handle::new(fabric.endpoint()?), Handle::new(fabric.endpoint()?));
/// let listener = Listener::bind(&server, 80)?;
///
/// let mut near = ByteStream::connect(&client, client.add_peer(&server.address()), 80).await?;
/// near.write_all(b"GET /").await?;
/// near.close().await?;
/// let mut request = String::new();
/// listener.accept().await.read_to_string(&mut request).await?;
/// assert_eq!(request, "GET /");
/// # Ok::<(), std::io::Error>(()) }).unwrap();
/// ```
pub struct Listener {
    handle: Handle,
    port: u16,
}

impl Listener {
    /// Listens at `port`, to any peer of the endpoint. Up to 4,096 streams wait to be accepted.
    pub fn bind(handle: &Handle, port: u16) -> Result<Self> {
        handle.with(|inside| inside.tasks.streams.bind(port))?;
        Ok(Self { handle: handle.clone(), port })
    }

    /// The next stream. Dropping the future loses none.
    pub async fn accept(&self) -> ByteStream {
        let accepted = self.handle.ask(Interest::Connection(self.port), |driver| {
            let streams = &mut driver.tasks.streams;
            streams.accept(self.port).map(|key| (key, streams.flows[key].name.0))
        });
        let (key, peer) = accepted.await;
        ByteStream::new(&self.handle, key, peer)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.handle
            .withdraw(&[], |driver| driver.tasks.streams.unbind(&mut driver.engine, self.port));
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.port).finish()
    }
}

/// Bytes in both directions, through the `AsyncRead` and `AsyncWrite` of `futures-io` and of tokio.
///
/// Each stream has its own flow control: a writer waits once 384 KiB at most are unread. What has been
/// written leaves without a flush. Shutting down ends one direction, and dropping the stream ends both,
/// after what it has written. If the peer dies first, a read gives an error and never a clean end.
pub struct ByteStream {
    handle: Handle,
    key: usize,
    peer: PeerId,
    rest: Rest,
    reader: Option<Seat>,
    writer: Option<Seat>,
}

struct Opening(usize);

impl Wait for Opening {
    type Output = Result<()>;

    fn check(&mut self, driver: &mut Driver) -> Option<Result<()>> {
        let flow = &driver.tasks.streams.flows[self.0];
        if flow.open { Some(Ok(())) } else { flow.error.clone().map(Err) }
    }

    fn enrol(&mut self, driver: &mut Driver, seat: Seat) {
        driver.tasks.streams.flows[self.0].writer = seat;
    }
}

impl Undo for Opening {}

impl ByteStream {
    /// Opens a stream to the [`Listener`] at `port` of `peer`, whose endpoint must be in a [`Handle`].
    pub async fn connect(handle: &Handle, peer: PeerId, port: u16) -> Result<Self> {
        handle.join(peer).await?;
        let key = handle.with(|inside| {
            let Driver { engine, tasks, .. } = &mut **inside;
            tasks.streams.open(engine, peer, port)
        })?;
        let stream = Self::new(handle, key, peer);
        let opened = handle.wait(Opening(key)).await;
        opened.map(|()| stream).map_err(|error| error.context(format!("a stream to port {port}")))
    }

    fn new(handle: &Handle, key: usize, peer: PeerId) -> Self {
        Self {
            handle: handle.clone(),
            key,
            peer,
            rest: Rest::default(),
            reader: None,
            writer: None,
        }
    }

    /// The peer at its other end.
    pub fn peer(&self) -> PeerId {
        self.peer
    }
}

impl Drop for ByteStream {
    fn drop(&mut self) {
        self.handle.withdraw(&[self.reader, self.writer], |driver| {
            driver.tasks.streams.close(&mut driver.engine, self.key);
            driver.tasks.rota.note_send();
        });
    }
}

impl fmt::Debug for ByteStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ByteStream").field(&self.peer).finish()
    }
}
