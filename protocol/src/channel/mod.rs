//! Channels: exact-match streams outside tag matching, after Koop, Sridhar and Panda's TupleQ.
//!
//! On a lane the user's buffer is the provider's posted receive, and the engine only reaps
//! completions. Without one, the receiver says when a buffer is ready and the sender streams into
//! it. A lane that breaks is halted, the two ends compare counts, and the channel goes on without it.

mod lane;

use std::collections::{BTreeMap, VecDeque};

use weft_core::{Blob, Capabilities, ConnId, Error, ErrorKind, Memory, Result};

use crate::{
    Engine, Envelope, OpId, PeerId, Tag, Ticket,
    engine::{Checked, Violation},
    op::State,
    rail::Use,
    receive::read_only,
    transfer::Job,
    wire::Frame,
};

/// The most channels that are open to one peer.
const MAX_CHANNELS: usize = 4096;
/// The most receives that are posted on one channel, since the sender remembers each.
const MAX_RECEIVES: usize = 1 << 20;

/// An open channel. Ids are never reused within an endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ChannelId {
    peer: PeerId,
    serial: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    /// The peer has yet to join.
    Early,
    /// Waits for the peer's `Open`.
    Unpaired,
    /// Waits for the peer's `Join`.
    Paired,
    Lane,
    /// Waits for the lane's last completions.
    Halting,
    /// Waits for the peer's count.
    Halted,
    Emulated,
    Shut,
}

/// The operations of one direction, oldest first.
#[derive(Default)]
struct Queue {
    ops: VecDeque<OpId>,
    /// How many of them the lane has, or the peer has been told of.
    posted: usize,
    /// How many messages the lane has completed.
    landed: u64,
}

struct Channel {
    number: u64,
    largest: usize,
    mode: Mode,
    sends: Queue,
    receives: Queue,
    /// The peer's posted receives.
    ready: VecDeque<OpId>,
    /// The rail, the connection, and the generation of the path beside it.
    lane: Option<(usize, ConnId, u32)>,
    lane_broken: bool,
    flying: usize,
    their_lane: Option<bool>,
    their_count: Option<u64>,
    /// Why it is closing or closed.
    ending: Option<Error>,
    /// The user has closed it, so nothing need remember why.
    forgotten: bool,
}

impl Channel {
    fn queue(&mut self, receive: bool) -> &mut Queue {
        if receive { &mut self.receives } else { &mut self.sends }
    }
}

struct Invitation {
    theirs: u64,
    largest: usize,
    lane: Option<(u32, Vec<u8>)>,
}

/// One peer's channels.
#[derive(Default)]
pub(crate) struct Channels {
    open: BTreeMap<u64, Channel>,
    /// Ours by number, while the user has them.
    numbers: BTreeMap<u64, u64>,
    /// Ours by the peer's id for them.
    paired: BTreeMap<u64, u64>,
    /// What the peer has opened and this side has not, by number.
    invitations: BTreeMap<u64, Invitation>,
    /// Those whose lanes had no room.
    stalled: Vec<u64>,
}

impl Channels {
    pub fn lanes(&self) -> impl Iterator<Item = (usize, ConnId)> {
        self.open.values().filter_map(|channel| channel.lane).map(|(rail, conn, _)| (rail, conn))
    }
}

fn invalid(why: String) -> Error {
    Error::new(ErrorKind::Invalid, why)
}

impl Engine {
    /// Opens this end of channel `number` to a peer, for messages of up to `largest` bytes each way.
    pub fn open_channel(&mut self, peer: PeerId, number: u64, largest: usize) -> Result<ChannelId> {
        let p = self.admit(peer)?;
        let (serial, channels) = (self.ops.next_serial(), &mut self.peers[p].channels);
        if channels.numbers.contains_key(&number) {
            return Err(invalid(format!("channel {number} to {peer} is already open")));
        }
        if channels.numbers.len() == MAX_CHANNELS {
            let why =
                format!("{MAX_CHANNELS} channels to {peer} are open, which is the most; close one");
            return Err(Error::new(ErrorKind::Exhausted, why));
        }
        channels.numbers.insert(number, serial);
        let channel = Channel {
            number,
            largest: largest.min(isize::MAX as usize),
            mode: Mode::Early,
            sends: Queue::default(),
            receives: Queue::default(),
            ready: VecDeque::new(),
            lane: None,
            lane_broken: false,
            flying: 0,
            their_lane: None,
            their_count: None,
            ending: None,
            forgotten: false,
        };
        channels.open.insert(serial, channel);
        self.step_channel(p, serial);
        self.pump(p);
        Ok(ChannelId { peer, serial })
    }

