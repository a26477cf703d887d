//! What peers cost when they do nothing, and what meeting one costs.

use std::{
    fs, thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use rustix::time::{ClockId, clock_gettime};
use weft::{Address, Endpoint, PeerId, Selector};

use super::{
    job::Job,
    messages,
    row::{Row, Unit},
    session::Session,
    traffic::Path,
};

const HELLO: u64 = 2;

pub fn idle_peers(session: &mut Session, job: &Job) -> Result<Vec<Row>> {
    if session.rank == 2 {
        let addresses: [Address; 2] = session.hear(session.peer())?;
        return visit(session, &addresses, job.peers()).map(|()| Vec::new());
    }
    let helper = if session.leads() { session.group.pop() } else { None };
    session.expect_busy(2);
    let path = Path::pair(session.peer());
    let alone = messages::one_way(session, job, path)?.case("0 idle");
    let addresses = [session.endpoint.address(), session.swap(&session.endpoint.address())?];
    if let Some(helper) = helper {
        session.tell(helper, &addresses)?;
        session.hear::<()>(helper)?;
    }
    session.agree(())?;
    greet(session, job.peers())?;
    let crowded = messages::one_way(session, job, path)?.case(format!("{} idle", job.peers()));
    helper.map_or(Ok(()), |helper| session.tell(helper, &()))?;
    Ok(vec![alone, crowded])
}

/// The follower's own endpoint is one of the peers, and it opens the rest.
pub fn memory(session: &mut Session, job: &Job) -> Result<Vec<Row>> {
    let (others, before) = (job.peers() - 1, Usage::now()?);
    let leader = session.agree(session.endpoint.address())?;
    if !session.leads() {
        return visit(session, &[leader], others).map(|()| Vec::new());
    }
    session.gather()?;
    greet(session, others)?;
    let (held, after) = (session.endpoint.stats().get("receive_buffer_bytes"), Usage::now()?);
    session.agree(())?;
    let each = |before: f64, after: f64| (after - before) / others.max(1) as f64;
    let row = Row::new(held as f64, Unit::Bytes)
        .and("peers", job.peers() as f64, Unit::Count)
        .and("descriptors_per_peer", each(before.descriptors, after.descriptors), Unit::Count)
        .and("resident_per_peer", each(before.resident, after.resident), Unit::Bytes);
    Ok(vec![row])
}

/// Keeps [`visitors`] until the leader has done.
fn visit(session: &mut Session, addresses: &[Address], count: usize) -> Result<()> {
    let _visitors = visitors(session, addresses, count)?;
    session.gather()?;
    session.agree(())
}

/// Opens `count` endpoints that each greet `addresses`.
pub fn visitors(session: &Session, addresses: &[Address], count: usize) -> Result<Vec<Endpoint>> {
    let mut endpoints = Vec::new();
    for index in 0..count {
        let open = || -> weft::Result<Endpoint> {
            let mut endpoint = session.fabric.endpoint()?;
            for address in addresses {
                let peer = endpoint.connect(address)?;
                endpoint.send(peer, HELLO, &[])?;
                endpoint.flush(peer)?;
            }
            Ok(endpoint)
        };
        endpoints.push(open().with_context(|| format!("opening peer {} of {count}", index + 1))?);
    }
    Ok(endpoints)
}

/// Takes the greetings of `count` visitors.
pub fn greet(session: &mut Session, count: usize) -> Result<Vec<PeerId>> {
    (0..count).map(|_| greeter(session)).collect()
}

fn greeter(session: &mut Session) -> Result<PeerId> {
    session.endpoint.post_recv(HELLO, Vec::new(), 0);
    let greeting = session.next()?;
    Ok(greeting.result.map(|()| greeting.envelope.peer)?)
}

/// One of the sizes that the kernel reports of this process.
pub fn status_bytes(name: &str) -> Result<f64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let size = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    let size = size.with_context(|| format!("/proc/self/status has no {name}"))?;
    Ok(size.trim_end_matches("kB").trim().parse::<f64>()? * 1024.0)
}

/// What this process holds.
struct Usage {
    descriptors: f64,
    resident: f64,
}

impl Usage {
    fn now() -> Result<Self> {
        Ok(Self {
            descriptors: fs::read_dir("/proc/self/fd")?.count() as f64,
            resident: status_bytes("VmRSS")?,
        })
    }
}

/// What all threads of this process have used.
pub fn processor_time() -> Result<Duration> {
    Ok(clock_gettime(ClockId::ProcessCPUTime).try_into()?)
}

/// Counts every thread of the leader's process, while it waits in a receive.
pub fn idle(session: &mut Session, job: &Job) -> Result<Vec<Row>> {
    session.agree(())?;
    let (start, before) = (Instant::now(), processor_time()?);
    if !session.leads() {
        thread::sleep(job.options.time.saturating_mul(5));
    }
    session.gather()?;
    let share = (processor_time()? - before).div_duration_f64(start.elapsed());
    Ok(vec![Row::new(share * 100.0, Unit::Percent)])
}

/// Closing is not timed.
pub fn open(session: &mut Session, job: &Job) -> Result<Vec<Row>> {
    let follower = session.swap(&session.endpoint.address())?;
    let (mut total, mut count) = (Duration::ZERO, 0);
    while session.agree(count < 2 || total < job.options.time / 2 && count < 200)? {
        if !session.leads() {
            let peer = greeter(session)?;
            session.endpoint.send(peer, HELLO, &[])?;
            continue;
        }
        let start = Instant::now();
        let mut endpoint = session.fabric.endpoint()?;
        let peer = endpoint.add_peer(&follower);
        endpoint.send(peer, HELLO, &[])?;
        endpoint.recv(Selector::tag(HELLO).from(peer), &mut [])?;
        (total, count) = (total + start.elapsed(), count + 1);
    }
    Ok(vec![Row::time(total.as_secs_f64() / f64::from(count))])
}
