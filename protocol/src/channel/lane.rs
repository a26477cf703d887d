//! A channel on a lane of its provider.

use weft_core::{Access, Error, ErrorKind, Posted};

use crate::{Engine, OpId, flight::Flight, outbox::Halt, transfer::front};

use super::{Channel, ChannelId, Queue};

impl Engine {
    pub(super) fn drop_lane(&mut self, p: usize, serial: u64) {
        if let Some((rail, conn, _)) = self.channel(p, serial).lane.take() {
            self.hang_up(rail, conn);
        }
    }

    /// Posts what waits to the lane. False if the lane must be halted.
    pub(super) fn feed_lane(&mut self, p: usize, serial: u64) -> bool {
        let Channel { lane: Some((index, conn, _)), largest, .. } = *self.channel(p, serial) else {
            return true;
        };
        for receive in [true, false] {
            loop {
                let queue = self.channel(p, serial).queue(receive);
                let Some(&id) = queue.ops.get(queue.posted) else { break };
                let (rail, op, token) =
                    (&mut self.rails[index], &mut self.ops[id], self.flights.token());
                let range = front(op.memory.range_at(0), largest);
                let whole = range.len() == op.memory.len().min(largest);
                let access = if receive { Access::LOCAL_WRITE } else { Access::empty() };
                // SAFETY: the operation and its lease last until the flight lands or the lane closes.
                let posted =
                    rail.span(index, op, range, access).ok().filter(|_| whole).map(|span| unsafe {
                        if receive {
                            rail.endpoint().receive(conn, span, token)
                        } else {
                            rail.endpoint().gather(conn, &[], span, token)
                        }
                    });
                let channel = self.channel(p, serial);
                match posted {
                    Some(Ok(Posted::Full)) => {
                        self.peers[p].channels.stalled.push(serial);
                        self.requeue(p, Halt::Full);
                        break;
                    }
                    Some(Ok(posted)) if !receive || posted == Posted::Pending => {
                        channel.queue(receive).posted += 1;
                        if posted == Posted::Pending {
                            channel.flying += 1;
                            self.flights.push(index, conn, Flight::Lane { op: id, receive });
                        } else if channel.sends.posted == 1 {
                            self.land(p, serial, id, false, 0);
                        } else {
                            // It overtook the notice of an earlier one. The peer's count settles both.
                            channel.lane_broken = true;
                            return false;
                        }
                    }
                    _ => {
                        channel.lane_broken = true;
                        return false;
                    }
                }
            }
        }
        self.rails[index].endpoint().flush();
        true
    }

    pub(crate) fn retry_lanes(&mut self, p: usize) {
        let mut stalled = std::mem::take(&mut self.peers[p].channels.stalled);
        stalled.sort_unstable();
        stalled.dedup();
        stalled.into_iter().for_each(|serial| self.step_channel(p, serial));
    }

    pub(crate) fn on_lane_done(
        &mut self,
        id: ChannelId,
        op: OpId,
        receive: bool,
        len: Option<usize>,
    ) {
        let p = id.peer.index();
        self.channel(p, id.serial).flying -= 1;
        match len {
            Some(len) => self.land(p, id.serial, op, receive, len),
            None => self.channel(p, id.serial).lane_broken = true,
        }
        self.step_channel(p, id.serial);
    }

    /// Completes the oldest operation of one direction of a lane.
    fn land(&mut self, p: usize, serial: u64, op: OpId, receive: bool, len: usize) {
        let queue = self.channel(p, serial).queue(receive);
        if queue.ops.front() != Some(&op) {
            return;
        }
        queue.ops.pop_front();
        (queue.posted, queue.landed) = (queue.posted.saturating_sub(1), queue.landed + 1);
        self.counters.lane_messages += 1;
        if receive {
            self.ops[op].envelope.len = len;
        }
        self.finish(op);
    }

    pub(crate) fn break_lane(&mut self, id: ChannelId) {
        self.channel(id.peer.index(), id.serial).lane_broken = true;
        self.step_channel(id.peer.index(), id.serial);
    }

    pub(crate) fn break_lanes(&mut self, p: usize) {
        let lanes =
            self.peers[p].channels.open.values_mut().filter(|channel| channel.lane.is_some());
        if lanes.map(|channel| channel.lane_broken = true).count() > 0 {
            self.step_channels(p);
        }
    }

    /// Completes the sends that the peer says had landed. False while its count is unknown.
    pub(super) fn settle_lane(&mut self, p: usize, serial: u64) -> bool {
        let Some(count) = self.channel(p, serial).their_count else { return false };
        while let Queue { ops, posted: 1.., landed } = &self.channel(p, serial).sends
            && let Some(&op) = ops.front().filter(|_| *landed < count)
        {
            self.land(p, serial, op, false, 0);
        }
        let channel = self.channel(p, serial);
        (channel.sends.posted, channel.receives.posted) = (0, 0);
        // A device may acknowledge a message and fail before it reports it. That send is over, so
        // nothing is left to repeat, and going on would hide the gap.
        if channel.sends.landed > count {
            let why = format!(
                "the peer's device failed and lost a message of channel {}; open it again",
                channel.number
            );
            channel.ending.get_or_insert(Error::new(ErrorKind::Io, why));
        }
        true
    }
}
