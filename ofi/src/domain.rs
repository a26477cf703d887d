//! `fi_domain`: the owner of its objects' state, and the one lock around it.

use std::{
    cell::UnsafeCell,
    collections::HashMap,
    ffi::c_int,
    ptr::NonNull,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use slab::Slab;

use crate::{
    abi::*,
    av,
    call::{self, Close, Out, Result, ensure},
    counter, cq, endpoint,
    fabric::Fabric,
    info::Request,
    lock::Lock,
    mr,
    pace::Pace,
    transfer::{self, Port},
    wait::Watch,
};

#[repr(C)]
pub struct Domain {
    fid: fid_domain,
    pub fabric: Arc<weft::Fabric>,
    pub api_version: u32,
    /// Whether we choose the keys of memory regions.
    pub chooses_keys: bool,
    /// The regions for local use alone. They come and go with transfers, and need no state.
    pub local_regions: AtomicUsize,
    lock: Lock,
    state: UnsafeCell<State>,
}

#[derive(Default)]
pub struct State {
    pub ports: Slab<Port>,
    pub sinks: Sinks,
    pub vectors: Slab<av::Table>,
    /// The regions that peers may reach, by key.
    pub regions: HashMap<u64, mr::Region>,
    /// What some thread sleeps on.
    pub armed: Vec<Sink>,
    pub pace: Pace,
}

/// Where completions go.
#[derive(Default)]
pub struct Sinks {
    pub queues: Slab<cq::Queue>,
    pub counters: Slab<counter::Counts>,
}

/// The key of a queue or a counter.
#[derive(Clone, Copy, PartialEq)]
pub enum Sink {
    Queue(usize),
    Counter(usize),
}

impl Sinks {
    #[inline]
    pub fn watch(&mut self, sink: Sink) -> &mut Watch {
        match sink {
            Sink::Queue(key) => &mut self.queues[key].watch,
            Sink::Counter(key) => &mut self.counters[key].watch,
        }
    }
}

impl Domain {
    /// Runs a data transfer call.
    #[inline(always)]
    pub fn enter<T>(&self, call: impl FnOnce(&mut State) -> T) -> T {
        let _held = self.lock.transfer();
        // SAFETY: the lock is held.
        unsafe { self.run(call) }
    }

    /// Runs a call that polls. If it is time to yield, that happens outside the lock.
    #[inline(always)]
    pub fn poll<T>(&self, call: impl FnOnce(&mut State) -> T) -> T {
        let (result, tired) = self.enter(
            #[inline(always)]
            |state| (call(state), state.pace.is_tired()),
        );
        if tired {
            std::thread::yield_now();
        }
        result
    }

    /// Runs a control call. Those may race with any other call under any threading model.
    pub fn control<T>(&self, call: impl FnOnce(&mut State) -> T) -> T {
        let _held = self.lock.control();
        // SAFETY: the lock is held.
        unsafe { self.run(call) }
    }

    /// # Safety
    /// The caller holds the lock.
    #[inline(always)]
    unsafe fn run<T>(&self, call: impl FnOnce(&mut State) -> T) -> T {
        // SAFETY: the lock keeps other threads out, as does an application that promised to
        // serialize its transfers. No call nests.
        let state = unsafe { &mut *self.state.get() };
        let result = call(state);
        if !state.armed.is_empty() {
            state.serve_sleepers();
        }
        result
    }
}

/// What C holds of an object on a domain: the structure `F` of the headers, then our part.
#[repr(C)]
pub struct Handle<F, T = ()> {
    pub fid: F,
    domain: NonNull<Domain>,
    /// Its place in the domain's state.
    pub key: usize,
    pub own: T,
}

impl<F, T> Handle<F, T> {
    pub fn new(fid: F, domain: &Domain, key: usize, own: T) -> Self {
        Self { fid, domain: domain.into(), key, own }
    }

    #[inline(always)]
    pub fn domain(&self) -> &Domain {
        // SAFETY: a domain refuses to close while it has objects.
        unsafe { self.domain.as_ref() }
    }
}

impl Close for Domain {
    fn release(&self) -> Result {
        self.control(|State { ports, sinks, vectors, regions, .. }| {
            let others =
                sinks.queues.len() + sinks.counters.len() + self.local_regions.load(Relaxed);
            ensure(ports.len() + others + vectors.len() + regions.len() == 0, FI_EBUSY)
        })
    }
}

pub unsafe extern "C" fn open(
    fabric: &Fabric,
    info: Option<&fi_info>,
    out: Out<*mut Domain>,
    context: usize,
) -> c_int {
    call::open(out, || {
        // SAFETY: `info` is as fi_getinfo(3) describes.
        let attr = unsafe { Request::read(info.ok_or(FI_EINVAL)?) }.ok_or(FI_EINVAL)?.domain;
        let ops = table!(fi_ops { close: call::close::<Domain>, bind: bind });
        let fid = fid_domain {
            fid: fid { fclass: FI_CLASS_DOMAIN, context, ops },
            ops: table!(fi_ops_domain {
                av_open: av::open,
                cq_open: cq::open,
                cntr_open: counter::open,
                endpoint: endpoint::open,
                query_atomic: transfer::atomic::query,
            }),
            mr: mr::CALLS,
        };
        Ok(Domain {
            fid,
            fabric: fabric.weft.clone(),
            api_version: fabric.fid.api_version,
            chooses_keys: attr.mr_mode & (FI_MR_PROV_KEY | FI_MR_BASIC) != 0,
            local_regions: 0.into(),
            lock: Lock::new(attr.threading == FI_THREAD_DOMAIN),
            state: UnsafeCell::default(),
        })
    })
}

/// Agrees to bind an event queue, on which nothing will be reported.
pub fn accept_eq(other: Option<&fid>, flags: u64) -> Result {
    ensure(other.is_some_and(|other| other.fclass == FI_CLASS_EQ), FI_EINVAL)?;
    ensure(flags == 0, FI_EBADFLAGS)
}

pub extern "C" fn bind(_: &fid, other: Option<&fid>, flags: u64) -> c_int {
    call::status(|| accept_eq(other, flags))
}
