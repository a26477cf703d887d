//! Posting receives: a connection's own buffers, the shared queue, or the caller's on a lane.

use std::{
    collections::VecDeque,
    ffi::c_void,
    io,
    ptr::{self, NonNull},
    sync::Arc,
};

use weft_core::{ConnId, Error, Posted, Result, Token};

use super::{
    complete::RequestId,
    device::Device,
    domain::Plan,
    objects::Srq,
    pool::Pool,
    queues::Queues,
    sys::{self, Plain},
};

/// Where a wire's messages land.
pub(super) enum Receives {
    Shared,
    Own(Pool),
    /// The tokens of the posted receives, in order.
    Lane(VecDeque<Token>),
}

impl Receives {
    pub fn awaits_any(&self) -> bool {
        matches!(self, Self::Lane(tokens) if !tokens.is_empty())
    }
}

/// A receive buffer that holds a packet.
#[derive(Clone, Copy)]
pub(super) struct Lent {
    /// The wire that the packet came on. On the shared queue, that wire may be gone.
    pub wire: u32,
    pub slot: u32,
}

/// A packet that no poll has reported yet.
pub(super) struct Arrival {
    /// For a datagram, only what its sender claims.
    pub conn: ConnId,
    pub bytes: NonNull<[u8]>,
    pub buffer: Lent,
}

/// The receive queue that all peers share, after Sur et al. Polling refills it. When it runs low
/// all the same, the device says so, and it doubles.
pub(super) struct SharedQueue {
    pub srq: Srq,
    pub pool: Pool,
}

impl SharedQueue {
    pub fn new(device: &Arc<Device>, plan: &Plan, context: *mut c_void) -> Result<Self> {
        let pool = Pool::new(device, plan.receive_bytes, plan.receives)?;
        let mut shared = Self { srq: Srq::new(device, plan.max_receives, context)?, pool };
        shared.refill().map_err(|cause| Error::os("filling the shared receive queue", cause))?;
        shared.watch(plan);
        Ok(shared)
    }

    fn refill(&mut self) -> io::Result<()> {
        let srq = self.srq.raw();
        // SAFETY: the queue is alive, and is destroyed before its pool.
        let post = |first| unsafe { sys::ibv_post_srq_recv(srq, first, &mut ptr::null_mut()) };
        post_free(&mut self.pool, |slot| RequestId::Shared { slot }, post)
    }

    /// Arms the limit. If the queue is below it already no event may come, but then the completions
    /// that emptied it wake the endpoint, whose poll refills it.
    fn watch(&self, plan: &Plan) {
        let size = self.pool.slots.len();
        if size < plan.max_receives
            && let Err(error) = self.srq.watch(size.div_ceil(8))
        {
            tracing::warn!(%error, "the shared receive queue cannot grow; set verbs.receives");
        }
    }
}

/// Posts all the free buffers of `pool`, in chains.
fn post_free(
    pool: &mut Pool,
    id: impl Fn(u32) -> RequestId,
    post: impl Fn(*mut sys::ibv_recv_wr) -> i32,
) -> io::Result<()> {
    use std::mem::MaybeUninit;
    const CHAIN: usize = 32;
    let mut entries = [const { MaybeUninit::<(sys::ibv_recv_wr, sys::ibv_sge)>::uninit() }; CHAIN];
    let posted = pool.free.chunks(CHAIN).try_for_each(|slots| {
        let mut next = ptr::null_mut();
        for (&slot, entry) in slots.iter().zip(&mut entries) {
            let buffer = pool.slots[slot as usize];
            let addr = buffer.start.as_ptr().expose_provenance() as u64;
            let (request, piece) = entry.write((
                sys::ibv_recv_wr { wr_id: id(slot).pack(), next, num_sge: 1, ..Plain::zero() },
                sys::ibv_sge { addr, length: pool.slot_bytes as u32, lkey: buffer.lkey },
            ));
            request.sg_list = piece;
            next = request;
        }
        sys::status(post(next))
    });
    pool.free.clear();
    posted
}

