//! What a registration policy keeps pinned, for a program whose phases each use a buffer of their own.

use std::{thread, time::Duration};

use anyhow::{Result, ensure};
use weft::{Buffer, Memory};

use super::{
    job::Job,
    peers::status_bytes,
    row::{Row, Unit},
    session::Session,
};

const PHASES: usize = 12;
const WARM_UP_ROUNDS: usize = 6;
const ROUNDS: usize = 8;
/// A phase sends its buffer and then computes, which is sleeping here, in this many steps.
const STEPS: u32 = 4;
const DATA: u64 = 3;

pub fn run(session: &mut Session, job: &Job) -> Result<Vec<Row>> {
    let uses = (WARM_UP_ROUNDS + ROUNDS) * PHASES;
    if !session.leads() {
        return receive(session, job.size, uses).map(|()| Vec::new());
    }
    let fixed = status_bytes("VmPin")?;
    let mut buffers: Vec<Memory> =
        (0..PHASES).map(|phase| Buffer::from(vec![phase as u8; job.size]).into()).collect();
    let mut random = fastrand::Rng::with_seed(1);
    let (mut area, mut time, mut inline) = (0.0, Duration::ZERO, 0);
    let registered_inline =
        |session: &mut Session| session.endpoint.stats().get("registrations_inline");
    for turn in 0..uses {
        if turn == WARM_UP_ROUNDS * PHASES {
            (area, time, inline) = (0.0, Duration::ZERO, registered_inline(session));
        }
        let (peer, buffer) = (session.peer(), &mut buffers[turn % PHASES]);
        let send = session.endpoint.post_send(peer, DATA, std::mem::take(buffer), 0);
        let sent = session.endpoint.wait_for(send)?;
        *buffer = sent.result.map(|()| sent.memory)?;
        let step = (job.options.time / 10 / STEPS).mul_f64(0.8 + 0.4 * random.f64());
        for _ in 0..STEPS {
            area += status_bytes("VmPin")? * step.as_secs_f64();
            time += step;
            thread::sleep(step);
        }
    }
    let inline = (registered_inline(session) - inline) as f64;
    let evictions = session.endpoint.stats().get("registration_evictions");
    session.gather()?;
    let row = Row::new(area / time.as_secs_f64().max(f64::MIN_POSITIVE), Unit::Bytes)
        .and("pinned_before", fixed, Unit::Bytes)
        .and("found_registered", 100.0 * (1.0 - inline / (ROUNDS * PHASES) as f64), Unit::Percent)
        .and("evictions", evictions as f64, Unit::Count);
    Ok(vec![row])
}

fn receive(session: &mut Session, size: usize, uses: usize) -> Result<()> {
    let (from_leader, mut buffer) =
        (weft::Selector::tag(DATA).from(session.peer()), Buffer::zeroed(size));
    for turn in 0..uses {
        let receive = session.endpoint.post_recv(from_leader, buffer, 0);
        let received = session.endpoint.wait_for(receive)?;
        buffer = received.result.map(|()| received.memory.into_buffer())?;
        let mut pages = buffer.iter().step_by(4096);
        ensure!(pages.all(|byte| usize::from(*byte) == turn % PHASES), "wrong bytes arrived");
    }
    session.gather()
}
