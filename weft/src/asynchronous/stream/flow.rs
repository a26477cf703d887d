//! One byte stream: its bytes and its credit in both directions.

use std::{collections::VecDeque, mem::MaybeUninit};

use weft_core::{Error, ErrorKind, Memory, Result};
use weft_protocol::{Engine, OpId, PeerId, Selector, Space, Tag, Ticket};

use super::unsent::Unsent;
use crate::asynchronous::{
    operation::outcome,
    seats::{Seat, Seats},
};

pub(super) const SPACE: Space = Space(2);
/// A message costs this much credit beyond its bytes, which bounds the memory of tiny writes.
pub(super) const OVERHEAD: usize = 128;
/// The credit of a new stream, and what that grows to while the stream is being read.
const FIRST_WINDOW: usize = 96 << 10;
const LAST_WINDOW: usize = 384 << 10;
/// A write is cut into messages of this size, so that the reader copies one while the next is written.
const PIECE: usize = 16 << 10;
/// The size of those that cannot leave at once, and are queued.
const QUEUED_PIECE: usize = 64 << 10;
const KIND_SHIFT: u32 = 56;

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Data,
    /// With the port.
    Open,
    Accept,
    /// With 1 if there is a listener, whose backlog is full.
    Refuse,
    /// With the amount.
    Credit,
    /// No more bytes follow.
    End,
    /// No more bytes follow, and none will be read.
    Close,
}

impl Kind {
    /// The kind and the stream's id in a tag.
    pub fn split(tag: u64) -> (Option<Self>, u64) {
        use Kind::*;
        let all = [Data, Open, Accept, Refuse, Credit, End, Close];
        (all.get((tag >> KIND_SHIFT) as usize).copied(), tag & ((1 << KIND_SHIFT) - 1))
    }

    /// The tag for the other end of the stream `id`.
    fn tag(self, id: u64) -> Tag {
        Tag::new((self as u64) << KIND_SHIFT | id ^ 1).in_space(SPACE)
    }
}

/// Sends a control message. If that fails the peer has left, which ends the stream anyway.
pub(super) fn tell(
    engine: &mut Engine,
    (peer, id): (PeerId, u64),
    kind: Kind,
    argument: u64,
) -> OpId {
    engine.post_send(peer, kind.tag(id).with_data(argument), Memory::Empty, Ticket::IGNORED)
}

/// What is left of a message that did not fit its read.
#[derive(Default)]
pub(super) struct Rest {
    bytes: Vec<u8>,
    read: usize,
}

impl Rest {
    /// Moves as much as fits into `room`, and returns how much that was.
    pub fn read(&mut self, room: &mut [MaybeUninit<u8>]) -> usize {
        let bytes = &self.bytes[self.read..];
        let len = bytes.len().min(room.len());
        // SAFETY: both have `len` bytes, and `room` is borrowed exclusively.
        unsafe { room.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), len) };
        self.read += len;
        if self.read == self.bytes.len() && len > 0 {
            *self = Self::default();
        }
        len
    }
}

pub(super) struct Flow {
    /// The peer, and this end's id.
    pub name: (PeerId, u64),
    /// The listener's endpoint has taken it.
    pub open: bool,
    /// Ends writing at once, and reading after what has come.
    pub error: Option<Error>,

    /// The receives of the messages that have not been read.
    inbox: VecDeque<OpId>,
    reader: Seat,
    ended: bool,
    /// A message was lost, so nothing after it may be read, nor may the gap pass for the end.
    broken: bool,
    window: usize,
    /// What the peer may still send, and what has been read since the last grant.
    allowance: usize,
    owed: usize,

    pub writer: Seat,
    credit: usize,
    unsent: Unsent,
    shut: bool,
    /// The other end has been dropped.
    unheard: bool,
}

impl Flow {
    pub fn new(peer: PeerId, id: u64) -> Self {
        Self {
            name: (peer, id),
            open: false,
            error: None,
            inbox: VecDeque::new(),
            reader: Seat::NOBODY,
            ended: false,
            broken: false,
            window: FIRST_WINDOW,
            allowance: FIRST_WINDOW,
            owed: 0,
            writer: Seat::NOBODY,
            credit: FIRST_WINDOW,
            unsent: Unsent::default(),
            shut: false,
            unheard: false,
        }
    }

    pub fn wake(&mut self, seats: &mut Seats) {
        seats.wake(std::mem::replace(&mut self.reader, Seat::NOBODY));
        seats.wake(std::mem::replace(&mut self.writer, Seat::NOBODY));
    }

    pub fn on_control(&mut self, kind: Kind, argument: u64, seats: &mut Seats) {
        match kind {
            Kind::Credit => {
                self.credit = self.credit.saturating_add(argument as usize).min(LAST_WINDOW);
                return seats.wake(std::mem::replace(&mut self.writer, Seat::NOBODY));
            }
            Kind::Accept => self.open = true,
            Kind::Refuse => {
                let why = ["has no listener there", "has too many that wait to be accepted"];
                let why = format!("{} {}", self.name.0, why[usize::from(argument != 0)]);
                self.error = Some(Error::new(ErrorKind::Unreachable, why));
            }
            Kind::End => self.ended = true,
            Kind::Close => (self.ended, self.unheard) = (true, true),
            Kind::Data | Kind::Open => {}
        }
        self.wake(seats);
    }

