//! Listening, and the acceptor's end of the handshake.
//!
//! Callers that have proved nothing hold a bounded share of the process's descriptors. When that is
//! used up the slowest is told to dial again, so a real peer that was merely stopped loses nothing.

use std::{collections::HashMap, io, time::Duration};

use rustix::{
    event::{
        EventfdFlags,
        epoll::{self, EventData, EventFlags},
        eventfd,
    },
    io::Errno,
    process::{Resource, getrlimit},
};
use weft_core::{Error, ErrorKind, Result};

use crate::{
    Links, Name,
    fork::PrivateFd,
    links::{PAUSE, Role, SocketId, Timer},
    name::resolve,
    proof::{Key, Secret, Side, random},
    socket::{Place, Socket, SocketFile},
    stream::Stream,
    timers::Timers,
    wire::{Frame, Greeting, Hello, Refusal},
};

/// How long a caller is safe from making room for others, before and after its hello.
const SILENT_GRACE: Duration = Duration::from_millis(100);
const HELLO_GRACE: Duration = Duration::from_secs(1);
/// The least time that a caller gets while there is room.
const MIN_PATIENCE: Duration = Duration::from_secs(5);
const BATCH: usize = 32;

pub(crate) struct Door {
    listeners: HashMap<SocketId, Listener>,
    /// When each unproved caller's grace ends.
    pub callers: Timers<SocketId>,
    pub max_callers: usize,
    /// Given up to tell a caller that no other descriptor is left.
    spare: Option<PrivateFd>,
}

struct Listener {
    /// Removed while the socket still listens, so that no successor's file is.
    _file: Option<SocketFile>,
    socket: Socket,
    named: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Caller {
    /// It came to a name, and so may ask for our address.
    named: bool,
    stage: Stage,
}

#[derive(Clone, Copy)]
enum Stage {
    Silent,
    AskedWho(Key),
    AskedForUs(Key),
}

impl Door {
    pub fn new() -> Result<Self> {
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        Ok(Self {
            listeners: HashMap::new(),
            callers: Timers::new(),
            max_callers: (limit / 4).clamp(4, 1024) as usize,
            spare: Some(spare().map_err(|errno| Error::os("reserving a descriptor", errno))?),
        })
    }

    #[cfg(test)]
    pub fn sockets(&self) -> impl Iterator<Item = &Socket> {
        self.listeners.values().map(|listener| &listener.socket)
    }
}

fn spare() -> rustix::io::Result<PrivateFd> {
    PrivateFd::open(|| eventfd(0, EventfdFlags::CLOEXEC))
}

fn cannot_listen(cause: io::Error) -> Error {
    let cure = match cause.kind() {
        io::ErrorKind::AddrInUse => "something listens there already; stop it or use another name",
        io::ErrorKind::AddrNotAvailable => "this host has no such IP address; use one of its own",
        io::ErrorKind::NotFound => "the directory does not exist; create it",
        _ => return Error::os("cannot bind", cause),
    };
    Error::new(ErrorKind::Io, cure)
}

impl Links {
    pub(crate) fn listen_at(&mut self, name: &Name) -> Result<Name> {
        let addresses = match name {
            Name::Tcp { host, port } => resolve(host, *port)?,
            Name::Path(path) => {
                Place::path(path)?;
                let (socket, file) = SocketFile::listen(path).map_err(cannot_listen)?;
                self.add_listener(socket, true, Some(file))?;
                return Ok(name.clone());
            }
        };
        let open = self.options.auth_key.is_none() && !self.options.allow_unauthenticated;
        if open && addresses.iter().any(|address| !address.ip().to_canonical().is_loopback()) {
            let message = "anyone on the network could connect; set FABRIC_AUTH_KEY to the same \
                           secret at both ends, or set FABRIC_ALLOW_UNAUTHENTICATED=1";
            return Err(Error::new(ErrorKind::Denied, message));
        }
        let mut failure = Errno::ADDRNOTAVAIL;
        for address in addresses {
            match Socket::listen(&Place::Tcp(address), self.options.peer_timeout) {
                Ok(socket) => {
                    let bound = socket.local_address().unwrap_or(address);
                    self.add_listener(socket, true, None)?;
                    return Ok(bound.into());
                }
                // Only an address that this host lacks is passed over: were one in use, clients of
                // the name would find that listener first.
                Err(errno @ (Errno::ADDRNOTAVAIL | Errno::AFNOSUPPORT)) => failure = errno,
                Err(errno) => return Err(cannot_listen(errno.into())),
            }
        }
        Err(cannot_listen(failure.into()))
    }

    pub(crate) fn add_listener(
        &mut self,
        socket: Socket,
        named: bool,
        file: Option<SocketFile>,
    ) -> Result<()> {
        let id = self.watch(&socket).map_err(|errno| Error::os("watching a listener", errno))?;
        self.door.listeners.insert(id, Listener { _file: file, socket, named });
        Ok(())
    }

