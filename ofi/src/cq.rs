//! `fi_cq`. A queue grows as needed, so it is never overrun.

use std::{
    collections::VecDeque,
    ffi::{CStr, c_char, c_int, c_void},
    ptr::null_mut,
    sync::Arc,
};

use crate::{
    abi::*,
    call::{self, Close, Out, Result, ensure},
    domain::{Domain, Handle, Sink, State},
    info::ERROR_TEXT,
    wait::{Deadline, Waiter, Watch},
};

pub type Cq = Handle<fid_cq, Option<Arc<Waiter>>>;

/// Marks an entry that has a `Failure`. The headers leave this bit to providers.
const FAILED: u64 = 1 << 63;

/// Every format is a prefix of the tagged one.
#[derive(Clone, Copy)]
pub struct Entry {
    pub body: fi_cq_tagged_entry,
    pub source: u64,
}

/// What an error entry adds.
pub struct Failure {
    pub code: c_int,
    /// The bytes that did not fit.
    pub overflow: usize,
    pub cause: Option<weft::Error>,
}

pub struct Queue {
    pub watch: Watch,
    /// Failures keep their place, so that a buffer's release is never seen before its last message.
    entries: VecDeque<Entry>,
    failures: VecDeque<Failure>,
    /// The latest failure's explanation, for a caller that brings no room for it.
    explanation: Box<[c_char; ERROR_TEXT]>,
}

impl Entry {
    #[inline]
    pub fn new(op_context: usize, flags: u64) -> Self {
        let body = fi_cq_tagged_entry { op_context, flags, len: 0, buf: 0, data: 0, tag: 0 };
        Self { body, source: FI_ADDR_NOTAVAIL }
    }

    fn failed(&self) -> bool {
        self.body.flags & FAILED != 0
    }
}

impl Queue {
    #[inline(always)]
    pub fn push(&mut self, entry: Entry) {
        self.entries.push_back(entry);
        self.watch.news = true;
    }

    #[cold]
    pub fn fail(&mut self, mut entry: Entry, failure: Failure) {
        entry.body.flags |= FAILED;
        self.failures.push_back(failure);
        self.push(entry);
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }
}

impl Close for Cq {
    fn release(&self) -> Result {
        self.domain().control(|state| {
            state.forget(Sink::Queue(self.key)).map(|()| drop(state.sinks.queues.remove(self.key)))
        })
    }
}

fn calls<Format>() -> &'static fi_ops_cq {
    table!(fi_ops_cq {
        read: read::<Format>,
        readfrom: readfrom::<Format>,
        readerr: readerr,
        sread: sread::<Format>,
        sreadfrom: sreadfrom::<Format>,
        signal: signal,
        strerror: strerror,
    })
}

pub extern "C" fn open(
    domain: &Domain,
    attr: Option<&mut fi_cq_attr>,
    out: Out<*mut Cq>,
    context: usize,
) -> c_int {
    call::open(out, || {
        let attr = attr.ok_or(FI_EINVAL)?;
        ensure(attr.flags & !FI_AFFINITY == 0, FI_EBADFLAGS)?;
        if attr.format == FI_CQ_FORMAT_UNSPEC {
            attr.format = FI_CQ_FORMAT_CONTEXT;
        }
        let ops = table!(fi_ops { close: call::close::<Cq>, control: control });
        let fid = fid { fclass: FI_CLASS_CQ, context, ops };
        let ops = match attr.format {
            FI_CQ_FORMAT_CONTEXT => calls::<fi_cq_entry>(),
            FI_CQ_FORMAT_MSG => calls::<fi_cq_msg_entry>(),
            FI_CQ_FORMAT_DATA => calls::<fi_cq_data_entry>(),
            FI_CQ_FORMAT_TAGGED => calls::<fi_cq_tagged_entry>(),
            _ => return Err(FI_EINVAL),
        };
        let waiter = Waiter::open(attr.wait_obj)?;
        let queue = Queue {
            watch: Watch::new(&waiter),
            entries: VecDeque::new(),
            failures: VecDeque::new(),
            explanation: Box::new([0; ERROR_TEXT]),
        };
        let key = domain.control(|state| state.sinks.queues.insert(queue));
        Ok(Cq::new(fid_cq { fid, ops }, domain, key, waiter))
    })
}

