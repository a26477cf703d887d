//! Weft's protocol layer: what gives a provider's packets their meaning. It names no provider,
//! starts no thread and is told the time.
//!
//! An [`Engine`] holds one endpoint's state, and each module adds one job to it:
//!
//! | Job | Modules |
//! |---|---|
//! | driving | `engine`, `op`, `table`, `rail`, `turns`, `flight`, `stats`, `policy` |
//! | peers | `peer`, `meeting` |
//! | frames | `wire`, `codec`, `outbox`, `inbox`, `replay`, `datagram` |
//! | messages | `send`, `receive`, `express`, `matching`, `store`, `probe`, `catch`, `cancel`, `abandon`, `flush` |
//! | flow control | `credit`, `seek` |
//! | large messages | `rendezvous`, `transfer`, `registration` |
//! | beyond messages | `remote`, `channel` |

mod abandon;
mod cancel;
mod catch;
mod channel;
mod codec;
mod credit;
mod datagram;
mod engine;
mod express;
mod flight;
mod flush;
mod inbox;
mod matching;
mod meeting;
mod message;
mod op;
mod outbox;
mod peer;
mod policy;
mod probe;
mod rail;
mod receive;
mod registration;
mod remote;
mod rendezvous;
mod replay;
mod seek;
mod send;
mod stats;
mod store;
mod table;
mod transfer;
mod turns;
mod wire;

pub use catch::Caught;
pub use channel::ChannelId;
pub use engine::{Engine, Output, Prepared, Setup, earliest};
pub use express::Polled;
pub use message::{Envelope, PeerId, Selector, Space, Tag};
pub use op::{Cancel, Completion, OpId, Ticket};
pub use peer::PeerEvent;
pub use policy::{EagerCopy, Offered, Policies, Registration, Reliability, Rendezvous};
pub use probe::Claim;
pub use registration::{Lease, Registrar};
pub use remote::{Atomic, AtomicOp, Block, Direction, RemoteKey, Rights};
pub use stats::Stats;
pub use wire::WIRE_VERSION;
