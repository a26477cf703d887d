//! Weft's matching, flow control, rendezvous and reliability, for any provider.

mod policy;

pub use policy::{EagerCopy, Offered, Policies, Registration, Reliability, Rendezvous};
