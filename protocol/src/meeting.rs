//! How two peers agree on a provider, connect, and replace a connection that broke.
//!
//! The leader proposes each common provider in turn, and proves a new connection with a knock. Both
//! sides then close the old one, exchange their positions in the frame sequence, and resume. The
//! first connection, a reconnect, a fail-over and a return to a better provider are all this one path.

use std::{
    os::fd::OwnedFd,
    time::{Duration, Instant},
};

use weft_core::{Blob, Capabilities, ConnId, Error, ErrorKind, Reach, Result, Route};

use crate::{
    Engine, Output, PeerId, Reliability,
    codec::Field,
    engine::{Checked, Violation},
    flight::Flight,
    inbox::parse,
    outbox::Halt,
    peer::Stage,
    rail::Use,
    replay::Log,
    wire::{Control, Frame, Terms},
};

/// How long the first round waits for a new connection to carry a packet. Later rounds wait longer.
const KNOCK_TIMEOUT: Duration = Duration::from_secs(1);
/// Each round needs both peers to answer, so a peer that is only stopped never uses these up.
const ROUNDS: u32 = 3;
/// A connection often breaks because the peer is going, and the control connection then says why.
const VERDICT_TIMEOUT: Duration = Duration::from_millis(250);

#[derive(Clone, Copy)]
pub(crate) struct Path {
    pub rail: usize,
    pub conn: ConnId,
    pub generation: u32,
    packet: usize,
}

/// A connection that has yet to carry a packet.
struct Trial {
    path: Path,
    resilient: bool,
}

/// What the meeting's one timer does.
enum Timer {
    /// Gives up on the connection that is opening.
    Silence,
    NextRound,
    /// Ends the peer.
    Verdict(Error),
}

#[derive(Default)]
pub(crate) struct Meeting {
    pub route: Option<Route>,
    /// The rails that both sides allow, best first, and the next to try in this round.
    candidates: Vec<usize>,
    next: usize,
    generation: u32,
    trial: Option<Trial>,
    timer: Option<(Instant, Timer)>,
    /// A knock or a position that found no room.
    greeting: Option<(Path, Frame)>,
    /// The peer's position has come on the current path.
    heard: bool,
    rounds: u32,
    /// Why providers were passed over, and whether trying again might help.
    failures: Vec<(usize, Error, bool)>,
    down_since: Option<Instant>,
}

impl Meeting {
    pub fn rail_in_use(&self, path: Option<Path>) -> Option<usize> {
        path.or(self.trial.as_ref().map(|trial| trial.path)).map(|path| path.rail)
    }

    fn leads(&self) -> bool {
        self.route.as_ref().is_some_and(|route| route.leads)
    }

    fn note(&mut self, rail: usize, error: Error, lasting: bool) {
        self.failures.retain(|(known, ..)| *known != rail);
        self.failures.push((rail, error, lasting));
    }
}

impl Engine {
    /// The control connection to a peer is open and authenticated.
    pub fn on_up(&mut self, id: PeerId, route: Route) {
        let Some(p) = self.index_of(id) else { return };
        let providers =
            self.reaching(route.reach).map(|rail| self.rails[rail].offered.name.clone()).collect();
        self.peers[p].stage = Stage::Meeting;
        self.peers[p].meeting.route = Some(route);
        self.say(
            id,
            &Control::Hello { providers, eager_limit: self.pool.eager_limit() },
            Vec::new(),
        );
    }

    fn reaching(&self, reach: Reach) -> impl Iterator<Item = usize> {
        (0..self.rails.len() - 1).filter(move |&rail| self.rails[rail].info.reach >= reach)
    }

