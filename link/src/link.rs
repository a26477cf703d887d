//! A link: the ordered messages between two endpoints, over one socket after another.
//!
//! A Unix socket ends only with its process. Over TCP, messages are kept until the peer acknowledges
//! them, and those that a reset may have lost are sent again on the next connection.

use std::{
    collections::VecDeque,
    mem,
    net::{IpAddr, Ipv4Addr},
    time::Duration,
};

use rustix::io::Errno;
use weft_core::{Blob, Error, ErrorKind, Reach, Route};

use crate::{
    Address, DialId, EndpointId, Event, LinkId, Links,
    dial::{Dial, Goal, Purpose, exited, vanished},
    lifeline::Lifeline,
    links::{Role, SocketId, Timer},
    proof::random,
    socket::{Place, Socket, silence_limit},
    stream::End,
    way_back::WayBack,
    wire::{Frame, Greeting, MAX_DESCRIPTORS, MAX_MESSAGE, MAX_SMALL},
};

/// The most unacknowledged bytes over TCP, unless they are one message. They fit the receive buffer
/// of a stopped peer, whose closed window our kernel would take for a vanished host.
const WINDOW: usize = 16 << 10;
/// How often the kernel is asked whether a write has been acknowledged.
const RECHECK: Duration = Duration::from_millis(250);

/// The links with one endpoint.
pub(crate) struct Peer {
    pub current: LinkId,
    /// Was asked for while `current` is closing, and is dialled when that is gone.
    next: Option<LinkId>,
}

pub(crate) struct Link {
    pub address: Address,
    pub endpoint: EndpointId,
    pub generation: u64,
    /// `None` until the link is up.
    pub reach: Option<Reach>,
    /// Of the last greeting that was taken from the peer.
    pub peer_serial: u64,
    /// Where to dial before the advertised addresses.
    pub way: Option<Place>,
    /// Dials by name that wait for the link to come up.
    pub named: Vec<DialId>,
    pub received: u64,
    pub lifeline: Lifeline,
    pub way_back: WayBack,
    pub carrier: Option<SocketId>,
    closing: bool,
    owes_ack: bool,
    outbox: Outbox,
}

/// Encoded frames that the peer is not known to have.
#[derive(Default)]
struct Outbox {
    frames: VecDeque<Blob>,
    acknowledged: u64,
    /// How many of `frames`, and how many bytes, went to the present carrier.
    written: usize,
    written_bytes: usize,
}

impl Outbox {
    /// False if the peer cannot have received that many.
    fn acknowledge(&mut self, received: u64) -> bool {
        let count = received.checked_sub(self.acknowledged);
        let Some(count) = count.filter(|&count| count <= self.written as u64) else { return false };
        let frames = self.frames.drain(..count as usize);
        self.written_bytes -= frames.map(|frame| frame.bytes.len()).sum::<usize>();
        self.written -= count as usize;
        self.acknowledged = received;
        true
    }

    /// The next frame to write, if the window allows. A copy stays for replay.
    fn next_in_window(&mut self) -> Option<Vec<u8>> {
        let bytes = &self.frames.get(self.written)?.bytes;
        (self.written == 0 || self.written_bytes + bytes.len() <= WINDOW).then(|| {
            self.written += 1;
            self.written_bytes += bytes.len();
            bytes.clone()
        })
    }
}

impl Links {
    /// The open link to `address`, or a new one that is not yet being dialled.
    pub(crate) fn link_to(&mut self, address: &Address) -> LinkId {
        let endpoint = address.endpoint();
        let id = LinkId(self.next_serial());
        let peer = self.peers.entry(endpoint).or_insert(Peer { current: id, next: None });
        let mut way = None;
        if let Some(current) = self.links.get(&peer.current) {
            let open = if current.closing { *peer.next.get_or_insert(id) } else { peer.current };
            if open != id {
                return open;
            }
            way = current.way.clone();
        }
        let link = Link {
            address: *address,
            endpoint,
            generation: u64::from_le_bytes(random()),
            reach: None,
            peer_serial: 0,
            way,
            named: Vec::new(),
            received: 0,
            lifeline: Lifeline::Absent,
            way_back: WayBack::Untried,
            carrier: None,
            closing: false,
            owes_ack: false,
            outbox: Outbox::default(),
        };
        self.links.insert(id, link);
        id
    }

