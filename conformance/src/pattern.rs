//! Payloads in which a misplaced, stale or foreign byte shows.

use std::sync::LazyLock;

/// A prime, so that no power-of-two shift maps a payload onto itself.
const PERIOD: usize = 16_381;

/// Two periods, so that a period from any phase is one slice and is compared at `memcmp` speed.
static TABLE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut period = vec![0; PERIOD];
    fastrand::Rng::with_seed(1).fill(&mut period);
    period.repeat(2)
});

fn period(seed: u64) -> &'static [u8] {
    &TABLE[(seed % PERIOD as u64) as usize * 257 % PERIOD..][..PERIOD]
}

pub(crate) fn fill(seed: u64, bytes: &mut [u8]) {
    for chunk in bytes.chunks_mut(PERIOD) {
        chunk.copy_from_slice(&period(seed)[..chunk.len()]);
    }
}

pub(crate) fn make(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fill(seed, &mut bytes);
    bytes
}

/// Fails the case unless `bytes` is the start of payload `seed`.
#[track_caller]
pub(crate) fn check(seed: u64, bytes: &[u8]) {
    for (index, chunk) in bytes.chunks(PERIOD).enumerate() {
        if chunk != &period(seed)[..chunk.len()] {
            let right = chunk.iter().zip(period(seed)).take_while(|(a, b)| a == b).count();
            let at = index * PERIOD + right;
            panic!("payload {seed} of {} bytes is wrong at byte {at}", bytes.len());
        }
    }
}

/// Each of `edges` with its two neighbours, within `least..=most`, in order.
pub(crate) fn around(edges: &[usize], least: usize, most: usize) -> Vec<usize> {
    let near = |edge: &usize| [edge.saturating_sub(1), *edge, edge.saturating_add(1)];
    let mut sizes: Vec<_> = edges.iter().flat_map(near).collect();
    sizes.retain(|size| (least..=most).contains(size));
    sizes.sort_unstable();
    sizes.dedup();
    sizes
}