    /// The provider that carries a peer's traffic now, and why that one does.
    pub fn provider_of(&self, id: PeerId) -> Result<(Option<&str>, String)> {
        self.check_peer(id)?;
        let peer = &self.peers[id.index()];
        let name = |rail: usize| self.rails[rail].offered.name.as_str();
        let Some(path) = peer.path.filter(|_| peer.packet > 0) else {
            return Ok((
                None,
                if peer.has_joined() { "reconnecting" } else { "not connected yet" }.into(),
            ));
        };
        let passed_over = (0..path.rail).filter(|_| id != self.own).map(|rail| {
            let failure = peer.meeting.failures.iter().find(|(failed, ..)| *failed == rail);
            let why = match failure {
                Some((_, error, _)) => format!("failed ({error})"),
                None if peer.meeting.candidates.contains(&rail) => {
                    "was not the peer's choice".into()
                }
                None => "does not reach it, or the peer does not allow it".into(),
            };
            format!("; {} {why}", name(rail))
        });
        let reason =
            format!("the best provider that reaches it{}", passed_over.collect::<String>());
        Ok((Some(name(path.rail)), reason))
    }

    pub(crate) fn say(&mut self, id: PeerId, control: &Control, descriptors: Vec<OwnedFd>) {
        self.outputs.push_back(Output::Control(id, Blob { bytes: control.to_vec(), descriptors }));
    }

    /// A message has come over a peer's control connection.
    pub fn on_control(&mut self, id: PeerId, message: Blob) {
        let Some(p) = self.index_of(id) else { return };
        let meeting = &self.peers[p].meeting;
        let on_trial = |generation| {
            meeting.trial.as_ref().is_some_and(|trial| trial.path.generation == generation)
        };
        let leads = meeting.leads();
        match Control::get(&mut &message.bytes[..]).filter(|_| meeting.route.is_some()) {
            Some(Control::Hello { providers, eager_limit }) if meeting.candidates.is_empty() => {
                self.on_hello(p, &providers, eager_limit);
            }
            Some(Control::Propose { generation, provider, terms }) if !leads => {
                if let Err(error) =
                    self.on_propose(p, generation, &provider, terms, message.descriptors)
                {
                    self.say(
                        id,
                        &Control::Refuse { generation, reason: error.to_string(), lasting: true },
                        Vec::new(),
                    );
                }
            }
            Some(Control::Accept { generation, terms }) if leads => {
                if on_trial(generation) {
                    match self.connect_trial(p, terms, message.descriptors) {
                        Ok(path) => self.await_greeting(p, path, Frame::Knock {}),
                        Err(error) => self.fail_trial(p, error, true),
                    }
                }
            }
            Some(Control::Refuse { generation, reason, lasting }) if leads => {
                if on_trial(generation) {
                    self.fail_trial(
                        p,
                        Error::new(ErrorKind::Unreachable, format!("at the other end: {reason}")),
                        lasting,
                    );
                }
            }
            Some(Control::Broken { generation }) if leads => {
                let error =
                    Error::new(ErrorKind::Unreachable, "the connection broke at the other end");
                let on_trial = on_trial(generation);
                // A follower that moved to a newer connection has closed ours.
                if self.peers[p].path.is_some_and(|path| path.generation <= generation) {
                    self.break_path(p, &error);
                }
                if on_trial {
                    self.fail_trial(p, error, false);
                }
            }
            Some(Control::Goodbye { frames }) => {
                let checked = self.acknowledge(p, frames);
                self.judge(p, checked);
            }
            _ => self.judge(p, Err(Violation("sent a malformed control message"))),
        }
    }

    fn on_hello(&mut self, p: usize, theirs: &[String], eager_limit: usize) {
        let reach =
            self.peers[p].meeting.route.as_ref().map_or(Reach::Network, |route| route.reach);
        let name = |rail: usize| &self.rails[rail].offered.name;
        let candidates: Vec<usize> =
            self.reaching(reach).filter(|rail| theirs.contains(name(*rail))).collect();
        if candidates.is_empty() {
            let ours: Vec<_> = self.reaching(reach).map(name).collect();
            let why = format!(
                "no provider in common: of those that reach this far, one end allows {ours:?} and the \
                 other {theirs:?}; change FABRIC_PROVIDER so that they share one"
            );
            return self.lose(p, &Error::new(ErrorKind::Unreachable, why));
        }
        let peer = &mut *self.peers[p];
        (peer.meeting.candidates, peer.eager_limit) = (candidates, eager_limit);
        if peer.meeting.leads() {
            self.propose_next(p);
        }
    }

