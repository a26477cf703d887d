//! Channels between two engines, on a lane that is awkward in ways that a device can be.

use std::{
    os::fd::BorrowedFd,
    sync::Arc,
    time::{Duration, Instant},
};

use weft_core::*;
use weft_loopback::Loopback;
use weft_protocol::*;

/// What happens to the second message of a lane.
#[derive(Clone, Copy, PartialEq)]
enum Quirk {
    /// Its send is done at once, before the first has been reported.
    Overtakes,
    /// It is acknowledged, and its receive then fails.
    Vanishes,
}

struct Awkward<T> {
    inner: T,
    quirk: Quirk,
    posted: usize,
    second: Option<Token>,
}

impl Domain for Awkward<Arc<dyn Domain>> {
    fn info(&self) -> &Info {
        self.inner.info()
    }

    fn endpoint(&self) -> Result<Box<dyn Endpoint>> {
        let inner = self.inner.endpoint()?;
        Ok(Box::new(Awkward { inner, quirk: self.quirk, posted: 0, second: None }))
    }
}

impl<T> Awkward<T> {
    fn strikes(&mut self, quirk: Quirk) -> bool {
        self.posted += 1;
        self.posted == 2 && self.quirk == quirk
    }
}

/// The token of a send whose notice is dropped.
const UNREPORTED: Token = Token(u64::MAX);

// SAFETY: it reports nothing sooner than the loopback does.
unsafe impl CompletionQueue for Awkward<Box<dyn Endpoint>> {
    fn poll(&mut self, events: &mut Events) {
        self.inner.poll(events);
        events.notices.retain_mut(|notice| {
            let Notice::Done { token, result, .. } = notice else { return true };
            if self.second.take_if(|second| second == token).is_some() {
                *result = Err(Error::new(ErrorKind::Io, "the device failed"));
            }
            *token != UNREPORTED
        });
    }

    fn arm(&mut self) -> bool {
        self.inner.arm()
    }

    fn wait_fd(&self) -> BorrowedFd<'_> {
        self.inner.wait_fd()
    }
}

// SAFETY: spans go to the loopback, and the tests send only static bytes.
unsafe impl Endpoint for Awkward<Box<dyn Endpoint>> {
    fn offer(&mut self, route: &Route) -> Result<(ConnId, Blob)> {
        self.inner.offer(route)
    }

    fn offer_lane(&mut self, route: &Route) -> Result<(ConnId, Blob)> {
        self.inner.offer_lane(route)
    }

    fn connect(&mut self, conn: ConnId, blob: Blob) -> Result<()> {
        self.inner.connect(conn, blob)
    }

    fn close(&mut self, conn: ConnId) {
        self.inner.close(conn);
    }

    fn halt(&mut self, lane: ConnId) {
        self.inner.halt(lane);
    }

    fn reserve(&mut self, conn: ConnId, len: usize) -> Option<&mut [u8]> {
        self.inner.reserve(conn, len)
    }

    fn commit(&mut self, conn: ConnId, len: usize) {
        self.inner.commit(conn, len);
    }

    unsafe fn gather(
        &mut self,
        conn: ConnId,
        head: &[u8],
        body: Span<'_>,
        token: Token,
    ) -> Result<Posted> {
        let overtakes = self.strikes(Quirk::Overtakes);
        let token = if overtakes { UNREPORTED } else { token };
        // SAFETY: the bytes are static.
        let posted = unsafe { self.inner.gather(conn, head, body, token) }?;
        Ok(if overtakes { Posted::Done } else { posted })
    }

    unsafe fn receive(&mut self, lane: ConnId, into: Span<'_>, token: Token) -> Result<Posted> {
        if self.strikes(Quirk::Vanishes) {
            self.second = Some(token);
        }
        // SAFETY: the caller's promise.
        unsafe { self.inner.receive(lane, into, token) }
    }
}

/// A sender and a receiver, each with its name for the other.
struct Pair([(Engine, PeerId); 2]);

impl Pair {
    fn new(quirk: Quirk) -> Self {
        use Capabilities as C;
        let limits = Limits { transfer: 1 << 20, lanes: 1, ..Limits::packets(4096) };
        let pose = Loopback::posing("", C::RELIABLE | C::DURABLE | C::FENCE | C::LANES, limits);
        let open = |pose: Loopback| pose.open(&Settings::default()).unwrap();
        let prepare = |domain: Arc<dyn Domain>| {
            let policies = Policies::derive(domain.info());
            Prepared::new(Offered { name: "lanes".into(), domain, policies }, Instant::now)
        };
        let awkward = Awkward { inner: open(pose), quirk, posted: 0, second: None };
        let setup = Setup {
            providers: vec![prepare(Arc::new(awkward))],
            own: prepare(open(Loopback::new())),
            budget: 1 << 20,
            allocation_limit: 1 << 20,
            peer_timeout: Duration::from_secs(30),
            first_generation: 1,
            wake: Arc::new(|| {}),
        };
        Self([true, false].map(|leads| {
            let mut engine = Engine::new(setup.clone(), Instant::now());
            let peer = engine.add_peer();
            let route = Route { reach: Reach::Process, leads, local: vec![], remote: vec![] };
            engine.on_up(peer, route);
            (engine, peer)
        }))
    }

    fn settle(&mut self) {
        for side in [0, 1].repeat(100) {
            self.0[side].0.progress();
            while let Some(output) = self.0[side].0.output() {
                if let (Output::Control(_, blob), (other, peer)) = (output, &mut self.0[1 - side]) {
                    other.on_control(*peer, blob);
                }
            }
        }
    }

    /// Sends two messages on a lane and later a third. Returns what became of the sends and receives.
    fn carry(&mut self) -> [Vec<Result<Vec<u8>, ErrorKind>>; 2] {
        let [near, far] =
            self.0.each_mut().map(|(engine, peer)| engine.open_channel(*peer, 1, 1).unwrap());
        self.settle();
        assert_eq!(self.0[0].0.is_lane(near), Ok(Some(true)));
        (0..3).for_each(|n| _ = self.0[1].0.post_channel_recv(far, vec![0].into(), n.into()));
        for burst in [&[b"a", b"b"][..], &[b"c"]] {
            for message in burst {
                let message = bytes::Bytes::from_static(*message);
                self.0[0].0.post_channel_send(near, message.into(), 0.into());
            }
            self.settle();
        }
        let outcome = |done: Completion| {
            done.result.map(|()| done.memory.into_vec()).map_err(|error| error.kind())
        };
        self.0
            .each_mut()
            .map(|(engine, _)| std::iter::from_fn(|| engine.completion()).map(outcome).collect())
    }
}

fn whole(message: &str) -> Result<Vec<u8>, ErrorKind> {
    Ok(message.into())
}

#[test]
fn a_send_that_is_done_before_an_earlier_one_is_reported_completes_in_turn() {
    let all = ["a", "b", "c"].map(whole);
    assert_eq!(Pair::new(Quirk::Overtakes).carry(), [all.clone(), all]);
}

#[test]
fn a_message_that_a_device_acknowledges_and_loses_ends_the_channel_and_leaves_no_gap() {
    let [sent, received] = Pair::new(Quirk::Vanishes).carry();
    assert_eq!(sent, [whole("a"), whole("b"), Err(ErrorKind::Io)]);
    assert_eq!(received, [whole("a"), Err(ErrorKind::Closed), Err(ErrorKind::Closed)]);
}
