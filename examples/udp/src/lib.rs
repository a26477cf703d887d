//! A whole Weft provider, over plain IPv4 UDP, written with public API only.
//!
//! It claims no capabilities, so it may lose, double and reorder packets. Weft makes it reliable and
//! builds the rest of its API on top. `docs/providers.md` walks through this file.

use std::{
    collections::HashMap,
    io,
    net::{IpAddr, SocketAddr, UdpSocket},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use slab::Slab;
use weft_core::{
    Blob, Capabilities, CompletionQueue, ConnId, Costs, Domain, Endpoint, Error, ErrorKind, Events,
    Info, Limits, Packet, Provider, Reach, Result, Route, Settings, copied_in,
};

/// Starts each datagram and names its connection. It is random, so that neither a stranger's datagram
/// nor a late one for a closed connection is taken for a packet.
type Label = [u8; 16];
const LABEL: usize = size_of::<Label>();
/// What fits an Ethernet frame, and how many datagrams one poll reads from a socket.
const DATAGRAM: usize = 1472;
const BATCH: usize = 32;

/// The provider named `udp`.
///
/// ```
/// use weft_core::Provider;
/// assert!(weft_udp::Udp.open(&Default::default())?.info().capabilities.is_empty());
/// # Ok::<(), weft_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct Udp;

impl Provider for Udp {
    fn name(&self) -> &str {
        "udp"
    }

    fn open(&self, _: &Settings) -> Result<Arc<dyn Domain>> {
        Ok(Arc::new(UdpDomain(Info {
            reach: Reach::Network,
            capabilities: Capabilities::empty(),
            limits: Limits::packets(DATAGRAM - LABEL),
            costs: Costs {
                latency_ns: 30_000,
                poll_ns: 200,
                packet_bytes: copied_in(1000),
                eager_bytes: 16 << 10,
            },
            detail: String::new(),
        })))
    }
}

struct UdpDomain(Info);

impl Domain for UdpDomain {
    fn info(&self) -> &Info {
        &self.0
    }

    fn endpoint(&self) -> Result<Box<dyn Endpoint>> {
        let epoll = epoll::create(CreateFlags::CLOEXEC);
        Ok(Box::new(UdpEndpoint {
            epoll: epoll.map_err(|cause| Error::os("creating an epoll set", cause))?,
            sockets: Vec::new(),
            connections: Slab::new(),
            labels: HashMap::new(),
            outgoing: [0; DATAGRAM],
        }))
    }
}

/// Serves every peer that knows us by its address.
struct Socket {
    udp: UdpSocket,
    address: SocketAddr,
    /// A byte too long, so that a datagram that was cut short shows.
    incoming: Vec<[u8; DATAGRAM + 1]>,
}

struct Connection {
    socket: usize,
    label: Label,
    /// The peer's address, and its label. The port and the label come with its blob.
    peer: SocketAddr,
    peer_label: Option<Label>,
}

struct UdpEndpoint {
    epoll: OwnedFd,
    sockets: Vec<Socket>,
    connections: Slab<Connection>,
    labels: HashMap<Label, ConnId>,
    outgoing: [u8; DATAGRAM],
}

impl UdpEndpoint {
    /// The socket at `ip`. Binding only where a route leads is what honours `FABRIC_BIND`.
    fn socket_at(&mut self, ip: IpAddr) -> io::Result<usize> {
        if let Some(at) = self.sockets.iter().position(|socket| socket.address.ip() == ip) {
            return Ok(at);
        }
        let udp = UdpSocket::bind((ip, 0))?;
        udp.set_nonblocking(true)?;
        epoll::add(&self.epoll, &udp, EventData::new_u64(0), EventFlags::IN)?;
        let (address, incoming) = (udp.local_addr()?, vec![[0; DATAGRAM + 1]; BATCH]);
        self.sockets.push(Socket { udp, address, incoming });
        Ok(self.sockets.len() - 1)
    }
}

// SAFETY: packets lie in `incoming`, which only the next poll writes. Nothing is ever pending.
unsafe impl CompletionQueue for UdpEndpoint {
    fn poll(&mut self, events: &mut Events) {
        for socket in &mut self.sockets {
            for slot in &mut socket.incoming {
                let Ok(len) = socket.udp.recv(slot) else { break };
                if let Some((label, payload)) = slot[..len].split_first_chunk()
                    && let Some(conn) = self.labels.get(label)
                    && (LABEL + 1..=DATAGRAM).contains(&len)
                {
                    events.packets.push(Packet::new(*conn, payload));
                }
            }
        }
    }

    fn arm(&mut self) -> bool {
        // Nothing is held back or refused, and the set is readable whenever there is news.
        true
    }

    fn wait_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

// SAFETY: it never takes a span.
unsafe impl Endpoint for UdpEndpoint {
    fn offer(&mut self, route: &Route) -> Result<(ConnId, Blob)> {
        let ipv4 = |ips: &[IpAddr]| ips.iter().copied().find(IpAddr::is_ipv4);
        let Some((local, remote)) = ipv4(&route.local).zip(ipv4(&route.remote)) else {
            return Err(Error::new(ErrorKind::Unreachable, "an end has no IPv4 address; use tcp"));
        };
        let failed = |cause| Error::os(format!("opening a UDP socket at {local}"), cause);
        let socket = self.socket_at(local).map_err(failed)?;
        let mut label = Label::default();
        getrandom::fill(&mut label).map_err(|cause| Error::os("drawing a label", cause))?;
        let peer = SocketAddr::new(remote, 0);
        let connection = Connection { socket, label, peer, peer_label: None };
        let conn = ConnId(self.connections.insert(connection) as u32);
        self.labels.insert(label, conn);
        let bytes = [&label[..], &self.sockets[socket].address.port().to_le_bytes()].concat();
        Ok((conn, Blob { bytes, descriptors: Vec::new() }))
    }

    fn connect(&mut self, conn: ConnId, blob: Blob) -> Result<()> {
        let Some((label, &[low, high])) = blob.bytes.split_first_chunk() else {
            return Err(Error::new(ErrorKind::Protocol, "the peer's blob is not a UDP endpoint's"));
        };
        let connection = &mut self.connections[conn.index()];
        connection.peer.set_port(u16::from_le_bytes([low, high]));
        connection.peer_label = Some(*label);
        Ok(())
    }

    fn close(&mut self, conn: ConnId) {
        self.labels.remove(&self.connections.remove(conn.index()).label);
    }

    fn reserve(&mut self, conn: ConnId, len: usize) -> Option<&mut [u8]> {
        let (label, payload) = self.outgoing.split_first_chunk_mut()?;
        *label = self.connections[conn.index()].peer_label?;
        Some(&mut payload[..len])
    }

    fn commit(&mut self, conn: ConnId, len: usize) {
        // A full socket is one more way to lose a packet, and Weft sends it again.
        let Connection { socket, peer, .. } = self.connections[conn.index()];
        let _ = self.sockets[socket].udp.send_to(&self.outgoing[..LABEL + len], peer);
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        report("receive_buffer_bytes", (self.sockets.len() * BATCH * (DATAGRAM + 1)) as u64);
    }
}
