//! Bulk work for one peer, done a piece at a time so that small frames can pass between the pieces.

use std::{ops::Range, ptr::NonNull};

use bytes::Bytes;
use weft_core::{Access, Capabilities, Posted, Result};

use crate::{
    Engine, OpId,
    flight::Flight,
    outbox::{Body, Halt},
    wire::{Exported, Frame, MAX_BODY, Piece},
};

/// The most bytes that one peer's bulk work copies in one poll.
pub(crate) const SHARE: usize = 2 << 20;

/// Those with an `op` pin it.
pub(crate) enum Job {
    /// Streams a range of a send as `Data` frames.
    Push {
        op: OpId,
        receive: OpId,
        range: Range<usize>,
    },
    Write {
        op: OpId,
        receive: OpId,
        range: Range<usize>,
        target: Exported,
    },
    Read {
        op: OpId,
        send: OpId,
        range: Range<usize>,
        source: Exported,
    },
    /// Answers a `Get`.
    Serve {
        piece: Piece,
        len: usize,
        local: usize,
    },
    /// A frame that must follow the jobs before it.
    Say(Box<Frame>, Bytes),
}

impl Job {
    fn op(&self) -> Option<OpId> {
        if let Self::Push { op, .. } | Self::Write { op, .. } | Self::Read { op, .. } = self {
            Some(*op)
        } else {
            None
        }
    }

    /// Splits off the first `most` bytes of a read or write, and returns the rest if there is any.
    fn split(&mut self, most: usize) -> Option<Self> {
        let rest = |range: &mut Range<usize>| {
            let cut = range.start + most.min(range.len());
            Some(cut..std::mem::replace(&mut range.end, cut)).filter(|rest| !rest.is_empty())
        };
        Some(match self {
            Self::Write { op, receive, range, target } => {
                Self::Write { op: *op, receive: *receive, range: rest(range)?, target: *target }
            }
            Self::Read { op, send, range, source } => {
                Self::Read { op: *op, send: *send, range: rest(range)?, source: *source }
            }
            _ => return None,
        })
    }
}

/// The first `len` bytes of `range`.
pub(crate) fn front(range: NonNull<[u8]>, len: usize) -> NonNull<[u8]> {
    NonNull::slice_from_raw_parts(range.cast(), len.min(range.len()))
}

impl Engine {
    pub(crate) fn add_job(&mut self, p: usize, job: Job) {
        job.op().inspect(|op| self.ops[*op].pins += 1);
        self.peers[p].jobs.push_back(job);
        self.stir(p);
    }

    /// The most bytes in one frame of bulk data. Where packets are copied, frames are short enough
    /// for small messages not to wait long behind one.
    pub(crate) fn chunk(&self, p: usize) -> usize {
        let rail = &self.rails[self.peers[p].rail];
        if rail.has(Capabilities::GATHER | Capabilities::PIECES) { MAX_BODY } else { MAX_BODY / 4 }
    }

    /// Part of an operation's memory as a frame's body: copied if the whole is small, else held.
    pub(crate) fn body_of(&self, p: usize, op: OpId, range: NonNull<[u8]>) -> Body {
        let small = self.ops[op].memory.len()
            <= self.rails[self.peers[p].rail].offered.policies.eager_limit;
        if small { Body::Lent(op, range) } else { Body::Held(op, range) }
    }

    pub(crate) fn run_jobs(&mut self, p: usize) -> Halt {
        let mut share = SHARE;
        while let Some(job) = self.peers[p].jobs.front() {
            let framed = !matches!(job, Job::Read { .. } | Job::Write { .. });
            if framed && !self.peers[p].outbox.is_clear() {
                // Whatever clears the outbox pumps this peer again.
                return Halt::Idle;
            }
            if share == 0 {
                return Halt::Yield;
            }
            let Some(job) = self.peers[p].jobs.pop_front() else { break };
            let len = match job {
                Job::Push { op, receive, range } => self.push(p, op, receive, range),
                Job::Serve { piece, len, local } => self.serve(p, piece, len, local),
                Job::Say(frame, body) => {
                    self.tell_with(p, *frame, body);
                    0
                }
                job => match self.transfer(p, job) {
                    Some(len) => len,
                    None => return Halt::Full,
                },
            };
            share = share.saturating_sub(len + 256);
        }
        Halt::Idle
    }

