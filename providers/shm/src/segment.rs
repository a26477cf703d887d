//! Sealed memory files and their mappings. They have no name, so nothing outlives a process and
//! the size of `/dev/shm` does not matter.

use std::{
    os::fd::{AsFd, OwnedFd},
    ptr::{self, NonNull},
};

use rustix::{
    fs::{self, MemfdFlags, SealFlags},
    mm::{self, Advice, MapFlags, ProtFlags},
    process::{Resource, getrlimit},
};
use weft_core::{Error, ErrorKind, Result};

use crate::area::Area;

/// A mapping of a whole file that can never shrink, so that no access to it faults.
pub struct Segment(NonNull<[u8]>);

// SAFETY: a segment is only a range of addresses.
unsafe impl Send for Segment {}
// SAFETY: as above.
unsafe impl Sync for Segment {}

impl Segment {
    /// `len` zero bytes, which take memory only once touched, and the file to hand to peers.
    pub fn create(name: &str, len: usize) -> Result<(Self, OwnedFd)> {
        // Going past this limit would raise SIGXFSZ.
        if let Some(limit) = getrlimit(Resource::Fsize).current.filter(|limit| *limit < len as u64)
        {
            let message = format!(
                "shared memory of {len} bytes is above the file size limit of {limit}; raise `ulimit -f`"
            );
            return Err(Error::new(ErrorKind::Exhausted, message));
        }
        let failed = |cause| Error::os("creating shared memory", cause);
        let file = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)
            .map_err(failed)?;
        fs::ftruncate(&file, len as u64).map_err(failed)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)
            .map_err(failed)?;
        Ok((Self::map(&file, len)?, file))
    }

    /// Maps a peer's file, which must hold at least `least` bytes.
    pub fn open(file: impl AsFd, least: usize) -> Result<Self> {
        let sealed =
            fs::fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        let size = fs::fstat(&file).ok().and_then(|stat| usize::try_from(stat.st_size).ok());
        match size {
            Some(size) if sealed && size >= least => Self::map(file, size),
            _ => Err(Error::new(
                ErrorKind::Protocol,
                format!("the peer's shared memory is not a sealed file of {least} bytes or more"),
            )),
        }
    }

    fn map(file: impl AsFd, len: usize) -> Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice.
        let start = unsafe { mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, file, 0) }
            .map_err(|cause| {
                Error::os(format_args!("mapping {len} bytes (vm.max_map_count applies too)"), cause)
            })?;
        // A core dump would otherwise fill in every untouched page.
        // SAFETY: the advice changes no contents.
        let _ = unsafe { mm::madvise(start, len, Advice::LinuxDontDump) };
        let start = NonNull::new(start.cast()).expect("the kernel never chooses address zero");
        Ok(Self(NonNull::slice_from_raw_parts(start, len)))
    }

    /// The addresses of `len` bytes from `at`, if they are all inside.
    #[inline]
    pub fn get(&self, at: usize, len: usize) -> Option<NonNull<[u8]>> {
        // SAFETY: evaluated only if `at` is within the mapping.
        let range = || NonNull::slice_from_raw_parts(unsafe { self.0.cast::<u8>().add(at) }, len);
        (at.checked_add(len)? <= self.0.len()).then(range)
    }

    /// The offset of `range`, if it is all inside.
    #[inline]
    pub fn offset_of(&self, range: NonNull<[u8]>) -> Option<usize> {
        let at = range.addr().get().checked_sub(self.0.addr().get())?;
        self.get(at, range.len()).map(|_| at)
    }

    /// # Safety
    /// The area and its parts are not used after the segment is dropped.
    pub unsafe fn area(&self) -> Area {
        // SAFETY: mappings are aligned to pages, and the caller vouches for the lifetime.
        unsafe { Area::new(self.0) }
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: this is the mapping's one owner.
        let _ = unsafe { mm::munmap(self.0.as_ptr().cast(), self.0.len()) };
    }
}

/// Gives pages back to the system, for every process that maps them. If that worked they are zero.
///
/// # Safety
/// `pages` are whole pages of a segment whose contents nobody needs.
pub unsafe fn discard(pages: NonNull<[u8]>) -> bool {
    // SAFETY: the caller's promise.
    unsafe { mm::madvise(pages.as_ptr().cast(), pages.len(), Advice::LinuxRemove) }.is_ok()
}
