//! RDMA through libibverbs: RC, RC with a shared receive queue, and UD.
//!
//! `choice` picks the device, port and addresses, `card` is what the two ends of a connection tell
//! each other, `settings` lists what users can change and `memlock` divides the locked-memory limit.
//! None of these needs a device. `driver` is all that calls libibverbs, and is built only with the
//! feature `verbs` or `verbs-linked`.
//!
//! ```
//! use weft_core::{Provider, Settings};
//! use weft_verbs::{Mode, Verbs};
//! match Verbs::new(Mode::Srq).open(&Settings::default()) {
//!     Ok(domain) => println!("using {}", domain.info().detail),
//!     Err(why) => println!("no verbs here: {why}"),
//! }
//! ```

// Without a binding, only their tests use the modules that need no device.
#![cfg_attr(not(any(feature = "verbs", feature = "verbs-linked")), allow(dead_code))]

mod card;
mod choice;
#[cfg(any(feature = "verbs", feature = "verbs-linked"))]
mod driver;
mod memlock;
mod settings;

use std::sync::Arc;

use weft_core::{Domain, Provider, Result, Setting, Settings};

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

    fn settings(&self) -> &[Setting] {
        settings::ALL
    }

    #[cfg(any(feature = "verbs", feature = "verbs-linked"))]
    fn open(&self, settings: &Settings) -> Result<Arc<dyn Domain>> {
        driver::open(self.0, settings::Options::read(settings))
    }

    #[cfg(not(any(feature = "verbs", feature = "verbs-linked")))]
    fn open(&self, _: &Settings) -> Result<Arc<dyn Domain>> {
        Err(weft_core::Error::new(
            weft_core::ErrorKind::Unsupported,
            "this build has no verbs; rebuild with `--features verbs` (needs libclang and cmake)",
        ))
    }
}
