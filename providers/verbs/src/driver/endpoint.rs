//! Connections, on queues that exist only while there is one.

use std::{
    mem,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    ptr::{self, NonNull},
    sync::Arc,
    time::{Duration, Instant},
};

use rustix::event::epoll;
use slab::Slab;
use weft_core::{
    Access, Blob, CompletionQueue, ConnId, Endpoint, Error, ErrorKind, Events, Notice, Packet,
    Posted, RemoteSpan, Result, Route, Span, Token,
};

use super::{
    domain::{GRH, NONCE, Shared},
    objects::{Ah, QKEY_MASK},
    pool::Pool,
    queues::{Ledger, Queues},
    receive::Receives,
    send::Request,
    sys::{self, ibv_wr_opcode::*},
};
use crate::{
    Mode,
    card::{Card, Purpose},
};

mod connect;
mod progress;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Offered,
    Open,
    /// Failed or halted. Its wire is stopped.
    Stopped,
    /// Its queues are gone, so `wire` means nothing.
    Lost,
}

struct Conn {
    state: State,
    wire: usize,
    ours: Card,
    /// The peer's label and nonce.
    label: u32,
    nonce: u64,
    /// Where datagrams go.
    target: sys::ud_t,
    address: Option<Ah>,
    /// How many requests its wire had posted after its last packet.
    sent: Option<u32>,
}

// The fields are in the order in which they must be dropped.
pub(super) struct VerbsEndpoint {
    queues: Option<Queues>,
    conns: Slab<Conn>,
    lanes: usize,
    /// The key of the datagram queue pair.
    qkey: u32,
    /// Buffers of lost queues, until the caller has finished with the packets in them.
    orphans: Vec<Pool>,
    /// In use only while there are no queues.
    ledger: Ledger,
    /// When the send pool may try to grow again.
    retry: Option<Instant>,
    /// When to look again whether the device is being removed.
    next_check: Option<Instant>,
    epoll: OwnedFd,
    shared: Arc<Shared>,
}

// SAFETY: its pointers lead to what it alone owns, and libibverbs is tied to no thread.
unsafe impl Send for VerbsEndpoint {}

impl VerbsEndpoint {
    pub fn new(shared: Arc<Shared>) -> Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)
            .map_err(|cause| Error::os("creating an epoll set", cause))?;
        Ok(Self {
            queues: None,
            conns: Slab::new(),
            lanes: 0,
            qkey: 0,
            orphans: Vec::new(),
            ledger: Ledger::default(),
            retry: None,
            next_check: None,
            epoll,
            shared,
        })
    }

    fn ledger(&mut self) -> &mut Ledger {
        self.queues.as_mut().map_or(&mut self.ledger, |queues| &mut queues.ledger)
    }

    /// Makes the next request one for `conn`, if it is open and has room.
    #[inline]
    fn admit(&mut self, conn: ConnId) -> Option<(&mut Queues, &Conn)> {
        let (queues, conn) = (self.queues.as_mut()?, self.conns.get(conn.index())?);
        queues.refused |= conn.state == State::Offered;
        (conn.state == State::Open && queues.admit(conn.wire)).then_some((queues, conn))
    }

    /// `span` as the device names it, or `None` if it is empty.
    fn piece(&self, span: Span<'_>, limit: usize) -> Result<Option<sys::ibv_sge>> {
        let (addr, len) = (span.range.as_ptr().expose_provenance() as u64, span.range.len());
        self.shared.plan.refuse_if_datagrams()?;
        if len > limit {
            let why = format!("{len} bytes are more than the {limit} that one request carries");
            return Err(Error::new(ErrorKind::Invalid, why));
        }
        if len == 0 {
            return Ok(None);
        }
        Ok(Some(sys::ibv_sge { addr, length: len as u32, lkey: self.key(span)? as u32 }))
    }

    /// A key of a lost device may mean other memory on its successor, and the other way round.
    fn key(&self, span: Span<'_>) -> Result<u64> {
        let Some(region) = span.region else {
            return Err(Error::new(ErrorKind::Invalid, "verbs works only on registered memory"));
        };
        if !region.is_live() || self.queues.as_ref().is_some_and(|it| !it.device.is_live()) {
            return Err(Error::new(ErrorKind::Io, "the RDMA device was lost; register again"));
        }
        Ok(region.key())
    }

    fn access(
        &mut self,
        opcode: Type,
        conn: ConnId,
        local: Span<'_>,
        remote: RemoteSpan,
        token: Token,
    ) -> Result<Posted> {
        let Some(body) = self.piece(local, self.shared.info.limits.transfer)? else {
            return Ok(Posted::Done);
        };
        let Some((queues, _)) = self.admit(conn) else { return Ok(Posted::Full) };
        let rdma = sys::rdma_t { remote_addr: remote.address, rkey: remote.key as u32 };
        let (target, body, token) = (sys::wr_t { rdma }, Some(body), Some(token));
        queues.push(Request { opcode, label: 0, target, staged: 0, body, token });
        Ok(Posted::Pending)
    }

    fn is_lane(&self, conn: ConnId) -> bool {
        self.conns.get(conn.index()).is_some_and(|conn| conn.ours.purpose == Purpose::Lane)
    }
}

