//! Messages on each side of every protocol switch, and beyond 4 GiB.

use std::time::Instant;

use rustix::{
    fs::{MemfdFlags, ftruncate, memfd_create},
    mm::{MapFlags, ProtFlags, mmap},
};
use weft::Rendezvous;
use weft_core::Capabilities;

use super::side::Side;
use crate::{
    harness::{Context, Outcome, cases, skip},
    pattern::{self, around},
    system::Pages,
};

cases![
    every_switch_with_the_default_rendezvous,
    every_switch_with_a_read_rendezvous,
    every_switch_with_a_write_rendezvous,
    every_switch_with_a_pipelined_rendezvous,
    every_switch_with_a_rendezvous_from_both_sides,
    peers_may_differ_in_their_eager_limits,
    a_message_beyond_4_gib_arrives_whole,
];

fn sizes(cx: &Context) -> Vec<usize> {
    let (limits, policies) = (cx.info.limits, cx.policies);
    let packets = [limits.inline, limits.packet, limits.gather, policies.inline_limit];
    // A packet holds a head of 16 bytes, or of 24 with user data.
    let payloads = packets.iter().flat_map(|len| [0, 16, 24].map(|head| len.saturating_sub(head)));
    let mut edges: Vec<_> = payloads.collect();
    edges.extend([1, policies.eager_limit, limits.transfer, 1 << 20]);
    // Each process measures its own limit for mapped memory, and both need the same list.
    edges.extend((9..16).map(|bits| 1 << bits).filter(|_| cx.has(Capabilities::MAP)));
    around(&edges, 0, (1 << 20) + 1)
}

/// Sends each size from and into changing kinds of memory, before and after its receive is posted.
fn sweep(cx: &Context, configs: [&weft::Config; 2], then: impl FnOnce(&mut Side)) -> Outcome {
    let sizes = sizes(cx);
    let plan = |round: u64| {
        let (pass, at) = (round as usize / sizes.len(), round as usize % sizes.len());
        let mix = pass + at * 7;
        (sizes[at], mix % 4, mix / 4 % 4, (mix / 16 + mix).is_multiple_of(2))
    };
    let all = sizes.len() as u64;
    cx.pair_with(
        configs,
        |a| {
            let rounds = a.lead_rounds(cx.bulk(all, 32 * all), |a, round| {
                let (len, kind, _, expected) = plan(round);
                cx.step(format_args!("{:?}", plan(round)));
                if expected {
                    a.other.sync();
                }
                let tag = weft::Tag::new(round);
                let tag = if round / all % 2 == 1 { tag.with_data(1) } else { tag };
                let memory = a.memory(kind, pattern::make(round, len))?;
                let op = a.ep.post_send(a.peer, tag, memory, 0);
                // Once the send is complete, its memory is free.
                let mut memory = a.finish(op)?.memory;
                memory.as_mut_slice().unwrap_or_default().fill(0xee);
                Ok(())
            })?;
            cx.note(format_args!("{all} sizes in {rounds} messages"));
            then(a);
            Ok(())
        },
        |b| {
            Ok(b.follow_rounds(|b, round| {
                let (len, _, kind, expected) = plan(round);
                if !expected {
                    b.ep.probe(round)?;
                }
                let memory = b.memory(kind, vec![0; len + 3])?;
                let op = b.ep.post_recv(round, memory, 0);
                if expected {
                    b.other.sync();
                }
                let done = b.finish(op)?;
                let bytes = done.memory.into_vec();
                assert_eq!((done.envelope.len, &bytes[len..]), (len, &[0; 3][..]));
                pattern::check(round, &bytes[..len]);
                Ok(())
            })?)
        },
    )
}

