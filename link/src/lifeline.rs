//! Telling the exit of a client that cannot be dialled from a reset of its connection.
//!
//! A process that exits with unread bytes resets its socket, just as a firewall does. A peer that can
//! be dialled is then asked. One that cannot may need over a second to learn of a reset and come back,
//! which is longer than an exit may go unnoticed. So it keeps a second connection, on which it is sent
//! nothing and which its exit therefore closes.

use std::time::Duration;

use crate::{
    EndpointId, LinkId, Links,
    dial::Goal,
    links::{Role, SocketId, Timer},
    proof::ticket,
    socket::Socket,
    stream::End,
    wire::Frame,
};

/// The wait before a client replaces a lifeline that has ended.
const RETRY: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lifeline {
    /// There never was one, or the other end closed it.
    Absent,
    /// Ours, for the peer to watch.
    Offered(SocketId),
    /// The peer's, which shows that it has not exited.
    Watched(SocketId),
    /// The peer's was ended by something other than an exit.
    Broken,
}

impl Lifeline {
    pub fn socket(self) -> Option<SocketId> {
        match self {
            Self::Offered(id) | Self::Watched(id) => Some(id),
            Self::Absent | Self::Broken => None,
        }
    }
}

impl Links {
    /// The peer cannot dial us, so it is for us to notice a reset of the `carrier`.
    pub(crate) fn become_one_way(&mut self, id: LinkId, carrier: SocketId) {
        self.connections[&carrier].stream.socket.quicken_keepalive();
        self.offer_lifeline(id);
    }

    /// Opens a lifeline to a peer that cannot dial us, unless there is one.
    pub(crate) fn offer_lifeline(&mut self, id: LinkId) {
        let link = &self.links[&id];
        let (None, Some(way)) = (link.lifeline.socket(), &link.way) else { return };
        let frame = Frame::Lifeline { from: self.id, ticket: *ticket(link.generation).as_bytes() };
        let socket = Socket::connect(way, self.options.peer_timeout);
        match socket.and_then(|socket| self.add_connection(socket, Role::Lifeline(id))) {
            Ok(connection) => {
                self.set_lifeline(id, Lifeline::Offered(connection));
                self.write(connection, frame);
            }
            Err(_) => self.timers.set(Timer::Lifeline(id), self.now + RETRY),
        }
    }

    /// A caller says that its `connection` is the lifeline of the endpoint `from`.
    pub(crate) fn watch_lifeline(
        &mut self,
        connection: SocketId,
        from: EndpointId,
        shown: [u8; 32],
    ) {
        let genuine = |id: &LinkId| ticket(self.links[id].generation) == shown;
        let Some(id) = self.peers.get(&from).map(|peer| peer.current).filter(genuine) else {
            return drop(self.remove_connection(connection));
        };
        self.forget_caller(connection);
        self.set_role(connection, Role::Lifeline(id));
        self.set_lifeline(id, Lifeline::Watched(connection));
    }

    pub(crate) fn lifeline_ended(&mut self, id: LinkId, end: End) {
        let next = match self.links[&id].lifeline {
            Lifeline::Watched(_) if end != End::Closed => Lifeline::Broken,
            Lifeline::Offered(_) => {
                self.timers.set(Timer::Lifeline(id), self.now + RETRY);
                Lifeline::Absent
            }
            _ => Lifeline::Absent,
        };
        self.set_lifeline(id, next);
    }

    fn set_lifeline(&mut self, id: LinkId, lifeline: Lifeline) {
        if let Some(connection) = lifeline.socket() {
            // Either end must soon find out about a reset that only the other saw.
            self.connections[&connection].stream.socket.quicken_keepalive();
        }
        let link = self.links.get_mut(&id).expect("a lifeline has a link");
        if let Some(old) = std::mem::replace(&mut link.lifeline, lifeline).socket() {
            self.remove_connection(old);
        }
        // A redial may be waiting on it.
        self.drive(Goal::Link(id));
    }
}
