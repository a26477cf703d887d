//! The border with C: error codes, panics, and the pointers that the application passes.
//!
//! A pointer to one value is an `Option<&T>` in our signatures, or `&T` for the object whose table
//! was called. That it is valid, and that arrays are as long as stated, is the application's side
//! of libfabric's manual.

use std::{
    ffi::{CStr, c_char, c_int},
    mem::MaybeUninit,
    panic::{AssertUnwindSafe, catch_unwind},
    ptr::copy_nonoverlapping,
};

use weft::ErrorKind;

use crate::{abi::*, host};

/// The error is a positive `FI_E…` code.
pub type Result<T = ()> = std::result::Result<T, c_int>;

/// Where a call leaves a result.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

/// Runs a call that returns a count or a negative code. A panic becomes `-FI_EOTHER`.
#[inline(always)]
pub fn count(body: impl FnOnce() -> Result<usize>) -> isize {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(count)) => count as isize,
        Ok(Err(code)) => -code as isize,
        Err(_) => -FI_EOTHER as isize,
    }
}

/// Runs a call that returns zero or a negative code.
#[inline(always)]
pub fn status(body: impl FnOnce() -> Result) -> c_int {
    count(|| body().map(|()| 0)) as c_int
}

/// Runs a call that opens an object, and gives the object to C.
pub fn open<T>(out: Out<*mut T>, make: impl FnOnce() -> Result<T>) -> c_int {
    status(|| {
        out.ok_or(FI_EINVAL)?.write(Box::into_raw(Box::new(make()?)));
        Ok(())
    })
}

/// An object that C holds.
pub trait Close {
    /// Gives up what it uses, or fails and changes nothing.
    fn release(&self) -> Result;
}

/// `fi_close`.
pub unsafe extern "C" fn close<T: Close>(object: *mut T) -> c_int {
    // SAFETY: the object came from `open`, and the application uses it no more once it has closed.
    status(|| unsafe { (*object).release().map(|()| drop(Box::from_raw(object))) })
}

/// Fails with `code` unless `condition` holds.
#[inline(always)]
pub fn ensure(condition: bool, code: c_int) -> Result {
    if condition { Ok(()) } else { Err(code) }
}

/// libfabric's code for `error`.
pub fn code(error: &weft::Error) -> c_int {
    match error.kind() {
        ErrorKind::Invalid => FI_EINVAL,
        ErrorKind::Unsupported => FI_EOPNOTSUPP,
        ErrorKind::Exhausted => FI_ENOMEM,
        ErrorKind::Unreachable => FI_EHOSTUNREACH,
        ErrorKind::Denied => FI_EACCES,
        ErrorKind::PeerLost => FI_ECONNRESET,
        ErrorKind::Truncated => FI_ETRUNC,
        ErrorKind::Cancelled => FI_ECANCELED,
        ErrorKind::TimedOut => FI_ETIMEDOUT,
        ErrorKind::Closed => FI_ESHUTDOWN,
        _ => FI_EIO,
    }
}

/// The code for the failure of `call`. Its cause and cure go to the log, as a code has no room.
pub fn explain(call: &CStr, error: &weft::Error) -> c_int {
    host::log(FI_LOG_WARN, call, error);
    code(error)
}

/// The application's array.
///
/// # Safety
/// Unless null, `start` points at `count` values that outlive `'a`.
#[inline(always)]
pub unsafe fn array<'a, T>(start: *const T, count: usize) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    ensure(!start.is_null() && count <= isize::MAX as usize / size_of::<T>(), FI_EINVAL)?;
    // SAFETY: the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts(start, count) })
}

/// Copies what fits of `bytes` to `out`, and replaces its `room` by the size that is needed.
/// Returns whether all of it fitted.
///
/// # Safety
/// Unless null, `out` points at `room` writable bytes.
pub unsafe fn copy_out(bytes: &[u8], out: *mut u8, room: Option<&mut usize>) -> Result<bool> {
    let room = room.ok_or(FI_EINVAL)?;
    let len = bytes.len().min(*room);
    if len > 0 {
        ensure(!out.is_null(), FI_EINVAL)?;
        // SAFETY: the caller's promise.
        unsafe { copy_nonoverlapping(bytes.as_ptr(), out, len) };
    }
    *room = bytes.len();
    Ok(len == bytes.len())
}

/// Writes what fits of `text` as a C string, and returns the bytes written.
///
/// # Safety
/// Unless null, `out` points at `room` writable bytes.
pub unsafe fn copy_text(text: &[u8], out: *mut c_char, room: usize) -> usize {
    if out.is_null() || room == 0 {
        return 0;
    }
    let len = text.len().min(room - 1);
    // SAFETY: `len + 1` bytes fit. The text may be an earlier result in the same buffer.
    unsafe {
        std::ptr::copy(text.as_ptr(), out.cast(), len);
        out.add(len).write(0);
    }
    len + 1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_error_code() {
        assert_eq!(status(|| panic!("on purpose")), -FI_EOTHER);
    }
}
