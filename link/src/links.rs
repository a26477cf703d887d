//! The public face, and the loop that hands each ready socket and timer to its owner.

use std::{
    collections::HashMap,
    mem::{self, MaybeUninit},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    os::fd::{AsFd, BorrowedFd},
    time::{Duration, Instant},
};

use rustix::event::{
    Timespec,
    epoll::{self, EventData, EventFlags},
};
use weft_core::{Blob, Error, ErrorKind, Result};

use crate::{
    Address, DialId, EndpointId, Event, LinkId, Name, Options,
    accept::{Caller, Door},
    dial::{Dial, Failure, Goal},
    fork::PrivateFd,
    handshake::Attempt,
    host::{self, HostId},
    link::{Link, Peer},
    proof::random,
    socket::{Place, Socket},
    stream::{End, Flushed, Stream},
    timers::Timers,
    way_back::WayBack,
    wire::{Frame, Malformed},
};

/// Bounds the work of one poll, in batches of ready sockets.
const ROUNDS: usize = 64;
/// The wait before asking the kernel again for something that it had no room for.
pub(crate) const PAUSE: Duration = Duration::from_millis(20);

/// A connection or a listener, and its epoll token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct SocketId(pub u64);

pub(crate) struct Connection {
    pub stream: Stream,
    pub role: Role,
    awaits_room: bool,
}

#[derive(Clone, Copy)]
pub(crate) enum Role {
    /// Accepted, and not yet proved.
    Caller(Caller),
    /// Dialled, and not yet proved.
    Attempt(Attempt),
    Carrier(LinkId),
    Lifeline(LinkId),
    /// Dialled only to see whether that works.
    WayBack(LinkId),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Timer {
    Dial(Goal),
    /// A caller has had its time to prove itself.
    Caller(SocketId),
    /// A listener's pause is over.
    Listen(SocketId),
    /// A stalled write may work now.
    Flush(SocketId),
    /// What was written should have been acknowledged by the other host.
    Silence(SocketId),
    /// A lifeline that has ended is to be replaced.
    Lifeline(LinkId),
    /// The peer's host should have accepted our connection by now.
    WayBack(LinkId),
}

/// The control connections of one endpoint. No call waits for a peer.
///
/// Call [`poll`](Self::poll) when [`wait_fd`](Self::wait_fd) is readable or the
/// [`deadline`](Self::deadline) has come. Any other call may bring the deadline forward.
/// In a forked child it has no sockets and reports nothing.
///
/// ```
/// use std::time::Instant;
/// use weft_link::{Event, Links, Options};
///
/// let (mut a, mut b) = (Links::open(Options::default())?, Links::open(Options::default())?);
/// let link = a.dial(&b.address(), Instant::now());
/// a.send(link, weft_core::Blob { bytes: b"hello".into(), descriptors: Vec::new() });
/// let mut events = Vec::new();
/// while events.len() < 2 {
///     a.poll(Instant::now(), &mut Vec::new());
///     b.poll(Instant::now(), &mut events);
/// }
/// assert!(matches!(&events[1], Event::Message { blob, .. } if blob.bytes == b"hello"));
/// # Ok::<(), weft_core::Error>(())
/// ```
pub struct Links {
    /// Dropped before the connections, so that a peer that sees one close finds no listener.
    pub(crate) door: Door,
    pub(crate) options: Options,
    pub(crate) address: Address,
    pub(crate) id: EndpointId,
    pub(crate) epoll: PrivateFd,
    pub(crate) connections: HashMap<SocketId, Connection>,
    pub(crate) links: HashMap<LinkId, Link>,
    pub(crate) peers: HashMap<EndpointId, Peer>,
    pub(crate) dials: HashMap<Goal, Dial>,
    pub(crate) timers: Timers<Timer>,
    pub(crate) events: Vec<Event>,
    /// Of links that the peer closed. They are answered once our owner has seen the `Down`.
    pub(crate) farewells: Vec<Stream>,
    /// The latest time that we were told.
    pub(crate) now: Instant,
    serial: u64,
}

impl Links {
    /// Makes a new address, and listens for those who know it.
    pub fn open(options: Options) -> Result<Self> {
        Self::open_on(HostId::here()?, options)
    }

