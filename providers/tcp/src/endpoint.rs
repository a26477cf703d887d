//! The provider contract, over a table of streams and one epoll set.

use std::{mem, os::fd::BorrowedFd, sync::Arc, time::Instant};

use rustix::event::epoll::EventFlags;
use slab::Slab;
use weft_core::{
    Blob, CompletionQueue, ConnId, Endpoint, Error, ErrorKind, Events, Notice, Posted, Result,
    Route, Span, Token, copied_in,
};

use crate::{
    GATHER, GATHER_NS, PACKET,
    health::{self, Health},
    inbox::Arena,
    meeting::{self, Meetings},
    outbox::UNCOPIED,
    pace::Round,
    socket::{Poller, Role},
    stream::{Shared, Stream},
};

/// With one stream, reading it outright saves a call for each packet. Every so many polls still
/// ask epoll, for the listeners' sake. After so many in a row the stream leaves the epoll set, which
/// costs each arriving segment a wake-up that nobody waits for.
const ASK_EVERY: u64 = 256;
const EVENTS: usize = 64;

pub(crate) struct TcpEndpoint {
    poller: Arc<Poller>,
    meetings: Meetings,
    /// `None` while the two ends meet, and after a failure.
    streams: Slab<Option<Stream>>,
    /// The only connection, if there is just one.
    sole: Option<ConnId>,
    /// How many polls in a row have read it outright.
    outright: u64,
    /// The stream that is out of the epoll set.
    absent: Option<ConnId>,
    shared: Shared,
    arena: Arena,
    /// Whether the descriptor may have woken the caller since the last poll.
    armed: bool,
    next_tick: Option<Instant>,
    next_check: Option<Instant>,
    reads: u64,
    /// From this size a packet that leaves at once is better gathered than copied.
    lent: usize,
}

fn find(streams: &mut Slab<Option<Stream>>, conn: ConnId) -> Option<&mut Stream> {
    streams.get_mut(conn.index())?.as_mut()
}

impl TcpEndpoint {
    pub fn open(first_port: u16) -> Result<Self> {
        let poller = Poller::new().map_err(|cause| Error::os("opening a TCP endpoint", cause))?;
        Ok(Self {
            meetings: Meetings::new(poller.clone(), first_port),
            poller,
            streams: Slab::new(),
            sole: None,
            outright: 0,
            absent: None,
            shared: Shared { round: Round { polls: 1, flushes: 0 }, ..Shared::default() },
            arena: Arena::default(),
            armed: false,
            next_tick: None,
            next_check: None,
            reads: 0,
            lent: copied_in(GATHER_NS),
        })
    }

    fn find_sole(&mut self) {
        let only = (self.streams.len() == 1).then(|| self.streams.iter().next()).flatten();
        self.sole = only.map(|(index, _)| ConnId(index as u32));
    }

    fn fail(&mut self, conn: ConnId, error: &Error) {
        if let Some(mut stream) = self.streams[conn.index()].take() {
            stream.stop(error, &mut self.shared);
            self.shared.notices.extend(stream.error.map(|error| Notice::Failed(conn, error)));
        }
    }

    #[inline]
    fn write_held(&mut self, may_linger: bool) {
        for at in (0..self.shared.holding.len()).rev() {
            if let Some(stream) = find(&mut self.streams, self.shared.holding[at]) {
                if may_linger && stream.pace.lingers(self.shared.round) {
                    continue;
                }
                stream.holding = false;
                stream.write(&mut self.shared);
            }
            self.shared.holding.swap_remove(at);
        }
    }

    fn receive(&mut self, conn: ConnId, events: &mut Events) {
        let Some(stream) = find(&mut self.streams, conn) else { return };
        if stream.inbox.is_owed() {
            events.notices.push(Notice::More(conn));
        } else if self.arena.has_room() {
            match stream.inbox.receive(&stream.socket, conn, &mut self.arena, events) {
                Ok(false) => {}
                Ok(true) => {
                    self.reads += 1;
                    stream.pace.interrupt();
                }
                Err(error) => self.fail(conn, &error),
            }
        }
    }

    #[inline]
    fn read_outright(&mut self, conn: ConnId, events: &mut Events) {
        self.receive(conn, events);
        self.outright += 1;
        if self.outright.is_multiple_of(ASK_EVERY) {
            if self.absent.replace(conn).is_none() {
                find(&mut self.streams, conn).inspect(|stream| stream.socket.leave_set());
            }
            self.ask_epoll(events);
        }
    }

