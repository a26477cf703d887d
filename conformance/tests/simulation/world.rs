//! Endpoints and their control links, run as a driver would run them: one that sleeps whenever it may.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use fastrand::Rng;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use weft_conformance::fault::Faults;
use weft_core::{Blob, Buffer, Domain, Error, ErrorKind, Memory, Reach, Route};
use weft_protocol::{Completion, Engine, OpId, Output, PeerEvent, PeerId, Ticket};

use crate::{
    Tally,
    channels::Channel,
    messages::Messages,
    plan::{NOW, Plan, Weather},
    remote::Remote,
};

/// With no completion for this long, only retries for a better provider are left.
const QUIET: Duration = Duration::from_secs(60);
const MOST_IDLE_TURNS: u32 = 300_000;

pub struct Node {
    /// `None` once it has died.
    pub engine: Option<Engine>,
    pub domains: Vec<Arc<dyn Domain>>,
    pub faults: Vec<Faults>,
    pub budget: usize,
    /// A buffer that is sent again and again.
    pub favourite: Option<Buffer>,
    /// While it sleeps: the time at which it asked to be woken, if any.
    pub asleep: Option<Option<Instant>>,
    /// It gets no turn before this time, like a process that is stopped.
    pub stopped_until: Instant,
    watched: Vec<usize>,
    blocking: Vec<OpId>,
    signals: VecDeque<(usize, Signal)>,
}

#[derive(Debug)]
enum Signal {
    Up { leads: bool },
    Control(Blob),
    Down,
    Gone,
}

/// One node's end of a link. A node's link to itself has just one.
pub struct End {
    pub node: usize,
    pub peer: PeerId,
    pub other: usize,
    dialled: bool,
    pub joined: bool,
    /// Its user has disconnected it.
    pub leaving: bool,
    pub closed: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Purpose {
    Connect,
    Send { number: usize, confirmed: bool },
    Look(usize),
    Flush { messages: usize },
    Remote(usize),
    Revoke(usize),
    ChannelSend(usize),
    ChannelReceive { channel: usize, side: usize, turn: usize },
}

#[derive(Clone, Copy, Debug)]
pub struct Pending {
    pub purpose: Purpose,
    pub end: Option<usize>,
}

pub struct World {
    pub verbose: bool,
    pub rng: Rng,
    pub plan: Plan,
    pub nodes: Vec<Node>,
    pub ends: Vec<End>,
    pub pending: BTreeMap<(usize, OpId), Pending>,
    pub messages: Messages,
    pub remote: Remote,
    pub channels: Vec<Channel>,
    pub retired: Vec<Memory>,
    pub tally: Tally,
    /// Counts what users have seen, which orders it.
    pub moment: u64,
    start: Instant,
}

impl World {
    pub fn new(seed: u64, verbose: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let (plan, start) = (Plan::draw(&mut rng), NOW.get());
        let mut ends = Vec::new();
        let nodes = (0..plan.nodes).map(|node| {
            let (setup, faults) = plan.setup(&mut rng);
            let offered = || setup.providers.iter().map(|prepared| &prepared.offered);
            if verbose {
                let policies: Vec<_> = offered().map(|offered| offered.policies).collect();
                println!("node {node}: budget {}, {policies:?}", setup.budget);
            }
            let (domains, budget) =
                (offered().map(|offered| offered.domain.clone()).collect(), setup.budget);
            let engine = Engine::new(setup, start);
            ends.push(End::new(node, engine.id(), node));
            Node {
                engine: Some(engine),
                domains,
                faults,
                budget,
                favourite: None,
                asleep: None,
                stopped_until: start,
                watched: Vec::new(),
                blocking: Vec::new(),
                signals: VecDeque::new(),
            }
        });
        Self {
            verbose,
            nodes: nodes.collect(),
            rng,
            plan,
            ends,
            pending: BTreeMap::new(),
            messages: Messages::default(),
            remote: Remote::default(),
            channels: Vec::new(),
            retired: Vec::new(),
            tally: Tally::new(),
            moment: 0,
            start,
        }
    }

    pub fn elapsed(&self) -> Duration {
        NOW.get() - self.start
    }

    pub fn pass(&mut self, time: Duration) {
        NOW.set(NOW.get() + time);
    }

    pub fn next_moment(&mut self) -> u64 {
        self.moment += 1;
        self.moment
    }

    pub fn count(&mut self, name: &str, times: u64) {
        if times > 0 {
            *self.tally.entry(name.into()).or_default() += times;
        }
    }

    pub fn is_alive(&self, node: usize) -> bool {
        self.nodes[node].engine.is_some()
    }

    /// The engine, for a call that wakes it.
    pub fn engine(&mut self, node: usize) -> &mut Engine {
        self.nodes[node].asleep = None;
        self.nodes[node].engine.as_mut().expect("the dead do nothing")
    }

