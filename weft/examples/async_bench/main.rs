//! The async rows of `cargo xtask scoreboard`: one test, over one carrier, between two processes.
//!
//! `async_bench TEST CARRIER SIZE MILLISECONDS CPU,CPU` prints one line as `weft bench --json` does.
//!
//! | Test | Carriers | Measures |
//! |---|---|---|
//! | `reply` | `weft`, `unix`, `tcp` | A request and its reply on a byte stream |
//! | `throughput` | the same | Writes in one direction |
//! | `http` | the same | hyper's requests a second on one connection, or on N with `http-N` |
//! | `message` | `weft`, `polled` | The one-way time of a ping-pong of tagged messages |
//! | `threads-N` | `weft` | Requests a second from N threads that share a handle |
//! | `idle` | `weft` | The share of a core that a server with a quiet client takes |
//!
//! Each side is a task on a single-threaded tokio runtime that is pinned to its own CPU.

mod messages;
mod streams;
#[path = "../support/mod.rs"]
mod support;

use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_setaffinity};
use support::{Peer, Result};

#[derive(Clone)]
struct Job {
    test: String,
    /// The number after the test's name, or 1.
    count: usize,
    carrier: String,
    size: usize,
    time: Duration,
    cpu: usize,
}

/// A value and its unit.
type Figure = (f64, &'static str);

fn main() -> Result {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [test, carrier, size, time, cpus] = &arguments[..] else {
        return Err("usage: async_bench TEST CARRIER SIZE MILLISECONDS CPU,CPU".into());
    };
    let (test, count) = test.split_once('-').unwrap_or((test, "1"));
    let job = Job {
        test: test.into(),
        count: count.parse()?,
        carrier: carrier.clone(),
        size: size.parse()?,
        time: Duration::from_millis(time.parse()?),
        cpu: cpus.split(',').nth(support::is_peer().into()).ok_or("name two CPUs")?.parse()?,
    };
    let server = (!support::is_peer()).then(Peer::start).transpose()?;
    let (address, size) = (server.as_ref().map(|server| server.address.clone()), job.size);
    let (value, unit) = match test {
        "reply" | "throughput" | "http" | "idle" => block_on(streams::run(job, address))?,
        "message" | "threads" => messages::run(job, address)?,
        _ => return Err(format!("there is no test {test:?}").into()),
    };
    println!(r#"{{"test":"{test}","size":{size},"value":{value},"unit":"{unit}"}}"#);
    Ok(())
}

/// Runs `task` as a spawned task, since tokio wakes the future of `block_on` by a system call.
fn block_on<T: Send + 'static>(
    task: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(runtime.spawn(task))?
}

impl Job {
    /// Pins the calling thread. It follows the opening of the fabric, whose thread stays free.
    fn pin(&self) -> Result {
        let mut one = CpuSet::new();
        one.set(self.cpu);
        Ok(sched_setaffinity(None, &one)?)
    }

    fn timer(&self) -> Timer {
        Timer { time: self.time, start: Instant::now(), turns: 0, warm: false }
    }
}

/// Counts the turns of a loop, after a warm-up of a quarter of its time.
struct Timer {
    time: Duration,
    start: Instant,
    turns: u64,
    warm: bool,
}

impl Timer {
    fn goes_on(&mut self) -> bool {
        if self.turns.is_multiple_of(64) {
            let elapsed = self.start.elapsed();
            if self.warm && elapsed >= self.time {
                return false;
            } else if !self.warm && elapsed >= self.time / 4 {
                (self.start, self.turns, self.warm) = (Instant::now(), 0, true);
            }
        }
        self.turns += 1;
        true
    }

    /// Turns a second.
    fn rate(&self) -> f64 {
        self.turns as f64 / self.start.elapsed().as_secs_f64()
    }
}

fn pattern(size: usize) -> Vec<u8> {
    (0..size).map(|at| (at % 251) as u8).collect()
}
