//! Trying the places where a peer may be, and deciding when to give up.
//!
//! A place that has accepted a connection and says nothing may be a stopped peer, whose kernel answers
//! the keepalives, or some other program. It is waited for without limit only if it is known to be
//! the peer. The other places are tried meanwhile.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use rustix::io::Errno;
use weft_core::{Error, ErrorKind, Result};

use crate::{
    DialId, Event, LinkId, Links, Name,
    lifeline::Lifeline,
    links::{SocketId, Timer},
    name::resolve,
    socket::{Place, QUICK_KEEPALIVE},
    stream::End,
    wire::Refusal,
};

/// The head start of each place over the next.
const STAGGER: Duration = Duration::from_millis(150);
const MAX_BACKOFF: Duration = Duration::from_millis(128);
/// How long a peer must seem to have exited before it is believed. A firewall that resets
/// connections refuses new ones too, and a proxy passes a reset on as a close.
const EXIT_GRACE: Duration = Duration::from_millis(600);
/// For how many peer time-outs a place that may be a stopped peer is waited for.
const SILENT_TIMEOUTS: u32 = 10;
/// How often a first dial lets a place hang up on it.
const MAX_HANG_UPS: u32 = 12;
/// A timer or an answer this late means that a process did not run.
const ABSENCE: Duration = Duration::from_millis(200);

/// What a dial is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Goal {
    Link(LinkId),
    /// Learning the address behind a name.
    Lookup(DialId),
}

pub(crate) enum Purpose {
    Lookup(Name),
    First,
    /// The link was up and its socket ended.
    Again {
        /// The first place is known to be the peer's.
        known: bool,
        /// The socket was closed, as by an exit, rather than reset.
        closed: bool,
    },
}

pub(crate) struct Dial {
    purpose: Purpose,
    targets: Vec<Target>,
    resolver: Option<JoinHandle<Result<Vec<SocketAddr>>>>,
    /// When the peer last gave a sign of life.
    since: Instant,
    /// The one attempt that has sent its proof. The others rest meanwhile.
    pub proved: Option<SocketId>,
}

struct Target {
    place: Place,
    state: State,
    /// When the latest attempt began.
    started: Instant,
    tries: u32,
    hang_ups: u32,
    failure: Option<Failure>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Due(Instant),
    Trying(SocketId),
    GivenUp,
}

/// How long a connection that was accepted, and says nothing, keeps its dial going.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Wait {
    No,
    Long,
    ForEver,
}

/// Why one attempt failed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Failure {
    Os(Errno),
    HungUp,
    NotWeft,
    /// It answered, but could not prove the secret.
    Impostor,
    Refused(Refusal, u16),
    /// The peer is there, and cannot take this connection now.
    Busy,
}

impl From<End> for Failure {
    fn from(end: End) -> Self {
        match end {
            End::Closed | End::Reset => Self::HungUp,
            End::Failed(errno) => Self::Os(errno),
        }
    }
}

impl Failure {
    /// True if it shows that the endpoint is not at that place.
    fn shows_absence(self) -> bool {
        use Failure::*;
        matches!(self, Os(Errno::CONNREFUSED) | NotWeft | Impostor | Refused(Refusal::Stranger, _))
    }

    /// The error, if no other place could do better.
    fn fatal(self, our_version: u16) -> Option<Error> {
        let (kind, message) = match self {
            Self::Os(errno @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM)) => {
                return Some(Error::os("opening a socket", errno));
            }
            Self::Refused(Refusal::Version, theirs) => (
                ErrorKind::Protocol,
                format!(
                    "the peer speaks wire version {theirs} and this end {our_version}; \
                     run one version of Weft at both ends"
                ),
            ),
            Self::Refused(Refusal::Exhausted, _) => (
                ErrorKind::Exhausted,
                "the peer has too many open files; raise `ulimit -n` there".into(),
            ),
            _ => return None,
        };
        Some(Error::new(kind, message))
    }
}

impl Target {
    fn describe(&self, long_silent: bool) -> String {
        let what = match self.failure {
            _ if long_silent => &format!(
                "it accepted the connection and said nothing for {SILENT_TIMEOUTS} times \
                 FABRIC_PEER_TIMEOUT, so it is another program or a stopped process"
            ),
            Some(Failure::Os(Errno::CONNREFUSED | Errno::NOENT)) => "nothing listens there",
            Some(Failure::Busy | Failure::Os(Errno::TIMEDOUT)) | None => {
                "no answer within FABRIC_PEER_TIMEOUT"
            }
            Some(Failure::Os(errno)) => &io::Error::from(errno).to_string(),
            Some(Failure::HungUp) => "it hangs up",
            Some(Failure::NotWeft) => "something other than Weft answers",
            Some(Failure::Refused(Refusal::Stranger, _)) => "another endpoint answers",
            Some(Failure::Impostor | Failure::Refused(..)) => "what answers has another secret",
        };
        format!("{}: {what}", self.place)
    }
}

