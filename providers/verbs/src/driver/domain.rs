//! The opened provider: the sizes that follow from the device, and the device while it lasts.

use std::{
    ptr::{self, NonNull},
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use weft_core::{
    Access, Capabilities, Costs, Domain, Endpoint, Error, ErrorKind, Info, Limits, MemoryRegion,
    Reach, Result,
};

use super::{
    device::{Device, Region, lock},
    endpoint::VerbsEndpoint,
    events,
    objects::{Channel, Cq, ENTRY_BYTES, Qp, Shape},
};
use crate::{Mode, card::Purpose, memlock, settings::Options};

/// The largest packet of a reliable connection: 8 KiB of payload and a header.
const PACKET: usize = 8192 + 128;
/// What a device puts before each datagram, whether or not it came with a global route header.
pub(super) const GRH: usize = 40;
/// What each datagram starts with.
pub(super) const NONCE: usize = size_of::<u64>();
/// How many send buffers an endpoint starts with, and adds at a time.
pub(super) const SEND_BLOCK: usize = 48;

/// The sizes of an endpoint's queues and buffers.
#[derive(Clone, Copy)]
pub(super) struct Plan {
    pub mode: Mode,
    /// The largest send, with a datagram's nonce.
    pub packet: usize,
    pub inline: usize,
    /// The depth of a send queue, and of a lane's receive queue. A power of two.
    pub depth: usize,
    /// Past this many send buffers, the pool grows only for a peer that would have none.
    pub send_buffers: usize,
    pub receive_bytes: usize,
    pub receives: usize,
    pub max_receives: usize,
    /// How many entries a completion queue may pin, unless one queue pair needs more. A power of two.
    pub completions: usize,
}

impl Plan {
    fn new(mode: Mode, device: &Arc<Device>, options: &Options, pinnable: usize) -> Result<Self> {
        let attributes = device.attributes();
        let unable = |what| {
            Err(Error::new(ErrorKind::Unsupported, format!("{} {what}", device.port.device)))
        };
        if mode != Mode::Rc && attributes.max_srq == 0 {
            return unable("has no shared receive queues; choose verbs:rc");
        }
        if mode != Mode::Ud && attributes.max_sge < 2 {
            return unable("cannot gather; choose verbs:ud");
        }
        let mtu = usize::from(options.wish.mtu.unwrap_or(device.port.mtu));
        if mode == Mode::Ud && mtu < 512 {
            return unable("needs an MTU of 512 or more for verbs:ud; raise it, or verbs.mtu");
        }
        let (packet, receive_bytes, depth, receives) = match mode {
            Mode::Rc => (PACKET, PACKET, 64, (pinnable / 128 / PACKET).clamp(8, 32)),
            Mode::Srq => (PACKET, PACKET, 64, 32),
            Mode::Ud => (mtu, (GRH + mtu).next_multiple_of(64), 256, 128),
        };
        // Half of a completion queue is left for sends.
        let deepest = if mode == Mode::Rc { attributes.max_qp_wr } else { attributes.max_srq_wr };
        let deepest = deepest.min(attributes.max_cqe / 2) as usize;
        let receives = options.receives.unwrap_or(receives);
        let affordable = (pinnable / 8 / receive_bytes).min(1024).max(receives);
        let max_receives = options.max_receives.unwrap_or(affordable).min(deepest);
        let mut plan = Self {
            mode,
            packet,
            inline: options.inline.min(packet),
            depth: depth.min(1 << attributes.max_qp_wr.min(attributes.max_cqe / 4).max(1).ilog2()),
            send_buffers: (pinnable / 8 / packet).min(1024),
            receive_bytes,
            receives: receives.min(if mode == Mode::Rc { deepest } else { max_receives }),
            max_receives,
            completions: 1 << (pinnable / 16 / ENTRY_BYTES).max(1).ilog2(),
        };
        let need = 2 * (SEND_BLOCK * packet + plan.receives * receive_bytes);
        if pinnable < need {
            return Err(memlock::too_low("verbs", need, pinnable));
        }
        plan.fit_inline(device)?;
        Ok(plan)
    }

    /// No attribute gives the inline limit: a device only refuses a queue pair that asks for more.
    fn fit_inline(&mut self, device: &Arc<Device>) -> Result<()> {
        let channel = Channel::new(device)?;
        let cq = Cq::new(&channel, 1, ptr::without_provenance_mut(usize::MAX))?;
        loop {
            let shape = self.shape(self.purpose(), 1);
            match Qp::new(&cq, None, shape, ptr::without_provenance_mut(usize::MAX)) {
                Ok(_) => return Ok(()),
                Err(error) if self.inline == 0 => return Err(error),
                Err(_) => self.inline = (self.inline - 1) / 16 * 16,
            }
        }
    }

    /// What connections other than lanes carry.
    pub fn purpose(&self) -> Purpose {
        if self.mode == Mode::Ud { Purpose::Datagrams } else { Purpose::Packets }
    }

    pub fn shape(&self, purpose: Purpose, receives: usize) -> Shape {
        let inline = if purpose == Purpose::Lane { 0 } else { self.inline };
        Shape { purpose, sends: self.depth, receives, inline }
    }

    /// The error for registrations, transfers and lanes, which need a reliable connection.
    #[inline]
    pub fn refuse_if_datagrams(&self) -> Result<()> {
        match self.mode {
            Mode::Ud => Err(Error::new(ErrorKind::Unsupported, "verbs:ud only carries packets")),
            Mode::Rc | Mode::Srq => Ok(()),
        }
    }

    /// How many bytes of each send are the provider's own.
    #[inline]
    pub fn prefix(&self) -> usize {
        if self.mode == Mode::Ud { NONCE } else { 0 }
    }
}

/// What a domain's endpoints and regions share.
pub(super) struct Shared {
    pub options: Options,
    pub plan: Plan,
    pub info: Info,
    device: Mutex<Option<Arc<Device>>>,
    /// The bytes that users' regions pin.
    registered: AtomicUsize,
}

impl Shared {
    /// The device in use, opened anew if it was lost.
    pub fn device(&self) -> Result<Arc<Device>> {
        self.forget_lost();
        let mut slot = lock(&self.device);
        if let Some(device) = &*slot {
            return Ok(device.clone());
        }
        let device = Device::open(&self.options.wish)?;
        tracing::info!(port = %device.port, "reopened the RDMA device");
        Ok(slot.insert(device).clone())
    }

    /// Lets go of the device if it is lost, so that it closes once no endpoint uses it.
    pub fn forget_lost(&self) {
        lock(&self.device).take_if(|device| !device.is_live());
    }

    /// Looks for a loss that nobody was awake to see, or that the driver does not announce.
    pub fn check_device(&self) {
        if let Some(device) = &*lock(&self.device) {
            events::dispatch(device);
            if device.sysfs_path().try_exists().is_ok_and(|exists| !exists) {
                device.lose();
            }
        }
    }
}

struct VerbsDomain(Arc<Shared>);

pub(crate) fn open(mode: Mode, options: Options) -> Result<Arc<dyn Domain>> {
    let device = Device::open(&options.wish)?;
    let host = rustix::system::sysinfo();
    let memory = (host.totalram as usize).saturating_mul(host.mem_unit as usize);
    let pinnable = memlock::limit().map_or(memory, |limit| limit.min(memory));
    let plan = Plan::new(mode, &device, &options, pinnable)?;
    let place = device.port.place(&options.wish, &[])?;
    let packets = Limits {
        inline: plan.inline.saturating_sub(plan.prefix()),
        ..Limits::packets(plan.packet - plan.prefix())
    };
    let (capabilities, limits) = if mode == Mode::Ud {
        (Capabilities::BATCHES, packets)
    } else {
        let lanes = options.lanes.min(device.attributes().max_qp as usize / 2);
        let mut capabilities = Capabilities::RELIABLE
            | Capabilities::BATCHES
            | Capabilities::REGISTRATION
            | Capabilities::GATHER
            | Capabilities::WRITE
            | Capabilities::FENCE;
        capabilities.set(Capabilities::READ, device.attributes().max_qp_init_rd_atom > 0);
        capabilities.set(Capabilities::LANES, lanes > 0);
        let transfer = device.largest_message.min(1 << 30);
        (
            capabilities,
            Limits { gather: PACKET, transfer, lanes, registered: pinnable / 2, ..packets },
        )
    };
    // Typical of a card, and meant only to rank the modes between shared memory and TCP.
    let latency_ns = match mode {
        Mode::Srq => 1500,
        Mode::Rc => 1600,
        Mode::Ud => 2000,
    };
    let info = Info {
        reach: Reach::Network,
        capabilities,
        limits,
        costs: Costs {
            latency_ns,
            poll_ns: 30,
            packet_bytes: weft_core::copied_in(100),
            eager_bytes: 16 << 10,
        },
        detail: format!("{}, {}, MTU {}", device.port, place.gids[0], place.mtu),
    };
    let device = Mutex::new(Some(device));
    let shared = Shared { options, plan, info, device, registered: AtomicUsize::new(0) };
    Ok(Arc::new(VerbsDomain(Arc::new(shared))))
}

impl Domain for VerbsDomain {
    fn info(&self) -> &Info {
        &self.0.info
    }

    fn endpoint(&self) -> Result<Box<dyn Endpoint>> {
        Ok(Box::new(VerbsEndpoint::new(self.0.clone())?))
    }

    unsafe fn register(
        &self,
        range: NonNull<[u8]>,
        access: Access,
    ) -> Result<Box<dyn MemoryRegion>> {
        self.0.plan.refuse_if_datagrams()?;
        let charge = Charge::new(&self.0, range)?;
        // SAFETY: the caller's promise.
        let region = unsafe { self.0.device()?.register(range, access)? };
        Ok(Box::new(UserRegion { region, _charge: charge }))
    }
}

/// A region's part of [`Limits::registered`], which keeps users from pinning what endpoints need.
struct Charge(Arc<Shared>, usize);

impl Charge {
    fn new(shared: &Arc<Shared>, range: NonNull<[u8]>) -> Result<Self> {
        let page = rustix::param::page_size();
        let bytes = (range.addr().get() % page + range.len()).next_multiple_of(page);
        let total = shared.registered.fetch_add(bytes, Relaxed) + bytes;
        let (charge, share) = (Self(shared.clone(), bytes), shared.info.limits.registered);
        if total > share {
            let what = format!("registering {} bytes beside the endpoints' half", range.len());
            return Err(memlock::too_low(&what, 2 * total, 2 * share));
        }
        Ok(charge)
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.0.registered.fetch_sub(self.1, Relaxed);
    }
}

struct UserRegion {
    region: Region,
    _charge: Charge,
}

impl MemoryRegion for UserRegion {
    fn key(&self) -> u64 {
        self.region.key()
    }

    fn is_live(&self) -> bool {
        self.region.is_live()
    }
}