    pub(crate) fn open_on(host: HostId, mut options: Options) -> Result<Self> {
        if options.advertise.len() > 2 || options.advertise.iter().any(IpAddr::is_unspecified) {
            let message = format!(
                "cannot advertise {:?}; give one or two IP addresses that peers can dial",
                options.advertise
            );
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        options.auth_key.take_if(|key| key.is_empty());
        // The most that the kernel takes. It also keeps sums of times from overflowing.
        options.peer_timeout = options.peer_timeout.min(Duration::from_millis(i32::MAX as u64));
        let epoll = PrivateFd::open(|| epoll::create(epoll::CreateFlags::CLOEXEC))
            .map_err(|errno| Error::os("creating the wait descriptor", errno))?;

        let tcp = options.network.then(|| listen_for_peers(&options)).transpose()?;
        let bound = tcp.as_ref().and_then(Socket::local_address);
        let ips = match bound {
            _ if !options.advertise.is_empty() => options.advertise.clone(),
            Some(bound) if bound.ip().is_unspecified() => host::best_ips(bound.is_ipv6())?,
            Some(bound) => vec![bound.ip()],
            None => Vec::new(),
        };
        let address = Address::new(host, random(), bound.map_or(0, |bound| bound.port()), &ips);
        let id = address.endpoint();
        let unix = Socket::listen(&Place::Abstract(id), options.peer_timeout)
            .map_err(|errno| Error::os("listening for peers on this host", errno))?;

        let mut links = Self {
            door: Door::new()?,
            options,
            address,
            id,
            epoll,
            connections: HashMap::new(),
            links: HashMap::new(),
            peers: HashMap::new(),
            dials: HashMap::new(),
            timers: Timers::new(),
            events: Vec::new(),
            farewells: Vec::new(),
            now: Instant::now(),
            serial: 0,
        };
        for socket in tcp.into_iter().chain([unix]) {
            links.add_listener(socket, false, None)?;
        }
        Ok(links)
    }

    /// What peers need in order to dial this endpoint.
    pub fn address(&self) -> Address {
        self.address
    }

    /// Also admits those who connect to `name` and know the auth key. Returns the name as bound.
    /// A host name is resolved here, which may block.
    pub fn listen(&mut self, name: &Name) -> Result<Name> {
        self.listen_at(name).map_err(|error| error.context(format_args!("listening at {name}")))
    }

    /// The link to `address`, which is dialled unless there is one. A failure comes as
    /// [`Event::Down`], as does dialling this endpoint's own address.
    pub fn dial(&mut self, address: &Address, now: Instant) -> LinkId {
        self.now = now;
        let link = self.link_to(address);
        self.start_link(link);
        link
    }

    /// Dials whoever listens at `name`. One [`Event::Named`] follows.
    /// A host name is resolved on a short-lived thread.
    pub fn dial_name(&mut self, name: &Name, now: Instant) -> DialId {
        self.now = now;
        let dial = DialId(self.next_serial());
        self.look_up(dial, name);
        dial
    }

    /// Sends `blob` once the link is up, or drops it if the link has ended. More than 32 KiB or eight
    /// descriptors, or any descriptor to a peer beyond this host, takes the link down.
    pub fn send(&mut self, link: LinkId, blob: Blob) {
        if !self.epoll.is_inherited() {
            self.send_message(link, blob);
        }
    }

    /// Ends `link` after what was sent on it, telling the peer `reason`.
    /// Only [`Event::Gone`] follows.
    pub fn close(&mut self, link: LinkId, reason: &str) {
        if !self.epoll.is_inherited() {
            self.close_link(link, reason);
        }
    }

    /// Does what is due, and appends what happened to `events`.
    pub fn poll(&mut self, now: Instant, events: &mut Vec<Event>) {
        if self.epoll.is_inherited() {
            return;
        }
        self.now = now;
        for mut stream in mem::take(&mut self.farewells) {
            stream.push(Frame::Close(&[]).encode(), Vec::new());
            stream.flush();
        }
        // Sockets come first: an answer that has arrived beats its time-out.
        for _ in 0..ROUNDS {
            if !self.serve_sockets() {
                break;
            }
        }
        while let Some((due, timer)) = self.timers.pop(now) {
            match timer {
                Timer::Dial(goal) => self.dial_timer(goal, now - due),
                Timer::Caller(id) => self.turn_away(id),
                Timer::Listen(id) => self.resume_listener(id),
                Timer::Flush(id) => self.flush(id),
                Timer::Silence(id) => self.check_silence(id),
                Timer::Lifeline(link) => self.offer_lifeline(link),
                Timer::WayBack(link) => self.way_back_is_blocked(link),
            }
        }
        events.append(&mut self.events);
    }

    /// When to poll even if [`wait_fd`](Self::wait_fd) stays quiet. It may be in the past.
    pub fn deadline(&self) -> Option<Instant> {
        if self.epoll.is_inherited() {
            None
        } else if self.events.is_empty() && self.farewells.is_empty() {
            self.timers.next()
        } else {
            Some(self.now)
        }
    }

    /// Readable while a poll has sockets to serve.
    pub fn wait_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    pub(crate) fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    /// Serves one batch of ready sockets. False if there was none.
    fn serve_sockets(&mut self) -> bool {
        let mut room = [MaybeUninit::uninit(); 128];
        let Ok((ready, _)) = epoll::wait(&self.epoll, &mut room, Some(&Timespec::default())) else {
            return false;
        };
        for &mut epoll::Event { flags, data, .. } in &mut *ready {
            let id = SocketId(data.u64());
            if !self.connections.contains_key(&id) {
                self.accept(id);
                continue;
            }
            if flags.contains(EventFlags::OUT) {
                self.flush(id);
            }
            if flags != EventFlags::OUT {
                self.read(id);
            }
        }
        !ready.is_empty()
    }

    pub(crate) fn watch(&mut self, socket: &Socket) -> rustix::io::Result<SocketId> {
        let id = self.next_serial();
        epoll::add(&self.epoll, socket, EventData::new_u64(id), EventFlags::IN)?;
        Ok(SocketId(id))
    }

    pub(crate) fn add_connection(
        &mut self,
        socket: Socket,
        role: Role,
    ) -> rustix::io::Result<SocketId> {
        let id = self.watch(&socket)?;
        let stream = Stream::new(socket);
        self.connections.insert(id, Connection { stream, role, awaits_room: false });
        Ok(id)
    }

    /// Forgets a connection. Dropping the result closes it.
    pub(crate) fn remove_connection(&mut self, id: SocketId) -> Option<Stream> {
        self.forget_caller(id);
        self.timers.cancel(Timer::Flush(id));
        self.timers.cancel(Timer::Silence(id));
        let stream = self.connections.remove(&id)?.stream;
        // Closing would not do this while a child that is about to exec holds a copy.
        let _ = epoll::delete(&self.epoll, &stream.socket);
        Some(stream)
    }

    pub(crate) fn set_role(&mut self, id: SocketId, role: Role) {
        if let Some(connection) = self.connections.get_mut(&id) {
            connection.role = role;
        }
    }

    pub(crate) fn write(&mut self, id: SocketId, frame: Frame<'_>) {
        if let Some(connection) = self.connections.get_mut(&id) {
            connection.stream.push(frame.encode(), Vec::new());
            self.flush(id);
        }
    }

    pub(crate) fn flush(&mut self, id: SocketId) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        let flushed = connection.stream.flush();
        if let (Role::WayBack(link), true) = (connection.role, connection.stream.connected) {
            return self.set_way_back(link, WayBack::Open);
        }
        let full = flushed == Flushed::Full;
        if mem::replace(&mut connection.awaits_room, full) != full {
            let flags = if full { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
            let socket = &connection.stream.socket;
            let _ = epoll::modify(&self.epoll, socket, EventData::new_u64(id.0), flags);
        }
        if flushed == Flushed::Stalled {
            self.timers.set(Timer::Flush(id), self.now + PAUSE);
        }
    }

    fn read(&mut self, id: SocketId) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        // A first message may come in one read with the acceptor's proof.
        let take_descriptors = !matches!(connection.role, Role::Caller(_));
        if let Err(end) = connection.stream.fill(take_descriptors) {
            return self.ended(id, end);
        }
        let input = mem::take(&mut connection.stream.input);
        let mut rest = &input[..];
        // Any frame may change the connection's role, or end it.
        while let Some(connection) = self.connections.get_mut(&id) {
            let role = connection.role;
            match (Frame::decode(&mut rest, matches!(role, Role::Carrier(_))), role) {
                (Ok(Some(frame)), Role::Caller(caller)) => self.hear_caller(id, caller, frame),
                (Ok(Some(frame)), Role::Attempt(attempt)) => self.hear_acceptor(id, attempt, frame),
                (Ok(Some(frame)), Role::Carrier(link)) => self.hear_peer(id, link, frame),
                (Ok(None), _) if connection.stream.hoards_descriptors(rest) => self.junk(id, role),
                (Ok(None), _) => {
                    connection.stream.input = rest.to_vec();
                    if let Role::Carrier(link) = role {
                        self.acknowledge(id, link);
                    }
                    return;
                }
                (Ok(Some(_)), Role::Lifeline(_) | Role::WayBack(_)) | (Err(Malformed), _) => {
                    self.junk(id, role)
                }
            }
        }
    }

