//! Turns Weft's completions into queue entries and counts.

use weft::{Completion, Envelope, Error, ErrorKind};

use super::{Kind, Port, Report};
use crate::{
    abi::*,
    call,
    cq::{Entry, Failure, Queue},
    domain::Sinks,
};

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { code: call::code(&error), overflow: 0, cause: Some(error) }
    }
}

impl Port {
    /// Makes progress once, and returns whether there was any to make.
    #[inline]
    pub fn progress(&mut self, sinks: &mut Sinks) -> bool {
        /// Standing receives post themselves again, so a flood could keep one call going.
        const MOST: usize = 1024;
        self.polls = self.polls.wrapping_add(1);
        if self.polls == 0 {
            self.skip_events();
        }
        let worked = self.weft.progress();
        for _ in 0..MOST {
            let Some(next) = self.weft.completed() else { break };
            self.complete(sinks, next);
        }
        worked
    }

    /// libfabric has no peer events: a peer's death shows in the operations that involve it.
    #[cold]
    pub fn skip_events(&mut self) {
        while self.weft.next_event().is_some() {}
    }

    #[inline(always)]
    fn complete(&mut self, sinks: &mut Sinks, done: Completion) {
        let key = done.context as usize;
        if let Kind::Transmit { .. } = self.operations[key].kind {
            return self.transmitted(sinks, key, done.result);
        }
        let operation = self.operations.remove(key);
        match operation.kind {
            Kind::Receive => self.received(sinks, operation.report, 0, done),
            Kind::Multi => self.filled(sinks, operation.report, done),
            Kind::Notice => self.noticed(sinks, operation.report, done),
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
            Kind::Transmit { .. } => unreachable!("handled above"),
        }
    }

    fn transmitted(&mut self, sinks: &mut Sinks, key: usize, result: weft::Result<()>) {
        let operation = &mut self.operations[key];
        let Kind::Transmit { parts, copied, error } = &mut operation.kind else {
            unreachable!("only a transmit has parts")
        };
        if error.is_none() {
            *error = result.err();
        }
        *parts -= 1;
        if *parts > 0 {
            return;
        }
        self.backlog.release(*copied);
        let entry = Entry::new(operation.report.context, operation.report.flags);
        let error = error.take();
        self.operations.remove(key);
        match error {
            None => self.succeed(sinks, entry),
            Some(error) => self.fail(sinks, entry, error.into()),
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

    #[inline(always)]
    pub(super) fn received(&self, sinks: &mut Sinks, report: Report, at: usize, done: Completion) {
        let mut entry = self.arrival(report, &done.envelope);
        entry.body.buf = at;
        match done.result {
            Ok(()) => self.succeed(sinks, entry),
            Err(error) if error.kind() == ErrorKind::Truncated => {
                entry.body.len = done.memory.len();
                let overflow = done.envelope.len - done.memory.len();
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
    pub(super) fn announce(&self, sinks: &mut Sinks, mut entry: Entry) {
        if entry.body.flags & FI_COMPLETION != 0 {
            entry.body.flags &= !FI_COMPLETION;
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
