use std::{
    alloc::{Layout, alloc_zeroed},
    any::Any,
    fmt,
    ops::{Deref, DerefMut},
    ptr::NonNull,
    sync::{Arc, Mutex, PoisonError},
};

use crate::{Error, MemoryKind, Result};

type Attachment = Arc<dyn Any + Send + Sync>;

/// The memory behind one or more [`Buffer`]s: their stable identity.
pub struct Allocation {
    // Before `_owner`, so that registrations end before the memory is freed.
    attachments: Mutex<Vec<(u64, Attachment)>>,
    range: NonNull<[u8]>,
    _owner: Box<dyn Send + Sync>,
}

// SAFETY: an allocation never reads or writes `range`, and its other fields are `Send`.
unsafe impl Send for Allocation {}
// SAFETY: as above, and its other fields are `Sync`.
unsafe impl Sync for Allocation {}

impl Allocation {
    /// All of its bytes.
    pub fn range(&self) -> NonNull<[u8]> {
        self.range
    }

    /// The state of type `T` that is kept under `key`, made on first use. The allocation lets go of
    /// it just before the memory is freed, which is what keeps a registration from going stale.
    pub fn attachment<T: Any + Send + Sync>(
        &self,
        key: u64,
        make: impl FnOnce() -> Arc<T>,
    ) -> Arc<T> {
        let mut all = self.attachments.lock().unwrap_or_else(PoisonError::into_inner);
        let mut keyed = all.iter().filter(|(known, _)| *known == key);
        keyed.find_map(|(_, state)| state.clone().downcast().ok()).unwrap_or_else(|| {
            let state = make();
            all.push((key, state.clone()));
            state
        })
    }
}

/// Owned bytes of fixed size and stable identity, which carry their own registrations.
///
/// ```
/// let mut front = weft_core::Buffer::zeroed(8);
/// let mut back = front.split_off(6);
/// back.copy_from_slice(b"hi");
/// front.join(back).unwrap();
/// assert_eq!(&front[6..], b"hi");
/// ```
pub struct Buffer {
    range: NonNull<[u8]>,
    allocation: Arc<Allocation>,
}

// SAFETY: a buffer is the only way to its `range`, like a `Box<[u8]>`.
unsafe impl Send for Buffer {}
// SAFETY: a shared buffer only lends `&[u8]`.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// `len` zero bytes on the heap.
    pub fn zeroed(len: usize) -> Self {
        vec![0; len].into()
    }

    /// The bytes of a foreign owner, which is dropped with the last slice of them.
    pub fn from_owner<T: AsMut<[u8]> + Send + Sync + 'static>(owner: T) -> Self {
        // An `Arc`, because moving a `Box` would invalidate pointers into an owner's inline bytes.
        let mut owner = Arc::new(owner);
        let range = NonNull::from(Arc::get_mut(&mut owner).expect("just made").as_mut());
        // SAFETY: the owner neither moves nor is used again, so that borrow lasts until it drops.
        unsafe { Self::from_raw(range, owner) }
    }

    /// Wraps `range`, which dropping `owner` frees.
    ///
    /// # Safety
    /// `range` is initialised, writable, mapped to the same pages and used by nothing else until
    /// `owner` is dropped.
    pub unsafe fn from_raw(range: NonNull<[u8]>, owner: impl Send + Sync + 'static) -> Self {
        let allocation =
            Allocation { attachments: Mutex::default(), range, _owner: Box::new(owner) };
        Self { range, allocation: Arc::new(allocation) }
    }

    /// Keeps the bytes before `at` and returns the rest.
    ///
    /// # Panics
    /// If `at` is beyond the end.
    #[must_use]
    pub fn split_off(&mut self, at: usize) -> Self {
        let (start, len) = (self.range.cast::<u8>(), self.range.len());
        assert!(at <= len, "cannot split a buffer of {len} bytes at {at}");
        self.range = NonNull::slice_from_raw_parts(start, at);
        // SAFETY: `at` is within the range.
        let range = NonNull::slice_from_raw_parts(unsafe { start.add(at) }, len - at);
        Self { range, allocation: self.allocation.clone() }
    }

    /// Undoes [`split_off`](Self::split_off). Hands `next` back if it does not directly follow.
    pub fn join(&mut self, next: Self) -> Result<(), Self> {
        let end = self.range.addr().get() + self.range.len();
        if !Arc::ptr_eq(&self.allocation, &next.allocation) || end != next.range.addr().get() {
            return Err(next);
        }
        self.range =
            NonNull::slice_from_raw_parts(self.range.cast(), self.range.len() + next.range.len());
        Ok(())
    }

    /// The allocation that this is a slice of.
    pub fn allocation(&self) -> &Arc<Allocation> {
        &self.allocation
    }

    /// Where the memory lives.
    pub fn kind(&self) -> MemoryKind {
        MemoryKind::Host
    }

    #[inline]
    pub(crate) fn range(&self) -> NonNull<[u8]> {
        self.range
    }
}

impl From<Vec<u8>> for Buffer {
    fn from(bytes: Vec<u8>) -> Self {
        Self::from_owner(bytes)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the allocation is alive, and no other buffer overlaps this range.
        unsafe { self.range.as_ref() }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and the borrow is exclusive.
        unsafe { self.range.as_mut() }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.range.len())
    }
}

/// Zero bytes that cost nothing until they are written, or an error where `vec!` would abort.
pub fn zeroed(len: usize) -> Result<Vec<u8>> {
    if len == 0 {
        return Ok(Vec::new());
    }
    // SAFETY: the layout's size is not zero.
    let start = Layout::array::<u8>(len).map(|layout| unsafe { alloc_zeroed(layout) });
    match start.ok().filter(|start| !start.is_null()) {
        // SAFETY: the global allocator gave `len` initialised bytes with this layout.
        Some(start) => Ok(unsafe { Vec::from_raw_parts(start, len, len) }),
        None => Err(Error::os(format!("allocating {len} bytes"), std::io::ErrorKind::OutOfMemory)),
    }
}