impl Dial {
    pub fn new(purpose: Purpose, places: Vec<Place>, now: Instant) -> Self {
        let mut dial =
            Self { purpose, targets: Vec::new(), resolver: None, since: now, proved: None };
        dial.extend(places, now);
        dial
    }

    fn extend(&mut self, places: impl IntoIterator<Item = Place>, mut at: Instant) {
        for place in places {
            if self.targets.iter().all(|target| target.place != place) {
                self.targets.push(Target {
                    place,
                    state: State::Due(at),
                    started: at,
                    tries: 0,
                    hang_ups: 0,
                    failure: None,
                });
                at += STAGGER;
            }
        }
    }

    pub fn attempts(&self) -> impl Iterator<Item = SocketId> {
        self.targets.iter().filter_map(|target| match target.state {
            State::Trying(id) => Some(id),
            _ => None,
        })
    }

    pub fn place_of(&self, attempt: SocketId) -> Option<&Place> {
        let target = self.targets.iter().find(|target| target.state == State::Trying(attempt));
        target.map(|target| &target.place)
    }

    /// Makes `attempt` the only one, and returns the others to be closed.
    pub fn prove_on(&mut self, attempt: SocketId, now: Instant) -> Vec<SocketId> {
        let others = self.attempts().filter(|&id| id != attempt).collect();
        for target in &mut self.targets {
            if matches!(target.state, State::Trying(id) if id != attempt) {
                target.state = State::Due(now);
            }
        }
        self.proved = Some(attempt);
        others
    }

    /// Notes how the target at `index` failed. An error ends the whole dial.
    fn note(&mut self, index: usize, failure: Failure, version: u16, now: Instant) -> Result<()> {
        let target = &mut self.targets[index];
        target.failure = Some(failure);
        target.hang_ups += u32::from(failure == Failure::HungUp);
        let retry = match (&self.purpose, failure) {
            // A full backlog of a Unix socket gives EAGAIN.
            (_, Failure::Busy | Failure::Os(Errno::AGAIN))
            | (Purpose::Again { .. }, Failure::Refused(Refusal::Exhausted, _)) => {
                self.since = now;
                true
            }
            (Purpose::Again { known: true, .. }, Failure::Refused(Refusal::Stranger, _))
                if index == 0 =>
            {
                return Err(exited());
            }
            (Purpose::Again { .. }, _) => true,
            (Purpose::Lookup(_), Failure::Impostor | Failure::Refused(Refusal::Denied, _)) => {
                let message = "the two ends' keys differ, or only one has a key; \
                               set FABRIC_AUTH_KEY to the same secret at both";
                return Err(Error::new(ErrorKind::Denied, message));
            }
            _ => match failure.fatal(version) {
                Some(error) => return Err(error),
                None => failure == Failure::HungUp && target.hang_ups < MAX_HANG_UPS,
            },
        };
        let backoff = Duration::from_millis(1 << target.tries.min(10)).min(MAX_BACKOFF);
        target.tries += 1;
        target.state = if retry { State::Due(now + backoff) } else { State::GivenUp };
        // The next place need not wait out its stagger.
        if let Some(next) = self.targets.get_mut(index + 1)
            && next.tries == 0
            && matches!(next.state, State::Due(_))
        {
            next.state = State::Due(now);
        }
        Ok(())
    }

    /// How long an accepted connection to the target at `index` is taken for a stopped peer.
    fn waits_for(&self, index: usize, lifeline: Lifeline) -> Wait {
        match (&self.purpose, &self.targets[index].place) {
            _ if self.proved.is_some() => Wait::ForEver,
            // No other program has that name.
            (_, Place::Abstract(_)) => Wait::ForEver,
            // A port that says nothing is no peer yet, and more likely some other server.
            (Purpose::Lookup(_), Place::Tcp(_)) => Wait::No,
            (Purpose::Lookup(_) | Purpose::First, _) => Wait::Long,
            (Purpose::Again { known: true, .. }, _) if index > 0 => Wait::No,
            (Purpose::Again { known: true, .. }, _) if self.seems_exited() => Wait::Long,
            (Purpose::Again { known: true, .. }, _) => Wait::ForEver,
            // Every place is a guess, which must not outweigh the signs of an exit.
            (Purpose::Again { closed: false, .. }, _) if lifeline == Lifeline::Broken => Wait::Long,
            (Purpose::Again { .. }, _) => Wait::No,
        }
    }

