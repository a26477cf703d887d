//! Registered buffers of one size, added in blocks that never move.

use std::{
    ptr::{self, NonNull},
    sync::Arc,
};

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};
use weft_core::{Access, Error, MemoryRegion, Result};

use super::device::{Device, Maker, Region};

/// Pages of their own, so that pinning them takes no neighbour along and a fork copies none.
struct Mapping(NonNull<[u8]>, Maker);

impl Mapping {
    fn new(len: usize) -> rustix::io::Result<Self> {
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an address that is not in use.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), len, rights, MapFlags::PRIVATE)? };
        let bytes = NonNull::new(start.cast()).expect("a mapping is never at zero");
        let mapping = Self(NonNull::slice_from_raw_parts(bytes, len), Maker::new());
        // SAFETY: the range is this mapping, which a child never uses.
        unsafe { madvise(start, len, Advice::LinuxDontFork)? };
        Ok(mapping)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.1.is_us() {
            // SAFETY: the range is this mapping, and its pool is gone.
            let _ = unsafe { munmap(self.0.as_ptr().cast(), self.0.len()) };
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Slot {
    pub start: NonNull<u8>,
    pub lkey: u32,
}

pub(super) struct Pool {
    pub slot_bytes: usize,
    pub slots: Vec<Slot>,
    /// The slots that neither the device nor the caller has.
    pub free: Vec<u32>,
    blocks: Vec<(Region, Mapping)>,
}

impl Pool {
    pub fn new(device: &Arc<Device>, slot_bytes: usize, count: usize) -> Result<Self> {
        let mut pool = Self { slot_bytes, slots: Vec::new(), free: Vec::new(), blocks: Vec::new() };
        pool.grow(device, count)?;
        Ok(pool)
    }

    #[cold]
    pub fn grow(&mut self, device: &Arc<Device>, count: usize) -> Result<()> {
        let mapping = Mapping::new(count * self.slot_bytes)
            .map_err(|cause| Error::os("allocating packet buffers", cause))?;
        // SAFETY: the mapping is writable, and is dropped after the region.
        let region = unsafe { device.register(mapping.0, Access::LOCAL_WRITE)? };
        let first = self.slots.len();
        self.slots.extend((0..count).map(|index| Slot {
            // SAFETY: the mapping has `count` slots.
            start: unsafe { mapping.0.cast().add(index * self.slot_bytes) },
            lkey: region.key() as u32,
        }));
        self.free.reserve(self.slots.len());
        self.free.extend(first as u32..self.slots.len() as u32);
        self.blocks.push((region, mapping));
        Ok(())
    }

    pub fn bytes(&self) -> usize {
        self.slots.len() * self.slot_bytes
    }
}
