//! A key-value server whose 1,000 clients come and go. Small values travel in messages. A large one
//! is exposed, and its readers fetch it themselves, with no work by the server's code.
//!
//! `cargo run --release -p weft-fabric --features tokio --example kv`

mod support;

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use futures_util::{StreamExt, TryStreamExt, stream};
use support::{Peer, Result};
use weft::{
    Address, Bytes, Envelope, Fabric, PeerEvent, PeerId, RemoteKey, Rights, Selector, Tag,
    asynchronous::Handle,
};

const CLIENTS: u64 = 1000;
const AT_ONCE: usize = 32;
const SMALL: usize = 4096;

// Requests, whose key is the tag's data. `CENSUS` asks how many clients are connected and have been.
const PUT: u64 = 1;
const GET: u64 = 2;
const DELETE: u64 = 3;
const CENSUS: u64 = 4;
// Answers. `REMOTE` has a remote key as its data, and the length as its bytes.
const DONE: u64 = 10;
const MISSING: u64 = 11;
const VALUE: u64 = 12;
const REMOTE: u64 = 13;

#[tokio::main]
async fn main() -> Result {
    let fabric = Fabric::new()?;
    if support::is_peer() {
        return Server::new(Handle::new(fabric.endpoint()?)).run().await;
    }
    let server = Peer::start()?;
    let (address, start) = (server.address.parse()?, Instant::now());
    let visits =
        stream::iter(0..CLIENTS).map(|id| tokio::spawn(visit(fabric.clone(), address, id)));
    visits.buffer_unordered(AT_ONCE).err_into().try_for_each(async |visit| visit).await?;

    let last = Client::connect(&fabric, &address).await?;
    let census = async {
        while last.call(CENSUS, 0, Vec::new()).await?.1 != format!("1 of {}", CLIENTS + 1) {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Result::Ok(())
    };
    tokio::time::timeout(Duration::from_secs(30), census).await??;
    println!(
        "{CLIENTS} clients came and went in {:.2?}, and every value was right",
        start.elapsed()
    );
    Ok(())
}

enum Value {
    Small(Bytes),
    Exposed(RemoteKey, usize),
}

struct Server {
    handle: Handle,
    values: HashMap<u64, Value>,
    connected: HashSet<PeerId>,
    seen: u64,
}

impl Server {
    fn new(handle: Handle) -> Self {
        Self { handle, values: HashMap::new(), connected: HashSet::new(), seen: 0 }
    }

    async fn run(mut self) -> Result {
        let (mut requests, mut events) =
            (self.handle.incoming(Selector::ANY), self.handle.events());
        support::announce(self.handle.address());
        loop {
            tokio::select! {
                Some(event) = events.next() => match event {
                    PeerEvent::Joined(peer) => self.seen += u64::from(self.connected.insert(peer)),
                    PeerEvent::Left(peer, _) => drop(self.connected.remove(&peer)),
                },
                // An error is a client that died in the middle of a request.
                Some(request) = requests.next() => if let Ok((envelope, bytes)) = request {
                    let (tag, answer) = self.answer(envelope, bytes)?;
                    // In a task, so that a client which takes no answers holds up nobody else.
                    let handle = self.handle.clone();
                    tokio::spawn(async move { handle.send(envelope.peer, tag, answer).await });
                },
            }
        }
    }

    fn answer(&mut self, request: Envelope, bytes: Bytes) -> Result<(Tag, Bytes)> {
        let key = request.data.unwrap_or_default();
        let old = match request.tag {
            PUT if bytes.len() <= SMALL => self.values.insert(key, Value::Small(bytes)),
            PUT => {
                let len = bytes.len();
                let remote = self.handle.expose(bytes, Rights::READ).map_err(|(error, _)| error)?;
                self.values.insert(key, Value::Exposed(remote, len))
            }
            DELETE => self.values.remove(&key),
            CENSUS => {
                let census = format!("{} of {}", self.connected.len(), self.seen);
                return Ok((VALUE.into(), census.into()));
            }
            _ => {
                return Ok(match self.values.get(&key) {
                    None => (MISSING.into(), Bytes::new()),
                    Some(Value::Small(bytes)) => (VALUE.into(), bytes.clone()),
                    Some(Value::Exposed(remote, len)) => {
                        (Tag::new(REMOTE).with_data(remote.to_bits()), len.to_string().into())
                    }
                });
            }
        };
        if let Some(Value::Exposed(remote, _)) = old {
            let handle = self.handle.clone();
            tokio::spawn(async move { handle.revoke(remote).await });
        }
        Ok((DONE.into(), Bytes::new()))
    }
}

struct Client {
    handle: Handle,
    server: PeerId,
}

impl Client {
    async fn connect(fabric: &Fabric, address: &Address) -> Result<Self> {
        let handle = Handle::new(fabric.endpoint()?);
        Ok(Self { server: handle.connect(address).await?, handle })
    }

    async fn call(&self, request: u64, key: u64, bytes: Vec<u8>) -> Result<(Envelope, Bytes)> {
        self.handle.send(self.server, Tag::new(request).with_data(key), bytes).await?;
        Ok(self.handle.recv_bytes(Selector::ANY.from(self.server)).await?)
    }

    async fn get(&self, key: u64) -> Result<Option<Vec<u8>>> {
        match self.call(GET, key, Vec::new()).await? {
            (Envelope { tag: VALUE, .. }, bytes) => Ok(Some(bytes.into())),
            (Envelope { tag: REMOTE, data: Some(remote), .. }, len) => {
                let (remote, room) =
                    (RemoteKey::from_bits(remote), vec![0; str::from_utf8(&len)?.parse()?]);
                Ok(Some(self.handle.read(self.server, remote, 0, room).await?.into_vec()))
            }
            _ => Ok(None),
        }
    }
}

/// One client's life: it has an endpoint of its own, and leaves by dropping that.
async fn visit(fabric: Fabric, address: Address, id: u64) -> Result {
    let client = Client::connect(&fabric, &address).await?;
    for (key, len) in [(2 * id, 100), (2 * id + 1, 256 << 10)] {
        let mut value = vec![0; len];
        fastrand::Rng::with_seed(key).fill(&mut value);
        client.call(PUT, key, value.clone()).await?;
        assert!(client.get(key).await? == Some(value));
        client.call(DELETE, key, Vec::new()).await?;
        assert!(client.get(key).await?.is_none());
    }
    Ok(client.handle.flush_all().await?)
}
