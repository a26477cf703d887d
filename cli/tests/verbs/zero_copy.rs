//! The paths that skip a copy, shown by their counters, and the registrations behind them.

use std::{collections::HashSet, env, fs, thread, time::Duration};

use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, waitpid};
use weft::{Atomic, AtomicOp, Buffer, ChannelId, Endpoint, Memory, OpId, PeerId, Rights};

use crate::guest::*;

const LARGEST: usize = 1 << 20;

/// How much each of `names` grows while `work` runs.
fn growth<const N: usize>(
    endpoint: &mut Endpoint,
    names: [&str; N],
    work: impl FnOnce(&mut Endpoint),
) -> [u64; N] {
    let before = endpoint.stats();
    work(endpoint);
    let after = endpoint.stats();
    names.map(|name| {
        assert!(after.iter().any(|(known, _)| known == name), "nothing counts {name}");
        after.get(name) - before.get(name)
    })
}

fn finish(endpoint: &mut Endpoint, op: OpId) -> (Memory, usize) {
    let done = endpoint.wait_for(op).unwrap();
    done.result.unwrap();
    (done.memory, done.envelope.len)
}

fn lane(endpoint: &mut Endpoint, peer: PeerId) -> ChannelId {
    let channel = endpoint.open_channel(peer, 1, LARGEST).unwrap();
    while endpoint.is_lane(channel).unwrap().is_none() {
        endpoint.progress();
        thread::yield_now();
    }
    assert_eq!(endpoint.is_lane(channel).unwrap(), Some(true));
    endpoint.flush(peer).unwrap();
    channel
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn a_channel_message_of_any_size_is_one_work_request_with_no_copy_and_no_control_message() {
    const SIZES: [usize; 6] = [0, 1, 220, 8321, 100_001, LARGEST];
    const COUNTS: [&str; 5] =
        ["work_requests", "lane_messages", "control_frames", "bytes_copied_out", "bytes_copied_in"];
    let _watchdog = enter();
    for provider in ["verbs:rc", "verbs:srq"] {
        let [(mut a, to_b), (mut b, to_a)] = pair(provider);
        let (at_a, at_b) = thread::scope(|scope| {
            let at_b = scope.spawn(|| lane(&mut b, to_a));
            (lane(&mut a, to_b), at_b.join().unwrap())
        });
        // The acknowledgements for opening it would count too.
        while [&mut a, &mut b].into_iter().any(|side| side.stats().get("replay_bytes") > 0) {
            thread::sleep(Duration::from_millis(5));
        }
        let mut receiver = [0; 5];
        let sender = growth(&mut a, COUNTS, |a| {
            receiver = growth(&mut b, COUNTS, |b| {
                for (seed, size) in (0..).zip(SIZES) {
                    let send = a.post_channel_send(at_a, random(seed, size), 0);
                    let receive = b.post_channel_recv(at_b, vec![0; LARGEST], 0);
                    let (got, len) = finish(b, receive);
                    assert!(got.into_vec()[..len] == finish(a, send).0.into_vec());
                }
            });
        });
        assert_eq!((sender, receiver), ([6, 6, 0, 0, 0], [0, 6, 0, 0, 0]), "{COUNTS:?}");
    }
}

/// The other process is stopped, service thread and all, from when it has posted its half.
#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn a_channel_message_lands_in_either_order_while_the_side_that_came_first_is_stopped() {
    const PARENT: &str = "WEFT_TEST_PARENT";
    let _watchdog = enter();
    let post = |endpoint: &mut Endpoint, channel, sends| match sends {
        true => endpoint.post_channel_send(channel, random(1, LARGEST), 0),
        false => endpoint.post_channel_recv(channel, vec![0; LARGEST], 0),
    };
    let check = |endpoint: &mut Endpoint, op| {
        assert!(finish(endpoint, op).0.into_vec() == random(1, LARGEST));
    };
    if let Ok(address) = env::var(PARENT) {
        let mut child = endpoint(config("verbs:srq", "rxe1"));
        let peer = child.connect(&address.parse().unwrap()).unwrap();
        let channel = lane(&mut child, peer);
        for sends in [true, false] {
            let op = post(&mut child, channel, sends);
            kill_process(getpid(), Signal::STOP).unwrap();
            check(&mut child, op);
        }
        return;
    }
    let mut parent = endpoint(config("verbs:srq", "rxe0"));
    let address = parent.address().to_string();
    let child = again(&[], "came_first_is_stopped").env(PARENT, address).spawn().unwrap();
    let (pid, peer) = (Pid::from_child(&child), parent.accept());
    let channel = lane(&mut parent, peer);
    for sends in [false, true] {
        assert!(waitpid(Some(pid), WaitOptions::UNTRACED).unwrap().unwrap().1.stopped());
        let op = post(&mut parent, channel, sends);
        check(&mut parent, op);
        kill_process(pid, Signal::CONT).unwrap();
    }
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

/// Sends `buffer` after filling it anew, and checks what arrives.
fn carry(a: &mut Endpoint, to_b: PeerId, b: &mut Endpoint, mut buffer: Buffer, n: u64) -> Buffer {
    fastrand::Rng::with_seed(n).fill(&mut buffer);
    let receive = b.post_recv(n, vec![0; buffer.len()], 0);
    let send = a.post_send(to_b, n, buffer, 0);
    let (got, buffer) = (finish(b, receive).0.into_vec(), finish(a, send).0.into_buffer());
    assert!(got == *buffer, "message {n} has stale or wrong bytes");
    buffer
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn a_frequent_buffer_is_sent_with_no_copy_and_a_one_shot_buffer_is_never_registered() {
    const SIZE: usize = 8192;
    const COUNTS: [&str; 3] = ["bytes_copied_out", "zero_copy_eager_sends", "registrations"];
    let _watchdog = enter();
    let [(mut a, to_b), (mut b, _)] = pair("verbs:srq");
    let one_shot = growth(&mut a, COUNTS, |a| {
        (0..100).for_each(|n| drop(carry(a, to_b, &mut b, Buffer::zeroed(SIZE), n)));
    });
    let (mut buffer, mut uses) = (Buffer::zeroed(SIZE), 0);
    while a.stats().get("zero_copy_eager_sends") == 0 {
        (buffer, uses) = (carry(&mut a, to_b, &mut b, buffer, uses), uses + 1);
    }
    let frequent = growth(&mut a, COUNTS, |a| {
        drop((0..100).fold(buffer, |buffer, n| carry(a, to_b, &mut b, buffer, n)));
    });
    println!("{COUNTS:?} in 100 sends: one-shot {one_shot:?}; from use {uses} on {frequent:?}");
    assert_eq!((one_shot, frequent), ([100 * SIZE as u64, 0, 0], [0, 100, 0]));
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn a_new_buffer_at_a_freed_ones_address_sends_its_own_bytes() {
    // The allocator maps and unmaps so large a block, so the address returns with other pages.
    const BLOCK: usize = 33 << 20;
    const SIZE: usize = 100_000;
    let _watchdog = enter();
    for policy in ["per-operation", "cached", "predictive"] {
        let mut a = endpoint(config("verbs:srq", "rxe0").set("registration", policy).unwrap());
        let mut b = endpoint(config("verbs:srq", "rxe1"));
        let (to_b, mut addresses) = (a.connect(&b.address()).unwrap(), HashSet::new());
        let [registrations] = growth(&mut a, ["registrations"], |a| {
            for n in 0..4 {
                let mut buffer = Buffer::zeroed(BLOCK);
                drop(buffer.split_off(SIZE));
                addresses.insert(buffer.as_ptr());
                (0..2).fold(buffer, |buffer, k| carry(a, to_b, &mut b, buffer, 2 * n + k));
            }
        });
        assert!(addresses.len() < 4, "no address came back");
        assert_eq!(registrations, if policy == "per-operation" { 8 } else { 4 });
    }
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn prediction_unpins_a_recurring_buffer_and_pins_it_again_before_its_use() {
    let _watchdog = enter();
    let mut a = endpoint(config("verbs:srq", "rxe0").set("registration", "predictive").unwrap());
    let mut b = endpoint(config("verbs:srq", "rxe1"));
    let to_b = a.connect(&b.address()).unwrap();
    let pinned = || {
        let status = fs::read_to_string("/proc/self/status").unwrap();
        number_after("VmPin:", &status) << 10
    };
    let mut buffer = Buffer::zeroed(LARGEST);
    // How many uses it takes to earn the forecast's trust depends on how evenly the host runs.
    for uses in 1.. {
        let mut least = usize::MAX;
        let counts = growth(&mut a, ["registrations", "registrations_inline"], |a| {
            for _ in 0..10 {
                thread::sleep(Duration::from_millis(40));
                least = least.min(pinned());
            }
            buffer =
                carry(a, to_b, &mut b, std::mem::replace(&mut buffer, Buffer::zeroed(0)), uses);
        });
        if counts == [1, 0] && least + LARGEST <= pinned() {
            return println!("from use {uses}");
        }
    }
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn atomics_stay_exact_with_shm_verbs_and_tcp_peers_on_one_counter() {
    const PROVIDERS: [&str; 4] = ["shm", "verbs:srq", "verbs:ud", "tcp"];
    const EACH: usize = 300;
    let _watchdog = enter();
    let fabric = weft::Fabric::open(config(&PROVIDERS.join(","), "rxe0")).unwrap();
    let mut owner = fabric.endpoint().unwrap();
    let key = owner.expose(fabric.alloc(8).unwrap(), Rights::all()).unwrap();
    let (address, start) = (owner.address(), &std::sync::Barrier::new(PROVIDERS.len()));
    let mut seen: Vec<u64> = thread::scope(|scope| {
        let adders = PROVIDERS.map(|provider| {
            scope.spawn(move || {
                let mut adder = endpoint(config(provider, "rxe1"));
                let peer = adder.connect(&address).unwrap();
                assert_eq!(adder.peer(peer).unwrap().provider.as_deref(), Some(provider));
                // In step, or the fastest would have finished before the slowest began.
                [(); EACH].map(|()| {
                    start.wait();
                    adder.atomic(peer, key, 0, Atomic::u64(AtomicOp::Add(1))).unwrap()
                })
            })
        });
        adders.into_iter().flat_map(|adder| adder.join().unwrap()).collect()
    });
    seen.sort_unstable();
    let total = (PROVIDERS.len() * EACH) as u64;
    assert!(seen.into_iter().eq(0..total));
    assert_eq!(owner.revoke(key).unwrap().into_vec(), total.to_ne_bytes());
}
