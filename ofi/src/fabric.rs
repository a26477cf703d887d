//! `fi_fabric`: a `weft::Fabric`, configured by the `FABRIC_*` variables.

use std::{ffi::c_int, sync::Arc};

use crate::{
    abi::*,
    call::{self, Close, Out, Result, ensure},
    domain, eq, wait,
};

#[repr(C)]
pub struct Fabric {
    pub fid: fid_fabric,
    /// Each object opened on the fabric holds a clone.
    pub weft: Arc<weft::Fabric>,
}

impl Close for Fabric {
    fn release(&self) -> Result {
        ensure(Arc::strong_count(&self.weft) == 1, FI_EBUSY)
    }
}

pub extern "C" fn open(
    attr: Option<&fi_fabric_attr>,
    out: Out<*mut Fabric>,
    context: usize,
) -> c_int {
    call::open(out, || {
        let api_version = attr.ok_or(FI_EINVAL)?.api_version;
        let weft = weft::Fabric::new().map_err(|error| call::explain(c"fi_fabric", &error))?;
        let ops = table!(fi_ops { close: call::close::<Fabric> });
        let fid = fid { fclass: FI_CLASS_FABRIC, context, ops };
        let ops = table!(fi_ops_fabric {
            domain: domain::open,
            eq_open: eq::open,
            trywait: wait::trywait,
        });
        Ok(Fabric { fid: fid_fabric { fid, ops, api_version }, weft: Arc::new(weft) })
    })
}