    fn usable_channel(&mut self, id: ChannelId) -> Result<&mut Channel> {
        let p = self.admit(id.peer)?;
        let channel = self.peers[p].channels.open.get_mut(&id.serial).ok_or_else(closed)?;
        channel.ending.clone().map_or(Ok(channel), Err)
    }

    /// Whether a channel runs on a lane of its own. Unknown until both ends have opened it.
    pub fn is_lane(&mut self, id: ChannelId) -> Result<Option<bool>> {
        let mode = self.usable_channel(id)?.mode;
        Ok((!matches!(mode, Mode::Early | Mode::Unpaired | Mode::Paired))
            .then_some(mode == Mode::Lane))
    }

    /// Closes a channel. Operations whose bytes have not begun to move fail, at both ends.
    pub fn close_channel(&mut self, id: ChannelId) {
        let Some(p) = self.index_of(id.peer) else { return };
        let channels = &mut self.peers[p].channels;
        if let Some(channel) =
            channels.open.get_mut(&id.serial).filter(|channel| !channel.forgotten)
        {
            channel.ending.get_or_insert_with(closed);
            channel.forgotten = true;
            channels.numbers.remove(&channel.number);
            self.step_channel(p, id.serial);
            self.pump(p);
        }
    }

    /// Posts a send on a channel. It waits for the peer's next receive.
    pub fn post_channel_send(&mut self, id: ChannelId, memory: Memory, ticket: Ticket) -> OpId {
        self.post_on_channel(id, memory, ticket, false)
    }

    /// Posts a channel's next receive, which must have room for the largest message.
    pub fn post_channel_recv(&mut self, id: ChannelId, memory: Memory, ticket: Ticket) -> OpId {
        self.post_on_channel(id, memory, ticket, true)
    }

    fn post_on_channel(
        &mut self,
        id: ChannelId,
        memory: Memory,
        ticket: Ticket,
        receive: bool,
    ) -> OpId {
        let (len, writable) = (memory.len(), memory.is_writable());
        if let Some(p) = self.index_of(id.peer).filter(|_| receive) {
            // Only a step forgets the receives that have been filled.
            self.step_channel(p, id.serial);
        }
        let state = if receive { State::Ready } else { State::Waiting };
        let op = self.ops.insert(ticket, memory, Envelope::blank(id.peer), state);
        let queued = self.usable_channel(id).and_then(|channel| {
            let Channel { number, largest, .. } = *channel;
            match receive {
                true if !writable => return Err(read_only()),
                true if len < largest => {
                    return Err(invalid(format!(
                        "a receive on channel {number} needs {largest} bytes, not {len}"
                    )));
                }
                false if len > largest => {
                    return Err(invalid(format!(
                        "channel {number} was opened for at most {largest} bytes, not {len}"
                    )));
                }
                true if channel.receives.ops.len() >= MAX_RECEIVES => {
                    let why = format!("channel {number} has the most receives posted, {MAX_RECEIVES}; wait for one");
                    return Err(Error::new(ErrorKind::Exhausted, why));
                }
                _ => channel.queue(receive).ops.push_back(op),
            }
            Ok(number)
        });
        match queued {
            Ok(number) => {
                let p = id.peer.index();
                self.ops[op].envelope =
                    Envelope::new(id.peer, Tag::new(number), if receive { 0 } else { len });
                if !receive {
                    self.rank(p, op);
                }
                self.step_channel(p, id.serial);
                self.pump(p);
            }
            Err(error) => self.fail(op, error),
        }
        op
    }

    fn channel(&mut self, p: usize, serial: u64) -> &mut Channel {
        self.peers[p].channels.open.get_mut(&serial).expect("the channel is being stepped")
    }

    /// Says `frame` behind the data that is already on its way.
    fn say_in_turn(&mut self, p: usize, frame: Frame, body: Vec<u8>) {
        self.add_job(p, Job::Say(Box::new(frame), body.into()));
    }

