//! The connections of one endpoint, and which of them a poll looks at.

use std::{
    mem::{self, MaybeUninit},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    ptr::NonNull,
    time::{Duration, Instant},
};

use rustix::event::{Timespec, epoll};
use slab::Slab;
use weft_core::{
    Access, Blob, CompletionQueue, ConnId, Endpoint, Error, ErrorKind, Events, Notice, Posted,
    RemoteSpan, Result, Route, Span, Token,
};

use crate::{
    bell::Bell,
    connection::{Connection, Offer},
    cpu,
    domain::Host,
    layout::{BULK, INLINE, RING},
    remote,
    ring::Corrupt,
    segment::Segment,
};

/// Among more rings than this, a poll looks at so many between two looks at the likeliest.
const GROUP: usize = 4;
/// With no more rings than this in use, a poll can afford to wait on one of them.
const FEW: usize = 2;
/// How long a ring stays watched after its last packet, divided by the number watched.
const LINGER: Duration = Duration::from_millis(64);
/// How long a bulk area stays in memory unused.
const TRIM: Duration = Duration::from_secs(1);
/// How often an endpoint that never sleeps looks for peers that have exited.
const LISTEN: Duration = Duration::from_millis(10);

pub struct ShmEndpoint {
    /// By id. `None` until connected.
    connections: Vec<Option<Connection>>,
    /// Hands out the ids, and holds each offer until it is accepted.
    offers: Slab<Option<Offer>>,
    /// Those that polls look at. The others are parked: their peers will ring the bell.
    watched: Vec<ConnId>,
    /// Where among them the last poll of a crowd stopped.
    cursor: usize,
    /// Those that refused a send.
    starved: Vec<ConnId>,
    /// Those whose outgoing bulk area is in memory.
    bulky: Vec<ConnId>,
    /// Those whose peer has gone, to be reported once their last packet is out.
    ending: Vec<ConnId>,
    bell: Bell,
    armed: bool,
    swept: Instant,
    listened: Instant,
    trim_at: Option<Instant>,
    barriers: u64,
    epoll: OwnedFd,
    host: Host,
    bell_file: OwnedFd,
    _bell_segment: Segment,
}

/// A connection that one of the endpoint's lists names.
#[inline(always)]
fn listed(connections: &mut [Option<Connection>], id: ConnId) -> &mut Connection {
    connections[id.index()].as_mut().expect("closing takes a connection off every list")
}

/// Puts `id` on `list`, unless `mark` says that it is there.
#[inline(always)]
fn enlist(list: &mut Vec<ConnId>, mark: &mut bool, id: ConnId) {
    if !*mark {
        *mark = true;
        list.push(id);
    }
}

fn not_connected() -> Error {
    Error::new(ErrorKind::Closed, "the shm connection is not open")
}

