//! The wrapped endpoint, where the faults happen.

use std::{
    collections::{BTreeMap, VecDeque},
    mem,
    os::fd::BorrowedFd,
    ptr::NonNull,
    time::Instant,
};

use weft_core::{
    Access, Blob, CompletionQueue, ConnId, Endpoint, Events, Notice, Packet, Posted, RemoteSpan,
    Result, Route, Span, Token,
};

use super::{Faults, injected};

struct Conn {
    lane: bool,
    cut: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Operation {
    Gather,
    Transfer,
    Receive,
}

pub(super) struct FaultyEndpoint {
    inner: Box<dyn Endpoint>,
    faults: Faults,
    reliable: bool,
    conns: BTreeMap<ConnId, Conn>,
    outages: u64,
    polls: u64,
    /// Whether an operation was refused since the last poll. Nothing would wake its caller.
    refused: bool,
    /// Packets, each with the poll that reports it.
    late: Vec<(u64, ConnId, Vec<u8>)>,
    /// The late packets of the last poll.
    lent: Vec<(u64, ConnId, Vec<u8>)>,
    /// Notices in order, each with the first poll that may report it.
    notices: VecDeque<(u64, Notice)>,
    /// Where a packet for a cut connection is written.
    void: Option<Vec<u8>>,
    found: Events,
}

fn conn_of(notice: &Notice) -> ConnId {
    let (Notice::Done { conn, .. } | Notice::More(conn) | Notice::Failed(conn, _)) = notice;
    *conn
}

impl FaultyEndpoint {
    pub(super) fn new(inner: Box<dyn Endpoint>, faults: Faults, reliable: bool) -> Self {
        let outages = faults.state().outages;
        Self {
            inner,
            faults,
            reliable,
            conns: BTreeMap::new(),
            outages,
            polls: 0,
            refused: false,
            late: Vec::new(),
            lent: Vec::new(),
            notices: VecDeque::new(),
            void: None,
            found: Events::default(),
        }
    }

    fn opened(&mut self, route: &Route, lane: bool) -> Result<(ConnId, Blob)> {
        self.notice_outage();
        self.faults.admit()?;
        let (conn, blob) =
            if lane { self.inner.offer_lane(route) } else { self.inner.offer(route) }?;
        self.conns.insert(conn, Conn { lane, cut: false });
        Ok((conn, blob))
    }

    fn notice_outage(&mut self) {
        let outages = self.faults.state().outages;
        if mem::replace(&mut self.outages, outages) != outages {
            self.conns.keys().copied().collect::<Vec<_>>().into_iter().for_each(|id| self.cut(id));
        }
    }

    fn is_cut(&self, conn: ConnId) -> bool {
        self.conns.get(&conn).is_some_and(|conn| conn.cut)
    }

    fn is_lane(&self, conn: ConnId) -> bool {
        self.conns.get(&conn).is_some_and(|conn| conn.lane)
    }

    fn cut(&mut self, id: ConnId) {
        if self.conns.get_mut(&id).is_some_and(|conn| !mem::replace(&mut conn.cut, true)) {
            self.faults.state().counts.cuts += 1;
            self.late.retain(|(_, conn, _)| *conn != id);
            self.hold(Notice::Failed(id, injected("the connection was cut")));
        }
    }

    fn hold(&mut self, notice: Notice) {
        self.notices.push_back((self.polls + self.faults.a_few_polls(), notice));
    }

    /// Takes a step on `conn`. False if the connection is cut, now or already.
    fn step(&mut self, conn: ConnId) -> bool {
        self.notice_outage();
        if !self.is_cut(conn) && self.faults.step() {
            self.cut(conn);
        }
        !self.is_cut(conn)
    }

    /// Takes a step with a packet. False if the packet is lost to a cut.
    fn carries(&mut self, conn: ConnId) -> bool {
        let carried = self.step(conn);
        self.faults.state().counts.lost += u64::from(!carried);
        carried
    }

    fn refuses(&mut self) -> bool {
        let refuses = self.faults.roll(|rates| rates.refusal, |counts| &mut counts.refused);
        self.refused |= refuses;
        refuses
    }

