//! What the host allows with no library in the way.

use std::{
    hint::{black_box, spin_loop},
    io::{self, ErrorKind, Read, Write},
    net::{TcpListener, TcpStream},
    sync::atomic::{AtomicU64, Ordering},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use rustix::thread::{CpuSet, sched_setaffinity};

use super::{
    rig::{Rig, Transport},
    row::{Contestant, Figure, LIMIT, Unit},
};

/// Runs `first` and `second` on the rig's two CPUs, and returns what `first` does.
fn on_both<T: Send>(
    rig: &Rig,
    first: impl FnOnce() -> io::Result<T> + Send,
    second: impl FnOnce() -> io::Result<()> + Send,
) -> Result<T> {
    let [here, there] = rig.cpus;
    let pin = |cpu| {
        let mut one = CpuSet::new();
        one.set(cpu);
        sched_setaffinity(None, &one).expect("the CPU is one that we may use");
    };
    thread::scope(|scope| {
        let other = scope.spawn(move || (pin(there), second()).1);
        let outcome = scope.spawn(move || (pin(here), first()).1).join();
        other.join().map_err(|_| anyhow!("a probe panicked"))??;
        Ok(outcome.map_err(|_| anyhow!("a probe panicked"))??)
    })
}

/// The nanoseconds in which a cache line crosses from one CPU to the other.
pub fn cache_line(rig: &Rig) -> Result<f64> {
    const BATCHES: u64 = 9;
    const TRIPS: u64 = 1000;
    #[repr(align(128))]
    #[derive(Default)]
    struct Line(AtomicU64);
    let (ping, pong) = (Line::default(), Line::default());
    let reach = |line: &Line, count| while line.0.load(Ordering::Acquire) != count {};
    let batch = |batch: u64| {
        let start = Instant::now();
        for trip in batch * TRIPS + 1..=(batch + 1) * TRIPS {
            ping.0.store(trip, Ordering::Release);
            reach(&pong, trip);
        }
        start.elapsed()
    };
    let echo = || {
        for trip in 1..=BATCHES * TRIPS {
            reach(&ping, trip);
            pong.0.store(trip, Ordering::Release);
        }
        Ok(())
    };
    let mut times: Vec<_> = on_both(rig, || Ok((0..BATCHES).map(batch).collect()), echo)?;
    times.sort_unstable();
    Ok(times[times.len() / 2].as_nanos() as f64 / (2 * TRIPS) as f64)
}

/// On shm, one cache line and then each core copying half. On TCP, a polled socket.
pub fn latency(transport: Transport) -> Contestant {
    each_size(Unit::Nanoseconds, move |rig, size| match transport {
        Transport::Shm => Ok(Some(cache_line(rig)? + half_copy(rig, size)? * 1e9)),
        Transport::Tcp => Ok(Some(tcp_round_trip(rig, size.max(1))? / 2.0 * 1e9)),
    })
}

/// On shm, each core copying half of a large message. On TCP, a socket that is given up to 64 small
/// messages a write, each with room for a header.
pub fn stream(transport: Transport) -> Contestant {
    each_size(Unit::PerSecond, move |rig, size| match transport {
        Transport::Shm if size < 16 << 10 => Ok(None),
        Transport::Shm => Ok(Some(1.0 / half_copy(rig, size)?)),
        Transport::Tcp => {
            let batch = ((64 << 10) / size.max(1)).clamp(1, 64);
            Ok(Some(batch as f64 / tcp_write(rig, size.max(32) * batch)?))
        }
    })
}

fn each_size(
    unit: Unit,
    probe: impl Fn(&Rig, usize) -> Result<Option<f64>> + 'static,
) -> Contestant {
    Box::new(move |rig, sizes| {
        let mut figures = Vec::new();
        for &size in sizes {
            figures.extend(probe(rig, size)?.map(|value| Figure::new(LIMIT, size, value, unit)));
        }
        Ok(figures)
    })
}

/// The seconds of one `step`, after a quarter as long to warm up.
fn repeat(time: Duration, mut step: impl FnMut() -> io::Result<()>) -> io::Result<f64> {
    let mut run = |time| {
        let (start, mut count) = (Instant::now(), 0_u32);
        while count == 0 || start.elapsed() < time {
            let more = count / 8 + 1;
            (0..more).try_for_each(|_| step())?;
            count += more;
        }
        io::Result::Ok(start.elapsed().as_secs_f64() / f64::from(count))
    };
    run(time / 4)?;
    run(time)
}

fn half_copy(rig: &Rig, size: usize) -> Result<f64> {
    let time = rig.time / 10;
    let copy = || {
        let (from, mut to) = (vec![1_u8; size / 2], vec![2; size / 2]);
        repeat(time, || {
            black_box(&mut to).copy_from_slice(black_box(&from));
            Ok(())
        })
    };
    on_both(rig, copy, || copy().map(drop))
}

fn sockets() -> io::Result<(TcpStream, TcpStream)> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let pair = (TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0);
    for socket in [&pair.0, &pair.1] {
        socket.set_nodelay(true)?;
        socket.set_nonblocking(true)?;
    }
    Ok(pair)
}

/// Polls `call` with an offset until it has moved `len` bytes. False if the stream ended.
fn whole(len: usize, mut call: impl FnMut(usize) -> io::Result<usize>) -> io::Result<bool> {
    let mut done = 0;
    while done < len {
        match call(done) {
            Ok(0) => return Ok(false),
            Ok(more) => done += more,
            Err(error) if error.kind() == ErrorKind::WouldBlock => spin_loop(),
            Err(error) => return Err(error),
        }
    }
    Ok(true)
}

fn tcp_round_trip(rig: &Rig, size: usize) -> Result<f64> {
    let ((mut near, mut far), time) = (sockets()?, rig.time / 2);
    let ping = move || {
        let (sent, mut received) = (vec![1; size], vec![2; size]);
        repeat(time, || {
            whole(size, |at| near.write(&sent[at..]))?;
            whole(size, |at| near.read(&mut received[at..])).map(drop)
        })
    };
    on_both(rig, ping, move || {
        let (sent, mut received) = (vec![1; size], vec![2; size]);
        while whole(size, |at| far.read(&mut received[at..]))? {
            whole(size, |at| far.write(&sent[at..]))?;
        }
        Ok(())
    })
}

fn tcp_write(rig: &Rig, size: usize) -> Result<f64> {
    let ((mut near, mut far), time) = (sockets()?, rig.time);
    let write = move || {
        let sent = vec![1; size];
        repeat(time, || whole(size, |at| near.write(&sent[at..])).map(drop))
    };
    on_both(rig, write, move || {
        let mut received = vec![2; size.max(256 << 10)];
        while whole(received.len(), |at| far.read(&mut received[at..]))? {}
        Ok(())
    })
}
