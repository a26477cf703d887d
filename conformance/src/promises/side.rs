//! One end of a connected pair, and the steps that many cases take.
//!
//! Unless a case says otherwise, a message's payload is the pattern of its tag.

use std::{
    fmt::Debug,
    mem,
    time::{Duration, Instant},
};

use weft::{
    ChannelId, Completion, Config, Endpoint, Error, ErrorKind, Fabric, Memory, Name, OpId,
    PeerEvent, PeerId, RemoteKey, Rendezvous, Result, Rights, Selector,
};
use weft_core::Capabilities;

use crate::{
    fault::Faults,
    harness::{Context, Other, Outcome},
    pattern,
    system::{PATIENCE, for_a_glance, until},
};

pub(super) struct Side<'a> {
    pub(super) ep: Endpoint,
    pub(super) fabric: Fabric,
    pub(super) peer: PeerId,
    pub(super) other: &'a mut Other,
}

impl<'a> Side<'a> {
    /// Opens an endpoint, and connects it to the one that `other` opens.
    pub(super) fn meet(config: &Config, other: &'a mut Other) -> Result<Self> {
        let fabric = Fabric::open(config.clone())?;
        let mut ep = fabric.endpoint()?;
        let peer = meet(&mut ep, other)?;
        Ok(Self { ep, fabric, peer, other })
    }

    /// Plays `part`, and keeps the endpoint open until the other side has played its own.
    pub(super) fn play(mut self, part: impl FnOnce(&mut Self) -> Outcome) -> Outcome {
        part(&mut self).map(|()| {
            if !self.other.is_killed() {
                self.other.sync();
            }
        })
    }

    /// Takes the endpoint, to close or forget it.
    pub(super) fn take(&mut self) -> Result<Endpoint> {
        Ok(mem::replace(&mut self.ep, self.fabric.endpoint()?))
    }

    pub(super) fn send(&mut self, tag: u64, len: usize) -> Result<()> {
        self.ep.send(self.peer, tag, &pattern::make(tag, len))
    }

    /// Posts a send whose context is its tag.
    pub(super) fn post(&mut self, tag: u64, len: usize) -> OpId {
        self.ep.post_send(self.peer, tag, pattern::make(tag, len), tag)
    }

    /// Receives the message with `tag`.
    #[track_caller]
    pub(super) fn expect(&mut self, tag: u64, len: usize) -> Result<()> {
        expect(&mut self.ep, Selector::tag(tag).from(self.peer), tag, len)
    }

    /// Receives the oldest message, which must have `tag`.
    #[track_caller]
    pub(super) fn expect_next(&mut self, tag: u64, len: usize) -> Result<()> {
        expect(&mut self.ep, Selector::ANY, tag, len)
    }

    #[track_caller]
    pub(super) fn completion(&mut self) -> Completion {
        self.ep.wait(Some(PATIENCE)).expect("a completion")
    }

    /// Takes `count` completions, which must be successes.
    #[track_caller]
    pub(super) fn complete(&mut self, count: usize) -> Result<()> {
        for _ in 0..count {
            self.completion().result?;
        }
        Ok(())
    }

    pub(super) fn finish(&mut self, op: OpId) -> Result<Completion> {
        let done = self.ep.wait_for(op)?;
        done.result.clone().map(|()| done)
    }

    /// Kills the peer, which must not have been lost yet. Returns the time by which it was gone.
    #[track_caller]
    pub(super) fn kill(&mut self) -> Instant {
        self.ep.peer(self.peer).expect("the peer is there until it is killed");
        self.other.kill();
        Instant::now()
    }

    /// Fails the case if anything completes for a while.
    #[track_caller]
    pub(super) fn stays_quiet(&mut self) {
        let mut seen = None;
        for_a_glance(|| seen = seen.take().or_else(|| self.ep.poll()));
        assert!(seen.is_none(), "an unexpected completion: {seen:?}");
    }

    /// Takes the event of the peer's joining.
    #[track_caller]
    pub(super) fn joined(&mut self) {
        let event = self.ep.next_event();
        assert!(matches!(event, Some(PeerEvent::Joined(peer)) if peer == self.peer), "{event:?}");
    }

