//! The loops of `weft cat`, from `/dev/zero` to `/dev/null`.

use std::{
    fs::File,
    io::{Read, Seek, Write},
};

use anyhow::{Result, ensure};
use rustix::fs::{MemfdFlags, memfd_create};

use super::{
    job::Job,
    payload,
    row::{Row, Unit},
    session::Session,
};
use crate::cat;

const ITERATION: u64 = 1 << 20;
const VERIFIED: usize = 3_000_001;

pub fn run(session: &mut Session, _: &Job) -> Result<Vec<Row>> {
    let device = if session.leads() { "/dev/zero" } else { "/dev/null" };
    let device = File::options().read(true).write(true).open(device)?;
    let each = session.measure(|session, count| carry(session, &device, count * ITERATION))?;
    verify(session)?;
    Ok(vec![Row::new(ITERATION as f64 / each, Unit::BytesPerSecond)])
}

fn carry(session: &mut Session, file: &File, bytes: u64) -> Result<()> {
    let peer = session.peer();
    if session.leads() {
        cat::send(&session.fabric, &mut session.endpoint, peer, file, bytes)
    } else {
        cat::receive(&session.fabric, &mut session.endpoint, peer, file)
    }
}

fn verify(session: &mut Session) -> Result<()> {
    let mut file = File::from(memfd_create("weft-bench", MemfdFlags::CLOEXEC)?);
    let mut bytes = vec![0; VERIFIED];
    if session.leads() {
        payload::fill(&mut bytes);
        file.write_all(&bytes)?;
        file.rewind()?;
    }
    carry(session, &file, u64::MAX)?;
    file.rewind()?;
    bytes.clear();
    ensure!(file.read_to_end(&mut bytes)? == VERIFIED, "the stream changed its length");
    payload::verify(&bytes)
}
