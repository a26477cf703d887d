//! Two endpoints of a bare provider. Every poll checks the rules that hold for all events.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    net::Ipv4Addr,
    ptr::NonNull,
    sync::Arc,
    time::Instant,
};

use weft_core::{
    Access, Blob, Buffer, Capabilities, ConnId, Domain, Endpoint, Error, Events, Info, Memory,
    MemoryRegion, Notice, Posted, Result, Route, Span, Token,
};

use crate::{
    harness::Context,
    pattern,
    system::{for_a_glance, until},
};

/// Packet number `id`. It starts with its own length and number, as far as they fit.
pub(super) fn packet(id: u32, len: usize) -> Vec<u8> {
    let mut bytes = pattern::make(id.into(), len.max(8));
    bytes[..4].copy_from_slice(&(len as u32).to_le_bytes());
    bytes[4..8].copy_from_slice(&id.to_le_bytes());
    bytes.truncate(len);
    bytes
}

fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(bytes[at..at + 4].try_into().expect("four bytes"))
}

/// The number of a packet of eight bytes or more, which must be undamaged.
#[track_caller]
pub(super) fn number(bytes: &[u8]) -> u32 {
    let id = word(bytes, 4);
    assert!(bytes == packet(id, bytes.len()), "a packet of {} bytes is damaged", bytes.len());
    id
}

/// Memory that a provider may work on, registered if it needs that.
pub(super) struct Block {
    pub(super) region: Option<Box<dyn MemoryRegion>>,
    memory: Memory,
    range: NonNull<[u8]>,
}

impl Block {
    pub(super) fn new(domain: &dyn Domain, buffer: Buffer, access: Access) -> Result<Self> {
        let mut memory = Memory::from(buffer);
        let range = memory.range_at(0);
        let needed = domain.info().capabilities.contains(Capabilities::REGISTRATION);
        // SAFETY: the memory is writable, and is dropped after the region.
        let region = needed.then(|| unsafe { domain.register(range, access) }).transpose()?;
        Ok(Self { region, memory, range })
    }

    pub(super) fn span(&self, at: usize, len: usize) -> Span<'_> {
        assert!(at + len <= self.range.len());
        // SAFETY: just checked.
        let start = unsafe { self.range.cast::<u8>().add(at) };
        Span { range: NonNull::slice_from_raw_parts(start, len), region: self.region.as_deref() }
    }

    pub(super) fn get(&self, at: usize, len: usize) -> Vec<u8> {
        // SAFETY: the span is within the memory, and cases look only at bytes that are at rest.
        unsafe { self.span(at, len).range.as_ref() }.to_vec()
    }

    pub(super) fn set(&self, at: usize, bytes: &[u8]) {
        // SAFETY: as in `get`.
        unsafe { self.span(at, bytes.len()).range.as_mut() }.copy_from_slice(bytes);
    }
}

impl Drop for Block {
    /// Never frees the bytes: a case that fails may leave operations behind.
    fn drop(&mut self) {
        std::mem::forget(std::mem::take(&mut self.memory));
    }
}

/// One endpoint, and what its polls have reported.
pub(super) struct End {
    pub(super) raw: Box<dyn Endpoint>,
    pub(super) info: Info,
    pub(super) inbox: VecDeque<(ConnId, Vec<u8>)>,
    pub(super) done: HashMap<Token, Result<usize>>,
    pub(super) failed: HashMap<ConnId, Error>,
    /// Whether polls take the rest of a packet that came in pieces.
    pub(super) takes: bool,
    pub(super) partial: HashMap<ConnId, Vec<u8>>,
    pending: HashMap<Token, ConnId>,
    open: HashSet<ConnId>,
    tokens: u64,
}

impl End {
    pub(super) fn new(domain: &dyn Domain) -> Result<Self> {
        Ok(Self {
            raw: domain.endpoint()?,
            info: domain.info().clone(),
            inbox: VecDeque::new(),
            done: HashMap::new(),
            failed: HashMap::new(),
            takes: true,
            partial: HashMap::new(),
            pending: HashMap::new(),
            open: HashSet::new(),
            // Every bit of a token must come back.
            tokens: 0xfedc_ba98_0000_0000,
        })
    }

    pub(super) fn reliable(&self) -> bool {
        self.info.capabilities.contains(Capabilities::RELIABLE)
    }

    pub(super) fn offer(&mut self, leads: bool, lane: bool) -> Result<(ConnId, Blob)> {
        let here = vec![Ipv4Addr::LOCALHOST.into()];
        let route = Route { reach: self.info.reach, leads, local: here.clone(), remote: here };
        let (conn, blob) = if lane { self.raw.offer_lane(&route) } else { self.raw.offer(&route) }?;
        assert!(self.open.insert(conn), "{conn:?} was offered while it is in use");
        Ok((conn, blob))
    }

