//! Tagged messages. The model is two lists, of what was sent and of who looked for it, and MPI's rules.

use weft_core::{ErrorKind, Memory};
use weft_protocol::{Cancel, Claim, Completion, Envelope, OpId, Selector, Space, Tag};

use crate::{
    memory::{check_received, payload},
    plan::pick,
    world::{End, Purpose, World},
};

/// A batch's notice is sent when the batch is done, so notices keep to a space with no order to check.
pub const NOTICES: Space = Space(16);
pub const SPACES: [Space; 3] = [Space::TAGGED, Space::UNTAGGED, NOTICES];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Unsent,
    Pending,
    Sent,
    Cancelled,
    Failed,
    /// Its sender stopped caring, so it may or may not come.
    Abandoned,
}

/// Its number is in its data, or else in its tag's upper bits.
#[derive(Debug)]
pub struct Message {
    end: usize,
    space: Space,
    pub tag: Tag,
    len: usize,
    pub fate: Fate,
    cancelling: bool,
    /// Its end had closed before it was posted.
    late: bool,
    /// A flush, or its own confirmation, has said that it was delivered.
    promised: bool,
    taker: Option<usize>,
    received: bool,
}

/// A receive, a claim or a probe.
#[derive(Debug)]
struct Look {
    node: usize,
    selector: Selector,
    takes: bool,
    /// When it took its place in line. For a probe, that is when it was answered.
    since: u64,
    found: Option<usize>,
    cancelled: bool,
    ended: Option<u64>,
}

/// An immediate call that found nothing, and is made again whenever the engine has news.
#[derive(Clone, Copy, Debug)]
enum Call {
    Send(usize),
    Probe(Selector),
    Claim(Selector),
    Bytes(Selector),
}

#[derive(Default)]
pub struct Messages {
    pub all: Vec<Message>,
    looks: Vec<Look>,
    calls: Vec<(usize, Call)>,
    claims: Vec<(usize, Claim)>,
    /// Whether a call has pulled in a message whatever the budget said.
    pub overdrawn: bool,
    /// Whether each receive that completes is followed by another.
    pub draining: bool,
    /// The nodes that have given a message back, which a later receive may have passed.
    gave_back: Vec<usize>,
}

impl World {
    pub fn new_message(&mut self, end: usize, space: Space, len: usize) -> usize {
        let (number, low) = (self.messages.all.len(), self.rng.u64(..4));
        let tag = match self.rng.bool() {
            true => Tag::new(low).with_data(number as u64),
            false => Tag::new(low | (number as u64 + 1) << 8),
        };
        let (tag, fate) = (tag.in_space(space), Fate::Unsent);
        let late = self.ends[end].closed || self.ends[end].leaving;
        let message = Message {
            end,
            space,
            tag,
            len,
            fate,
            cancelling: false,
            late,
            promised: false,
            taker: None,
            received: false,
        };
        note!(self, "message {number}: {message:?}");
        self.messages.all.push(message);
        number
    }

    fn space(&mut self) -> Space {
        SPACES[pick(&mut self.rng, &[0, 0, 0, 0, 0, 0, 1])]
    }

    /// Whether a message of `end` waits in `try_send`, which holds up its one user.
    fn is_sending(&self, end: usize) -> bool {
        let sends =
            |call: &Call| matches!(call, Call::Send(at) if self.messages.all[*at].end == end);
        self.messages.calls.iter().any(|(_, call)| sends(call))
    }

    pub fn send(&mut self, end: usize) {
        let End { node, peer, .. } = self.ends[end];
        if self.is_sending(end) {
            return;
        }
        let (space, len) = (self.space(), self.length(self.plan.largest));
        if self.rng.u32(..8) == 0 {
            let number = self.new_message(end, space, len.min(256));
            return self.call(node, Call::Send(number));
        }
        let favourite = self.nodes[node].favourite.take_if(|_| self.rng.bool());
        let len = favourite.as_ref().map_or(len, |buffer| buffer.len());
        let number = self.new_message(end, space, len);
        let memory = match favourite {
            Some(mut buffer) => {
                buffer.copy_from_slice(payload(number, len));
                buffer.into()
            }
            None => self.readable(node, payload(number, len)),
        };
        self.messages.all[number].fate = Fate::Pending;
        let (tag, confirmed) = (self.messages.all[number].tag, self.rng.u32(..6) == 0);
        self.post(node, Some(end), Purpose::Send { number, confirmed }, |engine, ticket| {
            engine.post_send(peer, tag, memory, if confirmed { ticket.confirmed() } else { ticket })
        });
    }

