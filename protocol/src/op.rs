//! Operations: what they own, and how each completes exactly once.

use weft_core::{Error, ErrorKind, Memory, Result};

use crate::{Engine, Envelope, PeerId, Selector, Space, registration::Lease, remote::Request};

/// A posted operation. Ids are never reused within an endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct OpId {
    pub(crate) serial: u64,
    pub(crate) slot: u32,
}

/// The end of a posted operation.
#[derive(Debug)]
pub struct Completion {
    /// The operation.
    pub op: OpId,
    /// The number that it was posted with.
    pub context: u64,
    /// The memory that it owned. A receive filled the first `envelope.len` bytes, or all that fit.
    pub memory: Memory,
    /// Its peer, and for a message its tag and length.
    pub envelope: Envelope,
    /// Whether it worked.
    pub result: Result<()>,
}

/// The answer to a cancel. The operation completes once in every case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cancel {
    /// It had no effect, and completes with [`Cancelled`](weft_core::ErrorKind::Cancelled).
    Cancelled,
    /// It completes as it would have.
    TooLate,
    /// The receiver knows of the message and has been asked. The completion gives its answer.
    Asked,
}

/// How an operation is posted. A plain `u64` is a context, for a completion in the queue.
#[derive(Clone, Copy)]
pub struct Ticket {
    pub(crate) context: u64,
    pub(crate) taker: Taker,
    pub(crate) borrowed: bool,
    pub(crate) confirmed: bool,
}

impl Ticket {
    /// For a blocking call: the completion is for [`Engine::take`], and the memory may be borrowed.
    pub const BLOCKING: Self = Self { borrowed: true, ..Self::KEPT };
    /// For the engine's own operations, whose completions it takes by id.
    pub(crate) const KEPT: Self =
        Self { context: 0, taker: Taker::Direct, borrowed: false, confirmed: false };
    /// For an operation whose completion and memory are dropped.
    pub const IGNORED: Self = Self { taker: Taker::Nobody, ..Self::KEPT };

    /// Makes a send complete only once the peer has all of its bytes.
    #[must_use]
    pub fn confirmed(self) -> Self {
        Self { confirmed: true, ..self }
    }
}

impl From<u64> for Ticket {
    #[inline]
    fn from(context: u64) -> Self {
        Self { context, taker: Taker::Queue, ..Self::KEPT }
    }
}

#[derive(Clone, Copy)]
#[repr(u64)]
pub(crate) enum State {
    /// A receive in the matcher.
    Posted(Selector),
    /// A send that waits for credit. Once `offered`, the receiver knows it by its id.
    Held {
        space: Space,
        offered: bool,
    },
    /// A send that waits for the receiver's word.
    Announced,
    /// Bytes are arriving.
    Receiving(Receiving),
    /// A channel's receive, whose length comes with its first bytes.
    Ready,
    /// A remote read, write or atomic.
    Remote,
    /// Kept in some list that will finish it.
    Waiting,
    /// Finished, but its memory is still pinned.
    Ending,
    Done,
}

#[derive(Clone, Copy)]
pub(crate) struct Receiving {
    pub want: usize,
    pub moved: usize,
    /// The send whose buffer is being read, and must be released at the end.
    pub release: Option<OpId>,
}

/// Who takes the completion.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Taker {
    /// It joins the endpoint's queue.
    Queue,
    /// It stays in its slot until it is asked for by id.
    Direct,
    /// It is dropped.
    Nobody,
}

pub(crate) struct Op {
    pub context: u64,
    pub memory: Memory,
    pub envelope: Envelope,
    pub state: State,
    pub error: Option<Error>,
    /// Nonzero if flushes that are posted after this serial wait for it.
    pub rank: u64,
    /// The age of the message that a receive has matched, or 0.
    pub age: u64,
    pub rare: Option<Box<Rare>>,
    /// How many queued frames, jobs and provider operations use its memory.
    pub pins: u32,
    pub taker: Taker,
    /// The memory is a blocking call's, so no peer may write it without a local fence.
    pub borrowed: bool,
    /// A send that stays pinned until the frames with its bytes are acknowledged.
    pub confirmed: bool,
    /// The peer has a key to write the memory.
    pub exposed: bool,
    /// A receive that allocates its memory when the length is known.
    pub allocates: bool,
}

/// What few operations need, kept out of line.
#[derive(Default)]
pub(crate) struct Rare {
    /// Registrations of its memory, each with its rail.
    pub leases: Vec<(usize, Lease)>,
    /// The receive that this one fills, having begun while the message was unmatched.
    pub forward: Option<OpId>,
    pub request: Option<Request>,
}