fn every_switch(cx: &Context, policy: Rendezvous) -> Outcome {
    let Some(config) = cx.with_rendezvous(policy) else {
        return skip("the provider lacks the remote access for it");
    };
    sweep(cx, [&config; 2], |a| {
        assert!(a.stat("eager_sends") > 0 && a.stat("rendezvous_sends") > 0, "{:?}", a.ep.stats());
        let pushes = matches!(policy, Rendezvous::Write | Rendezvous::Both);
        let wrote = a.stat("bytes_written") > 0;
        assert!(!wrote || pushes || policy == Rendezvous::Auto, "{policy:?} wrote");
        if pushes && !wrote {
            cx.note("the host allowed no direct write");
        }
    })
}

fn every_switch_with_the_default_rendezvous(cx: &Context) -> Outcome {
    every_switch(cx, Rendezvous::Auto)
}

fn every_switch_with_a_read_rendezvous(cx: &Context) -> Outcome {
    every_switch(cx, Rendezvous::Read)
}

fn every_switch_with_a_write_rendezvous(cx: &Context) -> Outcome {
    every_switch(cx, Rendezvous::Write)
}

fn every_switch_with_a_pipelined_rendezvous(cx: &Context) -> Outcome {
    every_switch(cx, Rendezvous::Pipeline)
}

fn every_switch_with_a_rendezvous_from_both_sides(cx: &Context) -> Outcome {
    every_switch(cx, Rendezvous::Both)
}

fn peers_may_differ_in_their_eager_limits(cx: &Context) -> Outcome {
    let (most, none) = (cx.with("eager_limit", "1 MiB")?, cx.with("eager_limit", 0)?);
    sweep(cx, [&most, &none], |_| ())
}

/// Not a divisor of 4 GiB, so that an offset that wraps lands on other bytes.
const TILE: usize = 3 << 20;
const TILES: usize = (4 << 30) / TILE + 2;

/// Over 4 GiB of addresses on three tiles of memory: the first, the last, and all between them.
fn aliased() -> Pages {
    let pages = Pages::new(0, TILES * TILE);
    let file = memfd_create("tile", MemfdFlags::CLOEXEC).expect("a memory file");
    ftruncate(&file, TILE as u64).expect("room for a tile");
    let flags = MapFlags::SHARED | MapFlags::FIXED | MapFlags::POPULATE;
    for tile in 1..TILES - 1 {
        // SAFETY: this replaces a part of `pages`, which nothing has borrowed yet.
        unsafe {
            let at = pages.0.cast::<u8>().add(tile * TILE).as_ptr().cast();
            mmap(at, TILE, ProtFlags::READ | ProtFlags::WRITE, flags, &file, 0).expect("a mapping");
        }
    }
    pages
}

fn a_message_beyond_4_gib_arrives_whole(cx: &Context) -> Outcome {
    const SAMPLE: usize = 4 << 20;
    let marks = [(0, 1), (1, 2), (TILES - 1, 3)];
    cx.pair(
        |a| {
            let sample = vec![1; SAMPLE];
            let mut fastest = std::time::Duration::MAX;
            for _ in 0..2 {
                let start = Instant::now();
                a.ep.send(a.peer, 0, &sample)?;
                fastest = fastest.min(start.elapsed());
            }
            let estimate = fastest * (TILES * TILE / SAMPLE) as u32;
            if cx.budget().is_some_and(|budget| estimate > budget * 10) {
                return skip(format!("it would take about {estimate:.0?}; a full run has it"));
            }
            a.other.sync();
            let mut pages = aliased();
            for (tile, seed) in marks {
                pattern::fill(seed, &mut pages.as_mut()[tile * TILE..][..TILE]);
            }
            Ok(a.ep.send(a.peer, 1, pages.as_mut())?)
        },
        |b| {
            let mut sample = vec![0; SAMPLE];
            (0..2).try_for_each(|_| b.ep.recv(0, &mut sample).map(drop))?;
            b.other.sync();
            let mut pages = aliased();
            assert_eq!(b.ep.recv(1, pages.as_mut())?.len, TILES * TILE);
            for (tile, seed) in marks {
                pattern::check(seed, &pages.as_mut()[tile * TILE..][..TILE]);
            }
            Ok(())
        },
    )
}
