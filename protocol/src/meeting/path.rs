//! The connection in use: opening it, closing it, and what follows a break.

use weft_core::{Capabilities, ConnId, Error, ErrorKind, Reach, Result, Route};

use crate::{
    Engine,
    engine::{Checked, Violation},
    flight::Flight,
    inbox::parse,
    outbox::Halt,
    peer::Stage,
    rail::Use,
    replay::Log,
    wire::{Control, Frame},
};

use super::{Path, Timer, Trial, VERDICT_TIMEOUT};

impl Engine {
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
        (peer.path, peer.meeting.opened) = (Some(trial.path), Some(self.now));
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
        let futile = peer.meeting.note_break(peer.position(), self.now, self.peer_timeout);
        if peer.has_joined() && peer.outbox.log.is_none() || futile {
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
}