impl Op {
    pub fn vacant() -> Self {
        Self {
            context: 0,
            memory: Memory::Empty,
            envelope: Envelope::blank(PeerId::from_bits(0)),
            state: State::Done,
            error: None,
            rank: 0,
            age: 0,
            rare: None,
            pins: 0,
            taker: Taker::Nobody,
            borrowed: false,
            confirmed: false,
            exposed: false,
            allocates: false,
        }
    }

    /// The remote request that it is carrying out, if any.
    pub fn request(&mut self) -> Option<&mut Request> {
        self.rare.as_mut().filter(|_| matches!(self.state, State::Remote))?.request.as_mut()
    }

    pub fn is_over(&self) -> bool {
        matches!(self.state, State::Ending | State::Done)
    }

    /// Its newest registration on `rail`.
    pub fn lease(&self, rail: usize) -> Option<&Lease> {
        let (_, lease) = self.rare.as_ref()?.leases.iter().rfind(|(on, _)| *on == rail)?;
        lease.region().is_live().then_some(lease)
    }
}

impl Engine {
    /// The next completion in the queue.
    #[inline(always)]
    pub fn completion(&mut self) -> Option<Completion> {
        let (id, envelope) = self.ops.dequeue()?;
        Some(self.ops.vacate(id, envelope))
    }

    /// Whether [`completion`](Self::completion) would return one.
    #[inline(always)]
    pub fn has_completion(&self) -> bool {
        self.ops.has_queued()
    }

    /// The context of the next completion in the queue, which stays behind for [`take`](Self::take).
    #[inline]
    pub fn next_context(&mut self) -> Option<u64> {
        let id = self.ops.first_queued()?;
        self.ops.keep(id);
        Some(self.ops[id].context)
    }

    /// Changes the context of `op`. False if it was already taken.
    #[inline]
    pub fn set_context(&mut self, op: OpId, context: u64) -> bool {
        self.ops.get_mut(op).map(|op| op.context = context).is_some()
    }

    /// Whether `op` has been posted, and its completion has not been taken.
    #[inline]
    pub fn is_pending(&self, op: OpId) -> bool {
        self.ops.get(op).is_some()
    }

    /// Whether `op` has completed and has not been taken.
    #[inline]
    pub fn is_done(&self, op: OpId) -> bool {
        self.ops.get(op).is_some_and(|op| matches!(op.state, State::Done))
    }

    /// Whether `op` has completed with an error, and has not been taken.
    pub fn has_failed(&self, op: OpId) -> bool {
        self.is_done(op) && self.ops[op].error.is_some()
    }

    /// The completion of `op`, if it has completed.
    #[inline(always)]
    pub fn take(&mut self, op: OpId) -> Option<Completion> {
        if self.is_done(op) { Some(self.ops.remove(op)) } else { None }
    }

    /// Posts an operation that has already failed.
    #[cold]
    pub(crate) fn refuse(
        &mut self,
        ticket: Ticket,
        memory: Memory,
        envelope: Envelope,
        error: Error,
    ) -> OpId {
        let id = self.ops.insert(ticket, memory, envelope, State::Waiting);
        self.fail(id, error);
        id
    }

    /// Ends `id` with `error`, unless it already has one.
    #[cold]
    pub(crate) fn fail(&mut self, id: OpId, error: Error) {
        // Truncation says that the bytes which fit are there.
        self.ops[id].error.take_if(|earlier| earlier.kind() == ErrorKind::Truncated);
        self.ops[id].error.get_or_insert(error);
        self.finish(id);
    }

    /// Ends `id`. It completes once nothing pins it.
    #[inline(always)]
    pub(crate) fn finish(&mut self, id: OpId) {
        let op = &mut self.ops[id];
        if op.pins > 0 {
            op.state = State::Ending;
        } else if op.rank != 0 || op.rare.is_some() || op.taker == Taker::Nobody {
            self.complete_entangled(id);
        } else {
            op.state = State::Done;
            if op.taker == Taker::Queue {
                self.ops.enqueue(id);
            }
        }
    }

    #[inline(never)]
    fn complete_entangled(&mut self, id: OpId) {
        let op = &mut self.ops[id];
        op.state = State::Done;
        let (peer, rank) = (op.envelope.peer, std::mem::take(&mut op.rank));
        // The registrations end here, before the memory is handed back.
        let forward = op.rare.take().and_then(|rare| rare.forward);
        match op.taker {
            Taker::Queue => self.ops.enqueue(id),
            Taker::Direct => {}
            Taker::Nobody => {
                let done = self.ops.remove(id);
                if let Some(receive) = forward {
                    self.forward(done, receive);
                }
            }
        }
        if rank != 0 {
            self.settle_rank(peer, rank);
        }
    }

    pub(crate) fn unpin(&mut self, id: OpId) {
        let op = &mut self.ops[id];
        op.pins -= 1;
        if op.pins == 0 && matches!(op.state, State::Ending) {
            self.finish(id);
        }
    }
}
