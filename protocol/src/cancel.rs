//! Withdrawing operations.

use weft_core::{Error, ErrorKind};

use crate::{Cancel, Engine, OpId, op::State, wire::Frame};

pub(crate) fn cancelled() -> Error {
    Error::new(ErrorKind::Cancelled, "the operation was cancelled")
}

impl Engine {
    /// Withdraws a receive or a probe that has not matched, a send that no receive has matched and
    /// whose bytes have not left, or a flush.
    pub fn cancel(&mut self, id: OpId) -> Cancel {
        let Some(op) = self.ops.get_mut(id) else { return Cancel::TooLate };
        let p = op.envelope.peer.index();
        match op.state {
            State::Posted(selector) => self.posted.remove(&selector, id),
            State::Held { offered: false, .. } => {
                op.state = State::Waiting;
                self.unhold(p);
            }
            State::Held { offered: true, .. } => {
                // From here on it only answers the receiver, which may already have taken it.
                op.state = State::Announced;
                self.tell(p, Frame::Cancel { send: id, held: true });
                self.unhold(p);
                return Cancel::Asked;
            }
            State::Announced => {
                self.tell(p, Frame::Cancel { send: id, held: false });
                return Cancel::Asked;
            }
            State::Waiting if self.probes.remove(id) => {}
            State::Waiting if self.peers.get_mut(p).is_some_and(|peer| peer.flushes.remove(id)) => {
            }
            _ => return Cancel::TooLate,
        }
        self.fail(id, cancelled());
        Cancel::Cancelled
    }

    pub(crate) fn on_cancel(&mut self, p: usize, send: OpId, held: bool) {
        let peer = &self.peers[p];
        if let Some(&(place, _)) = peer.announced.get(&send) {
            let stored = self.unstore(place);
            self.discharge(Some(p), stored.cost());
        } else if held && !peer.seeker.has_taken(send) {
            self.forget_found(peer.id, send);
        } else {
            return;
        }
        self.tell(p, Frame::Cancelled { send });
    }
}
