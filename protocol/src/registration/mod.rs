//! When memory is pinned and unpinned, for providers that need that.
//!
//! Only a [`Buffer`](weft_core::Buffer) is cached: its allocation ends the registration before the
//! memory is freed, so an entry cannot go stale. A `Vec` or a raw address has no identity, and a clone
//! of `Bytes` would keep an allocation of unknown size alive, so those are pinned per operation.
//!
//! `cache` keeps the entries, `recency` orders the idle ones, `forecast` predicts their next use, and
//! `costs` says when registering beats copying.

mod cache;
mod costs;
mod forecast;
mod recency;

use std::{
    ptr::NonNull,
    sync::{Arc, OnceLock},
    time::Instant,
};

use weft_core::{Access, Allocation, Domain, Memory, MemoryRegion, Result};

use self::{
    cache::{Cache, Locked, Owner, Region},
    costs::Costs,
};
use crate::{EagerCopy, Policies, Registration};

/// The registrations of one domain, shared by the endpoints of a fabric. It starts no thread.
pub struct Registrar {
    domain: Arc<dyn Domain>,
    cache: Arc<Cache>,
    caches: bool,
    promotes: bool,
    costs: OnceLock<Costs>,
}

/// Keeps a region registered. While one lives, its region is never evicted.
pub struct Lease {
    // Before `entry`, whose allocation may be the last hold on the memory.
    region: Region,
    entry: Option<(usize, Arc<Cache>, Arc<Allocation>)>,
}

impl Registrar {
    /// A registrar that follows `policies`, and reads `clock` to measure costs and gaps between uses.
    pub fn new(domain: Arc<dyn Domain>, policies: &Policies, clock: fn() -> Instant) -> Arc<Self> {
        let predicts = policies.registration == Registration::Predictive;
        let caches = policies.registration != Registration::PerOperation;
        Arc::new(Self {
            domain,
            cache: Arc::new(Cache::new(policies.registration_budget, predicts, clock)),
            caches,
            promotes: caches && policies.eager_copy == EagerCopy::Adaptive,
            costs: OnceLock::new(),
        })
    }

    /// A region that covers `range` with `access`. With [`Access::REMOTE_WRITE`] it covers no more,
    /// and ends with the lease.
    ///
    /// # Safety
    /// `range` is not empty and lies within one piece of `memory`, which is writable if `access` writes,
    /// and which stays alive until the lease and its clones are dropped.
    pub unsafe fn lease(
        &self,
        memory: &mut Memory,
        range: NonNull<[u8]>,
        access: Access,
    ) -> Result<Lease> {
        let cacheable = self.caches && !access.contains(Access::REMOTE_WRITE);
        if let Some(allocation) = memory.allocation().filter(|_| cacheable)
            && let Some((cache, key)) = self.find(allocation, range)
            && let Some(lease) = self.lease_entry(cache, key, allocation, access)
        {
            return Ok(lease);
        }
        // SAFETY: the caller keeps the range alive for as long as the lease holds the region.
        let region = unsafe { self.cache.register_inline(&*self.domain, range, access) }?;
        Ok(Lease { region, entry: None })
    }

    /// Counts an eager send from `range`, and gives a region to gather from once the copies that its
    /// buffer has needed cost more than registering does. A buffer that is sent once never gets one.
    #[inline]
    pub fn lease_if_frequent(&self, memory: &mut Memory, range: NonNull<[u8]>) -> Option<Lease> {
        self.promote(memory.allocation().filter(|_| self.promotes)?, range)
    }

    /// Whether [`tend`](Self::tend) ever has work, so that a helper thread is needed.
    pub fn is_predictive(&self) -> bool {
        self.cache.predicts()
    }

    /// Unpins what has entered a long gap and pins what is about to be used. Returns when to call again.
    pub fn tend(&self) -> Option<Instant> {
        self.cache.tend(&*self.domain)
    }

    /// Sets what is called when [`tend`](Self::tend) is due sooner than it last said.
    pub fn set_waker(&self, waker: Box<dyn Fn() + Send + Sync>) {
        self.cache.lock().waker = Some(waker.into());
    }

    /// Reports each counter and gauge by name.
    pub fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        let counters = self.cache.lock().counters;
        report("registrations", counters.inline + counters.ahead);
        report("registrations_inline", counters.inline);
        report("registrations_ahead", counters.ahead);
        report("registration_hits", counters.hits);
        report("registration_evictions", counters.evictions);
        report("registration_cached_bytes", counters.cached_bytes as u64);
    }

    /// The entry that covers `range`, unless it is too large to cache.
    fn find(&self, allocation: &Allocation, range: NonNull<[u8]>) -> Option<(Locked<'_>, usize)> {
        let window = self.cache.window(allocation.range(), range)?;
        let owner = Owner::of(allocation, &self.cache);
        let mut cache = self.cache.lock();
        let key = cache.entry(&owner, window);
        Some((cache, key))
    }

    fn lease_entry(
        &self,
        cache: Locked<'_>,
        key: usize,
        allocation: &Arc<Allocation>,
        access: Access,
    ) -> Option<Lease> {
        let region = self.cache.acquire(cache, key, access, &*self.domain)?;
        Some(Lease { region, entry: Some((key, self.cache.clone(), allocation.clone())) })
    }

    fn promote(&self, allocation: &Arc<Allocation>, range: NonNull<[u8]>) -> Option<Lease> {
        let (mut cache, key) = self.find(allocation, range)?;
        let entry = &mut cache.entries[key];
        if !entry.is_wanted() {
            entry.copied = entry.copied.saturating_add(range.len());
            let (copied, len) = (entry.copied, entry.window.len());
            // Until more was sent than the window holds, no byte need have been sent twice.
            if copied <= len {
                return None;
            }
            drop(cache);
            let pays = self.costs().map(|costs| costs.registering_pays(copied, len));
            if pays == Some(false) {
                return None;
            }
            cache = self.cache.lock();
            // After a refusal or an eviction, the buffer earns its place again.
            cache.entries[key].copied = 0;
            pays?;
        }
        self.lease_entry(cache, key, allocation, Access::empty())
    }

    /// Measured when a buffer is first sent again, so that other workloads never pay for it.
    fn costs(&self) -> Option<&Costs> {
        self.costs.get().or_else(|| {
            let costs = Costs::measure(&*self.domain, self.cache.clock).ok()?;
            Some(self.costs.get_or_init(|| costs))
        })
    }
}

impl Drop for Registrar {
    fn drop(&mut self) {
        // Buffers keep the cache alive, and must not keep their pages pinned for a fabric that is gone.
        self.cache.evict(usize::MAX);
    }
}

impl Lease {
    /// The region.
    #[inline]
    pub fn region(&self) -> &dyn MemoryRegion {
        &**self.region
    }
}

impl Clone for Lease {
    fn clone(&self) -> Self {
        if let Some((key, cache, _)) = &self.entry {
            cache.lock().entries[*key].leases += 1;
        }
        Self { region: self.region.clone(), entry: self.entry.clone() }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some((key, cache, _)) = &self.entry {
            cache.release(*key);
        }
    }
}
