use serde::Serialize;

bitflags::bitflags! {
    /// What a provider does beyond carrying packets. The protocol layer emulates the rest.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize)]
    pub struct Capabilities: u32 {
        /// Packets arrive once and in order until the connection fails. Without this they may be
        /// lost, doubled or reordered, though never damaged or delivered to another connection.
        const RELIABLE = 1;
        /// A connection fails only when its peer is gone, so nothing is kept for replay.
        const DURABLE = 1 << 1;
        /// [`Endpoint::gather`](crate::Endpoint::gather) sends from the caller's memory.
        const GATHER = 1 << 2;
        /// [`Endpoint::read`](crate::Endpoint::read) pulls from a peer's memory.
        const READ = 1 << 3;
        /// [`Endpoint::write`](crate::Endpoint::write) pushes into a peer's memory.
        const WRITE = 1 << 4;
        /// Once [`Endpoint::close`](crate::Endpoint::close) returns, no write of that peer lands.
        const FENCE = 1 << 5;
        /// Every [`Span`](crate::Span) needs a region from [`Domain::register`](crate::Domain::register).
        const REGISTRATION = 1 << 6;
        /// Peers can [`map`](crate::Endpoint::map) what [`Domain::allocate`](crate::Domain::allocate) gives.
        const MAP = 1 << 7;
        /// [`Endpoint::offer_lane`](crate::Endpoint::offer_lane) opens lanes.
        const LANES = 1 << 8;
        /// A packet above [`Limits::packet`] may arrive in pieces: see [`Notice::More`](crate::Notice::More).
        const PIECES = 1 << 9;
        /// Sent packets may be held back until the next `flush`, `poll` or `arm`. In a steady stream
        /// they may also outlast each poll that follows another packet.
        const BATCHES = 1 << 10;
        /// Reads and writes are copies by the calling core, so two peers can share one transfer.
        const CPU_COPY = 1 << 11;
    }
}

/// Which peers a provider can reach. Each level includes the ones before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Reach {
    /// The same process.
    Process,
    /// The same kernel and user, with descriptors passed between the two.
    Host,
    /// Anywhere.
    Network,
}

/// Sizes that a provider never exceeds, in bytes unless they are counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Limits {
    /// The largest packet that can be reserved or sent. At least 256.
    pub packet: usize,
    /// The largest packet that travels inside its own descriptor, with no buffer behind it.
    pub inline: usize,
    /// The largest gathered packet. Above `packet` only with [`Capabilities::PIECES`].
    pub gather: usize,
    /// The largest single read, write or lane message.
    pub transfer: usize,
    /// How many lanes one endpoint can have.
    pub lanes: usize,
    /// How much the domain may register in all, such as what is left of the locked-memory limit.
    pub registered: usize,
}

impl Limits {
    /// The limits of a provider that only carries packets of up to `packet` bytes.
    pub const fn packets(packet: usize) -> Self {
        Self { packet, inline: 0, gather: 0, transfer: 0, lanes: 0, registered: 0 }
    }
}

/// Rough costs, from which the default policies and the order of preference follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Costs {
    /// One-way time of a small packet in nanoseconds. The lowest provider that reaches a peer wins.
    pub latency_ns: u32,
    /// Time of a poll that finds nothing, in nanoseconds.
    pub poll_ns: u32,
    /// How many bytes a core copies in the time that one more packet costs it, from
    /// [`copied_in`](crate::copied_in). Saving a longer copy is worth a packet.
    pub packet_bytes: usize,
    /// The message size in bytes above which a rendezvous beats sending at once. Programs may rely
    /// on it, so it is the same in every run.
    pub eager_bytes: usize,
}

/// What a [`Domain`](crate::Domain) can do.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Info {
    /// Which peers it reaches.
    pub reach: Reach,
    /// What it does natively.
    pub capabilities: Capabilities,
    /// Its hard limits.
    pub limits: Limits,
    /// Its cost hints.
    pub costs: Costs,
    /// For people: the device, port or interface in use. May be empty.
    pub detail: String,
}
