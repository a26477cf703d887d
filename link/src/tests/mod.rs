//! Endpoints on real sockets. Those that pose as different hosts meet over loopback TCP.

mod faults;
mod meeting;
mod names;
mod one_way;
mod processes;
mod strangers;

use std::{
    cell::Cell,
    collections::HashSet,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    os::fd::{AsFd, AsRawFd},
    path::PathBuf,
    thread,
    time::{Duration, Instant},
};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use weft_core::{Blob, Error, Result, Route};

use crate::{
    Address, Event, LinkId, Links, Name, Options, host::HostId, links::Role, proof::random,
    socket::Socket,
};

const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
const WATCHDOG: Duration = Duration::from_secs(90);

/// The time that the endpoints are told. It skips most of any stall of this thread, which would
/// otherwise count against peers that had no chance to answer.
fn now() -> Instant {
    thread_local!(static TOLD_AND_REAL: Cell<[Instant; 2]> = Cell::new([Instant::now(); 2]));
    let ([told, before], real) = (TOLD_AND_REAL.get(), Instant::now());
    let told = told + (real - before).min(Duration::from_millis(20));
    TOLD_AND_REAL.set([told, real]);
    told
}

fn options() -> Options {
    Options { bind: Some(LOOPBACK), ..Options::default() }
}

fn no_network() -> Options {
    Options { network: false, ..options() }
}

fn impatient() -> Options {
    Options { peer_timeout: Duration::from_secs(2), ..options() }
}

/// An endpoint, with a record of its events that checks their order.
struct End {
    links: Links,
    up: Vec<(LinkId, Address, Route)>,
    messages: Vec<Blob>,
    down: Vec<Error>,
    gone: HashSet<LinkId>,
    named: Vec<Result<LinkId>>,
    live: HashSet<LinkId>,
    /// The first letter of each event.
    story: String,
}

impl End {
    fn near(options: Options) -> Self {
        Self::new(Links::open(options).unwrap())
    }

    fn far(options: Options) -> Self {
        Self::new(Links::open_on(HostId(random()), options).unwrap())
    }

    fn new(links: Links) -> Self {
        Self {
            links,
            up: Vec::new(),
            messages: Vec::new(),
            down: Vec::new(),
            gone: HashSet::new(),
            named: Vec::new(),
            live: HashSet::new(),
            story: String::new(),
        }
    }

    fn address(&self) -> Address {
        self.links.address()
    }

    fn dial(&mut self, address: Address) -> LinkId {
        self.links.dial(&address, now())
    }

    fn dial_name(&mut self, name: &Name) {
        self.links.dial_name(name, now());
    }

    fn listen(&mut self, name: &str) -> Name {
        self.links.listen(&name.parse().unwrap()).unwrap()
    }

    fn link(&self) -> LinkId {
        self.up.last().unwrap().0
    }

    fn send(&mut self, link: LinkId, bytes: &[u8]) {
        self.links.send(link, Blob { bytes: bytes.into(), descriptors: Vec::new() });
    }

    /// Polls only if the descriptor or the deadline asks for it, so that a lost wake-up hangs a test.
    fn poll(&mut self) -> bool {
        let now = now();
        if !self.is_readable() && self.links.deadline().is_none_or(|deadline| deadline > now) {
            return false;
        }
        let mut events = Vec::new();
        self.links.poll(now, &mut events);
        for event in events {
            self.record(event);
        }
        true
    }

    fn record(&mut self, event: Event) {
        match event {
            Event::Up { link, address, route } => {
                assert!(self.live.insert(link) && !self.gone.contains(&link));
                self.story.push('U');
                self.up.push((link, address, route));
            }
            Event::Message { link, blob } => {
                assert!(self.live.contains(&link));
                self.story.push('M');
                self.messages.push(blob);
            }
            Event::Down { link, error } => {
                assert!(!self.gone.contains(&link));
                self.live.remove(&link);
                self.story.push('D');
                self.down.push(error);
            }
            Event::Gone { link } => {
                assert!(self.gone.insert(link));
                self.live.remove(&link);
                self.story.push('G');
            }
            Event::Named { result, .. } => {
                self.story.push('N');
                self.named.push(result);
            }
        }
    }

    fn is_readable(&self) -> bool {
        shows(self.links.wait_fd(), PollFlags::IN)
    }

    /// The socket that carries its only link.
    fn carrier(&self) -> &Socket {
        let mut connections = self.links.connections.values();
        &connections.find(|c| matches!(c.role, Role::Carrier(_))).unwrap().stream.socket
    }

    fn is_empty(&self) -> bool {
        let Links { connections, links, peers, dials, timers, door, .. } = &self.links;
        connections.len() + links.len() + peers.len() + dials.len() + timers.len() == 0
            && door.callers.len() == 0
    }