    pub fn on_sent(&mut self, number: usize, confirmed: bool, done: Completion) {
        // A lost peer's messages are kept only up to the first that is not whole.
        let (earlier, rest) = self.messages.all.split_at_mut(number);
        let first = earlier.iter().all(|it| it.end != rest[0].end || it.promised);
        let last = rest[1..].iter().all(|it| it.end != rest[0].end || it.space != NOTICES);
        rest[0].promised |= confirmed && first && last && done.result.is_ok();
        let Message { end, len, cancelling, .. } = self.messages.all[number];
        check_received(&done.memory, payload(number, len));
        self.messages.all[number].fate = match &done.result {
            Ok(()) => Fate::Sent,
            Err(error) if cancelling && error.kind() == ErrorKind::Cancelled => {
                self.count("cancelled_sends", 1);
                Fate::Cancelled
            }
            Err(error) => {
                self.check_lost(end, error);
                Fate::Failed
            }
        };
        match (done.memory, &mut self.nodes[self.ends[end].node].favourite) {
            (Memory::Buffer(mut buffer), favourite @ None) if len > 256 => {
                buffer[len - 1] ^= 1;
                *favourite = Some(buffer);
            }
            (memory, _) => self.retire(memory),
        }
    }

    pub fn flush(&mut self, end: usize) {
        let End { node, peer, .. } = self.ends[end];
        if !self.is_sending(end) {
            let purpose = Purpose::Flush { messages: self.messages.all.len() };
            self.post(node, Some(end), purpose, |engine, ticket| engine.post_flush(peer, ticket));
        }
    }

    pub fn on_flushed(&mut self, end: usize, messages: usize, done: Completion) {
        match done.result {
            Ok(()) => {
                let earlier = self.messages.all[..messages].iter_mut();
                earlier
                    .filter(|message| message.end == end)
                    .for_each(|message| message.promised = !message.late);
            }
            Err(error) if error.kind() == ErrorKind::Cancelled => {}
            Err(error) => self.check_lost(end, &error),
        }
    }

    /// Posts a receive or a probe, or makes one of the immediate calls, for `end`'s peer or for any.
    pub fn look(&mut self, end: usize) {
        let End { node, peer, .. } = self.ends[end];
        let space = if self.rng.u32(..20) == 0 { NOTICES } else { self.space() };
        let ignore = pick(&mut self.rng, &[0, !3, !3, !1, !0]);
        let selector = Selector::tag(self.rng.u64(..4)).ignore(ignore).in_space(space);
        let selector = if self.rng.bool() { selector.from(peer) } else { selector };
        match self.rng.u32(..12) {
            0 => self.call(node, Call::Probe(selector)),
            1 => self.call(node, Call::Claim(selector)),
            2 => self.call(node, Call::Bytes(Selector::ANY.in_space(space))),
            3 => {
                let purpose = Purpose::Look(self.new_look(node, selector, false));
                self.post(node, None, purpose, |engine, ticket| {
                    engine.post_probe(selector, ticket)
                });
            }
            4 => self.receive_bytes(node, selector),
            5 => {
                let mut room = vec![0; self.length(self.plan.largest)];
                if let Some(envelope) = self.engine(node).recv_at_once(selector, &mut room, 5) {
                    let look = self.new_look(node, selector, true);
                    let number = self.identify(look, envelope);
                    self.deliver(number, &room.into());
                }
            }
            _ => {
                let (purpose, memory) =
                    (Purpose::Look(self.new_look(node, selector, true)), self.room(node));
                self.post(node, None, purpose, |engine, ticket| {
                    engine.post_recv(selector, memory, ticket)
                });
            }
        }
    }

    pub fn receive_bytes(&mut self, node: usize, selector: Selector) {
        let purpose = Purpose::Look(self.new_look(node, selector, true));
        self.post(node, None, purpose, |engine, ticket| engine.post_recv_bytes(selector, ticket));
    }

    /// A receive's memory, which now and then is too small.
    fn room(&mut self, node: usize) -> Memory {
        let len =
            if self.rng.u32(..6) == 0 { self.length(self.plan.largest) } else { self.plan.largest };
        self.writable(node, &vec![0; len])
    }

