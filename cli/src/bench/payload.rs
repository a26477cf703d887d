//! The bytes that are moved: where they live, what they hold, and checking them.

use std::{hint::black_box, iter::repeat_n, sync::Arc};

use anyhow::{Context, Result, ensure};
use weft::{Fabric, Memory};

use super::job::Place;
use crate::units;

/// `size` zero bytes, each page of them resident.
pub fn allocate(fabric: &Fabric, place: Place, size: usize) -> Result<Memory> {
    if place == Place::Fabric && size > 0 {
        let mut buffer = fabric.alloc(size)?;
        buffer.fill(0);
        return Ok(buffer.into());
    }
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(size).with_context(|| format!("allocating {}", units::size(size)))?;
    bytes.resize(size, 0);
    Ok(bytes.into())
}

/// `size` bytes of the pattern.
pub fn patterned(fabric: &Fabric, place: Place, size: usize) -> Result<Memory> {
    let mut memory = allocate(fabric, place, size)?;
    fill(bytes_mut(&mut memory));
    Ok(memory)
}

#[inline]
pub fn bytes(memory: &Memory) -> &[u8] {
    memory.as_slice().unwrap_or_default()
}

/// Empty if the memory is read-only.
#[inline]
pub fn bytes_mut(memory: &mut Memory) -> &mut [u8] {
    memory.as_mut_slice().unwrap_or_default()
}

/// No two words of the pattern are alike, so a misplaced piece shows.
fn word(index: usize) -> [u8; 8] {
    (index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes()
}

pub fn fill(bytes: &mut [u8]) {
    for (index, chunk) in bytes.chunks_mut(8).enumerate() {
        chunk.copy_from_slice(&word(index)[..chunk.len()]);
    }
}

/// Fails unless `bytes` are the pattern.
pub fn verify(bytes: &[u8]) -> Result<()> {
    for (index, chunk) in bytes.chunks(8).enumerate() {
        ensure!(
            *chunk == word(index)[..chunk.len()],
            "wrong bytes arrived at offset {}",
            index * 8
        );
    }
    Ok(())
}

/// Reads every byte, as a consumer would.
#[inline]
pub fn read(bytes: &[u8]) {
    let (words, rest) = bytes.as_chunks();
    let sum = words.iter().fold(0, |sum: u64, word| sum.wrapping_add(u64::from_ne_bytes(*word)));
    black_box((sum, rest.iter().fold(0, |sum: u8, byte| sum ^ byte)));
}

/// The buffers of one direction that are not in an operation.
pub struct Pool {
    pub free: Vec<Memory>,
    count: usize,
    /// What the raw buffers point into.
    backing: Memory,
}

impl Pool {
    /// Separate buffers.
    pub fn distinct(count: usize, make: impl Fn() -> Result<Memory>) -> Result<Self> {
        let free = (0..count).map(|_| make()).collect::<Result<_>>()?;
        Ok(Self { free, count, backing: Memory::Empty })
    }

    /// One buffer that `count` sends read at once.
    pub fn shared(count: usize, memory: Memory) -> Self {
        if let Memory::Buffer(buffer) = memory {
            let free = repeat_n(Arc::new(buffer), count).map(Memory::Shared).collect();
            return Self { free, count, backing: Memory::Empty };
        }
        let bytes = bytes(&memory);
        // SAFETY: the pool never writes its backing, and frees it only once every buffer is back.
        let raw = |_| unsafe { Memory::from_raw(bytes.as_ptr(), bytes.len()) };
        Self { free: (0..count).map(raw).collect(), count, backing: memory }
    }

    /// One buffer that `count` receives write, as the field's benchmarks do.
    ///
    /// # Safety
    /// No buffer's bytes are looked at while another is in an operation.
    pub unsafe fn overlapping(count: usize, mut backing: Memory) -> Self {
        let range = backing.range_at(0);
        // SAFETY: the backing is freed only once every buffer is back, and the caller makes no
        // reference to it while one is away.
        let raw = |_| unsafe { Memory::from_raw_mut(range.as_ptr().cast(), range.len()) };
        Self { free: (0..count).map(raw).collect(), count, backing }
    }

    /// Whether no buffer is in an operation.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.free.len() == self.count
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if !self.is_idle() {
            std::mem::forget(std::mem::take(&mut self.backing));
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn any_wrong_byte_fails_verification() {
        let mut bytes = [0; 21];
        super::fill(&mut bytes);
        super::verify(&bytes).unwrap();
        for index in 0..bytes.len() {
            let mut wrong = bytes;
            wrong[index] ^= 1;
            assert!(super::verify(&wrong).is_err(), "{index}");
        }
    }
}