    pub(crate) fn step_channels(&mut self, p: usize) {
        let all: Vec<u64> = self.peers[p].channels.open.keys().copied().collect();
        all.into_iter().for_each(|serial| self.step_channel(p, serial));
    }

    /// Takes a channel as far as it can go now.
    fn step_channel(&mut self, p: usize, serial: u64) {
        loop {
            let joined = self.peers[p].has_joined();
            let Some(channel) = self.peers[p].channels.open.get_mut(&serial) else { return };
            let (ending, lane) = (channel.ending.is_some(), channel.lane);
            let halt = ending || channel.lane_broken || channel.their_count.is_some();
            let mode = channel.mode;
            let next = match mode {
                Mode::Lane if halt => {
                    if let Some((rail, conn, _)) = lane {
                        self.rails[rail].endpoint().halt(conn);
                    }
                    self.counters.lanes_halted += u64::from(!ending);
                    Mode::Halting
                }
                Mode::Lane if self.feed_lane(p, serial) => return,
                Mode::Lane => continue,
                Mode::Halting if self.channel(p, serial).flying > 0 => return,
                Mode::Halting => {
                    self.drop_lane(p, serial);
                    let received = self.channel(p, serial).receives.landed;
                    self.say_in_turn(p, Frame::Halted { channel: serial, received }, Vec::new());
                    Mode::Halted
                }
                Mode::Halted if self.settle_lane(p, serial) => Mode::Emulated,
                Mode::Shut => {
                    if self.channel(p, serial).forgotten {
                        self.peers[p].channels.open.remove(&serial);
                    }
                    return;
                }
                _ if ending => self.shut(p, serial),
                Mode::Early if joined => self.announce_channel(p, serial),
                Mode::Unpaired if self.pair(p, serial) => Mode::Paired,
                Mode::Paired => match (self.channel(p, serial).their_lane, lane) {
                    (None, _) => return,
                    (Some(true), Some(_)) => Mode::Lane,
                    (Some(_), _) => {
                        self.drop_lane(p, serial);
                        Mode::Emulated
                    }
                },
                Mode::Emulated => return self.feed_emulation(p, serial),
                Mode::Early | Mode::Unpaired | Mode::Halted => return,
            };
            self.channel(p, serial).mode = next;
            self.news |= matches!(next, Mode::Lane | Mode::Emulated);
        }
    }

    fn announce_channel(&mut self, p: usize, serial: u64) -> Mode {
        let Channel { number, largest, .. } = *self.channel(p, serial);
        let peer = &self.peers[p];
        let purpose = Use::Lane(ChannelId { peer: peer.id, serial });
        let path = peer.path.filter(|path| {
            let rail = &self.rails[path.rail];
            let room = rail.lanes < rail.info.limits.lanes && largest <= rail.info.limits.transfer;
            rail.has(Capabilities::LANES | Capabilities::FENCE) && room
        });
        let offered = path.zip(peer.meeting.route.clone()).and_then(|(path, route)| {
            let (conn, blob) = self.offer(path.rail, &route, purpose).ok()?;
            Some(((path.rail, conn, path.generation), blob.bytes))
        });
        let (lane, blob) = offered.unzip();
        self.channel(p, serial).lane = lane;
        let lane = lane.map(|(.., generation)| generation);
        self.say_in_turn(
            p,
            Frame::Open { channel: serial, number, largest, lane },
            blob.unwrap_or_default(),
        );
        Mode::Unpaired
    }

    /// Pairs a channel with the peer's, if that has been opened.
    fn pair(&mut self, p: usize, serial: u64) -> bool {
        let Channel { number, largest, lane, lane_broken, .. } = *self.channel(p, serial);
        let channels = &mut self.peers[p].channels;
        let Some(invitation) = channels.invitations.remove(&number) else { return false };
        channels.paired.insert(invitation.theirs, serial);
        if invitation.largest != largest {
            let why = format!(
                "channel {number} has {largest} as its largest message here, and {} there",
                invitation.largest
            );
            self.channel(p, serial).ending = Some(invalid(why));
            return true;
        }
        let connected =
            lane.zip(invitation.lane).is_some_and(|((rail, conn, ours), (theirs, bytes))| {
                let blob = Blob { bytes, descriptors: Vec::new() };
                ours == theirs
                    && !lane_broken
                    && self.rails[rail].endpoint().connect(conn, blob).is_ok()
            });
        if !connected {
            self.drop_lane(p, serial);
        }
        self.say_in_turn(p, Frame::Join { channel: serial, lane: connected }, Vec::new());
        true
    }

