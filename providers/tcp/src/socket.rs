//! Sockets that belong to their endpoint's epoll set.

use std::{
    io,
    mem::MaybeUninit,
    net::{Shutdown, SocketAddr},
    ops::Deref,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
};

use rustix::event::{
    Timespec,
    epoll::{self, CreateFlags, EventData, EventFlags},
};
use socket2::{Domain, Type};
use weft_core::ConnId;

/// What a socket is to its endpoint.
#[derive(Clone, Copy)]
pub(crate) enum Role {
    Stream(ConnId),
    Listener(usize),
    Candidate(usize),
}

impl Role {
    fn data(self) -> EventData {
        EventData::new_u64(match self {
            Self::Stream(conn) => u64::from(conn.0) << 2,
            Self::Listener(index) => (index as u64) << 2 | 1,
            Self::Candidate(key) => (key as u64) << 2 | 2,
        })
    }

    pub fn of(event: epoll::Event) -> Self {
        let data = event.data.u64();
        match data & 3 {
            0 => Self::Stream(ConnId((data >> 2) as u32)),
            1 => Self::Listener((data >> 2) as usize),
            _ => Self::Candidate((data >> 2) as usize),
        }
    }
}

pub(crate) struct Poller {
    epoll: OwnedFd,
    process: u32,
}

impl Poller {
    pub fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            epoll: epoll::create(CreateFlags::CLOEXEC)?,
            process: std::process::id(),
        }))
    }

    pub fn add(
        self: &Arc<Self>,
        socket: socket2::Socket,
        role: Role,
        interest: EventFlags,
    ) -> io::Result<Socket> {
        epoll::add(&self.epoll, &socket, role.data(), interest)?;
        Ok(Socket { socket, poller: self.clone() })
    }

    /// What is ready, without waiting.
    pub fn check<'a>(&self, room: &'a mut [MaybeUninit<epoll::Event>]) -> &'a mut [epoll::Event] {
        // It can only be interrupted, and then the next poll finds the same events.
        epoll::wait(&self.epoll, room, Some(&Timespec::default())).unwrap_or_default().0
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

/// A non-blocking socket of the family of `address`.
pub(crate) fn open(address: SocketAddr) -> io::Result<socket2::Socket> {
    let socket =
        socket2::Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    // We coalesce by ourselves. Accepted sockets inherit this from their listener.
    socket.set_tcp_nodelay(true)?;
    if address.ip().is_loopback() {
        // There is no network to probe, and pacing only costs. The host may forbid the choice.
        let _ = socket.set_tcp_congestion(b"reno");
    }
    Ok(socket)
}

pub(crate) struct Socket {
    socket: socket2::Socket,
    poller: Arc<Poller>,
}

impl Socket {
    pub fn watch(&self, role: Role, interest: EventFlags) {
        // Changing an entry allocates nothing, and fails only while the socket is out of the set.
        let _ = epoll::modify(&self.poller.epoll, &self.socket, role.data(), interest);
    }

    pub fn leave_set(&self) {
        // It fails only if the socket is out already.
        let _ = epoll::delete(&self.poller.epoll, &self.socket);
    }

    pub fn rejoin_set(&self, role: Role, interest: EventFlags) -> io::Result<()> {
        Ok(epoll::add(&self.poller.epoll, &self.socket, role.data(), interest)?)
    }
}

impl Deref for Socket {
    type Target = socket2::Socket;

    fn deref(&self) -> &Self::Target {
        &self.socket
    }
}

impl Drop for Socket {
    /// A forked child shares the socket and the epoll set. So closing is not enough in the parent,
    /// and anything more would hurt the parent in the child.
    fn drop(&mut self) {
        if std::process::id() == self.poller.process {
            self.leave_set();
            let _ = self.socket.shutdown(Shutdown::Both);
        }
    }
}
