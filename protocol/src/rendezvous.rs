//! Moving a message that was announced, once its receive is known.
//!
//! The receiver splits the message in two. It reads the front itself, and clears the sender to
//! write or stream the back. Read, write, pipeline and both-at-once are the four ways to split.

use std::ops::Range;

use weft_core::{Access, Capabilities};

use crate::{
    Engine, OpId, Rendezvous,
    cancel::cancelled,
    engine::{Checked, Violation},
    inbox::Target,
    op::{Receiving, State, Taker},
    transfer::Job,
    wire::{Exported, Frame},
};

const PAGE: usize = 4096;

impl Engine {
    /// Starts to move the announced message `send` into the receive `id`. Its first `early` bytes
    /// are on their way already, which they never are from a `source`.
    pub(crate) fn begin_rendezvous(
        &mut self,
        p: usize,
        id: OpId,
        send: OpId,
        source: Option<Exported>,
        early: usize,
    ) {
        let op = &self.ops[id];
        let (want, borrowed) = (op.envelope.len.min(op.memory.len()), op.borrowed);
        let contiguous = op.memory.as_slice().is_some();
        let rail = &self.rails[self.peers[p].rail];
        let (policies, copies) = (rail.offered.policies, rail.has(Capabilities::CPU_COPY));
        let auto = policies.rendezvous == Rendezvous::Auto;

        let source = source.filter(|_| want > 0 && contiguous && rail.has(Capabilities::READ));
        let source = source
            .filter(|_| !matches!(policies.rendezvous, Rendezvous::Write | Rendezvous::Pipeline));
        let writes = match policies.rendezvous {
            Rendezvous::Write | Rendezvous::Both => true,
            // Half a copy must be worth the two frames that sharing it costs.
            Rendezvous::Auto if copies => source.is_none() || want >= 4 * policies.mapped_limit,
            Rendezvous::Auto => source.is_none() && !rail.has(Capabilities::READ),
            Rendezvous::Read | Rendezvous::Pipeline => false,
        };
        let safe = !borrowed || rail.has(Capabilities::FENCE) && !self.peers[p].unfenced;
        let target = (writes && safe && want > early && rail.has(Capabilities::WRITE))
            .then(|| self.export(p, id, Access::LOCAL_WRITE | Access::REMOTE_WRITE))
            .flatten()
            .filter(|target| target.span.mapped || !(auto && copies));
        let split = match (source, target) {
            (Some(_), Some(_)) => (want / 2).next_multiple_of(PAGE).min(want),
            (Some(_), None) => want,
            (None, _) => early.min(want),
        };

        let op = &mut self.ops[id];
        op.exposed = target.is_some() && split < want;
        op.state = State::Receiving(Receiving { want, moved: 0, release: source.map(|_| send) });
        if split < want || source.is_none() {
            self.tell(
                p,
                Frame::Clear {
                    send,
                    receive: id,
                    start: split,
                    end: want,
                    target,
                    last: source.is_none(),
                },
            );
        }
        // Nothing would wait for an empty read, so it could fail after the send is over.
        if let Some(source) = source.filter(|_| split > 0) {
            self.add_job(p, Job::Read { op: id, send, range: 0..split, source });
        }
        self.moved(p, id, 0);
    }

    pub(crate) fn on_clear(
        &mut self,
        p: usize,
        send: OpId,
        receive: OpId,
        range: Range<usize>,
        target: Option<Exported>,
        last: bool,
    ) -> Checked {
        self.check_announced(p, send)?;
        if range.start > range.end || range.end > self.ops[send].envelope.len {
            return Err(Violation("asked for bytes beyond a message"));
        }
        match target {
            _ if range.is_empty() => {}
            Some(target) => self.add_job(p, Job::Write { op: send, receive, range, target }),
            None => self.add_job(p, Job::Push { op: send, receive, range }),
        }
        if last {
            self.finish(send);
        }
        Ok(())
    }

    /// The receiver has finished with an announced send, or has `withdrawn` it.
    pub(crate) fn on_verdict(&mut self, p: usize, send: OpId, withdrawn: bool) -> Checked {
        self.check_announced(p, send)?;
        if withdrawn {
            self.fail(send, cancelled());
        } else {
            self.finish(send);
        }
        Ok(())
    }

    fn check_announced(&self, p: usize, send: OpId) -> Checked {
        let op = self.ops.get(send).filter(|op| op.envelope.peer == self.peers[p].id);
        op.filter(|op| matches!(op.state, State::Announced))
            .map(drop)
            .ok_or(Violation("named an unknown send"))
    }

    /// Finds the memory for a `Data` frame.
    pub(crate) fn on_data(
        &mut self,
        p: usize,
        id: OpId,
        offset: usize,
        len: usize,
        total: usize,
    ) -> Result<Target, Violation> {
        let peer = self.peers[p].id;
        // A channel's receive may have been closed while its message was on the way.
        let Some(op) = self.ops.get_mut(id).filter(|op| op.envelope.peer == peer && !op.is_over())
        else {
            return Ok(Target::Nowhere);
        };
        if matches!(op.state, State::Ready) && total <= op.memory.len() {
            op.envelope.len = total;
            op.state = State::Receiving(Receiving { want: total, moved: 0, release: None });
        }
        let reads = op.request().is_some_and(|request| request.reads());
        let room = match op.state {
            State::Receiving(receiving) => Some(receiving.want),
            State::Remote if reads => Some(op.memory.len()),
            _ => None,
        };
        if room.is_none_or(|room| offset + len > room) {
            return Err(Violation("sent bytes that nothing asked for"));
        }
        op.pins += 1;
        Ok(Target::Op(id, offset))
    }

    pub(crate) fn on_wrote(&mut self, p: usize, receive: OpId, len: usize) -> Checked {
        let op =
            self.ops.get(receive).filter(|op| op.envelope.peer == self.peers[p].id && op.exposed);
        op.ok_or(Violation("wrote to an unknown receive"))?;
        self.moved(p, receive, len);
        Ok(())
    }

    /// Counts `len` more bytes of a receive, and completes it if they were the last.
    pub(crate) fn moved(&mut self, p: usize, id: OpId, len: usize) {
        let op = &mut self.ops[id];
        let State::Receiving(receiving) = &mut op.state else { return };
        receiving.moved = receiving.moved.saturating_add(len);
        if receiving.moved < receiving.want {
            return;
        }
        let (release, absorbed) = (receiving.release, op.taker != Taker::Queue && !op.borrowed);
        op.exposed = false;
        if let Some(send) = release {
            self.tell(p, Frame::Finish { send });
        }
        if absorbed {
            self.news = true;
            self.finish(id);
        } else {
            self.deliver(id);
        }
    }
}
