//! Ping-pongs and streams.

use std::time::Instant;

use anyhow::Result;
use weft::{Address, ChannelId};

use super::{
    job::Job,
    row::{Row, Unit},
    session::Session,
    traffic::{Path, Traffic},
};

pub fn latency(session: &mut Session, job: &Job) -> Result<Vec<Row>> {
    Ok(vec![one_way(session, job, Path::pair(session.peer()))?])
}

pub fn stream(session: &mut Session, job: &Job) -> Result<Vec<Row>> {
    Ok(vec![rate(session, job, Path::pair(session.peer()))?])
}

pub fn channel(session: &mut Session, job: &Job) -> Result<Vec<Row>> {
    on_channel(session, job, |session, channel| {
        let path = Path::Channel(channel);
        Ok(vec![
            one_way(session, job, path)?.case("latency"),
            rate(session, job, path)?.case("stream"),
        ])
    })
}

/// Runs `test` on a channel to the peer that lasts as long.
pub fn on_channel<T>(
    session: &mut Session,
    job: &Job,
    test: impl FnOnce(&mut Session, ChannelId) -> Result<T>,
) -> Result<T> {
    let (peer, number) = (session.peer(), session.agree(fastrand::u64(..))?);
    let channel = session.endpoint.open_channel(peer, number, job.size)?;
    let outcome = test(session, channel)?;
    session.swap(&())?;
    session.endpoint.close_channel(channel);
    Ok(outcome)
}

/// The mean comes from a loop with no clock in it, and the percentiles from a second loop.
pub fn one_way(session: &mut Session, job: &Job, path: Path) -> Result<Row> {
    let mut traffic = Traffic::new(session, job, path)?;
    let round_trip = traffic
        .measure(session, |traffic, session, count| traffic.ping_pong(session, count, || {}))?;
    let laps = (job.options.time.as_secs_f64() / 8.0 / round_trip) as usize;
    let laps = session.agree(laps.clamp(8, 100_000))?;
    let mut stamps = Vec::with_capacity(laps + 1);
    traffic.ping_pong(session, laps as u64 + 1, || stamps.push(Instant::now()))?;
    let mut times: Vec<_> = stamps.windows(2).map(|pair| (pair[1] - pair[0]) / 2).collect();
    times.sort_unstable();
    let at =
        |percent: usize| times.get(laps * percent / 100).map_or(0.0, |time| time.as_nanos() as f64);
    let row = Row::time(round_trip / 2.0);
    Ok(row.and("p50", at(50), Unit::Nanoseconds).and("p99", at(99), Unit::Nanoseconds))
}

fn rate(session: &mut Session, job: &Job, path: Path) -> Result<Row> {
    let each = Traffic::new(session, job, path)?.measure(session, |traffic, session, count| {
        let (sends, receives) = if session.leads() { (count, 0) } else { (0, count) };
        traffic.exchange(session, sends, receives)
    })?;
    Ok(Row::rate(each, job.size))
}

pub fn both(session: &mut Session, job: &Job) -> Result<Vec<Row>> {
    let mut traffic = Traffic::new(session, job, Path::pair(session.peer()))?;
    let pair = traffic
        .measure(session, |traffic, session, count| traffic.exchange(session, count, count))?;
    Ok(vec![Row::rate(pair / 2.0, job.size)])
}

pub fn many_to_one(session: &mut Session, job: &Job) -> Result<Vec<Row>> {
    let senders = job.peers() as u64;
    let mut traffic = Traffic::new(session, job, Path::tagged(session.peer(), None))?;
    let one_from_each = traffic.measure(session, |traffic, session, count| {
        let (sends, receives) = if session.leads() { (0, count * senders) } else { (count, 0) };
        traffic.exchange(session, sends, receives)
    })?;
    Ok(vec![Row::rate(one_from_each / senders as f64, job.size).case(format!("{senders} senders"))])
}

pub fn ring(session: &mut Session, job: &Job) -> Result<Vec<Row>> {
    let mut addresses = vec![session.endpoint.address()];
    for peer in &session.group {
        addresses.push(session.endpoint.peer(*peer)?.address);
    }
    let addresses: Vec<Address> = session.agree(addresses)?;
    let ranks = addresses.len();
    let [next, previous] = [1, ranks - 1]
        .map(|offset| session.endpoint.add_peer(&addresses[(session.rank + offset) % ranks]));
    let mut traffic = Traffic::new(session, job, Path::tagged(next, Some(previous)))?;
    let step = traffic.measure(session, |traffic, session, count| {
        for _ in 0..count {
            traffic.start_receive(session)?;
            traffic.send(session)?;
            traffic.end_receive(session)?;
        }
        traffic.finish(session)
    })?;
    // No one may leave while a neighbour still waits for its last message.
    session.gather()?;
    Ok(vec![Row::time(step).case(format!("{ranks} processes"))])
}
