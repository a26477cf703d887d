//! What is remembered of an operation between its posting and its completion.

use std::ops::{Index, IndexMut};

use weft::OpId;

/// How to report an operation.
#[derive(Clone, Copy)]
pub(super) struct Report {
    pub context: usize,
    /// The flags of its entry, and `FI_COMPLETION` if success makes one.
    pub flags: u64,
}

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Receive,
    /// A receive into the rest of the first multi-receive buffer.
    Multi,
    /// The standing receive for the data that comes with remote writes.
    Notice,
    /// A send, or an access to remote memory, which ends with the last of its `weft` operations.
    Transmit {
        parts: u32,
        copied: u32,
    },
    /// One element of the atomic `whole`, whose old value is wanted.
    Fetch {
        whole: usize,
        into: *mut u8,
        narrow: bool,
    },
}

pub(super) struct Operation {
    pub report: Report,
    pub kind: Kind,
    /// What to cancel, if it can be cancelled.
    pub id: Option<OpId>,
    /// While it is vacant, the key of the next that is.
    next: usize,
}

/// Not a `Slab`, whose moving of whole entries is a good part of what a small message costs.
#[derive(Default)]
pub(super) struct Operations {
    all: Vec<Operation>,
    /// The first vacant key, or the length of `all`.
    vacant: usize,
    len: usize,
}

impl Operations {
    #[inline(always)]
    pub fn insert(&mut self, report: Report, kind: Kind) -> (u64, &mut Operation) {
        let key = self.vacant;
        if key >= self.all.len() {
            self.grow();
        }
        let operation = &mut self.all[key];
        (self.vacant, self.len) = (operation.next, self.len + 1);
        (operation.report, operation.kind) = (report, kind);
        (key as u64, operation)
    }

    #[cold]
    fn grow(&mut self) {
        let report = Report { context: 0, flags: 0 };
        self.all.push(Operation {
            report,
            kind: Kind::Receive,
            id: None,
            next: self.all.len() + 1,
        });
    }

    #[inline(always)]
    pub fn remove(&mut self, key: usize) -> Report {
        let operation = &mut self.all[key];
        (operation.id, operation.next) = (None, self.vacant);
        (self.vacant, self.len) = (key, self.len - 1);
        operation.report
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Those that can be cancelled.
    pub fn posted(&self) -> impl Iterator<Item = (OpId, &Operation)> {
        self.all.iter().filter_map(|operation| Some((operation.id?, operation)))
    }
}

impl Index<usize> for Operations {
    type Output = Operation;

    #[inline(always)]
    fn index(&self, key: usize) -> &Operation {
        &self.all[key]
    }
}

impl IndexMut<usize> for Operations {
    #[inline(always)]
    fn index_mut(&mut self, key: usize) -> &mut Operation {
        &mut self.all[key]
    }
}
