//! Calls into the libfabric that loaded us. They are looked up at run time, so that building needs
//! no libfabric and one library serves every release.

use std::{
    ffi::{CStr, CString, c_char, c_int, c_void},
    fmt::Display,
    mem::transmute,
    ptr::{NonNull, null},
};

use crate::abi::*;

fn symbol(name: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: both names are C strings, and `RTLD_NOLOAD` runs no code. If libfabric has another
    // file name the handle is null, which is `RTLD_DEFAULT`. The function outlives the handle
    // because libfabric is our caller.
    unsafe {
        let library = libc::dlopen(c"libfabric.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        let function = libc::dlsym(library, name.as_ptr());
        if !library.is_null() {
            libc::dlclose(library);
        }
        NonNull::new(function)
    }
}

/// A zeroed `fi_info` with all its attributes, in the sizes that the host will copy and free.
pub fn allocate_info() -> Option<&'static mut fi_info> {
    type Dupinfo = unsafe extern "C" fn(*const fi_info) -> *mut fi_info;
    let function = symbol(c"fi_dupinfo")?;
    // SAFETY: that is its signature, and null asks for a new structure.
    unsafe { transmute::<NonNull<c_void>, Dupinfo>(function)(null()).as_mut() }
}

/// Writes to libfabric's log, which `FI_LOG_LEVEL` turns on.
#[cold]
pub fn log(level: c_int, what: &CStr, message: impl Display) {
    type Log =
        unsafe extern "C" fn(*mut c_void, c_int, c_int, *const c_char, c_int, *const c_char, ...);
    let (Some(function), Ok(message)) = (symbol(c"fi_log"), CString::new(message.to_string()))
    else {
        return;
    };
    type Enabled = unsafe extern "C" fn(*mut c_void, c_int, c_int) -> c_int;
    let Some(enabled) = symbol(c"fi_log_enabled") else { return };
    let provider = crate::fi_prov_ini();
    // SAFETY: those are their signatures, and the format takes one C string.
    unsafe {
        if transmute::<NonNull<c_void>, Enabled>(enabled)(provider, level, FI_LOG_CORE) != 0 {
            let log = transmute::<NonNull<c_void>, Log>(function);
            log(provider, level, FI_LOG_CORE, what.as_ptr(), 0, c"%s\n".as_ptr(), message.as_ptr());
        }
    }
}
