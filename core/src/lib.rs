//! The contract between Weft and its providers. No I/O happens here.
//!
//! A [`Provider`] opens a [`Domain`], which describes itself with an [`Info`], registers
//! [`MemoryRegion`]s and opens [`Endpoint`]s. An endpoint moves packets over connections and reports
//! through its [`CompletionQueue`]. Operations own their [`Memory`], of which [`Buffer`] is the kind
//! that carries its own registrations. Everything fails with an [`Error`].

mod buffer;
mod cache;
mod endpoint;
mod error;
mod info;
mod memory;
mod provider;
mod queue;
mod region;
mod setting;

pub use buffer::{Allocation, Buffer, zeroed};
pub use cache::{copied_in, copy_part, prefetch, private_cache};
pub use endpoint::{Blob, ConnId, Endpoint, Posted, Route, Token};
pub use error::{Error, ErrorKind, Result};
pub use info::{Capabilities, Costs, Info, Limits, Reach};
pub use memory::{Memory, Raw, Vectored};
pub use provider::{Domain, Provider};
pub use queue::{CompletionQueue, Events, Notice, Packet};
pub use region::{Access, MemoryKind, MemoryRegion, RemoteSpan, Span};
pub use setting::{Setting, SettingKind, Settings, Value};
