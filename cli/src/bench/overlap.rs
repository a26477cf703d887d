//! How much of a transfer the receiver can hide behind computation.
//!
//! The receiver posts, asks for the message, computes without calling the library, and then waits.
//! The work is a fixed count of steps, so time that the service thread takes from it is not hidden.

use std::hint::black_box;

use anyhow::Result;
use weft::Selector;

use super::{
    job::Job,
    messages,
    row::{Row, Unit},
    session::Session,
    traffic::{Path, Traffic},
};

const GO: u64 = 3;
/// The computation lasts this many transfers.
const COVER: f64 = 2.0;

pub fn run(session: &mut Session, job: &Job) -> Result<Vec<Row>> {
    let channel = messages::on_channel(session, job, |session, channel| {
        hidden(session, job, Path::Channel(channel))
    })?;
    let tagged = hidden(session, job, Path::pair(session.peer()))?;
    Ok(vec![channel.case("channel"), tagged.case("tagged")])
}

fn hidden(session: &mut Session, job: &Job, path: Path) -> Result<Row> {
    let (mut traffic, peer) = (Traffic::new(session, job, path)?, session.peer());
    let mut transfer = |session: &mut Session, steps| {
        traffic.measure(session, |traffic, session, count| {
            for _ in 0..count {
                if session.leads() {
                    traffic.start_receive(session)?;
                    session.endpoint.send(peer, GO, &[])?;
                    compute(steps);
                    traffic.end_receive(session)?;
                } else {
                    session.endpoint.post_recv(Selector::tag(GO).from(peer), Vec::new(), 0);
                    session.next()?.result?;
                    traffic.send(session)?;
                    traffic.finish(session)?;
                }
            }
            Ok(())
        })
    };
    let alone = transfer(session, 0)?;
    let step = session.measure(|session, count| {
        compute(if session.leads() { count } else { 0 });
        Ok(())
    })?;
    let steps = (COVER * alone / step) as u64;
    let exposed = transfer(session, steps)? - steps as f64 * step;
    let share = (1.0 - exposed / alone).clamp(0.0, 1.0);
    Ok(Row::new(share * 100.0, Unit::Percent).and("transfer", alone * 1e9, Unit::Nanoseconds))
}

/// A chain of multiplications, which needs no memory.
#[inline(never)]
fn compute(steps: u64) {
    black_box((0..steps).fold(black_box(1_u64), |state, _| state.wrapping_mul(state | 3) ^ 1));
}