    fn new_look(&mut self, node: usize, selector: Selector, takes: bool) -> usize {
        let since = self.next_moment();
        let look =
            Look { node, selector, takes, since, found: None, cancelled: false, ended: None };
        note!(self, "look {}: {look:?}", self.messages.looks.len());
        self.messages.looks.push(look);
        self.messages.looks.len() - 1
    }

    fn call(&mut self, node: usize, call: Call) {
        // It would not say which message had been truncated before it was given back.
        if matches!(call, Call::Bytes(_)) && self.messages.gave_back.contains(&node) {
            return;
        }
        let engine = self.engine(node);
        let found = match call {
            Call::Send(number) => {
                let Message { end, tag, len, .. } = self.messages.all[number];
                let peer = self.ends[end].peer;
                match self.engine(node).try_send(peer, tag, payload(number, len)) {
                    Ok(true) => self.messages.all[number].fate = Fate::Sent,
                    Ok(false) => self.messages.calls.push((node, call)),
                    Err(error) => self.check_lost(end, &error),
                }
                return;
            }
            Call::Probe(selector) => {
                engine.try_probe(selector).map(|found| found.map(|it| (it, None, None)))
            }
            Call::Claim(selector) => engine
                .try_claim(selector)
                .map(|found| found.map(|it| (it.envelope(), Some(it), None))),
            Call::Bytes(selector) => {
                let found = engine.try_recv_bytes(selector.space());
                self.messages.overdrawn = true;
                found.map(|found| found.map(|(envelope, bytes)| (envelope, None, Some(bytes))))
            }
        };
        note!(
            self,
            "node {node} calls {call:?}: {:?}",
            found.as_ref().map(|it| it.as_ref().map(|it| it.0))
        );
        let (Call::Probe(selector) | Call::Claim(selector) | Call::Bytes(selector)) = call else {
            return;
        };
        match found {
            Err(error) => self.check_source_lost(node, selector, &error),
            Ok(None) => self.messages.calls.push((node, call)),
            Ok(Some((envelope, claim, bytes))) => {
                let look = self.new_look(node, selector, !matches!(call, Call::Probe(_)));
                let number = self.identify(look, envelope);
                if let Some(bytes) = bytes {
                    self.deliver(number, &bytes.into());
                }
                self.count("claims", claim.is_some().into());
                self.messages.overdrawn |= claim.is_some();
                self.messages.claims.extend(claim.map(|claim| (look, claim)));
            }
        }
    }

    pub fn retry_calls(&mut self, node: usize) {
        let calls: Vec<_> =
            self.messages.calls.extract_if(.., |(owner, _)| *owner == node).collect();
        calls.into_iter().for_each(|(_, call)| self.call(node, call));
    }

    fn check_source_lost(&self, node: usize, selector: Selector, error: &weft_core::Error) {
        let source = self
            .ends
            .iter()
            .position(|end| end.node == node && selector.from(end.peer) == selector);
        self.check_lost(source.unwrap_or_else(|| panic!("{selector:?} failed: {error}")), error);
    }

    /// Receives or drops a claimed message. Returns its node, unless there is none.
    pub fn use_claim(&mut self) -> Option<usize> {
        let (look, claim) = self.messages.claims.pop()?;
        let Look { node, found, .. } = self.messages.looks[look];
        if self.is_alive(node) && self.rng.u32(..4) > 0 {
            let memory = self.room(node);
            self.post(node, None, Purpose::Look(look), |engine, ticket| {
                engine.post_recv_claimed(claim, memory, ticket)
            });
        } else {
            note!(self, "node {node} drops the claim of look {look}");
            self.messages.all[found?].received = true;
            self.nodes[node].asleep = None;
        }
        Some(node)
    }

    /// Whether a node's `selector` accepts a message.
    fn accepts(&self, node: usize, selector: Selector, message: &Message) -> bool {
        let to = &self.ends[self.ends[message.end].other];
        to.node == node && selector.matches(to.peer, message.tag)
    }

