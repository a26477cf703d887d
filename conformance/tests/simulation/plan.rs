//! What a seed decides before anything runs. Limits are tiny, so that small operations meet them all.

use std::{
    cell::Cell,
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use fastrand::Rng;
use weft_conformance::fault::{Faults, Rates};
use weft_core::{Capabilities, Costs, Limits, Provider, Settings};
use weft_loopback::Loopback;
use weft_protocol::{Offered, Policies, Prepared, Registration, Reliability, Rendezvous, Setup};

thread_local! {
    /// Virtual time.
    pub static NOW: Cell<Instant> = Cell::new(Instant::now());
}

static KINDS: LazyLock<Vec<Capabilities>> = LazyLock::new(|| {
    let open = |pose: Loopback| pose.open(&Settings::default()).unwrap().info().capabilities;
    Loopback::poses().into_iter().chain([Loopback::new()]).map(open).collect()
});

pub fn pick<T: Copy>(rng: &mut Rng, among: &[T]) -> T {
    among[rng.usize(..among.len())]
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Weather {
    /// No connection breaks.
    Calm,
    /// Connections break, and all peers must ride that out.
    Rough,
    /// Connections break, and peers may be lost to it: some are not resilient, or an outage lasts.
    Fatal,
}

#[derive(Debug)]
pub struct Plan {
    pub nodes: usize,
    pub poses: Vec<Loopback>,
    pub weather: Weather,
    pub rates: Rates,
    /// The longest message, channel message or share of a window.
    pub largest: usize,
    pub actions: usize,
    /// About how many turns the endpoints get between two actions.
    pub pace: usize,
}

impl Plan {
    pub fn draw(rng: &mut Rng) -> Self {
        let largest = match rng.u32(..1000) {
            0 => 3 << 20,
            1..10 => 300_000,
            _ => pick(rng, &[40, 700, 3000, 10_000]),
        };
        let weather = pick(rng, &[Weather::Calm, Weather::Rough, Weather::Rough, Weather::Fatal]);
        let mut rate = |most: f64| if rng.bool() { 0.0 } else { rng.f64() * most };
        let rates = Rates {
            loss: rate(0.3),
            duplication: rate(0.2),
            reordering: rate(0.3),
            refusal: rate(0.3),
            delay: rate(0.5),
            cut: rate(if weather == Weather::Calm { 0.0 } else { 0.02 }),
            register_failure: rate(0.1),
            transfer_failure: rate(0.1),
        };
        let long = largest < 100_000 && rng.u32(..50) == 0;
        Self {
            nodes: pick(rng, &[2, 2, 2, 3, 3, 4]),
            poses: (0..rng.usize(1..=2)).map(|rank| pose(rng, rank, largest)).collect(),
            weather,
            rates,
            largest,
            actions: rng.usize(5..if long { 600 } else { 60 }),
            pace: pick(rng, &[1, 3, 8]),
        }
    }

    /// One endpoint's setup, and the faults of each of its providers.
    pub fn setup(&self, rng: &mut Rng) -> (Setup, Vec<Faults>) {
        let faults: Vec<_> = self.poses.iter().map(|_| Faults::new(rng.u64(..))).collect();
        let providers = self.poses.iter().zip(&faults).map(|(pose, faults)| {
            faults.set(self.rates);
            let faulty = faults.wrap(pose.clone());
            let faulty = if self.weather == Weather::Calm { faulty } else { faulty.breakable() };
            self.prepare(rng, &faulty)
        });
        let setup = Setup {
            providers: providers.collect(),
            own: self.prepare(rng, &Loopback::new()),
            budget: pick(rng, &[4 << 10, 4 << 10, 20_000, 1 << 20, 64 << 20]),
            allocation_limit: 1 << 30,
            peer_timeout: Duration::from_secs(if self.weather == Weather::Fatal {
                5
            } else {
                3600
            }),
            first_generation: pick(rng, &[0, 77, u32::MAX - 2]),
            wake: Arc::new(|| ()),
        };
        (setup, faults)
    }

    fn prepare(&self, rng: &mut Rng, provider: &dyn Provider) -> Prepared {
        use Rendezvous::*;
        let domain = provider.open(&Settings::default()).unwrap();
        let mut policies = Policies::derive(domain.info());
        policies.eager_limit = pick(rng, &[256, 1500, 8000, self.largest.clamp(256, 1 << 20)]);
        policies.mapped_limit = policies.mapped_limit.min(pick(rng, &[256, policies.eager_limit]));
        policies.registration = pick(rng, &[Registration::Cached, Registration::PerOperation]);
        policies.registration_budget = pick(rng, &[16 << 10, 1 << 30]);
        if self.weather == Weather::Fatal && rng.u32(..4) == 0 {
            policies.reliability = Reliability::Retransmit;
        }
        let rendezvous = pick(rng, &[Auto, Auto, Auto, Read, Write, Pipeline, Both]);
        if (Policies { rendezvous, ..policies }).check(domain.info()).is_ok() {
            policies.rendezvous = rendezvous;
        }
        Prepared::new(Offered { name: provider.name().into(), domain, policies }, || NOW.get())
    }
}

fn pose(rng: &mut Rng, rank: usize, largest: usize) -> Loopback {
    // The pose that can do the most has the most to go wrong.
    let richest = *KINDS.iter().max_by_key(|kind| kind.iter().count()).unwrap();
    let capabilities = if rng.u32(..5) == 0 { richest } else { pick(rng, &KINDS) };
    let packet = pick(rng, &[256, 700, 4096]).max(largest / 100);
    let limits = Limits {
        packet,
        inline: 0,
        gather: if capabilities.contains(Capabilities::PIECES) { 9 * packet } else { packet },
        transfer: pick(rng, &[4 * packet, 1 << 30]),
        lanes: rng.usize(1..4),
        registered: 1 << 40,
    };
    let costs = Costs {
        latency_ns: 0,
        poll_ns: pick(rng, &[2, 200]),
        packet_bytes: 4000,
        eager_bytes: 8000,
    };
    Loopback::posing(["best", "other"][rank], capabilities, limits)
        .queueing(pick(rng, &[1, 3, 16, 128]))
        .costing(costs)
}
