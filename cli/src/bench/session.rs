//! One rank's part in a run: its endpoint, the talk between jobs, and the clock.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use serde::{Serialize, de::DeserializeOwned};
use weft::{Completion, Endpoint, Fabric, PeerEvent, PeerId, Selector, Space, Tag};

use super::{cpus::Cpus, job::Job, row::Row};

/// Keeps the talk between ranks out of the matching that is measured.
const CONTROL: Space = Space(16);
/// Empty polls between looks at whether a peer has died or another task wants the CPU.
const PATIENCE: u32 = 1 << 12;

pub struct Session {
    pub fabric: Fabric,
    pub endpoint: Endpoint,
    pub cpus: Cpus,
    /// 0 for the leader, 1 for its partner, and more for the helpers of one job.
    pub rank: usize,
    /// The leader's followers, or a follower's leader.
    pub group: Vec<PeerId>,
    time: Duration,
    patience: u32,
    empty_polls: u32,
}

impl Session {
    pub fn open(fabric: Fabric, cpus: Cpus) -> Result<Self> {
        let (endpoint, group, time) = (fabric.endpoint()?, Vec::new(), Duration::ZERO);
        Ok(Self { fabric, endpoint, cpus, rank: 0, group, time, patience: 0, empty_polls: 0 })
    }

    /// Runs `job` together with `followers`.
    pub fn lead(&mut self, job: &Job, followers: Vec<PeerId>) -> Result<Vec<Row>> {
        for follower in &followers {
            self.tell(*follower, &Some(job))?;
        }
        self.group = followers;
        self.play(job)
    }

    /// Runs the jobs of `leader` until it has no more.
    pub fn follow(&mut self, leader: PeerId, rank: usize) -> Result<()> {
        (self.rank, self.group) = (rank, vec![leader]);
        while let Some(job) = self.hear::<Option<Job>>(leader)? {
            self.play(&job).with_context(|| job.to_string())?;
        }
        Ok(())
    }

    /// Lets a follower go.
    pub fn dismiss(&mut self, follower: PeerId) -> Result<()> {
        self.tell(follower, &None::<Job>)
    }

    fn play(&mut self, job: &Job) -> Result<Vec<Row>> {
        self.time = job.options.time;
        self.cpus.pin(self.rank)?;
        self.expect_busy(job.processes());
        job.run(self)
    }

    /// Runs `test` with a new endpoint on both ranks of a pair.
    pub fn afresh<T>(&mut self, test: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let mut fresh = Self::open(self.fabric.clone(), self.cpus.clone())?;
        let other = self.swap(&fresh.endpoint.address())?;
        fresh.group.push(fresh.endpoint.connect(&other)?);
        (fresh.rank, fresh.time, fresh.patience) = (self.rank, self.time, self.patience);
        let outcome = test(&mut fresh)?;
        self.swap(&())?;
        Ok(outcome)
    }

    /// Says how many ranks want a CPU. A rank that shares its own gives it up at each empty poll.
    pub fn expect_busy(&mut self, ranks: usize) {
        self.patience = if self.cpus.is_shared(self.rank, ranks) { 0 } else { PATIENCE };
    }

    pub fn leads(&self) -> bool {
        self.rank == 0
    }

    /// The leader's partner, or a follower's leader.
    pub fn peer(&self) -> PeerId {
        self.group[0]
    }

    pub fn tell(&mut self, peer: PeerId, what: &impl Serialize) -> Result<()> {
        Ok(self.endpoint.send(peer, Tag::new(0).in_space(CONTROL), &serde_json::to_vec(what)?)?)
    }

    pub fn hear<T: DeserializeOwned>(&mut self, peer: PeerId) -> Result<T> {
        let (_, text) = self.endpoint.recv_bytes(Selector::tag(0).from(peer).in_space(CONTROL))?;
        serde_json::from_slice(&text).context("the peer runs another version of weft bench")
    }

    /// Swaps a value with [`peer`](Self::peer).
    pub fn swap<T: Serialize + DeserializeOwned>(&mut self, ours: &T) -> Result<T> {
        self.tell(self.peer(), ours)?;
        self.hear(self.peer())
    }

    /// The leader's `value`, on every rank.
    pub fn agree<T: Serialize + DeserializeOwned>(&mut self, value: T) -> Result<T> {
        if !self.leads() {
            return self.hear(self.peer());
        }
        (0..self.group.len()).try_for_each(|index| self.tell(self.group[index], &value))?;
        Ok(value)
    }

    /// Holds the leader until every follower has got here.
    pub fn gather(&mut self) -> Result<()> {
        if !self.leads() {
            return self.tell(self.peer(), &());
        }
        (0..self.group.len()).try_for_each(|index| self.hear(self.group[index]))
    }

    /// The seconds that one iteration takes, where `body` runs a given number of them on every
    /// rank. Rounds grow until one lasts about the job's time, and those before it are the warm-up.
    pub fn measure(&mut self, mut body: impl FnMut(&mut Self, u64) -> Result<()>) -> Result<f64> {
        let (mut next, mut mean, mut planned) = (1, 0.0, false);
        while let count @ 1.. = self.agree(next)? {
            let start = Instant::now();
            body(self, count)?;
            self.gather()?;
            let took = start.elapsed().as_secs_f64();
            let short_by = self.time.as_secs_f64() / took;
            mean = took / count as f64;
            // A round that was meant to be short and is long has only timed a stall.
            let done = planned && short_by < 1.6;
            // A short round mostly times its own start and end, so it predicts little.
            planned = short_by < 30.0;
            let growth = if planned { short_by } else { 8.0 };
            next = if done { 0 } else { ((count as f64 * growth) as u64).max(2) };
        }
        Ok(mean)
    }

    /// Polls until an operation completes.
    #[inline]
    pub fn next(&mut self) -> Result<Completion> {
        loop {
            match self.endpoint.poll() {
                Some(done) => return Ok(done),
                None => self.pause()?,
            }
        }
    }

    /// To call after a poll that found nothing.
    #[inline]
    pub fn pause(&mut self) -> Result<()> {
        self.empty_polls += 1;
        if self.empty_polls > self.patience { self.look_around() } else { Ok(()) }
    }

    /// A receive from any source outlives its sender, and would be polled for ever.
    #[cold]
    fn look_around(&mut self) -> Result<()> {
        self.empty_polls = 0;
        while let Some(event) = self.endpoint.next_event() {
            match event {
                PeerEvent::Left(peer, why) if self.group.contains(&peer) => bail!(why),
                _ => {}
            }
        }
        thread::yield_now();
        Ok(())
    }
}
