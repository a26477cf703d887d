//! Remote memory.

use anyhow::{Context, Result, ensure};
use weft::{Atomic, AtomicOp, Block, Memory, RemoteKey, Rights};

use super::{
    job::{Api, Job},
    payload,
    row::{Row, Unit},
    session::Session,
};

const BLOCKS: usize = 4096;

/// Exposes `memory` on both sides while `test` runs with our key and the peer's, and hands it back.
fn exposing<T>(
    session: &mut Session,
    memory: Memory,
    test: impl FnOnce(&mut Session, RemoteKey, RemoteKey) -> Result<T>,
) -> Result<(T, Memory)> {
    let ours = session.endpoint.expose(memory, Rights::all()).map_err(|(error, _)| error)?;
    let theirs = session.swap(&ours)?;
    let outcome = test(session, ours, theirs)?;
    session.swap(&())?;
    Ok((outcome, session.endpoint.revoke(ours)?))
}

/// Times `operation` on the leader. The follower only waits.
fn one_sided(
    session: &mut Session,
    mut operation: impl FnMut(&mut Session) -> Result<()>,
) -> Result<f64> {
    session.measure(|session, count| {
        let count = if session.leads() { count } else { 0 };
        (0..count).try_for_each(|_| operation(session))
    })
}

/// Waits for the one operation in flight, and returns its memory.
#[inline]
fn finish(session: &mut Session) -> Result<Memory> {
    let done = session.next()?;
    done.result?;
    Ok(done.memory)
}

pub fn read(session: &mut Session, job: &Job) -> Result<Vec<Row>> {
    let source = payload::patterned(&session.fabric, job.options.memory, job.size)?;
    let mut local = payload::allocate(&session.fabric, job.options.memory, job.size)?;
    let (peer, blocking) = (session.peer(), job.options.api == Api::Blocking);
    let (each, _) = exposing(session, source, |session, _, key| {
        one_sided(session, |session| {
            if blocking {
                session.endpoint.read(peer, key, 0, payload::bytes_mut(&mut local))?;
            } else {
                session.endpoint.post_read(peer, key, 0, std::mem::take(&mut local), 0);
                local = finish(session)?;
            }
            Ok(())
        })
    })?;
    if session.leads() {
        payload::verify(payload::bytes(&local))?;
    }
    Ok(vec![transfer(each, job.size)])
}

/// Each side watches the last byte of its own memory for the other's write, as `ucp_put_lat` does.
pub fn write(session: &mut Session, job: &Job) -> Result<Vec<Row>> {
    let target = payload::allocate(&session.fabric, job.options.memory, job.size)?;
    let mut local = payload::patterned(&session.fabric, job.options.memory, job.size)?;
    let (peer, blocking, last) = (session.peer(), job.options.api == Api::Blocking, job.size - 1);
    let mut mark = 0_u8;
    let (round_trip, target) = exposing(session, target, |session, ours, theirs| {
        let watch = |session: &mut Session, mark| -> Result<()> {
            let mut seen = [0];
            loop {
                session.endpoint.read_exposed(ours, last as u64, &mut seen)?;
                if seen == [mark] {
                    return Ok(());
                }
                session.endpoint.progress();
                session.pause()?;
            }
        };
        session.measure(|session, count| {
            for _ in 0..count {
                mark = mark.wrapping_add(1);
                if !session.leads() {
                    watch(session, mark)?;
                }
                payload::bytes_mut(&mut local)[last] = mark;
                if blocking {
                    session.endpoint.write(peer, theirs, 0, payload::bytes(&local))?;
                } else {
                    session.endpoint.post_write(peer, theirs, 0, std::mem::take(&mut local), 0);
                    local = finish(session)?;
                }
                if session.leads() {
                    watch(session, mark)?;
                }
            }
            Ok(())
        })
    })?;
    payload::verify(&payload::bytes(&target)[..last])?;
    Ok(vec![transfer(round_trip / 2.0, job.size)])
}

pub fn atomic(session: &mut Session, job: &Job) -> Result<Vec<Row>> {
    let counter = payload::allocate(&session.fabric, job.options.memory, job.size)?;
    let (peer, blocking, mut expected) = (session.peer(), job.options.api == Api::Blocking, 0);
    let (each, _) = exposing(session, counter, |session, _, key| {
        one_sided(session, |session| {
            let add = Atomic::u64(AtomicOp::Add(1));
            let old = if blocking {
                Some(session.endpoint.atomic(peer, key, 0, add)?)
            } else {
                session.endpoint.post_atomic(peer, key, 0, add, 0);
                let done = session.next()?;
                done.result?;
                done.envelope.data
            };
            ensure!(old == Some(expected), "the counter was {old:?} after {expected} additions");
            expected += 1;
            Ok(())
        })
    })?;
    Ok(vec![Row::time(each)])
}

/// The blocks are read in a shuffled order, each to the offset that it came from.
pub fn batch(session: &mut Session, job: &Job) -> Result<Vec<Row>> {
    let (len, peer) = (job.size, session.peer());
    let total = len.checked_mul(BLOCKS).context("the size is too large")?;
    let (exposed, filled) = if session.leads() { (1, total) } else { (total, 0) };
    let source = payload::patterned(&session.fabric, job.options.memory, exposed)?;
    let mut local = payload::allocate(&session.fabric, job.options.memory, filled)?;
    let offsets = (0..total).step_by(len);
    let mut blocks: Vec<_> =
        offsets.map(|at| Block { local: at, remote: at as u64, len }).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut blocks);
    let (rows, _) = exposing(session, source, |session, _, key| {
        let mut rows = Vec::new();
        for (case, scattered) in [("contiguous", false), ("scattered", true)] {
            payload::bytes_mut(&mut local).fill(0);
            let each = one_sided(session, |session| {
                let (endpoint, memory) = (&mut session.endpoint, std::mem::take(&mut local));
                match scattered {
                    true => endpoint.post_read_batch(peer, key, memory, blocks.clone(), None, 0),
                    false => endpoint.post_read(peer, key, 0, memory, 0),
                };
                local = finish(session)?;
                Ok(())
            })?;
            payload::verify(payload::bytes(&local))?;
            rows.push(Row::new(total as f64 / each, Unit::BytesPerSecond).case(case));
        }
        Ok(rows)
    })?;
    Ok(rows)
}

fn transfer(seconds: f64, size: usize) -> Row {
    Row::time(seconds).and("throughput", size as f64 / seconds, Unit::BytesPerSecond)
}
