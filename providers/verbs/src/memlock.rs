//! The locked-memory limit: half is for users' registrations, half for endpoints' own buffers.

use rustix::{
    process::{Resource, getrlimit},
    thread::{CapabilitySet, capabilities},
};
use weft_core::{Error, ErrorKind};

/// How many bytes this process may pin, or `None` if only the host's memory limits it.
pub(crate) fn limit() -> Option<usize> {
    let exempt =
        capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    if exempt { None } else { rlimit() }
}

/// The limit as `ulimit -l` gives it, which binds even the root of a user namespace.
pub(crate) fn rlimit() -> Option<usize> {
    getrlimit(Resource::Memlock).current.and_then(|bytes| usize::try_from(bytes).ok())
}

/// Says that `what` needs `need` bytes, which `limit` does not leave.
#[cold]
pub(crate) fn too_low(what: &str, need: usize, limit: usize) -> Error {
    Error::new(
        ErrorKind::Exhausted,
        format!(
            "{what} needs {} KiB of locked memory, which the limit (RLIMIT_MEMLOCK) of {} KiB does \
             not leave; raise `ulimit -l`, systemd's LimitMEMLOCK or Docker's `--ulimit memlock`",
            need.div_ceil(1024),
            limit / 1024,
        ),
    )
}
