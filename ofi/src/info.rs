//! `fi_getinfo`: what we offer, and whether that satisfies the application's hints.

use std::ffi::{CStr, c_char, c_int};

use weft::Address;

use crate::{
    NAME,
    abi::*,
    call::{self, Out, Result, ensure},
    host,
};

/// The longest injected transfer. MPICH asks for delivery completion of every longer send, which
/// costs a round trip, so this covers the messages whose latency that would show in.
pub const INJECT_SIZE: usize = 16 << 10;
/// The most pieces in a local or remote vector.
pub const IOV_LIMIT: usize = 64;
/// The longest explanation in an error entry.
pub const ERROR_TEXT: usize = 512;
/// Stands for the sizes of queues and the numbers of objects, which only memory limits.
pub const PLENTY: usize = 1 << 20;

const MESSAGES: u64 = FI_MSG | FI_TAGGED;
const MEMORY: u64 = FI_RMA | FI_ATOMIC;
const MEMORY_MODIFIERS: u64 = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
const REACH: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM;
const TX_CAPS: u64 = MESSAGES | MEMORY | FI_SEND | FI_READ | FI_WRITE;
const RX_CAPS: u64 = MESSAGES
    | MEMORY
    | FI_RECV
    | FI_REMOTE_READ
    | FI_REMOTE_WRITE
    | FI_DIRECTED_RECV
    | FI_SOURCE
    | FI_MULTI_RECV;
const CAPS: u64 = TX_CAPS | RX_CAPS | REACH;

const LEVELS: u64 = FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE;
/// The flags that may be an endpoint's defaults.
pub const TX_FLAGS: u64 = FI_COMPLETION | FI_INJECT | LEVELS;
pub const RX_FLAGS: u64 = FI_COMPLETION | FI_MULTI_RECV | LEVELS;

const ORDER: u64 = FI_ORDER_SAS
    | (FI_ORDER_RAR | FI_ORDER_RAW | FI_ORDER_WAR | FI_ORDER_WAW)
    | (FI_ORDER_RMA_RAR | FI_ORDER_RMA_RAW | FI_ORDER_RMA_WAR | FI_ORDER_RMA_WAW)
    | (FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW);

/// An `fi_info` of the application's, with zeros for the attributes that it left out.
pub struct Request {
    pub info: fi_info,
    pub tx: fi_tx_attr,
    pub rx: fi_rx_attr,
    ep: fi_ep_attr,
    pub domain: fi_domain_attr,
    fabric: fi_fabric_attr,
}

impl Request {
    /// Reads `info`, unless it asks for something that we lack.
    ///
    /// # Safety
    /// `info` and the pointers in it are null or valid.
    pub unsafe fn read(info: *const fi_info) -> Option<Self> {
        // SAFETY: the caller's promise, and zeros are valid in all of these structures.
        unsafe {
            let info = copy_or_zeros(info);
            let request = Self {
                info,
                tx: copy_or_zeros(info.tx_attr),
                rx: copy_or_zeros(info.rx_attr),
                ep: copy_or_zeros(info.ep_attr),
                domain: copy_or_zeros(info.domain_attr),
                fabric: copy_or_zeros(info.fabric_attr),
            };
            let ours = |name: *mut c_char| name.is_null() || CStr::from_ptr(name) == NAME;
            let named = ours(request.domain.name) && ours(request.fabric.name);
            (named && request.is_possible()).then_some(request)
        }
    }

