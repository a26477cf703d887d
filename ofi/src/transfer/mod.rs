//! Data transfers. `message`, `rma` and `atomic` hold the C calls; `send`, `receive` and `multi`
//! post messages; `complete` reports what has finished.

/// Declares C calls that only gather their arguments for a common function. The flags of a call
/// that takes none are the endpoint's defaults.
macro_rules! forms {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        unsafe extern "C" fn $name($($argument: $type),*) -> isize {
            // SAFETY: the application's vectors are as long as it says, and it lends their memory
            // until the operation completes, or for the call if that is an injection.
            crate::call::status(|| unsafe { $body }) as isize
        }
    )*};
}

pub mod atomic;
mod backlog;
mod complete;
pub mod message;
mod multi;
mod operation;
mod pieces;
mod receive;
pub mod rma;
mod send;

use std::{collections::HashMap, time::Instant};

use weft::{Claim, Error, OpId};

use self::operation::{Kind, Operation, Operations, Report};
use crate::{
    abi::*,
    av::Peers,
    call::{Result, ensure},
    domain::{Sink, Sinks},
    info::{INJECT_SIZE, TX_FLAGS},
};

/// What a counter can be bound to, in the order of their bits.
pub const COUNTED: [u64; 4] = [FI_READ, FI_WRITE, FI_RECV, FI_SEND];

/// The flag of `fi_inject` and its kin, whose success is never reported. It is one of the bits that
/// the headers leave to providers.
const SILENT: u64 = 1 << 62;

/// The state of a libfabric endpoint.
pub struct Port {
    pub weft: weft::Endpoint,
    pub caps: u64,
    /// The capabilities once it is enabled, and zero before.
    pub enabled: u64,
    pub tx: Binding,
    pub rx: Binding,
    pub counters: [Option<usize>; COUNTED.len()],
    pub av: Option<usize>,
    pub peers: Peers,
    pub aliases: usize,
    pub multi: multi::Line,
    /// Stands in for the context of a failed operation that had none.
    context: usize,
    /// The context of a posted `weft` operation is a key into this.
    operations: Operations,
    /// The first error of each transmit that still has parts under way.
    errors: HashMap<usize, Error>,
    /// Claimed messages, by the context that claimed them.
    claims: HashMap<usize, Claim>,
    backlog: backlog::Backlog,
}

/// The queue that one direction reports to.
#[derive(Clone, Copy, Default)]
pub struct Binding {
    pub queue: Option<usize>,
    /// `FI_COMPLETION`, unless completion is selective.
    pub always: u64,
}

impl Binding {
    #[inline(always)]
    fn report(self, context: usize, what: u64, flags: u64) -> Report {
        let wanted = if flags & SILENT == 0 { (flags | self.always) & FI_COMPLETION } else { 0 };
        Report { context, flags: what | wanted }
    }
}

/// Checks the flags that the application gave to a transmit call.
#[inline(always)]
fn tx_flags(flags: u64, also: u64) -> Result<u64> {
    ensure(flags & !(TX_FLAGS | FI_MORE | also) == 0, FI_EBADFLAGS).map(|()| flags)
}

impl Port {
    pub fn new(weft: weft::Endpoint, caps: u64, context: usize, backlog_ceiling: usize) -> Self {
        Self {
            weft,
            caps,
            enabled: 0,
            tx: Binding::default(),
            rx: Binding::default(),
            counters: [None; COUNTED.len()],
            av: None,
            peers: Peers::default(),
            aliases: 0,
            multi: multi::Line::default(),
            context,
            operations: Operations::default(),
            errors: HashMap::new(),
            claims: HashMap::new(),
            backlog: backlog::Backlog::new(backlog_ceiling),
        }
    }

    /// The queues and counters that it reports to.
    pub fn sinks(&self) -> impl Iterator<Item = Sink> {
        let queues = [self.tx.queue, self.rx.queue].into_iter().flatten().map(Sink::Queue);
        queues.chain(self.counters.into_iter().flatten().map(Sink::Counter))
    }

    /// How many operations are under way, other than the standing receives.
    #[inline]
    pub fn awaited(&self) -> usize {
        let standing = usize::from(self.multi.is_busy()) + usize::from(self.takes_notices());
        self.operations.len().saturating_sub(standing)
    }

    /// Posts the one `weft` operation that a receive of some `kind` consists of.
    #[inline(always)]
    fn post(
        &mut self,
        report: Report,
        kind: Kind,
        post: impl FnOnce(&mut weft::Endpoint, u64) -> OpId,
    ) {
        let (key, operation) = self.operations.insert(report, kind);
        operation.id = Some(post(&mut self.weft, key));
    }

    /// Enters a transmit of `parts` operations and `len` bytes, and returns their context.
    #[inline(always)]
    fn begin(
        &mut self,
        sinks: &mut Sinks,
        report: Report,
        flags: u64,
        len: usize,
        parts: usize,
    ) -> Result<u64> {
        let mut copied = 0;
        if flags & FI_INJECT != 0 {
            ensure(len <= INJECT_SIZE, FI_EMSGSIZE)?;
            if !self.backlog.fits(len) {
                // Not every caller reads its queue between attempts.
                self.progress(sinks);
            }
            let searches = || self.weft.stats().get("tagged_searches");
            copied = self.backlog.admit(len, Instant::now, searches).ok_or(FI_EAGAIN)?;
        }
        let kind = Kind::Transmit { parts: parts as u32, copied };
        Ok(self.operations.insert(report, kind).0)
    }

    /// `fi_cancel`. The outcome is the operation's completion.
    pub fn cancel(&mut self, sinks: &mut Sinks, context: usize) {
        let found = self.operations.posted().find(|(_, posted)| posted.report.context == context);
        match found {
            Some((_, Operation { kind: Kind::Notice, .. })) => {}
            Some((id, posted)) => {
                self.multi.cancelled |= matches!(posted.kind, Kind::Multi);
                self.weft.cancel(id);
            }
            None => self.cancel_waiting(sinks, context),
        }
    }

    /// Drops what can be dropped, so that closing waits only for transfers that were reported as
    /// done or cannot be stopped.
    pub fn discard_operations(mut self) -> weft::Endpoint {
        for (id, _) in self.operations.posted() {
            self.weft.cancel(id);
        }
        self.weft
    }
}
