//! One end of a connection: meeting, queueing, and turning its two pipes into events.

use std::{
    collections::BTreeMap,
    ptr::{self, NonNull},
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use weft_core::{
    Blob, Capabilities, ConnId, Error, ErrorKind, Events, Notice, Packet, Posted, RemoteSpan,
    Result, Token,
};

use crate::{
    bell::Button,
    domain::LoopbackDomain,
    lock,
    memory::{Block, Local},
    pipe::{Batch, End, Outcome, Pipe, Transfer, Work},
};

/// The least that the contract lets a first piece be.
const FIRST_PIECE: usize = 256;

/// The pipes of this process that wait for a sender, by the ticket in their blob.
static OFFERS: Mutex<BTreeMap<u64, Arc<Mutex<Pipe>>>> = Mutex::new(BTreeMap::new());

/// A large packet on its way to the caller.
struct Pieces {
    bytes: Vec<u8>,
    taken: usize,
    /// How far it has arrived.
    ready: usize,
}

/// The two pipes are the same one if it is connected to itself, so only one is locked at a time.
pub(crate) struct Connection {
    domain: LoopbackDomain,
    end: End,
    ticket: u64,
    pub lane: bool,
    incoming: Arc<Mutex<Pipe>>,
    outgoing: Option<Arc<Mutex<Pipe>>>,
    lent: Batch,
    pieces: Option<Pieces>,
    mapped: BTreeMap<usize, Arc<Block>>,
    /// Whether its failure has been reported.
    failed: bool,
}

impl Connection {
    pub fn offer(domain: &LoopbackDomain, button: Button, lane: bool) -> (Self, Blob) {
        static ISSUED: AtomicU64 = AtomicU64::new(1);
        // Spread out, so that a damaged blob names nobody else's offer.
        let ticket = ISSUED.fetch_add(1, Relaxed).wrapping_mul(0xd6e8_feb8_6659_fd93);
        let end = End { button, registry: domain.registry.clone() };
        let pipe = Pipe::new(end.clone(), lane, domain.pose.info.limits.packet);
        let incoming = Arc::new(Mutex::new(pipe));
        lock(&OFFERS).insert(ticket, incoming.clone());
        let connection = Self {
            domain: domain.clone(),
            end,
            ticket,
            lane,
            incoming,
            outgoing: None,
            lent: Batch::default(),
            pieces: None,
            mapped: BTreeMap::new(),
            failed: false,
        };
        (connection, Blob { bytes: ticket.to_le_bytes().into(), descriptors: Vec::new() })
    }

    pub fn connect(&mut self, blob: &Blob) -> Result<()> {
        if self.outgoing.is_some() {
            return Err(Error::new(ErrorKind::Invalid, "this connection is already connected"));
        }
        let ticket = blob.bytes.as_slice().try_into().map(u64::from_le_bytes);
        let ticket =
            ticket.map_err(|_| Error::new(ErrorKind::Protocol, "the blob is not a loopback's"))?;
        let outgoing = lock(&OFFERS).remove(&ticket).ok_or_else(|| {
            Error::new(ErrorKind::Unreachable, "the other end is closed, or in another process")
        })?;
        lock(&outgoing).sender = Some(self.end.clone());
        self.outgoing = Some(outgoing);
        let mut incoming = lock(&self.incoming);
        incoming.met = true;
        incoming.offer_room();
        Ok(())
    }

    /// Whether a packet would be taken now. A broken connection takes it, and drops it.
    pub fn has_room(&self) -> bool {
        self.outgoing.as_ref().is_some_and(|pipe| self.admits(&mut lock(pipe), true, false))
    }

    fn admits(&self, pipe: &mut Pipe, packet: bool, pending: bool) -> bool {
        let depth = self.domain.pose.depth;
        let full = (packet && pipe.work.len() + pipe.arrived.lens.len() >= depth)
            || (pending && pipe.work.len() + pipe.sent.len() >= depth);
        let admitted = pipe.broken.is_some() || (pipe.met && !full);
        pipe.refused |= !admitted;
        admitted
    }

    pub fn send(&self, head: &[u8], body: &[u8]) -> bool {
        let Some(mut pipe) = self.outgoing.as_deref().map(lock) else { return false };
        if !self.admits(&mut pipe, true, false) {
            return false;
        }
        if pipe.broken.is_some() {
            return true;
        }
        if pipe.work.is_empty() && pipe.large.is_none() && !self.domain.has(Capabilities::BATCHES) {
            pipe.arrived.push(head, body);
            pipe.receiver.button.press();
        } else {
            self.queue(&mut pipe, Work::Packet([head, body].concat()));
        }
        true
    }

    fn queue(&self, pipe: &mut Pipe, work: Work) {
        pipe.work.push_back(work);
        if self.lane {
            pipe.run();
        } else if self.domain.has(Capabilities::BATCHES) {
            pipe.held += 1;
        } else {
            pipe.wake_both();
        }
    }

    pub fn flush(&self) {
        if let Some(mut pipe) = self.outgoing.as_deref().map(lock)
            && std::mem::take(&mut pipe.held) > 0
        {
            pipe.wake_both();
        }
    }

    pub fn post(&self, transfer: Transfer, span: Local, token: Token) -> Result<Posted> {
        let Some(mut pipe) = self.outgoing.as_deref().map(lock) else { return Ok(Posted::Full) };
        let gathers = matches!(transfer, Transfer::Gather(_));
        let deferred = gathers || self.domain.has(Capabilities::REGISTRATION);
        if !self.admits(&mut pipe, gathers, deferred) {
            return Ok(Posted::Full);
        }
        let lands = pipe.unfenced && matches!(transfer, Transfer::Write(_));
        match pipe.broken.clone() {
            Some(error) if deferred => {
                pipe.sent.push((token, Err(error)));
                pipe.wake_sender();
            }
            Some(error) if !lands => return Err(error),
            _ if deferred => self.queue(&mut pipe, Work::Transfer(transfer, span, token)),
            _ => return pipe.transfer(&transfer, span).map(|()| Posted::Done),
        }
        Ok(Posted::Pending)
    }

    pub fn receive(&self, into: Local, token: Token) -> Posted {
        let mut pipe = lock(&self.incoming);
        if let Some(error) = pipe.broken.clone() {
            pipe.received.push((token, Err(error)));
            self.end.button.press();
        } else if pipe.receives.len() + pipe.received.len() >= self.domain.pose.depth {
            return Posted::Full;
        } else {
            pipe.receives.push_back((into, token));
            pipe.run();
        }
        Posted::Pending
    }

    pub fn map(&mut self, remote: RemoteSpan, len: usize) -> Option<NonNull<u8>> {
        let start = remote.address as usize;
        let block = lock(self.outgoing.as_ref()?).receiver.registry.block(start, len)?;
        self.mapped.insert(block.start(), block);
        NonNull::new(ptr::with_exposed_provenance_mut(start))
    }

    pub fn take(&mut self, into: &mut [u8]) -> usize {
        let Some(pieces) = &mut self.pieces else { return 0 };
        let len = into.len().min(pieces.ready - pieces.taken);
        into[..len].copy_from_slice(&pieces.bytes[pieces.taken..][..len]);
        pieces.taken += len;
        len
    }

    /// Runs both pipes, and reports what this end has not yet heard of.
    pub fn poll(&mut self, conn: ConnId, events: &mut Events) {
        let done = |(token, result): Outcome| Notice::Done { conn, token, result };
        let mut broken = None;
        if let Some(mut pipe) = self.outgoing.as_deref().map(lock) {
            pipe.run();
            events.notices.extend(pipe.sent.drain(..).map(done));
            broken = pipe.broken.clone();
        }
        if self.failed {
            return events.notices.extend(lock(&self.incoming).received.drain(..).map(done));
        }
        self.pieces.take_if(|pieces| pieces.taken == pieces.bytes.len());
        let mut pipe = lock(&self.incoming);
        pipe.run();
        events.notices.extend(pipe.received.drain(..).map(done));
        broken = broken.or_else(|| pipe.broken.clone());
        if self.pieces.is_none() {
            self.lent.bytes.clear();
            self.lent.lens.clear();
            std::mem::swap(&mut self.lent, &mut pipe.arrived);
            if let Some(bytes) = pipe.large.take() {
                self.lent.push(&bytes[..FIRST_PIECE], &[]);
                self.pieces = Some(Pieces { bytes, taken: FIRST_PIECE, ready: FIRST_PIECE });
            }
            if !self.lent.lens.is_empty() {
                pipe.offer_room();
            }
            let mut rest = self.lent.bytes.as_slice();
            for len in &self.lent.lens {
                events.packets.push(Packet::new(conn, &rest[..*len]));
                rest = &rest[*len..];
            }
        }
        drop(pipe);
        if let Some(pieces) = &mut self.pieces {
            // An odd stride, so that pieces end at awkward places.
            let stride = 3 * self.domain.pose.info.limits.packet + 1;
            pieces.ready = pieces.bytes.len().min(pieces.ready + stride);
            events.notices.push(Notice::More(conn));
            self.end.button.press();
        } else if let Some(error) = broken {
            self.fail(&error);
            self.failed = true;
            if self.domain.has(Capabilities::RELIABLE) {
                events.notices.push(Notice::Failed(conn, error));
            }
        }
    }

    /// Breaks both pipes, after which neither touches this end's operations.
    pub fn fail(&self, error: &Error) {
        lock(&self.incoming).fail(error);
        if let Some(pipe) = &self.outgoing {
            lock(pipe).fail(error);
        }
    }

    /// Closes this end, but lets the peer's writes land for as long as the result lives.
    pub fn close_unfenced(self) -> Unfenced {
        lock(&self.incoming).unfenced = true;
        Unfenced(Arc::downgrade(&self.incoming))
    }

    pub fn buffer_bytes(&self) -> usize {
        self.lent.bytes.capacity() + lock(&self.incoming).arrived.bytes.capacity()
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        lock(&OFFERS).remove(&self.ticket);
        self.fail(&Error::new(ErrorKind::PeerLost, "the peer closed the connection"));
    }
}

/// A closed connection that its peer can still write through.
pub(crate) struct Unfenced(std::sync::Weak<Mutex<Pipe>>);

impl Unfenced {
    pub fn has_peer(&self) -> bool {
        self.0.strong_count() > 0
    }
}

impl Drop for Unfenced {
    fn drop(&mut self) {
        if let Some(pipe) = self.0.upgrade() {
            lock(&pipe).unfenced = false;
        }
    }
}
