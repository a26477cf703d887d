//! The provider contract, with its limits checked, over a table of connections.

use std::{os::fd::BorrowedFd, ptr::NonNull, sync::Arc};

use slab::Slab;
use weft_core::{
    Access, Blob, Capabilities, CompletionQueue, ConnId, Endpoint, Error, ErrorKind, Events,
    Limits, Posted, RemoteSpan, Result, Route, Span, Token,
};

use crate::{
    bell::{Bell, Button},
    connection::{Connection, Unfenced},
    domain::LoopbackDomain,
    memory::Local,
    pipe::Transfer,
};

pub(crate) struct LoopbackEndpoint {
    domain: LoopbackDomain,
    bell: Arc<Bell>,
    connections: Slab<Connection>,
    lanes: usize,
    unflushed: Vec<ConnId>,
    unfenced: Vec<Unfenced>,
    /// Reused by each poll, and by each reserved packet.
    ready: Vec<ConnId>,
    reserved: Vec<u8>,
}

impl LoopbackEndpoint {
    pub fn open(domain: LoopbackDomain) -> Result<Self> {
        Ok(Self {
            domain,
            bell: Arc::new(Bell::new()?),
            connections: Slab::new(),
            lanes: 0,
            unflushed: Vec::new(),
            unfenced: Vec::new(),
            ready: Vec::new(),
            reserved: Vec::new(),
        })
    }

    fn limits(&self) -> &Limits {
        &self.domain.pose.info.limits
    }

    fn add(&mut self, lane: bool) -> (ConnId, Blob) {
        let conn = ConnId(self.connections.vacant_key() as u32);
        let (connection, blob) =
            Connection::offer(&self.domain, Button(self.bell.clone(), conn), lane);
        self.connections.insert(connection);
        self.lanes += usize::from(lane);
        (conn, blob)
    }

    fn check_packet(&self, len: usize) {
        let limit = self.limits().packet;
        assert!((1..=limit).contains(&len), "a packet of {len} bytes is not within 1..={limit}");
    }

    fn note_unflushed(&mut self, conn: ConnId) {
        if self.domain.has(Capabilities::BATCHES) && self.unflushed.last() != Some(&conn) {
            self.unflushed.push(conn);
        }
    }

    /// Checks `span` as a device would when it is posted.
    fn local(&self, span: Span<'_>, limit: usize, access: Access) -> Result<Local> {
        let span = Local::new(span);
        if span.len > limit {
            let why = format!("{} bytes are above this operation's limit of {limit}", span.len);
            return Err(Error::new(ErrorKind::Invalid, why));
        }
        self.domain.registry.check(span, access).map(|()| span)
    }

    fn post(&mut self, conn: ConnId, what: Transfer, span: Local, token: Token) -> Result<Posted> {
        self.note_unflushed(conn);
        self.connections[conn.index()].post(what, span, token)
    }
}

// SAFETY: packets lie in their connection's `lent` batch, which only a poll or a close changes. An
// operation's outcome is recorded only once it has left its pipe's queue.
unsafe impl CompletionQueue for LoopbackEndpoint {
    fn poll(&mut self, events: &mut Events) {
        self.flush();
        if self.bell.is_rung() {
            self.bell.answer(&mut self.ready);
            for conn in self.ready.drain(..) {
                if let Some(connection) = self.connections.get_mut(conn.index()) {
                    connection.poll(conn, events);
                }
            }
        }
    }

    fn arm(&mut self) -> bool {
        self.flush();
        self.bell.arm()
    }

    fn wait_fd(&self) -> BorrowedFd<'_> {
        self.bell.fd()
    }
}

// SAFETY: spans are touched only with their pipe locked, and dropping a connection empties and breaks
// both of its pipes. Only a pose without `FENCE` leaves one unfenced.
unsafe impl Endpoint for LoopbackEndpoint {
    fn offer(&mut self, _: &Route) -> Result<(ConnId, Blob)> {
        Ok(self.add(false))
    }

    fn connect(&mut self, conn: ConnId, blob: Blob) -> Result<()> {
        self.connections[conn.index()].connect(&blob)?;
        // A send may have been refused before.
        self.bell.ring(conn);
        Ok(())
    }

