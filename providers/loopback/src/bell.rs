//! How an endpoint learns which of its connections need a look.

use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use rustix::event::{EventfdFlags, eventfd};
use weft_core::{ConnId, Error, Result};

use crate::lock;

pub(crate) struct Bell {
    /// Whether any connection is listed. Only a hint that spares an empty poll the lock.
    rung: AtomicBool,
    state: Mutex<State>,
    fd: OwnedFd,
}

#[derive(Default)]
struct State {
    ready: Vec<ConnId>,
    /// By connection: whether it is in `ready`.
    listed: Vec<bool>,
    armed: bool,
    readable: bool,
}

impl Bell {
    pub fn new() -> Result<Self> {
        let fd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|cause| Error::os("opening a loopback endpoint", cause))?;
        Ok(Self { rung: AtomicBool::new(false), state: Mutex::default(), fd })
    }

    pub fn ring(&self, conn: ConnId) {
        let state = &mut *lock(&self.state);
        if state.listed.len() <= conn.index() {
            state.listed.resize(conn.index() + 1, false);
        }
        if !std::mem::replace(&mut state.listed[conn.index()], true) {
            state.ready.push(conn);
            self.rung.store(true, Relaxed);
        }
        if std::mem::take(&mut state.armed) {
            state.readable = rustix::io::write(&self.fd, &1u64.to_ne_bytes()).is_ok();
        }
    }

    #[inline]
    pub fn is_rung(&self) -> bool {
        self.rung.load(Relaxed)
    }

    /// Moves the connections that were rung to `ready`.
    pub fn answer(&self, ready: &mut Vec<ConnId>) {
        let state = &mut *lock(&self.state);
        state.ready.iter().for_each(|conn| state.listed[conn.index()] = false);
        ready.append(&mut state.ready);
        self.rung.store(false, Relaxed);
    }

    /// Makes the descriptor quiet until the next ring. False if a ring is unanswered.
    pub fn arm(&self) -> bool {
        let mut state = lock(&self.state);
        if std::mem::take(&mut state.readable) {
            let _ = rustix::io::read(&self.fd, &mut [0u8; 8]);
        }
        state.armed = state.ready.is_empty();
        state.armed
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// Rings one endpoint about one connection. A late ring after the id's reuse only costs a look.
#[derive(Clone)]
pub(crate) struct Button(pub Arc<Bell>, pub ConnId);

impl Button {
    pub fn press(&self) {
        self.0.ring(self.1);
    }
}
