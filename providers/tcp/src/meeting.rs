//! Finding the one socket that joins two ends.
//!
//! The leading end calls each of the other's addresses in turn, without hanging up on slow ones. If
//! that takes long, the other end calls too, since a firewall may let only one of them. A caller
//! knocks and must hear the answer. The leader then says `GO` on the first socket that got so far.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    io::{self, Read},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use rustix::{event::epoll::EventFlags, io::Errno};
use slab::Slab;
use weft_core::{Blob, ConnId, Error, ErrorKind, Result, Route};

use crate::{
    invitation::{Invitation, Secret},
    listener::Listeners,
    socket::{self, Poller, Role, Socket},
};

/// Waits are counted in ticks, so that time in which we did not run is not held against the peer.
pub(crate) const TICK: Duration = Duration::from_millis(250);
const CALL_BACK_TICKS: u32 = 2;
/// How long an end whose calls all failed waits to be called.
const GRACE_TICKS: u32 = 6;
const CONNECT_TICKS: u32 = 16;
/// Silence after connecting is a stopped peer or a stranger. On loopback it cannot be a stranger.
const SILENCE_TICKS: u32 = 120;
/// A listener that is flooded may hang up on a true caller.
const REDIALS: u32 = 3;
/// How many callers may wait unknown, beyond those that are expected, and how many one end hears.
const STRANGERS: usize = 32;
const GO: Secret = *b"weft tcp stream\n";

struct Meeting {
    leads: bool,
    own: Invitation,
    peer: Option<Invitation>,
    untried: VecDeque<IpAddr>,
    on_loopback: bool,
    redials: u32,
    candidates: Vec<usize>,
    ticks: u32,
    error: Option<Error>,
}

#[derive(Clone, Copy)]
enum Awaits {
    Connection,
    Knock,
    Answer,
    Go,
}

/// A socket that may turn out to be the one.
struct Candidate {
    socket: Socket,
    awaits: Awaits,
    conn: Option<ConnId>,
    /// Where we called it, and at which tick.
    called: Option<(SocketAddr, u32)>,
    heard: Secret,
    heard_len: usize,
}

pub(crate) struct Meetings {
    poller: Arc<Poller>,
    listeners: Listeners,
    open: BTreeMap<ConnId, Meeting>,
    knocks: HashMap<Secret, ConnId>,
    candidates: Slab<Candidate>,
    /// The candidates that have not knocked, oldest first.
    strangers: VecDeque<usize>,
    /// Meetings that have ended, for the endpoint to take.
    pub ended: Vec<(ConnId, Result<Socket>)>,
    pub turned_away: u64,
}

/// Says a secret, for which a new socket always has room.
fn say(socket: &Socket, secret: &Secret) -> io::Result<()> {
    let said = socket.send_with_flags(secret, libc::MSG_NOSIGNAL)?;
    if said == secret.len() { Ok(()) } else { Err(io::ErrorKind::WriteZero.into()) }
}

fn unreachable(at: SocketAddr, cause: io::Error) -> Error {
    let error = Error::os(format_args!("opening a TCP data connection to {at}"), cause);
    if error.kind() == ErrorKind::Exhausted {
        return error;
    }
    let cure = "check the peer's advertised address, or set FABRIC_TCP_PORT to a port that is open";
    Error::new(ErrorKind::Unreachable, format!("{error}; {cure}"))
}

