//! Arming, and sleeping on the wait descriptor.

use std::{
    os::fd::{AsRawFd, OwnedFd},
    thread,
    time::{Duration, Instant},
};

use rustix::event::epoll;
use weft_core::{Access, Capabilities, ConnId};

use super::rig::{End, Rig, number, packet};
use crate::{
    harness::{Context, Outcome, cases},
    system::{GLANCE, PATIENCE, readable, until},
};

cases![
    an_armed_descriptor_is_quiet_until_a_packet_comes,
    a_packet_from_before_the_arm_is_not_slept_through,
    returning_room_wakes_a_refused_sender,
    ends_that_only_sleep_can_meet,
    no_wake_up_is_lost_between_threads,
    a_completion_wakes_its_poster,
];

/// Sleeps as a driver would, then polls.
#[track_caller]
fn sleep_and_pump(end: &mut End) {
    let now = Instant::now();
    let due = end.raw.service(now).map(|due| due.saturating_duration_since(now));
    if end.raw.arm() {
        let woken = readable(end.raw.wait_fd(), due.map_or(PATIENCE, |due| due.min(PATIENCE)));
        assert!(woken || due.is_some_and(|due| due < PATIENCE), "slept through an event");
    }
    end.pump();
    assert!(end.failed.is_empty(), "{:?}", end.failed);
}

/// Polls until the end is armed and its descriptor, seen through `watched`, stays quiet.
#[track_caller]
fn arm_quietly(end: &mut End, watched: &OwnedFd) {
    let quiet = (0..100).any(|_| {
        while end.pump() {}
        end.raw.arm() && !readable(watched, GLANCE / 4)
    });
    assert!(quiet, "an idle endpoint never lets its caller sleep");
}

fn in_epoll(end: &End) -> OwnedFd {
    let set = epoll::create(epoll::CreateFlags::CLOEXEC).expect("an epoll set");
    epoll::add(&set, end.raw.wait_fd(), epoll::EventData::new_u64(0), epoll::EventFlags::IN)
        .expect("the wait descriptor can join an epoll set");
    set
}

fn an_armed_descriptor_is_quiet_until_a_packet_comes(cx: &Context) -> Outcome {
    let mut rig = Rig::new(cx)?;
    let (set, number) = (in_epoll(&rig.b), rig.b.raw.wait_fd().as_raw_fd());
    for _ in 0..3 {
        let (ab, _) = rig.connect()?;
        arm_quietly(&mut rig.b, &set);
        let mut sent = false;
        until("the descriptor to be readable", || {
            sent = sent && rig.a.reliable() || rig.a.raw.send(ab, &packet(0, 8), &[]);
            rig.a.pump();
            readable(&set, Duration::ZERO)
        });
        rig.next();
        assert_eq!(rig.b.raw.wait_fd().as_raw_fd(), number, "the descriptor changed");
    }
    arm_quietly(&mut rig.b, &set);
    Ok(())
}

fn a_packet_from_before_the_arm_is_not_slept_through(cx: &Context) -> Outcome {
    cx.needs(Capabilities::RELIABLE)?;
    let mut rig = Rig::new(cx)?;
    // More than one poll's batch, so that some are left over at an arm.
    for burst in [1, 1, 300] {
        let sent = (0..burst).take_while(|id| rig.a.raw.send(rig.ab, &packet(*id, 8), &[])).count();
        while rig.b.inbox.len() < sent {
            rig.a.pump();
            sleep_and_pump(&mut rig.b);
        }
        rig.b.inbox.clear();
    }
    Ok(())
}

/// Runs each end on a thread of its own. One that has finished keeps polling for the other.
fn apart(rig: &mut Rig, a: impl FnOnce(&mut End, ConnId), b: impl FnOnce(&mut End, ConnId) + Send) {
    let (done, finished) = std::sync::mpsc::channel::<()>();
    let (near, far, ab, ba) = (&mut rig.a, &mut rig.b, rig.ab, rig.ba);
    let (far_done, far_finished) = std::sync::mpsc::channel::<()>();
    let linger = |end: &mut End, other: std::sync::mpsc::Receiver<()>| {
        while other.recv_timeout(Duration::from_millis(1)).is_err() {
            end.pump();
        }
    };
    thread::scope(|scope| {
        scope.spawn(move || {
            b(far, ba);
            let _ = far_done.send(());
            linger(far, finished);
        });
        a(near, ab);
        let _ = done.send(());
        linger(near, far_finished);
    });
}

#[track_caller]
fn send_or_sleep(end: &mut End, conn: ConnId, bytes: &[u8]) -> usize {
    let mut refusals = 0;
    while !end.raw.send(conn, bytes, &[]) {
        refusals += 1;
        sleep_and_pump(end);
    }
    refusals
}

#[track_caller]
fn receive_or_sleep(end: &mut End) -> u32 {
    loop {
        match end.inbox.pop_front() {
            Some((_, bytes)) => return number(&bytes),
            None => sleep_and_pump(end),
        }
    }
}

fn returning_room_wakes_a_refused_sender(cx: &Context) -> Outcome {
    cx.needs(Capabilities::RELIABLE)?;
    let mut rig = Rig::new(cx)?;
    let filled = rig.fill(rig.ab);
    let (len, total) = (cx.info.limits.packet.min(8192), filled * 2 + 10);
    apart(
        &mut rig,
        |end, conn| (filled..total).for_each(|id| _ = send_or_sleep(end, conn, &packet(id, len))),
        |end, _| {
            thread::sleep(GLANCE);
            (0..total).for_each(|id| assert_eq!(receive_or_sleep(end), id));
        },
    );
    Ok(())
}

fn ping_pong(rig: &mut Rig, rounds: u32) {
    apart(
        rig,
        |end, conn| {
            for id in 0..rounds {
                send_or_sleep(end, conn, &packet(id, 8));
                assert_eq!(receive_or_sleep(end), id);
            }
        },
        |end, conn| {
            for _ in 0..rounds {
                let id = receive_or_sleep(end);
                send_or_sleep(end, conn, &packet(id, 8));
            }
        },
    );
}

fn ends_that_only_sleep_can_meet(cx: &Context) -> Outcome {
    cx.needs(Capabilities::RELIABLE)?;
    let mut rig = Rig::new(cx)?;
    for _ in 0..4 {
        (rig.ab, rig.ba) = rig.join(false)?;
        ping_pong(&mut rig, 1);
        rig.turn();
    }
    Ok(())
}

fn no_wake_up_is_lost_between_threads(cx: &Context) -> Outcome {
    cx.needs(Capabilities::RELIABLE)?;
    ping_pong(&mut Rig::new(cx)?, 500);
    Ok(())
}

fn a_completion_wakes_its_poster(cx: &Context) -> Outcome {
    cx.needs(Capabilities::GATHER)?;
    let mut rig = Rig::new(cx)?;
    let len = cx.info.limits.gather.min(1 << 20);
    let (block, _) = rig.blocks(len, Access::empty(), Access::empty())?;
    block.set(0, &packet(0, len));
    let post = |end: &mut End, conn| {
        // SAFETY: the block is never freed or changed.
        end.post(conn, |raw, token| unsafe { raw.gather(conn, &[], block.span(0, len), token) })
    };
    apart(
        &mut rig,
        |end, conn| {
            for _ in 0..8 {
                let token = loop {
                    match post(end, conn).expect("a gather") {
                        Some(token) => break token,
                        None => sleep_and_pump(end),
                    }
                };
                while !end.done.contains_key(&token) {
                    sleep_and_pump(end);
                }
            }
        },
        |_, _| (),
    );
    Ok(())
}