    /// Charges the peer for messages that have come. False if it had no right to send them.
    pub fn admit(&mut self, messages: usize, bytes: usize) -> bool {
        let left = self.allowance.checked_sub(bytes.saturating_add(messages * OVERHEAD));
        self.allowance = left.unwrap_or(0);
        if left.is_none() {
            self.blame("sent more on a byte stream than its credit");
        }
        !self.broken
    }

    #[cold]
    fn blame(&mut self, fault: &str) {
        let why = format!("{} {fault}", self.name.0);
        self.error.get_or_insert(Error::new(ErrorKind::Protocol, why));
        self.broken = true;
    }

    fn note_queued(&mut self, engine: &Engine, send: OpId, len: usize) {
        if !self.unsent.add(engine, send, len) {
            self.blame("goes on with a byte stream, and takes nothing that is sent on it");
        }
    }

    pub fn queue(&mut self, engine: &mut Engine, op: OpId) {
        self.inbox.push_back(op);
        self.await_bytes(engine, self.reader);
    }

    pub fn await_bytes(&mut self, engine: &mut Engine, reader: Seat) {
        self.reader = reader;
        self.inbox.front().map(|op| engine.set_context(*op, reader.0));
    }

    /// The selector of its bytes, if the next to come are the next to be read.
    pub fn next_bytes(&self) -> Option<Selector> {
        let (peer, id) = self.name;
        (self.inbox.is_empty() && !self.broken)
            .then(|| Selector::tag(id).from(peer).in_space(SPACE))
    }

    /// Returns the credit for messages that have been read, once that is worth a message.
    pub fn consume(&mut self, engine: &mut Engine, messages: usize, bytes: usize) {
        self.owed += bytes + messages * OVERHEAD;
        if self.owed >= self.window / 4 && !self.ended {
            let growth = self.window.min(LAST_WINDOW - self.window);
            let grant = std::mem::take(&mut self.owed) + growth;
            self.window += growth;
            self.allowance += grant;
            let send = tell(engine, self.name, Kind::Credit, grant as u64);
            self.note_queued(engine, send, 0);
        }
    }

    /// Reads queued messages into `room`, which is not empty. Zero bytes mean the end.
    pub fn read(
        &mut self,
        engine: &mut Engine,
        room: &mut [MaybeUninit<u8>],
        rest: &mut Rest,
    ) -> Option<Result<usize>> {
        let mut filled = 0;
        while filled < room.len()
            && let Some(arrived) = self.inbox.front().and_then(|op| outcome(engine, *op))
        {
            self.inbox.pop_front();
            match arrived {
                Ok((envelope, memory)) => {
                    *rest = Rest { bytes: memory.into_vec(), read: 0 };
                    filled += rest.read(&mut room[filled..]);
                    self.consume(engine, 1, envelope.len);
                }
                Err(failure) => {
                    self.inbox.drain(..).for_each(|op| engine.abandon(op));
                    (self.error, self.broken) = (Some(failure.error), true);
                }
            }
        }
        match &self.error {
            _ if filled > 0 => Some(Ok(filled)),
            _ if !self.inbox.is_empty() => None,
            Some(error) if self.broken || !self.ended => Some(Err(error.clone())),
            _ => self.ended.then_some(Ok(0)),
        }
    }

    fn check_writable(&self, engine: &Engine) -> Result<()> {
        let closed = |why| Err(Error::new(ErrorKind::Closed, why));
        match &self.error {
            _ if self.shut => closed("this stream has been shut down for writing"),
            _ if self.unheard => closed("the other end of this stream has been dropped"),
            Some(error) => Err(error.clone()),
            None => engine.check_peer(self.name.0),
        }
    }

    /// Sends as much of `bytes`, which is not empty, as there is credit for.
    pub fn write(&mut self, engine: &mut Engine, bytes: &[u8]) -> Option<Result<usize>> {
        if let Err(error) = self.check_writable(engine) {
            return Some(Err(error));
        }
        let (peer, tag, mut left) = (self.name.0, Kind::Data.tag(self.name.1), bytes);
        while !left.is_empty() && self.credit >= left.len().min(PIECE) + OVERHEAD {
            let mut len = left.len().min(PIECE);
            if !engine.send_at_once(peer, tag, &left[..len]) {
                len = left.len().min(QUEUED_PIECE).min(self.credit - OVERHEAD);
                let send =
                    engine.post_send(peer, tag, left[..len].to_vec().into(), Ticket::IGNORED);
                self.note_queued(engine, send, len);
            }
            self.credit -= len + OVERHEAD;
            left = &left[len..];
        }
        (left.len() < bytes.len()).then_some(Ok(bytes.len() - left.len()))
    }

    /// Tells the reader that no more bytes follow.
    pub fn shut(&mut self, engine: &mut Engine) -> Result<()> {
        if !std::mem::replace(&mut self.shut, true) && !self.unheard {
            self.error.clone().map_or(Ok(()), Err)?;
            tell(engine, self.name, Kind::End, 0);
        }
        Ok(())
    }

    pub fn close(self, engine: &mut Engine) {
        self.inbox.into_iter().for_each(|op| engine.abandon(op));
        if !self.unheard && engine.has_peer(self.name.0) {
            tell(engine, self.name, Kind::Close, 0);
        }
    }
}