    pub(super) fn stat(&mut self, name: &str) -> u64 {
        self.ep.stats().get(name)
    }

    /// Exposes `memory`, and tells the other side the key.
    pub(super) fn share(&mut self, memory: impl Into<Memory>, rights: Rights) -> Result<RemoteKey> {
        let key = self.ep.expose(memory, rights).map_err(|(error, _)| error)?;
        self.other.tell(key.to_bits());
        Ok(key)
    }

    pub(super) fn key(&mut self) -> RemoteKey {
        RemoteKey::from_bits(self.other.hear())
    }

    /// Opens a channel, and waits until the other side has too.
    pub(super) fn channel(&mut self, number: u64, largest: usize) -> Result<ChannelId> {
        let channel = self.ep.open_channel(self.peer, number, largest)?;
        until("the channel to open", || {
            self.ep.progress();
            self.ep.is_lane(channel) != Ok(None)
        });
        Ok(channel)
    }

    /// Plays `round` for each of `rounds`, as the other side does in `follow_rounds`. Counts them.
    pub(super) fn lead_rounds(
        &mut self,
        rounds: impl Iterator<Item = u64>,
        mut round: impl FnMut(&mut Self, u64) -> Result<()>,
    ) -> Result<u64> {
        let mut count = 0;
        for number in rounds {
            self.other.tell(number);
            round(self, number)?;
            count += 1;
        }
        self.other.tell(u64::MAX);
        Ok(count)
    }

    pub(super) fn follow_rounds(
        &mut self,
        mut round: impl FnMut(&mut Self, u64) -> Result<()>,
    ) -> Result<()> {
        loop {
            match self.other.hear() {
                u64::MAX => return Ok(()),
                number => round(self, number)?,
            }
        }
    }

    /// Memory of one of the four kinds that take different paths.
    pub(super) fn memory(&self, kind: usize, bytes: Vec<u8>) -> Result<Memory> {
        Ok(match kind % 4 {
            0 => bytes.into(),
            1 => weft::Buffer::from(bytes).into(),
            2 => {
                let mut buffer = self.fabric.alloc(bytes.len())?;
                buffer.copy_from_slice(&bytes);
                buffer.into()
            }
            _ => {
                let (front, back) = bytes.split_at(bytes.len() / 3);
                Memory::vectored([front, &[], back].map(|piece| piece.to_vec().into()))
            }
        })
    }
}

/// Connects `ep` to the endpoint with which `other` calls this.
pub(super) fn meet(ep: &mut Endpoint, other: &mut Other) -> Result<PeerId> {
    let peer = ep.connect(&other.swap(ep.address())?)?;
    other.sync();
    Ok(peer)
}

#[track_caller]
pub(super) fn expect(ep: &mut Endpoint, selector: Selector, tag: u64, len: usize) -> Result<()> {
    let mut bytes = vec![0; len];
    let envelope = ep.recv(selector, &mut bytes)?;
    assert_eq!((envelope.tag, envelope.len), (tag, len), "the wrong message came");
    pattern::check(tag, &bytes);
    Ok(())
}

/// Waits until `peer` has left, and says why.
#[track_caller]
pub(super) fn departure(ep: &mut Endpoint, peer: PeerId) -> Error {
    loop {
        match ep.wait_event(Some(PATIENCE)).expect("the peer's departure") {
            PeerEvent::Left(left, why) if left == peer => return why,
            _ => {}
        }
    }
}

/// The error of a call that must fail with `kind`.
#[track_caller]
pub(super) fn fails<T: Debug>(result: Result<T>, kind: ErrorKind) -> Error {
    match result {
        Err(error) if error.kind() == kind => error,
        other => panic!("expected an error of kind {kind:?}, not {other:?}"),
    }
}

/// A socket path and a loopback port to listen at. The path's directory goes with the first value.
pub(super) fn names() -> (tempfile::TempDir, [Name; 2]) {
    let directory = tempfile::tempdir().expect("a temporary directory");
    let path = directory.path().join("socket").display().to_string();
    (directory, [&path, "127.0.0.1:0"].map(|name| name.parse().expect("a name")))
}

