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
mod pieces;
mod receive;
pub mod rma;
mod send;

use std::collections::HashMap;

use slab::Slab;
use weft::{Claim, Error, OpId};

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
    operations: Slab<Operation>,
    /// Claimed messages, by the context that claimed them.
    claims: HashMap<usize, Claim>,
    backlog: backlog::Backlog,
    /// Polls since peer events were last thrown away.
    polls: u8,
}

/// The queue that one direction reports to.
#[derive(Clone, Copy, Default)]
pub struct Binding {
    pub queue: Option<usize>,
    /// `FI_COMPLETION`, unless completion is selective.
    pub always: u64,
}

/// How to report an operation.
#[derive(Clone, Copy)]
struct Report {
    context: usize,
    /// The flags of its entry, and `FI_COMPLETION` if success makes one.
    flags: u64,
}

struct Operation {
    report: Report,
    /// What to cancel, if it can be cancelled.
    id: Option<OpId>,
    kind: Kind,
}

enum Kind {
    /// A send, or an access to remote memory, which ends with the last of its `weft` operations.
    Transmit {
        parts: u32,
        copied: u32,
        error: Option<Error>,
    },
    /// One element of the atomic `whole`, whose old value is wanted.
    Fetch {
        whole: usize,
        into: *mut u8,
        narrow: bool,
    },
    Receive,
    /// A receive into the rest of the first multi-receive buffer.
    Multi,
    /// The standing receive for the data that comes with remote writes.
    Notice,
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
    pub fn new(weft: weft::Endpoint, caps: u64, context: usize) -> Self {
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
            operations: Slab::new(),
            claims: HashMap::new(),
            backlog: backlog::Backlog::default(),
            polls: 0,
        }
    }

    /// The queues and counters that it reports to.
    pub fn sinks(&self) -> impl Iterator<Item = Sink> {
        let queues = [self.tx.queue, self.rx.queue].into_iter().flatten().map(Sink::Queue);
        queues.chain(self.counters.into_iter().flatten().map(Sink::Counter))
    }

    /// Posts the one `weft` operation that a receive of some `kind` consists of.
    #[inline(always)]
    fn post(
        &mut self,
        report: Report,
        kind: Kind,
        post: impl FnOnce(&mut weft::Endpoint, u64) -> OpId,
    ) {
        let entry = self.operations.vacant_entry();
        let id = post(&mut self.weft, entry.key() as u64);
        entry.insert(Operation { report, id: Some(id), kind });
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
            if self.backlog.is_full() {
                // Not every caller reads its queue between attempts.
                self.progress(sinks);
            }
            copied = self.backlog.admit(len).ok_or(FI_EAGAIN)?;
        }
        let kind = Kind::Transmit { parts: parts as u32, copied, error: None };
        Ok(self.operations.insert(Operation { report, id: None, kind }) as u64)
    }

    /// `fi_cancel`. The outcome is the operation's completion.
    pub fn cancel(&mut self, sinks: &mut Sinks, context: usize) {
        let posted = self.operations.iter().filter(|(_, op)| op.report.context == context);
        match posted.filter_map(|(_, op)| op.id.map(|id| (id, &op.kind))).next() {
            Some((_, Kind::Notice)) => {}
            Some((id, kind)) => {
                self.multi.cancelled |= matches!(kind, Kind::Multi);
                self.weft.cancel(id);
            }
            None => self.cancel_waiting(sinks, context),
        }
    }

    /// Drops what can be dropped, so that closing waits only for transfers that were reported as
    /// done or cannot be stopped.
    pub fn discard_operations(mut self) -> weft::Endpoint {
        for id in self.operations.iter().filter_map(|(_, operation)| operation.id) {
            self.weft.cancel(id);
        }
        self.weft
    }
}
