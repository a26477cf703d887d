//! The protocol engine, joined to its control connections and to the descriptors that it sleeps on.

use std::{
    collections::HashMap,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Instant,
};

use rustix::event::epoll;
use weft_core::{Error, ErrorKind, Result};
use weft_link::{Address, DialId, Event, LinkId, Links, Name};
use weft_protocol::{Engine, OpId, Output, PeerId, Setup, Ticket, earliest};

use crate::{
    asynchronous::Tasks,
    pulse::Pulse,
    signal::{Signal, new_epoll},
};

struct Known {
    address: Address,
    link: Option<LinkId>,
}

/// Links that have ended, kept so that the engine can lose all of their peers in one pass.
#[derive(Default)]
struct Ended {
    down: Vec<(PeerId, Error)>,
    gone: Vec<LinkId>,
}

/// The descriptor that users sleep on: an epoll set of all the others.
pub(crate) struct Descriptor {
    pub epoll: OwnedFd,
    /// Raised for what the service thread has done on the user's behalf.
    signal: Signal,
    raised: AtomicBool,
}

impl Descriptor {
    pub fn new() -> Result<Self> {
        Ok(Self { epoll: new_epoll()?, signal: Signal::new()?, raised: AtomicBool::new(false) })
    }

    /// Wakes whoever sleeps on the descriptor or in a blocking call.
    pub fn raise(&self) {
        self.signal.raise();
        self.raised.store(true, SeqCst);
    }
}

pub(crate) struct Driver {
    pub engine: Engine,
    pub links: Links,
    pub pulse: Pulse,
    setup: Setup,
    descriptor: Arc<Descriptor>,
    /// The providers that have descriptors, and how many of them are in the user's set. That set is
    /// filled only once it is used, since being in it slows a socket down.
    providers: Vec<usize>,
    in_set: usize,
    /// The user may be asleep on the descriptor.
    armed: bool,
    known: HashMap<PeerId, Known>,
    by_address: HashMap<Address, PeerId>,
    /// Links stay here until they are gone, which may be after their peers.
    by_link: HashMap<LinkId, PeerId>,
    dials: HashMap<DialId, OpId>,
    pub service_visits: u64,
    pub tasks: Box<Tasks>,
}

impl Driver {
    pub fn new(setup: Setup, links: Links, descriptor: Arc<Descriptor>) -> Result<Self> {
        watch(&descriptor.epoll, links.wait_fd())?;
        watch(&descriptor.epoll, descriptor.signal.as_fd())?;
        Ok(Self {
            engine: Engine::new(setup.clone(), Instant::now()),
            links,
            pulse: Pulse::new(Instant::now()),
            setup,
            descriptor,
            providers: Vec::new(),
            in_set: 0,
            armed: false,
            known: HashMap::new(),
            by_address: HashMap::new(),
            by_link: HashMap::new(),
            dials: HashMap::new(),
            service_visits: 0,
            tasks: Box::default(),
        })
    }

    /// Does a bounded amount of work, and says whether there was any.
    #[inline(always)]
    pub fn progress(&mut self) -> bool {
        self.progress_by(Engine::progress)
    }

    /// Makes progress for a call that does nothing on its way out.
    #[inline(never)]
    pub fn progress_and_tell(&mut self) {
        self.progress();
        self.tell_user();
    }

    /// Like [`progress`](Self::progress), with another of the engine's ways to make it.
    #[inline(always)]
    pub fn progress_by<T>(&mut self, progress: impl FnOnce(&mut Engine) -> T) -> T {
        if self.engine.is_timed() {
            self.engine.set_time(Instant::now());
        }
        let worked = progress(&mut self.engine);
        self.settle();
        worked
    }

    /// Carries out whatever the engine has asked for.
    #[inline(always)]
    pub fn settle(&mut self) {
        if self.engine.has_output() {
            self.carry_out();
        }
    }