    pub(crate) fn junk(&mut self, id: SocketId, role: Role) {
        match role {
            Role::Caller(_) => drop(self.remove_connection(id)),
            Role::Attempt(attempt) => self.attempt_failed(id, attempt.goal, Failure::NotWeft),
            Role::Carrier(link) => self.malformed(link),
            Role::Lifeline(link) => self.lifeline_ended(link, End::Closed),
            Role::WayBack(link) => self.way_back_is_blocked(link),
        }
    }

    pub(crate) fn ended(&mut self, id: SocketId, end: End) {
        match self.connections.get(&id).map(|connection| connection.role) {
            Some(Role::Attempt(attempt)) => self.attempt_failed(id, attempt.goal, end.into()),
            Some(Role::Carrier(link)) => self.carrier_ended(link, end),
            Some(Role::Lifeline(link)) => self.lifeline_ended(link, end),
            Some(Role::WayBack(link)) => self.way_back_is_blocked(link),
            _ => drop(self.remove_connection(id)),
        }
    }
}

fn listen_for_peers(options: &Options) -> Result<Socket> {
    let listen = |ip: IpAddr| {
        Socket::listen(&Place::Tcp((ip, 0).into()), options.peer_timeout)
            .map_err(|errno| Error::os(format_args!("listening for peers on {ip}"), errno))
    };
    match options.bind {
        Some(ip) => listen(ip),
        // The first takes both families, where the kernel has IPv6.
        None => {
            listen(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| listen(Ipv4Addr::UNSPECIFIED.into()))
        }
    }
}