    /// True if the link is not up, and no older one is in its way.
    pub(crate) fn may_dial(&self, id: LinkId) -> bool {
        self.links.get(&id).is_some_and(|link| {
            link.reach.is_none()
                && link.endpoint != self.id
                && self.peers[&link.endpoint].current == id
        })
    }

    pub(crate) fn start_link(&mut self, id: LinkId) {
        if self.links[&id].endpoint == self.id {
            self.end_link(id, Error::new(ErrorKind::Invalid, "an endpoint cannot dial itself"));
        } else if self.may_dial(id) && !self.dials.contains_key(&Goal::Link(id)) {
            self.dial_link(id, Purpose::First);
        }
    }

    fn dial_link(&mut self, id: LinkId, purpose: Purpose) {
        let Link { address, endpoint, way, .. } = &self.links[&id];
        let places = if address.host() == self.address.host() {
            vec![Place::Abstract(*endpoint)]
        } else {
            let ips = address.ips().filter(|_| address.port() != 0);
            let advertised = ips.map(|ip| Place::Tcp((ip, address.port()).into()));
            way.iter().cloned().chain(advertised).collect()
        };
        self.dials.insert(Goal::Link(id), Dial::new(purpose, places, self.now));
        self.drive(Goal::Link(id));
    }

    /// Makes `connection`, on which both ends have proved themselves, carry the link.
    pub(crate) fn attach(&mut self, id: LinkId, connection: SocketId, theirs: &Greeting) {
        let dial = self.end_dial(Goal::Link(id), Some(connection));
        let dialled = dial.and_then(|dial| dial.place_of(connection).cloned());
        self.forget_caller(connection);
        self.set_role(connection, Role::Carrier(id));
        if dialled.is_some() {
            self.set_way_back(id, WayBack::Open);
        }

        let link = self.links.get_mut(&id).expect("the caller chose a live link");
        let socket = &self.connections[&connection].stream.socket;
        link.way = dialled.or(link.way.take());
        let one_way = theirs.one_way && socket.tcp;
        link.generation = theirs.generation;
        link.peer_serial = theirs.serial;
        if link.reach.is_none() {
            let route = route(&self.address, self.options.bind, theirs, socket);
            link.reach = Some(route.reach);
            self.events.push(Event::Up { link: id, address: theirs.address, route });
            let named = link.named.drain(..).map(|dial| Event::Named { dial, result: Ok(id) });
            self.events.extend(named);
        } else {
            tracing::info!(peer = %link.endpoint, "the control connection was restored");
        }
        // Descriptors may have been queued before the reach was known.
        let stranded = link.reach == Some(Reach::Network)
            && link.outbox.frames.iter().any(|frame| !frame.descriptors.is_empty());
        if stranded {
            link.outbox.frames.clear();
        }
        let consistent = link.outbox.acknowledge(theirs.received);
        (link.outbox.written, link.outbox.written_bytes) = (0, 0);
        if let Some(old) = link.carrier.replace(connection) {
            self.remove_connection(old);
        }
        if one_way {
            self.become_one_way(id, connection);
        }
        if !consistent {
            self.malformed(id);
        } else if stranded {
            self.fail_link(id, unsendable());
        } else {
            self.pump(id);
        }
    }

    pub(crate) fn send_message(&mut self, id: LinkId, blob: Blob) {
        let Some(link) = self.links.get_mut(&id).filter(|link| !link.closing) else { return };
        let count = blob.descriptors.len();
        if blob.bytes.len() > MAX_MESSAGE
            || count > MAX_DESCRIPTORS
            || count > 0 && link.reach == Some(Reach::Network)
        {
            return self.fail_link(id, unsendable());
        }
        let bytes = Frame::Message { descriptors: count as u8, bytes: &blob.bytes }.encode();
        link.outbox.frames.push_back(Blob { bytes, descriptors: blob.descriptors });
        self.pump(id);
    }

