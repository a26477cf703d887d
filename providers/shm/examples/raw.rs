//! Times the provider alone, between two pinned threads: `raw [latency|stream] SIZE...`.
//!
//! Each figure stands beside the time that a cache line took between the two cores just before it.

use std::{
    hint::black_box,
    sync::atomic::{AtomicU64, Ordering},
    time::Instant,
};

use rustix::thread::{CpuSet, sched_setaffinity};
use weft_core::{ConnId, Endpoint, Events, Provider, Reach, Result, Route, Settings};

const HEAD: [u8; 16] = [1; 16];

#[repr(align(128))]
struct Counter(AtomicU64);
static STEPS: [Counter; 2] = [const { Counter(AtomicU64::new(0)) }; 2];

struct Side {
    me: usize,
    steps: u64,
    endpoint: Box<dyn Endpoint>,
    conn: ConnId,
    packet: usize,
    events: Events,
}

impl Side {
    /// One round trip of a cache line, which also brings the two sides into step.
    fn bounce(&mut self) {
        self.steps += 1;
        for (turn, Counter(steps)) in STEPS.iter().enumerate() {
            if turn == self.me {
                steps.store(self.steps, Ordering::Release);
            }
            while steps.load(Ordering::Acquire) < self.steps {}
        }
    }

    /// Nanoseconds for each of `count` runs of `work`, after a tenth as many to warm up.
    fn time(&mut self, count: usize, mut work: impl FnMut(&mut Self, usize)) -> f64 {
        work(self, count / 10 + 1);
        self.bounce();
        let start = Instant::now();
        work(self, count);
        self.bounce();
        start.elapsed().as_nanos() as f64 / count as f64
    }

    fn send(&mut self, message: &[u8]) {
        if let Ok(small) = <&[u8; 8]>::try_from(message) {
            loop {
                if let Some(room) = self.endpoint.reserve(self.conn, HEAD.len() + 8) {
                    room[..16].copy_from_slice(&HEAD);
                    room[16..24].copy_from_slice(small);
                    return self.endpoint.commit(self.conn, HEAD.len() + 8);
                }
            }
        }
        let (first, rest) = message.split_at(message.len().min(self.packet - HEAD.len()));
        while !self.endpoint.send(self.conn, &HEAD, first) {}
        for piece in rest.chunks(self.packet) {
            while !self.endpoint.send(self.conn, &[], piece) {}
        }
    }

    fn receive(&mut self, into: &mut [u8], mut count: usize) {
        let mut at = 0;
        while count > 0 {
            self.events.packets.clear();
            self.endpoint.poll(&mut self.events);
            for packet in &self.events.packets {
                // SAFETY: readable until the next poll.
                let mut bytes = unsafe { packet.bytes.as_ref() };
                if at == 0 {
                    // As in a real protocol, the head says where the rest goes.
                    bytes = &bytes[usize::from(bytes[0]) * HEAD.len()..];
                }
                into[at..at + bytes.len()].copy_from_slice(bytes);
                at += bytes.len();
                if at == black_box(&mut *into).len() {
                    (at, count) = (0, count - 1);
                }
            }
        }
    }

    fn run(mut self, latency: bool, sizes: &[usize]) {
        let mut cpus = CpuSet::new();
        cpus.set(self.me);
        sched_setaffinity(None, &cpus).expect("two cores");
        for &size in sizes {
            let (out, mut into) = (vec![7; size], vec![1; size]);
            let line = self.time(5000, |side, count| (0..count).for_each(|_| side.bounce())) / 2.0;
            let count =
                if latency { 30_000_000 / (size + 2000) } else { 500_000_000 / (size + 500) };
            let ns = self.time(count + 1, |side, count| match (latency, side.me) {
                (true, me) => (0..2 * count).for_each(|turn| {
                    if turn % 2 == me { side.send(&out) } else { side.receive(&mut into, 1) }
                }),
                (false, 0) => (0..count).for_each(|_| side.send(&out)),
                (false, _) => side.receive(&mut into, count),
            });
            match (self.me, latency) {
                (0, true) => println!("{size} B: {:.0} ns one way; line {line:.0} ns", ns / 2.0),
                (0, false) => println!(
                    "{size} B: {:.1} M/s, {:.1} GB/s; line {line:.0} ns",
                    1e3 / ns,
                    size as f64 / ns
                ),
                _ => {}
            }
        }
    }
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let latency = arguments.next().is_none_or(|test| test == "latency");
    let sizes: Vec<usize> = arguments.map(|size| size.parse().expect("a size in bytes")).collect();
    let domain = weft_shm::Shm.open(&Settings::default())?;
    let open = |me| {
        let route = Route { reach: Reach::Host, leads: me == 0, local: vec![], remote: vec![] };
        let mut endpoint = domain.endpoint()?;
        let (conn, blob) = endpoint.offer(&route)?;
        let packet = domain.info().limits.packet;
        Result::<_>::Ok((
            Side { me, steps: 0, endpoint, conn, packet, events: Events::default() },
            blob,
        ))
    };
    let ((mut first, to_second), (mut second, to_first)) = (open(0)?, open(1)?);
    second.endpoint.connect(second.conn, to_second)?;
    first.endpoint.connect(first.conn, to_first)?;
    std::thread::scope(|scope| {
        scope.spawn(|| second.run(latency, &sizes));
        first.run(latency, &sizes);
    });
    Ok(())
}
