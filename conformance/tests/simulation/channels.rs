//! Channels. The model is that the nth receive of one side gets the nth send of the other.

use weft_core::{Error, ErrorKind};
use weft_protocol::{ChannelId, Completion};

use crate::{
    memory::{check_received, payload},
    world::{End, Purpose, World},
};

#[derive(Default)]
struct Side {
    id: Option<ChannelId>,
    closed: bool,
    /// The length of each send.
    sends: Vec<usize>,
    receives: usize,
    sent: usize,
    received: usize,
    /// The turn after the last receive that succeeded.
    reached: usize,
}

/// Numbers repeat, once both sides have closed the last channel that had theirs.
pub struct Channel {
    number: u64,
    ends: [usize; 2],
    largest: usize,
    sides: [Side; 2],
}

impl Channel {
    fn is_closing(&self) -> bool {
        self.sides.iter().any(|side| side.closed)
    }
}

impl World {
    /// Opens, uses or closes one of the channels of `end`.
    pub fn use_channel(&mut self, end: usize) {
        let End { node, peer, other, .. } = self.ends[end];
        if end == other {
            return;
        }
        let number = u64::from(self.rng.u32(..5) == 0);
        let open = |it: &Channel| {
            it.number == number && it.ends.contains(&end) && !it.sides.iter().all(|it| it.closed)
        };
        let at = self.channels.iter().position(open).unwrap_or_else(|| {
            let largest = self.length(self.plan.largest);
            self.channels.push(Channel {
                number,
                ends: [end, other],
                largest,
                sides: Default::default(),
            });
            self.channels.len() - 1
        });
        let Channel { ends, largest, .. } = self.channels[at];
        let side = usize::from(ends[0] != end);
        let Some(id) = self.channels[at].sides[side].id else {
            note!(self, "node {node} opens channel {at}, number {number}, on end {end}");
            match self.engine(node).open_channel(peer, number, largest) {
                Ok(id) => self.channels[at].sides[side].id = Some(id),
                Err(error) => self.check_lost(end, &error),
            }
            return;
        };
        // Until both have opened it, a close could leave the other's open to pair with the next one.
        let paired = self.engine(node).is_lane(id) != Ok(None);
        if paired && (self.channels[at].is_closing() && self.rng.bool() || self.rng.u32(..25) == 0)
        {
            self.close_channel(at, side);
        } else if self.rng.bool() {
            let len = self.length(largest);
            let sends = &mut self.channels[at].sides[side].sends;
            sends.push(len);
            let bytes = payload(at + side + 2 * sends.len(), len);
            let memory = self.readable(node, bytes);
            self.post(node, Some(end), Purpose::ChannelSend(at), |engine, ticket| {
                engine.post_channel_send(id, memory, ticket)
            });
        } else {
            let receives = &mut self.channels[at].sides[side].receives;
            *receives += 1;
            let purpose = Purpose::ChannelReceive { channel: at, side, turn: *receives };
            let memory = self.writable(node, &vec![0; largest + at % 2]);
            self.post(node, Some(end), purpose, |engine, ticket| {
                engine.post_channel_recv(id, memory, ticket)
            });
        }
    }

    pub fn close_channel(&mut self, at: usize, side: usize) {
        let node = self.ends[self.channels[at].ends[side]].node;
        if let Some(id) = self.channels[at].sides[side].id.filter(|_| self.is_alive(node)) {
            note!(self, "node {node} closes channel {at}");
            self.channels[at].sides[side].closed = true;
            self.engine(node).close_channel(id);
            self.reap(node);
        }
    }

    fn check_channel_failure(&self, at: usize, end: usize, error: &Error) {
        if error.kind() != ErrorKind::Closed || !self.channels[at].is_closing() {
            self.check_lost(end, error);
        }
    }

    pub fn on_channel_sent(&mut self, at: usize, end: usize, done: Completion) {
        let side = usize::from(self.channels[at].ends[0] != end);
        match &done.result {
            Ok(()) => self.channels[at].sides[side].sent += 1,
            Err(error) => self.check_channel_failure(at, end, error),
        }
        self.retire(done.memory);
    }

    pub fn on_channel_received(&mut self, at: usize, side: usize, turn: usize, done: Completion) {
        let Channel { sides, ends, .. } = &mut self.channels[at];
        match &done.result {
            Ok(()) => {
                let len = sides[1 - side].sends[turn - 1];
                assert_eq!(done.envelope.len, len);
                check_received(&done.memory, payload(at + 1 - side + 2 * turn, len));
                sides[side].received += 1;
                sides[side].reached = sides[side].reached.max(turn);
            }
            Err(error) => {
                let end = ends[side];
                self.check_channel_failure(at, end, error);
            }
        }
        self.retire(done.memory);
    }

    /// With all nodes at rest: each send that had a receive has arrived, and none after a gap.
    pub fn check_channels(&self) {
        for (at, channel) in self.channels.iter().enumerate() {
            for [from, to] in [[0, 1], [1, 0]].map(|pair| pair.map(|side| &channel.sides[side])) {
                let alive = channel.ends.iter().all(|end| self.is_alive(self.ends[*end].node));
                assert!(to.received == to.reached || !alive, "channel {at} has a gap");
                if self.is_healthy(channel.ends[0]) && !channel.is_closing() {
                    let due = from.sends.len().min(to.receives);
                    assert_eq!((from.sent, to.received), (due, due), "channel {at} is stuck");
                }
            }
        }
    }
}
