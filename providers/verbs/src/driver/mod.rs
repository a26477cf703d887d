//! All that calls libibverbs.
//!
//! `sys` hides which binding is in use. `device` owns a context and its registrations, `events`
//! hands out its asynchronous events, and `objects` wraps the queues made on it. `domain` sizes
//! everything and replaces a lost device. `endpoint` keeps connections, and while it has any it has
//! `queues`: `send` and `receive` post to them from the buffers of a `pool`, and `complete` reaps.

mod complete;
mod device;
mod domain;
mod endpoint;
mod events;
mod objects;
mod pool;
mod queues;
mod receive;
mod send;
mod sys;

pub(crate) use domain::open;