    fn delays(&self) -> bool {
        self.faults.roll(|rates| rates.delay, |counts| &mut counts.delayed)
    }

    fn post(
        &mut self,
        (operation, conn, span, token): (Operation, ConnId, Span<'_>, Token),
        start: impl FnOnce(&mut dyn Endpoint) -> Result<Posted>,
    ) -> Result<Posted> {
        if self.refuses() {
            return Ok(Posted::Full);
        }
        if operation == Operation::Transfer
            && self.faults.roll(|rates| rates.transfer_failure, |n| &mut n.failed_transfers)
        {
            return Err(injected("the transfer failed"));
        }
        if span.region.is_some_and(|region| !region.is_live()) {
            // As a device does when it is given a key that it does not know.
            self.cut(conn);
        }
        let is_packet = operation == Operation::Gather && !self.is_lane(conn);
        if is_packet && !self.carries(conn) {
            return Ok(Posted::Done);
        }
        let result = if !is_packet && !self.step(conn) {
            Err(injected("the connection was cut"))
        } else {
            match start(&mut *self.inner)? {
                Posted::Done if operation != Operation::Receive && self.delays() => Ok(0),
                posted => return Ok(posted),
            }
        };
        self.hold(Notice::Done { conn, token, result });
        Ok(Posted::Pending)
    }

    fn arrived(&mut self, packet: Packet, events: &mut Events) {
        if !self.carries(packet.conn) {
            return;
        }
        if !self.reliable {
            let faults = &self.faults;
            if faults.roll(|rates| rates.loss, |counts| &mut counts.lost) {
                return;
            }
            let held = faults.roll(|rates| rates.reordering, |counts| &mut counts.reordered);
            let twice = faults.roll(|rates| rates.duplication, |counts| &mut counts.duplicated);
            for _ in 0..u8::from(held) + u8::from(twice) {
                // SAFETY: the inner poll has only just reported the packet.
                let copy = unsafe { packet.bytes.as_ref() }.to_vec();
                self.late.push((self.polls + faults.a_few_polls(), packet.conn, copy));
            }
            if held {
                return;
            }
        }
        events.packets.push(packet);
    }

    fn noticed(&mut self, mut notice: Notice, events: &mut Events) {
        match &mut notice {
            Notice::More(conn) | Notice::Failed(conn, _) if self.is_cut(*conn) => return,
            Notice::More(_) => return events.notices.push(notice),
            Notice::Failed(conn, _) => self.late.retain(|(_, on, _)| on != conn),
            Notice::Done { conn, result, .. } => {
                // The operation took effect, but its poster never learns that. A lane must not lie.
                if !self.step(*conn) && !self.is_lane(*conn) {
                    *result = Err(injected("the connection was cut"));
                }
                if self.delays() {
                    return self.hold(notice);
                }
            }
        }
        self.notices.push_back((self.polls, notice));
    }
}

// SAFETY: packets are the inner endpoint's, under the same rules, or copies that live until the
// next poll. A `Done` is the inner endpoint's, no earlier, or for an operation that it never saw.
unsafe impl CompletionQueue for FaultyEndpoint {
    fn poll(&mut self, events: &mut Events) {
        self.polls += 1;
        self.refused = false;
        self.notice_outage();
        let mut found = mem::take(&mut self.found);
        self.inner.poll(&mut found);
        found.packets.drain(..).for_each(|packet| self.arrived(packet, events));
        found.notices.drain(..).for_each(|notice| self.noticed(notice, events));
        self.found = found;

        let now = self.polls;
        self.lent = self.late.extract_if(.., |(due, ..)| *due <= now).collect();
        events.packets.extend(self.lent.iter().map(|(_, conn, bytes)| Packet::new(*conn, bytes)));
        let due = self.notices.iter().take_while(|(due, _)| *due <= now).count();
        events.notices.extend(self.notices.drain(..due).map(|(_, notice)| notice));
    }

