//! Promise 1: nothing touches memory that its owner has been given back, or has freed.

use std::{
    mem,
    panic::{self, AssertUnwindSafe},
    sync::mpsc::{Receiver, Sender, channel},
    time::Duration,
};

use weft::{Buffer, ErrorKind, Rights, Selector};
use weft_core::Capabilities;

use super::side::{MOMENT, Side, departure, fails};
use crate::{
    harness::{Context, Outcome, cases},
    pattern,
    system::for_a_glance,
};

cases![
    a_receiver_dropped_at_any_step_leaves_freed_memory_alone,
    a_sender_dropped_at_any_step_sends_all_or_nothing,
    a_receive_that_times_out_leaves_borrowed_memory_alone,
    memory_that_a_stopped_peer_could_write_is_not_freed_under_it,
    a_forgotten_endpoint_keeps_its_buffers,
];

const FREED: u8 = 0xfd;

/// Memory that, in place of being freed, is overwritten and sent to a watcher.
struct Watched(Vec<u8>, Sender<Vec<u8>>);

impl AsMut<[u8]> for Watched {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        self.0.fill(FREED);
        let _ = self.1.send(mem::take(&mut self.0));
    }
}

fn watched(bytes: Vec<u8>) -> (Buffer, Receiver<Vec<u8>>) {
    let (freed, watcher) = channel();
    (Buffer::from_owner(Watched(bytes, freed)), watcher)
}

#[track_caller]
fn stayed_untouched(watcher: &Receiver<Vec<u8>>, may_leak: bool) {
    match watcher.try_recv() {
        Ok(bytes) => assert!(bytes == vec![FREED; bytes.len()], "freed memory was written"),
        Err(_) => assert!(may_leak, "memory that nobody could write was not freed"),
    }
}

/// With no fence, a close that cannot wait for the peer's last word must leak what the peer may write.
fn unfenced(cx: &Context) -> bool {
    cx.has(Capabilities::WRITE) && !cx.has(Capabilities::FENCE) || cx.has(Capabilities::MAP)
}

/// Drops the endpoint, in a panic every other time.
fn abandon(side: &mut Side, step: usize) -> Outcome {
    let ep = side.take()?;
    if step.is_multiple_of(2) {
        // Its error would only say that operations were cut short.
        let _ = ep.close_within(Duration::ZERO);
    } else {
        let unwound = panic::catch_unwind(AssertUnwindSafe(move || {
            let _held = ep;
            panic::resume_unwind(Box::new(()))
        }));
        assert!(unwound.is_err());
    }
    Ok(())
}

/// Runs a pair for each rendezvous policy and each number of progress calls before the drop.
fn at_each_step(
    cx: &Context,
    lead: impl Fn(&mut Side, usize) -> Outcome,
    peer: impl Fn(&mut Side) -> Outcome + Sync,
) -> Outcome {
    let steps = if cx.budget().is_some() { &[0, 3][..] } else { &[0, 1, 2, 3, 5, 8, 20, 51, 200] };
    for (policy, config) in cx.each_rendezvous() {
        let config = config.set("close_timeout", "1ms")?;
        for &step in steps {
            let lead = |a: &mut Side| {
                cx.step(format_args!("{policy:?}, step {step}"));
                lead(a, step)
            };
            cx.pair_with([&config; 2], lead, &peer)?;
        }
    }
    Ok(())
}

fn a_receiver_dropped_at_any_step_leaves_freed_memory_alone(cx: &Context) -> Outcome {
    let len = cx.large() * 4;
    at_each_step(
        cx,
        |a, step| {
            let (buffer, watcher) = watched(vec![0; len]);
            a.ep.probe(1)?;
            a.ep.post_recv(1, buffer, 0);
            (0..step).for_each(|_| _ = a.ep.progress());
            abandon(a, step)?;
            a.other.sync();
            stayed_untouched(&watcher, unfenced(cx));
            Ok(())
        },
        |b| {
            if let sent @ Err(_) = b.send(1, len) {
                fails(sent, ErrorKind::PeerLost);
            }
            departure(&mut b.ep, b.peer);
            b.other.sync();
            Ok(())
        },
    )
}