    #[cold]
    fn carry_out(&mut self) {
        while let Some(output) = self.engine.output() {
            match output {
                Output::Watch(provider) => self.providers.push(provider),
                Output::Dial(peer) => self.dial(peer),
                Output::Control(peer, blob) => {
                    if let Some(link) = self.known.get(&peer).and_then(|known| known.link) {
                        self.links.send(link, blob);
                    }
                }
                Output::Close(peer, reason) => {
                    let known = self.known.remove(&peer);
                    known.as_ref().map(|known| self.by_address.remove(&known.address));
                    match known.and_then(|known| known.link) {
                        Some(link) => self.links.close(link, &reason.to_string()),
                        None => self.engine.on_gone(peer),
                    }
                }
            }
        }
    }

    fn dial(&mut self, peer: PeerId) {
        let Some(known) = self.known.get_mut(&peer) else { return };
        let link = self.links.dial(&known.address, Instant::now());
        if *self.by_link.entry(link).or_insert(peer) == peer {
            known.link = Some(link);
        } else {
            let why = "its address differs from that of the same endpoint, which is connected";
            self.engine.on_down(&[(peer, Error::new(ErrorKind::Denied, why))]);
        }
    }

    /// The peer at `address`, which is new unless it is known and staying.
    pub fn peer_at(&mut self, address: &Address) -> PeerId {
        if *address == self.links.address() {
            return self.engine.id();
        }
        self.drop_if_leaving(address);
        *self.by_address.entry(*address).or_insert_with(|| {
            let peer = self.engine.add_peer();
            self.known.insert(peer, Known { address: *address, link: None });
            peer
        })
    }

    /// Ends a peer that is being disconnected, so that its address can be connected afresh.
    fn drop_if_leaving(&mut self, address: &Address) {
        if let Some(&peer) =
            self.by_address.get(address).filter(|peer| self.engine.check_peer(**peer).is_err())
        {
            self.engine.disconnect(peer, std::time::Duration::ZERO);
            self.settle();
        }
    }

    pub fn address_of(&self, peer: PeerId) -> Address {
        self.known.get(&peer).map_or_else(|| self.links.address(), |known| known.address)
    }

    /// Posts an operation that completes once `peer` has joined.
    pub fn post_connect(&mut self, peer: PeerId, ticket: Ticket) -> OpId {
        let op = self.engine.post_connect(ticket);
        self.engine.resolve_connect(op, Ok(peer));
        op
    }

    /// The same, for whoever listens at `name`.
    pub fn post_connect_name(&mut self, name: &Name, ticket: Ticket) -> OpId {
        let op = self.engine.post_connect(ticket);
        self.dials.insert(self.links.dial_name(name, Instant::now()), op);
        op
    }

    fn on_link_event(&mut self, event: Event, ended: &mut Ended) {
        // These may lead to the address of a peer that has ended.
        if matches!(event, Event::Up { .. } | Event::Named { .. }) {
            self.on_ended(ended);
        }
        match event {
            Event::Up { link, address, route } => {
                let peer =
                    self.by_link.get(&link).copied().unwrap_or_else(|| self.peer_at(&address));
                self.by_link.insert(link, peer);
                if let Some(known) = self.known.get_mut(&peer) {
                    known.link = Some(link);
                    self.engine.on_up(peer, route);
                }
            }
            Event::Message { link, blob } => {
                if let Some(&peer) = self.by_link.get(&link) {
                    self.engine.on_control(peer, blob);
                }
            }
            Event::Down { link, error } => {
                if let Some(&peer) = self.by_link.get(&link) {
                    ended.down.push((peer, error));
                }
            }
            Event::Gone { link } => ended.gone.push(link),
            Event::Named { dial, result } => {
                let lost =
                    || Error::new(ErrorKind::PeerLost, "the peer left as soon as it was reached");
                let peer =
                    result.and_then(|link| self.by_link.get(&link).copied().ok_or_else(lost));
                if let Some(op) = self.dials.remove(&dial) {
                    self.retry_if_leaving(op, peer);
                }
            }
        }
        self.settle();
    }

    fn on_ended(&mut self, ended: &mut Ended) {
        self.engine.on_down(&std::mem::take(&mut ended.down));
        self.settle();
        for link in ended.gone.drain(..) {
            if let Some(peer) = self.by_link.remove(&link) {
                self.engine.on_gone(peer);
            }
        }
    }