impl ShmEndpoint {
    pub fn new(host: Host) -> Result<Self> {
        let (segment, bell_file) = Segment::create("weft-bell", Bell::SIZE)?;
        let now = Instant::now();
        Ok(Self {
            connections: Vec::new(),
            offers: Slab::new(),
            watched: Vec::new(),
            cursor: 0,
            starved: Vec::new(),
            bulky: Vec::new(),
            ending: Vec::new(),
            // SAFETY: the endpoint owns the segment along with the bell.
            bell: Bell::new(unsafe { segment.area() }),
            armed: false,
            swept: now,
            listened: now,
            trim_at: None,
            barriers: 0,
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)
                .map_err(|cause| Error::os("creating an epoll set", cause))?,
            host,
            bell_file,
            _bell_segment: segment,
        })
    }

    #[inline(always)]
    fn connection(&mut self, id: ConnId) -> Option<&mut Connection> {
        self.connections.get_mut(id.index())?.as_mut()
    }

    #[inline(always)]
    fn room(&mut self, id: ConnId, len: usize, skew: usize) -> Option<&mut [u8]> {
        let connection = self.connections.get_mut(id.index())?.as_mut()?;
        let room = connection.reserve(len, skew);
        if room.is_none() {
            enlist(&mut self.starved, &mut connection.marks.starved, id);
        }
        // SAFETY: the peer leaves this room alone until it is committed.
        room.map(|mut room| unsafe { room.as_mut() })
    }

    #[inline(always)]
    fn publish(&mut self, id: ConnId, len: usize, skew: usize) {
        if let Some(Some(connection)) = self.connections.get_mut(id.index())
            && connection.commit(len, skew)
        {
            enlist(&mut self.bulky, &mut connection.marks.bulky, id);
        }
    }

    /// These two are apart, so that the calls for a small packet save no registers.
    #[inline(never)]
    fn any_room(&mut self, id: ConnId, len: usize) -> Option<&mut [u8]> {
        self.room(id, len, 0)
    }

    #[inline(never)]
    fn publish_bulk(&mut self, id: ConnId, len: usize) {
        self.publish(id, len, 0);
    }

    /// Watches `id` again, and notes whether its peer has gone.
    fn surface(&mut self, id: ConnId, exited: bool) {
        let Some(Some(connection)) = self.connections.get_mut(id.index()) else { return };
        if connection.marks.failed {
            return;
        }
        connection.consumer.request.answered();
        connection.producer.request.answered();
        connection.marks.recent = true;
        enlist(&mut self.watched, &mut connection.marks.watched, id);
        if exited || connection.remote.has_closed() {
            enlist(&mut self.ending, &mut connection.marks.ended, id);
        }
    }

    #[cold]
    fn answer(&mut self) {
        if mem::take(&mut self.armed) {
            self.bell.rise();
        }
        if self.bell.has_rung() {
            for bit in self.bell.answer() {
                for id in (bit..self.connections.len()).step_by(Bell::BITS) {
                    self.surface(ConnId(id as u32), false);
                }
            }
        }
    }

    /// Empties the sockets, which leaves the wait descriptor quiet.
    fn listen(&mut self) {
        let mut space = [MaybeUninit::uninit(); 64];
        while let Ok((ready, spare)) =
            epoll::wait(&self.epoll, &mut space, Some(&Timespec::default()))
        {
            for event in ready {
                let id = ConnId(event.data.u64() as u32);
                if self.connection(id).is_some_and(|connection| !connection.remote.drain()) {
                    self.surface(id, true);
                }
            }
            if !spare.is_empty() {
                break;
            }
        }
    }

    fn barrier(&mut self) {
        self.barriers += 1;
        self.host.barrier.heavy();
    }

    /// Parks the rings that have been idle since the last sweep.
    fn sweep(&mut self) {
        let idle = |connection: &Connection| !connection.marks.recent && !connection.marks.busy;
        let mut asked = false;
        for &id in &self.watched {
            let connection = listed(&mut self.connections, id);
            asked |= idle(connection) && connection.consumer.request.make();
        }
        if asked {
            self.barrier();
        }
        self.watched.retain(|&id| {
            let connection = listed(&mut self.connections, id);
            connection.marks.watched = !idle(connection) || connection.consumer.is_ready();
            connection.marks.recent = false;
            connection.marks.watched
        });
    }

    /// Goes on round the rings until some have packets. The first in the list is the last that had
    /// any, and so the likeliest: it waits only for one group, however many there are.
    #[inline(never)]
    fn poll_crowd(&mut self, events: &mut Events) -> Result<(), (ConnId, Corrupt)> {
        let (count, likeliest, mut found) = (self.watched.len(), self.watched[0], None);
        for visited in 1..count {
            self.cursor = if self.cursor + 1 < count { self.cursor + 1 } else { 1 };
            let id = self.watched[self.cursor];
            if listed(&mut self.connections, id).poll(id, false, events)? {
                found = Some(self.cursor);
            }
            if visited.is_multiple_of(GROUP)
                && (found.is_some() || listed(&mut self.connections, likeliest).consumer.is_ready())
            {
                break;
            }
        }
        if !listed(&mut self.connections, likeliest).poll(likeliest, false, events)? {
            self.watched.swap(0, found.unwrap_or(0));
        }
        Ok(())
    }

    /// Whether a refused send is worth another try.
    fn may_retry(&mut self) -> bool {
        let before = self.starved.len();
        self.starved.retain(|&id| {
            let connection = listed(&mut self.connections, id);
            connection.marks.starved = !connection.producer.may_retry();
            connection.marks.starved
        });
        self.starved.len() < before
    }

    fn has_work(&mut self) -> bool {
        self.may_retry()
            || self.watched.iter().any(|&id| listed(&mut self.connections, id).consumer.is_ready())
    }

    #[cold]
    fn fail(&mut self, id: ConnId, error: Error, events: &mut Events) {
        let marks = &mut listed(&mut self.connections, id).marks;
        (marks.failed, marks.ended, marks.watched) = (true, true, false);
        self.watched.retain(|other| *other != id);
        self.ending.retain(|other| *other != id);
        events.notices.push(Notice::Failed(id, error));
    }

    #[cold]
    fn report_ended(&mut self, events: &mut Events) {
        for id in self.ending.clone() {
            if !listed(&mut self.connections, id).consumer.is_ready() {
                self.fail(id, remote::lost(), events);
            }
        }
    }
}

