//! One provider, as one endpoint uses it.

use std::{ptr::NonNull, sync::Arc};

use weft_core::{
    Access, Blob, Capabilities, ConnId, Endpoint, Error, ErrorKind, Events, Info, Notice, Result,
    Route, Span,
};

use crate::{
    ChannelId, Engine, Offered, OpId, Output, Registrar, datagram,
    flight::Flight,
    op::Op,
    wire::{Exported, Frame, Head},
};

/// What a connection is for. Peers are named by index.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Use {
    Closed,
    /// It carries a peer's frames.
    Live(usize),
    /// It is on trial, or waits for the peer's position.
    Opening(usize),
    Lane(ChannelId),
}

pub(crate) struct Rail {
    pub offered: Offered,
    /// As seen from above the datagram layer, where there is one.
    pub info: Info,
    registrar: Option<Arc<Registrar>>,
    /// Opened on first use, so that a provider that no peer needs costs nothing.
    endpoint: Option<Box<dyn Endpoint>>,
    uses: Vec<Use>,
    pub connections: usize,
    pub lanes: usize,
    pub events: Events,
    /// The next packet in `events` to handle.
    pub cursor: usize,
    /// Its timers are too fine for the service interval, so it is told the time at every poll.
    pub timed: bool,
    /// It has been polled since the last [`Engine::progress_if_neglected`].
    pub polled: bool,
}

impl Rail {
    pub fn new(offered: Offered, registrar: Option<Arc<Registrar>>) -> Self {
        let info = offered.domain.info();
        let timed = !info.capabilities.contains(Capabilities::RELIABLE);
        Self {
            info: if timed { datagram::info(info) } else { info.clone() },
            offered,
            registrar,
            endpoint: None,
            uses: Vec::new(),
            connections: 0,
            lanes: 0,
            events: Events::default(),
            cursor: 0,
            timed,
            polled: false,
        }
    }

    #[inline]
    pub fn has(&self, capabilities: Capabilities) -> bool {
        self.info.capabilities.contains(capabilities)
    }

    #[inline]
    pub fn endpoint(&mut self) -> &mut dyn Endpoint {
        self.endpoint.as_deref_mut().expect("a rail with connections is open")
    }

    pub fn close(&mut self) {
        self.endpoint = None;
    }

    pub fn opened(&self) -> Option<&dyn Endpoint> {
        self.endpoint.as_deref()
    }

    #[inline]
    pub fn use_of(&self, conn: ConnId) -> Use {
        self.uses.get(conn.index()).copied().unwrap_or(Use::Closed)
    }

    pub fn assign(&mut self, conn: ConnId, to: Use) {
        if self.uses.len() <= conn.index() {
            self.uses.resize(conn.index() + 1, Use::Closed);
        }
        self.uses[conn.index()] = to;
    }

    #[inline(always)]
    pub fn poll(&mut self) {
        let Some(endpoint) = &mut self.endpoint else { return };
        self.events.packets.clear();
        (self.cursor, self.polled) = (0, true);
        endpoint.poll(&mut self.events);
        if self.events.notices.len() > 1 {
            // They are handled by popping.
            self.events.notices.reverse();
        }
    }

    /// Polls for about `patience_ns`, or until there are events, and says whether there are. That
    /// takes one from its `lead`, and is refused if there is none or the rail needs the time.
    #[inline(always)]
    pub fn await_events(&mut self, patience_ns: u32, lead: &mut u32) -> Option<bool> {
        if self.has_events() {
            return Some(true);
        }
        *lead = lead.checked_sub(1).filter(|_| !self.timed)?;
        let mut left = patience_ns;
        while left > 0 {
            self.poll();
            if self.has_events() {
                return Some(true);
            }
            left = left.saturating_sub(self.info.costs.poll_ns.max(1));
        }
        Some(false)
    }

    /// Sends a frame that has no number. False if there is no room.
    pub fn signal(&mut self, conn: ConnId, frame: Frame) -> bool {
        self.endpoint().send(conn, Head::new(&frame, 0, false).as_slice(), &[])
    }

    #[inline]
    pub fn has_events(&self) -> bool {
        self.cursor < self.events.packets.len() || !self.events.notices.is_empty()
    }

