//! Finding out whether a peer that dialled us can be dialled in turn.
//!
//! Even one that comes from an address that it advertises may be behind a firewall, so its port is
//! tried once. A peer that cannot be dialled is told so, and keeps a `lifeline`.

use std::{mem, time::Duration};

use rustix::io::Errno;

use crate::{
    LinkId, Links,
    link::Link,
    links::{Role, SocketId, Timer},
    socket::{Place, Socket},
    wire::Frame,
};

/// Long enough for the kernel to repeat a lost SYN once.
const PATIENCE: Duration = Duration::from_millis(1500);

/// Whether a link's `way` leads to the peer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum WayBack {
    Untried,
    Trying(SocketId),
    Open,
    Blocked,
}

impl Link {
    /// Guesses from an `accepted` socket where the peer listens. False if it cannot be dialled.
    pub fn learn_way(&mut self, accepted: &Socket) -> bool {
        if self.way_back == WayBack::Untried {
            let ip = accepted.peer_ip().filter(|_| self.address.port() != 0);
            if let Some(ip) = ip {
                self.way = Some(Place::Tcp((ip, self.address.port()).into()));
            }
            // The connection may have come through a NAT or a proxy.
            if !self.address.ips().any(|advertised| Some(advertised) == ip) {
                self.way_back = WayBack::Blocked;
            }
        }
        self.way_back != WayBack::Blocked
    }
}

impl Links {
    /// Tries the way that was learnt, unless that has been done.
    pub(crate) fn try_way_back(&mut self, id: LinkId) {
        let Some(Link { way: Some(way), way_back: WayBack::Untried, .. }) = self.links.get(&id)
        else {
            return;
        };
        let socket = Socket::connect(way, self.options.peer_timeout);
        match socket.and_then(|socket| self.add_connection(socket, Role::WayBack(id))) {
            Ok(connection) => {
                self.set_way_back(id, WayBack::Trying(connection));
                self.timers.set(Timer::WayBack(id), self.now + PATIENCE);
                // The kernel takes it once the other host has accepted. The peer then hangs up.
                self.write(connection, Frame::Close(&[]));
            }
            // That says nothing of the way, and a lifeline would only make it worse.
            Err(Errno::MFILE | Errno::NFILE) => self.set_way_back(id, WayBack::Open),
            Err(_) => self.way_back_is_blocked(id),
        }
    }

    pub(crate) fn way_back_is_blocked(&mut self, id: LinkId) {
        self.set_way_back(id, WayBack::Blocked);
        // If a reset loses this, the next greeting says the same.
        if let Some(carrier) = self.links[&id].carrier {
            self.write(carrier, Frame::OneWay);
        }
    }

    pub(crate) fn set_way_back(&mut self, id: LinkId, way_back: WayBack) {
        let Some(link) = self.links.get_mut(&id) else { return };
        if let WayBack::Trying(connection) = mem::replace(&mut link.way_back, way_back) {
            self.timers.cancel(Timer::WayBack(id));
            self.remove_connection(connection);
        }
    }
}
