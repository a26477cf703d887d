//! Reliable, ordered packets on a provider that may lose, double and reorder them.
//!
//! `endpoint` wraps the provider. Each connection has a `sender`, with its `timer`, and a `receiver`,
//! which speak through a `header` and share one `pool` of buffers.

mod endpoint;
mod header;
mod pool;
mod receiver;
mod sender;
#[cfg(test)]
mod tests;
mod timer;

use weft_core::{Capabilities, Endpoint, Info, Limits};

/// Makes `inner`, which `info` describes, reliable. Its `service` must be called before each poll.
pub(crate) fn reliable(inner: Box<dyn Endpoint>, info: &Info) -> Box<dyn Endpoint> {
    Box::new(endpoint::Reliable::new(inner, info.limits.packet))
}

/// What [`reliable`] offers on a provider that offers `inner`.
pub(crate) fn info(inner: &Info) -> Info {
    Info {
        // A packet that the provider has no room for waits in the window, for the next flush.
        capabilities: Capabilities::RELIABLE | Capabilities::BATCHES,
        limits: Limits::packets(inner.limits.packet - header::DATA_LEN),
        ..inner.clone()
    }
}

#[derive(Default)]
struct Counters {
    sent: u64,
    retransmitted: u64,
    acks: u64,
    timeouts: u64,
    duplicates: u64,
    reordered: u64,
    malformed: u64,
}
