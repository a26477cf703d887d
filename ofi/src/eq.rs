//! `fi_eq`. Applications open one as a matter of course, but it stays empty: there are no
//! connections to report, and inserting addresses and registering memory are synchronous.

use std::{
    ffi::{c_int, c_void},
    sync::Arc,
};

use crate::{
    abi::*,
    call::{self, Close, Out, Result, ensure},
    cq,
    fabric::Fabric,
    wait::{Deadline, Waiter},
};

#[repr(C)]
pub struct Eq {
    fid: fid_eq,
    waiter: Option<Arc<Waiter>>,
    _fabric: Arc<weft::Fabric>,
}

impl Close for Eq {
    fn release(&self) -> Result {
        Ok(())
    }
}

pub extern "C" fn open(
    fabric: &Fabric,
    attr: Option<&fi_eq_attr>,
    out: Out<*mut Eq>,
    context: usize,
) -> c_int {
    call::open(out, || {
        let attr = attr.ok_or(FI_EINVAL)?;
        ensure(attr.flags & !FI_AFFINITY == 0, FI_ENOSYS)?;
        let ops = table!(fi_ops { close: call::close::<Eq>, control: control });
        let fid = fid { fclass: FI_CLASS_EQ, context, ops };
        let ops =
            table!(fi_ops_eq { read: read, readerr: read, sread: sread, strerror: cq::strerror });
        let waiter = Waiter::open(attr.wait_obj)?;
        Ok(Eq { fid: fid_eq { fid, ops }, waiter, _fabric: fabric.weft.clone() })
    })
}

extern "C" fn control(eq: &Eq, command: c_int, out: Out<c_int>) -> c_int {
    call::status(|| Waiter::control(eq.waiter.as_deref(), command, out))
}

extern "C" fn read() -> isize {
    call::count(|| Err(FI_EAGAIN))
}

extern "C" fn sread(eq: &Eq, _: *mut u32, _: *mut c_void, _: usize, timeout: c_int) -> isize {
    call::count(|| {
        eq.waiter.as_ref().ok_or(FI_EINVAL)?.sleep(Deadline::after(timeout));
        Err(FI_EAGAIN)
    })
}
