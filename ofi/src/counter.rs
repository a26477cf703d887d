//! `fi_cntr`.

use std::{ffi::c_int, sync::Arc};

use crate::{
    abi::*,
    call::{self, Close, Out, Result, ensure},
    domain::{Domain, Handle, Sink, State},
    wait::{Deadline, Waiter, Watch},
};

pub type Counter = Handle<fid_cntr, Option<Arc<Waiter>>>;

pub struct Counts {
    pub watch: Watch,
    /// Whether it changed since the application last looked.
    pub unread: bool,
    /// Successes, then failures.
    values: [u64; 2],
}

impl Counts {
    #[inline]
    pub fn update(&mut self, failures: bool, change: impl FnOnce(u64) -> u64) {
        let value = &mut self.values[usize::from(failures)];
        *value = change(*value);
        (self.watch.news, self.unread) = (true, true);
    }
}

impl Counter {
    fn look(&self, state: &mut State) -> [u64; 2] {
        state.poll(Sink::Counter(self.key));
        let counts = &mut state.sinks.counters[self.key];
        counts.unread = false;
        counts.values
    }

    fn update(&self, failures: bool, change: impl FnOnce(u64) -> u64) -> c_int {
        call::status(|| {
            self.domain().enter(|state| state.sinks.counters[self.key].update(failures, change));
            Ok(())
        })
    }
}

impl Close for Counter {
    fn release(&self) -> Result {
        self.domain().control(|state| {
            state.forget(Sink::Counter(self.key))?;
            state.sinks.counters.remove(self.key);
            Ok(())
        })
    }
}

pub extern "C" fn open(
    domain: &Domain,
    attr: Option<&fi_cntr_attr>,
    out: Out<*mut Counter>,
    context: usize,
) -> c_int {
    call::open(out, || {
        let attr = attr.ok_or(FI_EINVAL)?;
        ensure(attr.events == FI_CNTR_EVENTS_COMP, FI_ENOSYS)?;
        ensure(attr.flags == 0, FI_EINVAL)?;
        let ops = table!(fi_ops { close: call::close::<Counter>, control: control });
        let fid = fid { fclass: FI_CLASS_CNTR, context, ops };
        let ops = table!(fi_ops_cntr {
            read: read::<false>,
            readerr: read::<true>,
            add: add::<false>,
            adderr: add::<true>,
            set: set::<false>,
            seterr: set::<true>,
            wait: wait,
        });
        let waiter = Waiter::open(attr.wait_obj)?;
        let counts = Counts { watch: Watch::new(&waiter), unread: false, values: [0; 2] };
        let key = domain.control(|state| state.sinks.counters.insert(counts));
        Ok(Counter::new(fid_cntr { fid, ops }, domain, key, waiter))
    })
}

extern "C" fn control(counter: &Counter, command: c_int, out: Out<c_int>) -> c_int {
    call::status(|| Waiter::control(counter.own.as_deref(), command, out))
}

extern "C" fn read<const FAILURES: bool>(counter: &Counter) -> u64 {
    let mut values = [0; 2];
    call::status(|| {
        values = counter.domain().poll(|state| counter.look(state));
        Ok(())
    });
    values[usize::from(FAILURES)]
}

extern "C" fn add<const FAILURES: bool>(counter: &Counter, amount: u64) -> c_int {
    counter.update(FAILURES, |old| old.wrapping_add(amount))
}

extern "C" fn set<const FAILURES: bool>(counter: &Counter, value: u64) -> c_int {
    counter.update(FAILURES, |_| value)
}

extern "C" fn wait(counter: &Counter, threshold: u64, timeout: c_int) -> c_int {
    let mut failed_before = None;
    let mut check = |state: &mut State| {
        let before = *failed_before.get_or_insert(state.sinks.counters[counter.key].values[1]);
        let [done, failed] = counter.look(state);
        (done >= threshold || failed != before).then(|| ensure(done >= threshold, FI_EAVAIL))
    };
    call::status(|| {
        let (waiter, deadline) = (counter.own.as_ref().ok_or(FI_EINVAL)?, Deadline::after(timeout));
        loop {
            match waiter.block(counter.domain(), Sink::Counter(counter.key), deadline, &mut check) {
                Some(answer) => return answer,
                None => ensure(!deadline.passed(), FI_ETIMEDOUT)?,
            }
        }
    })
}