    fn close(&mut self, conn: ConnId) {
        let Some(connection) = self.connections.try_remove(conn.index()) else { return };
        self.lanes -= usize::from(connection.lane);
        if self.domain.has(Capabilities::WRITE) && !self.domain.has(Capabilities::FENCE) {
            self.unfenced.retain(Unfenced::has_peer);
            self.unfenced.push(connection.close_unfenced());
        }
    }

    fn reserve(&mut self, conn: ConnId, len: usize) -> Option<&mut [u8]> {
        self.check_packet(len);
        if self.reserved.len() < len {
            self.reserved.resize(len, 0);
        }
        self.connections[conn.index()].has_room().then(|| &mut self.reserved[..len])
    }

    fn commit(&mut self, conn: ConnId, len: usize) {
        self.note_unflushed(conn);
        let sent = self.connections[conn.index()].send(&self.reserved[..len], &[]);
        assert!(sent, "a packet was committed that was not reserved");
    }

    fn send(&mut self, conn: ConnId, head: &[u8], body: &[u8]) -> bool {
        self.check_packet(head.len() + body.len());
        self.note_unflushed(conn);
        self.connections[conn.index()].send(head, body)
    }

    fn flush(&mut self) {
        while let Some(conn) = self.unflushed.pop() {
            if let Some(connection) = self.connections.get(conn.index()) {
                connection.flush();
            }
        }
    }

    unsafe fn gather(
        &mut self,
        conn: ConnId,
        head: &[u8],
        body: Span<'_>,
        token: Token,
    ) -> Result<Posted> {
        let limit = if self.connections[conn.index()].lane {
            self.limits().transfer
        } else {
            self.domain.need(Capabilities::GATHER)?;
            self.limits().gather.saturating_sub(head.len())
        };
        assert!(head.len() <= 128, "a gathered head of {} bytes is above 128", head.len());
        let body = self.local(body, limit, Access::empty())?;
        self.post(conn, Transfer::Gather(head.into()), body, token)
    }

    fn take(&mut self, conn: ConnId, into: &mut [u8]) -> usize {
        self.connections[conn.index()].take(into)
    }

    unsafe fn export(&mut self, _: ConnId, span: Span<'_>, access: Access) -> Result<RemoteSpan> {
        self.domain.need(Capabilities::READ | Capabilities::WRITE | Capabilities::MAP)?;
        self.domain.registry.export(Local::new(span), access)
    }

    unsafe fn read(
        &mut self,
        conn: ConnId,
        into: Span<'_>,
        from: RemoteSpan,
        token: Token,
    ) -> Result<Posted> {
        self.domain.need(Capabilities::READ)?;
        let into = self.local(into, self.limits().transfer, Access::LOCAL_WRITE)?;
        self.post(conn, Transfer::Read(from), into, token)
    }

    unsafe fn write(
        &mut self,
        conn: ConnId,
        from: Span<'_>,
        into: RemoteSpan,
        token: Token,
    ) -> Result<Posted> {
        self.domain.need(Capabilities::WRITE)?;
        let from = self.local(from, self.limits().transfer, Access::empty())?;
        self.post(conn, Transfer::Write(into), from, token)
    }

    fn map(&mut self, conn: ConnId, remote: RemoteSpan, len: usize) -> Option<NonNull<u8>> {
        self.connections[conn.index()].map(remote, len)
    }

    fn offer_lane(&mut self, _: &Route) -> Result<(ConnId, Blob)> {
        self.domain.need(Capabilities::LANES)?;
        if self.lanes >= self.limits().lanes {
            let why = format!("all {} lanes are in use; raise `Limits::lanes`", self.lanes);
            return Err(Error::new(ErrorKind::Exhausted, why));
        }
        Ok(self.add(true))
    }

    unsafe fn receive(&mut self, lane: ConnId, into: Span<'_>, token: Token) -> Result<Posted> {
        self.domain.need(Capabilities::LANES)?;
        let into = self.local(into, usize::MAX, Access::LOCAL_WRITE)?;
        Ok(self.connections[lane.index()].receive(into, token))
    }

    fn halt(&mut self, lane: ConnId) {
        self.connections[lane.index()].fail(&Error::new(ErrorKind::Closed, "the lane was halted"));
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        let buffers = self.connections.iter().map(|(_, connection)| connection.buffer_bytes());
        report("receive_buffer_bytes", buffers.sum::<usize>() as u64);
        report("registered_bytes", self.domain.registry.registered() as u64);
    }
}