impl Conn {
    #[inline]
    fn send(&self, staged: usize, body: Option<sys::ibv_sge>, token: Option<Token>) -> Request {
        let target = sys::wr_t { ud: self.target };
        Request { opcode: IBV_WR_SEND_WITH_IMM, label: self.label, target, staged, body, token }
    }
}

// SAFETY: a span is touched until its request is retired, which is reported, or its queue pair is
// destroyed, which closing and dropping do at once and which also shuts the peer out.
unsafe impl Endpoint for VerbsEndpoint {
    fn offer(&mut self, route: &Route) -> Result<(ConnId, Blob)> {
        self.add(self.shared.plan.purpose(), route)
    }

    fn offer_lane(&mut self, route: &Route) -> Result<(ConnId, Blob)> {
        self.shared.plan.refuse_if_datagrams()?;
        if self.lanes == self.shared.info.limits.lanes {
            let why = format!("all {} lanes are in use; raise verbs.lanes", self.lanes);
            return Err(Error::new(ErrorKind::Exhausted, why));
        }
        self.add(Purpose::Lane, route).inspect(|_| self.lanes += 1)
    }

    fn connect(&mut self, conn: ConnId, blob: Blob) -> Result<()> {
        self.join(conn, &blob.bytes)
    }

    fn close(&mut self, conn: ConnId) {
        self.remove(conn);
    }

    fn halt(&mut self, lane: ConnId) {
        if self.is_lane(lane) {
            self.stop(lane, &Error::new(ErrorKind::Cancelled, "the lane was halted"));
        }
    }

    #[inline]
    fn reserve(&mut self, conn: ConnId, len: usize) -> Option<&mut [u8]> {
        let (queues, conn) = self.admit(conn)?;
        let prefix = queues.plan.prefix();
        assert!(len <= queues.plan.packet - prefix, "a packet of {len} bytes is over the limit");
        let start = queues.stage(prefix + len, prefix + len <= queues.plan.inline)?;
        // SAFETY: that many initialised bytes were staged, and nothing else uses them until commit.
        unsafe {
            if prefix > 0 {
                start.cast().write(conn.nonce.to_le_bytes());
            }
            Some(std::slice::from_raw_parts_mut(start.add(prefix).as_ptr(), len))
        }
    }

    #[inline]
    fn commit(&mut self, conn: ConnId, len: usize) {
        if let Some(queues) = &mut self.queues {
            let conn = &mut self.conns[conn.index()];
            let len = queues.plan.prefix() + len;
            // Otherwise a safe call could have libibverbs read memory that is not ours.
            let reserved = conn.state == State::Open && queues.has_staged(conn.wire, len);
            assert!(reserved, "a commit must follow the reserve of its bytes");
            conn.sent = Some(queues.push(conn.send(len, None, None)));
        }
    }

    fn flush(&mut self) {
        if let Some(queues) = &mut self.queues {
            queues.flush();
        }
    }

