//! How two peers agree on a provider, connect, and replace a connection that broke.
//!
//! The leader proposes each common provider in turn, and proves a new connection with a knock. Both
//! sides then close the old one, exchange their positions in the frame sequence, and resume. The
//! first connection, a reconnect, a fail-over and a return to a better provider are all this one path.

mod path;
mod trial;

use std::{
    os::fd::OwnedFd,
    time::{Duration, Instant},
};

use weft_core::{Blob, ConnId, Error, ErrorKind, Reach, Result, Route};

use crate::{
    Engine, Output, PeerId,
    codec::Field,
    engine::Violation,
    peer::Stage,
    wire::{Control, Frame},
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
    opened: Option<Instant>,
    /// How far the traffic had come at the last break, and since when and how often breaks have found it there.
    stuck: Option<([u64; 3], Instant, u32)>,
}

impl Meeting {
    pub fn rail_in_use(&self, path: Option<Path>) -> Option<usize> {
        path.or(self.trial.as_ref().map(|trial| trial.path)).map(|path| path.rail)
    }

    /// Whether this side ran out of something while it tried a provider.
    pub fn hit_a_limit(&self) -> bool {
        self.failures.iter().any(|(_, error, _)| error.kind() == ErrorKind::Exhausted)
    }

    fn leads(&self) -> bool {
        self.route.as_ref().is_some_and(|route| route.leads)
    }

    /// Whether connections have kept breaking for `limit`, with no traffic getting through.
    fn note_break(&mut self, position: [u64; 3], now: Instant, limit: Duration) -> bool {
        // An idle peer's connection may break now and then without that being futile.
        let stuck = self.stuck.filter(|(then, ..)| {
            *then == position && self.opened.is_some_and(|at| now - at < KNOCK_TIMEOUT)
        });
        let (since, breaks) =
            stuck.map_or((now, 0), |(_, since, breaks)| (since, breaks.saturating_add(1)));
        self.stuck = Some((position, since, breaks));
        breaks >= ROUNDS && now - since >= limit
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

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether a minute of connections that each last `life` ends the peer.
    fn gives_up(life: Duration, progress: u64) -> bool {
        let (mut meeting, start) = (Meeting::default(), Instant::now());
        (0..Duration::from_secs(60).div_duration_f64(life) as u32).any(|turn| {
            meeting.opened = Some(start + life * turn);
            let position = [u64::from(turn) * progress, 0, 0];
            meeting.note_break(position, start + life * (turn + 1), Duration::from_secs(30))
        })
    }

    #[test]
    fn only_connections_that_break_at_once_with_nothing_through_end_a_peer() {
        assert!(gives_up(Duration::from_millis(10), 0));
        assert!(!gives_up(Duration::from_millis(10), 1));
        assert!(!gives_up(Duration::from_secs(5), 0));
    }
}