    /// Records which message a look has found.
    fn identify(&mut self, at: usize, envelope: Envelope) -> usize {
        let number = envelope.data.unwrap_or_else(|| (envelope.tag >> 8) - 1) as usize;
        let (look, message) = (&self.messages.looks[at], &self.messages.all[number]);
        let tag = Tag::new(envelope.tag).in_space(message.space);
        assert_eq!(envelope.data.map_or(tag, |data| tag.with_data(data)), message.tag);
        assert_eq!(
            (envelope.peer, envelope.len),
            (self.ends[self.ends[message.end].other].peer, message.len)
        );
        assert!(self.accepts(look.node, look.selector, message), "{look:?} got {message:?}");
        assert!(look.found.is_none_or(|found| found == number), "a claim got another message");
        if look.takes {
            let taker = self.messages.all[number].taker.replace(at);
            assert!(taker.is_none_or(|taker| taker == at), "message {number} was taken twice");
        } else {
            self.messages.looks[at].since = self.next_moment();
        }
        self.messages.looks[at].found = Some(number);
        number
    }

    fn deliver(&mut self, number: usize, memory: &Memory) {
        let message = &mut self.messages.all[number];
        check_received(memory, payload(number, message.len.min(memory.len())));
        message.received = true;
        if message.space == NOTICES {
            self.on_notice(number);
        }
    }

    pub fn on_look(&mut self, at: usize, done: Completion) {
        let Look { node, selector, takes, cancelled, .. } = self.messages.looks[at];
        self.messages.looks[at].ended = Some(self.moment);
        let kind = done.result.as_ref().err().map(|error| error.kind());
        assert_eq!(cancelled, kind == Some(ErrorKind::Cancelled), "cancel said otherwise");
        match &done.result {
            _ if cancelled => check_received(&done.memory, &[]),
            Err(error) if error.kind() != ErrorKind::Truncated => {
                let Envelope { peer, tag, data, .. } = done.envelope;
                self.check_lost(self.end_of(node, peer), error);
                // A receive that had matched says which message it lost.
                if tag != 0 || data.is_some() {
                    self.identify(at, done.envelope);
                } else {
                    self.check_source_lost(node, selector, error);
                }
            }
            result => {
                let number = self.identify(at, done.envelope);
                let cut_before = result.is_err() && self.messages.gave_back.contains(&node);
                if takes && cut_before {
                    self.messages.all[number].received = true;
                } else if takes {
                    assert_eq!(
                        result.is_err(),
                        done.memory.len() < done.envelope.len,
                        "{result:?}"
                    );
                    self.deliver(number, &done.memory);
                }
            }
        }
        self.retire(done.memory);
        if self.messages.draining
            && !cancelled
            && SPACES.map(|it| Selector::ANY.in_space(it)).contains(&selector)
        {
            self.receive_bytes(node, selector);
        }
    }

    pub fn cancel(&mut self, node: usize, op: OpId) -> Cancel {
        let answer = self.engine(node).cancel(op);
        note!(self, "node {node} cancels {op:?}: {answer:?}");
        match self.pending[&(node, op)].purpose {
            Purpose::Send { number, .. } => {
                self.messages.all[number].cancelling |= answer != Cancel::TooLate
            }
            Purpose::Look(look) => {
                self.messages.looks[look].cancelled = answer == Cancel::Cancelled
            }
            _ => {}
        }
        self.reap(node);
        let ended = !self.pending.contains_key(&(node, op));
        assert!(ended || answer != Cancel::Cancelled, "a cancelled operation did not complete");
        answer
    }

    /// Gives up a send, a receive or a claim of `end`'s node, as a dropped future does.
    pub fn abandon(&mut self, end: usize) {
        if self.rng.u32(..3) == 0 {
            // One that may be complete, and has not been reaped.
            self.look(end);
        }
        let (node, messages) = (self.ends[end].node, &mut self.messages);
        let claimed = messages.claims.pop_if(|(look, _)| messages.looks[*look].node == node);
        let own: Vec<_> = self.pending.iter().filter(|((owner, _), _)| *owner == node).collect();
        let op = self.rng.choice(own).map(|((_, op), pending)| (*op, pending.purpose));
        note!(self, "node {node} abandons {claimed:?}, or else {op:?}");
        let look = match (claimed, op) {
            (Some((look, claim)), _) => {
                let space = self.messages.looks[look].selector.space();
                self.engine(node).unclaim(claim, space);
                look
            }
            (None, Some((op, Purpose::Look(look)))) if self.messages.looks[look].takes => {
                let space = self.messages.looks[look].selector.space();
                self.forget(node, op).abandon_receive(op, space);
                look
            }
            (None, Some((op, Purpose::Send { number, .. }))) => {
                let message = &mut self.messages.all[number];
                (message.fate, message.cancelling) = (Fate::Abandoned, true);
                return self.forget(node, op).abandon(op);
            }
            _ => return,
        };
        if let Some(number) = self.messages.looks[look].found.take() {
            self.messages.all[number].taker = None;
        }
        self.messages.gave_back.push(node);
        self.messages
            .calls
            .retain(|(owner, call)| *owner != node || !matches!(call, Call::Bytes(_)));
        self.messages.overdrawn = true;
        self.count("given_back", 1);
    }

