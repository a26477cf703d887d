//! `fi_endpoint`: opening, binding, enabling and closing. The transfers are in `transfer`.

use std::{
    ffi::c_int,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use crate::{
    abi::*,
    av::{Av, Peers},
    call::{self, Close, Out, Result, ensure},
    counter::Counter,
    cq::Cq,
    domain::{self, Domain, Handle, Sink, Sinks, State},
    host,
    info::{RX_FLAGS, Request, TX_FLAGS},
    mr, settings,
    transfer::{self, Binding, COUNTED, Port},
};

/// An endpoint, or an alias of one.
pub type Ep = Handle<fid_ep, Defaults>;

/// The flags of the calls that take none.
pub struct Defaults {
    tx: AtomicU64,
    rx: AtomicU64,
    alias: bool,
}

impl Ep {
    #[inline(always)]
    pub fn tx_flags(&self) -> u64 {
        self.own.tx.load(Relaxed)
    }

    #[inline(always)]
    pub fn rx_flags(&self) -> u64 {
        self.own.rx.load(Relaxed)
    }

    /// Runs a transfer that needs the capabilities `needs`.
    #[inline(always)]
    pub fn transfer(
        &self,
        needs: u64,
        call: impl FnOnce(&mut Port, &mut Sinks) -> Result,
    ) -> Result {
        self.domain().enter(
            #[inline(always)]
            |State { ports, sinks, pace, .. }| {
                pace.expecting = true;
                let port = &mut ports[self.key];
                if port.enabled & needs != needs {
                    return Err(if port.enabled == 0 { FI_EOPBADSTATE } else { FI_EOPNOTSUPP });
                }
                call(port, sinks)
            },
        )
    }

    fn port<T>(&self, call: impl FnOnce(&mut Port) -> T) -> T {
        self.domain().control(|state| call(&mut state.ports[self.key]))
    }
}

impl Defaults {
    fn new(tx: u64, rx: u64, alias: bool) -> Self {
        Self { tx: tx.into(), rx: rx.into(), alias }
    }

    /// The side that `flags` names, and the flags that it allows.
    fn side(&self, flags: u64) -> Result<(&AtomicU64, u64)> {
        match flags & (FI_SEND | FI_RECV) {
            FI_SEND => Ok((&self.tx, TX_FLAGS)),
            FI_RECV => Ok((&self.rx, RX_FLAGS)),
            _ => Err(FI_EINVAL),
        }
    }

    fn set(&self, flags: u64) -> Result {
        let (side, allowed) = self.side(flags)?;
        let flags = flags & !(FI_SEND | FI_RECV);
        ensure(flags & !allowed == 0, FI_EBADFLAGS).map(|()| side.store(flags, Relaxed))
    }
}

impl Close for Ep {
    fn release(&self) -> Result {
        if self.own.alias {
            self.port(|port| port.aliases -= 1);
            return Ok(());
        }
        let port = self.domain().control(|State { ports, sinks, vectors, regions, .. }| {
            ensure(ports[self.key].aliases == 0, FI_EBUSY)?;
            let mut port = ports.remove(self.key);
            // Closing a region no longer reaches this endpoint, whose own close may take a while.
            regions.keys().for_each(|key| mr::withdraw(*key, &mut port));
            port.sinks().for_each(|sink| sinks.watch(sink).detach(self.key, &port.weft));
            port.av.inspect(|av| vectors[*av].ports.retain(|key| *key != self.key));
            Result::Ok(port)
        })?;
        let mut endpoint = port.discard_operations();
        let stats = endpoint.stats();
        let counts = stats.iter().filter(|(_, count)| *count != 0);
        let counts: Vec<_> = counts.map(|(name, count)| format!("{name}={count}")).collect();
        host::log(FI_LOG_INFO, c"counters", counts.join(" "));
        // The endpoint is gone either way, and C has no way to say "closed, but".
        if let Err(error) = endpoint.close() {
            call::explain(c"fi_close", &error);
        }
        Ok(())
    }
}

pub unsafe extern "C" fn open(
    domain: &Domain,
    info: Option<&fi_info>,
    out: Out<*mut Ep>,
    context: usize,
) -> c_int {
    call::open(out, || {
        // SAFETY: `info` is as fi_getinfo(3) describes.
        let asked = unsafe { Request::read(info.ok_or(FI_EINVAL)?) }.ok_or(FI_EINVAL)?;
        let explain = |error| call::explain(c"fi_endpoint", &error);
        let ceiling = settings::backlog_ceiling().map_err(explain)?;
        let endpoint = domain.fabric.endpoint().map_err(explain)?;
        let mut port = Port::new(endpoint, asked.caps(), context, ceiling);
        let key = domain.control(|state| {
            state.regions.iter().try_for_each(|(key, region)| region.expose(*key, &mut port))?;
            Result::Ok(state.ports.insert(port))
        })?;
        let ops = table!(fi_ops { close: call::close::<Ep>, bind: bind, control: control });
        let fid = fid_ep {
            fid: fid { fclass: FI_CLASS_EP, context, ops },
            ops: table!(fi_ops_ep { cancel: cancel, getopt: getopt, setopt: setopt }),
            cm: table!(fi_ops_cm { getname: getname }),
            msg: transfer::message::UNTAGGED,
            tagged: transfer::message::TAGGED,
            rma: transfer::rma::CALLS,
            atomic: transfer::atomic::CALLS,
            collective: table!(fi_ops_collective {}),
        };
        Ok(Ep::new(fid, domain, key, Defaults::new(asked.tx.op_flags, asked.rx.op_flags, false)))
    })
}

fn bind_queue(port: &mut Port, queue: usize, flags: u64) -> Result {
    let sides = flags & !FI_SELECTIVE_COMPLETION;
    ensure(sides != 0 && sides & !(FI_SEND | FI_RECV) == 0, FI_EBADFLAGS)?;
    let always = if flags & FI_SELECTIVE_COMPLETION == 0 { FI_COMPLETION } else { 0 };
    let sides = [(FI_SEND, &mut port.tx), (FI_RECV, &mut port.rx)];
    let mut sides: Vec<_> = sides.into_iter().filter(|(side, _)| flags & side != 0).collect();
    ensure(sides.iter().all(|(_, side)| side.queue.is_none()), FI_EINVAL)?;
    sides.iter_mut().for_each(|(_, side)| **side = Binding { queue: Some(queue), always });
    Ok(())
}

fn bind_counter(port: &mut Port, counter: usize, flags: u64) -> Result {
    ensure(flags != 0 && flags & !(FI_SEND | FI_RECV | FI_READ | FI_WRITE) == 0, FI_EBADFLAGS)?;
    let mut places = (0..COUNTED.len()).filter(|place| flags & COUNTED[*place] != 0);
    ensure(places.clone().all(|place| port.counters[place].is_none()), FI_EINVAL)?;
    places.by_ref().for_each(|place| port.counters[place] = Some(counter));
    Ok(())
}

/// The key of `object`, which must be on the same domain as `ep`.
fn sibling<F, T>(ep: &Ep, object: &Handle<F, T>) -> Result<usize> {
    ensure(std::ptr::eq(ep.domain(), object.domain()), FI_EDOMAIN).map(|()| object.key)
}

unsafe extern "C" fn bind(ep: &Ep, other: *const fid, flags: u64) -> c_int {
    let bind = |State { ports, sinks, .. }: &mut State| {
        let port = &mut ports[ep.key];
        ensure(port.enabled == 0, FI_EOPBADSTATE)?;
        // SAFETY: `other` is an open object, and its class tells its type.
        let sink = unsafe {
            match other.as_ref().ok_or(FI_EINVAL)?.fclass {
                FI_CLASS_CQ => Sink::Queue(sibling(ep, &*other.cast::<Cq>())?),
                FI_CLASS_CNTR => Sink::Counter(sibling(ep, &*other.cast::<Counter>())?),
                FI_CLASS_AV if port.av.is_none() => {
                    return sibling(ep, &*other.cast::<Av>()).map(|av| port.av = Some(av));
                }
                _ => return domain::accept_eq(other.as_ref(), flags),
            }
        };
        match sink {
            Sink::Queue(queue) => bind_queue(port, queue, flags)?,
            Sink::Counter(counter) => bind_counter(port, counter, flags)?,
        }
        sinks.watch(sink).attach(ep.key, &port.weft)
    };
    call::status(|| ep.domain().control(bind))
}

fn enable(State { ports, vectors, .. }: &mut State, key: usize) -> Result {
    let port = &mut ports[key];
    if port.enabled != 0 {
        return Ok(());
    }
    let table = &mut vectors[port.av.ok_or(FI_ENOAV)?];
    for (side, uses) in [(port.tx, FI_SEND | FI_READ | FI_WRITE), (port.rx, FI_RECV)] {
        ensure(side.queue.is_some() || port.caps & uses == 0, FI_ENOCQ)?;
    }
    port.peers = Peers::of(table, &mut port.weft);
    table.ports.push(key);
    port.enabled = port.caps;
    port.await_notice();
    Ok(())
}

fn alias(ep: &Ep, fi_alias { fid: out, flags }: fi_alias) -> Result<(*mut *mut fid, Box<Ep>)> {
    let defaults = Defaults::new(ep.tx_flags(), ep.rx_flags(), true);
    ensure(!out.is_null(), FI_EINVAL).and(defaults.set(flags))?;
    ep.port(|port| port.aliases += 1);
    Ok((out, Box::new(Ep::new(ep.fid, ep.domain(), ep.key, defaults))))
}

unsafe extern "C" fn control(ep: &Ep, command: c_int, argument: *mut u64) -> c_int {
    // SAFETY: the argument has the type that fi_endpoint(3) gives for the command.
    call::status(|| unsafe {
        match command {
            FI_ENABLE => ep.domain().control(|state| enable(state, ep.key)),
            FI_SETOPSFLAG => ep.own.set(*argument.as_ref().ok_or(FI_EINVAL)?),
            FI_GETOPSFLAG => {
                let flags = argument.as_mut().ok_or(FI_EINVAL)?;
                ep.own.side(*flags).map(|(side, _)| *flags = side.load(Relaxed))
            }
            FI_ALIAS => alias(ep, *argument.cast::<fi_alias>().as_ref().ok_or(FI_EINVAL)?)
                .map(|(out, alias)| out.write(Box::into_raw(alias).cast())),
            _ => Err(FI_ENOSYS),
        }
    })
}

extern "C" fn cancel(ep: &Ep, context: usize) -> isize {
    let cancel = |port: &mut Port, sinks: &mut Sinks| {
        port.cancel(sinks, context);
        Ok(())
    };
    call::status(|| ep.transfer(0, cancel)) as isize
}

unsafe extern "C" fn getname(ep: &Ep, out: *mut u8, room: Option<&mut usize>) -> c_int {
    call::status(|| {
        let address = ep.port(|port| port.weft.address());
        // SAFETY: `room` is the size of `out`.
        ensure(unsafe { call::copy_out(&address.to_bytes(), out, room) }?, FI_ETOOSMALL)
    })
}

unsafe extern "C" fn getopt(
    ep: &Ep,
    level: c_int,
    name: c_int,
    out: *mut u8,
    room: Option<&mut usize>,
) -> c_int {
    call::status(|| {
        ensure((level, name) == (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV), FI_ENOPROTOOPT)?;
        let value = ep.port(|port| port.multi.minimum);
        // SAFETY: `room` is the size of `out`.
        ensure(unsafe { call::copy_out(&value.to_ne_bytes(), out, room) }?, FI_ETOOSMALL)
    })
}

unsafe extern "C" fn setopt(
    ep: &Ep,
    level: c_int,
    name: c_int,
    value: *const u8,
    len: usize,
) -> c_int {
    call::status(|| {
        ensure((level, name) == (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV), FI_ENOPROTOOPT)?;
        // SAFETY: `len` is the size of `value`.
        let value = unsafe { call::array(value, len) }?.try_into().map_err(|_| FI_EINVAL)?;
        ep.port(|port| port.multi.minimum = usize::from_ne_bytes(value));
        Ok(())
    })
}
