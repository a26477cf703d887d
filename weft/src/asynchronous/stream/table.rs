//! An endpoint's byte streams and listeners, and the messages that open and end them.
//!
//! All of it travels in one space, in order. A tag holds the kind of message and the receiver's id of
//! the stream; the two ends' ids differ in their lowest bit. Messages are taken out of the endpoint's
//! budget as they come, so a stream that is not read holds up nothing but its own writer.

use std::{
    collections::{BTreeMap, HashMap, VecDeque, hash_map::Entry},
    time::Duration,
};

use slab::Slab;
use weft_core::{Error, ErrorKind, Memory, Result};
use weft_protocol::{Engine, Envelope, PeerId, Selector, Ticket};

use super::{
    flow::{Flow, Kind, SPACE, tell},
    unsent::Unsent,
};
use crate::asynchronous::{
    operation::{ticket, vanished},
    seats::Seats,
};

/// The most streams that wait to be accepted at one port.
const BACKLOG: usize = 4096;

#[derive(Default)]
pub(in crate::asynchronous) struct Streams {
    pub(super) flows: Slab<Flow>,
    by_id: BTreeMap<(PeerId, u64), usize>,
    /// The streams that wait at each port.
    ports: HashMap<u16, VecDeque<usize>>,
    /// The answers to each peer that has asked for streams.
    answers: HashMap<PeerId, Unsent>,
    opened: u64,
}

impl Streams {
    pub(super) fn bind(&mut self, port: u16) -> Result<()> {
        let Entry::Vacant(vacant) = self.ports.entry(port) else {
            let why =
                format!("this endpoint already has a listener at port {port}; choose another");
            return Err(Error::new(ErrorKind::Invalid, why));
        };
        vacant.insert(VecDeque::new());
        Ok(())
    }

    pub(super) fn unbind(&mut self, engine: &mut Engine, port: u16) {
        self.ports.remove(&port).into_iter().flatten().for_each(|key| self.close(engine, key));
    }

    pub fn has_connection(&self, port: u16) -> bool {
        self.ports.get(&port).is_some_and(|waiting| !waiting.is_empty())
    }

    pub(super) fn accept(&mut self, port: u16) -> Option<usize> {
        self.ports.get_mut(&port)?.pop_front()
    }

    /// Asks a peer that has joined for a stream to its `port`.
    pub(super) fn open(&mut self, engine: &mut Engine, peer: PeerId, port: u16) -> Result<usize> {
        engine.check_peer(peer)?;
        self.opened += 1;
        let id = self.opened << 1;
        tell(engine, (peer, id), Kind::Open, port.into());
        Ok(self.insert(peer, id))
    }

    fn insert(&mut self, peer: PeerId, id: u64) -> usize {
        let key = self.flows.insert(Flow::new(peer, id));
        self.by_id.insert((peer, id), key);
        key
    }

    /// Forgets a stream. Whatever still comes for it is discarded.
    pub(super) fn close(&mut self, engine: &mut Engine, key: usize) {
        let flow = self.flows.remove(key);
        self.by_id.remove(&flow.name);
        flow.close(engine);
    }

    /// Acts on every message of a stream that has come.
    pub fn receive(&mut self, engine: &mut Engine, seats: &mut Seats) {
        while let Ok(Some(claim)) = engine.try_claim(Selector::ANY.in_space(SPACE)) {
            let Envelope { peer, tag, data, len } = claim.envelope();
            let (kind, id) = Kind::split(tag);
            let flow = self.by_id.get(&(peer, id)).map(|key| &mut self.flows[*key]);
            match (kind, flow) {
                (Some(Kind::Data), Some(flow)) => {
                    if flow.admit(1, len) {
                        let op = engine.post_recv_claimed_bytes(claim, ticket());
                        flow.queue(engine, op);
                        continue;
                    }
                    flow.wake(seats);
                }
                (Some(kind), Some(flow)) => flow.on_control(kind, data.unwrap_or(0), seats),
                (Some(Kind::Open), None) if id & 1 == 1 => self.on_open(engine, peer, id, data),
                _ => {}
            }
            engine.post_recv_claimed(claim, Memory::Empty, Ticket::IGNORED);
        }
    }

    fn on_open(&mut self, engine: &mut Engine, peer: PeerId, id: u64, port: Option<u64>) {
        let port = port.and_then(|port| u16::try_from(port).ok());
        let answer = match port.and_then(|port| Some((port, self.ports.get(&port)?.len()))) {
            Some((port, ..BACKLOG)) => {
                let key = self.insert(peer, id);
                self.flows[key].open = true;
                self.ports.entry(port).or_default().push_back(key);
                tell(engine, (peer, id), Kind::Accept, 0)
            }
            full => tell(engine, (peer, id), Kind::Refuse, full.is_some().into()),
        };
        if engine.has_peer(peer) && !self.answers.entry(peer).or_default().add(engine, answer, 0) {
            tracing::warn!(%peer, "dropping a peer that asks for byte streams and takes no answers");
            engine.disconnect(peer, Duration::ZERO);
        }
    }

    /// Fails the streams of peers that have left.
    pub fn fail_departed(&mut self, engine: &Engine, seats: &mut Seats) {
        self.answers.retain(|peer, _| engine.has_peer(*peer));
        let mut after = (PeerId::from_bits(1), 0);
        while let Some((&(peer, _), _)) = self.by_id.range(after..).next() {
            after = (peer, u64::MAX);
            if let (false, Err(error)) = (engine.has_peer(peer), engine.check_peer(peer)) {
                for (_, key) in self.by_id.range((peer, 0)..after) {
                    self.flows[*key].error.get_or_insert_with(|| error.clone());
                    self.flows[*key].wake(seats);
                }
            }
        }
    }

    pub fn abandon(&mut self) {
        for (_, flow) in &mut self.flows {
            flow.error.get_or_insert_with(|| vanished(flow.name.0).error);
        }
    }
}