    /// Registers `range` of `op`'s memory, if this provider needs that, for as long as `op` lasts.
    pub fn pin<'a>(
        &self,
        index: usize,
        op: &'a mut Op,
        range: NonNull<[u8]>,
        access: Access,
    ) -> Result<Span<'a>> {
        let Some(registrar) = self.registrar.as_ref().filter(|_| !range.is_empty()) else {
            return Ok(Span { range, region: None });
        };
        // SAFETY: the operation drops its leases before it gives up its memory.
        let lease = unsafe { registrar.lease(&mut op.memory, range, access) }?;
        let leases = &mut op.rare.get_or_insert_default().leases;
        leases.push((index, lease));
        Ok(Span { range, region: leases.last().map(|(_, lease)| lease.region()) })
    }

    /// Like [`pin`](Self::pin) for all of a contiguous memory, which is registered only once.
    pub fn span<'a>(
        &self,
        index: usize,
        op: &'a mut Op,
        range: NonNull<[u8]>,
        access: Access,
    ) -> Result<Span<'a>> {
        if op.lease(index).is_none() {
            let whole = op.memory.range_at(0);
            // Whoever finds a lease on an operation takes it to cover every byte.
            if self.registrar.is_some() && whole.len() < op.memory.len() {
                return Err(Error::new(ErrorKind::Unsupported, "vectored memory is copied"));
            }
            self.pin(index, op, whole, access)?;
        }
        Ok(Span { range, region: op.lease(index).map(|lease| lease.region()) })
    }

    /// Registers `op`'s memory if it is in frequent use, and says whether it was.
    pub fn pin_if_frequent(&self, index: usize, op: &mut Op) -> bool {
        let range = op.memory.range_at(0);
        let lease =
            self.registrar.as_ref().and_then(|all| all.lease_if_frequent(&mut op.memory, range));
        lease.map(|lease| op.rare.get_or_insert_default().leases.push((index, lease))).is_some()
    }

    pub fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        self.opened().inspect(|endpoint| endpoint.counters(report));
        self.registrar.iter().for_each(|registrar| registrar.counters(report));
    }
}

impl Engine {
    /// Makes this end of a connection or a lane on `rail`.
    pub(crate) fn offer(
        &mut self,
        index: usize,
        route: &Route,
        purpose: Use,
    ) -> Result<(ConnId, Blob)> {
        let rail = &mut self.rails[index];
        if rail.endpoint.is_none() {
            let domain = &rail.offered.domain;
            let endpoint = domain.endpoint()?;
            rail.endpoint = Some(if rail.timed {
                datagram::reliable(endpoint, domain.info())
            } else {
                endpoint
            });
            self.outputs.push_back(Output::Watch(index));
        }
        let lane = matches!(purpose, Use::Lane(_));
        let (conn, blob) =
            if lane { rail.endpoint().offer_lane(route) } else { rail.endpoint().offer(route) }?;
        rail.assign(conn, purpose);
        rail.connections += 1;
        rail.lanes += usize::from(lane);
        self.choose_rails();
        Ok((conn, blob))
    }

    /// Closes a connection, forgets its events, and returns what was in flight on it, oldest first.
    pub(crate) fn hang_up(&mut self, index: usize, conn: ConnId) -> Vec<Flight> {
        let rail = &mut self.rails[index];
        rail.endpoint().close(conn);
        rail.connections -= 1;
        rail.lanes -= usize::from(matches!(rail.use_of(conn), Use::Lane(_)));
        rail.assign(conn, Use::Closed);
        rail.events.packets.drain(..std::mem::take(&mut rail.cursor));
        rail.events.packets.retain(|packet| packet.conn != conn);
        rail.events.notices.retain(|notice| {
            let (Notice::Done { conn: on, .. } | Notice::More(on) | Notice::Failed(on, _)) = notice;
            *on != conn
        });
        self.choose_rails();
        self.flights.abandon(index, conn)
    }

    /// Names all of `op`'s contiguous memory for peer `p`.
    pub(crate) fn export(&mut self, p: usize, id: OpId, access: Access) -> Option<Exported> {
        let path = self.peers[p].path?;
        let (rail, op) = (&mut self.rails[path.rail], &mut self.ops[id]);
        let range = op.memory.range_at(0);
        let span = (range.len() == op.memory.len())
            .then(|| rail.pin(path.rail, op, range, access))?
            .ok()?;
        // SAFETY: the operation keeps its memory and its leases until the peer has said that it is
        // done or the connection is closed; for writing, `exposed` extends that to a fence.
        let span = unsafe { rail.endpoint().export(path.conn, span, access) }.ok()?;
        Some(Exported { span, generation: path.generation })
    }
}