    /// Makes this end of a new connection, and returns the terms for the other end.
    fn start_trial(
        &mut self,
        p: usize,
        rail: usize,
        generation: u32,
        resilient: bool,
    ) -> Result<(Terms, Vec<OwnedFd>)> {
        self.drop_trial(p);
        let route = self.peers[p].meeting.route.clone().expect("a peer that proposes has a route");
        let (conn, blob) = self.offer(rail, &route, Use::Opening(p))?;
        let wished = self.rails[rail].offered.policies.reliability == Reliability::Resilient;
        let resilient = self.peers[p].outbox.log.is_some() || resilient && wished;
        let packet = self.rails[rail].info.limits.packet;
        self.peers[p].meeting.trial =
            Some(Trial { path: Path { rail, conn, generation, packet }, resilient });
        Ok((Terms { packet, resilient, blob: blob.bytes }, blob.descriptors))
    }

    fn connect_trial(&mut self, p: usize, terms: Terms, descriptors: Vec<OwnedFd>) -> Result<Path> {
        let meeting = &mut self.peers[p].meeting;
        let leads = meeting.leads();
        let trial = meeting.trial.as_mut().expect("checked by the caller");
        if terms.packet < 128 {
            return Err(Error::new(
                ErrorKind::Protocol,
                "the peer's packets are too small for a frame's head",
            ));
        }
        trial.path.packet = trial.path.packet.min(terms.packet);
        if leads {
            trial.resilient = terms.resilient;
        }
        let path = trial.path;
        self.rails[path.rail]
            .endpoint()
            .connect(path.conn, Blob { bytes: terms.blob, descriptors })?;
        Ok(path)
    }

    fn on_propose(
        &mut self,
        p: usize,
        generation: u32,
        name: &str,
        terms: Terms,
        fds: Vec<OwnedFd>,
    ) -> Result<()> {
        let mut candidates = self.peers[p].meeting.candidates.iter().copied();
        let rail = candidates.find(|rail| self.rails[*rail].offered.name == name);
        let rail =
            rail.ok_or_else(|| Error::new(ErrorKind::Protocol, "that provider was not offered"))?;
        let ours = self.start_trial(p, rail, generation, terms.resilient);
        let (terms, descriptors) = ours
            .and_then(|ours| self.connect_trial(p, terms, fds).map(|_| ours))
            .inspect_err(|error| {
                self.drop_trial(p);
                self.peers[p].meeting.note(rail, error.clone(), true);
            })?;
        self.say(self.peers[p].id, &Control::Accept { generation, terms }, descriptors);
        Ok(())
    }

    /// Proposes the next provider that is better than the one in use, or ends the round.
    fn propose_next(&mut self, p: usize) {
        loop {
            let peer = &mut *self.peers[p];
            let (id, meeting) = (peer.id, &mut peer.meeting);
            meeting.timer = None;
            let next = meeting.candidates.get(meeting.next).copied();
            let Some(rail) = next.filter(|rail| peer.path.is_none_or(|path| *rail < path.rail))
            else {
                return self.end_round(p);
            };
            meeting.next += 1;
            meeting.generation += 1;
            let generation = meeting.generation;
            match self.start_trial(p, rail, generation, true) {
                Ok((terms, descriptors)) => {
                    let provider = self.rails[rail].offered.name.clone();
                    return self.say(
                        id,
                        &Control::Propose { generation, provider, terms },
                        descriptors,
                    );
                }
                Err(error) => self.peers[p].meeting.note(rail, error, true),
            }
        }
    }

