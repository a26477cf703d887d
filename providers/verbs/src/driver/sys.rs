//! The binding, and the few places where the two differ. With both features on, `verbs` wins.

use std::{ffi::c_int, io, ptr::NonNull};

#[cfg(feature = "verbs")]
pub(super) use rdma_mummy_sys::{ibv_query_port as query_port, *};
#[cfg(not(feature = "verbs"))]
pub(super) use rdma_sys::{___ibv_query_port as query_port, *};

/// `struct ibv_gid_entry`, which only one binding has.
#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
pub(super) struct GidEntry {
    pub raw: [u8; 16],
    pub index: u32,
    pub port: u32,
    pub kind: u32,
    interface: u32,
}

pub(super) const GID_ROCE_V1: u32 = 1;
pub(super) const GID_ROCE_V2: u32 = 2;
pub(super) const LINK_ETHERNET: u8 = 2;
pub(super) const PORT_NEEDS_GRH: u8 = 1;

unsafe extern "C" {
    /// Fills `entries` with the valid addresses of all ports. Returns their number, or `-errno`.
    #[link_name = "_ibv_query_gid_table"]
    pub(super) fn query_gid_table(
        context: *mut ibv_context,
        entries: *mut GidEntry,
        capacity: usize,
        flags: u32,
        entry_size: usize,
    ) -> isize;
}

/// A C structure of numbers and pointers.
///
/// # Safety
/// All zeros is a value of the type.
pub(super) unsafe trait Plain: Sized {
    #[inline]
    fn zero() -> Self {
        // SAFETY: the trait's promise.
        unsafe { std::mem::zeroed() }
    }
}

macro_rules! plain {
    ($($type:ty),*) => {$(
        // SAFETY: it holds only integers, raw pointers and enums that have a variant zero.
        unsafe impl Plain for $type {}
    )*};
}
plain!(ibv_ah_attr, ibv_device_attr, ibv_port_attr, ibv_qp_attr, ibv_qp_init_attr, ibv_recv_wr);
plain!(ibv_send_wr, ibv_sge, ibv_srq_attr, ibv_srq_init_attr, ibv_wc);

/// The result of a call that returns zero, an error number, or -1 with `errno` set.
#[inline]
pub(super) fn status(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code.abs())),
    }
}

/// The result of a call that returns null with `errno` set.
pub(super) fn made<T>(pointer: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(pointer).ok_or_else(io::Error::last_os_error)
}