    fn seems_exited(&self) -> bool {
        let Purpose::Again { known, closed } = self.purpose else { return false };
        closed || !known || self.targets[0].failure.is_some_and(Failure::shows_absence)
    }

    /// `long_silent` lists the targets that were waited for in vain.
    fn error(&self, peer_timeout: Duration, long_silent: &[usize]) -> Error {
        let cure = match self.purpose {
            Purpose::Again { .. } if self.seems_exited() => return exited(),
            Purpose::Again { .. } => return vanished(peer_timeout),
            Purpose::Lookup(_) if self.targets.is_empty() => {
                "the host name did not resolve in time"
            }
            Purpose::Lookup(_) => "check the name, and that the listener has started",
            Purpose::First if self.targets.is_empty() => {
                "it is on another host or network namespace and has no network address; \
                 allow it a network provider, or connect to it by name"
            }
            Purpose::First if self.targets.iter().any(|target| target.place.is_tcp()) => {
                "it has exited, or these addresses do not lead to it (set FABRIC_ADVERTISE there)"
            }
            Purpose::First => "it has exited or closed its endpoint",
        };
        let describe =
            |(index, target): (_, &Target)| target.describe(long_silent.contains(&index));
        let mut parts: Vec<_> = self.targets.iter().enumerate().map(describe).collect();
        parts.push(cure.into());
        Error::new(ErrorKind::Unreachable, parts.join("; "))
    }
}

pub(crate) fn exited() -> Error {
    Error::new(ErrorKind::PeerLost, "the peer exited, or dropped its endpoint")
}

pub(crate) fn vanished(peer_timeout: Duration) -> Error {
    let message = format!(
        "the peer's host vanished: it did not answer within FABRIC_PEER_TIMEOUT ({peer_timeout:?})"
    );
    Error::new(ErrorKind::PeerLost, message)
}

impl Links {
    pub(crate) fn look_up(&mut self, id: DialId, name: &Name) {
        let goal = Goal::Lookup(id);
        let mut dial = Dial::new(Purpose::Lookup(name.clone()), Vec::new(), self.now);
        let places = match name.clone() {
            Name::Path(path) => Place::path(&path).map(Some),
            Name::Tcp { host, port } => match host.parse::<IpAddr>() {
                Ok(ip) => Ok(Some(Place::Tcp((ip, port).into()))),
                Err(_) => thread::Builder::new()
                    .name("weft-resolve".into())
                    .spawn(move || resolve(&host, port))
                    .map(|resolver| dial.resolver = Some(resolver))
                    .map(|()| None)
                    .map_err(|cause| Error::os("starting the resolver", cause)),
            },
        };
        let started = places.map(|places| dial.extend(places, self.now));
        self.dials.insert(goal, dial);
        match started {
            Ok(()) => self.drive(goal),
            Err(error) => self.give_up(goal, error),
        }
    }

    /// Adds `place` to a dial, with the `connection` that is already open to it.
    pub(crate) fn add_place(&mut self, goal: Goal, place: Place, connection: SocketId) {
        let now = self.now;
        let dial = self.dials.entry(goal);
        let dial = dial.or_insert_with(|| Dial::new(Purpose::First, Vec::new(), now));
        if dial.proved.is_some() || dial.targets.iter().any(|target| target.place == place) {
            self.remove_connection(connection);
        } else {
            dial.extend([place], now);
            dial.targets.last_mut().expect("just added").state = State::Trying(connection);
            self.say_hello(connection, goal);
        }
        self.drive(goal);
    }

    pub(crate) fn dial_timer(&mut self, goal: Goal, late: Duration) {
        if let Some(dial) = self.dials.get_mut(&goal)
            && late > ABSENCE
        {
            dial.since = (dial.since + late).min(self.now);
        }
        self.drive(goal);
    }

    /// Starts the attempts that are due, and gives up or sets the timer.
    pub(crate) fn drive(&mut self, goal: Goal) {
        let Some(mut dial) = self.dials.remove(&goal) else { return };
        let next = self.start_attempts(goal, &mut dial).and_then(|()| self.judge(goal, &dial));
        self.dials.insert(goal, dial);
        match next {
            Ok(Some(at)) => self.timers.set(Timer::Dial(goal), at),
            Ok(None) => self.timers.cancel(Timer::Dial(goal)),
            Err(error) => self.give_up(goal, error),
        }
    }

