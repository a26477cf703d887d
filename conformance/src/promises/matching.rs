//! Promise 4 against a plain matcher with no budget.
//!
//! What one sender's messages match does not depend on when they arrive, so the model can run ahead
//! of the endpoints. Only a wildcard source can see a race between senders. Such a receive is
//! finished as soon as the model has a message for it, and may take the first of either sender.

use std::collections::HashMap;

use fastrand::Rng;
use weft::{
    Cancel, Completion, Endpoint, Envelope, ErrorKind, Fabric, OpId, PeerId, Result, Selector, Tag,
};

use crate::{
    harness::{Context, Outcome, cases},
    pattern,
    system::until,
};

cases![receives_probes_claims_and_cancels_agree_with_a_plain_matcher];

const SENDERS: usize = 2;
const RECEIVER: usize = SENDERS;

#[derive(Clone, Copy, Debug)]
struct Message {
    number: u64,
    sender: usize,
    tag: u64,
    len: usize,
    send: OpId,
}

#[derive(Clone, Copy, Debug)]
struct Wanted {
    sender: Option<usize>,
    tag: u64,
    ignored: u64,
}

impl Wanted {
    fn accepts(&self, message: &Message) -> bool {
        self.sender.is_none_or(|sender| sender == message.sender)
            && (self.tag ^ message.tag) & !self.ignored == 0
    }
}

struct Run {
    random: Rng,
    endpoints: Vec<Endpoint>,
    /// The receiver's id at each sender, and each sender's id at the receiver.
    ids: Vec<(PeerId, PeerId)>,
    done: Vec<HashMap<OpId, Completion>>,
    largest: usize,
    sends: Vec<Message>,
    /// The model: both queues, oldest first, and the matches that are yet to be checked.
    unmatched: Vec<Message>,
    posted: Vec<(Wanted, OpId)>,
    matched: Vec<(OpId, Message)>,
}

impl Run {
    fn new(fabric: &Fabric, seed: u64, largest: usize) -> Result<Self> {
        let mut endpoints = (0..=SENDERS).map(|_| fabric.endpoint()).collect::<Result<Vec<_>>>()?;
        let addresses: Vec<_> = endpoints.iter().map(Endpoint::address).collect();
        let meet = |sender: usize| {
            let receiver = endpoints[sender].connect(&addresses[RECEIVER])?;
            Ok((receiver, endpoints[RECEIVER].connect(&addresses[sender])?))
        };
        Ok(Self {
            random: Rng::with_seed(seed),
            ids: (0..SENDERS).map(meet).collect::<Result<_>>()?,
            done: endpoints.iter().map(|_| HashMap::new()).collect(),
            endpoints,
            largest,
            sends: Vec::new(),
            unmatched: Vec::new(),
            posted: Vec::new(),
            matched: Vec::new(),
        })
    }

    fn poll(&mut self, at: usize) {
        while let Some(done) = self.endpoints[at].poll() {
            assert!(self.done[at].insert(done.op, done).is_none(), "an operation completed twice");
        }
    }

    #[track_caller]
    fn until<T>(&mut self, what: &str, mut ready: impl FnMut(&mut Self) -> Option<T>) -> T {
        let mut found = None;
        until(what, || {
            (0..32).any(|_| {
                (0..=SENDERS).for_each(|at| self.poll(at));
                found = ready(self);
                found.is_some()
            })
        });
        found.expect("just seen")
    }

    /// Waits for `op`, and says whether it was cancelled. It stays among the completions.
    #[track_caller]
    fn was_cancelled(&mut self, at: usize, op: OpId) -> Result<bool> {
        match self.until("a completion", |run| Some(run.done[at].get(&op)?.result.clone())) {
            Err(error) if error.kind() == ErrorKind::Cancelled => Ok(true),
            result => result.map(|()| false),
        }
    }

    fn tag(&mut self) -> u64 {
        // Mostly few tags, so that matches are common, and a rare one to reach past the others for.
        if self.random.u8(..12) == 0 {
            1 << 63 | self.random.u64(..2)
        } else {
            self.random.u64(..4)
        }
    }