    fn end_round(&mut self, p: usize) {
        let peer = &mut *self.peers[p];
        let joined = peer.has_joined();
        let meeting = &mut peer.meeting;
        (meeting.next, meeting.rounds) = (0, meeting.rounds + 1);
        let hopeless = match meeting.down_since.filter(|_| joined) {
            Some(since) => meeting.rounds >= ROUNDS && self.now - since >= self.peer_timeout,
            None => {
                meeting.rounds >= ROUNDS || meeting.failures.iter().all(|(.., lasting)| *lasting)
            }
        };
        if peer.path.is_none() && hopeless {
            let reasons = meeting
                .failures
                .iter()
                .map(|(rail, error, _)| error.context(&self.rails[*rail].offered.name));
            let reasons: Vec<String> = reasons.map(|error| error.to_string()).collect();
            let exhausted =
                meeting.failures.iter().any(|(_, error, _)| error.kind() == ErrorKind::Exhausted);
            let (kind, what) = match (joined, exhausted) {
                (true, _) => {
                    (ErrorKind::PeerLost, "no provider reconnected within FABRIC_PEER_TIMEOUT")
                }
                (false, true) => (ErrorKind::Exhausted, "no provider could connect"),
                (false, false) => (ErrorKind::Unreachable, "no provider could connect"),
            };
            return self.lose(p, &Error::new(kind, format!("{what}: {}", reasons.join("; "))));
        }
        let pause = Duration::from_millis(if peer.path.is_some() { 500 } else { 10 });
        let pause = pause * (1 << meeting.rounds.min(5));
        self.set_timer(p, pause, Timer::NextRound);
    }

    fn set_timer(&mut self, p: usize, after: Duration, timer: Timer) {
        self.peers[p].meeting.timer = Some((self.now + after, timer));
        self.watch(p);
    }

    fn drop_trial(&mut self, p: usize) -> Option<Path> {
        let meeting = &mut self.peers[p].meeting;
        let path = meeting.trial.take()?.path;
        meeting.greeting.take_if(|(on, _)| on.generation == path.generation);
        self.hang_up(path.rail, path.conn);
        Some(path)
    }

    fn fail_trial(&mut self, p: usize, error: Error, lasting: bool) {
        let Some(path) = self.drop_trial(p) else { return };
        tracing::debug!(provider = self.rails[path.rail].offered.name, %error, "could not connect");
        let (id, reason) = (self.peers[p].id, error.to_string());
        self.peers[p].meeting.note(path.rail, error, lasting);
        if self.peers[p].meeting.leads() {
            self.propose_next(p);
        } else {
            self.say(
                id,
                &Control::Refuse { generation: path.generation, reason, lasting },
                Vec::new(),
            );
        }
    }

    /// Sends `greeting`, and gives the peer a while to answer it.
    fn await_greeting(&mut self, p: usize, path: Path, greeting: Frame) {
        let peer = &mut *self.peers[p];
        peer.meeting.greeting = Some((path, greeting));
        if !self.rails[path.rail].has(Capabilities::DURABLE) {
            // Only the leader counts rounds, so the follower outwaits its longest.
            let patience =
                if peer.meeting.leads() { peer.meeting.rounds.min(ROUNDS) + 1 } else { 2 * ROUNDS };
            let patience = if peer.has_joined() { patience } else { 2 * patience };
            self.set_timer(p, KNOCK_TIMEOUT * patience, Timer::Silence);
        }
        self.pump(p);
    }

    /// Sends a greeting that is due, and opens the path once both positions have been exchanged.
    pub(crate) fn greet(&mut self, p: usize) -> Halt {
        let peer = &mut *self.peers[p];
        if let Some((path, frame)) = peer.meeting.greeting {
            if !self.rails[path.rail].signal(path.conn, frame) {
                return Halt::Full;
            }
            self.rails[path.rail].endpoint().flush();
            peer.meeting.greeting = None;
        }
        if let Some(path) = peer.path.filter(|_| peer.packet == 0 && peer.meeting.heard) {
            self.open_path(p, path);
        }
        Halt::Idle
    }

