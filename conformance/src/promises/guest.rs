//! Promise 6: Weft is a good guest in its host's process.

use std::{
    fs,
    io::{self, Write},
    os::{fd::AsFd, unix::fs::MetadataExt},
    path::PathBuf,
    sync::atomic::{AtomicBool, AtomicU64, Ordering},
    thread,
    time::{Duration, Instant},
};

use rustix::{
    process::{Pid, WaitOptions, waitpid},
    stdio::{dup2_stderr, dup2_stdout},
    time::{ClockId, clock_gettime},
};
use weft::{Endpoint, ErrorKind, Fabric, Result, Selector};
use weft_core::Capabilities;

use super::side::{Side, departure, expect};
use crate::{
    harness::{Context, Outcome, cases},
    pattern,
    system::{descriptors, status, until},
};

cases![
    it_installs_no_handler_prints_nothing_and_keeps_no_file,
    a_fabric_has_one_thread_and_leaves_none,
    an_idle_endpoint_uses_no_processor_time,
    a_forked_child_does_not_hurt_its_parent,
    a_forked_child_does_not_hide_its_parents_death,
    the_applications_signals_interrupt_nothing,
];

/// Two endpoints that have exchanged a small and a large message.
fn busy_pair(cx: &Context, fabric: &Fabric) -> Result<[Endpoint; 2]> {
    let (mut a, mut b) = (fabric.endpoint()?, fabric.endpoint()?);
    let peer = a.connect(&b.address())?;
    for len in [8, cx.large()] {
        let mut buffer = fabric.alloc(len)?;
        pattern::fill(1, &mut buffer);
        let send = a.post_send(peer, 1, buffer, 0);
        expect(&mut b, Selector::ANY, 1, len)?;
        a.wait_for(send)?.result?;
    }
    Ok([a, b])
}

/// The files with a name that this process has open or shares by a mapping.
fn named_files() -> Vec<PathBuf> {
    let open = fs::read_dir("/proc/self/fd").expect("/proc is mounted");
    let mut paths: Vec<_> = open.filter_map(|fd| fs::read_link(fd.ok()?.path()).ok()).collect();
    let maps = fs::read_to_string("/proc/self/maps").expect("/proc is mounted");
    let shared = maps.lines().filter(|line| line.contains("s "));
    paths.extend(shared.filter_map(|line| Some(PathBuf::from(&line[line.find('/')?..]))));
    paths.retain(|path| fs::metadata(path).is_ok_and(|file| file.is_file() && file.nlink() > 0));
    paths
}

fn it_installs_no_handler_prints_nothing_and_keeps_no_file(cx: &Context) -> Outcome {
    // The C library takes signals 32 and 33 for itself when a first thread starts.
    let signals = || {
        let mask = |field| u64::from_str_radix(&status(field), 16).map(|mask| mask & !(3 << 31));
        ["SigCgt", "SigIgn", "SigBlk"].map(mask)
    };

    let mut printed = tempfile::tempfile().expect("a temporary file");
    let runner = io::stdout().as_fd().try_clone_to_owned().expect("a free descriptor");
    dup2_stdout(&printed).and(dup2_stderr(&printed)).expect("redirecting");
    let (before, files) = (signals(), named_files());
    let seen = Fabric::open(cx.config.clone()).and_then(|fabric| {
        let [mut a, b] = busy_pair(cx, &fabric)?;
        let (seen, gone) = ((signals(), named_files()), b.address());
        let peer = a.add_peer(&gone);
        drop(b);
        departure(&mut a, peer);
        Ok((seen, a.send(peer, 1, &[]).is_err()))
    });
    let _ = io::stdout().flush();
    dup2_stdout(runner).expect("redirecting");
    assert_eq!(seen?, ((before, files), true));
    assert_eq!(io::Seek::stream_position(&mut printed).ok(), Some(0), "something was printed");
    Ok(())
}

fn a_fabric_has_one_thread_and_leaves_none(cx: &Context) -> Outcome {
    let threads = || status("Threads").parse::<usize>().expect("a count");
    drop(busy_pair(cx, &Fabric::open(cx.with("registration", "cached")?)?)?);
    until("the service thread to end", || threads() == 1);
    let before = descriptors();
    for (policy, most) in [("cached", 2), ("predictive", 3)] {
        let fabric = Fabric::open(cx.with("registration", policy)?)?;
        let endpoints = (busy_pair(cx, &fabric)?, fabric.endpoint()?);
        let most = if cx.has(Capabilities::REGISTRATION) { most } else { 2 };
        assert!(threads() <= most, "{} threads with {policy} registration", threads());
        drop((fabric, endpoints));
        until("threads and descriptors to go", || threads() == 1 && descriptors() <= before);
    }
    Ok(())
}

