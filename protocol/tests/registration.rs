//! The registration policies, on a domain that counts and a clock that the test moves.

use std::{
    cell::Cell,
    collections::HashMap,
    ptr::NonNull,
    sync::{
        Arc, LazyLock, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use weft_core::{
    Access, Buffer, Capabilities, Costs, Domain, Endpoint, Error, ErrorKind, Info, Limits, Memory,
    MemoryRegion, Reach, Result,
};
use weft_protocol::{Lease, Policies, Registrar, Registration};

const KIB: usize = 1024;
const MIB: usize = 1024 * KIB;

thread_local!(static ELAPSED: Cell<Duration> = const { Cell::new(Duration::ZERO) });

fn advance(by: Duration) {
    ELAPSED.set(ELAPSED.get() + by);
}

/// Each reading takes 4 us, which is therefore what the copy of 64 KiB measures.
fn clock() -> Instant {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    advance(Duration::from_micros(4));
    *START + ELAPSED.get()
}

#[derive(Default)]
struct Ledger {
    /// The start, length and rights of each region.
    regions: HashMap<u64, (usize, usize, Access)>,
    made: u64,
    /// Regions with lower keys died with their device.
    live_from: u64,
    pinned: usize,
    limit: usize,
    cost: Duration,
}

struct Counting(Info, Arc<Mutex<Ledger>>);
struct Counted(u64, Arc<Mutex<Ledger>>);

impl Domain for Counting {
    fn info(&self) -> &Info {
        &self.0
    }

    fn endpoint(&self) -> Result<Box<dyn Endpoint>> {
        Err(Error::new(ErrorKind::Unsupported, "this domain only registers"))
    }

    unsafe fn register(&self, at: NonNull<[u8]>, access: Access) -> Result<Box<dyn MemoryRegion>> {
        let mut ledger = self.1.lock().unwrap();
        if ledger.pinned + at.len() > ledger.limit {
            return Err(Error::new(ErrorKind::Exhausted, "raise `ulimit -l`"));
        }
        advance(ledger.cost);
        let key = ledger.made;
        ledger.made += 1;
        ledger.pinned += at.len();
        ledger.regions.insert(key, (at.addr().get(), at.len(), access));
        Ok(Box::new(Counted(key, self.1.clone())))
    }
}

impl MemoryRegion for Counted {
    fn key(&self) -> u64 {
        self.0
    }

    fn is_live(&self) -> bool {
        self.0 >= self.1.lock().unwrap().live_from
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        let mut ledger = self.1.lock().unwrap();
        ledger.pinned -= ledger.regions.remove(&self.0).unwrap().1;
    }
}

struct Rig {
    registrar: Arc<Registrar>,
    ledger: Arc<Mutex<Ledger>>,
}

impl Rig {
    fn new(registration: Registration, budget: usize) -> Self {
        let info = Info {
            reach: Reach::Process,
            capabilities: Capabilities::REGISTRATION | Capabilities::GATHER,
            limits: Limits { registered: 32 * MIB, ..Limits::packets(4096) },
            costs: Costs { latency_ns: 1, poll_ns: 1, packet_bytes: 8192, eager_bytes: 8192 },
            detail: String::new(),
        };
        let policies =
            Policies { registration, registration_budget: budget, ..Policies::derive(&info) };
        let cost = Duration::from_micros(40);
        let ledger = Arc::new(Mutex::new(Ledger { limit: usize::MAX, cost, ..Ledger::default() }));
        let domain = Arc::new(Counting(info, ledger.clone()));
        Self { registrar: Registrar::new(domain, &policies, clock), ledger }
    }

    /// Leases part of `memory`, and checks that the region is live and covers it with `access`.
    fn lease_at(
        &self,
        memory: &mut Memory,
        at: usize,
        len: usize,
        access: Access,
    ) -> Result<Lease> {
        let range = NonNull::slice_from_raw_parts(memory.range_at(at).cast::<u8>(), len);
        // SAFETY: the domain never touches the memory.
        let lease = unsafe { self.registrar.lease(memory, range, access) }?;
        assert!(lease.region().is_live());
        let (start, covered, rights) = self.ledger.lock().unwrap().regions[&lease.region().key()];
        assert!(start <= range.addr().get() && range.addr().get() + len <= start + covered);
        assert_eq!(rights & Access::REMOTE_WRITE, access & Access::REMOTE_WRITE);
        assert!(rights.contains(access));
        Ok(lease)
    }

    fn lease(&self, memory: &mut Memory) -> Lease {
        self.lease_at(memory, 0, memory.len(), Access::REMOTE_READ).unwrap()
    }

    fn sends_without_copy(&self, memory: &mut Memory) -> bool {
        let range = memory.range_at(0);
        self.registrar.lease_if_frequent(memory, range).is_some()
    }

    fn made(&self) -> u64 {
        self.ledger.lock().unwrap().made
    }

    fn pinned(&self) -> usize {
        self.ledger.lock().unwrap().pinned
    }

    fn counter(&self, wanted: &str) -> u64 {
        let mut found = None;
        self.registrar
            .counters(&mut |name, value| found = found.or((name == wanted).then_some(value)));
        found.unwrap()
    }
}

fn buffer(len: usize) -> Memory {
    Buffer::zeroed(len).into()
}

#[test]
fn a_buffer_and_its_slices_share_one_registration_that_ends_with_them() {
    let rig = Rig::new(Registration::Cached, 8 * MIB);
    let mut front = Buffer::zeroed(64 * KIB);
    let mut slices = [front.split_off(KIB).into(), front.into()];
    for turn in 0..10 {
        rig.lease(&mut slices[turn % 2]);
    }
    assert_eq!((rig.made(), rig.counter("registration_hits")), (1, 9));
    drop(slices);
    assert_eq!((rig.pinned(), rig.counter("registration_cached_bytes")), (0, 0));
}

#[test]
fn what_cannot_be_cached_is_pinned_only_for_its_operation() {
    let cases = [
        (Registration::PerOperation, buffer(KIB), Access::REMOTE_READ),
        (Registration::Cached, buffer(KIB), Access::REMOTE_WRITE | Access::LOCAL_WRITE),
        (Registration::Cached, buffer(2 * MIB), Access::REMOTE_READ),
        (Registration::Cached, vec![0; KIB].into(), Access::REMOTE_READ),
        (Registration::Cached, bytes::Bytes::from(vec![0; KIB]).into(), Access::REMOTE_READ),
    ];
    for (policy, mut memory, access) in cases {
        let (rig, len) = (Rig::new(policy, MIB), memory.len());
        let lease = rig.lease_at(&mut memory, 1, len - 1, access).unwrap();
        assert_eq!(rig.pinned(), len - 1);
        drop(lease);
        assert_eq!(rig.pinned(), 0);
    }
}

#[test]
fn a_new_buffer_at_an_old_address_is_registered_anew() {
    let rig = Rig::new(Registration::Cached, MIB);
    let mut bytes = [0; 4096];
    for round in 0..3 {
        // SAFETY: `bytes` outlives the buffer, and nothing else uses it.
        let mut memory = unsafe { Buffer::from_raw(NonNull::from(&mut bytes[..]), ()) }.into();
        assert_eq!(rig.lease(&mut memory).region().key(), round);
    }
}

#[test]
fn the_oldest_idle_region_is_evicted_and_a_leased_one_never() {
    let rig = Rig::new(Registration::Cached, 32 * 68 * KIB);
    let mut all: Vec<_> = (0..100).map(|_| buffer(64 * KIB)).collect();
    let held = rig.lease(&mut all[0]).clone();
    for index in 2..100 {
        rig.lease(&mut all[1]);
        rig.lease(&mut all[index]);
    }
    assert_eq!(rig.made(), 100, "the buffer in steady use stayed too");
    assert_eq!(rig.lease(&mut all[0]).region().key(), held.region().key());
    assert!(rig.counter("registration_evictions") >= 66);
}

#[test]
fn a_hundred_thousand_buffers_cycle_under_a_small_budget() {
    for policy in [Registration::Cached, Registration::Predictive] {
        let (rig, mut random) = (Rig::new(policy, 256 * KIB), fastrand::Rng::with_seed(1));
        rig.ledger.lock().unwrap().limit = 256 * KIB;
        let mut kept: Vec<_> = (0..500).map(|_| Memory::Empty).collect();
        for _ in 0..100_000 {
            let slot = &mut kept[random.usize(..500)];
            *slot = buffer(random.usize(1..8 * KIB));
            rig.lease(slot);
        }
        assert_eq!(rig.made(), 100_000);
        drop(kept);
        assert_eq!(rig.pinned(), 0);
    }
}

#[test]
fn a_refusal_evicts_and_retries_until_nothing_is_idle() {
    let rig = Rig::new(Registration::Cached, 8 * MIB);
    rig.ledger.lock().unwrap().limit = 200 * KIB;
    let mut all: Vec<_> = (0..10).map(|_| buffer(64 * KIB)).collect();
    all.iter_mut().for_each(|memory| drop(rig.lease(memory)));
    let held: Vec<_> = all[..3].iter_mut().map(|memory| rig.lease(memory)).collect();
    let refused = rig.lease_at(&mut all[3], 0, 64 * KIB, Access::empty());
    assert_eq!(refused.err().unwrap().kind(), ErrorKind::Exhausted);
    assert!(rig.lease_at(&mut all[3], 0, KIB, Access::empty()).is_ok(), "the range alone fits");
    drop(held);
    rig.lease(&mut all[3]);
}

#[test]
fn a_range_that_could_never_be_pinned_evicts_nothing() {
    let (rig, mut kept) = (Rig::new(Registration::Cached, MIB), buffer(64 * KIB));
    rig.ledger.lock().unwrap().limit = 32 * MIB;
    rig.lease(&mut kept);
    let refused = rig.lease_at(&mut vec![0; 33 * MIB].into(), 0, 33 * MIB, Access::empty());
    assert_eq!(refused.err().unwrap().kind(), ErrorKind::Exhausted);
    assert_eq!(rig.pinned(), 64 * KIB);
}

#[test]
fn an_allocation_above_the_budget_is_cached_by_parts() {
    let (rig, mut pool) = (Rig::new(Registration::Cached, MIB), buffer(16 * MIB));
    for at in (0..16 * MIB - 5000).step_by(5000) {
        rig.lease_at(&mut pool, at, 5000, Access::empty()).unwrap();
        assert!(rig.pinned() <= MIB);
    }
    assert!(rig.counter("registration_hits") > 10 * rig.made());
}

#[test]
fn a_dead_region_or_a_missing_right_is_registered_again() {
    let (rig, mut memory) = (Rig::new(Registration::Cached, MIB), buffer(KIB));
    let local = rig.lease_at(&mut memory, 0, KIB, Access::empty()).unwrap();
    assert!(!rig.ledger.lock().unwrap().regions[&0].2.contains(Access::REMOTE_READ));
    assert_eq!(rig.lease(&mut memory).region().key(), 1);
    drop(local);
    rig.ledger.lock().unwrap().live_from = 2;
    assert_eq!(rig.lease(&mut memory).region().key(), 2);
    assert_eq!(rig.pinned(), KIB);
    let Rig { registrar, ledger } = rig;
    drop(registrar);
    assert_eq!(
        ledger.lock().unwrap().pinned,
        0,
        "buffers pin nothing for a registrar that is gone"
    );
}

#[test]
fn one_shot_eager_buffers_are_never_registered() {
    let rig = Rig::new(Registration::Cached, 8 * MIB);
    let mut pool = Buffer::zeroed(1000 * KIB);
    for left in (0..1000).rev() {
        assert!(!rig.sends_without_copy(&mut buffer(8 * KIB)));
        assert!(!rig.sends_without_copy(&mut pool.split_off(left * KIB).into()));
    }
    assert_eq!(rig.made(), 0);
}

#[test]
fn an_eager_buffer_is_registered_once_its_copies_cost_more_than_that() {
    // A copy of 8 KiB measures 0.5 us, and a registration 4 us more than the domain takes.
    for (cost_us, copies) in [(6, 20), (96, 200)] {
        let (rig, mut memory) = (Rig::new(Registration::Cached, MIB), buffer(8 * KIB));
        rig.ledger.lock().unwrap().cost = Duration::from_micros(cost_us);
        let copied = (0..1000).filter(|_| !rig.sends_without_copy(&mut memory)).count();
        assert_eq!((copied, rig.counter("registrations")), (copies, 1));
    }
}

/// What a run of `steps`, each a buffer and the pause after its use, came to past its first quarter.
struct Outcome {
    mean_pinned: f64,
    hit_share: f64,
    /// Over the whole run.
    inline: u64,
}

fn run(policy: Registration, steps: &[(usize, Duration)]) -> Outcome {
    let rig = Rig::new(policy, 64 * MIB);
    let woken = Arc::new(AtomicBool::new(false));
    let flag = woken.clone();
    rig.registrar.set_waker(Box::new(move || flag.store(true, Relaxed)));
    let mut buffers: Vec<_> = (0..16).map(|_| buffer(64 * KIB)).collect();
    let (mut due, mut area, mut time, mut early_hits) = (None, 0.0, 0.0, 0);
    let warm_up = steps.len() / 4;
    for (step, &(index, pause)) in steps.iter().enumerate() {
        if step == warm_up {
            (area, time, early_hits) = (0.0, 0.0, rig.counter("registration_hits"));
        }
        rig.lease(&mut buffers[index]);
        let end = clock() + pause;
        while clock() < end {
            // The helper runs only when it is woken or due, as the real one does.
            if woken.swap(false, Relaxed) || due.is_some_and(|due| due <= clock()) {
                due = rig.registrar.tend();
            }
            let stretch = due.map_or(end, |due| due.min(end)) - clock();
            area += rig.pinned() as f64 * stretch.as_secs_f64();
            time += stretch.as_secs_f64();
            advance(stretch);
        }
    }
    let hits = rig.counter("registration_hits") - early_hits;
    Outcome {
        mean_pinned: area / time,
        hit_share: hits as f64 / (steps.len() - warm_up) as f64,
        inline: rig.counter("registrations_inline"),
    }
}

/// Forty rounds of eight phases, each of which uses its own two buffers `uses` times, 20% early or late.
fn phases(seed: u64, uses: usize) -> Vec<(usize, Duration)> {
    let mut random = fastrand::Rng::with_seed(seed);
    let step = |n| (n / (2 * uses) % 8 * 2 + n % 2, Duration::from_micros(random.u64(4000..6000)));
    (0..40 * 16 * uses).map(step).collect()
}

#[test]
fn prediction_pins_under_two_fifths_and_is_ready_for_nineteen_uses_in_twenty() {
    for seed in 0..30 {
        let mut steps = phases(seed, 1 + seed as usize % 5);
        if seed % 2 == 0 {
            steps[3].1 = Duration::from_millis(300);
        }
        let (cached, predictive) =
            (run(Registration::Cached, &steps), run(Registration::Predictive, &steps));
        let share = predictive.mean_pinned / cached.mean_pinned;
        assert!(share <= 0.4, "seed {seed} pinned {share}");
        assert!(predictive.hit_share >= 0.95, "seed {seed} hit {}", predictive.hit_share);
    }
}

#[test]
fn with_no_pattern_prediction_registers_inline_no_more_than_the_cache() {
    for seed in 0..100 {
        let mut random = fastrand::Rng::with_seed(seed);
        let buffers = random.usize(2..=16);
        let step = |_| (random.usize(..buffers), Duration::from_micros(random.u64(..20_000)));
        let steps: Vec<_> = (0..1000).map(step).collect();
        let inline = |policy| run(policy, &steps).inline;
        assert_eq!(inline(Registration::Predictive), inline(Registration::Cached), "seed {seed}");
    }
}

#[test]
fn threads_share_buffers_and_a_tight_budget() {
    let rig = Rig::new(Registration::Predictive, 64 * KIB);
    let shared: Vec<_> = (0..20).map(|_| Arc::new(Buffer::zeroed(6 * KIB))).collect();
    let (done, finished) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        std::thread::scope(|scope| {
            for seed in 0..4 {
                let (rig, shared, mut random) = (&rig, &shared, fastrand::Rng::with_seed(seed));
                scope.spawn(move || {
                    for _ in 0..5000 {
                        let _held = rig.lease(&mut shared[random.usize(..20)].clone().into());
                        rig.lease(&mut buffer(6 * KIB));
                        rig.registrar.tend();
                        assert!(rig.counter("registration_cached_bytes") <= 64 * KIB as u64);
                    }
                });
            }
        });
        drop(shared);
        done.send(rig.pinned()).unwrap();
    });
    assert_eq!(finished.recv_timeout(Duration::from_secs(120)), Ok(0));
}