    fn is_possible(&self) -> bool {
        let Self { info, tx, rx, ep, domain, .. } = self;
        let bits = [
            (info.caps | tx.caps | rx.caps | domain.caps, CAPS),
            (tx.op_flags, TX_FLAGS),
            (rx.op_flags, RX_FLAGS),
            (tx.msg_order | rx.msg_order, ORDER),
            (tx.comp_order | rx.comp_order, 0),
        ];
        let sizes = [
            (tx.inject_size, INJECT_SIZE),
            (tx.iov_limit.max(tx.rma_iov_limit).max(rx.iov_limit), IOV_LIMIT),
            (domain.mr_iov_limit, 1),
            (ep.max_msg_size, isize::MAX as usize),
            (ep.tx_ctx_cnt.max(ep.rx_ctx_cnt), 1),
            (domain.max_ep_tx_ctx.max(domain.max_ep_rx_ctx), 1),
            (domain.max_ep_stx_ctx.max(domain.max_ep_srx_ctx), 0),
            (ep.auth_key_size.max(domain.auth_key_size), 0),
            (domain.mr_key_size.max(domain.cq_data_size), size_of::<u64>()),
        ];
        bits.iter().all(|(asked, offered)| asked & !offered == 0)
            && sizes.iter().all(|(asked, offered)| asked <= offered)
            && matches!(ep.r#type, 0 | FI_EP_RDM)
            && (ep.protocol, info.addr_format) == (0, 0)
            && info.src_addr.is_null()
            && (info.dest_addr.is_null() || info.dest_addrlen == Address::LEN)
            // Basic registration addresses memory by its virtual address, and we by offset.
            && (domain.mr_mode != FI_MR_BASIC || self.caps() & MEMORY == 0)
    }

    /// The capabilities that were asked for, with those that they imply.
    pub fn caps(&self) -> u64 {
        let mut caps = self.info.caps;
        if caps == 0 {
            return CAPS;
        }
        if caps & (MESSAGES | MEMORY) == 0 {
            caps |= MESSAGES | MEMORY;
        }
        for (primary, modifiers) in [(MESSAGES, FI_SEND | FI_RECV), (MEMORY, MEMORY_MODIFIERS)] {
            if caps & primary != 0 && caps & modifiers == 0 {
                caps |= modifiers;
            }
        }
        caps | REACH | if caps & FI_MSG != 0 { FI_MULTI_RECV } else { 0 }
    }

    fn tx(&self) -> fi_tx_attr {
        fi_tx_attr {
            caps: self.caps() & TX_CAPS,
            mode: 0,
            msg_order: ORDER,
            inject_size: INJECT_SIZE,
            size: self.tx.size.max(PLENTY),
            iov_limit: IOV_LIMIT,
            rma_iov_limit: IOV_LIMIT,
            ..self.tx
        }
    }

    fn rx(&self) -> fi_rx_attr {
        fi_rx_attr {
            caps: self.caps() & RX_CAPS,
            mode: 0,
            msg_order: ORDER,
            size: self.rx.size.max(PLENTY),
            iov_limit: IOV_LIMIT,
            ..self.rx
        }
    }

    fn ep(&self) -> fi_ep_attr {
        const LONGEST: usize = isize::MAX as usize;
        /// 64 fields of one bit: any bit may be ignored.
        const ANY_MASK: u64 = 0xaaaa_aaaa_aaaa_aaaa;
        fi_ep_attr {
            r#type: FI_EP_RDM,
            max_msg_size: LONGEST,
            msg_prefix_size: 0,
            max_order_raw_size: LONGEST,
            max_order_war_size: LONGEST,
            max_order_waw_size: LONGEST,
            mem_tag_format: ANY_MASK,
            tx_ctx_cnt: 1,
            rx_ctx_cnt: 1,
            auth_key: 0,
            ..self.ep
        }
    }

    fn domain(&self, mr_mode: c_int) -> fi_domain_attr {
        let asked = self.domain;
        let or = |asked, default| if asked == 0 { default } else { asked };
        fi_domain_attr {
            name: name(),
            threading: or(asked.threading, FI_THREAD_SAFE),
            control_progress: or(asked.control_progress, FI_PROGRESS_AUTO),
            data_progress: or(asked.data_progress, FI_PROGRESS_AUTO),
            resource_mgmt: FI_RM_ENABLED,
            av_type: or(asked.av_type, FI_AV_TABLE),
            mr_mode,
            mr_key_size: size_of::<u64>(),
            cq_data_size: size_of::<u64>(),
            cq_cnt: PLENTY,
            ep_cnt: PLENTY,
            tx_ctx_cnt: PLENTY,
            rx_ctx_cnt: PLENTY,
            max_ep_tx_ctx: 1,
            max_ep_rx_ctx: 1,
            cntr_cnt: PLENTY,
            mr_iov_limit: 1,
            caps: REACH,
            mode: 0,
            auth_key: 0,
            max_err_data: ERROR_TEXT,
            mr_cnt: PLENTY,
            ..asked
        }
    }
}

/// # Safety
/// `from` is null or valid, and zeros are a valid `T`.
unsafe fn copy_or_zeros<T: Copy>(from: *const T) -> T {
    // SAFETY: the caller's promise.
    unsafe { from.as_ref().copied().unwrap_or_else(|| std::mem::zeroed()) }
}

/// Our name, for the host to free.
fn name() -> *mut c_char {
    // SAFETY: `NAME` is a C string.
    unsafe { libc::strdup(NAME.as_ptr()) }
}

/// The registration rules for an application that can follow `accepted`. We need none, but like
/// `FI_MR_ALLOCATED`: without it MPICH lays its whole address space open to its peers.
fn mr_mode(api: u32, accepted: Option<c_int>) -> c_int {
    match accepted {
        Some(legacy @ (FI_MR_BASIC | FI_MR_SCALABLE)) => legacy,
        _ if api < version(1, 5) => FI_MR_SCALABLE,
        _ => accepted.unwrap_or(!0) & (FI_MR_ALLOCATED | FI_MR_PROV_KEY),
    }
}

/// # Safety
/// `hints` and the pointers in it are null or valid.
unsafe fn answer(api: u32, hints: *const fi_info) -> Result<*mut fi_info> {
    // SAFETY: the caller's promise.
    let asked = unsafe { Request::read(hints) }.ok_or(FI_ENODATA)?;
    let accepted = (!asked.info.domain_attr.is_null()).then_some(asked.domain.mr_mode);
    let info = host::allocate_info().ok_or(FI_ENOMEM)?;
    info.caps = asked.caps();
    // SAFETY: the host allocated every attribute, at least as large as ours. The destination's
    // length was checked.
    unsafe {
        *info.tx_attr = asked.tx();
        *info.rx_attr = asked.rx();
        *info.ep_attr = asked.ep();
        *info.domain_attr = asked.domain(mr_mode(api, accepted));
        (*info.fabric_attr).name = name();
        if !asked.info.dest_addr.is_null() {
            info.dest_addr = libc::malloc(Address::LEN);
        }
        if !info.dest_addr.is_null() {
            info.dest_addr.copy_from(asked.info.dest_addr, Address::LEN);
            info.dest_addrlen = Address::LEN;
        }
    }
    Ok(info)
}

pub unsafe extern "C" fn getinfo(
    api: u32,
    node: *const c_char,
    service: *const c_char,
    _flags: u64,
    hints: *const fi_info,
    out: Out<*mut fi_info>,
) -> c_int {
    call::status(|| {
        // An address holds a secret, so no host name or port can be resolved to one.
        ensure(node.is_null() && service.is_null(), FI_ENODATA)?;
        // SAFETY: the hints are as fi_getinfo(3) describes.
        out.ok_or(FI_EINVAL)?.write(unsafe { answer(api, hints) }?);
        Ok(())
    })
}