extern "C" fn control(cq: &Cq, command: c_int, out: Out<c_int>) -> c_int {
    call::status(|| Waiter::control(cq.own.as_deref(), command, out))
}

/// Passes up to `count` messages straight to `put`, if the queue is empty and has one endpoint.
/// Returns how many, unless it has found only other things, which are then queued.
#[inline(always)]
fn take_arriving(
    state: &mut State,
    key: usize,
    count: usize,
    put: impl Fn(usize, &Entry),
) -> Option<usize> {
    let State { ports, sinks, pace, .. } = state;
    let queue = &sinks.queues[key];
    let &[port] = &queue.watch.ports[..] else { return None };
    let port = &mut ports[port];
    // This way does not tell of work that completes nothing.
    if count == 0 || !queue.is_empty() || port.rx.queue != Some(key) || pace.is_in_doubt() {
        return None;
    }
    let (mut taken, mut wait) = (0, None);
    loop {
        let Some(done) = port.weft.poll() else {
            if pace.waits(&mut wait, taken > 0) {
                continue;
            }
            pace.polled(taken > 0);
            return Some(taken);
        };
        pace.found(wait.take(), taken > 0);
        let Some(entry) = port.hand_over(sinks, done) else { return (taken > 0).then_some(taken) };
        put(taken, &entry);
        taken += 1;
        if taken == count || port.awaited() == 0 {
            return Some(taken);
        }
    }
}

/// Moves entries to `out`, up to the first failure.
///
/// # Safety
/// `out` and `sources`, unless null, have room for `count`.
#[inline(always)]
unsafe fn take<Format>(
    state: &mut State,
    key: usize,
    out: *mut Format,
    count: usize,
    sources: *mut u64,
) -> Result<usize> {
    ensure(count == 0 || !out.is_null(), FI_EINVAL)?;
    // SAFETY: the caller's promise, for each place below `count`. `Format` is a prefix of the body.
    let put = move |at, entry: &Entry| unsafe {
        out.add(at).copy_from_nonoverlapping((&raw const entry.body).cast(), 1);
        if !sources.is_null() {
            sources.add(at).write(entry.source);
        }
    };
    match take_arriving(state, key, count, put) {
        Some(0) => Err(FI_EAGAIN),
        Some(taken) => Ok(taken),
        None => take_queued(state, key, count, put),
    }
}

#[inline(never)]
fn take_queued(
    state: &mut State,
    key: usize,
    count: usize,
    put: impl Fn(usize, &Entry),
) -> Result<usize> {
    // A caller that takes one entry after each post would otherwise never make progress.
    if count == 0 || state.sinks.queues[key].entries.len() < count.max(2) {
        state.poll(Sink::Queue(key));
    } else {
        state.pace.polled(true);
    }
    let entries = &mut state.sinks.queues[key].entries;
    ensure(!entries.front().ok_or(FI_EAGAIN)?.failed(), FI_EAVAIL)?;
    let mut taken = 0;
    while let Some(entry) = entries.front().filter(|entry| taken < count && !entry.failed()) {
        put(taken, entry);
        entries.pop_front();
        taken += 1;
    }
    Ok(taken)
}

unsafe extern "C" fn read<Format>(cq: &Cq, out: *mut Format, count: usize) -> isize {
    // SAFETY: `out` has room for `count`.
    unsafe { readfrom(cq, out, count, null_mut()) }
}

