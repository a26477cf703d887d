//! A provider that changes and adds to the packets that arrive.

use std::{
    collections::VecDeque,
    os::fd::BorrowedFd,
    ptr::NonNull,
    sync::{Arc, Mutex},
};

use weft_core::{
    Access, Blob, CompletionQueue, ConnId, Domain, Endpoint, Events, Info, MemoryRegion, Packet,
    Posted, RemoteSpan, Result, Route, Span, Token,
};

#[derive(Clone, Default)]
pub struct Tap(Arc<Mutex<Plan>>);

#[derive(Default)]
struct Plan {
    /// How many packets are yet to pass, where to write in the next, and what.
    edits: Vec<(u8, usize, Vec<u8>)>,
    extra: VecDeque<Vec<u8>>,
    seen: Vec<Vec<u8>>,
}

impl Tap {
    pub fn wrap(&self, domain: Arc<dyn Domain>) -> Arc<dyn Domain> {
        Arc::new(Tapped { inner: domain, tap: self.clone(), conn: None, lent: Vec::new() })
    }

    pub fn overwrite(&self, packet: u8, at: u8, bytes: Vec<u8>) {
        self.0.lock().unwrap().edits.push((packet % 4, usize::from(at % 80), bytes));
    }

    pub fn repeat(&self, back: u8) {
        let plan = &mut *self.0.lock().unwrap();
        plan.extra.extend(plan.seen.iter().rev().nth(usize::from(back % 16)).cloned());
    }

    pub fn inject(&self, packet: Vec<u8>) {
        self.0.lock().unwrap().extra.extend((!packet.is_empty()).then_some(packet));
    }
}

struct Tapped<T> {
    inner: T,
    tap: Tap,
    /// The open connection on which a packet last came.
    conn: Option<ConnId>,
    lent: Vec<Vec<u8>>,
}

impl Domain for Tapped<Arc<dyn Domain>> {
    fn info(&self) -> &Info {
        self.inner.info()
    }

    fn endpoint(&self) -> Result<Box<dyn Endpoint>> {
        let inner = self.inner.endpoint()?;
        Ok(Box::new(Tapped { inner, tap: self.tap.clone(), conn: None, lent: Vec::new() }))
    }

    unsafe fn register(
        &self,
        range: NonNull<[u8]>,
        access: Access,
    ) -> Result<Box<dyn MemoryRegion>> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.inner.register(range, access) }
    }
}

// SAFETY: every packet lies in `lent` until the next poll.
unsafe impl CompletionQueue for Tapped<Box<dyn Endpoint>> {
    fn poll(&mut self, events: &mut Events) {
        self.lent.clear();
        self.inner.poll(events);
        let plan = &mut *self.tap.0.lock().unwrap();
        if let Some(conn) =
            self.conn.filter(|_| events.packets.is_empty() && events.notices.is_empty())
            && let Some(packet) = plan.extra.pop_front()
        {
            events.packets.push(Packet::new(conn, &packet));
            self.lent.push(packet);
        }
        for packet in &mut events.packets {
            // SAFETY: it has just been reported.
            let mut bytes = unsafe { packet.bytes.as_ref() }.to_vec();
            plan.edits.retain_mut(|(after, at, new)| {
                if *after == 0 {
                    bytes.iter_mut().skip(*at).zip(new).for_each(|(old, new)| *old = *new);
                }
                after.checked_sub(1).map(|left| *after = left).is_some()
            });
            self.conn = Some(packet.conn);
            *packet = Packet::new(packet.conn, &bytes);
            plan.seen.push(bytes.clone());
            self.lent.push(bytes);
        }
    }

    fn arm(&mut self) -> bool {
        false
    }

    fn wait_fd(&self) -> BorrowedFd<'_> {
        self.inner.wait_fd()
    }
}

macro_rules! pass_on {
    ($($($word:ident)+ ($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {$(
        pass_on!(@ [] $($word)+ ($($argument: $type),*) $(-> $result)?);
    )*};
    (@ [] unsafe $($rest:tt)*) => { pass_on!(@ [unsafe] $($rest)*); };
    (@ [$($unsafe:ident)?] fn $name:ident ($($argument:ident: $type:ty),*) $(-> $result:ty)?) => {
        $($unsafe)? fn $name(&mut self, $($argument: $type),*) $(-> $result)? {
            $($unsafe)? { self.inner.$name($($argument),*) }
        }
    };
}

// SAFETY: only the inner endpoint touches spans, and each caller's promise is passed on to it.
unsafe impl Endpoint for Tapped<Box<dyn Endpoint>> {
    fn close(&mut self, conn: ConnId) {
        self.conn.take_if(|last| *last == conn);
        self.inner.close(conn);
    }

    pass_on! {
        fn offer(route: &Route) -> Result<(ConnId, Blob)>;
        fn offer_lane(route: &Route) -> Result<(ConnId, Blob)>;
        fn connect(conn: ConnId, blob: Blob) -> Result<()>;
        fn reserve(conn: ConnId, len: usize) -> Option<&mut [u8]>;
        fn commit(conn: ConnId, len: usize);
        fn flush();
        fn take(conn: ConnId, into: &mut [u8]) -> usize;
        fn halt(lane: ConnId);
        unsafe fn gather(conn: ConnId, head: &[u8], body: Span<'_>, token: Token) -> Result<Posted>;
        unsafe fn export(conn: ConnId, span: Span<'_>, access: Access) -> Result<RemoteSpan>;
        unsafe fn read(conn: ConnId, into: Span<'_>, from: RemoteSpan, token: Token) -> Result<Posted>;
        unsafe fn write(conn: ConnId, from: Span<'_>, into: RemoteSpan, token: Token) -> Result<Posted>;
        unsafe fn receive(lane: ConnId, into: Span<'_>, token: Token) -> Result<Posted>;
    }
}