    pub(super) fn close(&mut self, conn: ConnId) {
        self.raw.close(conn);
        self.open.remove(&conn);
        self.failed.remove(&conn);
        self.partial.remove(&conn);
        self.pending.retain(|_, on| *on != conn);
        self.inbox.retain(|(on, _)| *on != conn);
    }

    /// Services and polls once. True if anything was reported.
    pub(super) fn pump(&mut self) -> bool {
        self.raw.service(Instant::now());
        let mut events = Events::default();
        self.raw.poll(&mut events);
        let any = !(events.packets.is_empty() && events.notices.is_empty());
        self.absorb(events);
        any
    }

    pub(super) fn absorb(&mut self, events: Events) {
        for packet in events.packets {
            // SAFETY: there has been no poll, arm or close since the poll that reported it.
            self.arrived(packet.conn, unsafe { packet.bytes.as_ref() });
        }
        for notice in events.notices {
            let (Notice::Done { conn, .. } | Notice::More(conn) | Notice::Failed(conn, _)) = notice;
            assert!(self.open.contains(&conn), "{notice:?} names a closed connection");
            match notice {
                Notice::Done { token, result, .. } => {
                    let posted = self.pending.remove(&token);
                    assert_eq!(posted, Some(conn), "{token:?} is done but was not pending there");
                    self.done.insert(token, result);
                }
                Notice::More(_) if self.takes => self.take(conn),
                Notice::More(_) => {}
                Notice::Failed(_, error) => drop(self.failed.insert(conn, error)),
            }
        }
    }

    fn arrived(&mut self, conn: ConnId, bytes: &[u8]) {
        assert!(self.open.contains(&conn), "a packet came on the closed {conn:?}");
        assert!(!self.failed.contains_key(&conn), "a packet came after {conn:?} had failed");
        assert!(!self.partial.contains_key(&conn), "a packet overtook the rest of the last one");
        assert!(!bytes.is_empty(), "an empty packet came");
        if bytes.len() < 4 || word(bytes, 0) as usize == bytes.len() {
            return self.inbox.push_back((conn, bytes.to_vec()));
        }
        let (got, whole) = (bytes.len(), word(bytes, 0) as usize);
        let may_split = self.info.capabilities.contains(Capabilities::PIECES)
            && whole > self.info.limits.packet;
        assert!(
            may_split && (256..whole).contains(&got),
            "{got} bytes of a packet of {whole} came"
        );
        self.partial.insert(conn, bytes.to_vec());
    }

    /// Takes one piece only, so that `More` must repeat, into room that may reach past the packet.
    fn take(&mut self, conn: ConnId) {
        let Some(bytes) = self.partial.get_mut(&conn) else { return };
        let (got, whole) = (bytes.len(), word(bytes, 0) as usize);
        bytes.resize(got + 50_001, 0);
        let took = self.raw.take(conn, &mut bytes[got..]);
        bytes.truncate(got + took);
        assert!(bytes.len() <= whole, "take read beyond its packet");
        if bytes.len() == whole {
            self.inbox.extend(self.partial.remove_entry(&conn));
        }
    }

    /// Tries an operation once. `None` if there was no room.
    pub(super) fn post(
        &mut self,
        conn: ConnId,
        operation: impl FnOnce(&mut dyn Endpoint, Token) -> Result<Posted>,
    ) -> Result<Option<Token>> {
        self.tokens += 1;
        let token = Token(self.tokens);
        match operation(&mut *self.raw, token)? {
            Posted::Full => return Ok(None),
            Posted::Done => drop(self.done.insert(token, Ok(usize::MAX))),
            Posted::Pending => drop(self.pending.insert(token, conn)),
        }
        Ok(Some(token))
    }
}

/// Two ends in two domains, with one connection that has carried a packet each way.
pub(super) struct Rig {
    pub(super) a: End,
    pub(super) b: End,
    /// The connection's id at `a`.
    pub(super) ab: ConnId,
    /// Its id at `b`.
    pub(super) ba: ConnId,
    pub(super) domains: Vec<Arc<dyn Domain>>,
}

impl Rig {
    pub(super) fn new(cx: &Context) -> Result<Self> {
        let domains = vec![cx.domain()?, cx.domain()?];
        let (a, b) = (End::new(&*domains[0])?, End::new(&*domains[1])?);
        let mut rig = Self { a, b, ab: ConnId(0), ba: ConnId(0), domains };
        (rig.ab, rig.ba) = rig.connect()?;
        Ok(rig)
    }

    /// Exchanges the names of the two ends.
    pub(super) fn turn(&mut self) {
        std::mem::swap(&mut self.a, &mut self.b);
        std::mem::swap(&mut self.ab, &mut self.ba);
        self.domains.reverse();
    }

