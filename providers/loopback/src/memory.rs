//! A domain's regions and mappable blocks, and the checks that a device would make on them.

use std::{
    collections::BTreeMap,
    ops::Range,
    ptr::{self, NonNull},
    sync::{Arc, Mutex, MutexGuard, Weak},
};

use weft_core::{Access, Buffer, Error, ErrorKind, MemoryRegion, RemoteSpan, Result, Span};

use crate::lock;

/// The low bits of an unregistered export's key hold its rights, and the rest its end.
const RIGHTS_BITS: u32 = 3;

/// A [`Span`] that can wait in a queue.
#[derive(Clone, Copy)]
pub(crate) struct Local {
    pub start: usize,
    pub len: usize,
    key: u64,
}

impl Local {
    pub fn new(span: Span<'_>) -> Self {
        let key = span.region.map_or(0, MemoryRegion::key);
        Self {
            start: span.range.cast::<u8>().as_ptr().expose_provenance(),
            len: span.range.len(),
            key,
        }
    }

    /// # Safety
    /// The span's operation has not ended.
    pub unsafe fn bytes<'a>(self) -> &'a [u8] {
        // SAFETY: until then its poster keeps the span valid and unchanged.
        unsafe { std::slice::from_raw_parts(ptr::with_exposed_provenance(self.start), self.len) }
    }
}

/// Copies between two addresses, which a connection to itself may let overlap.
///
/// # Safety
/// Both ranges are valid, and were exposed by [`Local::new`].
pub(crate) unsafe fn copy(from: usize, to: usize, len: usize) {
    if len > 0 {
        // SAFETY: the caller's promise.
        unsafe {
            ptr::copy::<u8>(
                ptr::with_exposed_provenance(from),
                ptr::with_exposed_provenance_mut(to),
                len,
            );
        }
    }
}

pub(crate) struct Registry {
    registers: bool,
    table: Mutex<Table>,
}

#[derive(Default)]
pub(crate) struct Table {
    regions: BTreeMap<u64, (Range<usize>, Access)>,
    registered: usize,
    issued: u64,
    /// By start address: the end address, and the block.
    blocks: BTreeMap<usize, (usize, Weak<Block>)>,
    /// Freed blocks that are still mapped, by their count of words.
    spares: BTreeMap<usize, Vec<Weak<Block>>>,
}

impl Registry {
    pub fn new(registers: bool) -> Self {
        Self { registers, table: Mutex::default() }
    }

    pub fn register(
        self: &Arc<Self>,
        range: NonNull<[u8]>,
        access: Access,
        limit: usize,
    ) -> Result<Box<dyn MemoryRegion>> {
        let (start, len) = (range.addr().get(), range.len());
        let mut table = lock(&self.table);
        if len > limit - table.registered {
            let why = format!(
                "registering {len} bytes beside {} would pass this pose's limit of {limit}; \
                 raise `Limits::registered`",
                table.registered
            );
            return Err(Error::new(ErrorKind::Exhausted, why));
        }
        table.registered += len;
        table.issued += 1;
        // Spread out, so that a key that is slightly wrong names nothing.
        let key = table.issued.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        table.regions.insert(key, (start..start + len, access));
        Ok(Box::new(Region { registry: self.clone(), key }))
    }

    pub fn registered(&self) -> usize {
        lock(&self.table).registered
    }

    /// Fails unless `span` has the region that it needs for `access`.
    pub fn check(&self, span: Local, access: Access) -> Result<()> {
        if !self.registers {
            return Ok(());
        }
        let remote = RemoteSpan { address: span.start as u64, key: span.key, mapped: false };
        self.admit(remote, span.len, access).map(drop)
    }

    pub fn export(&self, span: Local, access: Access) -> Result<RemoteSpan> {
        self.check(span, access)?;
        // Nobody says when an unregistered export ends, so its key carries its bounds.
        let bounds = ((span.start + span.len) as u64) << RIGHTS_BITS | u64::from(access.bits());
        Ok(RemoteSpan {
            address: span.start as u64,
            key: if self.registers { span.key } else { bounds },
            mapped: self.block(span.start, span.len).is_some(),
        })
    }

