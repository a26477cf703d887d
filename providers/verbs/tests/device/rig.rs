//! Endpoints on the guest's two devices, driven by one thread that sleeps on their descriptors.

use std::{
    collections::HashMap,
    process::Command,
    ptr::NonNull,
    sync::Arc,
    time::{Duration, Instant},
};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use weft_core::*;
use weft_verbs::{Mode, Verbs};

pub const ALL: [Mode; 3] = [Mode::Rc, Mode::Srq, Mode::Ud];
pub const RELIABLE: [Mode; 2] = [Mode::Rc, Mode::Srq];
pub const WATCHDOG: Duration = Duration::from_secs(120);

pub fn on(device: &str) -> Settings {
    assert!(std::env::var_os("WEFT_GUEST").is_some(), "run this by `cargo xtask verbs provider`");
    Settings::default().with("verbs.device", Value::Text(device.into()))
}

pub fn sh(script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

pub fn route(leads: bool) -> Route {
    Route { reach: Reach::Network, leads, local: Vec::new(), remote: Vec::new() }
}

/// An endpoint, and all that it has reported.
pub struct Side {
    pub endpoint: Box<dyn Endpoint>,
    pub domain: Arc<dyn Domain>,
    pub packets: Vec<(ConnId, Vec<u8>)>,
    pub done: HashMap<u64, Result<usize>>,
    pub failed: HashMap<ConnId, Error>,
}

impl Side {
    pub fn new(mode: Mode, settings: &Settings) -> Self {
        let domain = Verbs::new(mode).open(settings).unwrap();
        let (done, failed) = Default::default();
        Self { endpoint: domain.endpoint().unwrap(), domain, packets: Vec::new(), done, failed }
    }

    pub fn poll(&mut self) {
        let mut events = Events::default();
        self.endpoint.poll(&mut events);
        for packet in events.packets {
            // SAFETY: there has been no other poll since.
            self.packets.push((packet.conn, unsafe { packet.bytes.as_ref() }.to_vec()));
        }
        for notice in events.notices {
            let first = match notice {
                Notice::Done { token, result, .. } => self.done.insert(token.0, result).is_none(),
                Notice::Failed(conn, error) => self.failed.insert(conn, error).is_none(),
                Notice::More(_) => unreachable!("verbs has no pieces"),
            };
            assert!(first, "a notice came twice");
        }
    }

    pub fn count(&self, wanted: &str) -> u64 {
        let mut found = None;
        self.endpoint
            .counters(&mut |name, value| found = found.or((name == wanted).then_some(value)));
        found.unwrap()
    }

    /// Whether its descriptor becomes readable within `limit`.
    pub fn wakes(&self, limit: Duration) -> bool {
        readable(&[self], limit)
    }
}

fn readable(sides: &[&Side], limit: Duration) -> bool {
    let fd = |side: &&Side| side.endpoint.wait_fd().try_clone_to_owned().unwrap();
    let fds: Vec<_> = sides.iter().map(fd).collect();
    let mut fds: Vec<_> = fds.iter().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
    poll(&mut fds, Some(&Timespec::try_from(limit).unwrap())).unwrap() > 0
}

/// Drives `sides` until `reached`, sleeping whenever they allow it.
#[track_caller]
pub fn until<const N: usize>(
    mut sides: [&mut Side; N],
    mut reached: impl FnMut(&mut [&mut Side; N]) -> bool,
) {
    let start = Instant::now();
    loop {
        sides.iter_mut().for_each(|side| side.poll());
        if reached(&mut sides) {
            return;
        }
        assert!(start.elapsed() < WATCHDOG, "no end in sight; failed: {:?}", sides[0].failed);
        let due = sides.iter_mut().filter_map(|side| side.endpoint.service(Instant::now())).min();
        let idle = sides.iter_mut().all(|side| side.endpoint.arm());
        let sides = sides.each_ref().map(|side| &**side);
        if idle {
            readable(
                &sides,
                due.map_or(WATCHDOG, |due| due.saturating_duration_since(Instant::now())),
            );
        }
    }
}

type Offer = fn(&mut (dyn Endpoint + 'static), &Route) -> Result<(ConnId, Blob)>;

pub fn join_by(offer: Offer, a: &mut Side, b: &mut Side) -> (ConnId, ConnId) {
    let (at_a, from_a) = offer(&mut *a.endpoint, &route(true)).unwrap();
    let (at_b, from_b) = offer(&mut *b.endpoint, &route(false)).unwrap();
    b.endpoint.connect(at_b, from_a).unwrap();
    a.endpoint.connect(at_a, from_b).unwrap();
    (at_a, at_b)
}

pub fn join(a: &mut Side, b: &mut Side) -> (ConnId, ConnId) {
    join_by(Endpoint::offer, a, b)
}

/// One side on each device, and their connection.
pub fn pair(mode: Mode) -> (Side, Side, ConnId, ConnId) {
    let (mut a, mut b) = (Side::new(mode, &on("rxe0")), Side::new(mode, &on("rxe1")));
    let (at_a, at_b) = join(&mut a, &mut b);
    (a, b, at_a, at_b)
}

pub fn numbered(number: usize, len: usize) -> Vec<u8> {
    (0..len).map(|at| (number * 31 + at + (at >> 8)) as u8).collect()
}

/// Sends a packet of each of `sizes`, at most 16 ahead, and checks what arrives.
#[track_caller]
pub fn stream(a: &mut Side, b: &mut Side, conn: ConnId, sizes: &[usize]) {
    let mut sent = 0;
    until([a, b], |[a, b]| {
        while sent < sizes.len().min(b.packets.len() + 16)
            && a.endpoint.send(conn, &[], &numbered(sent, sizes[sent]))
        {
            sent += 1;
        }
        b.packets.len() == sizes.len()
    });
    for (number, (_, packet)) in b.packets.drain(..).enumerate() {
        assert!(packet == numbered(number, sizes[number]), "packet {number} is wrong");
    }
}

/// Registered memory with every right.
pub struct Pinned {
    pub region: Box<dyn MemoryRegion>,
    range: NonNull<[u8]>,
    _owner: Vec<u8>,
}

impl Pinned {
    pub fn new(side: &Side, mut bytes: Vec<u8>) -> Self {
        let range = NonNull::from(&mut bytes[..]);
        // SAFETY: the bytes are dropped after the region.
        let region = unsafe { side.domain.register(range, Access::all()) }.unwrap();
        Self { region, range, _owner: bytes }
    }

    pub fn span(&self) -> Span<'_> {
        Span { range: self.range, region: Some(&*self.region) }
    }

    pub fn copy(&self) -> Vec<u8> {
        // SAFETY: tests look only while no operation is under way.
        unsafe { self.range.as_ref() }.to_vec()
    }
}
