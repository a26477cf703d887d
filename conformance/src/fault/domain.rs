//! The wrapped provider, its domains and their regions.

use std::{ptr::NonNull, sync::Arc};

use weft_core::{
    Access, Buffer, Capabilities, Domain, Endpoint, Error, ErrorKind, Info, MemoryKind,
    MemoryRegion, Provider, Result, Setting, Settings,
};

use super::{Faults, endpoint::FaultyEndpoint};

/// A provider with faults, from [`Faults::wrap`].
pub struct Faulty {
    inner: Arc<dyn Provider>,
    faults: Faults,
    hidden: Capabilities,
    name: String,
}

impl Faulty {
    pub(super) fn new(inner: Arc<dyn Provider>, faults: Faults) -> Self {
        Self { name: inner.name().into(), inner, faults, hidden: Capabilities::empty() }
    }

    /// Stops claiming to be `DURABLE`, which a provider that meets cuts or outages is not.
    #[must_use]
    pub fn breakable(mut self) -> Self {
        self.hidden |= Capabilities::DURABLE;
        self
    }

    /// Goes by `name`, so that it can stand beside the provider that it wraps.
    #[must_use]
    pub fn named(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }
}

impl Provider for Faulty {
    fn name(&self) -> &str {
        &self.name
    }

    fn settings(&self) -> &[Setting] {
        self.inner.settings()
    }

    fn open(&self, settings: &Settings) -> Result<Arc<dyn Domain>> {
        let inner = self.inner.open(settings)?;
        let mut info = inner.info().clone();
        info.capabilities -= self.hidden;
        Ok(Arc::new(FaultyDomain { inner, info, faults: self.faults.clone() }))
    }
}

struct FaultyDomain {
    inner: Arc<dyn Domain>,
    info: Info,
    faults: Faults,
}

impl Domain for FaultyDomain {
    fn info(&self) -> &Info {
        &self.info
    }

    fn endpoint(&self) -> Result<Box<dyn Endpoint>> {
        let reliable = self.info.capabilities.contains(Capabilities::RELIABLE);
        Ok(Box::new(FaultyEndpoint::new(self.inner.endpoint()?, self.faults.clone(), reliable)))
    }

    unsafe fn register(
        &self,
        range: NonNull<[u8]>,
        access: Access,
    ) -> Result<Box<dyn MemoryRegion>> {
        let outages = self.faults.admit()?;
        if self.faults.roll(|rates| rates.register_failure, |n| &mut n.failed_registrations) {
            return Err(Error::new(ErrorKind::Exhausted, "cannot pin memory (an injected fault)"));
        }
        // SAFETY: the caller's promise is passed on, and the inner region drops with ours.
        let inner = unsafe { self.inner.register(range, access) }?;
        Ok(Box::new(FaultyRegion { inner, faults: self.faults.clone(), outages }))
    }

    fn allocate(&self, len: usize) -> Result<Buffer> {
        self.inner.allocate(len)
    }
}

struct FaultyRegion {
    inner: Box<dyn MemoryRegion>,
    faults: Faults,
    outages: u64,
}

impl MemoryRegion for FaultyRegion {
    fn key(&self) -> u64 {
        self.inner.key()
    }

    fn is_live(&self) -> bool {
        self.faults.state().outages == self.outages && self.inner.is_live()
    }

    fn kind(&self) -> MemoryKind {
        self.inner.kind()
    }
}
