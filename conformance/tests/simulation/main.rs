//! The real engine on posing loopbacks, with seeded faults and virtual time, against a plain model.
//!
//! A seed draws a `plan`. The `world` holds its endpoints and their control links, and runs them as a
//! driver would. The `script` acts as their users and as bad luck. `messages`, `remote` and `channels`
//! each post one family of operations and judge the outcomes, in `memory` that shows any late access.
//!
//! `WEFT_SEEDS` and `WEFT_FIRST_SEED` choose the seeds. A single seed is told step by step.

/// Tells one step, if the seed is being told.
macro_rules! note {
    ($world:expr, $($text:tt)*) => {
        if $world.verbose {
            println!("{:>12?} {}", $world.elapsed(), format_args!($($text)*));
        }
    };
}

mod channels;
mod memory;
mod messages;
mod plan;
mod remote;
mod script;
mod world;

use std::{
    collections::BTreeMap,
    panic,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::Duration,
};

/// How often each thing happened.
type Tally = BTreeMap<String, u64>;

/// What a run of this many seeds must have met, or it proves little.
const ENOUGH_SEEDS: u64 = 1000;
const MUST_HAPPEN: &str = "absorbed_messages bytes_gathered bytes_read bytes_written cancelled_sends \
    claims cuts datagrams_retransmitted deaths duplicated envelopes_offered failovers given_back lane_messages \
    lanes_halted lost quarantines reconnects remote_operations rendezvous_sends reordered \
    replayed_frames returns_to_best turned_away zero_copy_eager_sends";
const WATCHDOG: Duration = Duration::from_secs(120);
const MOST_FAILURES: usize = 8;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect("seeds are whole numbers"))
}

#[test]
fn every_seed_agrees_with_the_model() {
    let (first, count) = (setting("WEFT_FIRST_SEED", 0), setting("WEFT_SEEDS", 2000));
    let (next, failed, total) =
        (AtomicU64::new(first), Mutex::new(Vec::new()), Mutex::new(Tally::new()));
    let work = |current: &AtomicU64| {
        while failed.lock().unwrap().len() < MOST_FAILURES {
            let seed = next.fetch_add(1, Relaxed);
            if seed - first >= count {
                break;
            }
            current.store(seed, Relaxed);
            match panic::catch_unwind(|| script::run(seed, count == 1)) {
                Ok(tally) => {
                    let mut total = total.lock().unwrap();
                    tally.into_iter().for_each(|(name, n)| *total.entry(name).or_default() += n);
                }
                Err(_) => {
                    eprintln!("replay it: cargo xtask simulate --seeds 1 --first {seed}");
                    failed.lock().unwrap().push(seed);
                }
            }
        }
    };
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| watched(work));
        }
    });
    let (failed, total) = (failed.into_inner().unwrap(), total.into_inner().unwrap());
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
    println!("{count} seeds from {first} passed");
    for name in MUST_HAPPEN.split_whitespace() {
        let times = total.get(name).copied().unwrap_or(0);
        println!("{times:>14} {name}");
        assert!(times > 0 || count < ENOUGH_SEEDS, "no seed met {name}");
    }
}

/// Runs `work`, and ends the process if it stays on one seed.
fn watched(work: impl Fn(&AtomicU64)) {
    let (current, (running, ended)) = (&AtomicU64::new(0), mpsc::channel::<()>());
    thread::scope(|scope| {
        scope.spawn(move || {
            let mut last = None;
            while ended.recv_timeout(WATCHDOG) == Err(mpsc::RecvTimeoutError::Timeout) {
                let seed = current.load(Relaxed);
                if last.replace(seed) == Some(seed) {
                    // Past the test harness, which would lose what it has captured.
                    let text = format!("seed {seed} hangs inside one call\n");
                    let _ = std::io::Write::write_all(&mut std::io::stderr(), text.as_bytes());
                    std::process::abort();
                }
            }
        });
        work(current);
        drop(running);
    });
}

#[test]
fn a_seed_always_takes_the_same_course() {
    watched(|current| {
        for seed in 0..100 {
            current.store(seed, Relaxed);
            assert_eq!(script::run(seed, false), script::run(seed, false), "seed {seed}");
        }
    });
}