impl Queues {
    /// Takes back the buffers of the last poll's packets, and posts them again.
    #[inline]
    pub fn reclaim(&mut self) {
        if let Some(shared) = &mut self.shared {
            shared.pool.free.extend(self.lent.drain(..).map(|lent| lent.slot));
            if !shared.pool.free.is_empty() && shared.refill().is_err() {
                self.ruin("the shared receive queue refuses buffers");
            }
            return;
        }
        while let Some(Lent { wire, slot }) = self.lent.pop() {
            if let Receives::Own(pool) = &mut self.wires[wire as usize].receives {
                pool.free.push(slot);
            }
            if self.lent.last().is_none_or(|next| next.wire != wire) {
                self.refill(wire as usize);
            }
        }
    }

    /// Posts the free buffers of a wire that has its own.
    pub fn refill(&mut self, index: usize) {
        let wire = &mut self.wires[index];
        let (Receives::Own(pool), Some(qp)) = (&mut wire.receives, &wire.qp) else { return };
        // SAFETY: the queue pair is alive, and is destroyed before its pool.
        let post = |first| unsafe { sys::ibv_post_recv(qp.raw(), first, &mut ptr::null_mut()) };
        if let Err(cause) = post_free(pool, |slot| RequestId::Own { wire: index, slot }, post) {
            self.fail(index, || Error::os("posting a receive", cause));
        }
    }

    /// Answers the limit event.
    pub fn grow_shared(&mut self) {
        let Some(shared) = &mut self.shared else { return };
        self.ledger.counters.srq_limit_events += 1;
        let size = shared.pool.slots.len();
        let grown = shared.pool.grow(&self.device, size.min(self.plan.max_receives - size));
        if shared.refill().is_err() {
            return self.ruin("the shared receive queue refuses buffers");
        }
        match grown {
            Ok(()) => {
                self.ledger.counters.srq_growths += 1;
                shared.watch(&self.plan);
            }
            // Senders wait for the buffers that it has, so this costs only speed.
            Err(error) => {
                tracing::warn!(%error, "the shared receive queue stays at {size} buffers")
            }
        }
    }

    /// Drops the packets of a wire that is being removed.
    pub fn discard_packets(&mut self, wire: usize) {
        let theirs = |buffer: &Lent| buffer.wire as usize == wire;
        let unreported = self.arrived.extract_if(.., |arrival| theirs(&arrival.buffer));
        self.lent.extend(unreported.map(|arrival| arrival.buffer));
        if self.shared.is_none() {
            self.lent.retain(|buffer| !theirs(buffer));
        }
    }

    /// Posts `piece` as the next receive of a lane.
    ///
    /// # Safety
    /// The memory stays valid until the receive is reported or the wire is stopped.
    pub unsafe fn receive(
        &mut self,
        index: usize,
        mut piece: Option<sys::ibv_sge>,
        token: Token,
    ) -> Posted {
        let wire = &mut self.wires[index];
        let (Receives::Lane(tokens), Some(qp)) = (&mut wire.receives, &wire.qp) else {
            return Posted::Full;
        };
        if tokens.len() == self.plan.depth {
            self.refused = true;
            return Posted::Full;
        }
        let mut request = sys::ibv_recv_wr {
            wr_id: RequestId::Lane { wire: index }.pack(),
            next: ptr::null_mut(),
            num_sge: piece.is_some().into(),
            sg_list: piece.as_mut().map_or(ptr::null_mut(), ptr::from_mut),
        };
        // SAFETY: the queue pair is alive, and the memory is the caller's promise.
        match sys::status(unsafe {
            sys::ibv_post_recv(qp.raw(), &mut request, &mut ptr::null_mut())
        }) {
            Ok(()) => {
                tokens.push_back(token);
                Posted::Pending
            }
            Err(cause) => {
                self.fail(index, || Error::os("posting a receive", cause));
                Posted::Full
            }
        }
    }
}