    fn wanted(&mut self) -> Wanted {
        let sender = self.random.bool().then(|| self.random.usize(..SENDERS));
        let ignored = [0, 0, 0, 1, 2, u64::MAX][self.random.usize(..6)];
        Wanted { sender, tag: self.tag(), ignored }
    }

    fn selector(&self, wanted: Wanted) -> Selector {
        let selector = Selector::tag(wanted.tag).ignore(wanted.ignored);
        wanted.sender.map_or(selector, |sender| selector.from(self.ids[sender].1))
    }

    /// Where the model has the message of `envelope`, which must be its sender's first to match.
    #[track_caller]
    fn identify(&self, wanted: Wanted, envelope: Envelope) -> usize {
        let first = self.unmatched.iter().position(|message| {
            self.ids[message.sender].1 == envelope.peer && wanted.accepts(message)
        });
        let expected = first.map(|at| self.unmatched[at]);
        let agrees = expected.is_some_and(|message| envelope.data == Some(message.number));
        assert!(agrees, "{wanted:?} found {envelope:?}, but the model has {expected:?}");
        first.expect("just seen")
    }

    fn has_match(&self, wanted: Wanted) -> bool {
        self.unmatched.iter().any(|message| wanted.accepts(message))
    }

    fn send(&mut self) -> Result<()> {
        let (number, sender, tag) =
            (self.sends.len() as u64, self.random.usize(..SENDERS), self.tag());
        let most = if self.random.u8(..16) == 0 { self.largest } else { 600 };
        let len = self.random.usize(..=most);
        let (to, bytes) = (self.ids[sender].0, pattern::make(number, len));
        let send = self.endpoints[sender].post_send(to, Tag::new(tag).with_data(number), bytes, 0);
        let message = Message { number, sender, tag, len, send };
        self.sends.push(message);
        let Some(at) = self.posted.iter().position(|(wanted, _)| wanted.accepts(&message)) else {
            self.unmatched.push(message);
            return Ok(());
        };
        let (wanted, receive) = self.posted.remove(at);
        self.matched.push((receive, message));
        if wanted.sender.is_none() {
            self.was_cancelled(RECEIVER, receive)?;
        }
        Ok(())
    }

    fn receive(&mut self, wanted: Wanted) -> Result<()> {
        let selector = self.selector(wanted);
        let receive = self.endpoints[RECEIVER].post_recv_bytes(selector, 0);
        let Some(mut at) = self.unmatched.iter().position(|message| wanted.accepts(message)) else {
            self.posted.push((wanted, receive));
            return Ok(());
        };
        if wanted.sender.is_none() {
            self.was_cancelled(RECEIVER, receive)?;
            at = self.identify(wanted, self.done[RECEIVER][&receive].envelope);
        }
        self.matched.push((receive, self.unmatched.remove(at)));
        Ok(())
    }

    fn probe(&mut self, wanted: Wanted) -> Result<()> {
        let selector = self.selector(wanted);
        let look = |run: &mut Self| run.endpoints[RECEIVER].try_probe(selector).transpose();
        let envelope = if !self.has_match(wanted) {
            let Some(found) = look(self) else { return Ok(()) };
            found?
        } else if self.random.bool() {
            self.until("a repeated probe to find its message", look)?
        } else {
            let probe = self.endpoints[RECEIVER].post_probe(selector, 0);
            self.was_cancelled(RECEIVER, probe)?;
            self.done[RECEIVER][&probe].envelope
        };
        self.identify(wanted, envelope);
        Ok(())
    }

    fn claim(&mut self, wanted: Wanted) -> Result<()> {
        let selector = self.selector(wanted);
        let look = |run: &mut Self| run.endpoints[RECEIVER].try_claim(selector).transpose();
        let found = match self.has_match(wanted) {
            true => Some(self.until("a repeated claim to find its message", look)),
            false => look(self),
        };
        let Some(claim) = found.transpose()? else { return Ok(()) };
        let message = self.unmatched.remove(self.identify(wanted, claim.envelope()));
        if self.random.u8(..4) > 0 {
            let receive =
                self.endpoints[RECEIVER].post_recv_claimed(claim, vec![0; message.len], 0);
            self.matched.push((receive, message));
        }
        Ok(())
    }