    /// Makes two nodes known to each other, and returns the first one's end.
    pub fn link(&mut self, node: usize, to: usize) -> usize {
        let end = self.ends.len();
        for (node, other) in [(node, end + 1), (to, end)] {
            let peer = self.engine(node).add_peer();
            self.ends.push(End::new(node, peer, other));
        }
        note!(self, "end {end} of node {node} is linked to end {} of node {to}", end + 1);
        end
    }

    pub fn end_of(&self, node: usize, peer: PeerId) -> usize {
        self.ends.iter().position(|end| (end.node, end.peer) == (node, peer)).expect("a known peer")
    }

    /// Whether neither end of a link has closed or begun to.
    pub fn is_healthy(&self, end: usize) -> bool {
        [end, self.ends[end].other]
            .iter()
            .all(|end| !self.ends[*end].closed && !self.ends[*end].leaving)
    }

    /// Fails unless `error` is because this end has lost its peer.
    #[track_caller]
    pub fn check_lost(&self, end: usize, error: &Error) {
        assert!(self.ends[end].closed || self.ends[end].leaving, "end {end} is open, yet: {error}");
    }

    /// Posts an operation, which now and then is a blocking call's.
    pub fn post(
        &mut self,
        node: usize,
        end: Option<usize>,
        purpose: Purpose,
        post: impl FnOnce(&mut Engine, Ticket) -> OpId,
    ) -> OpId {
        let blocking = self.rng.u32(..5) == 0;
        let op = post(self.engine(node), if blocking { Ticket::BLOCKING } else { 7.into() });
        note!(self, "node {node} posts {op:?} on end {end:?}: {purpose:?}, blocking {blocking}");
        self.nodes[node].blocking.extend(blocking.then_some(op));
        assert!(self.pending.insert((node, op), Pending { purpose, end }).is_none());
        op
    }

    /// The engine, to abandon `op` in.
    pub fn forget(&mut self, node: usize, op: OpId) -> &mut Engine {
        self.pending.remove(&(node, op));
        self.nodes[node].blocking.retain(|blocking| *blocking != op);
        self.engine(node)
    }

    fn signal(&mut self, end: usize, signal: Signal) {
        self.nodes[self.ends[end].node].signals.push_back((end, signal));
    }

    fn close(&mut self, end: usize) {
        if !std::mem::replace(&mut self.ends[end].closed, true) {
            self.signal(self.ends[end].other, Signal::Down);
            self.signal(self.ends[end].other, Signal::Gone);
        }
    }

    pub fn kill(&mut self, node: usize) {
        note!(self, "node {node} dies");
        self.count("deaths", 1);
        self.nodes[node].engine = None;
        self.pending.retain(|(owner, _), _| *owner != node);
        for end in 0..self.ends.len() {
            if self.ends[end].node == node {
                self.close(end);
            }
        }
    }

    /// Takes all that an engine has for its driver and its user. True if there was any.
    pub fn reap(&mut self, node: usize) -> bool {
        let mut any = false;
        loop {
            let Node { engine: Some(engine), blocking, .. } = &mut self.nodes[node] else {
                return any;
            };
            if let Some(output) = engine.output() {
                self.on_output(node, output);
            } else if let Some(event) = engine.event() {
                note!(self, "node {node}: {event:?}");
                let (PeerEvent::Joined(peer) | PeerEvent::Left(peer, _)) = event;
                let (end, joins) = (self.end_of(node, peer), matches!(event, PeerEvent::Joined(_)));
                assert_ne!(std::mem::replace(&mut self.ends[end].joined, true), joins, "{event:?}");
            } else if let Some(done) = engine.completion() {
                assert_eq!(done.context, 7);
                self.on_completion(node, done);
            } else if let Some(at) = blocking.iter().position(|op| engine.is_done(*op)) {
                let done = engine.take(blocking.remove(at)).unwrap();
                self.on_completion(node, done);
            } else if engine.take_news() {
                self.retry_calls(node);
                any = true;
                // A call that makes its own news must not keep the others from their turns.
                let engine = self.engine(node);
                if !engine.has_output() && !engine.has_completion() {
                    return any;
                }
            } else {
                return any;
            }
            any = true;
        }
    }

    fn on_output(&mut self, node: usize, output: Output) {
        note!(self, "node {node}: {output:?}");
        match output {
            Output::Watch(provider) => self.nodes[node].watched.push(provider),
            Output::Dial(peer) => {
                let end = self.end_of(node, peer);
                let (other, leads) = (self.ends[end].other, self.rng.bool());
                if !self.ends[other].dialled && !self.ends[other].closed {
                    self.signal(end, Signal::Up { leads });
                    self.signal(other, Signal::Up { leads: !leads });
                }
                self.ends[end].dialled = true;
            }
            Output::Control(peer, blob) => {
                let (end, other) =
                    (self.end_of(node, peer), self.ends[self.end_of(node, peer)].other);
                if self.ends[end].dialled || self.ends[other].dialled {
                    self.signal(other, Signal::Control(blob));
                }
            }
            Output::Close(peer, error) => {
                let end = self.end_of(node, peer);
                let excused = match self.plan.weather {
                    Weather::Calm => false,
                    Weather::Rough => error.kind() == ErrorKind::Unreachable,
                    Weather::Fatal => true,
                };
                let excused = excused || !self.is_healthy(end);
                assert!(excused && error.kind() != ErrorKind::Protocol, "a peer was lost: {error}");
                self.close(end);
                let quarantine = self.engine(node).has_quarantine();
                self.count("quarantines", quarantine.into());
            }
        }
    }