    unsafe fn gather(
        &mut self,
        conn: ConnId,
        head: &[u8],
        body: Span<'_>,
        token: Token,
    ) -> Result<Posted> {
        let (limits, lane) = (&self.shared.info.limits, self.is_lane(conn));
        let room = if lane { limits.transfer } else { limits.gather.saturating_sub(head.len()) };
        let body = self.piece(body, room)?;
        let Some((queues, conn)) = self.admit(conn) else { return Ok(Posted::Full) };
        if !head.is_empty() {
            assert!(!lane && head.len() <= queues.plan.packet, "a gathered head is over the limit");
            let Some(start) = queues.stage(head.len(), false) else { return Ok(Posted::Full) };
            // SAFETY: that many bytes were staged.
            unsafe { ptr::copy_nonoverlapping(head.as_ptr(), start.as_ptr(), head.len()) };
        }
        queues.push(conn.send(head.len(), body, Some(token)));
        if lane {
            // A lane's message must leave with no further call.
            queues.flush();
        }
        Ok(Posted::Pending)
    }

    unsafe fn export(&mut self, _: ConnId, span: Span<'_>, _: Access) -> Result<RemoteSpan> {
        let key = if self.piece(span, usize::MAX)?.is_some() { self.key(span)? >> 32 } else { 0 };
        Ok(RemoteSpan { address: span.range.addr().get() as u64, key, mapped: false })
    }

    unsafe fn read(
        &mut self,
        conn: ConnId,
        into: Span<'_>,
        from: RemoteSpan,
        token: Token,
    ) -> Result<Posted> {
        self.access(IBV_WR_RDMA_READ, conn, into, from, token)
    }

    unsafe fn write(
        &mut self,
        conn: ConnId,
        from: Span<'_>,
        into: RemoteSpan,
        token: Token,
    ) -> Result<Posted> {
        self.access(IBV_WR_RDMA_WRITE, conn, from, into, token)
    }

    unsafe fn receive(&mut self, lane: ConnId, into: Span<'_>, token: Token) -> Result<Posted> {
        // No message is longer than a transfer, so the rest of a longer buffer is never needed.
        let len = into.range.len().min(self.shared.info.limits.transfer);
        let range = NonNull::slice_from_raw_parts(into.range.cast(), len);
        let piece = self.piece(Span { range, ..into }, len)?;
        Ok(match (&mut self.queues, self.conns.get(lane.index())) {
            (Some(queues), Some(Conn { state: State::Offered | State::Open, wire, .. })) => {
                // SAFETY: the caller's promise.
                unsafe { queues.receive(*wire, piece, token) }
            }
            _ => Posted::Full,
        })
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        let queues = self.queues.as_ref();
        let counters = &queues.map_or(&self.ledger, |queues| &queues.ledger).counters;
        let wires = || queues.into_iter().flat_map(|queues| &queues.wires).map(|(_, wire)| wire);
        let own = wires().filter_map(|wire| match &wire.receives {
            Receives::Own(pool) => Some(pool),
            _ => None,
        });
        let shared = queues.and_then(|queues| queues.shared.as_ref()).map(|shared| &shared.pool);
        for (name, value) in [
            ("work_requests", counters.work_requests),
            ("inline_sends", counters.inline_sends),
            ("doorbells", counters.doorbells),
            ("send_completions", counters.send_completions),
            ("receive_completions", counters.receive_completions),
            ("srq_limit_events", counters.srq_limit_events),
            ("srq_growths", counters.srq_growths),
            ("stray_packets", counters.stray_packets),
            ("queue_pair_failures", counters.queue_pair_failures),
            ("device_losses", counters.device_losses),
            ("queue_pairs", wires().filter(|wire| wire.qp.is_some()).count() as u64),
            ("completion_queues", queues.map_or(0, |queues| queues.cqs.len()) as u64),
            ("receive_buffer_bytes", own.chain(shared).map(Pool::bytes).sum::<usize>() as u64),
            ("send_buffer_bytes", queues.map_or(0, |queues| queues.send_pool.bytes()) as u64),
        ] {
            report(name, value);
        }
    }
}
