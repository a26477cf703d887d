use std::ptr::NonNull;

bitflags::bitflags! {
    /// What may be done to memory, beyond reading it locally.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Access: u8 {
        /// The local device may write it, as the target of a read or a lane's receive.
        const LOCAL_WRITE = 1;
        /// A peer may read it.
        const REMOTE_READ = 1 << 1;
        /// A peer may write it.
        const REMOTE_WRITE = 1 << 2;
    }
}

/// Where memory lives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum MemoryKind {
    /// The host's own memory.
    #[default]
    Host,
}

/// Registered memory. Dropping it unpins the memory and ends all access through its keys.
pub trait MemoryRegion: Send + Sync + 'static {
    /// The provider's own name for the region, for use by its endpoints.
    fn key(&self) -> u64;

    /// False once the device that held it was lost. The memory must then be registered again.
    fn is_live(&self) -> bool {
        true
    }

    /// Where the memory lives.
    fn kind(&self) -> MemoryKind {
        MemoryKind::Host
    }
}

/// Local memory that a provider works on directly.
#[derive(Clone, Copy)]
pub struct Span<'a> {
    /// The bytes.
    pub range: NonNull<[u8]>,
    /// A region of the endpoint's domain that covers them, if the provider needs registration.
    pub region: Option<&'a dyn MemoryRegion>,
}

/// A peer's name for its memory on one connection, from [`Endpoint::export`](crate::Endpoint::export).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteSpan {
    /// Where it starts. Adding an offset names a later byte.
    pub address: u64,
    /// The provider's key to it.
    pub key: u64,
    /// Whether [`Endpoint::map`](crate::Endpoint::map) reaches it.
    pub mapped: bool,
}

impl RemoteSpan {
    /// The same memory, from `offset` on.
    #[must_use]
    pub fn at(self, offset: u64) -> Self {
        Self { address: self.address.wrapping_add(offset), ..self }
    }
}