#[inline(always)]
unsafe extern "C" fn readfrom<Format>(
    cq: &Cq,
    out: *mut Format,
    count: usize,
    sources: *mut u64,
) -> isize {
    call::count(
        #[inline(always)]
        move || {
            cq.domain().poll(
                #[inline(always)]
                move |state| {
                    // SAFETY: both arrays have room for `count`.
                    unsafe { take(state, cq.key, out, count, sources) }
                },
            )
        },
    )
}

unsafe extern "C" fn sread<Format>(
    cq: &Cq,
    out: *mut Format,
    count: usize,
    condition: *const c_void,
    timeout: c_int,
) -> isize {
    // SAFETY: `out` has room for `count`.
    unsafe { sreadfrom(cq, out, count, null_mut(), condition, timeout) }
}

/// The manual makes the condition a hint, and we do not take it.
unsafe extern "C" fn sreadfrom<Format>(
    cq: &Cq,
    out: *mut Format,
    count: usize,
    sources: *mut u64,
    _condition: *const c_void,
    timeout: c_int,
) -> isize {
    let check = |state: &mut State| {
        // SAFETY: both arrays have room for `count`.
        let taken = unsafe { take(state, cq.key, out, count, sources) };
        (taken != Err(FI_EAGAIN)).then_some(taken)
    };
    call::count(|| {
        let waiter = cq.own.as_ref().ok_or(FI_EINVAL)?;
        let taken = waiter.block(cq.domain(), Sink::Queue(cq.key), Deadline::after(timeout), check);
        taken.unwrap_or(Err(FI_EAGAIN))
    })
}

extern "C" fn signal(cq: &Cq) -> c_int {
    call::status(|| cq.own.as_ref().map(|waiter| waiter.interrupt()).ok_or(FI_EINVAL))
}

/// `err_data` is the failure's explanation, as a C string.
unsafe extern "C" fn readerr(cq: &Cq, out: *mut fi_cq_err_entry, _flags: u64) -> isize {
    let api = cq.domain().api_version;
    let take = |state: &mut State| {
        let queue = &mut state.sinks.queues[cq.key];
        let Failure { code, overflow, cause } = queue.failures.pop_front().ok_or(FI_EAGAIN)?;
        let at = queue.entries.iter().position(Entry::failed);
        let Entry { body, source } = at.and_then(|at| queue.entries.remove(at)).ok_or(FI_EOTHER)?;
        let text = cause.as_ref().map(weft::Error::to_string).unwrap_or_default();
        let body = fi_cq_tagged_entry { flags: body.flags & !FAILED, ..body };
        // SAFETY: `out` is an error entry of the application's API version, which begins like the
        // body. From 1.5 it has `err_data_size`, the room at `err_data`; from 1.20 a source follows.
        unsafe {
            out.cast::<fi_cq_tagged_entry>().write(body);
            ((*out).olen, (*out).err, (*out).prov_errno) = (overflow, code, code);
            let mut room = if api >= version(1, 5) { (*out).err_data_size } else { 0 };
            if room == 0 || (*out).err_data.is_null() {
                ((*out).err_data, room) = (queue.explanation.as_mut_ptr(), ERROR_TEXT);
            }
            let written = call::copy_text(text.as_bytes(), (*out).err_data, room);
            if api >= version(1, 5) {
                (*out).err_data_size = written;
            }
            if api >= version(1, 20) {
                out.add(1).cast::<u64>().write(source);
            }
        }
        Ok(1)
    };
    call::count(|| ensure(!out.is_null(), FI_EINVAL).and_then(|()| cq.domain().enter(take)))
}

pub unsafe extern "C" fn strerror(
    _: &fid,
    code: c_int,
    explanation: *const c_char,
    out: *mut c_char,
    room: usize,
) -> *const c_char {
    // SAFETY: the explanation came from `readerr`, and `out` has `room` bytes.
    unsafe {
        let given = !explanation.is_null() && *explanation != 0;
        let text = if given { explanation } else { libc::strerror(code) };
        let written = call::copy_text(CStr::from_ptr(text).to_bytes(), out, room);
        if written > 0 { out } else { text }
    }
}