    /// Zeroed memory for `a` and for `b`.
    pub(super) fn blocks(&self, len: usize, a: Access, b: Access) -> Result<(Block, Block)> {
        let block = |at: usize, access| Block::new(&*self.domains[at], Buffer::zeroed(len), access);
        Ok((block(0, a)?, block(1, b)?))
    }

    /// The handshake alone, which `a` leads.
    pub(super) fn join(&mut self, lane: bool) -> Result<(ConnId, ConnId)> {
        let (ab, offer) = self.a.offer(true, lane)?;
        let (ba, answer) = self.b.offer(false, lane)?;
        self.b.raw.connect(ba, offer)?;
        self.a.raw.connect(ab, answer)?;
        Ok((ab, ba))
    }

    /// A further connection that has carried a packet each way.
    #[track_caller]
    pub(super) fn connect(&mut self) -> Result<(ConnId, ConnId)> {
        let ends = self.join(false)?;
        self.round_trip(ends);
        Ok(ends)
    }

    #[track_caller]
    pub(super) fn round_trip(&mut self, (ab, ba): (ConnId, ConnId)) {
        let bytes = packet(u32::MAX, 16);
        for (from, to) in [(ab, ba), (ba, ab)] {
            self.deliver(to, &bytes, |end| end.raw.send(from, &bytes, &[]));
            self.turn();
        }
    }

    /// Has `a` send until `bytes` are next at `b`: once, or again if the provider may lose them.
    #[track_caller]
    pub(super) fn deliver(
        &mut self,
        to: ConnId,
        bytes: &[u8],
        mut send: impl FnMut(&mut End) -> bool,
    ) {
        let mut rounds = 0;
        self.until("room to send", |rig| send(&mut rig.a));
        if self.a.reliable() {
            let (conn, got) = self.next();
            assert_eq!((conn, got.len()), (to, bytes.len()), "the wrong packet came");
            return assert!(got == bytes, "a packet of {} bytes is damaged", got.len());
        }
        self.until("a datagram", |rig| {
            rounds += 1;
            let _ = rounds % 64 == 0 && send(&mut rig.a);
            rig.b.inbox.drain(..).any(|(conn, got)| conn == to && got == bytes)
        });
    }

    /// The next packet at `b`.
    #[track_caller]
    pub(super) fn next(&mut self) -> (ConnId, Vec<u8>) {
        self.until("a packet", |rig| !rig.b.inbox.is_empty());
        self.b.inbox.pop_front().expect("just seen")
    }

    /// Polls both ends until `ready`. No connection may fail meanwhile.
    #[track_caller]
    pub(super) fn until(&mut self, what: &str, mut ready: impl FnMut(&mut Self) -> bool) {
        self.until_despite_failure(what, |rig| {
            let failure = rig.a.failed.values().chain(rig.b.failed.values()).next();
            assert!(failure.is_none(), "waiting for {what}, a connection failed: {failure:?}");
            ready(rig)
        });
    }

    #[track_caller]
    pub(super) fn until_despite_failure(
        &mut self,
        what: &str,
        mut ready: impl FnMut(&mut Self) -> bool,
    ) {
        until(what, || {
            while !ready(self) {
                if !(self.a.pump() | self.b.pump()) {
                    return false;
                }
            }
            true
        });
    }

    /// Polls both ends for long enough that anything in flight would show.
    pub(super) fn settle(&mut self) {
        for_a_glance(|| for _ in (0..1000).take_while(|_| self.a.pump() | self.b.pump()) {});
    }

    /// Posts an operation at `a`, waiting for room.
    #[track_caller]
    pub(super) fn post(
        &mut self,
        conn: ConnId,
        mut operation: impl FnMut(&mut dyn Endpoint, Token) -> Result<Posted>,
    ) -> Result<Token> {
        let mut posted = None;
        self.until_despite_failure("room to post", |rig| {
            posted = rig.a.post(conn, &mut operation).transpose();
            posted.is_some()
        });
        posted.expect("just seen")
    }

    /// The result of an operation at `a`, or the failure of its connection.
    #[track_caller]
    pub(super) fn finish(&mut self, conn: ConnId, token: Token) -> Result<usize> {
        self.until_despite_failure("an operation to end", |rig| {
            rig.a.done.contains_key(&token) || rig.a.failed.contains_key(&conn)
        });
        self.a.done.remove(&token).unwrap_or_else(|| Err(self.a.failed[&conn].clone()))
    }

    /// Sends numbered packets from `a` until one is refused, and returns how many were not.
    pub(super) fn fill(&mut self, conn: ConnId) -> u32 {
        let len = self.a.info.limits.packet.min(8192);
        let most = if self.a.reliable() { (256 << 20) / len as u32 } else { 2000 };
        let sent = (0..most).take_while(|id| self.a.raw.send(conn, &packet(*id, len), &[])).count();
        assert!(sent < most as usize || !self.a.reliable(), "256 MiB were taken with no refusal");
        sent as u32
    }
}
