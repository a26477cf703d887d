//! Weft's in-process reference provider, which can pose as any set of capabilities.
//!
//! `pose` describes a [`Loopback`] and `domain` opens it. An `endpoint` holds `connection`s, each a
//! `pipe` in either direction, and is woken by its `bell`. `memory` checks keys and rights.
//! Nothing reads a clock or depends on hash order, so the same calls give the same events.

mod bell;
mod connection;
mod domain;
mod endpoint;
mod memory;
mod pipe;
mod pose;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use pose::Loopback;

/// Locks `mutex`, so that one endpoint's panic does not become its peer's.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
