//! Endpoints that one thread drives in turn, as a caller of the provider would.
#![allow(dead_code, reason = "each test file uses a part")]

use std::{
    collections::BTreeMap,
    net::IpAddr,
    time::{Duration, Instant},
};

use weft_core::*;

pub const LOCAL: &str = "127.0.0.1";

pub struct End {
    pub endpoint: Box<dyn Endpoint>,
    pub packets: Vec<(ConnId, Vec<u8>)>,
    pub done: Vec<(Token, bool)>,
    pub failed: Vec<Error>,
    /// Added to the time that the endpoint is told.
    pub skipped: Duration,
    latest: BTreeMap<ConnId, usize>,
}

impl End {
    pub fn new() -> Self {
        Self::with(&Settings::default())
    }

    pub fn with(settings: &Settings) -> Self {
        Self {
            endpoint: weft_tcp::Tcp.open(settings).unwrap().endpoint().unwrap(),
            packets: Vec::new(),
            done: Vec::new(),
            failed: Vec::new(),
            skipped: Duration::ZERO,
            latest: BTreeMap::new(),
        }
    }

    pub fn offer(&mut self, leads: bool, local: &str, remote: &[&str]) -> (ConnId, Blob) {
        let parse = |text: &str| text.parse::<IpAddr>().unwrap();
        let (local, remote) = (vec![parse(local)], remote.iter().copied().map(parse).collect());
        self.endpoint.offer(&Route { reach: Reach::Network, leads, local, remote }).unwrap()
    }

    pub fn poll(&mut self) {
        let mut events = Events::default();
        self.endpoint.service(Instant::now() + self.skipped);
        self.endpoint.poll(&mut events);
        for packet in events.packets {
            self.latest.insert(packet.conn, self.packets.len());
            // SAFETY: it is copied before the next poll.
            self.packets.push((packet.conn, unsafe { packet.bytes.as_ref() }.to_vec()));
        }
        for notice in events.notices {
            match notice {
                Notice::Done { token, result, .. } => self.done.push((token, result.is_ok())),
                Notice::Failed(_, error) => self.failed.push(error),
                Notice::More(conn) => {
                    let mut room = vec![0; 100_000];
                    let len = self.endpoint.take(conn, &mut room);
                    self.packets[self.latest[&conn]].1.extend(&room[..len]);
                }
            }
        }
    }

    pub fn counter(&self, name: &str) -> u64 {
        let mut found = None;
        self.endpoint
            .counters(&mut |known, value| found = found.or((known == name).then_some(value)));
        found.unwrap()
    }
}

/// Repeats `step` until it says true.
#[track_caller]
pub fn until(mut step: impl FnMut() -> bool) {
    let start = Instant::now();
    while !step() {
        assert!(start.elapsed() < Duration::from_secs(60), "stuck");
        std::thread::yield_now();
    }
}

/// The port in a blob.
pub fn port(blob: &Blob) -> u16 {
    u16::from_le_bytes([blob.bytes[1], blob.bytes[2]])
}

/// Connects two offers, and sees a first packet through.
#[track_caller]
pub fn meet(a: &mut End, ab: (ConnId, Blob), b: &mut End, ba: (ConnId, Blob)) -> (ConnId, ConnId) {
    b.endpoint.connect(ba.0, ab.1).unwrap();
    a.endpoint.connect(ab.0, ba.1).unwrap();
    let mut sent = false;
    until(|| {
        a.poll();
        sent = sent || a.endpoint.send(ab.0, b"first", &[]);
        b.poll();
        assert_eq!((&a.failed[..], &b.failed[..]), (&[][..], &[][..]));
        !b.packets.is_empty()
    });
    assert_eq!(std::mem::take(&mut b.packets), [(ba.0, b"first".to_vec())]);
    (ab.0, ba.0)
}

pub fn join(a: &mut End, b: &mut End) -> (ConnId, ConnId) {
    let (ab, ba) = (a.offer(true, LOCAL, &[LOCAL]), b.offer(false, LOCAL, &[LOCAL]));
    meet(a, ab, b, ba)
}
