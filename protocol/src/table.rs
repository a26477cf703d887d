//! The slab of operations, and the queue of those that have completed.
//!
//! A slot is reused in place, and the free list and the queue run through the slots. Building each
//! operation elsewhere and moving it in and out would cost more than all the rest of a small message.

use std::{
    mem::ManuallyDrop,
    ops::{Index, IndexMut},
};

use weft_core::{Memory, prefetch};

use crate::{
    Completion, Envelope, OpId, Ticket,
    op::{Op, State, Taker},
};

const END: u32 = u32::MAX;
/// No operation has this serial.
const VACANT: u64 = 0;

struct Slot {
    serial: u64,
    /// The next slot of the free list or of the queue.
    next: u32,
    /// The slot before it in the queue, unless it is the first.
    previous: u32,
    /// When vacant it owns nothing, and has no error, pins, rank or flags.
    op: Op,
}

pub(crate) struct Ops {
    slots: Vec<Slot>,
    len: usize,
    free: u32,
    first: u32,
    last: u32,
    serials: u64,
}

impl Default for Ops {
    fn default() -> Self {
        Self { slots: Vec::new(), len: 0, free: END, first: END, last: END, serials: VACANT }
    }
}

impl Ops {
    #[inline(always)]
    pub fn insert(
        &mut self,
        ticket: Ticket,
        memory: Memory,
        envelope: Envelope,
        state: State,
    ) -> OpId {
        // With nothing to drop on a panic, it goes from registers to its slot.
        let memory = ManuallyDrop::new(memory);
        if self.free == END {
            self.grow();
        }
        let id = OpId { serial: self.next_serial(), slot: self.free };
        let Slot { serial, next, op, .. } = &mut self.slots[id.slot as usize];
        (*serial, self.free) = (id.serial, *next);
        self.len += 1;
        std::mem::forget(std::mem::replace(&mut op.memory, ManuallyDrop::into_inner(memory)));
        (op.context, op.taker, op.borrowed) = (ticket.context, ticket.taker, ticket.borrowed);
        op.confirmed = ticket.confirmed;
        (op.envelope, op.state) = (envelope, state);
        id
    }

    #[cold]
    fn grow(&mut self) {
        self.free =
            u32::try_from(self.slots.len()).expect("fewer than 2^32 operations fit in memory");
        self.slots.push(Slot { serial: VACANT, next: END, previous: END, op: Op::vacant() });
    }

    /// A number above that of every operation so far, and below that of every later one.
    #[inline]
    pub fn next_serial(&mut self) -> u64 {
        self.serials += 1;
        self.serials
    }

    #[inline]
    pub fn get(&self, id: OpId) -> Option<&Op> {
        let slot = self.slots.get(id.slot as usize)?;
        (slot.serial == id.serial && id.serial != VACANT).then_some(&slot.op)
    }

    #[inline]
    pub fn get_mut(&mut self, id: OpId) -> Option<&mut Op> {
        self.get(id)?;
        Some(&mut self.slots[id.slot as usize].op)
    }

    /// Starts fetching an operation that is about to be used.
    pub fn prefetch(&self, id: OpId) {
        let slot = self.slots.as_ptr().wrapping_add(id.slot as usize).cast::<u8>();
        (0..size_of::<Slot>() + 63).step_by(64).for_each(|at| prefetch(slot.wrapping_add(at)));
    }

    pub fn iter(&self) -> impl Iterator<Item = (OpId, &Op)> {
        let taken = self.slots.iter().zip(0..).filter(|(slot, _)| slot.serial != VACANT);
        taken
            .take(self.len)
            .map(|(Slot { serial, op, .. }, slot)| (OpId { serial: *serial, slot }, op))
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Puts a completed operation, whose taker is the queue, at its end.
    #[inline(always)]
    pub fn enqueue(&mut self, id: OpId) {
        let slot = &mut self.slots[id.slot as usize];
        (slot.next, slot.previous) = (END, self.last);
        if self.first == END {
            self.first = id.slot;
        } else {
            self.slots[self.last as usize].next = id.slot;
        }
        self.last = id.slot;
    }

    #[inline(always)]
    pub fn has_queued(&self) -> bool {
        self.first != END
    }

    /// Takes the first operation out of the queue, for [`vacate`](Self::vacate).
    #[inline(always)]
    pub fn dequeue(&mut self) -> Option<(OpId, Envelope)> {
        let slot = self.first;
        let Slot { serial, next, ref op, .. } = *self.slots.get(slot as usize)?;
        self.first = next;
        Some((OpId { serial, slot }, op.envelope))
    }

    /// Removes a completed operation, from the queue too.
    #[inline(always)]
    pub fn remove(&mut self, id: OpId) -> Completion {
        self.keep(id);
        self.vacate(id, self[id].envelope)
    }

    #[inline(always)]
    pub fn first_queued(&self) -> Option<OpId> {
        self.slots
            .get(self.first as usize)
            .map(|slot| OpId { serial: slot.serial, slot: self.first })
    }

    /// Takes a completed operation out of the queue, and leaves it in its slot.
    #[inline(always)]
    pub fn keep(&mut self, id: OpId) {
        let Slot { next, previous, ref mut op, .. } = self.slots[id.slot as usize];
        let queued = std::mem::replace(&mut op.taker, Taker::Direct) == Taker::Queue;
        if queued && self.first == id.slot {
            self.first = next;
        } else if queued {
            self.slots[previous as usize].next = next;
            *self.slots.get_mut(next as usize).map_or(&mut self.last, |next| &mut next.previous) =
                previous;
        }
    }

    /// Removes a completed operation that is not in the queue.
    #[inline(always)]
    pub fn vacate(&mut self, id: OpId, envelope: Envelope) -> Completion {
        let Slot { serial, next, op, .. } = &mut self.slots[id.slot as usize];
        debug_assert!(
            matches!(op.state, State::Done) && op.rare.is_none() && op.pins == 0 && op.rank == 0
        );
        (*serial, *next, self.free) = (VACANT, self.free, id.slot);
        self.len -= 1;
        (op.exposed, op.allocates, op.age) = (false, false, 0);
        Completion {
            op: id,
            context: op.context,
            memory: std::mem::take(&mut op.memory),
            envelope,
            result: op.error.take().map_or(Ok(()), Err),
        }
    }

    /// Gives back the memory of a burst that is over.
    pub fn trim(&mut self) {
        if self.len == 0 && self.slots.len() > 1 << 17 {
            *self = Self { serials: self.serials, ..Self::default() };
        }
    }
}

impl Index<OpId> for Ops {
    type Output = Op;

    #[inline(always)]
    fn index(&self, id: OpId) -> &Op {
        debug_assert!(self.get(id).is_some());
        &self.slots[id.slot as usize].op
    }
}

impl IndexMut<OpId> for Ops {
    #[inline(always)]
    fn index_mut(&mut self, id: OpId) -> &mut Op {
        debug_assert!(self.get(id).is_some());
        &mut self.slots[id.slot as usize].op
    }
}
