//! Owners of libibverbs' queues. Each keeps its device open. Whoever holds several drops them in
//! this order: queue pairs, the shared receive queue, completion queues, the channel.

use std::{
    ffi::{c_int, c_void},
    io,
    os::fd::BorrowedFd,
    ptr::{self, NonNull},
    sync::Arc,
};

use weft_core::{Error, Result};

use super::{
    device::{Device, pin_error},
    sys::{self, Plain, ibv_qp_attr_mask as Mask, ibv_qp_state::*},
};
use crate::{
    card::{Card, Purpose},
    choice::Path,
    settings::{Options, RETRIES},
};

/// Packet sequence numbers have 24 bits.
const PSN_MASK: u32 = 0xff_ffff;
/// A datagram key with its top bit set is reserved for privileged use.
pub(super) const QKEY_MASK: u32 = 0x7fff_ffff;
/// Asks a sender that found no receive posted to wait 0.64 ms.
const NOT_READY_DELAY: u8 = 12;
/// As a count of tries after "receiver not ready", this means for ever.
const FOR_EVER: u8 = 7;
/// About what a card pins for each entry of a queue.
pub(super) const ENTRY_BYTES: usize = 64;

pub(super) struct Owned<T> {
    raw: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    device: Arc<Device>,
}

pub(super) type Channel = Owned<sys::ibv_comp_channel>;
pub(super) type Cq = Owned<sys::ibv_cq>;
pub(super) type Srq = Owned<sys::ibv_srq>;
pub(super) type Qp = Owned<sys::ibv_qp>;
pub(super) type Ah = Owned<sys::ibv_ah>;

impl<T> Owned<T> {
    fn own(
        device: &Arc<Device>,
        raw: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> io::Result<Self> {
        Ok(Self { raw: sys::made(raw)?, destroy, device: device.clone() })
    }

    #[inline]
    pub fn raw(&self) -> *mut T {
        self.raw.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if self.device.maker().is_us() {
            // SAFETY: this is the only owner. It fails only on a removed device, which has stopped.
            unsafe { (self.destroy)(self.raw()) };
        }
    }
}

impl Channel {
    pub fn new(device: &Arc<Device>) -> Result<Self> {
        // SAFETY: the context is open.
        let raw = unsafe { sys::ibv_create_comp_channel(device.context()) };
        let fail = |cause| Error::os("creating a completion channel", cause);
        let channel = Self::own(device, raw, sys::ibv_destroy_comp_channel).map_err(fail)?;
        rustix::io::ioctl_fionbio(channel.fd(), true).map_err(|cause| fail(cause.into()))?;
        Ok(channel)
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel owns this descriptor until it is destroyed.
        unsafe { BorrowedFd::borrow_raw((*self.raw()).fd) }
    }

    /// Takes and acknowledges all notifications, so that the descriptor is quiet.
    pub fn clear(&self) {
        let (mut cq, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is alive, and a queue outlives its unacknowledged events.
        unsafe {
            while sys::ibv_get_cq_event(self.raw(), &mut cq, &mut context) == 0 {
                sys::ibv_ack_cq_events(cq, 1);
            }
        }
    }
}

impl Cq {
    pub fn new(channel: &Channel, entries: usize, context: *mut c_void) -> Result<Self> {
        let device = &channel.device;
        // SAFETY: the context and the channel are alive.
        let raw = unsafe {
            sys::ibv_create_cq(device.context(), entries as _, context, channel.raw(), 0)
        };
        Self::own(device, raw, sys::ibv_destroy_cq)
            .map_err(|cause| pin_error("creating a completion queue", entries * ENTRY_BYTES, cause))
    }

    /// Fills the front of `into`, and returns how many entries that was, or `None` on failure.
    #[inline]
    pub fn poll(&self, into: &mut [sys::ibv_wc]) -> Option<usize> {
        // SAFETY: the queue is alive, and `into` has that many entries.
        unsafe { sys::ibv_poll_cq(self.raw(), into.len() as _, into.as_mut_ptr()) }.try_into().ok()
    }

