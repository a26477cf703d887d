//! `FI_MULTI_RECV`: one receive at a time is posted into the rest of the first buffer. Untagged
//! receives that were posted after that buffer wait their turn here.

use std::collections::VecDeque;

use weft::{ErrorKind, Memory, Selector};

use super::{Kind, Port, Report, complete::Done};
use crate::{
    abi::*,
    cq::{Entry, Failure},
    domain::Sinks,
};

pub struct Line {
    /// `FI_OPT_MIN_MULTI_RECV`.
    pub minimum: usize,
    /// Whether the first buffer is to be released whatever becomes of its receive.
    pub cancelled: bool,
    first: Option<Buffer>,
    waiting: VecDeque<(Report, Waiting)>,
}

#[derive(Clone, Copy)]
struct Buffer {
    rest: iovec,
    /// A later change of the option does not affect a posted buffer.
    minimum: usize,
}

enum Waiting {
    Many(Buffer),
    One(Selector, Memory),
}

impl Default for Line {
    fn default() -> Self {
        Self { minimum: 64, cancelled: false, first: None, waiting: VecDeque::new() }
    }
}

impl Line {
    pub fn is_busy(&self) -> bool {
        self.first.is_some()
    }

    pub(super) fn hold(&mut self, report: Report, selector: Selector, memory: Memory) {
        self.waiting.push_back((report, Waiting::One(selector, memory)));
    }
}

impl Port {
    pub(super) fn receive_many(&mut self, report: Report, rest: iovec) {
        let buffer = Buffer { rest, minimum: self.multi.minimum };
        self.multi.waiting.push_back((report, Waiting::Many(buffer)));
        self.advance();
    }

    fn advance(&mut self) {
        while !self.multi.is_busy()
            && let Some((report, waiting)) = self.multi.waiting.pop_front()
        {
            match waiting {
                Waiting::Many(buffer) => self.fill(report, buffer),
                Waiting::One(selector, memory) => self
                    .post(report, Kind::Receive, |weft, key| weft.post_recv(selector, memory, key)),
            }
        }
    }

    fn fill(&mut self, report: Report, buffer: Buffer) {
        // SAFETY: the application lends the buffer until we report its release.
        let memory = unsafe { Memory::from_raw_mut(buffer.rest.iov_base, buffer.rest.iov_len) };
        self.multi.first = Some(buffer);
        self.post(report, Kind::Multi, |weft, key| weft.post_recv(Selector::UNTAGGED, memory, key));
    }

    pub(super) fn filled(&mut self, sinks: &mut Sinks, report: Report, done: Done) {
        let Buffer { rest, minimum } = self.multi.first.take().expect("a receive has its buffer");
        let cancelled = std::mem::take(&mut self.multi.cancelled);
        // Messages start on eight-byte boundaries, as their readers cast them to structures.
        let end = rest.iov_base.addr() + done.envelope.len.min(rest.iov_len);
        let used = (end.next_multiple_of(8) - rest.iov_base.addr()).min(rest.iov_len);
        let left =
            iovec { iov_base: rest.iov_base.wrapping_add(used), iov_len: rest.iov_len - used };
        let stopped = done.result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Cancelled);
        let released = stopped || left.iov_len < minimum.max(1);
        let flags = report.flags | if released { FI_MULTI_RECV | FI_COMPLETION } else { 0 };
        self.received(sinks, Report { flags, ..report }, rest.iov_base.addr(), done);
        match (released, cancelled) {
            (true, _) => {}
            (false, true) => self.give_back(sinks, report, FI_MULTI_RECV),
            (false, false) => self.fill(report, Buffer { rest: left, minimum }),
        }
        self.advance();
    }

    pub(super) fn cancel_waiting(&mut self, sinks: &mut Sinks, context: usize) {
        let at = self.multi.waiting.iter().position(|(report, _)| report.context == context);
        if let Some((report, waiting)) = at.and_then(|at| self.multi.waiting.remove(at)) {
            let many = matches!(waiting, Waiting::Many(_));
            self.give_back(sinks, report, if many { FI_MULTI_RECV } else { 0 });
        }
    }

    fn give_back(&self, sinks: &mut Sinks, report: Report, flags: u64) {
        let failure = Failure { code: FI_ECANCELED, overflow: 0, cause: None };
        self.fail(sinks, Entry::new(report.context, report.flags | flags), failure);
    }
}
