//! Reading and writing the memory of one peer.
//!
//! A mapped span's key is its segment's number plus one, and its address is the offset there.
//! Any other span has key zero and the address that the peer itself uses.

use std::{
    io,
    ops::Range,
    ptr::NonNull,
    sync::atomic::{Ordering, fence},
};

use weft_core::{Error, ErrorKind, RemoteSpan, Result, copy_part};

use crate::{area::Area, heap::Heap, process::Process, segment::Segment, socket::Socket};

pub struct Remote {
    pub socket: Socket,
    /// The word that the peer sets when it closes.
    closed: Area,
    /// The peer's process, or why it is out of reach.
    process: Result<Process>,
    /// Whether `process` was ever reached. If so, not finding it means that it has gone.
    reached: bool,
    /// A bit for each of our segments that the peer has been given.
    passed: u64,
    /// The peer's segments, by number.
    segments: Vec<Option<Segment>>,
    /// The local addresses of the latest copies that each continued the one before.
    run: Range<usize>,
    /// How long the run before that was.
    last_run: usize,
}

impl Remote {
    pub fn new(socket: Socket, closed: Area, process: Option<Process>) -> Self {
        let process = process.ok_or_else(|| unsupported("shm.cross_memory is off at one end"));
        Self {
            socket,
            closed,
            process,
            reached: false,
            passed: 0,
            segments: Vec::new(),
            run: 0..0,
            last_run: 0,
        }
    }

    /// Whether the peer has closed. If so, all that it sent before is visible.
    #[inline]
    pub fn has_closed(&self) -> bool {
        // SAFETY: the area is one word. `Connection::close` releases it.
        unsafe { self.closed.word(0) }.load(Ordering::Acquire) != 0
    }

    /// Empties the socket. False if the peer's end is closed.
    pub fn drain(&mut self) -> bool {
        self.socket.drain(|number, file| {
            let number = usize::from(number);
            if self.segments.len() <= number {
                self.segments.resize_with(number + 1, || None);
            }
            // Never replaced, since addresses in it have been lent.
            if self.segments[number].is_none() {
                self.segments[number] = Segment::open(file, 1).ok();
            }
        })
    }

    /// Names `range` for the peer, first passing it the segment if there is one.
    #[inline]
    pub fn export(&mut self, heap: &Heap, range: NonNull<[u8]>) -> RemoteSpan {
        if let Some((number, file, offset)) = heap.locate(range)
            && (self.passed & 1 << number != 0 || self.socket.pass(number, file))
        {
            self.passed |= 1 << number;
            return RemoteSpan { address: offset as u64, key: u64::from(number) + 1, mapped: true };
        }
        let address = range.cast::<u8>().as_ptr().expose_provenance() as u64;
        RemoteSpan { address, key: 0, mapped: false }
    }

    /// The local address of a mapped span.
    #[inline]
    pub fn map(&mut self, span: RemoteSpan, len: usize) -> Result<NonNull<u8>> {
        let number = span.key.wrapping_sub(1) as usize;
        if !matches!(self.segments.get(number), Some(Some(_))) {
            self.drain();
        }
        let Some(Some(segment)) = self.segments.get(number) else {
            return Err(unsupported("its segment could not be mapped; check `ulimit -n` and `-v`"));
        };
        let range = usize::try_from(span.address).ok().and_then(|at| segment.get(at, len));
        range.map(NonNull::cast).ok_or_else(|| {
            Error::new(ErrorKind::Protocol, "the peer named memory beyond the end of its segment")
        })
    }

    /// Guesses the size of the transfer that `local` is part of. A long one comes in consecutive
    /// parts, and the peer copies its other half. The guess errs low, since with no ring between
    /// them, a source and a target that just fill the cache still mostly stay in it.
    #[inline]
    fn whole(&mut self, local: NonNull<[u8]>) -> usize {
        let start = local.addr().get();
        if start != self.run.end {
            (self.last_run, self.run.start) = (self.run.len(), start);
        }
        self.run.end = start + local.len();
        self.run.len().max(self.last_run) / 2 * 3
    }

    /// # Safety
    /// `into` is writable.
    #[inline]
    pub unsafe fn read(&mut self, into: NonNull<[u8]>, from: RemoteSpan) -> Result<()> {
        // SAFETY: the caller vouches for `into`, and `map` or the kernel checks the other side.
        let copied = unsafe {
            match from.key {
                0 => self.through_kernel(|process| process.read(into, from.address)),
                _ => self.map(from, into.len()).map(|from| {
                    copy_part(
                        NonNull::slice_from_raw_parts(from, into.len()),
                        into.cast(),
                        self.whole(into),
                    );
                }),
            }
        };
        // The peer reuses the memory only after it has closed, so an open connection vouches for
        // all that was read before this point.
        fence(Ordering::Acquire);
        if self.has_closed() { Err(lost()) } else { copied }
    }

    /// # Safety
    /// `from` is readable, and the peer exported all of `into`.
    #[inline]
    pub unsafe fn write(&mut self, from: NonNull<[u8]>, into: RemoteSpan) -> Result<()> {
        if self.has_closed() {
            return Err(lost());
        }
        // SAFETY: the caller's promise.
        unsafe {
            match into.key {
                0 => self.through_kernel(|process| process.write(from, into.address)),
                _ => self.map(into, from.len()).map(|into| copy_part(from, into, self.whole(from))),
            }
        }
    }

    fn through_kernel(&mut self, copy: impl FnOnce(Process) -> io::Result<()>) -> Result<()> {
        let process = self.process.clone()?;
        // Looking first keeps a stranger's bytes out of the caller's buffer.
        let found = if self.reached { Ok(()) } else { process.verify() };
        self.reached = found.is_ok();
        let Err(cause) = found.and_then(|()| copy(process)) else { return Ok(()) };
        let error = match cause.raw_os_error() {
            // Only this range is at fault: device memory, say, which an ordinary copy can reach.
            Some(libc::EFAULT | libc::ENOMEM) => return Err(unsupported(cause)),
            Some(libc::ESRCH) if !self.drain() => lost(),
            Some(libc::ESRCH) => unsupported("its process is not visible in this PID namespace"),
            _ => unsupported(format_args!(
                "{cause}; seccomp or ptrace rules forbid process_vm_readv"
            )),
        };
        self.process = Err(error.clone());
        Err(error)
    }
}

#[cold]
fn unsupported(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unsupported, format!("cannot reach the peer's memory directly: {why}"))
}

/// The error for a peer that has gone.
#[cold]
pub fn lost() -> Error {
    Error::new(ErrorKind::PeerLost, "the peer closed its shared-memory connection or exited")
}