fn an_idle_endpoint_uses_no_processor_time(cx: &Context) -> Outcome {
    const WINDOW: Duration = Duration::from_millis(150);
    let used = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).expect("not negative");
    let fabric = Fabric::open(cx.config.clone())?;
    let [mut a, _b] = busy_pair(cx, &fabric)?;
    a.post_recv(5, vec![], 0);
    for waits in [false, true] {
        // Timers wind down first, and a slow machine needs longer to spread the cost of one call.
        let shares = (0..6).map(|doublings| {
            let (window, before) = (WINDOW * (1 << doublings), used());
            match waits {
                true => assert!(a.wait(Some(window)).is_none()),
                false => thread::sleep(window),
            }
            (used() - before).as_secs_f64() / window.as_secs_f64() * 100.0
        });
        let share = shares.into_iter().find(|share| *share < 1.0).expect("under 1% of a core");
        cx.note(format_args!("{share:.2}% of a core {}", if waits { "waiting" } else { "away" }));
    }
    Ok(())
}

/// Runs `child` in a forked copy of this process, which then exits.
fn fork(child: impl FnOnce()) -> Pid {
    // SAFETY: the child's calls are what is under test. It never returns into the parent's frames.
    match unsafe { libc::fork() } {
        0 => {
            child();
            // SAFETY: it has no requirements.
            unsafe { libc::_exit(0) }
        }
        pid => Pid::from_raw(pid.max(0)).expect("a fork"),
    }
}

fn a_forked_child_does_not_hurt_its_parent(cx: &Context) -> Outcome {
    let len = cx.large();
    let round = |side: &mut Side, tag| {
        side.post(tag, len);
        side.expect(tag, len)?;
        side.complete(1)
    };
    cx.pair(
        |a| {
            let mut buffer = a.fabric.alloc(len)?;
            pattern::fill(9, &mut buffer);
            let op = a.ep.post_send(a.peer, 9, buffer, 0);
            let mut buffer = Some(a.finish(op)?.memory.into_buffer());
            let receive = a.ep.post_recv(7, vec![0; len], 0);
            let child = fork(|| {
                drop(buffer.take());
                // SAFETY: the child exits without using or dropping the originals.
                drop(unsafe { (std::ptr::read(&a.ep), std::ptr::read(&a.fabric)) });
            });
            let status = waitpid(Some(child), WaitOptions::empty()).expect("a child");
            assert_eq!(status.and_then(|(_, status)| status.exit_status()), Some(0));
            a.other.sync();
            round(a, 1)?;
            pattern::check(7, &a.finish(receive)?.memory.into_vec());
            // Pages that were registered before the fork must still be the ones that are sent.
            let mut buffer = buffer.expect("only the child dropped it");
            pattern::check(9, &buffer);
            pattern::fill(8, &mut buffer);
            a.ep.post_send(a.peer, 8, buffer, 0);
            Ok(a.complete(1)?)
        },
        |b| {
            b.expect(9, len)?;
            b.other.sync();
            round(b, 1)?;
            b.send(7, len)?;
            Ok(b.expect_next(8, len)?)
        },
    )
}

fn a_forked_child_does_not_hide_its_parents_death(cx: &Context) -> Outcome {
    cx.needs_processes()?;
    cx.pair(
        |a| {
            a.other.hear();
            let killed = a.kill();
            assert_eq!(departure(&mut a.ep, a.peer).kind(), ErrorKind::PeerLost);
            cx.within(killed, Duration::from_secs(1));
            Ok(())
        },
        |b| {
            fork(|| b.other.await_hang_up());
            b.other.tell(0);
            b.other.await_death()
        },
    )
}

fn the_applications_signals_interrupt_nothing(cx: &Context) -> Outcome {
    static CAUGHT: AtomicU64 = AtomicU64::new(0);
    extern "C" fn count(_: libc::c_int) {
        CAUGHT.fetch_add(1, Ordering::Relaxed);
    }
    // SAFETY: the action is zeroed but for a handler that only counts. It has no `SA_RESTART`.
    let this = unsafe {
        let action =
            libc::sigaction { sa_sigaction: count as *const () as usize, ..std::mem::zeroed() };
        libc::sigaction(libc::SIGUSR1, &action, std::ptr::null_mut());
        libc::pthread_self()
    };
    let over = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !over.load(Ordering::Relaxed) {
                // SAFETY: that thread outlives this scope.
                unsafe { libc::pthread_kill(this, libc::SIGUSR1) };
                thread::sleep(Duration::from_micros(300));
            }
        });
        let outcome = Fabric::open(cx.config.clone()).and_then(|fabric| {
            while CAUGHT.load(Ordering::Relaxed) < 100 {
                let [mut a, b] = busy_pair(cx, &fabric)?;
                let (start, wait) = (Instant::now(), Duration::from_millis(10));
                assert!(
                    a.wait(Some(wait)).is_none() && start.elapsed() >= wait,
                    "a wait was cut short"
                );
                a.close().and(b.close())?;
            }
            Ok(())
        });
        over.store(true, Ordering::Relaxed);
        Ok(outcome?)
    })
}
