//! The application's vector of buffers.

use weft::Memory;

use crate::{
    abi::*,
    call::{self, Result, ensure},
    info::IOV_LIMIT,
};

#[derive(Clone, Copy)]
pub struct Pieces<'a> {
    all: &'a [iovec],
    pub len: usize,
}

impl<'a> Pieces<'a> {
    /// # Safety
    /// `vector` has `count` elements that outlive `'a`. Their memory stays valid, and writable if it
    /// is taken as a target, until the operation that it is posted to has completed.
    #[inline(always)]
    pub unsafe fn new(vector: *const iovec, count: usize) -> Result<Self> {
        ensure(count <= IOV_LIMIT, FI_EINVAL)?;
        // SAFETY: the caller's promise.
        let all = unsafe { call::array(vector, count) }?;
        let mut len = 0usize;
        for piece in all {
            ensure(!piece.iov_base.is_null() || piece.iov_len == 0, FI_EINVAL)?;
            len = len.saturating_add(piece.iov_len);
        }
        ensure(len <= isize::MAX as usize, FI_EMSGSIZE).map(|()| Self { all, len })
    }

    /// The buffer, if there is exactly one.
    #[inline(always)]
    pub fn single(self) -> Option<iovec> {
        (self.all.len() == 1).then(|| self.all[0])
    }

    /// The bytes, if they are in one buffer.
    #[inline(always)]
    pub fn as_slice(self) -> Option<&'a [u8]> {
        // SAFETY: the promise made to `new`.
        self.single().and_then(|one| unsafe { call::array(one.iov_base, one.iov_len) }.ok())
    }

    #[inline(always)]
    fn memory(self, start: usize, len: usize, wrap: impl Fn(*mut u8, usize) -> Memory) -> Memory {
        if let Some(one) = self.single() {
            return wrap(one.iov_base.wrapping_add(start), len);
        }
        let (mut skip, mut left) = (start, len);
        Memory::vectored(self.all.iter().filter_map(|piece| {
            let skipped = skip.min(piece.iov_len);
            let taken = left.min(piece.iov_len - skipped);
            (skip, left) = (skip - skipped, left - taken);
            (taken > 0).then(|| wrap(piece.iov_base.wrapping_add(skipped), taken))
        }))
    }

    /// `len` bytes from `start` to send. With `FI_INJECT` among the flags, they are a copy.
    #[inline(always)]
    pub fn source(self, start: usize, len: usize, flags: u64) -> Memory {
        assert!(start + len <= self.len);
        // SAFETY: the promise made to `new`.
        let memory = self.memory(start, len, |at, len| unsafe { Memory::from_raw(at, len) });
        if flags & FI_INJECT == 0 { memory } else { memory.to_vec().into() }
    }

    /// `len` bytes from `start` to receive into.
    #[inline(always)]
    pub fn target(self, start: usize, len: usize) -> Memory {
        assert!(start + len <= self.len);
        // SAFETY: the promise made to `new`.
        self.memory(start, len, |at, len| unsafe { Memory::from_raw_mut(at, len) })
    }
}
