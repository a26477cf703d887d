//! What a unit of work costs in time and in memory, in a usual job and in one ten times as large.
//!
//! Each job runs on new endpoints, so that none finds tables that another has grown.

use std::{
    fs, thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use weft::{Address, Endpoint, Memory, PeerId, Selector};

use super::{
    job::Job,
    payload,
    peers::{self, status_bytes},
    row::{Row, Unit},
    session::Session,
    traffic::{Path, Traffic},
};
use crate::units;

const TAG: u64 = 4;
/// The usual job has this many outstanding receives, and as many sends, for each of `--peers`.
const OPERATIONS: usize = 100;
/// A fixed number for the peers, since a ring becomes resident as messages go through it.
const ROUNDS: usize = 3;
const EXCHANGES: u64 = 64;
const REST: Duration = Duration::from_millis(10);
const MIB: f64 = (1 << 20) as f64;

/// What was measured, and how much of it each unit took.
type Costs = Vec<(&'static str, f64, Unit)>;

pub fn run(session: &mut Session, job: &Job) -> Result<Vec<Row>> {
    let plain = |count: usize| count.to_string();
    let dimensions = [
        compare("peer", job.peers(), plain, |count| crowd(session, count))?,
        compare("operation", job.peers() * OPERATIONS, plain, |count| backlog(session, count))?,
        compare("MiB", job.size, units::size, |size| bulk(session, &Job { size, ..*job }))?,
    ];
    Ok(dimensions.into_iter().flatten().collect())
}

/// For each cost: the usual job's, the large job's, and the second over the first.
fn compare(
    each: &str,
    usual: usize,
    show: impl Fn(usize) -> String,
    mut measure: impl FnMut(usize) -> Result<Costs>,
) -> Result<Vec<Row>> {
    let large = usual.checked_mul(10).context("the size is too large")?;
    let costs = measure(usual)?.into_iter().zip(measure(large)?);
    let rows = costs.flat_map(|((what, before, unit), (_, after, _))| {
        [
            Row::new(before, unit).case(format!("{what} per {each} of {}", show(usual))),
            Row::new(after, unit).case(format!("{what} per {each} of {}", show(large))),
            Row::new(after / before, Unit::Factor).case(format!("{what} per {each}, growth")),
        ]
    });
    Ok(rows.collect())
}

/// The leader's endpoint meets `count` of the follower's, and talks to each in turn.
fn crowd(session: &mut Session, count: usize) -> Result<Costs> {
    session.afresh(|session| {
        let (peak, hub) = (Peak::reset()?, session.agree(session.endpoint.address())?);
        let start = Instant::now();
        let mut visitors = peers::visitors(session, &[hub], count * usize::from(!session.leads()))?;
        let greeters = peers::greet(session, count * usize::from(session.leads()))?;
        let meeting = start.elapsed().as_secs_f64();
        let mut rounds = [0.0; ROUNDS];
        rest(session)?;
        for round in &mut rounds {
            session.gather()?;
            let start = Instant::now();
            if session.leads() {
                ask(session, &greeters)?
            } else {
                answer(&mut visitors, &hub)?
            }
            *round = (start.elapsed() + rest(session)?).as_secs_f64();
        }
        rounds.sort_by(f64::total_cmp);
        let mut costs = peak.costs(rounds[ROUNDS / 2], count as f64)?;
        costs.push(("meeting", meeting * 1e9 / count as f64, Unit::Nanoseconds));
        Ok(costs)
    })
}

/// Lets the peers fall asleep, and returns the processor time that this takes in both processes.
/// A large crowd does that work during its round, and a small one has most of it left.
fn rest(session: &mut Session) -> Result<Duration> {
    let before = peers::processor_time()?;
    thread::sleep(REST);
    let own = peers::processor_time()? - before;
    Ok(own + session.swap(&own)?)
}

fn ask(session: &mut Session, peers: &[PeerId]) -> Result<()> {
    for (&peer, index) in peers.iter().zip(0_u64..) {
        let mut word = index.to_le_bytes();
        for _ in 0..EXCHANGES {
            session.endpoint.send(peer, TAG, &word)?;
            session.endpoint.recv(Selector::tag(TAG).from(peer), &mut word)?;
        }
        ensure!(u64::from_le_bytes(word) == index + EXCHANGES, "a peer's answers were wrong");
    }
    Ok(())
}

fn answer(visitors: &mut [Endpoint], hub: &Address) -> Result<()> {
    for visitor in visitors {
        let (hub, mut word) = (visitor.add_peer(hub), [0; 8]);
        for _ in 0..EXCHANGES {
            visitor.recv(Selector::tag(TAG).from(hub), &mut word)?;
            visitor.send(hub, TAG, &u64::from_le_bytes(word).wrapping_add(1).to_le_bytes())?;
        }
    }
    Ok(())
}

/// Each side posts `count` receives and then, in the opposite order, as many sends. Only then does
/// it take a completion.
fn backlog(session: &mut Session, count: usize) -> Result<Costs> {
    let mut spare: Vec<Memory> = (0..2 * count).map(|_| vec![1; 8].into()).collect();
    session.afresh(|session| {
        let (peak, peer) = (Peak::reset()?, session.peer());
        let round = session.measure(|session, rounds| {
            (0..rounds).try_for_each(|_| trade(session, peer, &mut spare))
        })?;
        peak.costs(round, 2.0 * count as f64)
    })
}

/// One round of [`backlog`]. A message holds its tag, which is the context of its send and its receive.
fn trade(session: &mut Session, peer: PeerId, spare: &mut Vec<Memory>) -> Result<()> {
    let operations = spare.len();
    let tags = 0..operations as u64 / 2;
    for tag in tags.clone() {
        let memory = spare.pop().unwrap_or_default();
        session.endpoint.post_recv(Selector::tag(tag).from(peer), memory, tag);
    }
    // Otherwise the share of messages that come before their receives would be a matter of luck.
    session.swap(&())?;
    for (tag, mut memory) in tags.rev().zip(spare.drain(..)) {
        payload::bytes_mut(&mut memory).copy_from_slice(&tag.to_le_bytes());
        session.endpoint.post_send(peer, tag, memory, tag);
    }
    while spare.len() < operations {
        let done = session.next()?;
        done.result?;
        let right = payload::bytes(&done.memory) == done.context.to_le_bytes();
        ensure!(right, "receive {} matched another's message", done.context);
        spare.push(done.memory);
    }
    Ok(())
}

/// A ping-pong of one message.
fn bulk(session: &mut Session, job: &Job) -> Result<Costs> {
    session.afresh(|session| {
        let mut traffic = Traffic::new(session, job, Path::pair(session.peer()))?;
        let peak = Peak::reset()?;
        let round_trip = traffic
            .measure(session, |traffic, session, count| traffic.ping_pong(session, count, || {}))?;
        peak.costs(round_trip / 2.0, job.size as f64 / MIB)
    })
}

/// The resident memory of this process before a job, to take from its peak.
struct Peak(f64);

impl Peak {
    /// The kernel counts resident pages in batches, so a smaller rise than this says nothing.
    const LEAST: f64 = MIB / 4.0;

    fn reset() -> Result<Self> {
        // What an earlier job has freed would otherwise serve this one, unseen.
        #[cfg(target_env = "gnu")]
        // SAFETY: it takes no pointer, and gives back only memory that is free.
        unsafe {
            libc::malloc_trim(0)
        };
        fs::write("/proc/self/clear_refs", "5").context("resetting the peak of resident memory")?;
        status_bytes("VmRSS").map(Self)
    }

    /// The costs of a job of `units` that takes `seconds`.
    fn costs(self, seconds: f64, units: f64) -> Result<Costs> {
        let rise = (status_bytes("VmHWM")? - self.0).max(Self::LEAST);
        Ok(vec![
            ("time", seconds * 1e9 / units, Unit::Nanoseconds),
            ("memory", rise / units, Unit::Bytes),
        ])
    }
}
