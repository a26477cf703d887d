//! Weft as a libfabric provider: a translation of libfabric's C calls onto the `weft` API.
//!
//! - `abi` restates libfabric's headers, `host` calls the library that loaded us, and `call` is the
//!   border that every call crosses.
//! - `info` answers `fi_getinfo`, and `settings` reads our one variable.
//! - `fabric`, `eq`, `domain`, `av`, `mr`, `cq`, `counter` and `endpoint` are one libfabric object
//!   each. A domain owns the state of everything opened on it, behind a `lock`; what C holds is
//!   a key into that.
//! - `transfer` posts operations and turns their completions into queue entries and counts.
//! - `pace` decides how hard an empty queue is polled, and `wait` sleeps on queues and counters.

mod abi;
mod av;
mod call;
mod counter;
mod cq;
mod domain;
mod endpoint;
mod eq;
mod fabric;
mod host;
mod info;
mod lock;
mod mr;
mod pace;
mod settings;
mod transfer;
mod wait;

use std::ffi::{CStr, c_void};

use abi::{Slot, fi_provider, version};

const NAME: &CStr = c"weft";

/// Mutable because libfabric keeps its own state in `context`.
static mut PROVIDER: fi_provider = fi_provider {
    version: version(0, 1),
    fi_version: version(2, 6),
    context: [0; 4],
    name: NAME.as_ptr(),
    getinfo: Slot(info::getinfo as _),
    fabric: Slot(fabric::open as _),
    cleanup: Slot(std::ptr::null()),
};

/// The entry point that libfabric looks up. Returns a `struct fi_provider *`.
#[unsafe(no_mangle)]
pub extern "C" fn fi_prov_ini() -> *mut c_void {
    (&raw mut PROVIDER).cast()
}
