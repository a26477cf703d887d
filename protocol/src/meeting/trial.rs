//! Trying providers in turn, until a new connection has carried a packet.

use std::{os::fd::OwnedFd, time::Duration};

use weft_core::{Blob, Capabilities, Error, ErrorKind, Result};

use crate::{
    Engine, Reliability,
    rail::Use,
    wire::{Control, Frame, Terms},
};

use super::{KNOCK_TIMEOUT, Path, ROUNDS, Timer, Trial};

impl Engine {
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

    pub(super) fn connect_trial(
        &mut self,
        p: usize,
        terms: Terms,
        descriptors: Vec<OwnedFd>,
    ) -> Result<Path> {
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

    pub(super) fn on_propose(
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
    pub(super) fn propose_next(&mut self, p: usize) {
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

    pub(super) fn end_round(&mut self, p: usize) {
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
            let (kind, what) = match (joined, meeting.hit_a_limit()) {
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

    pub(super) fn set_timer(&mut self, p: usize, after: Duration, timer: Timer) {
        self.peers[p].meeting.timer = Some((self.now + after, timer));
        self.watch(p);
    }

    pub(super) fn drop_trial(&mut self, p: usize) -> Option<Path> {
        let meeting = &mut self.peers[p].meeting;
        let path = meeting.trial.take()?.path;
        meeting.greeting.take_if(|(on, _)| on.generation == path.generation);
        self.hang_up(path.rail, path.conn);
        Some(path)
    }

    pub(super) fn fail_trial(&mut self, p: usize, error: Error, lasting: bool) {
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
    pub(super) fn await_greeting(&mut self, p: usize, path: Path, greeting: Frame) {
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
}
