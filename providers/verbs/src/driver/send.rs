//! Posting to send queues: chained, inline where it fits, and seldom signalled.

use std::ptr::{self, NonNull};

use weft_core::{Error, Notice, Token};

use super::{
    complete::RequestId,
    domain::SEND_BLOCK,
    queues::Queues,
    sys::{self, Plain, ibv_send_flags as Flags},
};

/// How many requests share one doorbell at most.
const CHAIN: usize = 16;
/// One request in this many asks for a completion, which frees all before it.
const SIGNAL_EVERY: u32 = 20;

/// What to let go of when a request is known to be complete.
#[derive(Clone, Copy, Default)]
struct Held {
    buffer: Option<u32>,
    token: Option<Token>,
}

/// The requests of one queue pair that are not known to be complete. The counts wrap.
pub(super) struct SendQueue {
    ring: Box<[Held]>,
    pub posted: u32,
    retired: u32,
    /// What `posted` was after the last signalled request.
    signalled: u32,
    buffers: usize,
    /// How many of `buffers` came after the last signalled request.
    unsignalled: usize,
}

impl SendQueue {
    pub fn new(depth: usize) -> Self {
        let ring = vec![Held::default(); depth].into();
        Self { ring, posted: 0, retired: 0, signalled: 0, buffers: 0, unsignalled: 0 }
    }

    #[inline]
    fn at(&mut self, count: u32) -> &mut Held {
        &mut self.ring[count as usize & (self.ring.len() - 1)]
    }

    #[inline]
    fn is_full(&self) -> bool {
        self.posted.wrapping_sub(self.retired) as usize == self.ring.len()
    }

    /// Whether the request that brought `posted` to `count` is not yet retired.
    #[inline]
    pub fn is_pending(&self, count: u32) -> bool {
        self.posted.wrapping_sub(count) < self.posted.wrapping_sub(self.retired)
    }
}

/// Requests for one queue pair that wait for their doorbell.
pub(super) struct Chain {
    requests: [sys::ibv_send_wr; CHAIN],
    pieces: [[sys::ibv_sge; 2]; CHAIN],
    /// The bytes of inline requests, which the device copies when they are posted.
    staged: Vec<u8>,
    len: usize,
    wire: usize,
    /// The send buffer of the request that is being filled in, unless it is inline.
    buffer: Option<u32>,
    /// How many bytes were staged for that request.
    room: usize,
}

impl Chain {
    pub fn new(inline: usize) -> Box<Self> {
        Box::new(Self {
            requests: std::array::from_fn(|_| Plain::zero()),
            pieces: [[Plain::zero(); 2]; CHAIN],
            staged: vec![0; CHAIN * inline],
            len: 0,
            wire: 0,
            buffer: None,
            room: 0,
        })
    }
}

/// One entry of a send queue.
pub(super) struct Request {
    pub opcode: sys::ibv_wr_opcode::Type,
    pub label: u32,
    pub target: sys::wr_t,
    /// How many bytes of what was last [`staged`](Queues::stage) come first.
    pub staged: usize,
    /// The caller's own memory, which comes next.
    pub body: Option<sys::ibv_sge>,
    pub token: Option<Token>,
}

impl Queues {
    /// Whether `wire` takes another request, which is then the next in the chain.
    #[inline]
    pub fn admit(&mut self, wire: usize) -> bool {
        if self.chain.wire != wire || self.chain.len == CHAIN {
            self.flush();
            self.chain.wire = wire;
        }
        (self.chain.buffer, self.chain.room) = (None, 0);
        let full = self.wires[wire].sends.is_full();
        self.refused |= full;
        !full
    }

    /// Room for the first `len` bytes of the request that was just admitted.
    #[inline]
    pub fn stage(&mut self, len: usize, inline: bool) -> Option<NonNull<u8>> {
        let (start, lkey) = if inline {
            let at = self.chain.len * self.plan.inline;
            (NonNull::from(&mut self.chain.staged[at..at + len]).cast(), 0)
        } else {
            let buffer = self.next_buffer()?;
            self.chain.buffer = Some(buffer);
            let slot = self.send_pool.slots[buffer as usize];
            (slot.start, slot.lkey)
        };
        let addr = start.as_ptr().expose_provenance() as u64;
        self.chain.pieces[self.chain.len][0] = sys::ibv_sge { addr, length: 0, lkey };
        self.chain.room = len;
        Some(start)
    }

    /// Whether the next request is for `wire`, and has `len` bytes staged.
    #[inline]
    pub fn has_staged(&self, wire: usize, len: usize) -> bool {
        self.chain.wire == wire && (1..=self.chain.room).contains(&len)
    }

