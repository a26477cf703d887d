//! Atomic operations on exposed memory.

use std::{
    ptr::NonNull,
    sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst},
};

use bytes::BufMut;

use super::Rights;
use crate::codec::{Field, record};

/// What an [`Atomic`] does. For 32 bits, the operands' low halves count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AtomicOp {
    /// Adds, wrapping around.
    Add(u64),
    /// Stores.
    Swap(u64),
    /// Stores `new` if it finds `expected`.
    CompareSwap {
        /// The value to look for.
        expected: u64,
        /// The value to store.
        new: u64,
    },
    /// Keeps only these bits.
    And(u64),
    /// Sets these bits.
    Or(u64),
    /// Flips these bits.
    Xor(u64),
}

/// A read-modify-write of one aligned word in the target's byte order, which returns the old value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Atomic {
    op: AtomicOp,
    wide: bool,
}
record!(Atomic { op, wide });

impl Atomic {
    pub(crate) const RIGHT: Rights = Rights::ATOMIC;

    /// `op` on 64 bits.
    pub const fn u64(op: AtomicOp) -> Self {
        Self { op, wide: true }
    }

    /// `op` on 32 bits.
    pub const fn u32(op: AtomicOp) -> Self {
        Self { op, wide: false }
    }

    pub(crate) fn size(self) -> usize {
        if self.wide { 8 } else { 4 }
    }

    /// Runs it, unless `at` is misaligned.
    ///
    /// # Safety
    /// `at` is valid for reads and writes of [`size`](Self::size) bytes.
    #[inline(always)]
    pub(crate) unsafe fn apply(self, at: NonNull<u8>) -> Option<u64> {
        macro_rules! on {
            ($atomic:ty, $word:ty) => {{
                // SAFETY: the caller vouches for the memory, and its alignment has been checked.
                let word = unsafe { <$atomic>::from_ptr(at.as_ptr().cast()) };
                u64::from(match self.op {
                    AtomicOp::Add(value) => word.fetch_add(value as $word, SeqCst),
                    AtomicOp::Swap(value) => word.swap(value as $word, SeqCst),
                    AtomicOp::And(value) => word.fetch_and(value as $word, SeqCst),
                    AtomicOp::Or(value) => word.fetch_or(value as $word, SeqCst),
                    AtomicOp::Xor(value) => word.fetch_xor(value as $word, SeqCst),
                    AtomicOp::CompareSwap { expected, new } => {
                        let (Ok(old) | Err(old)) =
                            word.compare_exchange(expected as $word, new as $word, SeqCst, SeqCst);
                        old
                    }
                })
            }};
        }
        if at.addr().get() & (self.size() - 1) != 0 {
            return None;
        }
        Some(if self.wide { on!(AtomicU64, u64) } else { on!(AtomicU32, u32) })
    }
}

impl Field for AtomicOp {
    fn put(&self, out: &mut impl BufMut) {
        let (kind, operand, new): (u8, u64, u64) = match *self {
            Self::Add(value) => (0, value, 0),
            Self::Swap(value) => (1, value, 0),
            Self::And(value) => (2, value, 0),
            Self::Or(value) => (3, value, 0),
            Self::Xor(value) => (4, value, 0),
            Self::CompareSwap { expected, new } => (5, expected, new),
        };
        kind.put(out);
        operand.put(out);
        new.put(out);
    }

    fn get(from: &mut &[u8]) -> Option<Self> {
        let (kind, operand, new) = (u8::get(from)?, u64::get(from)?, u64::get(from)?);
        let simple = [Self::Add, Self::Swap, Self::And, Self::Or, Self::Xor].get(usize::from(kind));
        simple
            .map(|make| make(operand))
            .or((kind == 5).then_some(Self::CompareSwap { expected: operand, new }))
    }
}
