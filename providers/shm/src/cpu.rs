//! Cache hints, and the barrier whose whole cost falls on one side.

use std::{
    ptr::NonNull,
    sync::atomic::{Ordering::SeqCst, compiler_fence, fence},
    time::{Duration, Instant},
};

use rustix::thread::{MembarrierCommand, membarrier};

/// Starts taking the line at `address` from other cores, so that a later store need not wait.
#[inline(always)]
pub fn claim(address: *const u8) {
    // SAFETY: a prefetch never faults and changes no memory. The 64-bit processors that lack
    // the instruction ignore it.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

/// Holds later instructions back until the earlier ones have been issued.
#[inline(always)]
pub fn in_order() {
    // SAFETY: it changes nothing, and every 64-bit processor has it.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_lfence();
    }
}

/// Copies a page or more between places that lie alike in their lines, which spares it what `memcpy`
/// does to align them.
#[inline(always)]
pub fn copy_long(to: &mut [u8], from: &[u8]) {
    assert_eq!(to.len(), from.len());
    #[cfg(target_arch = "x86_64")]
    if std::arch::is_x86_feature_detected!("ermsb") {
        // SAFETY: it copies between two slices of that length.
        return unsafe {
            std::arch::asm!(
                "rep movsb",
                inout("rdi") to.as_mut_ptr() => _,
                inout("rsi") from.as_ptr() => _,
                inout("rcx") from.len() => _,
                options(nostack, preserves_flags),
            );
        };
    }
    to.copy_from_slice(from);
}

/// Zeroes `lines`, which takes them from other cores. Unlike [`claim`] or ordinary stores, a long
/// string store moves none of their old contents.
///
/// # Safety
/// `lines` may be overwritten.
#[inline(always)]
pub unsafe fn zero(lines: NonNull<[u8]>) {
    // SAFETY: the caller's promise.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!(
            "rep stosb",
            inout("rdi") lines.cast::<u8>().as_ptr() => _,
            inout("rcx") lines.len() => _,
            in("al") 0u8,
            options(nostack, preserves_flags),
        );
        #[cfg(not(target_arch = "x86_64"))]
        lines.cast::<u8>().write_bytes(0, lines.len());
    }
}

/// Keeps this core off shared lines for a while.
#[cold]
pub fn hang_back(time: Duration) {
    let start = Instant::now();
    while start.elapsed() < time {
        std::hint::spin_loop();
    }
}

/// How the two ends order a store before a later load of what the other stores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Barrier {
    /// Each fences for itself.
    Fences,
    /// The slow side has the kernel interrupt the fast one, which then needs no instruction.
    Kernel,
}

impl Barrier {
    /// The best that this process is allowed.
    pub fn detect() -> Self {
        membarrier(MembarrierCommand::RegisterGlobalExpedited)
            .map_or(Self::Fences, |()| Self::Kernel)
    }

    /// The half that runs for every packet.
    #[inline(always)]
    pub fn light(self) {
        match self {
            Self::Fences => fence(SeqCst),
            Self::Kernel => compiler_fence(SeqCst),
        }
    }

    /// The half that runs before a ring is left unwatched.
    pub fn heavy(self) {
        fence(SeqCst);
        if self == Self::Kernel && membarrier(MembarrierCommand::GlobalExpedited).is_err() {
            // A sandbox closed after the ends had agreed. No processor buffers a store this long.
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