    fn start_attempts(&mut self, goal: Goal, dial: &mut Dial) -> Result<()> {
        if let Some(resolver) = dial.resolver.take_if(|resolver| resolver.is_finished()) {
            let addresses = resolver.join().expect("resolving does not panic")?;
            dial.extend(addresses.into_iter().map(Place::Tcp), self.now);
        }
        for index in 0..dial.targets.len() {
            let target = &mut dial.targets[index];
            if dial.proved.is_none() && matches!(target.state, State::Due(at) if at <= self.now) {
                match self.start_attempt(goal, &target.place) {
                    Ok(id) => (target.state, target.started) = (State::Trying(id), self.now),
                    Err(errno) => {
                        dial.note(index, Failure::Os(errno), self.options.wire_version, self.now)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// When to look at `dial` again, or why it has failed.
    fn judge(&self, goal: Goal, dial: &Dial) -> Result<Option<Instant>> {
        let lifeline = self.lifeline(goal);
        let one_way_reset = matches!(dial.purpose, Purpose::Again { known: false, closed: false });
        let mut waiting = one_way_reset && matches!(lifeline, Lifeline::Watched(_));
        let mut hopeful = dial.resolver.is_some();
        let (mut wake, mut long_silent) = (Vec::new(), Vec::new());
        if hopeful {
            let waited = self.now.saturating_duration_since(dial.since);
            wake.push(self.now + (waited / 4).clamp(Duration::from_micros(250), MAX_BACKOFF));
        }
        for (index, target) in dial.targets.iter().enumerate() {
            hopeful |= target.state != State::GivenUp;
            match target.state {
                State::Due(at) if dial.proved.is_none() => wake.push(at),
                State::Trying(id) if self.connections[&id].stream.connected => {
                    match dial.waits_for(index, lifeline) {
                        Wait::No => {}
                        Wait::Long => long_silent.push(index),
                        Wait::ForEver => waiting = true,
                    }
                }
                _ => {}
            }
        }
        if !waiting {
            let timeout = self.options.peer_timeout;
            let patience = match dial.purpose {
                _ if !long_silent.is_empty() => timeout * SILENT_TIMEOUTS,
                // A peer that we cannot dial may learn of a reset only from its next keepalive.
                _ if one_way_reset && lifeline == Lifeline::Broken => EXIT_GRACE + QUICK_KEEPALIVE,
                _ if dial.seems_exited() => EXIT_GRACE,
                _ => timeout / 16 * 15,
            };
            let end = dial.since + patience;
            if self.now >= end || !(hopeful || matches!(dial.purpose, Purpose::Again { .. })) {
                return Err(dial.error(timeout, &long_silent));
            }
            wake.push(end);
        }
        Ok(wake.into_iter().min())
    }

    fn lifeline(&self, goal: Goal) -> Lifeline {
        match goal {
            Goal::Link(id) => self.links[&id].lifeline,
            Goal::Lookup(_) => Lifeline::Absent,
        }
    }

    pub(crate) fn attempt_failed(&mut self, id: SocketId, goal: Goal, failure: Failure) {
        let connected = self.remove_connection(id).is_some_and(|stream| stream.connected);
        let lifeline = self.lifeline(goal);
        let Some(dial) = self.dials.get_mut(&goal) else { return };
        let index = dial.targets.iter().position(|target| target.state == State::Trying(id));
        let index = index.expect("every attempt has a target");
        let waited = self.now.saturating_duration_since(dial.targets[index].started);
        let was_awaited = connected && dial.waits_for(index, lifeline) != Wait::No;
        if was_awaited && failure == Failure::HungUp && waited > ABSENCE {
            // Its host kept the connection all that time, so none of it was silence.
            dial.since = (dial.since + waited).min(self.now);
        }
        dial.proved.take_if(|proved| *proved == id);
        match dial.note(index, failure, self.options.wire_version, self.now) {
            Ok(()) => self.drive(goal),
            Err(error) => self.give_up(goal, error),
        }
    }

    /// Ends a dial, closing every attempt but `keep`.
    pub(crate) fn end_dial(&mut self, goal: Goal, keep: Option<SocketId>) -> Option<Dial> {
        let dial = self.dials.remove(&goal)?;
        self.timers.cancel(Timer::Dial(goal));
        for id in dial.attempts().filter(|&id| Some(id) != keep) {
            self.remove_connection(id);
        }
        Some(dial)
    }

    fn give_up(&mut self, goal: Goal, error: Error) {
        match (goal, self.end_dial(goal, None).map(|dial| dial.purpose)) {
            (Goal::Lookup(dial), Some(Purpose::Lookup(name))) => {
                let result = Err(error.context(format_args!("connecting to {name}")));
                self.events.push(Event::Named { dial, result });
            }
            (Goal::Link(link), Some(Purpose::First)) => {
                self.end_link(link, error.context("cannot reach the peer"));
            }
            (Goal::Link(link), _) => self.end_link(link, error),
            (Goal::Lookup(_), _) => {}
        }
    }
}