    fn arm(&mut self) -> bool {
        self.notice_outage();
        self.inner.arm() && !self.refused && self.late.is_empty() && self.notices.is_empty()
    }

    fn wait_fd(&self) -> BorrowedFd<'_> {
        self.inner.wait_fd()
    }

    fn service(&mut self, now: Instant) -> Option<Instant> {
        self.inner.service(now)
    }
}

// SAFETY: only the inner endpoint touches a span, and closing or dropping this one reaches it.
unsafe impl Endpoint for FaultyEndpoint {
    fn offer(&mut self, route: &Route) -> Result<(ConnId, Blob)> {
        self.opened(route, false)
    }

    fn offer_lane(&mut self, route: &Route) -> Result<(ConnId, Blob)> {
        self.opened(route, true)
    }

    fn connect(&mut self, conn: ConnId, blob: Blob) -> Result<()> {
        self.faults.admit()?;
        self.inner.connect(conn, blob)
    }

    fn close(&mut self, conn: ConnId) {
        self.conns.remove(&conn);
        self.late.retain(|(_, on, _)| *on != conn);
        self.notices.retain(|(_, notice)| conn_of(notice) != conn);
        self.inner.close(conn);
    }

    fn reserve(&mut self, conn: ConnId, len: usize) -> Option<&mut [u8]> {
        if self.refuses() {
            None
        } else if self.carries(conn) {
            self.inner.reserve(conn, len)
        } else {
            Some(self.void.insert(vec![0; len]))
        }
    }

    fn commit(&mut self, conn: ConnId, len: usize) {
        if self.void.take().is_none() {
            self.inner.commit(conn, len);
        }
    }

    fn send(&mut self, conn: ConnId, head: &[u8], body: &[u8]) -> bool {
        !self.refuses() && (!self.carries(conn) || self.inner.send(conn, head, body))
    }

    fn flush(&mut self) {
        self.inner.flush();
    }

    unsafe fn gather(
        &mut self,
        conn: ConnId,
        head: &[u8],
        body: Span<'_>,
        token: Token,
    ) -> Result<Posted> {
        // SAFETY: the caller's promise is passed on.
        let start = |inner: &mut dyn Endpoint| unsafe { inner.gather(conn, head, body, token) };
        self.post((Operation::Gather, conn, body, token), start)
    }

    fn take(&mut self, conn: ConnId, into: &mut [u8]) -> usize {
        if self.step(conn) { self.inner.take(conn, into) } else { 0 }
    }

    unsafe fn export(
        &mut self,
        conn: ConnId,
        span: Span<'_>,
        access: Access,
    ) -> Result<RemoteSpan> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.inner.export(conn, span, access) }
    }

    unsafe fn read(
        &mut self,
        conn: ConnId,
        into: Span<'_>,
        from: RemoteSpan,
        token: Token,
    ) -> Result<Posted> {
        // SAFETY: the caller's promise is passed on.
        let start = |inner: &mut dyn Endpoint| unsafe { inner.read(conn, into, from, token) };
        self.post((Operation::Transfer, conn, into, token), start)
    }

    unsafe fn write(
        &mut self,
        conn: ConnId,
        from: Span<'_>,
        into: RemoteSpan,
        token: Token,
    ) -> Result<Posted> {
        // SAFETY: the caller's promise is passed on.
        let start = |inner: &mut dyn Endpoint| unsafe { inner.write(conn, from, into, token) };
        self.post((Operation::Transfer, conn, from, token), start)
    }

    fn map(&mut self, conn: ConnId, remote: RemoteSpan, len: usize) -> Option<NonNull<u8>> {
        self.inner.map(conn, remote, len)
    }

    unsafe fn receive(&mut self, lane: ConnId, into: Span<'_>, token: Token) -> Result<Posted> {
        // SAFETY: the caller's promise is passed on.
        let start = |inner: &mut dyn Endpoint| unsafe { inner.receive(lane, into, token) };
        self.post((Operation::Receive, lane, into, token), start)
    }

    fn halt(&mut self, lane: ConnId) {
        self.inner.halt(lane);
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        self.inner.counters(report);
    }
}
