use std::{
    ptr::NonNull,
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use weft_core::{
    Access, Blob, ConnId, Domain, Endpoint, Error, Events, Notice, Posted, Provider, Reach,
    RemoteSpan, Result, Route, Settings, Span, Token,
};

pub fn domain() -> Arc<dyn Domain> {
    weft_shm::Shm.open(&Settings::default()).unwrap()
}

pub fn route(leads: bool) -> Route {
    Route { reach: Reach::Host, leads, local: vec![], remote: vec![] }
}

/// An endpoint, and its latest connection.
pub struct End {
    pub endpoint: Box<dyn Endpoint>,
    pub conn: ConnId,
    pub failure: Option<Error>,
    clock: Instant,
}

pub fn pair() -> (End, End) {
    pair_of(&*domain(), &*domain())
}

pub fn pair_of(first: &dyn Domain, second: &dyn Domain) -> (End, End) {
    let (mut a, mut b) = (End::new(first), End::new(second));
    join(&mut a, &mut b);
    (a, b)
}

pub fn join(leader: &mut End, other: &mut End) {
    let (to_other, to_leader) = (leader.offer(true), other.offer(false));
    other.connect(to_other).unwrap();
    leader.connect(to_leader).unwrap();
}

fn span(range: impl Into<NonNull<[u8]>>) -> Span<'static> {
    Span { range: range.into(), region: None }
}

impl End {
    pub fn new(domain: &dyn Domain) -> Self {
        let endpoint = domain.endpoint().unwrap();
        Self { endpoint, conn: ConnId(0), failure: None, clock: Instant::now() }
    }

    pub fn offer(&mut self, leads: bool) -> Blob {
        let blob;
        (self.conn, blob) = self.endpoint.offer(&route(leads)).unwrap();
        blob
    }

    pub fn connect(&mut self, blob: Blob) -> Result<()> {
        self.endpoint.connect(self.conn, blob)
    }

    pub fn send(&mut self, packet: &[u8]) -> bool {
        self.endpoint.send(self.conn, &[], packet)
    }

    /// One poll. The packets are readable until the next.
    pub fn poll(&mut self) -> Vec<NonNull<[u8]>> {
        let mut events = Events::default();
        self.endpoint.poll(&mut events);
        assert!(events.packets.is_empty() || self.failure.is_none(), "a packet after the failure");
        for notice in events.notices {
            let Notice::Failed(_, error) = notice else { panic!("{notice:?}") };
            assert!(self.failure.replace(error).is_none(), "failed twice");
        }
        events.packets.iter().map(|packet| packet.bytes).collect()
    }

    /// Polls until a poll is empty.
    pub fn drain(&mut self) -> Vec<Vec<u8>> {
        // SAFETY: each batch is copied before the next poll.
        let copy = |packet: NonNull<[u8]>| unsafe { packet.as_ref() }.to_vec();
        std::iter::repeat_with(|| self.poll().into_iter().map(copy).collect::<Vec<_>>())
            .take_while(|batch| !batch.is_empty())
            .flatten()
            .collect()
    }

    /// Lets more time pass than any chore waits for.
    pub fn idle(&mut self) -> Option<Instant> {
        self.clock += Duration::from_secs(5);
        self.endpoint.service(self.clock)
    }

    pub fn is_woken_within(&self, seconds: i64) -> bool {
        let mut fds = [PollFd::from_borrowed_fd(self.endpoint.wait_fd(), PollFlags::IN)];
        poll(&mut fds, Some(&Timespec { tv_sec: seconds, tv_nsec: 0 })).unwrap() == 1
    }

    pub fn sleep(&mut self) {
        assert!(!self.endpoint.arm() || self.is_woken_within(60), "a wake-up was lost");
    }

    pub fn counter(&self, wanted: &str) -> u64 {
        let mut found = None;
        self.endpoint
            .counters(&mut |name, value| found = found.or((name == wanted).then_some(value)));
        found.unwrap()
    }

    pub fn export(&mut self, range: impl Into<NonNull<[u8]>>) -> RemoteSpan {
        // SAFETY: each test keeps what it exports for as long as the peer may write it.
        unsafe { self.endpoint.export(self.conn, span(range), Access::all()) }.unwrap()
    }

    pub fn read(&mut self, from: RemoteSpan, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        // SAFETY: the read is over when it returns.
        let posted =
            unsafe { self.endpoint.read(self.conn, span(&mut bytes[..]), from, Token(0)) }?;
        assert_eq!(posted, Posted::Done);
        Ok(bytes)
    }

    pub fn write(&mut self, bytes: &[u8], into: RemoteSpan) -> Result<()> {
        // SAFETY: the write is over when it returns.
        let posted = unsafe { self.endpoint.write(self.conn, span(bytes), into, Token(0)) }?;
        assert_eq!(posted, Posted::Done);
        Ok(())
    }
}

/// How many bytes of the pages that `range` touches are in memory.
pub fn resident(range: NonNull<[u8]>) -> usize {
    let page = rustix::param::page_size();
    let lead = range.addr().get() % page;
    let mut flags = vec![0; (lead + range.len()).div_ceil(page)];
    let start = range.cast::<u8>().as_ptr().wrapping_sub(lead);
    // SAFETY: `flags` has a byte for each page.
    assert_eq!(unsafe { libc::mincore(start.cast(), lead + range.len(), flags.as_mut_ptr()) }, 0);
    flags.iter().filter(|flag| *flag & 1 == 1).count() * page
}

/// Runs `work` on a thread of its own, on which the system call `number` fails with `EPERM`.
pub fn denying<T: Send + 'static>(number: i64, work: impl FnOnce() -> T + Send + 'static) -> T {
    watched(move || {
        let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
        let mut filter = [
            step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
            step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, number as u32),
            step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
            step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
        ];
        let program = libc::sock_fprog { len: 4, filter: filter.as_mut_ptr() };
        // SAFETY: the program outlives the call, and binds only this thread and those that it starts.
        unsafe {
            assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
            assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program), 0);
        }
        work()
    })
}

/// Fails if `work` hangs.
pub fn watched<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    let (done, result) = mpsc::channel();
    thread::spawn(move || done.send(work()));
    result.recv_timeout(Duration::from_secs(120)).expect("the test panicked or hung")
}