    /// A wire may hold as many send buffers as it leaves free, so that one whose peer has stalled
    /// cannot starve the others. One with no completion to wait for may always take another.
    #[inline]
    fn next_buffer(&mut self) -> Option<u32> {
        let sends = &self.wires[self.chain.wire].sends;
        let (held, waits) = (sends.buffers, sends.is_pending(sends.signalled));
        let pool = &mut self.send_pool;
        if held >= pool.free.len() {
            let small = pool.slots.len() + SEND_BLOCK <= self.plan.send_buffers;
            if !self.cramped && (small || (pool.free.is_empty() && !waits)) {
                self.cramped = pool
                    .grow(&self.device, SEND_BLOCK)
                    .inspect_err(|error| tracing::debug!(%error, "the send buffers cannot grow"))
                    .is_err();
            }
            if pool.free.is_empty() || (waits && held >= pool.free.len()) {
                self.refused = true;
                return None;
            }
        }
        pool.free.last().copied()
    }

    /// Adds the admitted request to the chain, and returns how many its wire has now posted.
    #[inline(always)]
    pub fn push(&mut self, request: Request) -> u32 {
        let (chain, pool) = (&mut *self.chain, &mut self.send_pool);
        let sends = &mut self.wires[chain.wire].sends;
        let buffer = chain.buffer.take();
        *sends.at(sends.posted) = Held { buffer, token: request.token };
        sends.posted = sends.posted.wrapping_add(1);
        let interval = SIGNAL_EVERY.min(sends.ring.len() as u32);
        let mut signal =
            request.token.is_some() || sends.posted.wrapping_sub(sends.signalled) >= interval;
        let mut flags = 0;
        if buffer.is_some() {
            pool.free.pop();
            sends.buffers += 1;
            sends.unsignalled += 1;
            self.unsignalled += 1;
            // A wire that falls idle keeps its unsignalled buffers, so only half may be such.
            signal |= 2 * self.unsignalled >= pool.slots.len() || sends.buffers >= pool.free.len();
        } else if request.staged > 0 {
            flags = Flags::IBV_SEND_INLINE.0;
            self.ledger.counters.inline_sends += 1;
        }
        if signal {
            flags |= Flags::IBV_SEND_SIGNALED.0;
            sends.signalled = sends.posted;
            self.unsignalled -= std::mem::take(&mut sends.unsignalled);
        }
        // No piece is empty: some cards take a length of zero to mean 2 GiB.
        let pieces = &mut chain.pieces[chain.len];
        pieces[0].length = request.staged as u32;
        let mut count = usize::from(request.staged > 0);
        if let Some(body) = request.body {
            pieces[count] = body;
            count += 1;
        }
        let entry = &mut chain.requests[chain.len];
        entry.wr_id = RequestId::Send { wire: chain.wire, count: sends.posted }.pack();
        entry.num_sge = count as _;
        entry.opcode = request.opcode;
        entry.send_flags = flags;
        entry.imm_data_invalidated_rkey_union.imm_data = request.label.to_be();
        entry.wr = request.target;
        (chain.len, chain.room) = (chain.len + 1, 0);
        sends.posted
    }

    /// Rings the doorbell for the chain, if there is one.
    #[inline]
    pub fn flush(&mut self) {
        if self.chain.len > 0 {
            self.post_chain();
        }
    }

    fn post_chain(&mut self) {
        let chain = &mut *self.chain;
        let (len, wire) = (std::mem::take(&mut chain.len), chain.wire);
        chain.room = 0;
        let Some(qp) = &self.wires[wire].qp else { return };
        let mut first = ptr::null_mut();
        for (request, pieces) in chain.requests[..len].iter_mut().zip(&mut chain.pieces).rev() {
            request.sg_list = pieces.as_mut_ptr();
            request.next = first;
            first = request;
        }
        self.ledger.counters.work_requests += len as u64;
        self.ledger.counters.doorbells += 1;
        // SAFETY: the requests are well formed, and what they name is held until they are retired.
        let posted = unsafe { sys::ibv_post_send(qp.raw(), first, &mut ptr::null_mut()) };
        if let Err(cause) = sys::status(posted) {
            self.fail(wire, || Error::os("posting a send", cause));
        }
    }

    /// Ends the first `count` requests of a wire with `result`.
    pub fn retire(&mut self, wire: usize, count: u32, result: Result<usize, &Error>) {
        let wire = &mut self.wires[wire];
        let sends = &mut wire.sends;
        while sends.is_pending(count) {
            let Held { buffer, token } = *sends.at(sends.retired);
            sends.retired = sends.retired.wrapping_add(1);
            if let Some(buffer) = buffer {
                self.send_pool.free.push(buffer);
                sends.buffers -= 1;
            }
            if let (Some(token), Some(conn)) = (token, wire.owner) {
                let result = result.map_err(Error::clone);
                self.ledger.notices.push(Notice::Done { conn, token, result });
            }
        }
        if result.is_err() {
            self.unsignalled -= std::mem::take(&mut sends.unsignalled);
        }
        self.departed.retain(|(count, _)| sends.is_pending(*count));
        self.relieved |= self.refused;
    }
}