pub(super) const RENDEZVOUS: [Rendezvous; 5] =
    [Rendezvous::Auto, Rendezvous::Read, Rendezvous::Write, Rendezvous::Pipeline, Rendezvous::Both];

/// A short wait that is expected to run out.
pub(super) const MOMENT: Duration = Duration::from_millis(5);

impl Context {
    /// Runs `lead` here and `peer` in a peer, on two connected endpoints.
    pub(super) fn pair(
        &self,
        lead: impl FnOnce(&mut Side) -> Outcome,
        peer: impl Fn(&mut Side) -> Outcome + Sync,
    ) -> Outcome {
        self.pair_with([&self.config; 2], lead, peer)
    }

    pub(super) fn pair_with(
        &self,
        configs: [&Config; 2],
        lead: impl FnOnce(&mut Side) -> Outcome,
        peer: impl Fn(&mut Side) -> Outcome + Sync,
    ) -> Outcome {
        self.group(
            1,
            |others| Side::meet(configs[0], &mut others[0])?.play(lead),
            |_, other| Side::meet(configs[1], other)?.play(&peer),
        )
    }

    /// An endpoint on a fabric of its own.
    pub(super) fn endpoint(&self) -> Result<Endpoint> {
        Fabric::open(self.config.clone())?.endpoint()
    }

    pub(super) fn with(&self, key: &str, value: impl ToString) -> Result<Config> {
        self.config.clone().set(key, &value.to_string())
    }

    /// `None` if the provider cannot follow that policy.
    pub(super) fn with_rendezvous(&self, rendezvous: Rendezvous) -> Option<Config> {
        weft::Policies { rendezvous, ..self.policies }.check(&self.info).ok()?;
        let tune = move |policies: &mut weft::Policies| policies.rendezvous = rendezvous;
        Some(self.config.clone().tune(self.provider.name(), tune))
    }

    /// A configuration for each rendezvous policy that is not just `Auto` again.
    pub(super) fn each_rendezvous(&self) -> impl Iterator<Item = (Rendezvous, Config)> {
        let direct = self.info.capabilities.intersects(Capabilities::READ | Capabilities::WRITE);
        let distinct = RENDEZVOUS.into_iter().take(if direct { RENDEZVOUS.len() } else { 1 });
        distinct.filter_map(|policy| Some((policy, self.with_rendezvous(policy)?)))
    }

    /// `config` with the provider in a fault wrapper that may cut its connections.
    pub(super) fn breakable(&self, config: &Config, seed: u64) -> (Faults, Config) {
        let faults = Faults::new(seed);
        let provider = faults.wrap_shared(self.provider.clone()).breakable();
        (faults, config.clone().register(provider))
    }

    /// A size that needs a rendezvous, and many packets.
    pub(super) fn large(&self) -> usize {
        self.policies.eager_limit + (self.info.limits.packet * 40).min(200_000) + 1
    }
}

/// A receive buffer that can be watched while an operation owns it. It is never freed.
pub(super) struct Landing {
    bytes: *mut [u8],
    expected: Vec<u8>,
}

impl Landing {
    /// `room` bytes, in which `len` of payload `seed` are expected.
    pub(super) fn new(seed: u64, len: usize, room: usize) -> Self {
        Self { bytes: vec![0; room].leak(), expected: pattern::make(seed, len) }
    }

    pub(super) fn memory(&self) -> Memory {
        // SAFETY: the bytes live for ever, and no reference to them is made.
        unsafe { Memory::from_raw_mut(self.bytes.cast(), self.bytes.len()) }
    }

    /// Waits, with no call to Weft, until the payload is there.
    #[track_caller]
    pub(super) fn watch(&self) {
        // SAFETY: within the bytes. The read is volatile because a device or a peer writes them.
        let landed = |at| unsafe { self.bytes.cast::<u8>().add(at).read_volatile() };
        let mut samples = (0..self.expected.len()).rev().step_by(61).peekable();
        until("data to land with no call", || {
            while samples.next_if(|at| landed(*at) == self.expected[*at]).is_some() {}
            samples.peek().is_none()
        });
    }
}
