//! The cached registrations of a domain, under its budget.
//!
//! The device is never called with the lock held. The entry is marked busy instead, and whoever needs
//! it meanwhile, or wants to free its memory, waits for that one call.

use std::{
    collections::{BTreeMap, BTreeSet},
    ptr::NonNull,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use slab::Slab;
use weft_core::{Access, Allocation, Domain, ErrorKind, MemoryRegion, Result};

use super::{
    forecast::{History, Trust},
    recency::Recency,
};

/// The unit in which pinned memory is charged.
pub(super) const PAGE: usize = 4096;
/// Bounds the wait of a small operation that is the first to use a huge allocation.
const LARGEST_PART: usize = 64 << 20;

pub(super) type Region = Arc<Box<dyn MemoryRegion>>;
pub(super) type Locked<'a> = MutexGuard<'a, State>;

pub(super) struct Cache {
    state: Mutex<State>,
    settled: Condvar,
    budget: usize,
    /// A larger allocation is registered by runs of parts of this size.
    part: usize,
    predicts: bool,
    pub clock: fn() -> Instant,
}

#[derive(Default)]
pub(super) struct State {
    pub entries: Slab<Entry>,
    /// By owner, start and length.
    index: BTreeMap<(usize, usize, usize), usize>,
    /// The entries that are pinned, not leased and not busy.
    idle: Recency,
    schedule: BTreeSet<(Instant, usize)>,
    /// When the helper thread means to look at the schedule next.
    promised: Option<Instant>,
    trust: Trust,
    pub waker: Option<Arc<dyn Fn() + Send + Sync>>,
    pub counters: Counters,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Counters {
    pub inline: u64,
    pub ahead: u64,
    pub hits: u64,
    pub evictions: u64,
    pub cached_bytes: usize,
}

/// A window of an allocation, pinned or not. It lasts as long as the allocation.
pub(super) struct Entry {
    pub window: NonNull<[u8]>,
    pub leases: usize,
    /// The bytes that eager sends have copied out of it.
    pub copied: usize,
    region: Option<Region>,
    access: Access,
    busy: bool,
    /// How long it last took to pin.
    cost: Duration,
    history: History,
    due: Option<Instant>,
}

// SAFETY: an entry never reads or writes `window`, and its other fields are `Send`.
unsafe impl Send for Entry {}

impl Entry {
    /// Whether it is pinned, or is unpinned only until its next use.
    pub fn is_wanted(&self) -> bool {
        self.region.is_some() || self.busy || self.due.is_some()
    }
}

/// Rides on an allocation, and ends its entries before the memory is freed.
pub(super) struct Owner(Arc<Cache>);

impl Owner {
    pub fn of(allocation: &Allocation, cache: &Arc<Cache>) -> Arc<Self> {
        // An owner keeps its cache alive, so no other cache can have that address.
        allocation.attachment(Arc::as_ptr(cache).addr() as u64, || Arc::new(Self(cache.clone())))
    }

    fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let (cache, own) = (&self.0, (self.id(), 0, 0)..(self.id() + 1, 0, 0));
        let mut state = cache.lock();
        while let Some((&name, &key)) = state.index.range(own.clone()).next() {
            state = cache.settle(state, key);
            state.schedule(key, None);
            state = cache.unpin(state, key);
            state.index.remove(&name);
            state.entries.remove(key);
        }
    }
}

/// The bytes of the pages that `range` touches.
fn charge(range: NonNull<[u8]>) -> usize {
    (range.addr().get() % PAGE + range.len()).next_multiple_of(PAGE)
}

impl State {
    pub fn entry(&mut self, owner: &Owner, window: NonNull<[u8]>) -> usize {
        *self.index.entry((owner.id(), window.addr().get(), window.len())).or_insert_with(|| {
            self.entries.insert(Entry {
                window,
                leases: 0,
                copied: 0,
                region: None,
                // An allocation is always writable, and this right gives a peer nothing.
                access: Access::LOCAL_WRITE,
                busy: false,
                cost: Duration::ZERO,
                history: History::default(),
                due: None,
            })
        })
    }

    fn schedule(&mut self, key: usize, due: Option<Instant>) {
        if let Some(old) = std::mem::replace(&mut self.entries[key].due, due) {
            self.schedule.remove(&(old, key));
        }
        self.schedule.extend(due.map(|due| (due, key)));
    }
}

impl Cache {
    pub fn new(budget: usize, predicts: bool, clock: fn() -> Instant) -> Self {
        let part = (budget / 8).clamp(PAGE, LARGEST_PART) / PAGE * PAGE;
        Self { state: Mutex::default(), settled: Condvar::new(), budget, part, predicts, clock }
    }

    pub fn predicts(&self) -> bool {
        self.predicts
    }

    pub fn lock(&self) -> Locked<'_> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The run of parts of `whole` that covers `range`, if the budget could hold it.
    pub fn window(&self, whole: NonNull<[u8]>, range: NonNull<[u8]>) -> Option<NonNull<[u8]>> {
        let offset = range.addr().get().checked_sub(whole.addr().get())?;
        let end = Some(offset + range.len()).filter(|end| *end <= whole.len())?;
        let start = offset / self.part * self.part;
        let len = end.next_multiple_of(self.part).min(whole.len()) - start;
        // SAFETY: `start` is at most `end`, which is within `whole`.
        let window = NonNull::slice_from_raw_parts(unsafe { whole.cast::<u8>().add(start) }, len);
        (len > 0 && charge(window) <= self.budget).then_some(window)
    }

    /// Takes a lease on an entry, pinning it if need be. `None` if the budget or the device has no room.
    pub fn acquire<'a>(
        &'a self,
        mut state: Locked<'a>,
        key: usize,
        access: Access,
        domain: &dyn Domain,
    ) -> Option<Region> {
        state = self.settle(state, key);
        state.idle.remove(key);
        state.schedule(key, None);
        let State { entries, trust, counters, .. } = &mut *state;
        let entry = &mut entries[key];
        if self.predicts {
            entry.history.wake((self.clock)(), trust);
        }
        entry.leases += 1;
        let fits = |region: &&Region| entry.access.contains(access) && region.is_live();
        if let Some(region) = entry.region.as_ref().filter(fits) {
            counters.hits += 1;
            return Some(region.clone());
        }
        // Rights are added as they are asked for. Earlier leases keep the region that they have.
        entry.access |= access;
        state = self.unpin(state, key);
        state.entries[key].busy = true;
        let needed = charge(state.entries[key].window);
        while state.counters.cached_bytes + needed > self.budget {
            let Some(oldest) = state.idle.oldest() else { break };
            state.counters.evictions += 1;
            state = self.unpin(state, oldest);
        }
        // SAFETY: the allocation's `Owner` ends the region before the memory is freed.
        state = self.pin(state, key, |window, access| unsafe {
            self.register_inline(domain, window, access)
        });
        let entry = &mut state.entries[key];
        entry.leases -= usize::from(entry.region.is_none());
        entry.region.clone()
    }

    pub fn release(&self, key: usize) {
        let mut state = self.lock();
        let entry = &mut state.entries[key];
        entry.leases -= 1;
        if entry.leases > 0 || entry.region.is_none() {
            return;
        }
        if self.predicts {
            entry.history.rest((self.clock)(), entry.cost);
        }
        let plan = entry.history.plan;
        state.idle.touch(key);
        let Some(plan) = plan.filter(|_| state.trust.is_earned()) else { return };
        state.schedule(key, Some(plan.unpin));
        if state.promised.is_none_or(|promised| plan.unpin < promised) {
            state.promised = Some(plan.unpin);
            let waker = state.waker.clone();
            drop(state);
            waker.inspect(|wake| wake());
        }
    }

    /// Does what the schedule has due, and returns when its next item is.
    pub fn tend(&self, domain: &dyn Domain) -> Option<Instant> {
        let mut state = self.lock();
        loop {
            let now = (self.clock)();
            let first = state.schedule.first().copied();
            state.promised = first.map(|(due, _)| due);
            let Some((_, key)) = first.filter(|(due, _)| *due <= now) else {
                return state.promised;
            };
            let entry = &state.entries[key];
            let pin_at = entry.history.plan.map(|plan| plan.pin).filter(|at| *at > now);
            let (busy, pinned) = (entry.busy, entry.region.is_some());
            state.schedule(key, pin_at);
            if busy {
                // It is being evicted, which is all that its plan could ask for so far.
            } else if pin_at.is_some() {
                state = self.unpin(state, key);
            } else if !pinned {
                // SAFETY: the allocation's `Owner` waits for a busy entry, and then ends its region.
                state = self.pin(state, key, |window, access| unsafe {
                    domain.register(window, access).map(Arc::new)
                });
                if state.entries[key].region.is_some() {
                    state.counters.ahead += 1;
                    state.idle.touch(key);
                }
            }
        }
    }

    /// Registers for an operation that waits, making room on the device for as long as that can help.
    ///
    /// # Safety
    /// As [`Domain::register`].
    pub unsafe fn register_inline(
        &self,
        domain: &dyn Domain,
        range: NonNull<[u8]>,
        access: Access,
    ) -> Result<Region> {
        let possible = range.len() <= domain.info().limits.registered;
        let make_room = || possible && self.evict(charge(range));
        loop {
            // SAFETY: the caller's promise.
            match unsafe { domain.register(range, access) } {
                Ok(region) => {
                    self.lock().counters.inline += 1;
                    return Ok(Arc::new(region));
                }
                Err(error) if error.kind() == ErrorKind::Exhausted && make_room() => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Unpins the oldest idle entries, up to about `bytes`. False if there was none.
    pub fn evict(&self, bytes: usize) -> bool {
        let (mut state, mut freed) = (self.lock(), 0);
        while let Some(oldest) = state.idle.oldest().filter(|_| freed < bytes) {
            freed += charge(state.entries[oldest].window);
            state.counters.evictions += 1;
            state = self.unpin(state, oldest);
        }
        freed > 0
    }

    fn settle<'a>(&self, state: Locked<'a>, key: usize) -> Locked<'a> {
        let busy = |state: &mut State| state.entries[key].busy;
        self.settled.wait_while(state, busy).unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs `call` without the lock, with the entry marked busy.
    fn unlocked<'a, T>(
        &'a self,
        mut state: Locked<'a>,
        key: usize,
        call: impl FnOnce() -> T,
    ) -> (Locked<'a>, T) {
        state.entries[key].busy = true;
        drop(state);
        let result = call();
        let mut state = self.lock();
        state.entries[key].busy = false;
        self.settled.notify_all();
        (state, result)
    }

    /// Pins an unpinned entry if the budget has room, and leaves it not busy.
    fn pin<'a>(
        &'a self,
        mut state: Locked<'a>,
        key: usize,
        register: impl FnOnce(NonNull<[u8]>, Access) -> Result<Region>,
    ) -> Locked<'a> {
        let Entry { window, access, .. } = state.entries[key];
        let fits = state.counters.cached_bytes + charge(window) <= self.budget;
        let reserved = if fits { charge(window) } else { 0 };
        state.counters.cached_bytes += reserved;
        let (mut state, (region, cost)) = self.unlocked(state, key, || {
            let start = (self.clock)();
            (fits.then(|| register(window, access).ok()).flatten(), (self.clock)() - start)
        });
        if region.is_none() {
            state.counters.cached_bytes -= reserved;
        }
        let entry = &mut state.entries[key];
        (entry.region, entry.cost) = (region, cost);
        state
    }

    /// Drops the cache's hold on the region of an entry that is not busy.
    fn unpin<'a>(&'a self, mut state: Locked<'a>, key: usize) -> Locked<'a> {
        let Some(region) = state.entries[key].region.take() else { return state };
        state.idle.remove(key);
        let (mut state, ()) = self.unlocked(state, key, || drop(region));
        state.counters.cached_bytes -= charge(state.entries[key].window);
        state
    }
}
