//! The provider, and what the endpoints of one fabric share.

use std::sync::Arc;

use weft_core::{
    Buffer, Capabilities, Costs, Domain, Endpoint, Info, Limits, Provider, Reach, Result, Setting,
    SettingKind, Settings, copied_in,
};

use crate::{
    cpu::Barrier,
    endpoint::ShmEndpoint,
    heap::Heap,
    layout::{BULK, INLINE, PACKET},
    process::Identity,
    segment::Segment,
};

/// A cache line crosses between two cores in 50 to 250 ns.
const LATENCY_NS: u32 = 150;

const CROSS_MEMORY: Setting = Setting {
    key: "shm.cross_memory",
    kind: SettingKind::Flag,
    default: "on",
    help: "reach a peer's ordinary memory with process_vm_readv and process_vm_writev",
};

/// The provider `shm`: shared memory between the processes of one user on one host.
#[derive(Clone, Copy, Debug, Default)]
pub struct Shm;

impl Provider for Shm {
    fn name(&self) -> &str {
        "shm"
    }

    fn settings(&self) -> &[Setting] {
        &[CROSS_MEMORY]
    }

    fn open(&self, settings: &Settings) -> Result<Arc<dyn Domain>> {
        // If memory files are forbidden, say so now, while another provider can be chosen.
        Segment::create("weft-probe", 1)?;
        let barrier = Barrier::detect();
        let info = Info {
            reach: Reach::Host,
            capabilities: Capabilities::RELIABLE
                | Capabilities::DURABLE
                | Capabilities::READ
                | Capabilities::WRITE
                | Capabilities::MAP
                | Capabilities::CPU_COPY,
            limits: Limits { inline: INLINE, transfer: 1 << 30, ..Limits::packets(PACKET) },
            costs: Costs {
                latency_ns: LATENCY_NS,
                poll_ns: 3,
                packet_bytes: copied_in(LATENCY_NS),
                // Several such messages fit the ring, so that they need not wait for their receiver.
                eager_bytes: BULK as usize / 4,
            },
            detail: match barrier {
                Barrier::Kernel => String::new(),
                Barrier::Fences => "membarrier is denied, so each packet costs a fence".into(),
            },
        };
        let heap = Arc::new(Heap::new(Identity::new()?));
        let cross_memory = settings.flag(CROSS_MEMORY.key).unwrap_or(true);
        Ok(Arc::new(ShmDomain { info, host: Host { heap, barrier, cross_memory } }))
    }
}

/// What this process brings to each connection.
#[derive(Clone)]
pub struct Host {
    pub heap: Arc<Heap>,
    pub barrier: Barrier,
    pub cross_memory: bool,
}

struct ShmDomain {
    info: Info,
    host: Host,
}

impl Domain for ShmDomain {
    fn info(&self) -> &Info {
        &self.info
    }

    fn endpoint(&self) -> Result<Box<dyn Endpoint>> {
        self.host.heap.identity.check()?;
        Ok(Box::new(ShmEndpoint::new(self.host.clone())?))
    }

    fn allocate(&self, len: usize) -> Result<Buffer> {
        self.host.heap.allocate(len)
    }
}