    /// Hands the carrier what it may have of the outbox.
    fn pump(&mut self, id: LinkId) {
        let Some(link) = self.links.get_mut(&id) else { return };
        let Some(carrier) = link.carrier else { return };
        let stream = &mut self.connections.get_mut(&carrier).expect("a carrier is open").stream;
        if stream.socket.tcp {
            while let Some(bytes) = link.outbox.next_in_window() {
                stream.push(bytes, Vec::new());
            }
            self.timers.set(Timer::Silence(carrier), self.now);
        } else {
            for frame in link.outbox.frames.drain(..) {
                stream.push(frame.bytes, frame.descriptors);
            }
        }
        self.flush(carrier);
    }

    /// A write restarts the kernel's count of a host's silence, so we keep our own until it is
    /// acknowledged.
    pub(crate) fn check_silence(&mut self, carrier: SocketId) {
        let Some(silence) = self.connections[&carrier].stream.socket.silence() else { return };
        // Keepalives come no more often than once a second.
        let limit = silence_limit(self.options.peer_timeout).max(Duration::from_secs(2));
        if silence < limit {
            self.timers.set(Timer::Silence(carrier), self.now + (limit - silence).min(RECHECK));
        } else {
            self.ended(carrier, End::Failed(Errno::TIMEDOUT));
        }
    }

    pub(crate) fn hear_peer(&mut self, carrier: SocketId, id: LinkId, frame: Frame<'_>) {
        let link = self.links.get_mut(&id).expect("a carrier has a link");
        let stream = &mut self.connections.get_mut(&carrier).expect("it was just read").stream;
        match frame {
            Frame::Message { descriptors, bytes } => {
                let count = usize::from(descriptors);
                let arrived = count.min(stream.descriptors.len());
                let descriptors = stream.descriptors.drain(..arrived).collect();
                link.received += 1;
                link.owes_ack = stream.socket.tcp;
                if link.closing {
                    // Nobody wants it any more.
                } else if count > 0 && link.reach == Some(Reach::Network) {
                    self.malformed(id);
                } else if arrived == count {
                    let blob = Blob { bytes: bytes.into(), descriptors };
                    self.events.push(Event::Message { link: id, blob });
                } else if stream.lost_descriptors {
                    self.fail_link(id, Error::os("receiving descriptors", Errno::MFILE));
                } else {
                    self.malformed(id);
                }
            }
            Frame::Ack(received) if link.outbox.acknowledge(received) => self.pump(id),
            Frame::OneWay if stream.socket.tcp => self.become_one_way(id, carrier),
            Frame::Close(reason) => {
                if !link.closing {
                    link.carrier = None;
                    let stream = self.remove_connection(carrier);
                    self.farewells.extend(stream);
                }
                self.end_link(id, closed_by_peer(reason));
            }
            _ => self.malformed(id),
        }
    }

    pub(crate) fn acknowledge(&mut self, carrier: SocketId, id: LinkId) {
        let link = self.links.get_mut(&id).expect("a carrier has a link");
        // A peer that does not read gets no pile of acknowledgements: the next one covers these.
        if self.connections[&carrier].stream.is_flushed() && mem::take(&mut link.owes_ack) {
            let received = link.received;
            self.write(carrier, Frame::Ack(received));
            self.timers.set(Timer::Silence(carrier), self.now);
        }
    }

    pub(crate) fn carrier_ended(&mut self, id: LinkId, end: End) {
        let link = self.links.get_mut(&id).expect("a carrier has a link");
        let (known, peer) = (link.way_back == WayBack::Open, link.endpoint);
        let stream = link.carrier.take().and_then(|carrier| self.remove_connection(carrier));
        match (stream.is_some_and(|stream| stream.socket.tcp), end) {
            (false, _) => self.end_link(id, exited()),
            (true, End::Failed(_)) => self.end_link(id, vanished(self.options.peer_timeout)),
            (true, _) => {
                tracing::debug!(%peer, ?end, "the control connection ended; dialling again");
                self.dial_link(id, Purpose::Again { known, closed: end == End::Closed });
            }
        }
    }

