//! Two wrapped loopbacks, with a seeded bad network between them and a clock that jumps.

use std::time::{Duration, Instant};

use fastrand::Rng;
use weft_core::*;
use weft_loopback::Loopback;

const TICK: Duration = Duration::from_micros(100);
const CONN: ConnId = ConnId(0);

/// Each end is connected to `relay`, on the connection of its own index.
struct Network {
    ends: [Box<dyn Endpoint>; 2],
    relay: Box<dyn Endpoint>,
    flying: Vec<(Instant, ConnId, Vec<u8>)>,
    rng: Rng,
    now: Instant,
    /// Out of 100.
    loss: u32,
    doubling: u32,
    delay: Duration,
    jitter: u32,
    got: [Vec<Vec<u8>>; 2],
    failed: [Option<ErrorKind>; 2],
}

fn poll(endpoint: &mut dyn Endpoint) -> (Vec<(ConnId, Vec<u8>)>, Vec<Notice>) {
    let mut events = Events::default();
    endpoint.poll(&mut events);
    // SAFETY: the packets are copied before the next poll.
    let copy = |packet: &Packet| (packet.conn, unsafe { packet.bytes.as_ref() }.to_vec());
    (events.packets.iter().map(copy).collect(), events.notices)
}

impl Network {
    fn new(seed: u64, depth: usize) -> Self {
        let pose = Loopback::posing("lossy", Capabilities::empty(), Limits::packets(512));
        let domain = pose.queueing(depth).open(&Settings::default()).unwrap();
        let route = Route { reach: Reach::Process, leads: true, local: vec![], remote: vec![] };
        let mut relay = domain.endpoint().unwrap();
        let ends = [(); 2].map(|()| {
            let mut end = super::reliable(domain.endpoint().unwrap(), domain.info());
            let (near, far) = (end.offer(&route).unwrap(), relay.offer(&route).unwrap());
            relay.connect(far.0, near.1).unwrap();
            end.connect(near.0, far.1).unwrap();
            end
        });
        Self {
            ends,
            relay,
            flying: Vec::new(),
            rng: Rng::with_seed(seed),
            now: Instant::now(),
            loss: 0,
            doubling: 0,
            delay: Duration::ZERO,
            jitter: 0,
            got: Default::default(),
            failed: [None; 2],
        }
    }

    fn step(&mut self, time: Duration) {
        self.now += time;
        for (from, bytes) in poll(&mut *self.relay).0 {
            for _ in 0..1 + u32::from(self.rng.u32(..100) < self.doubling) {
                let due = self.now + self.delay + TICK * self.rng.u32(..=self.jitter);
                if self.rng.u32(..100) >= self.loss {
                    self.flying.push((due, ConnId(1 - from.0), bytes.clone()));
                }
            }
        }
        self.flying.retain(|(due, to, bytes)| *due > self.now || !self.relay.send(*to, bytes, &[]));
        for (side, end) in self.ends.iter_mut().enumerate() {
            end.service(self.now);
            let (packets, notices) = poll(&mut **end);
            self.got[side].extend(packets.into_iter().map(|(_, bytes)| bytes));
            if let [Notice::Failed(_, error)] = &notices[..] {
                self.failed[side] = Some(error.kind());
            }
        }
    }

    /// Sends `counts` packets from the two ends, checks them, and returns how long that took.
    fn stream(&mut self, counts: [usize; 2]) -> Duration {
        let packet = |n: usize| n.to_le_bytes().repeat(1 + n % 61);
        let (start, mut sent) = (self.now, [0; 2]);
        while self.got[1].len() < counts[0] || self.got[0].len() < counts[1] {
            for (side, end) in self.ends.iter_mut().enumerate() {
                while sent[side] < counts[side] && end.send(CONN, &packet(sent[side]), &[]) {
                    sent[side] += 1;
                }
            }
            self.step(TICK);
            assert!(self.now - start < Duration::from_secs(60) && self.failed == [None; 2]);
        }
        for (got, count) in self.got.iter_mut().rev().zip(counts) {
            assert!(got.drain(..).eq((0..count).map(packet)));
        }
        self.now - start
    }

    fn counter(&self, side: usize, name: &str) -> u64 {
        let mut found = None;
        self.ends[side]
            .counters(&mut |known, value| found = found.or((known == name).then_some(value)));
        found.unwrap()
    }
}