    /// Asks for one notification on the channel, at the next completion.
    pub fn notify(&self) -> io::Result<()> {
        // SAFETY: the queue is alive.
        sys::status(unsafe { sys::ibv_req_notify_cq(self.raw(), 0) })
    }
}

impl Srq {
    pub fn new(device: &Arc<Device>, capacity: usize, context: *mut c_void) -> Result<Self> {
        let attr = sys::ibv_srq_attr { max_wr: capacity as u32, max_sge: 1, srq_limit: 0 };
        let mut init = sys::ibv_srq_init_attr { srq_context: context, attr };
        // SAFETY: the protection domain is alive.
        let raw = unsafe { sys::ibv_create_srq(device.pd(), &mut init) };
        Self::own(device, raw, sys::ibv_destroy_srq).map_err(|cause| {
            pin_error("creating a shared receive queue", capacity * ENTRY_BYTES, cause)
        })
    }

    /// Asks for one event when fewer than `limit` receives are left.
    pub fn watch(&self, limit: usize) -> io::Result<()> {
        let mut attr = sys::ibv_srq_attr { srq_limit: limit as u32, ..Plain::zero() };
        let mask = sys::ibv_srq_attr_mask::IBV_SRQ_LIMIT.0;
        // SAFETY: the queue is alive.
        sys::status(unsafe { sys::ibv_modify_srq(self.raw(), &mut attr, mask as _) })
    }
}

/// The sizes of a queue pair.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub purpose: Purpose,
    pub sends: usize,
    /// Zero with a shared receive queue.
    pub receives: usize,
    pub inline: usize,
}

impl Qp {
    pub fn new(cq: &Cq, srq: Option<&Srq>, shape: Shape, context: *mut c_void) -> Result<Self> {
        let mut init = sys::ibv_qp_init_attr {
            qp_context: context,
            send_cq: cq.raw(),
            recv_cq: cq.raw(),
            srq: srq.map_or(ptr::null_mut(), Owned::raw),
            cap: sys::ibv_qp_cap {
                max_send_wr: shape.sends as u32,
                max_recv_wr: shape.receives as u32,
                max_send_sge: if shape.purpose == Purpose::Packets { 2 } else { 1 },
                max_recv_sge: srq.is_none().into(),
                max_inline_data: shape.inline as u32,
            },
            qp_type: match shape.purpose {
                Purpose::Datagrams => sys::ibv_qp_type::IBV_QPT_UD,
                Purpose::Packets | Purpose::Lane => sys::ibv_qp_type::IBV_QPT_RC,
            },
            ..Plain::zero()
        };
        // SAFETY: the protection domain and the queues are alive.
        let raw = unsafe { sys::ibv_create_qp(cq.device.pd(), &mut init) };
        let bytes = shape.sends * (ENTRY_BYTES + shape.inline) + shape.receives * ENTRY_BYTES;
        Self::own(&cq.device, raw, sys::ibv_destroy_qp)
            .map_err(|cause| pin_error("creating a queue pair", bytes, cause))
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is alive.
        unsafe { (*self.raw()).qp_num }
    }

    fn enter(&self, state: Type, attr: &mut sys::ibv_qp_attr, mask: Mask) -> io::Result<()> {
        attr.qp_state = state;
        // SAFETY: the queue pair is alive.
        sys::status(unsafe {
            sys::ibv_modify_qp(self.raw(), attr, (mask | Mask::IBV_QP_STATE).0 as _)
        })
    }