#[cold]
fn corrupt(Corrupt(header): Corrupt) -> Error {
    let message = format!(
        "a corrupt record (header {header:#018x}) in shared memory; look for a stray write in either process"
    );
    Error::new(ErrorKind::Protocol, message)
}

// SAFETY: a packet lies in its connection's segment, which stays mapped until that is closed, and
// the producer may not reuse the place until a later poll or arm releases it.
unsafe impl CompletionQueue for ShmEndpoint {
    fn poll(&mut self, events: &mut Events) {
        if self.armed | self.bell.has_rung() {
            self.answer();
        }
        let alone = self.watched.len() <= FEW;
        let polled = if self.watched.len() > GROUP {
            self.poll_crowd(events)
        } else {
            let mut all = self.watched.iter();
            all.try_for_each(|&id| {
                listed(&mut self.connections, id).poll(id, alone, events).map(drop)
            })
        };
        if let Err((id, record)) = polled {
            return self.fail(id, corrupt(record), events);
        }
        if !self.ending.is_empty() {
            self.report_ended(events);
        }
    }

    fn arm(&mut self) -> bool {
        self.listen();
        self.answer();
        for &id in &self.watched {
            let connection = listed(&mut self.connections, id);
            connection.release();
            connection.marks.busy = false;
        }
        if !self.ending.is_empty() || self.has_work() {
            return false;
        }
        // Requests still stand from an earlier arm unless the peer has sent since.
        let mut asked = false;
        for &id in &self.watched {
            asked |= listed(&mut self.connections, id).consumer.request.make();
        }
        for &id in &self.starved {
            asked |= listed(&mut self.connections, id).producer.request.make();
        }
        if asked {
            self.barrier();
            if self.has_work() {
                return false;
            }
        }
        self.armed = true;
        self.bell.sleep()
    }

    fn wait_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    fn service(&mut self, now: Instant) -> Option<Instant> {
        let watched = self.watched.len();
        if watched > 1 && now >= self.swept + LINGER / watched.min(64) as u32 {
            self.swept = now;
            self.sweep();
        }
        // While armed, what the sockets hold is somebody's wake-up.
        if !self.armed && now >= self.listened + LISTEN {
            self.listened = now;
            self.listen();
        }
        if self.trim_at.take_if(|at| now >= *at).is_some() {
            self.bulky.retain(|&id| {
                let connection = listed(&mut self.connections, id);
                connection.marks.bulky = !connection.trim();
                connection.marks.bulky
            });
        }
        (!self.bulky.is_empty()).then(|| *self.trim_at.get_or_insert(now + TRIM))
    }
}

// SAFETY: reads and writes are over when they return, and nothing else takes a span.
unsafe impl Endpoint for ShmEndpoint {
    fn offer(&mut self, route: &Route) -> Result<(ConnId, Blob)> {
        self.host.heap.identity.check()?;
        let id = ConnId(self.offers.vacant_key() as u32);
        let (offer, blob) = Offer::new(&self.host, id, route.leads, &self.bell_file)?;
        self.offers.insert(Some(offer));
        if self.connections.len() <= id.index() {
            self.connections.push(None);
        }
        Ok((id, blob))
    }

