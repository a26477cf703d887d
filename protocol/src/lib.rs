//! Weft's matching, flow control, rendezvous and reliability, for any provider.

mod datagram;
mod policy;
mod registration;

pub use policy::{EagerCopy, Offered, Policies, Registration, Reliability, Rendezvous};
pub use registration::{Lease, Registrar};
