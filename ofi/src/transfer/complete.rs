//! Turns Weft's completions into queue entries and counts.

use weft::{Completion, Envelope, Error, ErrorKind, Memory};

use super::{Kind, Operation, Port, Report};
use crate::{
    abi::*,
    call,
    cq::{Entry, Failure, Queue},
    domain::Sinks,
};

/// What matters of a completion.
pub(super) struct Done {
    pub envelope: Envelope,
    /// The size of the operation's memory.
    room: usize,
    pub result: weft::Result<()>,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { code: call::code(&error), overflow: 0, cause: Some(error) }
    }
}

/// The entry of a success as the application sees it, if it asked for one.
#[inline(always)]
fn if_wanted(mut entry: Entry) -> Option<Entry> {
    let wanted = entry.body.flags & FI_COMPLETION != 0;
    entry.body.flags &= !FI_COMPLETION;
    wanted.then_some(entry)
}

impl Port {
    /// Makes progress once, and returns whether there was any to make.
    #[inline(never)]
    pub fn progress(&mut self, sinks: &mut Sinks) -> bool {
        let worked = self.weft.progress();
        self.drain(sinks);
        worked
    }

    /// Reports one completion. The entry of a plain receive is returned, and not queued.
    #[inline(always)]
    pub fn hand_over(&mut self, sinks: &mut Sinks, done: Completion) -> Option<Entry> {
        let entry = self.complete(sinks, done)?;
        self.count(sinks, entry.body.flags, false);
        if_wanted(entry)
    }

    #[inline(always)]
    fn drain(&mut self, sinks: &mut Sinks) {
        /// Standing receives post themselves again, so a flood could keep one call going.
        const MOST: usize = 1024;
        for _ in 0..MOST {
            let Some(next) = self.weft.completed() else { break };
            self.complete(sinks, next).inspect(|entry| self.succeed(sinks, *entry));
        }
    }

    /// Taken apart at once, so that the usual case never has the completion in memory. That case, a
    /// plain receive, is left to the caller to report.
    #[inline(always)]
    fn complete(&mut self, sinks: &mut Sinks, done: Completion) -> Option<Entry> {
        let Completion { context, memory, envelope, result, .. } = done;
        let key = context as usize;
        if let (Kind::Receive, Ok(())) = (self.operations[key].kind, &result) {
            let report = self.operations.remove(key);
            // It is raw memory unless it is vectored, and this spares the usual case a call.
            if matches!(memory, Memory::Raw(_)) {
                std::mem::forget(memory);
            }
            return Some(self.arrival(report, &envelope));
        }
        self.complete_other(sinks, key, Done { envelope, room: memory.len(), result });
        None
    }

    #[inline(never)]
    fn complete_other(&mut self, sinks: &mut Sinks, key: usize, done: Done) {
        let Operation { report, kind, .. } = self.operations[key];
        if !matches!(kind, Kind::Transmit { .. }) {
            self.operations.remove(key);
        }
        match kind {
            Kind::Transmit { .. } => self.transmitted(sinks, key, done.result),
            Kind::Receive => self.received(sinks, report, 0, done),
            Kind::Multi => self.filled(sinks, report, done),
            Kind::Notice => self.noticed(sinks, report, done),
            Kind::Fetch { whole, into, narrow } => {
                // SAFETY: the application lends the result buffer until the whole has completed.
                done.envelope.data.filter(|_| done.result.is_ok()).inspect(|old| unsafe {
                    if narrow {
                        into.cast::<u32>().write_unaligned(*old as u32);
                    } else {
                        into.cast::<u64>().write_unaligned(*old);
                    }
                });
                self.transmitted(sinks, whole, done.result);
            }
        }
    }

    fn transmitted(&mut self, sinks: &mut Sinks, key: usize, result: weft::Result<()>) {
        let Kind::Transmit { parts, copied } = &mut self.operations[key].kind else {
            unreachable!("only a transmit has parts")
        };
        if let Err(error) = result {
            self.errors.entry(key).or_insert(error);
        }
        *parts -= 1;
        if *parts > 0 {
            return;
        }
        self.backlog.release(*copied);
        let Report { context, flags } = self.operations.remove(key);
        match (!self.errors.is_empty()).then(|| self.errors.remove(&key)).flatten() {
            None => self.succeed(sinks, Entry::new(context, flags)),
            Some(error) => self.fail(sinks, Entry::new(context, flags), error.into()),
        }
    }

    /// The entry that describes a message.
    #[inline(always)]
    pub(super) fn arrival(&self, report: Report, envelope: &Envelope) -> Entry {
        let body = fi_cq_tagged_entry {
            op_context: report.context,
            flags: report.flags | envelope.data.map_or(0, |_| FI_REMOTE_CQ_DATA),
            len: envelope.len,
            buf: 0,
            data: envelope.data.unwrap_or(0),
            tag: if report.flags & FI_TAGGED != 0 { envelope.tag } else { 0 },
        };
        let known = self.caps & FI_SOURCE != 0;
        Entry {
            body,
            source: if known { self.peers.addr_of(envelope.peer) } else { FI_ADDR_NOTAVAIL },
        }
    }

    pub(super) fn received(&self, sinks: &mut Sinks, report: Report, at: usize, done: Done) {
        let mut entry = self.arrival(report, &done.envelope);
        entry.body.buf = at;
        match done.result {
            Ok(()) => self.succeed(sinks, entry),
            Err(error) if error.kind() == ErrorKind::Truncated => {
                entry.body.len = done.room;
                let overflow = done.envelope.len - done.room;
                self.fail(sinks, entry, Failure { overflow, ..error.into() });
            }
            Err(error) => self.fail(sinks, Entry::new(report.context, report.flags), error.into()),
        }
    }

    #[inline(always)]
    pub(super) fn succeed(&self, sinks: &mut Sinks, entry: Entry) {
        self.count(sinks, entry.body.flags, false);
        self.announce(sinks, entry);
    }

    #[cold]
    pub(super) fn fail(&self, sinks: &mut Sinks, entry: Entry, failure: Failure) {
        self.count(sinks, entry.body.flags, true);
        self.announce_failure(sinks, entry, failure);
    }

    #[inline(always)]
    fn count(&self, sinks: &mut Sinks, flags: u64, failed: bool) {
        // The flags of a counted operation have exactly one of the four `COUNTED` bits.
        let place = (flags / FI_READ).trailing_zeros() as usize;
        if let Some(Some(counter)) = self.counters.get(place) {
            sinks.counters[*counter].update(failed, |count| count.wrapping_add(1));
        }
    }

    #[inline(always)]
    fn queue<'a>(&self, sinks: &'a mut Sinks, flags: u64) -> &'a mut Queue {
        let side = if flags & (FI_RECV | FI_REMOTE_WRITE) != 0 { self.rx } else { self.tx };
        &mut sinks.queues[side.queue.expect("enabling checked that there is a queue")]
    }

    /// Queues the entry of a success, if one is wanted.
    #[inline(always)]
    pub(super) fn announce(&self, sinks: &mut Sinks, entry: Entry) {
        if let Some(entry) = if_wanted(entry) {
            self.queue(sinks, entry.body.flags).push(entry);
        }
    }

    pub(super) fn announce_failure(&self, sinks: &mut Sinks, mut entry: Entry, failure: Failure) {
        entry.body.flags &= !FI_COMPLETION;
        if entry.body.op_context == 0 {
            entry.body.op_context = self.context;
        }
        self.queue(sinks, entry.body.flags).fail(entry, failure);
    }
}
