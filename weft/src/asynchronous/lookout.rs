//! Waiting for a message without receiving it.

use weft_core::Result;
use weft_protocol::{Engine, OpId, Selector};

use super::{Handle, duty::Wait, operation::Undo, seats::Seat};
use crate::driver::Driver;

/// A posted probe that serves only as a wake-up, so that a message costs nothing for the futures
/// that do not accept it.
pub(super) struct Lookout {
    pub selector: Selector,
    probe: Option<OpId>,
}

impl Lookout {
    pub fn new(selector: Selector) -> Self {
        Self { selector, probe: None }
    }

    /// Has `seat` woken once there is a message, or the selector's peer has left.
    pub fn enrol(&mut self, engine: &mut Engine, seat: Seat) {
        let waits = |probe| engine.take(probe).is_none() && engine.set_context(probe, seat.0);
        if !self.probe.is_some_and(waits) {
            self.probe = Some(engine.post_probe(self.selector, seat.0.into()));
        }
    }

    pub fn withdraw(&mut self, engine: &mut Engine) {
        if let Some(probe) = self.probe.take().filter(|probe| engine.take(*probe).is_none()) {
            engine.abandon(probe);
        }
    }
}

/// One of the engine's immediate calls, such as [`Engine::try_probe`].
type Look<T> = fn(&mut Engine, Selector) -> Result<Option<T>>;

struct Looking<T>(Lookout, Look<T>);

impl<T> Wait for Looking<T> {
    type Output = Result<T>;

    fn check(&mut self, driver: &mut Driver) -> Option<Result<T>> {
        let answer = (self.1)(&mut driver.engine, self.0.selector).transpose()?;
        self.0.withdraw(&mut driver.engine);
        Some(answer)
    }

    fn enrol(&mut self, driver: &mut Driver, seat: Seat) {
        self.0.enrol(&mut driver.engine, seat);
    }
}

impl<T> Undo for Looking<T> {
    fn undo(&mut self, driver: &mut Driver) {
        self.0.withdraw(&mut driver.engine);
    }
}

impl Handle {
    /// Waits until `look` finds a message that `selector` accepts.
    pub(super) async fn look<T>(&self, selector: Selector, look: Look<T>) -> Result<T> {
        self.wait(Looking(Lookout::new(selector), look)).await
    }
}
