//! All that an endpoint has on a device, and the life of each queue pair.

use std::{
    collections::{HashMap, VecDeque},
    os::fd::BorrowedFd,
    sync::{Arc, atomic::Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use slab::Slab;
use weft_core::{ConnId, Error, ErrorKind, Notice, Result};

use super::{
    complete::BATCH,
    device::Device,
    domain::{Plan, SEND_BLOCK},
    events::{Event, Subscription},
    objects::{Ah, Channel, Cq, Qp},
    pool::Pool,
    receive::{Arrival, Lent, Receives, SharedQueue},
    send::{Chain, SendQueue},
    sys::{self, Plain},
};
use crate::{Mode, card::Purpose, settings::Options};

/// How long a stopped queue pair may take to hand back its receives. It needs only its own device.
const DRAIN_LIMIT: Duration = Duration::from_secs(1);
/// The same on a device that may never say when it has left the shared queue, as older Soft-RoCE.
const DRAIN_GLANCE: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(super) struct Counters {
    pub work_requests: u64,
    pub inline_sends: u64,
    pub doorbells: u64,
    pub send_completions: u64,
    pub receive_completions: u64,
    pub srq_limit_events: u64,
    pub srq_growths: u64,
    pub stray_packets: u64,
    pub queue_pair_failures: u64,
    pub device_losses: u64,
}

/// What outlasts an endpoint's queues.
#[derive(Default)]
pub(super) struct Ledger {
    pub notices: Vec<Notice>,
    pub counters: Counters,
}

/// A queue pair, and what is posted on it.
pub(super) struct Wire {
    /// `None` once stopped.
    pub qp: Option<Qp>,
    /// Zero once stopped.
    pub number: u32,
    /// `None` for the datagram queue pair, which all connections share.
    pub owner: Option<ConnId>,
    pub sends: SendQueue,
    pub receives: Receives,
    /// Whether it may yet take a buffer from the shared receive queue.
    pub draws: bool,
    /// The first thing that went wrong.
    pub error: Option<Error>,
    /// Its completion queue, and how many entries it may need there.
    booking: (usize, usize),
}

/// A completion queue, and how many of its entries no queue pair has booked.
pub(super) struct Completions {
    pub cq: Cq,
    spare: usize,
}

// The fields are in the order in which they must be dropped.
pub(super) struct Queues {
    pub wires: Slab<Wire>,
    /// Addresses of closed connections, each until the datagram queue has retired so many sends.
    pub departed: VecDeque<(u32, Ah)>,
    pub shared: Option<SharedQueue>,
    pub cqs: Vec<Completions>,
    channel: Channel,
    events: Subscription,
    pub device: Arc<Device>,
    pub plan: Plan,
    pub by_number: HashMap<u32, usize>,
    pub send_pool: Pool,
    /// Send buffers that no signalled request follows, so that nothing frees them yet.
    pub unsignalled: usize,
    /// Whether the send pool failed to grow. It is tried again after a while.
    pub cramped: bool,
    pub chain: Box<Chain>,
    pub batch: Box<[sys::ibv_wc; BATCH]>,
    pub arrived: Vec<Arrival>,
    pub lent: Vec<Lent>,
    /// Wires with an error that is not yet reported.
    pub broken: Vec<usize>,
    /// Set when a queue that all connections need has failed.
    pub ruin: Option<Error>,
    /// Whether an operation was refused, and whether room has appeared since.
    pub refused: bool,
    pub relieved: bool,
    pub ledger: Ledger,
}

impl Queues {
    pub fn new(device: Arc<Device>, plan: Plan) -> Result<Self> {
        let events = Subscription::new(device.clone())?;
        let shared = (plan.mode != Mode::Rc)
            .then(|| SharedQueue::new(&device, &plan, events.context()))
            .transpose()?;
        Ok(Self {
            wires: Slab::new(),
            departed: VecDeque::new(),
            cqs: Vec::new(),
            channel: Channel::new(&device)?,
            send_pool: Pool::new(&device, plan.packet, SEND_BLOCK)?,
            shared,
            events,
            device,
            plan,
            by_number: HashMap::new(),
            unsignalled: 0,
            cramped: false,
            chain: Chain::new(plan.inline),
            batch: Box::new(std::array::from_fn(|_| Plain::zero())),
            arrived: Vec::with_capacity(BATCH),
            lent: Vec::with_capacity(BATCH),
            broken: Vec::new(),
            ruin: None,
            refused: false,
            relieved: false,
            ledger: Ledger::default(),
        })
    }

    pub fn descriptors(&self) -> [BorrowedFd<'_>; 3] {
        let [inbox, device] = self.events.descriptors();
        [self.channel.fd(), inbox, device]
    }

    /// A completion queue with `entries` to spare. An error completes every request, signalled or
    /// not, and an overrun ruins the queue, so all are booked. Not every device can resize one.
    fn cq_with(&mut self, entries: usize) -> Result<usize> {
        if let Some(at) = self.cqs.iter().position(|it| it.spare >= entries) {
            return Ok(at);
        }
        let shared = if self.shared.is_some() { self.plan.max_receives } else { 0 };
        // Each is larger than the last, so that a poll has few to look at.
        let wanted = (1024 << (3 * self.cqs.len()).min(6)).min(self.plan.completions);
        // A card adds one entry, rounds up to a power of two, and pins all of that.
        let size = (shared + entries.max(wanted / 2) + 1).next_power_of_two() - 1;
        let size = size.min(self.device.attributes().max_cqe as usize);
        let cq = Cq::new(&self.channel, size, self.events.context())?;
        self.cqs.push(Completions { cq, spare: size - shared });
        Ok(self.cqs.len() - 1)
    }

    /// Adds a queue pair that is ready to be connected, or for datagrams to be used.
    pub fn add_wire(
        &mut self,
        purpose: Purpose,
        owner: Option<ConnId>,
        start: u32,
        options: &Options,
    ) -> Result<usize> {
        let plan = self.plan;
        let (receives, depth) = match (purpose, plan.mode) {
            (Purpose::Lane, _) => (Receives::Lane(VecDeque::with_capacity(plan.depth)), plan.depth),
            (_, Mode::Rc) => {
                let pool = Pool::new(&self.device, plan.receive_bytes, plan.receives)?;
                (Receives::Own(pool), plan.receives)
            }
            _ => (Receives::Shared, 0),
        };
        let entries = plan.depth + depth;
        let at = self.cq_with(entries)?;
        let srq = self.shared.as_ref().filter(|_| depth == 0).map(|shared| &shared.srq);
        let qp = Qp::new(&self.cqs[at].cq, srq, plan.shape(purpose, depth), self.events.context())?;
        qp.prepare(purpose, start, options)?;
        self.cqs[at].spare -= entries;
        let number = qp.number();
        let wire = self.wires.insert(Wire {
            qp: Some(qp),
            number,
            owner,
            sends: SendQueue::new(plan.depth),
            receives,
            draws: false,
            error: None,
            booking: (at, entries),
        });
        self.by_number.insert(number, wire);
        self.refill(wire);
        Ok(wire)
    }

    /// Notes the first error of a wire. The endpoint then stops it and reports that.
    #[cold]
    pub fn fail(&mut self, index: usize, error: impl FnOnce() -> Error) {
        let wire = &mut self.wires[index];
        if wire.error.is_none() {
            let error = wire.error.insert(error());
            self.ledger.counters.queue_pair_failures += 1;
            match wire.owner {
                Some(_) => self.broken.push(index),
                None => self.ruin = Some(error.clone()),
            }
        }
    }

    #[cold]
    pub fn ruin(&mut self, what: &str) {
        let error = || Error::new(ErrorKind::Io, format!("{}: {what}", self.device.port));
        self.ruin.get_or_insert_with(error);
    }

    /// Destroys a wire's queue pair, after which neither the device nor the peer touches any memory
    /// through it. What had completed is reported so, and all else as failed.
    pub fn stop(&mut self, index: usize, why: &Error) {
        self.flush();
        let wire = &mut self.wires[index];
        let error = wire.error.get_or_insert_with(|| why.clone()).clone();
        let Some(qp) = &wire.qp else { return };
        // A card discards the completions of a destroyed queue pair, and with them the knowledge of
        // which shared buffers and lane receives it had used. So these are collected first.
        if qp.abort().is_ok() {
            self.drain(index);
        }
        self.reap_all();
        self.wires[index].qp = None;
        // Nothing may be left that names this number, since the next queue pair may get it.
        self.take_events();
        self.reap_all();
        self.by_number.remove(&std::mem::take(&mut self.wires[index].number));
        self.broken.retain(|broken| *broken != index);
        self.retire(index, self.wires[index].sends.posted, Err(&error));
        let wire = &mut self.wires[index];
        if let (Receives::Lane(tokens), Some(conn)) = (&mut wire.receives, wire.owner) {
            let done = |token| Notice::Done { conn, token, result: Err(error.clone()) };
            self.ledger.notices.extend(tokens.drain(..).map(done));
        }
    }

    /// Waits for the device to hand back the receives of an aborted queue pair. All other peers wait
    /// too, so it waits long only for what is known to come.
    fn drain(&mut self, index: usize) {
        let sure = !self.wires[index].draws || self.device.announces_drains.load(Relaxed);
        let deadline = Instant::now() + if sure { DRAIN_LIMIT } else { DRAIN_GLANCE };
        loop {
            // Before the look, so that time in which this thread did not run is not the device's.
            let late = Instant::now() > deadline;
            self.take_events();
            self.reap_all();
            let wire = &self.wires[index];
            let awaited = wire.draws || wire.receives.awaits_any();
            if !awaited || !self.device.is_live() || self.ruin.is_some() {
                return;
            }
            if late {
                return self.device.announces_drains.store(false, Relaxed);
            }
            thread::sleep(Duration::from_micros(50));
        }
    }

    /// Stops and forgets a wire, and the packets that came on it.
    pub fn remove_wire(&mut self, index: usize) {
        // Nobody will ask what became of a closed lane's receives, so they are not waited for.
        if let Receives::Lane(tokens) = &mut self.wires[index].receives {
            tokens.clear();
        }
        self.stop(index, &Error::new(ErrorKind::Closed, "the connection was closed"));
        self.discard_packets(index);
        let (at, entries) = self.wires.remove(index).booking;
        self.cqs[at].spare += entries;
    }

    pub fn take_events(&mut self) {
        for event in self.events.take() {
            match event {
                Event::RunningLow => self.grow_shared(),
                Event::Ruined => self.ruin("a completion queue or the shared receive queue failed"),
                Event::Drained(number) | Event::Broken(number) => {
                    let Some(&index) = self.by_number.get(&number) else { continue };
                    // The completion that says what went wrong makes the better message.
                    self.reap_all();
                    self.wires[index].draws &= matches!(event, Event::Broken(_));
                    self.fail(index, || {
                        Error::new(ErrorKind::Io, "the device ended the connection")
                    });
                }
            }
        }
    }

    /// Asks for the channel to become readable at the next completion.
    pub fn notify(&mut self) {
        self.channel.clear();
        if self.cqs.iter().any(|it| it.cq.notify().is_err()) {
            self.ruin("a completion queue cannot be armed");
        }
    }

    /// Takes the queues apart. The buffers remain, since the caller may be reading packets in them.
    pub fn into_buffers(self) -> Vec<Pool> {
        let own = self.wires.into_iter().filter_map(|(_, wire)| match wire.receives {
            Receives::Own(pool) => Some(pool),
            _ => None,
        });
        let mut pools: Vec<_> = own.collect();
        pools.extend(self.shared.map(|shared| shared.pool));
        pools
    }
}