    /// Checks a peer's access. The region cannot be dropped while the result is held.
    pub fn admit(
        &self,
        at: RemoteSpan,
        len: usize,
        access: Access,
    ) -> Result<MutexGuard<'_, Table>> {
        let table = lock(&self.table);
        let granted = if self.registers {
            table.regions.get(&at.key).cloned()
        } else {
            Some((1..(at.key >> RIGHTS_BITS) as usize, Access::from_bits_truncate(at.key as u8)))
        };
        let start = at.address as usize;
        let why = match granted {
            _ if len == 0 => return Ok(table),
            None => "the key names no live region",
            Some((range, _)) if start < range.start || start.saturating_add(len) > range.end => {
                "the bytes are outside the key's range"
            }
            Some((_, rights)) if !rights.contains(access) => "the key lacks that right",
            Some(_) => return Ok(table),
        };
        Err(Error::new(ErrorKind::Denied, format!("{access:?} of {len} bytes: {why}")))
    }

    pub fn allocate(self: &Arc<Self>, len: usize) -> Result<Buffer> {
        let failure =
            || Error::os(format_args!("allocating {len} bytes"), std::io::ErrorKind::OutOfMemory);
        // Words, so that atomics on the block are aligned, and few sizes, so that blocks are reused.
        let count = len.div_ceil(8).checked_next_power_of_two().ok_or_else(failure)?;
        let block = match self.spare(count) {
            Some(block) => block,
            None => {
                let mut words = Vec::<u64>::new();
                words.try_reserve_exact(count).map_err(|_| failure())?;
                words.resize(count, 0);
                words.as_mut_ptr().expose_provenance();
                Arc::new(Block { registry: self.clone(), words })
            }
        };
        let start = block.start();
        lock(&self.table).blocks.insert(start, (start + len, Arc::downgrade(&block)));
        let first = NonNull::new(ptr::with_exposed_provenance_mut::<u8>(start))
            .expect("a vector is never null");
        // SAFETY: the block owns these bytes and never touches them, and no other buffer has it.
        unsafe {
            first.write_bytes(0, len);
            Ok(Buffer::from_raw(NonNull::slice_from_raw_parts(first, len), Lent(block)))
        }
    }

    /// A freed block of `count` words that a peer's mapping keeps alive anyway.
    fn spare(&self, count: usize) -> Option<Arc<Block>> {
        let mut table = lock(&self.table);
        let spares = table.spares.get_mut(&count)?;
        std::iter::from_fn(|| spares.pop()).find_map(|block| block.upgrade())
    }

    /// The mappable block that holds these bytes.
    pub fn block(&self, start: usize, len: usize) -> Option<Arc<Block>> {
        let table = lock(&self.table);
        let (_, (end, block)) = table.blocks.range(..=start).next_back()?;
        if start.checked_add(len)? <= *end { block.upgrade() } else { None }
    }
}

struct Region {
    registry: Arc<Registry>,
    key: u64,
}

impl MemoryRegion for Region {
    fn key(&self) -> u64 {
        self.key
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let mut table = lock(&self.registry.table);
        table.registered -= table.regions.remove(&self.key).map_or(0, |(range, _)| range.len());
    }
}

/// Memory that lives as long as its owner's buffer or any peer's mapping.
pub(crate) struct Block {
    registry: Arc<Registry>,
    words: Vec<u64>,
}

/// A block while a buffer has it.
struct Lent(Arc<Block>);

impl Drop for Lent {
    fn drop(&mut self) {
        let mut table = lock(&self.0.registry.table);
        if Arc::strong_count(&self.0) > 1 {
            table.spares.entry(self.0.words.len()).or_default().push(Arc::downgrade(&self.0));
        }
    }
}

impl Block {
    pub fn start(&self) -> usize {
        self.words.as_ptr().addr()
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        lock(&self.registry.table).blocks.remove(&self.start());
    }
}