    fn feed_emulation(&mut self, p: usize, serial: u64) {
        let channel =
            self.peers[p].channels.open.get_mut(&serial).expect("the channel is being stepped");
        let Queue { ops, posted, .. } = &mut channel.receives;
        while ops
            .front()
            .is_some_and(|op| !self.ops.get(*op).is_some_and(|op| matches!(op.state, State::Ready)))
        {
            ops.pop_front();
            *posted = posted.saturating_sub(1);
        }
        while let Queue { ops, posted, .. } = &mut self.channel(p, serial).receives
            && let Some(&receive) = ops.get(*posted)
        {
            *posted += 1;
            self.say_in_turn(p, Frame::Ready { channel: serial, receive }, Vec::new());
        }
        while let Channel { sends, ready, .. } = self.channel(p, serial)
            && let Some((&op, &receive)) = sends.ops.front().zip(ready.front())
        {
            sends.ops.pop_front();
            ready.pop_front();
            self.add_job(p, Job::Push { op, receive, range: 0..self.ops[op].envelope.len });
            self.finish(op);
        }
    }

    /// Fails what has not begun, and tells the peer.
    fn shut(&mut self, p: usize, serial: u64) -> Mode {
        self.drop_lane(p, serial);
        self.peers[p].channels.paired.retain(|_, ours| *ours != serial);
        let channel = self.channel(p, serial);
        let (error, announced) =
            (channel.ending.clone().unwrap_or_else(closed), channel.mode != Mode::Early);
        let (sends, receives) =
            (std::mem::take(&mut channel.sends), std::mem::take(&mut channel.receives));
        sends.ops.into_iter().for_each(|op| self.fail(op, error.clone()));
        for op in receives.ops {
            if self.ops.get(op).is_some_and(|op| matches!(op.state, State::Ready)) {
                self.fail(op, error.clone());
            }
        }
        if announced {
            self.say_in_turn(p, Frame::Shut { channel: serial }, Vec::new());
        }
        Mode::Shut
    }

    pub(crate) fn on_open(
        &mut self,
        p: usize,
        theirs: u64,
        number: u64,
        largest: usize,
        lane: Option<(u32, Vec<u8>)>,
    ) -> Checked {
        let channels = &mut self.peers[p].channels;
        // Some may have been closed there, and not yet have drained.
        if channels.invitations.len() >= 2 * MAX_CHANNELS {
            return Err(Violation("opened too many channels"));
        }
        channels.invitations.insert(number, Invitation { theirs, largest, lane });
        if let Some(&serial) = channels.numbers.get(&number) {
            self.step_channel(p, serial);
        }
        Ok(())
    }

    /// Changes the channel that the peer calls `theirs`, unless it has been shut here.
    fn update_channel(&mut self, p: usize, theirs: u64, change: impl FnOnce(&mut Channel)) {
        if let Some(&serial) = self.peers[p].channels.paired.get(&theirs) {
            change(self.channel(p, serial));
            self.step_channel(p, serial);
        }
    }

    pub(crate) fn on_join(&mut self, p: usize, theirs: u64, lane: bool) {
        self.update_channel(p, theirs, |channel| channel.their_lane = Some(lane));
    }

    pub(crate) fn on_ready(&mut self, p: usize, theirs: u64, receive: OpId) -> Checked {
        let mut waiting = 0;
        self.update_channel(p, theirs, |channel| {
            channel.ready.push_back(receive);
            waiting = channel.ready.len();
        });
        if waiting > MAX_RECEIVES {
            Err(Violation("posted too many receives on a channel"))
        } else {
            Ok(())
        }
    }

    pub(crate) fn on_halted(&mut self, p: usize, theirs: u64, received: u64) {
        self.update_channel(p, theirs, |channel| channel.their_count = Some(received));
    }

    pub(crate) fn on_shut(&mut self, p: usize, theirs: u64) {
        self.peers[p].channels.invitations.retain(|_, invitation| invitation.theirs != theirs);
        let error = Error::new(ErrorKind::Closed, "the peer closed the channel");
        self.update_channel(p, theirs, |channel| _ = channel.ending.get_or_insert(error));
    }
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the channel is closed")
}
