//! Remote memory: a target exposes a [`window`], and an initiator's [`request`]s read, write or
//! modify it.
//!
//! Every request can be carried by frames, which the target's engine executes. Where the provider
//! allows, the initiator borrows direct access on first use and needs the target no more, until a
//! revoke recalls the loan. Atomics are always executed by a CPU on the target's own memory, which
//! keeps them coherent whichever provider each peer uses.

mod atomic;
mod loan;
mod request;
mod share;
mod window;

pub use atomic::{Atomic, AtomicOp};
pub(crate) use request::{Request, Traffic};
use serde::{Deserialize, Serialize};
pub(crate) use share::{Invitation, shared_from};
use weft_core::{Error, ErrorKind};
pub(crate) use window::Windows;

use crate::codec::variants;

/// The name of exposed memory, and the secret that opens it. It holds on any provider.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RemoteKey(u64);

impl RemoteKey {
    /// The key as a number, to send to a peer.
    pub fn to_bits(self) -> u64 {
        self.0
    }

    /// Undoes [`to_bits`](Self::to_bits).
    pub fn from_bits(bits: u64) -> Self {
        Self(bits)
    }
}

impl std::fmt::Debug for RemoteKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("RemoteKey(..)")
    }
}

bitflags::bitflags! {
    /// What the holder of a [`RemoteKey`] may do.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Rights: u8 {
        /// Read.
        const READ = 1;
        /// Write.
        const WRITE = 1 << 1;
        /// Run atomics.
        const ATOMIC = 1 << 2;
    }
}

/// One block of a scattered read or write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    /// Its offset in the operation's own memory.
    pub local: usize,
    /// Its offset in the exposed memory.
    pub remote: u64,
    /// Its length.
    pub len: usize,
}

/// Which way a batch goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the peer.
    Read,
    /// To the peer.
    Write,
}

variants! {
    /// Why a target did not carry out a request.
    #[derive(Clone, Copy, Debug)]
    pub(crate) enum Refusal {
        1 Unknown {},
        2 Range { len: usize },
        3 Right { rights: u8 },
        4 Alignment {},
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        let why = match refusal {
            Refusal::Unknown {} => {
                "the remote key is unknown or was revoked; ask its owner for a new one".into()
            }
            Refusal::Range { len } => {
                format!("the range goes beyond the {len} bytes of the remote key")
            }
            Refusal::Right { rights } => {
                format!(
                    "the remote key lacks the right to this; it has {:?}",
                    Rights::from_bits_truncate(rights)
                )
            }
            Refusal::Alignment {} => {
                return Self::new(
                    ErrorKind::Invalid,
                    "an atomic's address must be a multiple of its size",
                );
            }
        };
        Self::new(ErrorKind::Denied, why)
    }
}