    fn push(&mut self, p: usize, id: OpId, receive: OpId, range: Range<usize>) -> usize {
        let most = range.len().min(self.chunk(p));
        let op = &mut self.ops[id];
        let (bytes, total) = (front(op.memory.range_at(range.start), most), op.envelope.len);
        let rest = range.start + bytes.len()..range.end;
        self.enqueue_last(
            p,
            &Frame::Data { op: receive, offset: range.start, total },
            self.body_of(p, id, bytes),
            rest.is_empty().then_some(id),
        );
        if rest.is_empty() {
            self.unpin(id);
        } else {
            self.peers[p].jobs.push_front(Job::Push { op: id, receive, range: rest });
        }
        bytes.len()
    }

    /// Posts the next piece of a read or write. Returns how much this core copied, or `None` if it must wait.
    fn transfer(&mut self, p: usize, mut job: Job) -> Option<usize> {
        let path = self.peers[p].path?;
        if let Job::Read { source: remote, .. } | Job::Write { target: remote, .. } = &job
            && remote.generation != path.generation
        {
            // Whole, because this path's provider may have no transfers to split it into.
            self.fall_back(p, job);
            return Some(0);
        }
        let rail = &self.rails[path.rail];
        let most = rail.info.limits.transfer.min(if rail.has(Capabilities::CPU_COPY) {
            SHARE
        } else {
            usize::MAX
        });
        if let Some(rest) = job.split(most.max(1)) {
            rest.op().inspect(|op| self.ops[*op].pins += 1);
            self.peers[p].jobs.push_front(rest);
        }
        let (id, range, remote, reads) = match &job {
            Job::Read { op, range, source, .. } => (*op, range.clone(), *source, true),
            Job::Write { op, range, target, .. } => (*op, range.clone(), *target, false),
            _ => return Some(0),
        };
        let local = front(self.ops[id].memory.range_at(range.start), range.len());
        let usable = local.len() == range.len();
        match usable
            .then(|| self.post_transfer(p, id, local, remote.span.at(range.start as u64), reads))
        {
            Some(Ok(Posted::Full)) => {
                self.peers[p].jobs.push_front(job);
                return None;
            }
            Some(Ok(Posted::Pending)) => {
                self.flights.push(path.rail, path.conn, Flight::Transfer(job))
            }
            Some(Ok(Posted::Done)) => {
                self.transferred(p, job);
                return Some(range.len());
            }
            Some(Err(_)) | None => self.fall_back(p, job),
        }
        Some(0)
    }

    /// Has the provider read or write `local`, which lies in the contiguous memory of `id`.
    /// If it is pending, the caller pushes a flight that keeps `id` from completing.
    pub(crate) fn post_transfer(
        &mut self,
        p: usize,
        id: OpId,
        local: NonNull<[u8]>,
        remote: weft_core::RemoteSpan,
        reads: bool,
    ) -> Result<Posted> {
        let path = self.peers[p].path.expect("transfers run on an open path");
        let (rail, token) = (&mut self.rails[path.rail], self.flights.token());
        let access = if reads { Access::LOCAL_WRITE } else { Access::empty() };
        let span = rail.span(path.rail, &mut self.ops[id], local, access)?;
        // SAFETY: the operation and its lease last until the flight lands or the connection closes,
        // and the remote range is within what the peer exported for this generation of the path.
        let posted = unsafe {
            if reads {
                rail.endpoint().read(path.conn, span, remote, token)
            } else {
                rail.endpoint().write(path.conn, span, remote, token)
            }
        }?;
        if posted != Posted::Full {
            *if reads {
                &mut self.counters.bytes_read
            } else {
                &mut self.counters.bytes_written
            } += local.len() as u64;
        }
        Ok(posted)
    }

    pub(crate) fn transferred(&mut self, p: usize, job: Job) {
        match &job {
            Job::Read { op, range, .. } => self.moved(p, *op, range.len()),
            Job::Write { op, receive, range, .. } => {
                // The receiver has the bytes only once it knows that.
                let wrote = Frame::Wrote { receive: *receive, len: range.len() };
                self.counters.control_frames += 1;
                self.enqueue_last(p, &wrote, Body::default(), Some(*op));
            }
            _ => {}
        }
        job.op().inspect(|op| self.unpin(*op));
    }

    /// Moves by packets what could not be read or written.
    pub(crate) fn fall_back(&mut self, p: usize, job: Job) {
        let pinned = job.op();
        match job {
            Job::Read { op, send, range: Range { start, end }, .. } => {
                self.tell(
                    p,
                    Frame::Clear { send, receive: op, start, end, target: None, last: false },
                );
            }
            Job::Write { op, receive, range, .. } => {
                self.add_job(p, Job::Push { op, receive, range })
            }
            _ => {}
        }
        pinned.inspect(|op| self.unpin(*op));
    }
}
