//! The processor's caches: their size and speed, fetching ahead, and copying what is larger than them.

use std::{
    hint::black_box,
    ptr::NonNull,
    sync::LazyLock,
    time::{Duration, Instant},
};

/// About how many bytes this processor copies within its cache in `ns` nanoseconds, as a power of two.
/// The first call measures that, in some tens of microseconds.
///
/// ```
/// assert_eq!(weft_core::copied_in(4000), 4 * weft_core::copied_in(1000));
/// ```
pub fn copied_in(ns: u32) -> usize {
    const SAMPLE: usize = 32 << 10;
    static TIME: LazyLock<Duration> = LazyLock::new(|| {
        let (from, mut to) = (vec![1u8; SAMPLE], vec![0; SAMPLE]);
        let copy = |_| {
            let start = Instant::now();
            (0..4).for_each(|_| black_box(&mut to).copy_from_slice(black_box(&from)));
            start.elapsed() / 4
        };
        (0..4).map(copy).min().unwrap_or_default()
    });
    // A coarse clock or an emulator must not yield a rate that no processor has.
    let per_ns = (SAMPLE as f64 / TIME.as_nanos() as f64).clamp(4.0, 256.0);
    1 << (per_ns * f64::from(ns)).log2().round() as u32
}

/// The bytes of cache that a core has to itself, or 1 MiB if the processor does not say.
///
/// ```
/// assert!(weft_core::private_cache() >= 32 << 10);
/// ```
pub fn private_cache() -> usize {
    #[cfg(target_arch = "x86_64")]
    if let Some(&(_, size)) = x86::CACHES.iter().find(|(level, _)| *level == 2) {
        return size;
    }
    1 << 20
}

/// Starts fetching the cache line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    // SAFETY: a prefetch never faults and changes no memory.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    let _ = address;
}

/// Copies `from` to `to`, as one part of a transfer of `whole` bytes.
///
/// If the transfer's source and target together outgrow the cache, it writes past the cache. That
/// spares reading each line of the target first, and evicts nothing. `memcpy` does the same, but
/// sees only the part.
///
/// ```
/// use std::ptr::NonNull;
/// let (from, mut to) = ([7; 5000], [0; 5000]);
/// // SAFETY: two arrays of one length.
/// unsafe { weft_core::copy_part(NonNull::from(&from[..]), NonNull::from(&mut to).cast(), 1 << 40) };
/// assert_eq!(from, to);
/// ```
///
/// # Safety
/// `from` is readable, and `to` is writable for as many bytes.
#[inline]
pub unsafe fn copy_part(from: NonNull<[u8]>, to: NonNull<u8>, whole: usize) {
    let (len, from, to) = (from.len(), from.cast::<u8>().as_ptr(), to.as_ptr());
    #[cfg(target_arch = "x86_64")]
    if whole >= 1 << 20
        && len >= 4096
        && from.addr().abs_diff(to.addr()) >= len
        && x86::CACHES.iter().max().is_some_and(|(_, last)| whole >= last / 2)
    {
        // SAFETY: the caller's promise, and they are apart and longer than a line.
        return unsafe { x86::stream(from, to, len) };
    }
    let _ = whole;
    // SAFETY: the caller's promise.
    unsafe { from.copy_to(to, len) };
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::{arch::x86_64::*, sync::LazyLock};

    const LINE: usize = 64;

    /// The level and the bytes of each cache that the processor lists.
    pub static CACHES: LazyLock<Vec<(u32, usize)>> = LazyLock::new(|| {
        #[allow(unused_unsafe, reason = "it is safe in newer compilers")]
        // SAFETY: every 64-bit processor has the instruction.
        let cpuid = |leaf, index| unsafe { __cpuid_count(leaf, index) };
        // Intel and AMD list their caches in one format, under different leaves.
        let leaves =
            [4, 0x8000_001d].into_iter().filter(|leaf| cpuid(leaf & 1 << 31, 0).eax >= *leaf);
        let caches = leaves.flat_map(|leaf| {
            (0..8).map(move |index| cpuid(leaf, index)).take_while(|cache| cache.eax & 0x1f != 0)
        });
        let size = |CpuidResult { ebx, ecx, .. }| {
            let ways_parts_line_sets = [ebx >> 22, ebx >> 12 & 0x3ff, ebx & 0xfff, ecx];
            ways_parts_line_sets.map(|less_one| less_one as usize + 1).iter().product()
        };
        caches.map(|cache| (cache.eax >> 5 & 7, size(cache))).collect()
    });

    /// # Safety
    /// As for `copy_nonoverlapping`, and `len` is at least a line.
    pub unsafe fn stream(from: *const u8, to: *mut u8, len: usize) {
        let start = to.addr().wrapping_neg() % LINE;
        let end = len - (len - start) % LINE;
        // SAFETY: all offsets are below `len`, and `start` aligns the stores. The fence orders them
        // before whatever says that the copy is done.
        unsafe {
            from.copy_to_nonoverlapping(to, start);
            for line in (start..end).step_by(LINE) {
                for at in [0, 16, 32, 48].map(|part| line + part) {
                    _mm_stream_si128(to.add(at).cast(), _mm_loadu_si128(from.add(at).cast()));
                }
            }
            _mm_sfence();
            from.add(end).copy_to_nonoverlapping(to.add(end), len - end);
        }
    }

    #[test]
    fn a_streamed_copy_is_exact_at_every_alignment() {
        let from: Vec<u8> = (0..=255).cycle().take(400).collect();
        for (skew, len) in (0..LINE).flat_map(|skew| (LINE..200).map(move |len| (skew, len))) {
            let (mut to, mut expected) = ([0xee; 400], [0xee; 400]);
            expected[skew..][..len].copy_from_slice(&from[3..][..len]);
            // SAFETY: both hold `len` bytes from there.
            unsafe { stream(from[3..].as_ptr(), to[skew..].as_mut_ptr(), len) };
            assert_eq!(to, expected);
        }
    }
}