    fn connect(&mut self, conn: ConnId, blob: Blob) -> Result<()> {
        let offer = self.offers.get_mut(conn.index()).and_then(Option::take);
        let connection = offer.ok_or_else(not_connected)?.accept(&self.host, blob)?;
        // By edge, so that a closed socket does not keep the descriptor readable.
        let interest = epoll::EventFlags::IN | epoll::EventFlags::ET;
        let name = epoll::EventData::new_u64(conn.0.into());
        epoll::add(&self.epoll, &connection.remote.socket, name, interest)
            .map_err(|cause| Error::os("watching a peer's socket", cause))?;
        self.connections[conn.index()] = Some(connection);
        self.surface(conn, false);
        Ok(())
    }

    fn close(&mut self, conn: ConnId) {
        self.offers.try_remove(conn.index());
        let Some(connection) = self.connections.get_mut(conn.index()).and_then(Option::take) else {
            return;
        };
        for list in [&mut self.watched, &mut self.starved, &mut self.bulky, &mut self.ending] {
            list.retain(|other| *other != conn);
        }
        if !self.host.heap.identity.is_forked() {
            connection.close();
            // Closing the socket is not enough while a forked child holds it too.
            let _ = epoll::delete(&self.epoll, &connection.remote.socket);
        }
    }

    fn reserve(&mut self, conn: ConnId, len: usize) -> Option<&mut [u8]> {
        match self.connection(conn)?.producer.ready_inline(len) {
            // SAFETY: the peer leaves this room alone until it is committed.
            Some(mut room) => Some(unsafe { room.as_mut() }),
            None => self.any_room(conn, len),
        }
    }

    fn commit(&mut self, conn: ConnId, len: usize) {
        if len <= INLINE { self.publish(conn, len, 0) } else { self.publish_bulk(conn, len) }
    }

    fn send(&mut self, conn: ConnId, head: &[u8], body: &[u8]) -> bool {
        // A short body takes the fewest lines if it starts one. A long one is copied fastest between
        // places that lie alike in their lines.
        let long = body.len() >= 4096;
        let place = if long { body.as_ptr().addr() } else { 0 };
        let (len, skew) = (head.len() + body.len(), place.wrapping_sub(head.len()) % 64);
        let Some(room) = self.room(conn, len, skew) else { return false };
        let (front, back) = room.split_at_mut(head.len());
        front.copy_from_slice(head);
        if long {
            cpu::copy_long(back, body)
        } else {
            back.copy_from_slice(body)
        }
        self.publish(conn, len, skew);
        true
    }

    unsafe fn export(&mut self, conn: ConnId, span: Span<'_>, _: Access) -> Result<RemoteSpan> {
        let connection = self.connections.get_mut(conn.index()).and_then(Option::as_mut);
        Ok(connection.ok_or_else(not_connected)?.remote.export(&self.host.heap, span.range))
    }

    unsafe fn read(
        &mut self,
        conn: ConnId,
        into: Span<'_>,
        from: RemoteSpan,
        _: Token,
    ) -> Result<Posted> {
        let remote = &mut self.connection(conn).ok_or_else(not_connected)?.remote;
        // SAFETY: the caller's promise.
        unsafe { remote.read(into.range, from) }.map(|()| Posted::Done)
    }

    unsafe fn write(
        &mut self,
        conn: ConnId,
        from: Span<'_>,
        into: RemoteSpan,
        _: Token,
    ) -> Result<Posted> {
        let remote = &mut self.connection(conn).ok_or_else(not_connected)?.remote;
        // SAFETY: the caller's promise.
        unsafe { remote.write(from.range, into) }.map(|()| Posted::Done)
    }

    fn map(&mut self, conn: ConnId, remote: RemoteSpan, len: usize) -> Option<NonNull<u8>> {
        self.connection(conn).filter(|_| remote.key != 0)?.remote.map(remote, len).ok()
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        let connections = self.connections.iter().flatten().count() as u64;
        report("receive_buffer_bytes", connections * u64::from(RING + BULK));
        report("shm_watched_rings", self.watched.len() as u64);
        report("shm_barriers", self.barriers);
    }
}

impl Drop for ShmEndpoint {
    fn drop(&mut self) {
        if !self.host.heap.identity.is_forked() {
            self.connections.iter().flatten().for_each(Connection::close);
        }
    }
}
