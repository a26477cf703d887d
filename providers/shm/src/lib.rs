//! Weft's provider for processes on one host.
//!
//! A `connection` is a sealed `segment`, arranged by `layout`, with one `ring` each way. An
//! `endpoint` polls only the rings in use; the others reach it through its `bell`, and wake it
//! through their `socket`. `remote` reads and writes a peer's memory: by mapping it if it came from
//! the peer's `heap`, else through the kernel (`process`). `area` and `cpu` are the shared memory
//! and the processor as the rings see them, and `trial` picks how a stream uses the cache.
//!
//! ```
//! use weft_core::{Provider, Settings};
//! let domain = weft_shm::Shm.open(&Settings::default())?;
//! let buffer = domain.allocate(4096)?;
//! assert!(buffer.iter().all(|byte| *byte == 0));
//! # Ok::<(), weft_core::Error>(())
//! ```

mod area;
mod bell;
mod connection;
mod cpu;
mod domain;
mod endpoint;
mod extents;
mod heap;
mod layout;
mod process;
mod remote;
mod ring;
mod segment;
mod socket;
mod trial;

pub use domain::Shm;