    /// Has every stream in the epoll set.
    fn watch_all(&mut self) {
        self.outright = 0;
        if let Some(conn) = self.absent.take()
            && let Some(stream) = find(&mut self.streams, conn)
            && let Err(cause) = stream.socket.rejoin_set(Role::Stream(conn), stream.interest())
        {
            self.fail(conn, &Error::os("watching a TCP connection", cause));
        }
    }

    fn ask_epoll(&mut self, events: &mut Events) {
        let mut room = [mem::MaybeUninit::uninit(); EVENTS];
        let ready = self.poller.check(&mut room);
        // Begin at a different place each time, or the same streams would always fill the arena.
        let first = self.shared.round.polls as usize % ready.len().max(1);
        ready.rotate_left(first);
        for &event in &*ready {
            let flags = event.flags;
            match Role::of(event) {
                Role::Listener(index) => self.meetings.accept(index),
                Role::Candidate(key) => self.meetings.hear(key),
                Role::Stream(conn) => {
                    if flags.contains(EventFlags::OUT)
                        && let Some(stream) = find(&mut self.streams, conn)
                    {
                        stream.write(&mut self.shared);
                    }
                    if flags != EventFlags::OUT {
                        self.receive(conn, events);
                    }
                }
            }
        }
        self.adopt();
    }

    /// Takes over the meetings that have ended.
    fn adopt(&mut self) {
        for (conn, outcome) in self.meetings.ended.drain(..) {
            match outcome {
                Ok(socket) => self.streams[conn.index()] = Some(Stream::new(conn, socket)),
                Err(error) => self.shared.notices.push(Notice::Failed(conn, error)),
            }
            self.shared.room = true;
        }
    }

    fn check_health(&mut self) {
        // A closed stream stays listed, and its id may have been listed again since.
        let mut watched = mem::take(&mut self.shared.watched);
        watched.sort_unstable();
        watched.dedup();
        for conn in watched {
            let Some(stream) = find(&mut self.streams, conn) else { continue };
            let health = health::check(&stream.socket);
            stream.watched = !matches!(health, Health::Drained);
            stream.strikes =
                if matches!(health, Health::Unanswered) { stream.strikes + 1 } else { 0 };
            if stream.strikes == health::STRIKES {
                let why = "the peer's host stopped acknowledging TCP data; check the network";
                self.fail(conn, &Error::new(ErrorKind::TimedOut, why));
            } else if stream.watched {
                self.shared.watched.push(conn);
            }
        }
    }
}

// SAFETY: packets lie in the arena, which only a poll reclaims. A gather is reported only once its
// body has left the outbox.
unsafe impl CompletionQueue for TcpEndpoint {
    fn poll(&mut self, events: &mut Events) {
        self.write_held(true);
        self.shared.round.polls += 1;
        self.arena.reclaim();
        let woken = mem::take(&mut self.armed);
        let plain = |stream: &mut Stream| !stream.blocked && !stream.inbox.is_stalled();
        match self.sole {
            Some(conn) if !woken && find(&mut self.streams, conn).is_some_and(plain) => {
                self.read_outright(conn, events);
            }
            _ => {
                self.watch_all();
                if woken
                    || !self.streams.is_empty()
                    || self.shared.round.polls.is_multiple_of(ASK_EVERY)
                {
                    self.ask_epoll(events);
                }
            }
        }
        events.notices.append(&mut self.shared.notices);
    }

    fn arm(&mut self) -> bool {
        self.flush();
        self.watch_all();
        self.armed = true;
        !mem::take(&mut self.shared.room) && self.shared.notices.is_empty()
    }

    fn wait_fd(&self) -> BorrowedFd<'_> {
        self.poller.fd()
    }

    fn service(&mut self, now: Instant) -> Option<Instant> {
        if self.next_tick.take_if(|tick| *tick <= now).is_some() {
            self.meetings.tick();
            self.adopt();
        }
        if self.next_check.take_if(|check| *check <= now).is_some() {
            self.check_health();
        }
        if !self.meetings.is_empty() {
            self.next_tick.get_or_insert(now + meeting::TICK);
        }
        // What is held now is written by the `arm` that follows.
        if !self.shared.watched.is_empty() || !self.shared.holding.is_empty() {
            self.next_check.get_or_insert(now + health::CHECK_EVERY);
        }
        self.next_tick.into_iter().chain(self.next_check).min()
    }
}