impl Meetings {
    pub fn new(poller: Arc<Poller>, first_port: u16) -> Self {
        Self {
            listeners: Listeners::new(poller.clone(), first_port),
            poller,
            open: BTreeMap::new(),
            knocks: HashMap::new(),
            candidates: Slab::new(),
            strangers: VecDeque::new(),
            ended: Vec::new(),
            turned_away: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub fn offer(&mut self, conn: ConnId, route: &Route) -> Result<Blob> {
        let own = Invitation::new(self.listeners.port(&route.local)?)?;
        let mut untried = VecDeque::from(route.remote.clone());
        if untried.is_empty() {
            untried.push_back(Ipv4Addr::LOCALHOST.into());
        }
        let meeting = Meeting {
            leads: route.leads,
            own,
            peer: None,
            on_loopback: untried.iter().all(IpAddr::is_loopback),
            untried,
            redials: REDIALS,
            candidates: Vec::new(),
            ticks: 0,
            error: None,
        };
        self.knocks.insert(own.knock, conn);
        self.open.insert(conn, meeting);
        Ok(own.encode())
    }

    pub fn connect(&mut self, conn: ConnId, blob: &Blob) -> Result<()> {
        let peer = Invitation::decode(blob)?;
        // The peer's call may have come before its blob.
        if let Some(meeting) = self.open.get_mut(&conn) {
            meeting.peer = Some(peer);
            self.call_next(conn);
        }
        Ok(())
    }

    pub fn cancel(&mut self, conn: ConnId) {
        self.ended.retain(|(ended, _)| *ended != conn);
        self.forget(conn);
    }

    fn forget(&mut self, conn: ConnId) {
        let Some(meeting) = self.open.remove(&conn) else { return };
        self.knocks.remove(&meeting.own.knock);
        meeting.candidates.into_iter().for_each(|key| drop(self.candidates.remove(key)));
        self.thin_strangers();
    }

    fn end(&mut self, conn: ConnId, outcome: Result<Socket>) {
        self.forget(conn);
        self.ended.push((conn, outcome));
    }

    pub fn tick(&mut self) {
        self.listeners.remind();
        let calling = self.open.iter().filter(|(_, meeting)| meeting.peer.is_some());
        for conn in calling.map(|(conn, _)| *conn).collect::<Vec<_>>() {
            let meeting = self.open.get_mut(&conn).expect("only its own turn ends a meeting");
            meeting.ticks = meeting.ticks.saturating_add(1);
            let late = meeting.candidates.iter().copied().find(|key| {
                let Candidate { awaits, called, .. } = &self.candidates[*key];
                let waited = called.map_or(0, |(_, since)| meeting.ticks - since);
                match awaits {
                    Awaits::Connection => waited > CONNECT_TICKS,
                    _ => waited > SILENCE_TICKS && !meeting.on_loopback,
                }
            });
            match late {
                Some(key) => self.reject(key, io::ErrorKind::TimedOut.into()),
                None => self.call_next(conn),
            }
        }
    }

    /// Calls one more address if it is time to, or gives up if nothing is left to hope for.
    fn call_next(&mut self, conn: ConnId) {
        let Some(meeting) = self.open.get_mut(&conn) else { return };
        let Some(peer) = meeting.peer else { return };
        if !meeting.leads && meeting.ticks < CALL_BACK_TICKS {
            return;
        }
        while let Some(ip) = meeting.untried.pop_front() {
            let (at, key) = (SocketAddr::new(ip, peer.port), self.candidates.vacant_key());
            let socket = socket::open(at).and_then(|socket| match socket.connect(&at.into()) {
                Err(cause) if cause.raw_os_error() != Some(libc::EINPROGRESS) => Err(cause),
                _ => self.poller.add(socket, Role::Candidate(key), EventFlags::OUT),
            });
            match socket {
                Err(cause) => meeting.error = Some(unreachable(at, cause)),
                Ok(socket) => {
                    let mut candidate = Candidate::new(socket, Awaits::Connection);
                    (candidate.conn, candidate.called) = (Some(conn), Some((at, meeting.ticks)));
                    meeting.candidates.push(self.candidates.insert(candidate));
                    return self.hear(key);
                }
            }
        }
        if meeting.candidates.is_empty()
            && (meeting.on_loopback || meeting.ticks >= GRACE_TICKS)
            && let Some(error) = meeting.error.take()
        {
            self.end(conn, Err(error));
        }
    }

    /// Takes a bounded number of callers from a listener.
    pub fn accept(&mut self, listener: usize) {
        for _ in 0..STRANGERS {
            let role = Role::Candidate(self.candidates.vacant_key());
            match self.listeners.accept(listener) {
                Ok(socket) => {
                    let Ok(socket) = self.poller.add(socket, role, EventFlags::IN) else {
                        continue;
                    };
                    let key = self.candidates.insert(Candidate::new(socket, Awaits::Knock));
                    self.strangers.push_back(key);
                    self.hear(key);
                    self.thin_strangers();
                }
                Err(Errno::MFILE | Errno::NFILE) if !self.strangers.is_empty() => self.evict(),
                Err(Errno::CONNABORTED | Errno::INTR) => {}
                // Nobody waits, or there is no room until a later tick.
                Err(_) => return,
            }
        }
        self.listeners.remind();
    }

    fn thin_strangers(&mut self) {
        let room = if self.open.is_empty() { 0 } else { self.open.len() + STRANGERS };
        while self.strangers.len() > room {
            self.evict();
        }
    }

    fn evict(&mut self) {
        if let Some(key) = self.strangers.pop_front() {
            self.candidates.remove(key);
            self.turned_away += 1;
        }
    }

    /// Moves a candidate on, as far as what it has said allows.
    pub fn hear(&mut self, key: usize) {
        // An earlier event of the same batch may have removed it.
        if self.candidates.contains(key)
            && let Err(cause) = self.step(key)
            && cause.kind() != io::ErrorKind::WouldBlock
        {
            self.reject(key, cause);
        }
    }

    fn step(&mut self, key: usize) -> io::Result<()> {
        let stranger = || io::Error::new(io::ErrorKind::InvalidData, "a stranger answered");
        let candidate = &mut self.candidates[key];
        if !matches!(candidate.awaits, Awaits::Connection) {
            candidate.listen()?;
        }
        let conn = candidate.conn.or_else(|| self.knocks.get(&candidate.heard).copied());
        let conn = conn.ok_or_else(stranger)?;
        let meeting =
            self.open.get_mut(&conn).expect("candidates and knocks end with their meeting");
        match (candidate.awaits, meeting.peer) {
            (Awaits::Connection, Some(peer)) => {
                say(&candidate.socket, &peer.knock)?;
                candidate.socket.watch(Role::Candidate(key), EventFlags::IN);
                candidate.awaits = Awaits::Answer;
                return Ok(());
            }
            (Awaits::Knock, _) if meeting.candidates.len() < STRANGERS => {
                say(&candidate.socket, &meeting.own.answer)?;
                self.strangers.retain(|waiting| *waiting != key);
                candidate.conn = Some(conn);
                meeting.candidates.push(key);
            }
            (Awaits::Answer, Some(peer)) if candidate.heard == peer.answer => {}
            (Awaits::Go, _) if candidate.heard == GO => {}
            _ => return Err(stranger()),
        }
        if meeting.leads {
            say(&candidate.socket, &GO)?;
        } else if !matches!(candidate.awaits, Awaits::Go) {
            candidate.awaits = Awaits::Go;
            return Ok(());
        }
        meeting.candidates.retain(|other| *other != key);
        let socket = self.candidates.remove(key).socket;
        self.end(conn, Ok(socket));
        Ok(())
    }

    fn reject(&mut self, key: usize, cause: io::Error) {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        let Candidate { conn, called, .. } = self.candidates.remove(key);
        let Some(conn) = conn else {
            self.strangers.retain(|waiting| *waiting != key);
            return self.turned_away += 1;
        };
        let meeting = self.open.get_mut(&conn).expect("candidates end with their meeting");
        meeting.candidates.retain(|other| *other != key);
        if let Some((at, _)) = called {
            if matches!(cause.kind(), BrokenPipe | ConnectionReset | UnexpectedEof)
                && meeting.redials > 0
            {
                meeting.redials -= 1;
                meeting.untried.push_back(at.ip());
            }
            meeting.error = Some(unreachable(at, cause));
        }
        self.call_next(conn);
    }
}

impl Candidate {
    fn new(socket: Socket, awaits: Awaits) -> Self {
        Self { socket, awaits, conn: None, called: None, heard: Secret::default(), heard_len: 0 }
    }

    /// Succeeds once `heard` is whole. It never reads into the packets that follow.
    fn listen(&mut self) -> io::Result<()> {
        while self.heard_len < self.heard.len() {
            match (&*self.socket).read(&mut self.heard[self.heard_len..])? {
                0 => return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it hung up")),
                len => self.heard_len += len,
            }
        }
        self.heard_len = 0;
        Ok(())
    }
}
