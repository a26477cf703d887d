//! The choices that the protocol makes for each provider, as plain data.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use weft_core::{Capabilities, Domain, Error, ErrorKind, Info, Result};

/// An opened provider that an endpoint may use, and how.
#[derive(Clone)]
pub struct Offered {
    /// The name by which two peers agree on it.
    pub name: String,
    /// The provider.
    pub domain: Arc<dyn Domain>,
    /// The policies to follow on it.
    pub policies: Policies,
}

/// Everything that the protocol decides per provider.
///
/// ```
/// use weft_core::{Capabilities, Costs, Info, Limits, Reach};
/// use weft_protocol::{Policies, Reliability};
/// let datagrams = Info {
///     reach: Reach::Network,
///     capabilities: Capabilities::empty(),
///     limits: Limits::packets(1400),
///     costs: Costs { latency_ns: 9000, poll_ns: 300, packet_bytes: 65536, eager_bytes: 16384 },
///     detail: String::new(),
/// };
/// assert_eq!(Policies::derive(&datagrams).reliability, Reliability::Resilient);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policies {
    /// Packets up to this size are filled in place and never gathered.
    pub inline_limit: usize,
    /// Messages up to this size leave without waiting for their receive.
    pub eager_limit: usize,
    /// The eager limit for memory that the peer can map, where a rendezvous pays sooner.
    pub mapped_limit: usize,
    /// Whether eager sends always copy.
    pub eager_copy: EagerCopy,
    /// How larger messages move.
    pub rendezvous: Rendezvous,
    /// What happens when the provider loses packets or connections.
    pub reliability: Reliability,
    /// When memory is pinned and unpinned.
    pub registration: Registration,
    /// The most bytes that stay pinned for reuse.
    pub registration_budget: usize,
}

/// Whether an eager send copies its payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum EagerCopy {
    /// Every payload is copied.
    Always,
    /// A buffer in frequent use is registered, and sent from directly.
    Adaptive,
}

/// How a message above the eager limit moves. What the memory or the host does not allow falls
/// back to [`Pipeline`](Self::Pipeline).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Rendezvous {
    /// Chosen for each message, from the provider's capabilities and the two buffers.
    Auto,
    /// The receiver pulls.
    Read,
    /// The sender pushes into the receiver's buffer.
    Write,
    /// The sender streams packets.
    Pipeline,
    /// The receiver pulls one half while the sender pushes the other.
    Both,
}

/// What the protocol adds to a provider's own reliability.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reliability {
    /// Nothing. A broken connection ends the peer.
    Transport,
    /// Lost datagrams are sent again. A broken connection ends the peer.
    Retransmit,
    /// As `Retransmit`, and a broken connection is replaced and replayed, on any provider.
    Resilient,
}

/// When memory is pinned, where a provider needs that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Registration {
    /// For each operation.
    PerOperation,
    /// On first use, and kept under the budget.
    Cached,
    /// As `Cached`, and a helper thread unpins it in long gaps and pins it ahead of its next use.
    Predictive,
}

impl Policies {
    /// The largest eager limit.
    pub const MAX_EAGER: usize = 1 << 20;

    /// The defaults for a provider.
    pub fn derive(info: &Info) -> Self {
        let has = |capabilities| info.capabilities.contains(capabilities);
        let eager_limit = info.costs.eager_bytes.min(Self::MAX_EAGER);
        Self {
            inline_limit: info.limits.inline.max(256).min(info.limits.packet),
            eager_limit,
            mapped_limit: if has(Capabilities::MAP) {
                eager_limit.min(info.costs.packet_bytes)
            } else {
                eager_limit
            },
            eager_copy: if has(Capabilities::REGISTRATION | Capabilities::GATHER) {
                EagerCopy::Adaptive
            } else {
                EagerCopy::Always
            },
            rendezvous: Rendezvous::Auto,
            reliability: if has(Capabilities::RELIABLE | Capabilities::DURABLE) {
                Reliability::Transport
            } else {
                Reliability::Resilient
            },
            registration: Registration::Cached,
            registration_budget: (info.limits.registered / 2).min(1 << 30),
        }
    }

    /// Says why a provider cannot follow these policies, if it cannot.
    pub fn check(&self, info: &Info) -> Result<()> {
        let refuse = |why: &str| Err(Error::new(ErrorKind::Invalid, why));
        let needs = match self.rendezvous {
            Rendezvous::Auto | Rendezvous::Pipeline => Capabilities::empty(),
            Rendezvous::Read => Capabilities::READ,
            Rendezvous::Write => Capabilities::WRITE,
            Rendezvous::Both => Capabilities::READ | Capabilities::WRITE,
        };
        if !info.capabilities.contains(needs) {
            refuse("it lacks the remote access that this rendezvous needs; choose auto or pipeline")
        } else if self.reliability == Reliability::Transport
            && !info.capabilities.contains(Capabilities::RELIABLE)
        {
            refuse("it may lose packets, so reliability must be retransmit or resilient")
        } else if self.eager_limit > Self::MAX_EAGER {
            refuse("the eager limit must be at most 1 MiB")
        } else {
            Ok(())
        }
    }
}
