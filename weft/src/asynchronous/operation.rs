//! The two kinds of future that the handle's methods are made of.

use std::{
    fmt, io,
    pin::Pin,
    task::{Context, Poll},
};

use weft_core::{Error, ErrorKind, Memory};
use weft_protocol::{Completion, Engine, Envelope, OpId, PeerId, Selector, Ticket};

use super::{Handle, duty::Wait, seats::Seat, tasks::Interest};
use crate::driver::Driver;

/// An operation that failed, with the memory that it owned. `?` turns it into its error.
#[derive(Debug)]
#[non_exhaustive]
pub struct Failure {
    /// Why it failed.
    pub error: Error,
    /// Its memory. After [`ErrorKind::Truncated`], this holds the start of the message.
    pub memory: Memory,
    /// Its peer, and for a message its tag and whole length.
    pub envelope: Envelope,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl std::error::Error for Failure {}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        failure.error
    }
}

impl From<Failure> for io::Error {
    fn from(failure: Failure) -> Self {
        failure.error.into()
    }
}

pub(super) type Outcome = Result<(Envelope, Memory), Failure>;

/// The ticket of an operation that nobody sleeps on yet.
#[inline(always)]
pub(super) fn ticket() -> Ticket {
    Seat::NOBODY.0.into()
}

/// The outcome of `op`, if it has ended.
#[inline(always)]
pub(super) fn outcome(engine: &mut Engine, op: OpId) -> Option<Outcome> {
    match engine.take(op) {
        Some(Completion { envelope, memory, result: Ok(()), .. }) => Some(Ok((envelope, memory))),
        Some(Completion { envelope, memory, result: Err(error), .. }) => {
            Some(Err(Failure { error, memory, envelope }))
        }
        None if engine.is_pending(op) => None,
        None => Some(Err(vanished(engine.id()))),
    }
}

#[cold]
pub(super) fn vanished(peer: PeerId) -> Failure {
    let error = Error::new(ErrorKind::Closed, "the endpoint was reset after a panic");
    Failure {
        error,
        memory: Memory::Empty,
        envelope: Envelope { peer, tag: 0, data: None, len: 0 },
    }
}

/// A [`Wait`] that has something to undo if it is dropped early.
pub(super) trait Undo: Wait {
    /// Whether [`undo`](Self::undo) has anything to do.
    fn is_under_way(&self) -> bool {
        false
    }

    fn undo(&mut self, _: &mut Driver) {}
}

/// A wait as a future.
pub(super) struct Waiting<'a, W: Undo> {
    handle: &'a Handle,
    seat: Option<Seat>,
    wait: W,
}

// Nothing in it is ever pinned.
impl<W: Undo> Unpin for Waiting<'_, W> {}

impl<W: Undo> Future for Waiting<'_, W> {
    type Output = W::Output;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<W::Output> {
        let Self { handle, seat, wait } = self.get_mut();
        handle.poll_until(seat, cx, wait)
    }
}

impl<W: Undo> Drop for Waiting<'_, W> {
    #[inline]
    fn drop(&mut self) {
        if self.seat.is_some() || self.wait.is_under_way() {
            self.handle.withdraw(&[self.seat], |driver| self.wait.undo(driver));
        }
    }
}

/// One operation of the engine.
pub(super) struct Operation<P> {
    post: Option<P>,
    op: Option<OpId>,
    /// Set if it is a receive.
    selector: Option<Selector>,
}

impl<P: FnOnce(&mut Driver, Ticket) -> OpId> Wait for Operation<P> {
    type Output = Outcome;

    #[inline(always)]
    fn begin(&mut self, driver: &mut Driver) {
        if let Some(post) = self.post.take() {
            self.op = Some(post(driver, ticket()));
            if self.selector.is_none() {
                driver.tasks.rota.note_send();
            }
        }
    }

    #[inline(always)]
    fn check(&mut self, driver: &mut Driver) -> Option<Outcome> {
        let op = self.op.as_mut()?;
        if let Some(selector) = self.selector {
            *op = driver.engine.defer_to_older(*op, selector);
        }
        let outcome = outcome(&mut driver.engine, *op)?;
        self.op = None;
        driver.tasks.rota.expecting &= self.selector.is_none();
        Some(outcome)
    }

    fn enrol(&mut self, driver: &mut Driver, seat: Seat) {
        self.op.map(|op| driver.engine.set_context(op, seat.0));
    }
}

impl<P: FnOnce(&mut Driver, Ticket) -> OpId> Undo for Operation<P> {
    #[inline]
    fn is_under_way(&self) -> bool {
        self.op.is_some()
    }

    fn undo(&mut self, driver: &mut Driver) {
        match (self.op, self.selector) {
            (Some(op), Some(selector)) => driver.engine.abandon_receive(op, selector.space()),
            (Some(op), None) => driver.engine.abandon(op),
            (None, _) => {}
        }
    }
}

/// A question that is asked again whenever its interest may have been met.
pub(super) struct Question<A>(pub Interest, pub A);

impl<T, A: FnMut(&mut Driver) -> Option<T>> Wait for Question<A> {
    type Output = T;

    fn check(&mut self, driver: &mut Driver) -> Option<T> {
        (self.1)(driver)
    }

    fn enrol(&mut self, driver: &mut Driver, seat: Seat) {
        driver.tasks.interests.insert(seat, self.0);
    }
}

impl<T, A: FnMut(&mut Driver) -> Option<T>> Undo for Question<A> {}

impl Handle {
    #[inline(always)]
    pub(super) fn wait<W: Undo>(&self, wait: W) -> Waiting<'_, W> {
        Waiting { handle: self, seat: None, wait }
    }

    /// Runs the operation that `post` starts.
    #[inline(always)]
    pub(super) fn run<P>(&self, post: P) -> Waiting<'_, Operation<P>>
    where
        P: FnOnce(&mut Driver, Ticket) -> OpId,
    {
        self.wait(Operation { post: Some(post), op: None, selector: None })
    }

    /// Runs the receive that `post` starts with `selector`.
    #[inline(always)]
    pub(super) fn receive<P>(&self, selector: Selector, post: P) -> Waiting<'_, Operation<P>>
    where
        P: FnOnce(&mut Driver, Ticket) -> OpId,
    {
        self.wait(Operation { post: Some(post), op: None, selector: Some(selector) })
    }

    /// Waits until `ask` has an answer.
    pub(super) fn ask<T, A>(&self, interest: Interest, ask: A) -> Waiting<'_, Question<A>>
    where
        A: FnMut(&mut Driver) -> Option<T>,
    {
        self.wait(Question(interest, ask))
    }
}
