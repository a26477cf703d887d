//! Knowing a process for certain, and copying to and from it through the kernel.
//!
//! A pid proves nothing: it may belong to another namespace, be reused, or outlive an `exec`. So
//! each domain keeps two pages at a random address. The first holds a random word, which a fork
//! wipes; a fork does not inherit the second at all. One system call works on one address space,
//! so a read fetches the word along with the data, and a write touches the second page first.

use std::{
    ffi::c_void,
    io,
    ptr::{self, NonNull},
};

use libc::iovec;
use rustix::{
    mm::{self, Advice, MapFlags, ProtFlags},
    param::page_size,
    rand::{GetRandomFlags, getrandom},
};
use weft_core::{Error, ErrorKind, Result};

/// The proof that this process is the one that opened a domain.
pub struct Identity {
    pages: NonNull<u64>,
    process: Process,
}

// SAFETY: after `new`, this process only reads the pages.
unsafe impl Send for Identity {}
// SAFETY: as above.
unsafe impl Sync for Identity {}

impl Identity {
    pub fn new() -> Result<Self> {
        let failed = |cause| Error::os("marking this process for its peers", cause);
        let mut random = [0; 16];
        getrandom(&mut random, GetRandomFlags::empty()).map_err(failed)?;
        let random = u128::from_ne_bytes(random);
        let page = page_size();
        // Only a wish: where the address space is smaller, the kernel chooses.
        let wish = ptr::without_provenance_mut((random >> 82) as usize & !(page - 1));
        let (access, word) = (ProtFlags::READ | ProtFlags::WRITE, random as u64 | 1);
        // SAFETY: without `FIXED` the mapping replaces nothing, and the rest stays inside it.
        unsafe {
            let start =
                mm::mmap_anonymous(wish, 2 * page, access, MapFlags::PRIVATE).map_err(failed)?;
            let pages = NonNull::new(start.cast()).expect("the kernel never chooses address zero");
            pages.write(word);
            let process =
                Process { pid: std::process::id().into(), address: start.addr() as u64, word };
            let identity = Self { pages, process };
            mm::madvise(start, page, Advice::LinuxWipeOnFork).map_err(failed)?;
            mm::madvise(start.byte_add(page), page, Advice::LinuxDontFork).map_err(failed)?;
            Ok(identity)
        }
    }

    /// Whether this is a forked child, which must leave all shared state alone.
    pub fn is_forked(&self) -> bool {
        // SAFETY: the first page is mapped in children too.
        unsafe { self.pages.read_volatile() == 0 }
    }

    /// Refuses to start anything new in a forked child.
    pub fn check(&self) -> Result<()> {
        if self.is_forked() {
            let message = "shm was opened before a fork; open a new fabric in the child";
            return Err(Error::new(ErrorKind::Closed, message));
        }
        Ok(())
    }

    /// What peers need to reach this process.
    pub fn process(&self) -> Process {
        self.process
    }
}

impl Drop for Identity {
    fn drop(&mut self) {
        // In a child, something else may have taken the place of the second page.
        let pages = if self.is_forked() { 1 } else { 2 };
        // SAFETY: this is the mapping's one owner.
        let _ = unsafe { mm::munmap(self.pages.as_ptr().cast(), pages * page_size()) };
    }
}

/// A process as it describes itself.
#[derive(Clone, Copy)]
pub struct Process {
    pub pid: u64,
    /// Where its [`Identity`] lies.
    pub address: u64,
    /// What that holds.
    pub word: u64,
}

type Call = unsafe extern "C" fn(
    libc::pid_t,
    *const iovec,
    libc::c_ulong,
    *const iovec,
    libc::c_ulong,
    libc::c_ulong,
) -> isize;

/// The kernel cuts a call short at about 2 GiB, which would leave out the word.
const MOST: usize = 1 << 30;

