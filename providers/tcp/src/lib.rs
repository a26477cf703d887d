//! Weft's TCP provider: length-prefixed packets on one non-blocking socket for each connection.
//!
//! `meeting` turns two `invitation`s into a `socket`, by way of a `listener`. The `endpoint` then
//! holds it as a `stream`, with an `inbox` and an `outbox` that `pace` times, and asks `health`
//! whether it still works.

mod endpoint;
mod health;
mod inbox;
mod invitation;
mod listener;
mod meeting;
mod outbox;
mod pace;
mod socket;
mod stream;

use std::sync::Arc;

use weft_core::{
    Capabilities, Costs, Domain, Endpoint, Info, Limits, Provider, Reach, Result, Setting,
    SettingKind, Settings, copied_in,
};

/// The little-endian length in front of each packet.
const PREFIX: usize = size_of::<u32>();
/// The longest head of a gather.
const HEAD: usize = 128;
/// The largest packet that arrives whole, and the largest of all.
const PACKET: usize = (32 << 10) + HEAD;
const GATHER: usize = (1 << 20) + HEAD;

/// Nominal times: a short write, and what gathering adds to a write.
const WRITE_NS: u32 = 1000;
const GATHER_NS: u32 = 16;

const PORT: Setting = Setting {
    key: "tcp.port",
    kind: SettingKind::Count(0, u16::MAX as u64),
    default: "any free port",
    help: "Each endpoint takes data connections at the first free port from this one on",
};

/// The provider named `tcp`, which reaches any peer.
///
/// ```
/// use weft_core::{Provider, Reach};
/// assert_eq!(weft_tcp::Tcp.open(&Default::default())?.info().reach, Reach::Network);
/// # Ok::<(), weft_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct Tcp;

impl Provider for Tcp {
    fn name(&self) -> &str {
        "tcp"
    }

    fn settings(&self) -> &[Setting] {
        &[PORT]
    }

    fn open(&self, settings: &Settings) -> Result<Arc<dyn Domain>> {
        use Capabilities as C;
        let info = Info {
            reach: Reach::Network,
            capabilities: C::RELIABLE | C::GATHER | C::PIECES | C::BATCHES,
            limits: Limits { gather: GATHER, ..Limits::packets(PACKET) },
            costs: Costs {
                latency_ns: 20_000,
                poll_ns: 200,
                packet_bytes: copied_in(WRITE_NS),
                // A rendezvous saves only the copy for replay, so whatever one gather holds is eager.
                eager_bytes: GATHER - HEAD,
            },
            detail: String::new(),
        };
        Ok(Arc::new(TcpDomain { info, port: settings.number(PORT.key).unwrap_or(0) as u16 }))
    }
}

struct TcpDomain {
    info: Info,
    port: u16,
}

impl Domain for TcpDomain {
    fn info(&self) -> &Info {
        &self.info
    }

    fn endpoint(&self) -> Result<Box<dyn Endpoint>> {
        Ok(Box::new(endpoint::TcpEndpoint::open(self.port)?))
    }
}
