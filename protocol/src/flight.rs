//! Operations that providers have yet to finish, by token.

use bytes::Bytes;
use slab::Slab;
use weft_core::{ConnId, Token};

use crate::{OpId, transfer::Job};

pub(crate) enum Flight {
    /// A gathered packet, which pins an operation's memory or keeps its own bytes.
    Gather(Option<OpId>, #[expect(dead_code, reason = "held for its bytes")] Option<Bytes>),
    /// A part of a rendezvous.
    Transfer(Job),
    Remote(OpId),
    Lane {
        op: OpId,
        receive: bool,
    },
}

struct Entry {
    rail: usize,
    conn: ConnId,
    age: u64,
    flight: Flight,
}

#[derive(Default)]
pub(crate) struct Flights {
    entries: Slab<Entry>,
    pushed: u64,
}

impl Flights {
    /// The token of the next flight to be pushed.
    pub fn token(&self) -> Token {
        Token(self.entries.vacant_key() as u64)
    }

    pub fn push(&mut self, rail: usize, conn: ConnId, flight: Flight) {
        self.pushed += 1;
        self.entries.insert(Entry { rail, conn, age: self.pushed, flight });
    }

    pub fn land(&mut self, token: Token) -> Option<Flight> {
        self.entries.try_remove(token.0 as usize).map(|entry| entry.flight)
    }

    /// Removes the flights of a closed connection, and returns them oldest first.
    pub fn abandon(&mut self, rail: usize, conn: ConnId) -> Vec<Flight> {
        let lost =
            self.entries.iter().filter(|(_, entry)| (entry.rail, entry.conn) == (rail, conn));
        let mut lost: Vec<_> = lost.map(|(key, entry)| (entry.age, key)).collect();
        lost.sort_unstable();
        lost.into_iter().map(|(_, key)| self.entries.remove(key).flight).collect()
    }
}
