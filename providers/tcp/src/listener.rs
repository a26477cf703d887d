//! Listening no more widely than the peers so far have needed.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
};

use rustix::{
    event::epoll::EventFlags,
    io::Errno,
    net::{SocketFlags, accept_with},
};
use weft_core::{Error, Result};

use crate::socket::{self, Poller, Role, Socket};

/// On the edge, so that a caller whom there is no descriptor for does not keep us awake.
const INTEREST: EventFlags = EventFlags::IN.union(EventFlags::ET);

pub(crate) struct Listeners {
    poller: Arc<Poller>,
    first_port: u16,
    open: Vec<(SocketAddr, Socket)>,
}

impl Listeners {
    pub fn new(poller: Arc<Poller>, first_port: u16) -> Self {
        Self { poller, first_port, open: Vec::new() }
    }

    /// A port at which a peer that knows us by the addresses `local` can call.
    pub fn port(&mut self, local: &[IpAddr]) -> Result<u16> {
        let only = match *local {
            [] => Some(Ipv4Addr::LOCALHOST.into()),
            [only] => Some(only),
            [first, ..] => local.iter().all(IpAddr::is_loopback).then_some(first),
        };
        let serves = |at: &SocketAddr| at.ip().is_unspecified() || Some(at.ip()) == only;
        if let Some((at, _)) = self.open.iter().find(|(at, _)| serves(at)) {
            return Ok(at.port());
        }
        // An advertised address may be a translator's, and a host may lack IPv6.
        let absent = |cause: &io::Error| {
            matches!(Errno::from_io_error(cause), Some(Errno::ADDRNOTAVAIL | Errno::AFNOSUPPORT))
        };
        let mut bound = self.listen(only.unwrap_or(Ipv6Addr::UNSPECIFIED.into()));
        for any in [IpAddr::from(Ipv6Addr::UNSPECIFIED), Ipv4Addr::UNSPECIFIED.into()] {
            if bound.as_ref().is_err_and(absent) && !only.is_some_and(|ip| ip.is_loopback()) {
                bound = self.listen(any);
            }
        }
        bound.map_err(|cause| Error::os("listening for TCP data connections", cause))
    }

    fn listen(&mut self, ip: IpAddr) -> io::Result<u16> {
        let mut at = SocketAddr::new(ip, self.first_port);
        let socket = loop {
            let socket = socket::open(at)?;
            if ip.is_ipv6() {
                socket.set_only_v6(false)?;
            }
            socket.set_reuse_address(self.first_port != 0)?;
            match socket.bind(&at.into()).and_then(|()| socket.listen(i32::MAX)) {
                Ok(()) => break socket,
                Err(cause) if cause.kind() != io::ErrorKind::AddrInUse => return Err(cause),
                Err(cause) if matches!(at.port(), 0 | u16::MAX) => return Err(cause),
                Err(_) => at.set_port(at.port() + 1),
            }
        };
        let at = socket.local_addr()?.as_socket().unwrap_or(at);
        self.open.push((at, self.poller.add(socket, Role::Listener(self.open.len()), INTEREST)?));
        Ok(at.port())
    }

    pub fn accept(&self, index: usize) -> Result<socket2::Socket, Errno> {
        accept_with(&*self.open[index].1, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)
            .map(Into::into)
    }

    /// Has the callers that still wait reported again.
    pub fn remind(&self) {
        for (index, (_, socket)) in self.open.iter().enumerate() {
            socket.watch(Role::Listener(index), INTEREST);
        }
    }
}
