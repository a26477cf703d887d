//! `fi_mr`. A region belongs to its domain, so every endpoint there exposes it under the one key.

use std::{
    ffi::c_int,
    hash::{BuildHasher, RandomState},
    sync::atomic::Ordering::Relaxed,
};

use weft::{Memory, RemoteKey, Rights};

use crate::{
    abi::*,
    call::{self, Close, Out, Result, ensure},
    domain::{Domain, Handle, State},
    transfer::Port,
};

/// Holds whether the region is in the domain's table. One for local use alone needs nothing.
pub type Mr = Handle<fid_mr, bool>;

pub const CALLS: &fi_ops_mr = table!(fi_ops_mr { reg: reg, regv: regv, regattr: regattr });

const REMOTE: u64 = FI_REMOTE_READ | FI_REMOTE_WRITE;

/// Zero is a usual key in libfabric, and all ones is none. In Weft it is the other way round.
pub fn remote_key(key: u64) -> RemoteKey {
    RemoteKey::from_bits(!key)
}

pub struct Region {
    range: iovec,
    access: u64,
}

impl Region {
    /// What the peers of an endpoint with `caps` may do. Weft's atomics both read and write.
    fn rights(&self, caps: u64) -> Rights {
        let allows = |needs| (caps & (self.access | !REMOTE)) & needs == needs;
        let mut rights = Rights::empty();
        rights.set(Rights::READ, allows(FI_RMA | FI_REMOTE_READ));
        rights.set(Rights::WRITE, allows(FI_RMA | FI_REMOTE_WRITE));
        rights.set(Rights::ATOMIC, allows(FI_ATOMIC | REMOTE));
        rights
    }

    pub fn expose(&self, key: u64, port: &mut Port) -> Result {
        let (rights, iovec { iov_base, iov_len }) = (self.rights(port.caps), self.range);
        if rights.is_empty() {
            return Ok(());
        }
        // SAFETY: the application keeps registered memory valid until it closes the region, and
        // that revokes the key.
        let memory = unsafe {
            if rights == Rights::READ {
                Memory::from_raw(iov_base, iov_len)
            } else {
                Memory::from_raw_mut(iov_base, iov_len)
            }
        };
        let exposed = port.weft.expose_as(remote_key(key), memory, rights);
        exposed.map_err(|(error, _)| call::explain(c"fi_mr_reg", &error))
    }
}

/// Returns once no peer can reach the region `key` through `port`.
pub fn withdraw(key: u64, port: &mut Port) {
    // It fails only on an endpoint that does not expose the region.
    let _ = port.weft.revoke(remote_key(key));
}

fn revoke(State { ports, regions, .. }: &mut State, key: u64) {
    regions.remove(&key);
    ports.iter_mut().for_each(|(_, port)| withdraw(key, port));
}

impl Close for Mr {
    fn release(&self) -> Result {
        if self.own {
            self.domain().control(|state| revoke(state, self.fid.key));
        } else {
            self.domain().local_regions.fetch_sub(1, Relaxed);
        }
        Ok(())
    }
}

/// Enters `region` under `key`, or else under one that cannot be guessed.
fn insert(state: &mut State, region: Region, key: Option<u64>) -> Result<u64> {
    let key = key.unwrap_or_else(|| RandomState::new().hash_one(()));
    ensure(key != u64::MAX && !state.regions.contains_key(&key), FI_ENOKEY)?;
    let exposed = state.ports.iter_mut().try_for_each(|(_, port)| region.expose(key, port));
    state.regions.insert(key, region);
    exposed.map(|()| key).inspect_err(|_| revoke(state, key))
}

/// # Safety
/// `attr.mr_iov` has `attr.iov_count` elements.
unsafe fn register(domain: &Domain, attr: &fi_mr_attr, flags: u64) -> Result<Mr> {
    const ACCESS: u64 = REMOTE | FI_SEND | FI_RECV | FI_READ | FI_WRITE;
    ensure(flags == 0, FI_EBADFLAGS)?;
    ensure(attr.access & !ACCESS == 0 && attr.offset == 0, FI_EINVAL)?;
    // SAFETY: the caller's promise.
    let &[range] = unsafe { call::array(attr.mr_iov, attr.iov_count) }? else {
        return Err(FI_EINVAL);
    };
    let mapped = !range.iov_base.is_null() && range.iov_len <= isize::MAX as usize;
    ensure(mapped || range.iov_len == 0, FI_EINVAL)?;
    let remote = attr.access & REMOTE != 0;
    let key = if remote {
        let key = (!domain.chooses_keys).then_some(attr.requested_key);
        domain.control(|state| insert(state, Region { range, access: attr.access }, key))?
    } else {
        domain.local_regions.fetch_add(1, Relaxed);
        attr.requested_key
    };
    let ops = table!(fi_ops { close: call::close::<Mr>, bind: bind, control: control });
    let fid = fid { fclass: FI_CLASS_MR, context: attr.context, ops };
    Ok(Mr::new(fid_mr { fid, mem_desc: 0, key }, domain, 0, remote))
}

/// A region is usable from the start, but portable programs bind and enable it regardless.
extern "C" fn bind(_: &Mr, other: Option<&fid>, _flags: u64) -> c_int {
    call::status(|| ensure(other.ok_or(FI_EINVAL)?.fclass == FI_CLASS_EP, FI_ENOSYS))
}

extern "C" fn control(_: &Mr, command: c_int) -> c_int {
    call::status(|| ensure(command == FI_ENABLE, FI_ENOSYS))
}

unsafe extern "C" fn regattr(
    domain: &Domain,
    attr: Option<&fi_mr_attr>,
    flags: u64,
    out: Out<*mut Mr>,
) -> c_int {
    // SAFETY: the attributes are as fi_mr(3) describes.
    call::open(out, || unsafe { register(domain, attr.ok_or(FI_EINVAL)?, flags) })
}

unsafe extern "C" fn regv(
    domain: &Domain,
    mr_iov: *const iovec,
    iov_count: usize,
    access: u64,
    offset: u64,
    requested_key: u64,
    flags: u64,
    out: Out<*mut Mr>,
    context: usize,
) -> c_int {
    let attr = fi_mr_attr { mr_iov, iov_count, access, offset, requested_key, context };
    // SAFETY: `mr_iov` has `iov_count` elements.
    unsafe { regattr(domain, Some(&attr), flags, out) }
}

unsafe extern "C" fn reg(
    domain: &Domain,
    iov_base: *mut u8,
    iov_len: usize,
    access: u64,
    offset: u64,
    key: u64,
    flags: u64,
    out: Out<*mut Mr>,
    context: usize,
) -> c_int {
    // SAFETY: the vector has the one element.
    unsafe {
        regv(domain, &iovec { iov_base, iov_len }, 1, access, offset, key, flags, out, context)
    }
}
