//! Shared memory as the rings and the bell see it. The `loom` tests put a model in its place.

pub use std::sync::atomic::fence;
use std::{ptr::NonNull, sync::atomic::AtomicU64};

/// A part of a mapping, which another process reads and writes too.
#[derive(Clone, Copy)]
pub struct Area(NonNull<[u8]>);

// SAFETY: the memory is reached only through atomics and raw pointers.
unsafe impl Send for Area {}

impl Area {
    /// # Safety
    /// `range` is aligned to 8 bytes, and mapped for as long as the area or a part of it is used.
    pub unsafe fn new(range: NonNull<[u8]>) -> Self {
        Self(range)
    }

    /// The `len` bytes from `at`.
    pub fn part(self, at: usize, len: usize) -> Self {
        assert!(at.is_multiple_of(8) && at + len <= self.0.len());
        // SAFETY: just checked.
        Self(unsafe { self.bytes(at, len) })
    }

    /// All of it.
    pub fn range(self) -> NonNull<[u8]> {
        self.0
    }

    /// The word at `at`.
    ///
    /// # Safety
    /// `at` is a multiple of 8, and the word lies within the area.
    #[inline(always)]
    pub unsafe fn word(&self, at: usize) -> &AtomicU64 {
        // SAFETY: the word is aligned and mapped, by the caller's promise and that of `new`.
        unsafe { self.bytes(at, 8).cast().as_ref() }
    }

    /// The addresses of `len` bytes from `at`.
    ///
    /// # Safety
    /// They lie within the area.
    #[inline(always)]
    pub unsafe fn bytes(&self, at: usize, len: usize) -> NonNull<[u8]> {
        debug_assert!(at + len <= self.0.len());
        // SAFETY: the caller's promise.
        NonNull::slice_from_raw_parts(unsafe { self.0.cast::<u8>().add(at) }, len)
    }

    /// Zeroes `len` bytes from `at`, which brings their lines to this core.
    ///
    /// # Safety
    /// They lie within the area, and the other process is not using them.
    #[inline(always)]
    pub unsafe fn zero(&self, at: usize, len: usize) {
        // SAFETY: the caller's promise.
        unsafe { crate::cpu::zero(self.bytes(at, len)) }
    }

    /// The address `at`, which need not lie within the area: only good for a hint.
    #[inline(always)]
    pub fn hint(&self, at: usize) -> *const u8 {
        self.0.cast::<u8>().as_ptr().wrapping_add(at)
    }
}
