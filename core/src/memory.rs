use std::{ptr::NonNull, sync::Arc};

use bytes::Bytes;

use crate::{Allocation, Buffer};

/// The bytes that a posted operation owns until it completes, and then hands back.
///
/// An operation uses the whole length: a `Vec`'s spare capacity does not count.
///
/// ```
/// use weft_core::Memory;
/// let memory = Memory::vectored([b"head".to_vec().into(), bytes::Bytes::from("body").into()]);
/// assert_eq!((memory.len(), memory.is_writable()), (8, false));
/// assert_eq!(memory.into_vec(), b"headbody");
/// ```
#[derive(Debug, Default)]
#[non_exhaustive]
// Whole words are moved faster than a byte and its padding.
#[repr(u64)]
pub enum Memory {
    /// No bytes.
    #[default]
    Empty,
    /// Heap memory.
    Vec(Vec<u8>),
    /// Read-only bytes, also of a foreign owner through [`Bytes::from_owner`].
    Bytes(Bytes),
    /// A buffer that carries its own registrations.
    Buffer(Buffer),
    /// A buffer that several sends read at once.
    Shared(Arc<Buffer>),
    /// Memory whose lifetime the caller vouches for.
    Raw(Raw),
    /// Several pieces that act as one.
    Vectored(Box<Vectored>),
}

/// Memory that the caller keeps alive. Its address is never a cache key.
#[derive(Debug)]
pub struct Raw {
    range: NonNull<[u8]>,
    mode: Mode,
}

#[derive(Debug, PartialEq)]
#[repr(u64)]
enum Mode {
    ReadOnly,
    Writable,
}

// SAFETY: the constructors' callers promise that the range is valid from any thread.
unsafe impl Send for Raw {}
// SAFETY: a shared `Raw` only allows reading.
unsafe impl Sync for Raw {}

/// The pieces of a vectored [`Memory`].
#[derive(Debug)]
pub struct Vectored {
    pieces: Vec<Memory>,
    /// Where each piece ends.
    ends: Vec<usize>,
    writable: bool,
}

impl Memory {
    /// Wraps memory to send from.
    ///
    /// # Safety
    /// The bytes stay readable and unchanged while this value is in use: until the operation that
    /// takes it has completed, or its endpoint has closed without an error.
    #[inline]
    pub unsafe fn from_raw(start: *const u8, len: usize) -> Self {
        Self::raw(start.cast_mut(), len, Mode::ReadOnly)
    }

    /// Wraps memory to receive into, or to expose.
    ///
    /// # Safety
    /// The bytes stay writable, and no reference to them is used, while this value is in use: until
    /// the operation that takes it has completed, or its endpoint has closed without an error.
    #[inline]
    pub unsafe fn from_raw_mut(start: *mut u8, len: usize) -> Self {
        Self::raw(start, len, Mode::Writable)
    }

    #[inline]
    fn raw(start: *mut u8, len: usize, mode: Mode) -> Self {
        let start = NonNull::new(start).unwrap_or(NonNull::dangling());
        Self::Raw(Raw { range: NonNull::slice_from_raw_parts(start, len), mode })
    }

    /// Joins `pieces` into one message or receive buffer.
    pub fn vectored(pieces: impl IntoIterator<Item = Self>) -> Self {
        let pieces: Vec<_> = pieces.into_iter().collect();
        let ends = pieces.iter().scan(0, |end, piece| {
            *end += piece.len();
            Some(*end)
        });
        let writable = pieces.iter().all(Self::is_writable);
        Self::Vectored(Box::new(Vectored { ends: ends.collect(), writable, pieces }))
    }

