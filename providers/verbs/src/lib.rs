//! RDMA through libibverbs: RC, RC with a shared receive queue, and UD.

use std::sync::Arc;

use weft_core::{Domain, Error, ErrorKind, Provider, Result, Settings};

/// Which queues carry packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// `verbs:rc`: a reliable connection and a receive queue for each peer.
    Rc,
    /// `verbs:srq`: a reliable connection for each peer, and one receive queue for all.
    Srq,
    /// `verbs:ud`: one datagram queue pair for all peers.
    Ud,
}

/// The verbs provider in one of its modes.
#[derive(Clone, Copy, Debug)]
pub struct Verbs(Mode);

impl Verbs {
    /// The provider for `mode`.
    pub const fn new(mode: Mode) -> Self {
        Self(mode)
    }
}

impl Provider for Verbs {
    fn name(&self) -> &str {
        match self.0 {
            Mode::Rc => "verbs:rc",
            Mode::Srq => "verbs:srq",
            Mode::Ud => "verbs:ud",
        }
    }

    fn open(&self, _: &Settings) -> Result<Arc<dyn Domain>> {
        Err(Error::new(
            ErrorKind::Unsupported,
            "this build has no verbs; rebuild with `--features verbs` (needs libclang and cmake)",
        ))
    }
}
