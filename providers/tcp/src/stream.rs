//! An open connection, and when its packets leave.

use std::net::Shutdown;

use rustix::event::epoll::EventFlags;
use weft_core::{ConnId, Error, Notice};

use crate::{
    inbox::Inbox,
    outbox::{Outbox, Spares},
    pace::{Pace, Round},
    socket::{Role, Socket},
};

/// What the streams of one endpoint share.
#[derive(Default)]
pub(crate) struct Shared {
    pub round: Round,
    pub spares: Spares,
    /// Streams that hold packets back, and those whose written bytes may be unacknowledged.
    pub holding: Vec<ConnId>,
    pub watched: Vec<ConnId>,
    /// For the next poll.
    pub notices: Vec<Notice>,
    /// Whether a refused send would now be taken.
    pub room: bool,
    pub writes: u64,
}

pub(crate) struct Stream {
    conn: ConnId,
    pub socket: Socket,
    pub inbox: Inbox,
    pub outbox: Outbox,
    pub pace: Pace,
    /// Whether it is in the list of that name.
    pub holding: bool,
    pub watched: bool,
    /// Whether the socket was last found full.
    pub blocked: bool,
    refused: bool,
    pub strikes: u8,
    /// Why writing stopped. What had arrived is still read before this is reported.
    pub error: Option<Error>,
}

impl Stream {
    pub fn new(conn: ConnId, socket: Socket) -> Self {
        socket.watch(Role::Stream(conn), EventFlags::IN);
        Self {
            conn,
            socket,
            inbox: Inbox::default(),
            outbox: Outbox::default(),
            pace: Pace::default(),
            holding: false,
            watched: false,
            blocked: false,
            refused: false,
            strikes: 0,
            error: None,
        }
    }

    /// Whether it takes another packet.
    #[inline]
    pub fn admits(&mut self) -> bool {
        self.refused = self.outbox.is_full() || self.error.is_some();
        !self.refused
    }

    /// Sends the first packet of a round at once, and holds the others for one write.
    #[inline(always)]
    pub fn dispatch(&mut self, shared: &mut Shared) {
        if self.blocked {
            return;
        }
        if self.pace.is_urgent(shared.round) || self.outbox.is_worth_a_write() {
            self.write(shared);
        } else if !self.holding {
            self.holding = true;
            shared.holding.push(self.conn);
        }
    }

    #[inline(never)]
    pub fn write(&mut self, shared: &mut Shared) {
        if self.outbox.is_empty() {
            return;
        }
        let conn = self.conn;
        let done = |token| shared.notices.push(Notice::Done { conn, token, result: Ok(0) });
        if let Err(cause) = self.outbox.write(&self.socket, done) {
            self.stop(&Error::os("writing to a TCP connection", cause), shared);
            // So that reading comes to an end, whatever the cause was.
            let _ = self.socket.shutdown(Shutdown::Both);
        }
        shared.writes += 1;
        self.pace.wrote();
        shared.room |= !self.outbox.is_full() && std::mem::take(&mut self.refused);
        if !std::mem::replace(&mut self.watched, true) {
            shared.watched.push(conn);
        }
        let blocked = !self.outbox.is_empty();
        if !blocked {
            self.outbox.clear(&mut shared.spares, drop);
        }
        if blocked != std::mem::replace(&mut self.blocked, blocked) {
            self.socket.watch(Role::Stream(conn), self.interest());
        }
    }

    pub fn interest(&self) -> EventFlags {
        if self.blocked { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN }
    }

    /// Ends all writing, and with it the pending gathers.
    pub fn stop(&mut self, error: &Error, shared: &mut Shared) {
        let (conn, error) = (self.conn, self.error.get_or_insert_with(|| error.clone()));
        self.outbox.clear(&mut shared.spares, |token| {
            shared.notices.push(Notice::Done { conn, token, result: Err(error.clone()) });
        });
    }
}
