//! The measured costs that decide when a reused eager buffer is registered (Rashti and Afsahi).

use std::{hint::black_box, ptr::NonNull, time::Instant};

use weft_core::{Access, Domain, Result};

use super::cache::PAGE;

/// The larger of the two sizes that are timed.
const SAMPLE: usize = 16 * PAGE;

/// Times in nanoseconds. Registering includes deregistering.
pub(super) struct Costs {
    copy_per_byte: f64,
    register_fixed: f64,
    register_per_byte: f64,
}

impl Costs {
    pub fn measure(domain: &dyn Domain, clock: fn() -> Instant) -> Result<Self> {
        let (from, mut into) = (vec![1_u8; SAMPLE], vec![2_u8; SAMPLE]);
        let copy = fastest(clock, || {
            black_box(&mut into).copy_from_slice(black_box(&from));
            Ok(())
        })?;
        let mut register = |len: usize| {
            let range = NonNull::from(&mut into[..len]);
            // SAFETY: the region is dropped at once, while `into` lives.
            fastest(clock, || unsafe { domain.register(range, Access::LOCAL_WRITE) }.map(drop))
        };
        let (small, large) = (register(PAGE)?, register(SAMPLE)?);
        let register_per_byte = (large - small).max(0.0) / (SAMPLE - PAGE) as f64;
        Ok(Self {
            copy_per_byte: copy.max(1.0) / SAMPLE as f64,
            register_fixed: (small - register_per_byte * PAGE as f64).max(0.0),
            register_per_byte,
        })
    }

    /// Whether copying `copied` bytes cost more than registering `len` bytes does.
    pub fn registering_pays(&self, copied: usize, len: usize) -> bool {
        self.copy_per_byte * copied as f64
            > self.register_fixed + self.register_per_byte * len as f64
    }
}

/// The best of three, since an interruption only ever adds time.
fn fastest(clock: fn() -> Instant, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    (0..3).try_fold(f64::INFINITY, |best, _| {
        let start = clock();
        work()?;
        Ok(best.min((clock() - start).as_nanos() as f64))
    })
}
