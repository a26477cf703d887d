//! Memory of every kind, in which a wrong byte, or any access after its operation has ended, shows.

use std::sync::{Arc, LazyLock};

use weft_core::{Buffer, Capabilities, Memory};

use crate::world::World;

const POISON: u8 = 0xdd;
const STARTS: usize = 65_521;

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; (3 << 20) + STARTS];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    noise
});

/// The bytes of payload `number`.
pub fn payload(number: usize, len: usize) -> &'static [u8] {
    &NOISE[number * 257 % STARTS..][..len]
}

/// Whether `bytes` holds nothing but `byte`, at the speed of `memcmp` in any build.
fn is_all(bytes: &[u8], byte: u8) -> bool {
    bytes.split_last().is_none_or(|(last, front)| *last == byte && front == &bytes[1..])
}

/// Fails unless `memory` starts with `expected`, and is untouched beyond.
#[track_caller]
pub fn check_received(memory: &Memory, expected: &[u8]) {
    let bytes = memory.to_vec();
    let (front, back) = bytes.split_at(expected.len());
    if front != expected {
        let at = front.iter().zip(expected).take_while(|(got, expected)| got == expected).count();
        panic!("byte {at} of {} is wrong", expected.len());
    }
    assert!(is_all(back, 0), "bytes beyond the message were written");
}

impl World {
    /// A length that favours the ends of the range.
    pub fn length(&mut self, most: usize) -> usize {
        match self.rng.u32(..8) {
            0 => 0,
            1 | 2 => self.rng.usize(..=most.min(40)),
            3 => most,
            _ => self.rng.usize(..=most),
        }
    }

    /// Writable memory in one piece that holds `bytes`.
    pub fn contiguous(&mut self, node: usize, bytes: &[u8]) -> Memory {
        let maps = self.nodes[node].domains.iter();
        let mut maps = maps.filter(|domain| domain.info().capabilities.contains(Capabilities::MAP));
        let mut buffer = match (self.rng.u32(..3), maps.next()) {
            (0, _) => return bytes.to_vec().into(),
            (_, Some(domain)) => domain.allocate(bytes.len()).unwrap(),
            _ => Buffer::zeroed(bytes.len()),
        };
        buffer.copy_from_slice(bytes);
        buffer.into()
    }

    /// Writable memory that holds `bytes`.
    pub fn writable(&mut self, node: usize, bytes: &[u8]) -> Memory {
        if self.rng.u32(..6) > 0 {
            return self.contiguous(node, bytes);
        }
        let (front, back) = bytes.split_at(self.rng.usize(..=bytes.len()));
        Memory::vectored([self.contiguous(node, front), Memory::Empty, back.to_vec().into()])
    }

    pub fn readable(&mut self, node: usize, bytes: &'static [u8]) -> Memory {
        match self.rng.u32(..8) {
            0 => bytes.into(),
            1 => Arc::new(Buffer::from(bytes.to_vec())).into(),
            _ => self.writable(node, bytes),
        }
    }

    /// Poisons memory that was handed back, so that a late read sends wrong bytes, and keeps it.
    pub fn retire(&mut self, memory: Memory) {
        for mut piece in memory.into_pieces() {
            if let Some(bytes) = piece.as_mut_slice().filter(|bytes| !bytes.is_empty()) {
                // SAFETY: it is a slice's own pointer and length. `fill` is slow in a debug build.
                unsafe { bytes.as_mut_ptr().write_bytes(POISON, bytes.len()) };
                self.retired.push(piece);
            }
        }
    }

    pub fn check_retired(&mut self) {
        for memory in self.retired.drain(..) {
            assert!(
                is_all(memory.as_slice().unwrap(), POISON),
                "memory was written after it came back"
            );
        }
    }
}
