use std::sync::Arc;

use weft_core::{Capabilities, Costs, Domain, Info, Limits, Provider, Reach, Result, Settings};

use crate::domain::LoopbackDomain;

/// A provider that reaches every endpoint in this process, of any fabric.
///
/// ```
/// use weft_core::{Capabilities, Limits, Provider};
/// use weft_loopback::Loopback;
/// let lossy = Loopback::posing("radio", Capabilities::empty(), Limits::packets(512)).queueing(4);
/// assert_eq!(lossy.open(&Default::default())?.info().limits.packet, 512);
/// assert!(Loopback::poses().iter().any(|pose| pose.name() == "loopback:verbs"));
/// # Ok::<(), weft_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Loopback {
    name: String,
    pub(crate) info: Info,
    pub(crate) depth: usize,
}

impl Loopback {
    /// The provider named `loopback`: reliable packets, and reads and writes that are plain copies.
    pub fn new() -> Self {
        use Capabilities as C;
        let limits = Limits { transfer: 1 << 30, ..Limits::packets(16 << 10) };
        Self::posing("loopback", C::RELIABLE | C::DURABLE | C::READ | C::WRITE | C::FENCE, limits)
    }

    /// A provider with exactly these capabilities and limits, and the awkwardness that they allow.
    ///
    /// - `REGISTRATION`: gathers, reads and writes touch memory only when either end next polls. Keys,
    ///   ranges and rights are checked then, and a violation breaks the connection.
    /// - `PIECES`: a large packet arrives over several polls. `BATCHES`: packets wait for a flush.
    /// - Without `FENCE`, writes still land after their target has closed the connection.
    /// - Without `RELIABLE`, a closed peer is only silent. Nothing is lost on purpose.
    pub fn posing(name: impl Into<String>, capabilities: Capabilities, limits: Limits) -> Self {
        let costs =
            Costs { latency_ns: 50, poll_ns: 2, packet_bytes: 16 << 10, eager_bytes: 8 << 10 };
        let info =
            Info { reach: Reach::Process, capabilities, limits, costs, detail: String::new() };
        Self { name: name.into(), info, depth: 128 }
    }

    /// The same, with room for `depth` packets and as many pending operations on each connection.
    #[must_use]
    pub fn queueing(self, depth: usize) -> Self {
        Self { depth: depth.max(1), ..self }
    }

    /// The same, with these cost hints.
    #[must_use]
    pub fn costing(mut self, costs: Costs) -> Self {
        self.info.costs = costs;
        self
    }

    /// The standard poses. Each is named `loopback:` and one of `packets`, `shm`, `tcp`, `verbs`,
    /// `read`, `write`, `datagram` and `tiny`.
    pub fn poses() -> Vec<Self> {
        use Capabilities as C;
        let pose = |name, capabilities, limits| {
            Self::posing(format!("loopback:{name}"), capabilities, limits)
        };
        let durable = C::RELIABLE | C::DURABLE;
        let device = C::RELIABLE | C::REGISTRATION | C::FENCE;
        let packets = Limits::packets(8 << 10);
        let copies = Limits { transfer: 1 << 20, ..packets };
        let pinned = Limits { registered: 1 << 36, ..copies };
        vec![
            pose("packets", durable, packets),
            pose("shm", durable | C::READ | C::WRITE | C::MAP | C::CPU_COPY, copies),
            pose(
                "tcp",
                C::RELIABLE | C::GATHER | C::PIECES | C::BATCHES,
                Limits { gather: 256 << 10, ..packets },
            ),
            pose(
                "verbs",
                device | C::GATHER | C::READ | C::WRITE | C::LANES | C::BATCHES,
                Limits { inline: 128, gather: packets.packet, lanes: 8, ..pinned },
            ),
            pose("read", device | C::READ, pinned),
            pose("write", device | C::WRITE, pinned),
            pose("datagram", C::empty(), Limits::packets(1400)),
            pose("tiny", C::RELIABLE, Limits::packets(256)).queueing(2),
        ]
    }
}

impl Default for Loopback {
    fn default() -> Self {
        Self::new()
    }
}

impl Provider for Loopback {
    fn name(&self) -> &str {
        &self.name
    }

    fn open(&self, _: &Settings) -> Result<Arc<dyn Domain>> {
        Ok(Arc::new(LoopbackDomain::new(self.clone())))
    }
}
