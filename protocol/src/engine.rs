//! The engine's state, and the calls that drive it.

use std::{
    collections::VecDeque,
    os::fd::BorrowedFd,
    sync::Arc,
    time::{Duration, Instant},
};

use slab::Slab;
use weft_core::{Blob, Capabilities, Error, ErrorKind, Notice};

use crate::{
    Offered, PeerId, Registrar,
    catch::Catch,
    credit::Pool,
    flight::{Flight, Flights},
    matching::{Posted, Unmatched},
    outbox::Halt,
    peer::{Peer, Roster},
    probe::Probes,
    rail::{Rail, Use},
    remote::{Windows, shared_from},
    stats::Counters,
    store::Stored,
    table::Ops,
    turns::Turns,
    wire::eager,
};

/// What an [`Engine`] is made from.
#[derive(Clone)]
pub struct Setup {
    /// The providers that peers may use, best first.
    pub providers: Vec<Prepared>,
    /// A reliable provider whose connections can join themselves, for what the endpoint sends to itself.
    pub own: Prepared,
    /// The most memory that unmatched messages use. At least 4 KiB.
    pub budget: usize,
    /// The longest message that a receive allocates memory for.
    pub allocation_limit: usize,
    /// How long a peer may stay without a working connection.
    pub peer_timeout: Duration,
    /// Where peers' generations start. A random number tells one endpoint's ids from another's.
    pub first_generation: u32,
    /// Asks, from any thread, for a call to [`Engine::service`].
    pub wake: Arc<dyn Fn() + Send + Sync>,
}

/// A provider with the state that a fabric's endpoints share.
#[derive(Clone)]
pub struct Prepared {
    /// The provider.
    pub offered: Offered,
    /// Its registration cache, if it needs one.
    pub registrar: Option<Arc<Registrar>>,
}

impl Prepared {
    /// Prepares `offered`. `clock` times its registrations.
    pub fn new(offered: Offered, clock: fn() -> Instant) -> Self {
        let registers = offered.domain.info().capabilities.contains(Capabilities::REGISTRATION);
        let registrar =
            registers.then(|| Registrar::new(offered.domain.clone(), &offered.policies, clock));
        Self { offered, registrar }
    }
}

/// What the engine asks of its driver.
#[derive(Debug)]
pub enum Output {
    /// Open the control connection to this peer.
    Dial(PeerId),
    /// Pass this to the peer's [`Engine::on_control`], once and in order.
    Control(PeerId, Blob),
    /// The peer is no more. Close its control connection, giving this reason, and call
    /// [`Engine::on_gone`] once the other end has closed too.
    Close(PeerId, Error),
    /// From now on also sleep on this provider's [`Engine::descriptor`].
    Watch(usize),
}