    /// Lets receives be posted. A datagram queue pair, with `start` as its key, is then ready.
    pub fn prepare(&self, purpose: Purpose, start: u32, options: &Options) -> Result<()> {
        use sys::ibv_access_flags as Flags;
        let remote = Flags::IBV_ACCESS_REMOTE_READ | Flags::IBV_ACCESS_REMOTE_WRITE;
        let attr = &mut sys::ibv_qp_attr {
            pkey_index: options.pkey_index,
            port_num: self.device.port.number,
            qkey: start & QKEY_MASK,
            qp_access_flags: if purpose == Purpose::Packets { remote.0 } else { 0 },
            ..Plain::zero()
        };
        let port = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT;
        if purpose == Purpose::Datagrams {
            self.enter(IBV_QPS_INIT, attr, port | Mask::IBV_QP_QKEY)
                .and_then(|()| self.enter(IBV_QPS_RTR, attr, Mask(0)))
                .and_then(|()| self.enter(IBV_QPS_RTS, attr, Mask::IBV_QP_SQ_PSN))
        } else {
            self.enter(IBV_QPS_INIT, attr, port | Mask::IBV_QP_ACCESS_FLAGS)
        }
        .map_err(|cause| Error::os("preparing a queue pair (is verbs.pkey_index right?)", cause))
    }

    /// Joins a reliable queue pair to the peer's.
    pub fn connect(&self, ours: &Card, theirs: &Card, path: Path, options: &Options) -> Result<()> {
        let issues = self.device.attributes().max_qp_init_rd_atom.min(theirs.reads.into());
        let attr = &mut sys::ibv_qp_attr {
            ah_attr: address(&self.device, path, options),
            path_mtu: path.mtu.ilog2() - 7,
            dest_qp_num: theirs.qp_number,
            rq_psn: theirs.start & PSN_MASK,
            max_dest_rd_atomic: ours.reads,
            min_rnr_timer: NOT_READY_DELAY,
            sq_psn: ours.start & PSN_MASK,
            timeout: options.ack_timeout,
            retry_cnt: RETRIES,
            rnr_retry: FOR_EVER,
            max_rd_atomic: issues as u8,
            ..Plain::zero()
        };
        let receiving = Mask::IBV_QP_AV
            | Mask::IBV_QP_PATH_MTU
            | Mask::IBV_QP_DEST_QPN
            | Mask::IBV_QP_RQ_PSN
            | Mask::IBV_QP_MAX_DEST_RD_ATOMIC
            | Mask::IBV_QP_MIN_RNR_TIMER;
        let sending = Mask::IBV_QP_SQ_PSN
            | Mask::IBV_QP_TIMEOUT
            | Mask::IBV_QP_RETRY_CNT
            | Mask::IBV_QP_RNR_RETRY
            | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
        self.enter(IBV_QPS_RTR, attr, receiving)
            .and_then(|()| self.enter(IBV_QPS_RTS, attr, sending))
            .map_err(|cause| no_path(&self.device, path, &cause))
    }

    /// Stops it, and has the device complete all that is posted with an error.
    pub fn abort(&self) -> io::Result<()> {
        self.enter(IBV_QPS_ERR, &mut Plain::zero(), Mask(0))
    }
}

impl Ah {
    pub fn new(device: &Arc<Device>, path: Path, options: &Options) -> Result<Self> {
        // SAFETY: the protection domain is alive.
        let raw = unsafe { sys::ibv_create_ah(device.pd(), &mut address(device, path, options)) };
        Self::own(device, raw, sys::ibv_destroy_ah).map_err(|cause| no_path(device, path, &cause))
    }
}

fn address(device: &Device, path: Path, options: &Options) -> sys::ibv_ah_attr {
    let mut attr = sys::ibv_ah_attr {
        dlid: path.lid,
        sl: options.service_level,
        port_num: device.port.number,
        ..Plain::zero()
    };
    if let Some((index, peer)) = path.global {
        attr.is_global = 1;
        attr.grh.dgid.raw = peer.octets();
        attr.grh.sgid_index = index;
        attr.grh.hop_limit = u8::MAX;
        attr.grh.traffic_class = options.traffic_class;
    }
    attr
}

fn no_path(device: &Device, path: Path, cause: &io::Error) -> Error {
    let peer = match path.global {
        Some((_, gid)) => gid.to_canonical().to_string(),
        None => format!("LID {}", path.lid),
    };
    Error::new(
        weft_core::ErrorKind::Unreachable,
        format!(
            "{} has no path to {peer}: {cause}; check the route, verbs.device and verbs.gid_index",
            device.port
        ),
    )
}
