//! Messages and remote memory over shared memory, RDMA and TCP, behind one safe API.
//!
//! A [`Fabric`] opens the providers that its [`Config`] selects. Each thread opens an [`Endpoint`],
//! meets its peers by [`Address`] or [`Name`], and then makes blocking calls that borrow their
//! buffers, or posts operations that own their [`Memory`] until their [`Completion`].
//! Async code shares one endpoint through an [`asynchronous::Handle`].
//!
//! ```
//! let fabric = weft::Fabric::new()?;
//! let (mut left, mut right) = (fabric.endpoint()?, fabric.endpoint()?);
//! let peer = left.connect(&right.address())?;
//! left.send(peer, 7, b"hello")?;
//!
//! let mut buffer = [0; 16];
//! let envelope = right.recv(7, &mut buffer)?;
//! assert_eq!(&buffer[..envelope.len], b"hello");
//! # Ok::<(), weft::Error>(())
//! ```
//!
//! Inside, `driver` joins the protocol engine to its control connections, `guard` lets either the
//! endpoint's owner or the `service` thread run that, and `wait` is how the owner spins and sleeps.
//! The owner keeps time by its `pulse`, and the thread by its `agenda`.

mod agenda;
pub mod asynchronous;
mod config;
mod driver;
mod endpoint;
mod fabric;
mod guard;
mod pinner;
pub mod pmi;
mod pulse;
mod service;
mod signal;
mod wait;

pub use bytes::Bytes;
pub use config::{Config, ProviderReport, Report, Selected, SettingReport};
pub use endpoint::{Endpoint, PeerInfo};
pub use fabric::Fabric;
/// All that a provider implements.
pub use weft_core as provider;
pub use weft_core::{Buffer, Error, ErrorKind, Memory, Result};
pub use weft_link::{Address, Name};
pub use weft_protocol::{
    Atomic, AtomicOp, Block, Cancel, ChannelId, Claim, Completion, EagerCopy, Envelope, OpId,
    PeerEvent, PeerId, Policies, Registration, Reliability, RemoteKey, Rendezvous, Rights,
    Selector, Space, Stats, Tag,
};