    /// With all nodes at rest: nothing waits for a message that is there, nor for one that was taken.
    pub fn check_nothing_is_overlooked(&mut self) {
        let Messages { all, looks, calls, claims, .. } = &self.messages;
        let posted = self.pending.values().filter_map(|pending| match pending.purpose {
            Purpose::Look(at) => Some((looks[at].node, looks[at].selector)),
            _ => None,
        });
        let calling = calls.iter().filter_map(|(node, call)| match call {
            Call::Probe(it) | Call::Claim(it) | Call::Bytes(it) => Some((*node, *it)),
            Call::Send(_) => None,
        });
        let waiting: Vec<_> = posted.chain(calling).collect();
        for (number, message) in all.iter().enumerate().filter(|(_, it)| self.is_healthy(it.end)) {
            if let Some(taker) = message.taker {
                let kept = claims.iter().any(|(look, _)| *look == taker);
                assert!(kept || message.received, "message {number} was matched and never came");
                assert!(
                    kept || matches!(message.fate, Fate::Sent | Fate::Abandoned),
                    "received, yet not sent: {message:?}"
                );
            } else if matches!(message.fate, Fate::Pending | Fate::Sent) {
                let waiter =
                    waiting.iter().find(|(node, selector)| self.accepts(*node, *selector, message));
                assert!(waiter.is_none(), "{waiter:?} never finds message {number}");
                let claimed =
                    self.messages.gave_back.contains(&self.ends[self.ends[message.end].other].node);
                assert!(
                    !message.cancelling || message.fate == Fate::Sent || claimed,
                    "{number} is never cancelled"
                );
            }
        }
        self.messages.calls.retain(|(_, call)| matches!(call, Call::Send(_)));
    }

    /// With every message drained: each came once, to the right receive, and those promised all came.
    pub fn check_messages(&self) {
        let Messages { all, looks, calls, .. } = &self.messages;
        let stuck = calls.iter().find(|(node, _)| self.is_alive(*node));
        assert!(stuck.is_none(), "{stuck:?} never finds room");
        for (number, message) in all.iter().enumerate() {
            let to = &self.ends[self.ends[message.end].other];
            match message.fate {
                Fate::Cancelled | Fate::Unsent => assert!(message.taker.is_none(), "{number} came"),
                Fate::Sent if self.is_healthy(message.end) => {
                    assert!(message.received, "{number} is lost")
                }
                Fate::Abandoned => {}
                // A notice may follow a later message, and be dropped with it when their sender is lost.
                _ if message.space == NOTICES => {}
                _ if message.promised && self.is_alive(to.node) && !to.leaving => {
                    assert!(message.received, "message {number} was flushed, yet lost");
                }
                _ => {}
            }
        }
        for (at, look) in looks.iter().enumerate().filter(|(_, look)| self.is_alive(look.node)) {
            let ordered = |_: &usize| !self.messages.gave_back.contains(&look.node);
            let Some(number) = look.found.filter(ordered) else { continue };
            let message = &all[number];
            let taken_first =
                |it: &Message| it.taker.is_some_and(|taker| looks[taker].since < look.since);
            assert!(!taken_first(message), "look {at} saw message {number}, which was taken");
            for (earlier, it) in
                all[..number].iter().enumerate().filter(|(_, it)| it.end == message.end)
            {
                let withdrawn = it.fate == Fate::Unsent || it.cancelling && it.fate != Fate::Sent;
                let due =
                    it.space != NOTICES && !withdrawn && self.accepts(look.node, look.selector, it);
                assert!(
                    !due || taken_first(it),
                    "at look {at}, message {number} overtook {earlier}"
                );
            }
            let passed_over = looks[..at].iter().position(|other| {
                let waited = other.cancelled && other.ended > look.ended.or(Some(look.since));
                other.takes && waited && self.accepts(other.node, other.selector, message)
            });
            assert!(
                passed_over.is_none(),
                "look {at} got message {number} before look {passed_over:?}"
            );
        }
    }
}
