use std::{ptr::NonNull, sync::Arc};

use crate::{Access, Buffer, Endpoint, Error, Info, MemoryRegion, Result, Setting, Settings};

/// A way to move bytes, which users select by name.
pub trait Provider: Send + Sync + 'static {
    /// Its name in `FABRIC_PROVIDER`, in lower case: `tcp`, or `family:mode` such as `verbs:ud`.
    fn name(&self) -> &str;

    /// The settings that it reads in [`open`](Self::open).
    fn settings(&self) -> &[Setting] {
        &[]
    }

    /// Opens the device, or says why it is unusable here and what would cure that.
    fn open(&self, settings: &Settings) -> Result<Arc<dyn Domain>>;
}

/// An opened provider: what all the endpoints of one fabric share.
///
/// Endpoints, regions and buffers may outlive the handle that made them.
pub trait Domain: Send + Sync + 'static {
    /// Its capabilities, limits and costs. They never change.
    fn info(&self) -> &Info;

    /// Opens an endpoint with no connections.
    fn endpoint(&self) -> Result<Box<dyn Endpoint>>;

    /// Pins memory for the device. Needs [`REGISTRATION`](crate::Capabilities::REGISTRATION).
    ///
    /// # Safety
    /// The range stays allocated until the region is dropped, and is writable if `access` writes.
    unsafe fn register(
        &self,
        range: NonNull<[u8]>,
        access: Access,
    ) -> Result<Box<dyn MemoryRegion>> {
        let _ = (range, access);
        Err(Error::lacks("registration"))
    }

    /// Allocates zeroed memory that peers can map. Needs [`MAP`](crate::Capabilities::MAP).
    fn allocate(&self, len: usize) -> Result<Buffer> {
        let _ = len;
        Err(Error::lacks("memory that peers can map"))
    }
}