    fn cancel_receive(&mut self) -> Result<()> {
        let Some(at) = self.random.choice(0..self.posted.len()) else { return Ok(()) };
        let (wanted, receive) = self.posted.remove(at);
        let answer = self.endpoints[RECEIVER].cancel(receive);
        assert_eq!(answer, Cancel::Cancelled, "{wanted:?} has no message in the model");
        assert!(self.was_cancelled(RECEIVER, receive)?);
        Ok(())
    }

    fn cancel_send(&mut self) -> Result<()> {
        let Some(at) = self.random.choice(0..self.unmatched.len()) else { return Ok(()) };
        let Message { sender, send, .. } = self.unmatched[at];
        if self.endpoints[sender].cancel(send) != Cancel::TooLate
            && self.was_cancelled(sender, send)?
        {
            self.unmatched.remove(at);
        }
        Ok(())
    }

    fn check_matches(&mut self) -> Result<()> {
        for (receive, message) in std::mem::take(&mut self.matched) {
            assert!(!self.was_cancelled(RECEIVER, receive)?);
            let Completion { envelope, memory, .. } = &self.done[RECEIVER][&receive];
            let expected = (Some(message.number), message.tag, message.len, message.len);
            assert_eq!((envelope.data, envelope.tag, envelope.len, memory.len()), expected);
            pattern::check(message.number, &memory.to_vec());
        }
        Ok(())
    }

    /// Plays one seed, and returns how many envelopes the senders had to replay.
    fn play(mut self, budget: u64) -> Result<u64> {
        for step in 0..240 {
            // Phases of flooding and of draining.
            let sends = if step / 60 % 2 == 0 { 75 } else { 25 };
            let wanted = self.wanted();
            match (self.random.u8(..100) < sends, self.random.u8(..16)) {
                (true, _) => self.send(),
                (_, 0..=6) => self.receive(wanted),
                (_, 7..=8) => self.probe(wanted),
                (_, 9..=10) => self.claim(wanted),
                (_, 11..=12) => self.cancel_receive(),
                (_, 13..=14) => self.cancel_send(),
                _ => self.check_matches(),
            }?;
            for _ in 0..self.random.usize(..4) {
                let at = self.random.usize(..=SENDERS);
                self.poll(at);
            }
            if step % 8 == 0 {
                let stored = self.endpoints[RECEIVER].stats().get("unmatched_bytes");
                assert!(stored <= budget, "{stored} bytes are stored under a budget of {budget}");
            }
        }
        while !self.posted.is_empty() {
            self.cancel_receive()?;
        }
        while let Some(&Message { sender, .. }) = self.unmatched.last() {
            self.receive(Wanted { sender: Some(sender), tag: 0, ignored: u64::MAX })?;
        }
        self.check_matches()?;
        for message in std::mem::take(&mut self.sends) {
            self.was_cancelled(message.sender, message.send)?;
        }
        let left = self.endpoints[RECEIVER].try_probe(Selector::ANY)?;
        assert!(left.is_none(), "{left:?} is left over");
        Ok(self.endpoints.iter_mut().map(|ep| ep.stats().get("envelopes_offered")).sum())
    }
}

fn receives_probes_claims_and_cancels_agree_with_a_plain_matcher(cx: &Context) -> Outcome {
    let (mut seeds, mut offered) = (0, 0);
    for seed in cx.bulk(3, 1000) {
        let budget = [4 << 10, 16 << 10, 4 << 10, 64 << 10, 6000, 64 << 20][seed as usize % 6];
        cx.step(format_args!("seed {seed}, budget {budget}"));
        let fabric = Fabric::open(cx.with("budget", budget)?)?;
        offered += Run::new(&fabric, seed, cx.policies.eager_limit * 2 + 600)?.play(budget)?;
        seeds += 1;
    }
    assert!(offered > 0, "no budget was ever full");
    cx.note(format_args!("{seeds} seeds, {offered} envelopes replayed past a full budget"));
    Ok(())
}