    pub(crate) fn accept(&mut self, id: SocketId) {
        for accepted in 0..BATCH {
            if !self.door.listeners.contains_key(&id) {
                return;
            }
            if self.door.spare.is_none() {
                self.door.spare = spare().ok();
            }
            // Only the first of a batch is known to be there, and worth making room for.
            if self.door.callers.len() >= self.door.max_callers {
                if accepted > 0 {
                    return;
                } else if !self.make_room() {
                    return self.pause_listener(id);
                }
            }
            let listener = &self.door.listeners[&id];
            let caller = Caller { named: listener.named, stage: Stage::Silent };
            let socket = listener.socket.accept();
            match socket.and_then(|socket| self.add_connection(socket, Role::Caller(caller))) {
                Ok(connection) => {
                    let patience = self.options.peer_timeout.max(MIN_PATIENCE);
                    self.door.callers.set(connection, self.now + SILENT_GRACE);
                    self.timers.set(Timer::Caller(connection), self.now + patience);
                }
                Err(Errno::AGAIN) => return,
                Err(Errno::INTR | Errno::CONNABORTED) => {}
                Err(_) if accepted > 0 => return,
                Err(errno @ (Errno::MFILE | Errno::NFILE)) => return self.exhausted(id, errno),
                Err(_) => return self.pause_listener(id),
            }
        }
    }

    /// Someone waits at listener `id`, and the process has no descriptor for them.
    fn exhausted(&mut self, id: SocketId, errno: Errno) {
        if self.make_room() {
            return;
        }
        // Callers in their grace will soon be peers, or make room.
        if self.door.callers.len() > 0 || self.door.spare.take().is_none() {
            return self.pause_listener(id);
        }
        tracing::warn!(error = %Error::os("accepting a peer", errno), "refused a peer");
        if let Ok(socket) = self.door.listeners[&id].socket.accept() {
            let mut stream = Stream::new(socket);
            let refusal = Frame::Refuse(Refusal::Exhausted, self.options.wire_version);
            stream.push(refusal.encode(), Vec::new());
            stream.flush();
        }
        self.door.spare = spare().ok();
    }

    fn make_room(&mut self) -> bool {
        self.door.callers.pop(self.now).map(|(_, id)| self.turn_away(id)).is_some()
    }

    fn pause_listener(&mut self, id: SocketId) {
        self.watch_listener(id, EventFlags::empty());
        self.timers.set(Timer::Listen(id), self.now + PAUSE);
    }

    pub(crate) fn resume_listener(&mut self, id: SocketId) {
        self.watch_listener(id, EventFlags::IN);
        self.accept(id);
    }

    fn watch_listener(&self, id: SocketId, flags: EventFlags) {
        let socket = &self.door.listeners[&id].socket;
        let _ = epoll::modify(&self.epoll, socket, EventData::new_u64(id.0), flags);
    }

    pub(crate) fn turn_away(&mut self, id: SocketId) {
        self.refuse(id, Refusal::Busy);
    }

    pub(crate) fn forget_caller(&mut self, id: SocketId) {
        self.door.callers.cancel(id);
        self.timers.cancel(Timer::Caller(id));
    }

    fn refuse(&mut self, id: SocketId, why: Refusal) {
        tracing::debug!(?why, "refused a caller");
        self.write(id, Frame::Refuse(why, self.options.wire_version));
        self.remove_connection(id);
    }

    pub(crate) fn hear_caller(&mut self, id: SocketId, caller: Caller, frame: Frame<'_>) {
        match (caller.stage, frame) {
            (Stage::Silent, Frame::Hello(hello)) => self.challenge(id, caller, hello),
            (Stage::Silent, Frame::Lifeline { from, ticket }) => {
                self.watch_lifeline(id, from, ticket)
            }
            (Stage::AskedWho(key), Frame::Sealed(proof)) => {
                if key.open(Side::Dialler, proof).is_none() {
                    return self.refuse(id, Refusal::Denied);
                }
                self.write(id, Frame::Sealed(&key.seal(Side::Acceptor, &self.address.to_bytes())));
                // From here on it is like anyone who has the address.
                self.set_role(id, Role::Caller(Caller { named: false, stage: Stage::Silent }));
            }
            (Stage::AskedForUs(key), Frame::Sealed(proof)) => {
                match key.open(Side::Dialler, proof).map(|plain| Greeting::decode(&plain)) {
                    Some(Ok(greeting)) => self.admit(id, key, greeting),
                    _ => self.refuse(id, Refusal::Denied),
                }
            }
            _ => self.junk(id, Role::Caller(caller)),
        }
    }

    fn challenge(&mut self, id: SocketId, caller: Caller, hello: Hello) {
        let nonce = random();
        let stage = match hello.wanted {
            None if caller.named => {
                let secret = Secret::of_auth_key(self.options.auth_key.as_deref());
                Stage::AskedWho(secret.key(hello, &nonce))
            }
            Some(wanted) if wanted == self.id => {
                Stage::AskedForUs(Secret::of_address(&self.address).key(hello, &nonce))
            }
            _ => return self.refuse(id, Refusal::Stranger),
        };
        if hello.version != self.options.wire_version {
            return self.refuse(id, Refusal::Version);
        }
        self.door.callers.set(id, self.now + HELLO_GRACE);
        self.set_role(id, Role::Caller(Caller { stage, ..caller }));
        self.write(id, Frame::Challenge(nonce));
    }
}