// SAFETY: a span lives only in its stream's outbox, which a failure or a close drops.
unsafe impl Endpoint for TcpEndpoint {
    fn offer(&mut self, route: &Route) -> Result<(ConnId, Blob)> {
        let conn = ConnId(self.streams.vacant_key() as u32);
        let blob = self.meetings.offer(conn, route)?;
        self.streams.insert(None);
        self.find_sole();
        Ok((conn, blob))
    }

    fn connect(&mut self, conn: ConnId, blob: Blob) -> Result<()> {
        self.meetings.connect(conn, &blob)?;
        self.adopt();
        Ok(())
    }

    fn close(&mut self, conn: ConnId) {
        self.meetings.cancel(conn);
        self.absent.take_if(|absent| *absent == conn);
        if let Some(Some(mut stream)) = self.streams.try_remove(conn.index()) {
            stream.write(&mut self.shared);
        }
        self.shared.notices.retain(|notice| {
            let (Notice::Done { conn: named, .. } | Notice::More(named) | Notice::Failed(named, _)) = notice;
            *named != conn
        });
        self.find_sole();
    }

    fn reserve(&mut self, conn: ConnId, len: usize) -> Option<&mut [u8]> {
        debug_assert!((1..=PACKET).contains(&len));
        let stream = find(&mut self.streams, conn)?;
        stream.admits().then(|| stream.outbox.room(len, &mut self.shared.spares))
    }

    fn commit(&mut self, conn: ConnId, len: usize) {
        if let Some(stream) = find(&mut self.streams, conn) {
            stream.outbox.fill(len);
            stream.dispatch(&mut self.shared);
        }
    }

    fn send(&mut self, conn: ConnId, head: &[u8], body: &[u8]) -> bool {
        let Some(stream) = find(&mut self.streams, conn) else { return false };
        if !stream.admits() {
            return false;
        }
        let (lent, spares) = (body.len() >= self.lent, &mut self.shared.spares);
        stream.outbox.begin(head, head.len() + body.len(), spares);
        if lent {
            // SAFETY: `reclaim` follows within this call.
            unsafe { stream.outbox.attach(body.into(), None) };
        } else {
            stream.outbox.append(body, spares);
        }
        stream.dispatch(&mut self.shared);
        stream.outbox.reclaim(&mut self.shared.spares);
        true
    }

    fn flush(&mut self) {
        self.write_held(false);
        self.shared.round.flushes += 1;
    }

    unsafe fn gather(
        &mut self,
        conn: ConnId,
        head: &[u8],
        body: Span<'_>,
        token: Token,
    ) -> Result<Posted> {
        let len = head.len() + body.range.len();
        if !(1..=GATHER).contains(&len) {
            let why = format!("a packet of {len} bytes is not within TCP's limit of 1 to {GATHER}");
            return Err(Error::new(ErrorKind::Invalid, why));
        }
        if len < UNCOPIED {
            // SAFETY: the caller keeps the body valid.
            let sent = self.send(conn, head, unsafe { body.range.as_ref() });
            return Ok(if sent { Posted::Done } else { Posted::Full });
        }
        let Some(stream) = find(&mut self.streams, conn) else { return Ok(Posted::Full) };
        if !stream.admits() {
            return Ok(Posted::Full);
        }
        stream.outbox.begin(head, len, &mut self.shared.spares);
        // SAFETY: the caller keeps the body until we report its token, or close the stream.
        unsafe { stream.outbox.attach(body.range, Some(token)) };
        stream.dispatch(&mut self.shared);
        if !stream.outbox.is_empty() || stream.error.is_some() {
            return Ok(Posted::Pending);
        }
        // Its body was the last to be written.
        self.shared.notices.pop();
        Ok(Posted::Done)
    }

    fn take(&mut self, conn: ConnId, into: &mut [u8]) -> usize {
        let Some(stream) = find(&mut self.streams, conn) else { return 0 };
        let len = stream.inbox.take(&stream.socket, into).unwrap_or_else(|error| {
            self.fail(conn, &error);
            0
        });
        self.reads += u64::from(len > 0);
        len
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        let streams = || self.streams.iter().filter_map(|(_, stream)| stream.as_ref());
        let receiving: usize = streams().map(|stream| stream.inbox.capacity()).sum();
        let sending: usize = streams().map(|stream| stream.outbox.capacity()).sum();
        report("receive_buffer_bytes", (receiving + self.arena.bytes()) as u64);
        report("send_buffer_bytes", (sending + self.shared.spares.bytes()) as u64);
        report("tcp_reads", self.reads);
        report("tcp_writes", self.shared.writes);
        report("tcp_strangers", self.meetings.turned_away);
    }
}
