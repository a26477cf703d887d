//! How Weft's peers meet, authenticate and notice each other's death.
//!
//! [`Links`] keeps one control connection to each peer of an endpoint. It never blocks and is told
//! the time. A peer is found by its [`Address`], or at a [`Name`] that tells its address.
//!
//! `dial` and `accept` are the two ends of the handshake, whose bytes are in `wire` and whose
//! cryptography is in `proof`. `link` is what outlives a socket: order, replay and closing.
//! `way_back` finds out whether a client can be dialled, and `lifeline` watches one that cannot.
//! `stream`, `socket`, `host` and `fork` face the kernel.

mod accept;
mod address;
mod dial;
mod event;
mod fork;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod handshake;
mod host;
mod lifeline;
mod link;
mod links;
mod name;
mod options;
mod proof;
mod socket;
mod stream;
#[cfg(test)]
mod tests;
mod timers;
mod way_back;
mod wire;

pub use address::{Address, EndpointId};
pub use event::{DialId, Event, LinkId};
pub use fork::fork_generation;
pub use links::Links;
pub use name::Name;
pub use options::Options;