    /// Resets its TCP connections, as a firewall might. Returns how many carried a link.
    fn reset(&self) -> usize {
        let connections = self.links.connections.values();
        let reset = connections.filter(|c| rustix::net::connect_unspec(&c.stream.socket).is_ok());
        reset.filter(|connection| matches!(connection.role, Role::Carrier(_))).count()
    }
}

fn shows(fd: impl AsFd, flags: PollFlags) -> bool {
    let mut fds = [PollFd::new(&fd, flags)];
    poll(&mut fds, Some(&Timespec::default())).is_ok() && fds[0].revents().contains(flags)
}

/// Polls `ends` until `done`.
fn run<const N: usize>(mut ends: [&mut End; N], mut done: impl FnMut(&[&mut End; N]) -> bool) {
    let start = Instant::now();
    while !done(&ends) {
        let stories = || ends.iter().map(|end| (&end.story, &end.down)).collect::<Vec<_>>();
        assert!(start.elapsed() < WATCHDOG, "stuck at {:?}", stories());
        if ends.iter_mut().map(|end| end.poll()).filter(|&polled| polled).count() == 0 {
            thread::sleep(Duration::from_micros(500));
        }
    }
}

fn run_for<const N: usize>(ends: [&mut End; N], time: Duration) {
    let start = now();
    run(ends, |_| now() - start > time);
}

fn connect(a: &mut End, b: &mut End) {
    let (before_a, before_b) = (a.up.len(), b.up.len());
    a.dial(b.address());
    run([a, b], |[a, b]| a.up.len() > before_a && b.up.len() > before_b);
}

/// Passes a message each way on the latest link.
fn converse(a: &mut End, b: &mut End) {
    let (before_a, before_b) = (a.messages.len(), b.messages.len());
    a.send(a.link(), b"ping");
    b.send(b.link(), b"pong");
    run([a, b], |[a, b]| a.messages.len() > before_a && b.messages.len() > before_b);
    assert_eq!(a.messages[before_a].bytes, b"pong");
    assert_eq!(b.messages[before_b].bytes, b"ping");
}

/// A client that came to `name` and cannot be dialled, and its server.
fn came_by_name(name: &str) -> (End, End) {
    let (mut client, mut server) = (End::far(no_network()), End::far(no_network()));
    client.dial_name(&server.listen(name));
    run([&mut client, &mut server], |[client, server]| client.story == "UN" && watches(server));
    (client, server)
}

/// Whether `end` has a lifeline.
fn watches(end: &End) -> bool {
    end.links.connections.values().any(|c| matches!(c.role, Role::Lifeline(_)))
}

/// A pair over a Unix socket and a pair over TCP.
fn pairs() -> [(End, End); 2] {
    [End::near, End::far].map(|open| (open(options()), open(options())))
}

fn socket_address(name: &Name) -> SocketAddr {
    name.to_string().parse().unwrap()
}

/// Makes the kernel drop every packet for `socket` unanswered, as if its host were gone.
/// False, with a note that the case is skipped, if the kernel keeps that for privileged users.
#[must_use]
fn black_hole(socket: impl AsFd) -> bool {
    let mut drop_all = libc::sock_filter { code: libc::BPF_RET as u16, jt: 0, jf: 0, k: 0 };
    let program = libc::sock_fprog { len: 1, filter: &mut drop_all };
    let (fd, len) = (socket.as_fd().as_raw_fd(), size_of_val(&program) as libc::socklen_t);
    let value = (&raw const program).cast();
    // SAFETY: the program is valid for the call, which copies it.
    let set = unsafe { libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, value, len) };
    if set != 0 {
        assert_eq!(std::io::Error::last_os_error().kind(), std::io::ErrorKind::PermissionDenied);
        let test = std::thread::current().name().unwrap_or_default().to_owned();
        // Written directly, since the harness hides what a passing test prints.
        let note =
            format!("skipped the black hole of {test}: a TCP filter needs CAP_NET_ADMIN here\n");
        std::io::Write::write_all(&mut std::io::stderr(), note.as_bytes()).unwrap();
    }
    set == 0
}

#[track_caller]
fn assert_says(error: &Error, kind: weft_core::ErrorKind, words: &str) {
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

/// A directory that is removed on drop.
struct Scratch(PathBuf);

impl Scratch {
    fn new() -> Self {
        let path = std::env::temp_dir().join(format!("weft-{}", hex::encode(random::<6>())));
        std::fs::create_dir(&path).unwrap();
        Self(path)
    }

    fn path(&self) -> String {
        format!("{}/socket", self.0.display())
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.0);
    }
}
