//! The real ring and bell, on modelled memory, in every order that `loom` can find:
//! `RUSTFLAGS="--cfg loom" cargo test -p weft-shm --test loom`.
//!
//! The model knows no `membarrier`. That call acts as a fence on both sides, which is what is checked.
#![cfg(loom)]
#![allow(dead_code)]

mod area;
#[path = "../../src/bell.rs"]
mod bell;
#[path = "../../src/ring.rs"]
mod ring;
#[path = "../../src/trial.rs"]
mod trial;

/// Sizes at which a few packets fill everything and wrap.
mod layout {
    pub const RING: u32 = 128;
    pub const INLINE: usize = 56;
    pub const BULK: u32 = 128;
    pub const PACKET: usize = 64;
    pub const STRIDE: u32 = 32;
    pub const WINDOW: u32 = 64;
    pub const FETCHED: u32 = 64;
}

mod cpu {
    #[derive(Clone, Copy)]
    pub struct Barrier;

    impl Barrier {
        pub fn light(self) {
            loom::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        }
    }

    pub fn claim(_: *const u8) {}
}

use std::{ptr::NonNull, sync::Arc};

use loom::sync::{Condvar, Mutex};

use crate::{
    area::{Area, Memory},
    bell::{Bell, Request},
    cpu::Barrier,
    ring::{Consumer, Lane, Producer, Traffic},
};

/// An endpoint's bell, and its socket. A lost wake-up is a deadlock, which `loom` reports.
#[derive(Clone)]
struct Sleeper {
    bell: Area,
    socket: Arc<(Mutex<bool>, Condvar)>,
}

impl Sleeper {
    fn new(memory: &Memory) -> Self {
        Self { bell: memory.area(Bell::SIZE), socket: Arc::default() }
    }

    fn announce(&self, id: usize) {
        if Bell::new(self.bell).ring(id) {
            *self.socket.0.lock().unwrap() = true;
            self.socket.1.notify_one();
        }
    }

    /// The steps of `arm` that need no ring, and the sleep after it.
    fn sleep(&self) {
        let bell = Bell::new(self.bell);
        if bell.sleep() {
            let mut readable = self.socket.0.lock().unwrap();
            while !std::mem::take(&mut *readable) {
                readable = self.socket.1.wait(readable).unwrap();
            }
        }
        bell.rise();
    }

    /// Notes a ring, and renews the request.
    fn ask(&self, request: &mut Request) {
        if Bell::new(self.bell).answer().count() > 0 {
            request.answered();
        }
        if request.make() {
            Barrier.light();
        }
    }
}

fn ends(memory: &Memory) -> (Producer, Consumer) {
    let lane = Lane {
        consumed: memory.area(8),
        wants_packets: memory.area(8),
        wants_room: memory.area(8),
        records: memory.area(256),
        bulk: memory.area(256),
    };
    (Producer::new(lane, Barrier), Consumer::new(lane, Barrier))
}

/// `None` if refused, else whether to announce.
fn send(
    memory: &Memory,
    producer: &mut Producer,
    len: usize,
    fill: u8,
    traffic: Traffic,
) -> Option<bool> {
    if len <= layout::INLINE {
        memory.fill(producer.reserve_inline(len)?, fill);
        Some(producer.commit_inline(len))
    } else {
        memory.fill(producer.reserve_bulk(len, 0)?, fill);
        Some(producer.commit_bulk(len, 0, traffic))
    }
}

fn check(preemptions: usize, model: impl Fn(&Arc<Memory>) + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.check(move || model(&Arc::default()));
}

/// Both ends sleep whenever they cannot go on.
fn transfer(lens: &'static [usize], traffic: Traffic) {
    check(2, move |memory| {
        let (mut producer, mut consumer) = ends(memory);
        let (sender, receiver) = (Sleeper::new(memory), Sleeper::new(memory));
        let theirs = (memory.clone(), sender.clone(), receiver.clone());
        let thread = loom::thread::spawn(move || {
            let (memory, sender, receiver) = theirs;
            for (fill, &len) in (1..).zip(lens) {
                let due = loop {
                    if let Some(due) = send(&memory, &mut producer, len, fill, traffic) {
                        break due;
                    }
                    sender.ask(&mut producer.request);
                    if !producer.may_retry() {
                        sender.sleep();
                    }
                };
                if due {
                    receiver.announce(0);
                }
            }
        });
        for (fill, &len) in (1..).zip(lens) {
            let read = |packet: NonNull<[u8]>| assert_eq!(memory.read(packet), vec![fill; len]);
            while consumer.take(1, read).unwrap().packets == 0 {
                receiver.ask(&mut consumer.request);
                if !consumer.is_ready() {
                    receiver.sleep();
                }
            }
            if consumer.release() {
                sender.announce(0);
            }
        }
        thread.join().unwrap();
        assert!(!consumer.is_ready());
    });
}

#[test]
fn records_wrap_over_old_payload_with_no_race_or_lost_wake_up() {
    transfer(&[56, 8, 8, 8, 8], Traffic::Stream);
}

#[test]
fn bulk_is_reused_only_after_its_release() {
    transfer(&[64, 64, 64], Traffic::Stream);
}

#[test]
fn both_ends_agree_on_a_rewind() {
    transfer(&[64, 60, 64], Traffic::Turns);
}

#[test]
fn parked_rings_surface_whoever_rings_first() {
    check(2, |memory| {
        let receiver = Sleeper::new(memory);
        let (mut consumers, mut threads) = (Vec::new(), Vec::new());
        for id in 0..2 {
            let (mut producer, consumer) = ends(memory);
            let (memory, receiver) = (memory.clone(), receiver.clone());
            consumers.push(consumer);
            threads.push(loom::thread::spawn(move || {
                if send(&memory, &mut producer, 8, 1, Traffic::Stream).unwrap() {
                    receiver.announce(id);
                }
            }));
        }
        assert!(consumers.iter_mut().all(|consumer| consumer.request.make()));
        Barrier.light();
        // After this one look, a ring is read only if its bit says so.
        let mut waiting: Vec<_> = (0..2).filter(|id| !consumers[*id].is_ready()).collect();
        while !waiting.is_empty() {
            receiver.sleep();
            for id in Bell::new(receiver.bell).answer() {
                assert!(consumers[id].is_ready());
                waiting.retain(|other| *other != id);
            }
        }
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
}