    /// Its size in bytes. No reference to them is made.
    #[inline]
    pub fn len(&self) -> usize {
        match self {
            Self::Empty => 0,
            Self::Vec(bytes) => bytes.len(),
            Self::Bytes(bytes) => bytes.len(),
            Self::Buffer(buffer) => buffer.range().len(),
            Self::Shared(buffer) => buffer.range().len(),
            Self::Raw(raw) => raw.range.len(),
            Self::Vectored(all) => all.ends.last().copied().unwrap_or(0),
        }
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether it can be received into.
    #[inline]
    pub fn is_writable(&self) -> bool {
        // Tests in a row, since a jump table costs a receive more than all of them.
        if let Self::Raw(raw) = self {
            return raw.mode == Mode::Writable;
        }
        matches!(self, Self::Empty | Self::Vec(_) | Self::Buffer(_)) || self.are_pieces_writable()
    }

    #[cold]
    #[inline(never)]
    fn are_pieces_writable(&self) -> bool {
        matches!(self, Self::Vectored(all) if all.writable)
    }

    /// Its bytes, unless it is vectored.
    #[inline]
    pub fn as_slice(&self) -> Option<&[u8]> {
        match self {
            Self::Empty => Some(&[]),
            Self::Vec(bytes) => Some(bytes),
            Self::Bytes(bytes) => Some(bytes),
            Self::Buffer(bytes) => Some(bytes),
            Self::Shared(bytes) => Some(bytes),
            // SAFETY: the constructor's caller keeps the range readable.
            Self::Raw(raw) => Some(unsafe { raw.range.as_ref() }),
            Self::Vectored(_) => None,
        }
    }

    /// Its bytes, unless it is vectored or read-only.
    #[inline]
    pub fn as_mut_slice(&mut self) -> Option<&mut [u8]> {
        // As in `is_writable`, the usual kinds come first.
        match self {
            Self::Vec(bytes) => Some(bytes),
            // SAFETY: the constructor's caller keeps the range writable and unshared.
            Self::Raw(Raw { range, mode: Mode::Writable }) => Some(unsafe { range.as_mut() }),
            other => other.as_other_mut_slice(),
        }
    }

    #[inline(never)]
    fn as_other_mut_slice(&mut self) -> Option<&mut [u8]> {
        match self {
            Self::Empty => Some(&mut []),
            Self::Buffer(bytes) => Some(bytes),
            _ => None,
        }
    }

    /// The addresses from `offset` to the end of the piece that holds it; empty beyond the end.
    /// No reference to the bytes is made, so a device or a peer may be writing them.
    #[inline]
    pub fn range_at(&mut self, offset: usize) -> NonNull<[u8]> {
        let whole: NonNull<[u8]> = match self {
            Self::Empty => NonNull::from(&[] as &[u8]),
            Self::Vec(bytes) => {
                let start = NonNull::new(bytes.as_mut_ptr()).unwrap_or(NonNull::dangling());
                NonNull::slice_from_raw_parts(start, bytes.len())
            }
            Self::Bytes(bytes) => NonNull::from(&bytes[..]),
            Self::Buffer(buffer) => buffer.range(),
            Self::Shared(buffer) => buffer.range(),
            Self::Raw(raw) => raw.range,
            Self::Vectored(all) => return all.range_at(offset),
        };
        let offset = offset.min(whole.len());
        // SAFETY: `offset` is within the range.
        NonNull::slice_from_raw_parts(
            unsafe { whole.cast::<u8>().add(offset) },
            whole.len() - offset,
        )
    }

    /// The identity that registrations are kept under, if it has one.
    #[inline]
    pub fn allocation(&self) -> Option<&Arc<Allocation>> {
        match self {
            Self::Buffer(buffer) => Some(buffer.allocation()),
            Self::Shared(buffer) => Some(buffer.allocation()),
            _ => None,
        }
    }

    /// A copy of its bytes.
    pub fn to_vec(&self) -> Vec<u8> {
        match self {
            Self::Vectored(all) => all.pieces.iter().flat_map(Self::to_vec).collect(),
            _ => self.as_slice().unwrap_or_default().to_vec(),
        }
    }

    /// Its bytes as a `Vec`: the one that went in, else a copy.
    pub fn into_vec(self) -> Vec<u8> {
        match self {
            Self::Vec(bytes) => bytes,
            other => other.to_vec(),
        }
    }

    /// Its bytes as `Bytes`, copied only if it is raw, shared or vectored.
    pub fn into_bytes(self) -> Bytes {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Buffer(buffer) => Bytes::from_owner(buffer),
            other => other.into_vec().into(),
        }
    }

    /// Its bytes as a `Buffer`: the one that went in, else a new one.
    pub fn into_buffer(self) -> Buffer {
        match self {
            Self::Buffer(buffer) => buffer,
            other => other.into_vec().into(),
        }
    }

    /// The pieces that went into [`vectored`](Self::vectored), else itself alone.
    pub fn into_pieces(self) -> Vec<Self> {
        match self {
            Self::Vectored(all) => all.pieces,
            other => vec![other],
        }
    }
}

impl Vectored {
    fn range_at(&mut self, offset: usize) -> NonNull<[u8]> {
        let index = self.ends.partition_point(|end| *end <= offset);
        let start = index.checked_sub(1).map_or(0, |before| self.ends[before]);
        match self.pieces.get_mut(index) {
            Some(piece) => piece.range_at(offset - start),
            None => Memory::Empty.range_at(0),
        }
    }
}

macro_rules! from {
    ($($variant:ident($type:ty)),*) => {$(
        impl From<$type> for Memory {
            #[inline]
            fn from(bytes: $type) -> Self {
                Self::$variant(bytes)
            }
        }
    )*};
}
from!(Vec(Vec<u8>), Bytes(Bytes), Buffer(Buffer), Shared(Arc<Buffer>));

impl From<&'static [u8]> for Memory {
    fn from(bytes: &'static [u8]) -> Self {
        Self::Bytes(Bytes::from_static(bytes))
    }
}
