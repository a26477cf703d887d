//! The cost of a match as the queues grow.
//!
//! The follower keeps a queue at a fixed depth. In each step 16 entries, spread over the queue from a
//! random start, are matched and replaced, so every depth pays the same for the round trip.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use weft::{Memory, PeerId, Selector};

use super::{job::Job, payload, row::Row, session::Session};

const DEPTHS: [u64; 4] = [16, 256, 4096, 65_536];
const STEP: u64 = 16;
/// The tag that ends a step. Those of the queue's entries all have the top bit clear.
const TURN: u64 = 1 << 63;
/// The bits of a tag that a masked receive ignores.
const IGNORED: u64 = 0xff;

pub fn run(session: &mut Session, _: &Job) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for (posted, queue) in [(true, "posted"), (false, "unmatched")] {
        for (masked, kind) in [(false, "exact"), (true, "masked")] {
            for depth in DEPTHS {
                let random = fastrand::Rng::with_seed(depth);
                let mut test =
                    Queue { peer: session.peer(), depth, masked, random, spare: Vec::new() };
                let step = if posted { test.posted(session)? } else { test.unmatched(session)? };
                rows.push(Row::time(step / STEP as f64).case(format!("{queue} {kind} {depth}")));
            }
        }
    }
    Ok(rows)
}

fn tag(entry: u64) -> u64 {
    entry << 8 | 1
}

struct Queue {
    peer: PeerId,
    depth: u64,
    masked: bool,
    /// Gives both sides the same entries.
    random: fastrand::Rng,
    spare: Vec<Memory>,
}

impl Queue {
    fn posted(&mut self, session: &mut Session) -> Result<f64> {
        let all = 0..self.depth;
        if !session.leads() {
            all.clone().for_each(|entry| self.post(session, entry));
        }
        session.gather()?;
        let step = session.measure(|session, count| {
            for _ in 0..count {
                if session.leads() {
                    self.pick().try_for_each(|entry| self.send(session, entry))?;
                    self.await_turn(session)?;
                } else {
                    for _ in 0..STEP {
                        let entry = self.matched(session)?;
                        self.post(session, entry);
                    }
                    self.pass_turn(session)?;
                }
            }
            Ok(())
        })?;
        for entry in all {
            if session.leads() { self.send(session, entry)? } else { _ = self.matched(session)? }
        }
        Ok(step)
    }

    fn unmatched(&mut self, session: &mut Session) -> Result<f64> {
        let mut all = 0..self.depth;
        if session.leads() {
            // Posted, so that a budget too small for them is an error and not a wait for ever.
            for entry in all.clone() {
                session.endpoint.post_send(self.peer, tag(entry), entry.to_le_bytes().to_vec(), 0);
                let done = session.endpoint.wait(Some(Duration::from_secs(10)));
                done.context("the peer has no room for the queue; raise FABRIC_BUDGET")?.result?;
            }
        }
        session.agree(())?;
        let step = session.measure(|session, count| {
            for _ in 0..count {
                if session.leads() {
                    self.await_turn(session)?;
                    self.pick().try_for_each(|entry| self.send(session, entry))?;
                    self.pass_turn(session)?;
                } else {
                    self.pick().try_for_each(|entry| self.take(session, entry))?;
                    self.pass_turn(session)?;
                    self.await_turn(session)?;
                }
            }
            Ok(())
        })?;
        if !session.leads() {
            all.try_for_each(|entry| self.take(session, entry))?;
        }
        session.gather()?;
        Ok(step)
    }

    fn pick(&mut self) -> impl Iterator<Item = u64> + use<> {
        let (start, depth) = (self.random.u64(..self.depth), self.depth);
        (0..STEP).map(move |index| (start + index * (depth / STEP)) & (depth - 1))
    }

    fn send(&self, session: &mut Session, entry: u64) -> Result<()> {
        Ok(session.endpoint.send(self.peer, tag(entry), &entry.to_le_bytes())?)
    }

    fn post(&mut self, session: &mut Session, entry: u64) {
        let exact = Selector::tag(tag(entry));
        let selector = if self.masked { exact.ignore(IGNORED) } else { exact.from(self.peer) };
        let memory = self.spare.pop().unwrap_or_else(|| vec![0; 8].into());
        session.endpoint.post_recv(selector, memory, entry);
    }

    /// The entry of the next receive to complete.
    fn matched(&mut self, session: &mut Session) -> Result<u64> {
        let done = session.next()?;
        done.result?;
        let right = payload::bytes(&done.memory) == done.context.to_le_bytes();
        ensure!(right, "receive {} matched another's message", done.context);
        self.spare.push(done.memory);
        Ok(done.context)
    }

    fn take(&mut self, session: &mut Session, entry: u64) -> Result<()> {
        self.post(session, entry);
        self.matched(session).map(drop)
    }

    fn pass_turn(&self, session: &mut Session) -> Result<()> {
        Ok(session.endpoint.send(self.peer, TURN, &[])?)
    }

    fn await_turn(&self, session: &mut Session) -> Result<()> {
        session.endpoint.post_recv(Selector::tag(TURN).from(self.peer), Memory::Empty, 0);
        Ok(session.next()?.result?)
    }
}
