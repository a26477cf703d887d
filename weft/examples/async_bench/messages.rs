//! Tagged messages, through futures and through the polled calls.

use weft::{Completion, Endpoint, Fabric, Memory, PeerId, Selector, asynchronous::Handle};

use crate::{Figure, Job, block_on, pattern, support, support::Result};

pub fn run(job: Job, server: Option<String>) -> Result<Figure> {
    let mut endpoint = Fabric::new()?.endpoint()?;
    let Some(server) = server else {
        support::announce(endpoint.address());
        job.pin()?;
        return match &*job.carrier {
            "polled" => echo_polled(endpoint, job.size),
            _ => block_on(echo(Handle::new(endpoint), job.size)),
        };
    };
    let peer = endpoint.connect(&server.parse()?)?;
    if job.test == "threads" {
        return threads(&Handle::new(endpoint), peer, &job);
    }
    job.pin()?;
    let rate = match &*job.carrier {
        "polled" => ask_polled(endpoint, peer, &job)?,
        _ => block_on(ask(Handle::new(endpoint), peer, 0, job))?,
    };
    Ok((1e9 / rate / 2.0, "ns"))
}

/// The threads are not pinned, so they compete for the CPUs with the server.
fn threads(handle: &Handle, peer: PeerId, job: &Job) -> Result<Figure> {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(job.count)
        .enable_all()
        .build()?;
    let tasks =
        (0..job.count).map(|tag| runtime.spawn(ask(handle.clone(), peer, tag as u64, job.clone())));
    let rates = tasks.collect::<Vec<_>>().into_iter().map(|task| runtime.block_on(task)?);
    Ok((rates.sum::<Result<f64>>()?, "msg/s"))
}

async fn ask(handle: Handle, peer: PeerId, tag: u64, job: Job) -> Result<f64> {
    let (mut request, mut reply): (Memory, Memory) =
        (pattern(job.size).into(), vec![0; job.size].into());
    let mut timer = job.timer();
    while timer.goes_on() {
        request = handle.send(peer, tag, request).await?;
        reply = handle.recv(Selector::tag(tag).from(peer), reply).await?.1;
    }
    let rate = timer.rate();
    assert!(reply.into_vec() == pattern(job.size));
    Ok(rate)
}

async fn echo(handle: Handle, size: usize) -> Result<Figure> {
    let mut memory: Memory = vec![0; size].into();
    loop {
        let (envelope, request) = handle.recv(Selector::ANY, memory).await?;
        memory = handle.send(envelope.peer, envelope.tag, request).await?;
    }
}

#[inline(always)]
fn next(endpoint: &mut Endpoint) -> Result<Completion> {
    loop {
        if let Some(done) = endpoint.poll() {
            return Ok(done.result.clone().map(|()| done)?);
        }
    }
}

fn ask_polled(mut endpoint: Endpoint, peer: PeerId, job: &Job) -> Result<f64> {
    let (mut request, mut reply): (Memory, Memory) =
        (pattern(job.size).into(), vec![0; job.size].into());
    let mut timer = job.timer();
    while timer.goes_on() {
        endpoint.post_send(peer, 0, request, 0);
        request = next(&mut endpoint)?.memory;
        endpoint.post_recv(Selector::tag(0).from(peer), reply, 0);
        reply = next(&mut endpoint)?.memory;
    }
    let rate = timer.rate();
    assert!(reply.into_vec() == pattern(job.size));
    Ok(rate)
}

fn echo_polled(mut endpoint: Endpoint, size: usize) -> Result<Figure> {
    let mut memory: Memory = vec![0; size].into();
    loop {
        endpoint.post_recv(Selector::ANY, memory, 0);
        let Completion { envelope, memory: request, .. } = next(&mut endpoint)?;
        endpoint.post_send(envelope.peer, envelope.tag, request, 0);
        memory = next(&mut endpoint)?.memory;
    }
}