/// A peer broke the protocol, in these words.
pub(crate) struct Violation(pub &'static str);

pub(crate) type Checked = Result<(), Violation>;

/// The protocol state of one endpoint, across all of its providers and peers.
///
/// It does no I/O of its own, starts no thread and reads no clock. Its driver calls
/// [`progress`](Self::progress) often and [`service`](Self::service) about once a millisecond,
/// carries out each [`output`](Self::output), and sleeps only after [`arm`](Self::arm).
pub struct Engine {
    pub(crate) now: Instant,
    pub(crate) own: PeerId,
    pub(crate) peers: Slab<Box<Peer>>,
    pub(crate) roster: Roster,
    /// The last one serves only `own`.
    pub(crate) rails: Vec<Rail>,
    pub(crate) turns: Turns,
    pub(crate) flights: Flights,
    pub(crate) ops: Ops,
    pub(crate) posted: Posted,
    pub(crate) unmatched: Unmatched<Stored>,
    pub(crate) probes: Probes,
    pub(crate) pool: Pool,
    pub(crate) windows: Windows,
    pub(crate) counters: Counters,
    pub(crate) outputs: VecDeque<Output>,
    pub(crate) allocation_limit: usize,
    pub(crate) shared_from: usize,
    pub(crate) peer_timeout: Duration,
    /// Peers with something to send.
    busy: VecDeque<PeerId>,
    /// Whether any of them has more to wait for than room in its provider.
    stirred: bool,
    /// Peers with timers.
    watched: Vec<PeerId>,
    /// Whether this call of `progress` has completed a receive or a confirmed send.
    pub(crate) delivered: bool,
    /// Whether anything but a completion has happened that a waiting user would act on.
    pub(crate) news: bool,
    pub(crate) catch: Option<Catch>,
    /// Receives with lower serials were posted before a message was last given back.
    pub(crate) restored_at: u64,
}

impl Engine {
    /// An engine whose only peer is itself.
    pub fn new(setup: Setup, now: Instant) -> Self {
        let mut roster = Roster::new(setup.first_generation);
        let mut peers = Slab::new();
        let own = roster.enrol(&mut peers);
        let rails = setup.providers.into_iter().chain([setup.own]);
        let rails: Vec<_> = rails.map(|one| Rail::new(one.offered, one.registrar)).collect();
        Self {
            now,
            own,
            peers,
            roster,
            shared_from: shared_from(&rails),
            rails,
            turns: Turns::default(),
            flights: Flights::default(),
            ops: Ops::default(),
            posted: Posted::default(),
            unmatched: Unmatched::default(),
            probes: Probes::new(setup.wake),
            pool: Pool::new(setup.budget),
            windows: Windows::default(),
            counters: Counters::default(),
            outputs: VecDeque::new(),
            allocation_limit: setup.allocation_limit,
            peer_timeout: setup.peer_timeout,
            busy: VecDeque::new(),
            stirred: false,
            watched: Vec::new(),
            delivered: false,
            news: false,
            catch: None,
            restored_at: 0,
        }
    }

    /// Does a bounded amount of work, and says whether there was any.
    #[inline]
    pub fn progress(&mut self) -> bool {
        self.delivered = false;
        let mut worked = self.take_turn();
        if self.is_behind() {
            worked |= self.catch_up();
        }
        worked
    }

    /// Whether there is more to do than to poll.
    #[inline(always)]
    pub(crate) fn is_behind(&self) -> bool {
        !self.busy.is_empty() || self.probes.seek_due
    }

    /// Handles one batch of a provider's events.
    #[inline(always)]
    pub(crate) fn drive(&mut self, index: usize) -> bool {
        let rail = &mut self.rails[index];
        if !rail.has_events() {
            if rail.timed {
                rail.endpoint().service(self.now);
            }
            rail.poll();
            if !rail.has_events() {
                return false;
            }
        }
        self.handle_events(index);
        true
    }

    fn handle_events(&mut self, index: usize) {
        if self.posted.is_cold() && self.rails[index].cursor == 0 {
            self.fetch_receives(index);
        }
        loop {
            let rail = &mut self.rails[index];
            let Some(&packet) = rail.events.packets.get(rail.cursor) else { break };
            let unawaited = || {
                // SAFETY: the provider has not been polled or armed since it reported the packet.
                eager::space(unsafe { packet.bytes.as_ref() })
                    .is_some_and(|space| !self.posted.may_await(space))
            };
            if self.delivered && unawaited() {
                // The user is about to post the next receive. Left where it is, a message is copied once.
                break;
            }
            if self.receive_run(index) {
                continue;
            }
            self.rails[index].cursor += 1;
            // SAFETY: the provider is not polled or armed while a packet is handled, and a
            // connection is closed only once its packet has been read.
            let bytes = unsafe { packet.bytes.as_ref() };
            let (p, checked) = match self.rails[index].use_of(packet.conn) {
                Use::Live(p) => (p, self.on_packet(p, bytes)),
                Use::Opening(p) => (p, self.on_opening_packet(p, index, packet.conn, bytes)),
                Use::Closed | Use::Lane(_) => continue,
            };
            self.judge(p, checked);
        }
        while self.rails[index].cursor == self.rails[index].events.packets.len()
            && let Some(notice) = self.rails[index].events.notices.pop()
        {
            self.on_notice(index, notice);
        }
        let rail = &mut self.rails[index];
        if rail.has(Capabilities::BATCHES) {
            rail.endpoint().flush();
        }
    }

    #[inline(never)]
    fn on_notice(&mut self, index: usize, notice: Notice) {
        let (Notice::Done { conn, .. } | Notice::More(conn) | Notice::Failed(conn, _)) = notice;
        match (self.rails[index].use_of(conn), notice) {
            (Use::Lane(channel), Notice::Done { token, result, .. }) => {
                if let Some(Flight::Lane { op, receive }) = self.flights.land(token) {
                    self.on_lane_done(channel, op, receive, result.ok());
                }
            }
            (Use::Lane(channel), Notice::Failed(..)) => self.break_lane(channel),
            (Use::Live(p), Notice::More(_)) => {
                let checked = self.on_more(p, index, conn);
                self.judge(p, checked);
            }
            (Use::Live(p), Notice::Done { token, result: Ok(_), .. }) => {
                match self.flights.land(token) {
                    Some(Flight::Gather(Some(op), _)) => self.unpin(op),
                    Some(Flight::Transfer(job)) => self.transferred(p, job),
                    Some(Flight::Remote(op)) => self.on_piece_done(p, op),
                    _ => {}
                }
            }
            (
                Use::Live(p) | Use::Opening(p),
                Notice::Done { result: Err(error), .. } | Notice::Failed(_, error),
            ) => {
                self.on_connection_failure(p, index, conn, &error);
            }
            _ => {}
        }
    }

    /// Ends a peer that broke the protocol.
    #[inline(always)]
    pub(crate) fn judge(&mut self, p: usize, checked: Checked) {
        if let Err(Violation(words)) = checked {
            self.lose(p, &Error::new(ErrorKind::Protocol, ["it", words].join(" ")));
        }
    }

    #[inline(never)]
    pub(crate) fn catch_up(&mut self) -> bool {
        if !self.roster.parting.is_empty() {
            self.part();
        }
        if self.probes.seek_due {
            self.seek_all();
        }
        let worked = std::mem::take(&mut self.stirred);
        for _ in 0..self.busy.len() {
            let Some(p) = self.busy.pop_front().and_then(|id| self.index_of(id)) else { continue };
            self.peers[p].busy = false;
            self.pump(p);
        }
        if worked {
            self.flush_batches();
        }
        worked
    }

    /// Sends all that can be sent to `p` now, and comes back later for the rest.
    pub(crate) fn pump(&mut self, p: usize) {
        let mut halt = self.greet(p);
        if self.peers[p].packet > 0 {
            halt = halt.max(self.drain(p));
            self.retry_lanes(p);
            halt = halt.max(self.issue_requests(p)).max(self.run_jobs(p));
            let peer = &mut *self.peers[p];
            if peer.wants_room && peer.outbox.is_clear() {
                (peer.wants_room, self.news) = (false, true);
            }
        }
        self.requeue(p, halt);
    }

    /// Has the next `progress` pump `p`.
    pub(crate) fn stir(&mut self, p: usize) {
        self.requeue(p, Halt::Yield);
    }

    pub(crate) fn requeue(&mut self, p: usize, halt: Halt) {
        let peer = &mut *self.peers[p];
        self.stirred |= halt == Halt::Yield;
        if halt != Halt::Idle && !std::mem::replace(&mut peer.busy, true) {
            self.busy.push_back(peer.id);
        }
    }

    /// Has the next `service` look at the timers of `p`.
    pub(crate) fn watch(&mut self, p: usize) {
        let peer = &mut *self.peers[p];
        if !std::mem::replace(&mut peer.watched, true) {
            self.watched.push(peer.id);
        }
    }

    /// Moves the engine's clock on.
    #[inline]
    pub fn set_time(&mut self, now: Instant) {
        self.now = now;
    }

    /// Runs timers and chores, and returns when it is next needed if nothing else happens.
    pub fn service(&mut self, now: Instant) -> Option<Instant> {
        self.now = now;
        self.discard_dropped_claims();
        let mut next = self.hurry_revokes();
        for id in std::mem::take(&mut self.watched) {
            let Some(p) = self.index_of(id) else { continue };
            self.peers[p].watched = false;
            next = earliest(next, self.tend(p));
        }
        self.part();
        self.reclaim_credit();
        self.ops.trim();
        self.unmatched.trim();
        for index in 0..self.rails.len() {
            if self.rails[index].opened().is_some() {
                next = earliest(next, self.rails[index].endpoint().service(now));
                if self.rails[index].connections == 0 {
                    self.drive(index);
                }
            }
        }
        // Whichever descriptor ends a sleep, the next poll looks at its provider.
        self.turns.lead = 0;
        next
    }

    /// Prepares to sleep on the providers' descriptors. It follows a `progress` and a `service`, and
    /// returns false if those should be called again first.
    pub fn arm(&mut self) -> bool {
        let pending = self.stirred || self.probes.seek_due || !self.outputs.is_empty();
        let mut opened = self.rails.iter_mut().filter(|rail| rail.opened().is_some());
        !pending && opened.all(|rail| !rail.has_events() && rail.endpoint().arm())
    }

    /// The descriptor that an [`Output::Watch`] named.
    pub fn descriptor(&self, provider: usize) -> Option<BorrowedFd<'_>> {
        Some(self.rails.get(provider)?.opened()?.wait_fd())
    }

    /// Whether [`output`](Self::output) would return something.
    #[inline]
    pub fn has_output(&self) -> bool {
        !self.outputs.is_empty()
    }

    /// The next thing for the driver to do.
    pub fn output(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    /// Whether, since the last call, a peer has come or gone, a probe may have a new answer, or a
    /// refused [`try_send`](Self::try_send) may work.
    #[inline]
    pub fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.news)
    }

    /// Whether [`take_news`](Self::take_news) would return true.
    #[inline]
    pub fn has_news(&self) -> bool {
        self.news
    }
}

/// The earlier of two deadlines, either of which may be never.
pub fn earliest(one: Option<Instant>, other: Option<Instant>) -> Option<Instant> {
    one.into_iter().chain(other).min()
}