    fn open_path(&mut self, p: usize, path: Path) {
        let (peer, rail) = (&mut *self.peers[p], &self.rails[path.rail]);
        let (provider, policies) = (&rail.offered.name, &rail.offered.policies);
        let moved = std::mem::replace(&mut peer.rail, path.rail) != path.rail;
        peer.packet = path.packet;
        if !matches!(peer.stage, Stage::Leaving { .. }) {
            let plain = policies.eager_limit.min(policies.mapped_limit).min(peer.eager_limit);
            peer.quick = path.packet.min(plain + crate::wire::eager::SHORT_HEAD);
        }
        if peer.has_joined() {
            self.counters.reconnects += 1;
            self.counters.failovers += u64::from(moved);
            tracing::info!(peer = %peer.id, provider, moved, "resumed");
        } else {
            tracing::debug!(peer = %peer.id, provider, "peer joined");
            self.join(p);
        }
    }

    /// Acts on the first packets of a connection.
    pub(crate) fn on_opening_packet(
        &mut self,
        p: usize,
        rail: usize,
        conn: ConnId,
        mut packet: &[u8],
    ) -> Checked {
        let (_, frame) = parse(&mut packet)?;
        let meeting = &mut self.peers[p].meeting;
        let leads = meeting.leads();
        let trial =
            meeting.trial.take_if(|trial| (trial.path.rail, trial.path.conn) == (rail, conn));
        let adopted = trial.map(|trial| self.adopt(p, &trial));
        match (frame, adopted) {
            (Frame::Knock {}, Some((path, position))) if !leads => {
                self.await_greeting(p, path, position)
            }
            (Frame::Resume { frames, partial }, _) if leads == adopted.is_some() => {
                self.rewind(p, frames, partial)?;
                self.rails[rail].assign(conn, Use::Live(p));
                let peer = &mut *self.peers[p];
                let meeting = &mut peer.meeting;
                meeting.greeting = adopted.or(meeting.greeting);
                (meeting.heard, meeting.timer, meeting.down_since) = (true, None, None);
                (meeting.next, meeting.rounds) = (0, 0);
                if leads && peer.outbox.log.is_some() && meeting.candidates[0] != rail {
                    self.end_round(p);
                }
                self.pump(p);
            }
            _ => return Err(Violation("opened a connection out of turn")),
        }
        Ok(())
    }

    /// Replaces the path with a trial that has carried a packet. Returns it, and this side's position.
    fn adopt(&mut self, p: usize, trial: &Trial) -> (Path, Frame) {
        self.drop_path(p);
        let peer = &mut *self.peers[p];
        peer.path = Some(trial.path);
        peer.unfenced |= !self.rails[trial.path.rail].has(Capabilities::FENCE);
        if trial.resilient && peer.outbox.sent == 0 {
            peer.outbox.log.get_or_insert_with(Log::default);
        }
        peer.inbox.acknowledged();
        let partial = peer.inbox.sink.as_ref().map(|sink| sink.done);
        (trial.path, Frame::Resume { frames: peer.inbox.frames, partial })
    }

    /// Connects the endpoint to itself.
    pub(crate) fn meet_self(&mut self) -> Result<()> {
        let (p, rail) = (self.own.index(), self.rails.len() - 1);
        let route =
            Route { reach: Reach::Process, leads: true, local: Vec::new(), remote: Vec::new() };
        let (conn, blob) = self.offer(rail, &route, Use::Live(p))?;
        if let Err(error) = self.rails[rail].endpoint().connect(conn, blob) {
            self.hang_up(rail, conn);
            return Err(error);
        }
        let path = Path { rail, conn, generation: 0, packet: self.rails[rail].info.limits.packet };
        (self.peers[p].path, self.peers[p].eager_limit) = (Some(path), self.pool.eager_limit());
        self.open_path(p, path);
        Ok(())
    }

