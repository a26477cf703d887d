//! A whole Weft provider, over plain IPv4 UDP, written with public API only.
//!
//! It claims no capabilities, so it may lose, double and reorder packets. Weft makes it reliable and
//! builds the rest of its API on top. `docs/providers.md` walks through this file.

use std::{
    collections::HashMap,
    net::{Ipv4Addr, SocketAddr, UdpSocket},
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
};

use slab::Slab;
use weft_core::{
    Blob, Capabilities, CompletionQueue, ConnId, Costs, Domain, Endpoint, Error, ErrorKind, Events,
    Info, Limits, Packet, Provider, Reach, Result, Route, Settings,
};

/// Starts each datagram and names its connection. It is random, so that neither a stranger's datagram
/// nor a late one for a closed connection is taken for a packet.
type Label = [u8; 16];
const LABEL: usize = size_of::<Label>();
/// What fits an Ethernet frame, and how many datagrams one poll reads.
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
            costs: Costs { latency_ns: 30_000, poll_ns: 200, eager_bytes: 16 << 10 },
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
        let failed = |cause| Error::os("opening a UDP socket", cause);
        let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).map_err(failed)?;
        socket.set_nonblocking(true).map_err(failed)?;
        Ok(Box::new(UdpEndpoint {
            port: socket.local_addr().map_err(failed)?.port(),
            socket,
            connections: Slab::new(),
            labels: HashMap::new(),
            outgoing: [0; DATAGRAM],
            incoming: vec![[0; DATAGRAM + 1]; BATCH],
        }))
    }
}

struct Connection {
    label: Label,
    /// The peer's address, and its label. The port and the label come with its blob.
    peer: SocketAddr,
    peer_label: Option<Label>,
}

/// One socket serves every connection.
struct UdpEndpoint {
    socket: UdpSocket,
    port: u16,
    connections: Slab<Connection>,
    labels: HashMap<Label, ConnId>,
    outgoing: [u8; DATAGRAM],
    /// A byte too long, so that a datagram that was cut short shows.
    incoming: Vec<[u8; DATAGRAM + 1]>,
}

// SAFETY: packets lie in `incoming`, which only the next poll writes. Nothing is ever pending.
unsafe impl CompletionQueue for UdpEndpoint {
    fn poll(&mut self, events: &mut Events) {
        for slot in &mut self.incoming {
            let Ok(len) = self.socket.recv(slot) else { return };
            if let Some((label, payload)) = slot[..len].split_first_chunk()
                && let Some(conn) = self.labels.get(label)
                && (LABEL + 1..=DATAGRAM).contains(&len)
            {
                events.packets.push(Packet::new(*conn, payload));
            }
        }
    }

    fn arm(&mut self) -> bool {
        // Nothing is held back or refused, and the socket is readable whenever there is news.
        true
    }

    fn wait_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

// SAFETY: it never takes a span.
unsafe impl Endpoint for UdpEndpoint {
    fn offer(&mut self, route: &Route) -> Result<(ConnId, Blob)> {
        let Some(&ip) = route.remote.iter().find(|ip| ip.is_ipv4()) else {
            return Err(Error::new(
                ErrorKind::Unreachable,
                "the peer has no IPv4 address; use tcp",
            ));
        };
        let mut label = Label::default();
        getrandom::fill(&mut label).map_err(|cause| Error::os("drawing a label", cause))?;
        let connection = Connection { label, peer: SocketAddr::new(ip, 0), peer_label: None };
        let conn = ConnId(self.connections.insert(connection) as u32);
        self.labels.insert(label, conn);
        let bytes = [&label[..], &self.port.to_le_bytes()].concat();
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
        let peer = self.connections[conn.index()].peer;
        let _ = self.socket.send_to(&self.outgoing[..LABEL + len], peer);
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        report("receive_buffer_bytes", size_of_val(&self.incoming[..]) as u64);
    }
}