    /// A name may lead to a peer that is being disconnected. Its address then leads to a new one.
    fn retry_if_leaving(&mut self, op: OpId, peer: Result<PeerId>) {
        let address =
            peer.as_ref().ok().and_then(|peer| self.known.get(peer)).map(|known| known.address);
        let peer = address.map_or(peer, |address| Ok(self.peer_at(&address)));
        self.engine.resolve_connect(op, peer);
    }

    /// Serves the control connections and the timers, and returns when they next need it.
    pub fn chores(&mut self, now: Instant) -> Option<Instant> {
        self.engine.set_time(now);
        let (mut events, mut ended) = (Vec::new(), Ended::default());
        self.links.poll(now, &mut events);
        events.into_iter().for_each(|event| self.on_link_event(event, &mut ended));
        self.on_ended(&mut ended);
        let due = self.engine.service(now);
        self.settle();
        earliest(due, self.links.deadline())
    }

    pub fn provider_fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.providers.iter().filter_map(|&provider| self.engine.descriptor(provider))
    }

    /// Everything that a blocking call sleeps on, its signal first.
    pub fn all_fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        [self.descriptor.signal.as_fd(), self.links.wait_fd()]
            .into_iter()
            .chain(self.provider_fds())
    }

    pub fn lower_signal(&mut self) {
        self.descriptor.raised.store(false, SeqCst);
        self.descriptor.signal.lower();
    }

    fn lower_if_raised(&mut self) {
        if self.descriptor.raised.load(SeqCst) {
            self.lower_signal();
        }
    }

    /// Prepares the user's descriptor. False if the user should look for work instead of sleeping.
    pub fn arm(&mut self) -> bool {
        self.armed = false;
        self.lower_if_raised();
        loop {
            self.progress();
            if self.take_news() {
                return false;
            }
            self.chores(Instant::now());
            if self.take_news() || !self.extend_set() {
                return false;
            }
            if self.engine.arm() {
                self.armed = true;
                return true;
            }
        }
    }

    /// Prepares the user's descriptor for futures, which the service thread wakes directly.
    pub fn arm_descriptor(&mut self) -> bool {
        self.lower_if_raised();
        self.extend_set() && self.engine.arm()
    }

    fn take_news(&mut self) -> bool {
        self.engine.take_news() || self.engine.has_completion()
    }

    /// Adds new providers to the user's set. False if one could not be, so that sleeping is unsafe.
    fn extend_set(&mut self) -> bool {
        let added = self
            .provider_fds()
            .skip(self.in_set)
            .take_while(|fd| watch(&self.descriptor.epoll, *fd).is_ok());
        self.in_set += added.count();
        self.in_set == self.providers.len()
    }

    /// Wakes a user who sleeps on the descriptor, if there is a reason to.
    #[inline(always)]
    pub fn tell_user(&mut self) {
        if self.armed {
            self.wake_sleeper();
        }
    }

    #[cold]
    fn wake_sleeper(&mut self) {
        // The news stays for the next `arm`, since a blocking call may lower the signal before that.
        let news = self.engine.has_news() || self.engine.has_completion();
        if news || self.in_set < self.providers.len() {
            self.armed = false;
            self.descriptor.raise();
        }
    }

    /// Drops every operation and peer without waiting for anything, which fences all memory.
    #[cold]
    pub fn abandon(&mut self) {
        self.tasks.abandon();
        self.engine = Engine::new(self.setup.clone(), Instant::now());
        for link in self.known.drain().filter_map(|(_, known)| known.link) {
            self.links.close(link, "the endpoint's thread panicked");
        }
        (self.by_address, self.by_link, self.dials, self.providers, self.in_set) =
            Default::default();
    }
}

fn watch(set: &OwnedFd, fd: BorrowedFd<'_>) -> Result<()> {
    epoll::add(set, fd, epoll::EventData::new_u64(0), epoll::EventFlags::IN)
        .map_err(|errno| Error::os("adding to an epoll set", errno))
}