    pub(crate) fn on_connection_failure(
        &mut self,
        p: usize,
        rail: usize,
        conn: ConnId,
        error: &Error,
    ) {
        if self.peers[p].path.is_some_and(|path| (path.rail, path.conn) == (rail, conn)) {
            self.break_path(p, error);
        } else {
            self.fail_trial(p, error.clone(), false);
        }
    }

    /// Closes the path, and starts to replace it if the peer is resilient.
    pub(crate) fn break_path(&mut self, p: usize, error: &Error) {
        let Some(path) = self.drop_path(p) else { return };
        let provider = &self.rails[path.rail].offered.name;
        let (peer, error) = (&mut *self.peers[p], error.context(provider));
        tracing::info!(peer = %peer.id, %error, "connection broke");
        self.counters.connections_broken += 1;
        peer.meeting.down_since.get_or_insert(self.now);
        if peer.has_joined() && peer.outbox.log.is_none() {
            let kind = if error.kind() == ErrorKind::Protocol {
                error.kind()
            } else {
                ErrorKind::PeerLost
            };
            self.set_timer(p, VERDICT_TIMEOUT, Timer::Verdict(Error::new(kind, error.to_string())));
        } else if !peer.meeting.leads() {
            peer.meeting.timer = None;
            self.say(
                self.peers[p].id,
                &Control::Broken { generation: path.generation },
                Vec::new(),
            );
        } else if peer.meeting.trial.is_none() {
            (peer.meeting.next, peer.meeting.rounds) = (0, 0);
            self.propose_next(p);
        }
    }

    /// Closes the path, and arranges to do again whatever was in flight on it.
    fn drop_path(&mut self, p: usize) -> Option<Path> {
        let peer = &mut *self.peers[p];
        let path = peer.path.take()?;
        (peer.packet, peer.quick, peer.meeting.heard) = (0, 0, false);
        peer.meeting.greeting.take_if(|(on, _)| on.generation == path.generation);
        let mut requests = Vec::new();
        for flight in self.hang_up(path.rail, path.conn) {
            match flight {
                Flight::Gather(Some(op), _) => self.unpin(op),
                Flight::Transfer(job) => self.fall_back(p, job),
                Flight::Remote(op) => requests.push(op),
                Flight::Gather(None, _) | Flight::Lane { .. } => {}
            }
        }
        self.restart_requests(p, requests);
        if self.rails[path.rail].has(Capabilities::FENCE) && !self.peers[p].unfenced {
            self.fence_borrower(p);
        }
        self.break_lanes(p);
        Some(path)
    }

    /// Closes every connection of a peer that is being lost.
    pub(crate) fn sever(&mut self, p: usize) {
        self.drop_trial(p);
        let peer = &mut *self.peers[p];
        let lanes: Vec<_> = peer.channels.lanes().collect();
        let (delivered, mut flights) = (peer.outbox.acked >= peer.outbox.owed(), Vec::new());
        for (rail, conn) in
            peer.path.take().map(|path| (path.rail, path.conn)).into_iter().chain(lanes)
        {
            flights.append(&mut self.hang_up(rail, conn));
        }
        // The peer has said that it has every frame, whether or not the provider has said so yet.
        for flight in flights {
            if let Flight::Gather(Some(op), _) = flight
                && delivered
            {
                self.unpin(op);
            }
        }
    }

    pub(crate) fn tend_meeting(&mut self, p: usize) -> Option<Instant> {
        let meeting = &mut self.peers[p].meeting;
        let leads = meeting.leads();
        if let Some((_, timer)) = meeting.timer.take_if(|(at, _)| *at <= self.now) {
            let silence = || {
                Error::new(
                    ErrorKind::Unreachable,
                    "no packet came through; check routes and firewalls",
                )
            };
            match timer {
                Timer::Silence if leads => self.fail_trial(p, silence(), false),
                Timer::Silence => self.break_path(p, &silence()),
                Timer::NextRound => self.propose_next(p),
                Timer::Verdict(error) => self.lose(p, &error),
            }
        }
        self.peers.get(p)?.meeting.timer.as_ref().map(|(at, _)| *at)
    }
}
