use std::{ptr::NonNull, sync::Arc};

use weft_core::{
    Access, Buffer, Capabilities, Domain, Endpoint, Error, ErrorKind, Info, MemoryRegion, Result,
};

use crate::{Loopback, endpoint::LoopbackEndpoint, memory::Registry};

/// An opened pose, and the memory that was registered with it.
#[derive(Clone)]
pub(crate) struct LoopbackDomain {
    pub pose: Arc<Loopback>,
    pub registry: Arc<Registry>,
}

impl LoopbackDomain {
    pub fn new(pose: Loopback) -> Self {
        let registers = pose.info.capabilities.contains(Capabilities::REGISTRATION);
        Self { pose: Arc::new(pose), registry: Arc::new(Registry::new(registers)) }
    }

    pub fn has(&self, capabilities: Capabilities) -> bool {
        self.pose.info.capabilities.contains(capabilities)
    }

    /// Fails unless the pose has one of `capabilities`.
    pub fn need(&self, capabilities: Capabilities) -> Result<()> {
        if self.pose.info.capabilities.intersects(capabilities) {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Unsupported, format!("this pose lacks {capabilities:?}")))
    }
}

impl Domain for LoopbackDomain {
    fn info(&self) -> &Info {
        &self.pose.info
    }

    fn endpoint(&self) -> Result<Box<dyn Endpoint>> {
        Ok(Box::new(LoopbackEndpoint::open(self.clone())?))
    }

    unsafe fn register(
        &self,
        range: NonNull<[u8]>,
        access: Access,
    ) -> Result<Box<dyn MemoryRegion>> {
        self.need(Capabilities::REGISTRATION)?;
        self.registry.register(range, access, self.info().limits.registered)
    }

    fn allocate(&self, len: usize) -> Result<Buffer> {
        self.need(Capabilities::MAP)?;
        self.registry.allocate(len)
    }
}