fn here<T: ?Sized>(start: *mut T, len: usize) -> iovec {
    iovec { iov_base: start.cast(), iov_len: len }
}

fn there(address: u64, len: usize) -> iovec {
    here(ptr::without_provenance_mut::<c_void>(address as usize), len)
}

impl Process {
    /// Succeeds if the pid is still this process, and the kernel lets us in.
    pub fn verify(&self) -> io::Result<()> {
        let mut word = 0u64;
        // SAFETY: only `word` is written.
        let read = unsafe {
            self.call(libc::process_vm_readv, &[here(&raw mut word, 8)], &[there(self.address, 8)])
        };
        match read {
            Ok(8) if word == self.word => Ok(()),
            Err(cause) if cause.raw_os_error() != Some(libc::EFAULT) => Err(cause),
            _ => Err(io::Error::from_raw_os_error(libc::ESRCH)),
        }
    }

    /// Fills `into` from the process's memory.
    ///
    /// # Safety
    /// `into` is writable.
    pub unsafe fn read(&self, into: NonNull<[u8]>, from: u64) -> io::Result<()> {
        in_steps(into, from, |local, remote| {
            let mut word = 0u64;
            let (local, remote) =
                ([local, here(&raw mut word, 8)], [remote, there(self.address, 8)]);
            // SAFETY: only `into` and `word` are written.
            let done = unsafe { self.call(libc::process_vm_readv, &local, &remote) };
            if word != self.word {
                self.verify()?;
            }
            Ok(done?.min(local[0].iov_len))
        })
    }

    /// Copies `from` into the process's memory.
    ///
    /// # Safety
    /// `from` is readable, and the process has exported the target.
    pub unsafe fn write(&self, from: NonNull<[u8]>, into: u64) -> io::Result<()> {
        let guard = there(self.address.wrapping_add(page_size() as u64), 1);
        in_steps(from, into, |local, remote| {
            self.verify()?;
            let mut byte = 0u8;
            // SAFETY: the caller's promise. In another address space the guard faults first.
            let done = unsafe {
                self.call(
                    libc::process_vm_writev,
                    &[here(&raw mut byte, 1), local],
                    &[guard, remote],
                )
            };
            Ok(done?.saturating_sub(1))
        })
    }

    unsafe fn call(&self, call: Call, local: &[iovec], remote: &[iovec]) -> io::Result<usize> {
        let (pid, count) = (self.pid as libc::pid_t, local.len() as libc::c_ulong);
        // SAFETY: both lists have `count` entries, and the caller vouches for what they name.
        let done = unsafe { call(pid, local.as_ptr(), count, remote.as_ptr(), count, 0) };
        usize::try_from(done).map_err(|_| io::Error::last_os_error())
    }
}

/// Repeats `step`, which says how much it copied, until all of `local` is done.
fn in_steps(
    local: NonNull<[u8]>,
    remote: u64,
    mut step: impl FnMut(iovec, iovec) -> io::Result<usize>,
) -> io::Result<()> {
    let mut done = 0;
    while done < local.len() {
        let len = MOST.min(local.len() - done);
        let start = local.cast::<u8>().as_ptr().wrapping_add(done);
        match step(here(start, len), there(remote.wrapping_add(done as u64), len))? {
            0 => return Err(io::Error::from_raw_os_error(libc::EFAULT)),
            more => done += more,
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_copies_are_continued_where_they_stopped() {
        let (bytes, mut steps) = ([0u8; 10], Vec::new());
        let copy_four = |local: iovec, remote: iovec| {
            let offset = local.iov_base.addr() - bytes.as_ptr().addr();
            steps.push((offset, remote.iov_base.addr(), remote.iov_len));
            Ok(local.iov_len.min(4))
        };
        in_steps(NonNull::from(&bytes[..]), 100, copy_four).unwrap();
        assert_eq!(steps, [(0, 100, 10), (4, 104, 6), (8, 108, 2)]);
    }
}