    fn on_completion(&mut self, node: usize, done: Completion) {
        note!(self, "node {node} completes {:?}: {:?}, {:?}", done.op, done.result, done.envelope);
        let Pending { purpose, end } =
            self.pending.remove(&(node, done.op)).expect("it completes once");
        self.next_moment();
        match purpose {
            Purpose::Connect => {
                done.result.unwrap_or_else(|error| self.check_lost(end.unwrap(), &error))
            }
            Purpose::Send { number, confirmed } => self.on_sent(number, confirmed, done),
            Purpose::Look(look) => self.on_look(look, done),
            Purpose::Flush { messages } => self.on_flushed(end.unwrap(), messages, done),
            Purpose::Remote(request) => self.on_remote(request, done),
            Purpose::Revoke(window) => self.on_revoked(window, done),
            Purpose::ChannelSend(channel) => self.on_channel_sent(channel, end.unwrap(), done),
            Purpose::ChannelReceive { channel, side, turn } => {
                self.on_channel_received(channel, side, turn, done);
            }
        }
    }

    fn is_runnable(&self, node: usize) -> bool {
        let Node { engine, asleep, signals, watched, stopped_until, .. } = &self.nodes[node];
        let Some(engine) = engine.as_ref().filter(|_| *stopped_until <= NOW.get()) else {
            return false;
        };
        asleep.is_none_or(|until| until.is_some_and(|until| until <= NOW.get()))
            || !signals.is_empty()
            || {
                let fds = watched.iter().map(|provider| engine.descriptor(*provider).unwrap());
                let mut fds: Vec<_> =
                    fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
                poll(&mut fds, Some(&Timespec::default())).unwrap() > 0
            }
    }

    /// Gives one node that is awake a turn. False if there is none.
    pub fn turn(&mut self) -> bool {
        let (first, count) = (self.rng.usize(..self.nodes.len()), self.nodes.len());
        let mut order = (first..first + count).map(|node| node % count);
        let Some(node) = order.find(|node| self.is_runnable(*node)) else { return false };
        let time = Duration::from_micros(self.rng.u64(..200));
        self.pass(time);
        self.engine(node).set_time(NOW.get());
        while self.rng.u32(..3) > 0
            && let Some((end, signal)) = self.nodes[node].signals.pop_front()
        {
            self.on_signal(end, signal);
            self.reap(node);
        }
        let worked = self.engine(node).progress() | self.reap(node);
        if !worked || self.rng.u32(..4) == 0 {
            let until = self.engine(node).service(NOW.get());
            if !self.reap(node) && !worked && self.engine(node).arm() {
                self.nodes[node].asleep = Some(until);
            }
        }
        true
    }

    fn on_signal(&mut self, end: usize, signal: Signal) {
        let End { node, peer, closed, .. } = self.ends[end];
        note!(self, "node {node} hears on end {end}: {signal:?}");
        let engine = self.engine(node);
        match signal {
            Signal::Gone => engine.on_gone(peer),
            _ if closed => {}
            Signal::Up { leads } => {
                engine.on_up(
                    peer,
                    Route { reach: Reach::Process, leads, local: vec![], remote: vec![] },
                );
            }
            Signal::Control(blob) => engine.on_control(peer, blob),
            Signal::Down => {
                engine.on_down(&[(peer, Error::new(ErrorKind::PeerLost, "it has gone"))])
            }
        }
    }

    /// Runs until every node sleeps, with no timer left that matters.
    pub fn settle(&mut self) {
        let (mut seen, mut since, mut turns) = (self.moment, NOW.get(), 0);
        loop {
            if seen != self.moment {
                (seen, since, turns) = (self.moment, NOW.get(), 0);
            }
            turns += 1;
            assert!(turns < MOST_IDLE_TURNS, "the nodes never sleep, and nothing completes");
            if !self.turn() {
                let alive = self.nodes.iter().filter(|node| node.engine.is_some());
                let wakes = alive.filter_map(|node| {
                    Some(node.stopped_until).filter(|until| *until > NOW.get()).or(node.asleep?)
                });
                match wakes.min().filter(|wake| *wake < since + QUIET) {
                    Some(wake) => NOW.set(wake),
                    None => return,
                }
            }
        }
    }
}

impl End {
    fn new(node: usize, peer: PeerId, other: usize) -> Self {
        Self { node, peer, other, dialled: false, joined: false, leaving: false, closed: false }
    }
}