    pub(crate) fn close_link(&mut self, id: LinkId, reason: &str) {
        let Some(link) = self.links.get_mut(&id).filter(|link| !link.closing) else { return };
        link.closing = true;
        if link.reach.is_none() {
            return self.end_link(id, Error::new(ErrorKind::Closed, "the link was closed"));
        }
        let bytes = Frame::Close(&reason.as_bytes()[..reason.len().min(MAX_SMALL)]).encode();
        link.outbox.frames.push_back(Blob { bytes, descriptors: Vec::new() });
        self.pump(id);
    }

    /// Takes a link down for a fault at this end, and tells the peer.
    fn fail_link(&mut self, id: LinkId, error: Error) {
        self.events.push(Event::Down { link: id, error: error.clone() });
        self.close_link(id, &error.to_string());
    }

    pub(crate) fn malformed(&mut self, id: LinkId) {
        let error = Error::new(ErrorKind::Protocol, "the peer sent a malformed control frame");
        self.end_link(id, error);
    }

    /// Reports the link's last events, and forgets it.
    pub(crate) fn end_link(&mut self, id: LinkId, error: Error) {
        self.end_dial(Goal::Link(id), None);
        self.set_way_back(id, WayBack::Blocked);
        let Some(link) = self.links.remove(&id) else { return };
        self.timers.cancel(Timer::Lifeline(id));
        for connection in link.carrier.into_iter().chain(link.lifeline.socket()) {
            self.remove_connection(connection);
        }
        let named =
            link.named.iter().map(|&dial| Event::Named { dial, result: Err(error.clone()) });
        self.events.extend(named);
        if !link.closing {
            self.events.push(Event::Down { link: id, error });
        }
        self.events.push(Event::Gone { link: id });

        let peer = self.peers.get_mut(&link.endpoint).expect("every link has a peer");
        match (peer.current == id, peer.next.take()) {
            (true, Some(next)) => {
                peer.current = next;
                self.start_link(next);
            }
            (true, None) => drop(self.peers.remove(&link.endpoint)),
            (false, _) => {}
        }
    }
}

fn route(ours: &Address, bind: Option<IpAddr>, theirs: &Greeting, socket: &Socket) -> Route {
    let ips = |in_use: Option<IpAddr>, address: &Address, only: Option<IpAddr>| match only {
        _ if ours.host() == theirs.address.host() => vec![Ipv4Addr::LOCALHOST.into()],
        // A dial may have left by another interface, on which no provider is to listen.
        Some(ip) if !ip.is_unspecified() => vec![ip],
        _ => in_use.into_iter().chain(address.ips().filter(|&ip| Some(ip) != in_use)).collect(),
    };
    Route {
        // User namespaces can make the two ends see it differently. The warier view holds.
        reach: socket.reach().max(theirs.reach),
        leads: ours.endpoint() < theirs.address.endpoint(),
        local: ips(socket.local_address().map(|local| local.ip().to_canonical()), ours, bind),
        remote: ips(socket.peer_ip(), &theirs.address, None),
    }
}

fn unsendable() -> Error {
    let message = format!(
        "a control message is past the limits: {MAX_MESSAGE} bytes, and {MAX_DESCRIPTORS} \
         descriptors to the same user on the same host, none to anyone else"
    );
    Error::new(ErrorKind::Invalid, message)
}

fn closed_by_peer(reason: &[u8]) -> Error {
    let mut message = String::from("the peer closed the link");
    if !reason.is_empty() {
        message.push_str(": ");
    }
    for c in String::from_utf8_lossy(reason).chars() {
        if c.is_control() { message.extend(c.escape_default()) } else { message.push(c) }
    }
    Error::new(ErrorKind::PeerLost, message)
}