#[test]
fn packets_arrive_once_and_in_order_under_loss_doubling_and_reordering() {
    for seed in 0..60 {
        println!("seed {seed}");
        let mut network = Network::new(seed, [2, 16, 256][seed as usize % 3]);
        (network.loss, network.doubling, network.jitter) = (5 + seed as u32 / 2, 15, 6);
        network.stream([300, 200]);
        for fault in ["datagrams_retransmitted", "datagrams_duplicated", "datagrams_reordered"] {
            assert!(network.counter(0, fault) > 0, "no {fault}");
        }
        network.loss = 0;
        (0..100).for_each(|_| network.step(TICK * 100));
        assert_eq!(network.got, [[[0; 0]; 0]; 2]);
        for side in 0..2 {
            assert_eq!(network.counter(side, "datagram_window_bytes"), 0);
            assert_eq!(network.ends[side].service(network.now), None);
        }
    }
}

#[test]
fn only_what_was_lost_is_sent_again() {
    let mut network = Network::new(1, 256);
    network.loss = 10;
    network.stream([5000, 0]);
    assert!((400..750).contains(&network.counter(0, "datagrams_retransmitted")));
    assert!(network.counter(0, "datagram_timeouts") < 200);
}

#[test]
fn the_window_opens_and_the_timer_learns_a_slow_path() {
    let mut network = Network::new(1, 256);
    network.delay = Duration::from_millis(20);
    network.stream([100, 0]);
    let learning = network.counter(0, "datagram_timeouts");
    let took = network.stream([2560, 0]);
    assert!(took < 25 * 2 * network.delay, "{took:?}");
    assert_eq!(network.counter(0, "datagram_timeouts"), learning);
    assert!(network.counter(1, "datagram_acks_sent") < 300);
}

#[test]
fn replies_carry_the_acknowledgements() {
    let mut network = Network::new(1, 256);
    for _ in 0..100 {
        network.stream([1, 0]);
        network.stream([0, 1]);
    }
    assert_eq!([0, 1].map(|side| network.counter(side, "datagram_acks_sent")), [0, 0]);
}

#[test]
fn a_silent_peer_fails_after_two_seconds_of_backing_off() {
    let mut network = Network::new(1, 256);
    network.loss = 100;
    while network.ends[0].send(CONN, b"anyone?", &[]) {}
    let ticks = (1..4000).find(|_| {
        network.step(TICK * 10);
        network.failed[0].is_some()
    });
    assert!((2000..2200).contains(&ticks.unwrap()), "{ticks:?}");
    assert_eq!(network.failed, [Some(ErrorKind::TimedOut), None]);
    assert!((20..40).contains(&network.counter(0, "datagrams_retransmitted")));
}

#[test]
fn our_own_pauses_are_not_held_against_the_peer() {
    let mut network = Network::new(1, 256);
    network.loss = 100;
    assert!(network.ends[0].send(CONN, b"late", &[]));
    (0..10).for_each(|_| network.step(Duration::from_secs(3600)));
    network.loss = 0;
    (0..300).for_each(|_| network.step(TICK * 10));
    assert_eq!((network.failed, &network.got[1][..]), ([None; 2], &[b"late".to_vec()][..]));
}

#[test]
fn an_opened_window_keeps_its_sender_awake() {
    let mut network = Network::new(1, 256);
    while network.ends[0].send(CONN, b"fill", &[]) {}
    network.step(TICK);
    while !network.ends[0].arm() {
        poll(&mut *network.ends[0]);
    }
    network.step(TICK);
    assert!(!network.ends[0].arm());
    assert!(network.ends[0].send(CONN, b"more", &[]));
}

#[test]
fn junk_is_counted_and_holds_no_more_than_a_window() {
    let mut network = Network::new(1, 256);
    for _ in 0..20_000 {
        let rng = &mut network.rng;
        let mut word = || [rng.u64(..), rng.u64(..200), rng.u64(..4), 1 << 63][rng.usize(..4)];
        let junk = [word(), word(), word(), word(), word()].map(u64::to_le_bytes);
        let len = if rng.bool() { 40 } else { rng.usize(1..40) };
        network.relay.send(CONN, &junk.as_flattened()[..len], &[]);
        network.ends[0].send(CONN, b"sound", &[]);
        network.step(Duration::from_micros(1));
    }
    assert!(network.counter(0, "datagrams_malformed") > 10_000);
    assert!(network.counter(0, "datagram_window_bytes") < 64 << 10);
}