fn a_sender_dropped_at_any_step_sends_all_or_nothing(cx: &Context) -> Outcome {
    let len = cx.large() * 4;
    at_each_step(
        cx,
        |a, step| {
            let (buffer, watcher) = watched(pattern::make(1, len));
            a.other.sync();
            a.ep.post_send(a.peer, 1, buffer, 0);
            (0..step * 10).for_each(|_| _ = a.ep.progress());
            abandon(a, step)?;
            stayed_untouched(&watcher, false);
            Ok(())
        },
        |b| {
            let op = b.ep.post_recv(Selector::tag(1).from(b.peer), vec![0; len], 0);
            b.other.sync();
            match b.finish(op) {
                Ok(done) => pattern::check(1, &done.memory.into_vec()),
                lost => drop(fails(lost, ErrorKind::PeerLost)),
            }
            Ok(())
        },
    )
}

fn a_receive_that_times_out_leaves_borrowed_memory_alone(cx: &Context) -> Outcome {
    let len = cx.large();
    for (_, config) in cx.each_rendezvous() {
        cx.pair_with(
            [&config; 2],
            |a| {
                let mut abandoned = vec![vec![0; len]];
                fails(a.ep.recv_timeout(0, &mut abandoned[0], MOMENT), ErrorKind::TimedOut);
                for tag in 0..12 {
                    a.other.sync();
                    let mut bytes = vec![0; len];
                    match a.ep.recv_timeout(tag, &mut bytes, Duration::from_micros(tag * tag * 5)) {
                        Ok(_) => pattern::check(tag, &bytes),
                        timed_out => {
                            fails(timed_out, ErrorKind::TimedOut);
                            bytes.fill(0);
                            abandoned.push(bytes);
                            a.expect(tag, len)?;
                        }
                    }
                }
                a.other.sync();
                assert!(abandoned.iter().all(|bytes| *bytes == vec![0; len]), "a late write");
                Ok(())
            },
            |b| {
                for tag in 0..12 {
                    b.other.sync();
                    b.send(tag, len)?;
                }
                b.other.sync();
                Ok(())
            },
        )?;
    }
    Ok(())
}

fn memory_that_a_stopped_peer_could_write_is_not_freed_under_it(cx: &Context) -> Outcome {
    cx.needs_processes()?;
    let len = cx.large() * 4;
    for (_, config) in cx.each_rendezvous() {
        cx.pair_with(
            [&config; 2],
            |a| {
                let (exposed, exposed_watcher) = watched(vec![0; len]);
                let (received, received_watcher) = watched(vec![0; len]);
                a.share(exposed, Rights::WRITE)?;
                a.ep.probe(1)?;
                a.other.stop();
                a.ep.post_recv(1, received, 0);
                a.ep.progress();
                abandon(a, 0)?;
                a.other.resume();
                a.other.sync();
                stayed_untouched(&exposed_watcher, unfenced(cx));
                stayed_untouched(&received_watcher, unfenced(cx));
                Ok(())
            },
            |b| {
                let (key, bytes) = (b.key(), pattern::make(2, len));
                b.ep.write(b.peer, key, 0, &bytes)?;
                b.post(1, len);
                while b.ep.write(b.peer, key, 0, &bytes).is_ok() {}
                departure(&mut b.ep, b.peer);
                b.other.sync();
                Ok(())
            },
        )?;
    }
    Ok(())
}

fn a_forgotten_endpoint_keeps_its_buffers(cx: &Context) -> Outcome {
    let len = cx.large();
    cx.pair(
        |a| {
            let (buffer, watcher) = watched(pattern::make(1, len));
            a.ep.post_send(a.peer, 1, buffer, 0);
            mem::forget(a.take()?);
            for_a_glance(|| ());
            a.other.sync();
            a.other.sync();
            assert!(watcher.try_recv().is_err(), "the buffer was freed");
            Ok(())
        },
        |b| {
            b.other.sync();
            b.expect(1, len)?;
            b.other.sync();
            Ok(())
        },
    )
}
