//! Many peers at once, and many in turn.

use std::time::Instant;

use rustix::process::Resource;
use weft::{ErrorKind, Fabric, PeerEvent, Rights, Selector};
use weft_core::Capabilities;

use super::side::{Side, expect, fails};
use crate::{
    harness::{Context, Outcome, cases, skip},
    pattern,
    system::{PATIENCE, descriptors, mappings, memory, set_limit, steady_memory, until},
};

cases![
    one_endpoint_serves_a_thousand_peers,
    peers_come_and_go_and_leave_nothing_behind,
    a_hundred_thousand_operations_match_in_reverse_past_the_budget,
    allocated_and_exposed_memory_comes_and_goes_and_leaves_nothing_behind,
];

fn one_endpoint_serves_a_thousand_peers(cx: &Context) -> Outcome {
    set_limit(Resource::Nofile, None);
    cx.group(
        1,
        |others| {
            let (other, mut ep) = (&mut others[0], cx.endpoint()?);
            other.swap(ep.address())?;
            let count = other.hear();
            assert_eq!(ep.stats().get("peers"), count);
            for _ in 0..count {
                let (envelope, bytes) = ep.recv_bytes(Selector::ANY)?;
                ep.post_send(envelope.peer, envelope.tag, bytes, 0);
            }
            (0..count).try_for_each(|_| ep.wait(Some(PATIENCE)).expect("a completion").result)?;
            let mut left = 0;
            while left < count {
                let event = ep.wait_event(Some(PATIENCE)).expect("every peer's departure");
                left += u64::from(matches!(event, PeerEvent::Left(..)));
            }
            cx.note(format_args!("{count} peers"));
            Ok(())
        },
        |_, lead| {
            let fabric = Fabric::open(cx.config.clone())?;
            let server = lead.swap(fabric.endpoint()?.address())?;
            let mut clients = Vec::new();
            // Each client is an endpoint, and pins buffers of its own under the same limit.
            let pinnable = cx.info.limits.registered as u64 / (640 << 10);
            let most =
                if cx.has(Capabilities::REGISTRATION) { pinnable.clamp(4, 1000) } else { 1000 };
            for number in cx.bulk(4, most) {
                let client = fabric.endpoint().and_then(|mut ep| Ok((ep.connect(&server)?, ep)));
                clients.push(match client {
                    // A thousand endpoints in one process may need more than the host allows.
                    Err(error) if error.kind() == ErrorKind::Exhausted => {
                        return skip(format!("at peer {number}: {error}"));
                    }
                    client => client?,
                });
            }
            for (tag, (server, ep)) in (0..).zip(&mut clients) {
                ep.send(*server, tag, &pattern::make(tag, 200))?;
                ep.flush(*server)?;
            }
            lead.tell(clients.len() as u64);
            for (tag, (_, ep)) in (0..).zip(&mut clients) {
                expect(ep, Selector::ANY, tag, 200)?;
            }
            Ok(())
        },
    )
}

fn peers_come_and_go_and_leave_nothing_behind(cx: &Context) -> Outcome {
    let len = |visit: u64| if visit.is_multiple_of(4) { cx.large() } else { 8 };
    cx.group(
        1,
        |others| {
            let (other, mut ep) = (&mut others[0], cx.endpoint()?);
            other.swap(ep.address())?;
            let mut visit = |ep: &mut weft::Endpoint, visit| -> Outcome {
                other.tell(visit);
                let peer = ep.accept();
                assert!(peer.index() < 8, "peer ids are reused");
                expect(ep, Selector::ANY, visit, len(visit))?;
                if visit % 3 == 0 {
                    ep.disconnect(peer);
                } else {
                    // Like many a server, this one never reads its events.
                    ep.send(peer, visit, &[])?;
                    fails(ep.recv(Selector::ANY.from(peer), &mut []), ErrorKind::PeerLost);
                }
                other.sync();
                Ok(())
            };
            // Pools and the allocator reach their working size first.
            (0..6).try_for_each(|number| visit(&mut ep, number))?;
            steady_memory();
            let (before, start) = ((descriptors(), mappings(), memory("RssAnon")), Instant::now());
            let mut count = 0;
            for number in cx.bulk(6, 10_000) {
                visit(&mut ep, number)?;
                count += 1;
            }
            let each = start.elapsed() / count;
            until("descriptors and mappings to be released", || {
                ep.progress();
                descriptors() <= before.0 && mappings() <= before.1 + 2
            });
            let (grown, stats) = (memory("RssAnon").saturating_sub(before.2), ep.stats());
            assert!(grown < 3 << 19, "{count} peers left {grown} bytes behind");
            assert_eq!(["peers", "operations", "replay_bytes"].map(|name| stats.get(name)), [0; 3]);
            cx.note(format_args!("{count} peers, {each:.1?} each, {} KiB more", grown >> 10));
            other.tell(u64::MAX);
            Ok(())
        },
        |_, lead| {
            let fabric = Fabric::open(cx.config.clone())?;
            let server = lead.swap(fabric.endpoint()?.address())?;
            while let Some(visit) = Some(lead.hear()).filter(|visit| *visit != u64::MAX) {
                let mut ep = fabric.endpoint()?;
                let peer = ep.connect(&server)?;
                ep.send(peer, visit, &pattern::make(visit, len(visit)))?;
                // The answer, or the server hanging up.
                assert_eq!(ep.recv(Selector::ANY.from(peer), &mut []).is_ok(), visit % 3 > 0);
                drop(ep);
                lead.sync();
            }
            Ok(())
        },
    )
}

fn a_hundred_thousand_operations_match_in_reverse_past_the_budget(cx: &Context) -> Outcome {
    let count = if cx.budget().is_some() { 2000 } else { 100_000 };
    cx.pair_with(
        [&cx.with("budget", "64 KiB")?; 2],
        |a| {
            a.other.sync();
            (0..count).rev().for_each(|tag| _ = a.ep.post_recv(tag, vec![0; 24], tag));
            for _ in 0..count {
                let done = a.completion();
                done.result?;
                pattern::check(done.context, &done.memory.into_vec());
            }
            cx.note(format_args!("{count} at each end"));
            Ok(())
        },
        |b| {
            (0..count).for_each(|tag| _ = b.post(tag, 24));
            b.other.sync();
            b.complete(count as usize)?;
            let offered = b.stat("envelopes_offered");
            assert!(offered < 20 * count, "{offered} envelopes were replayed for {count} messages");
            Ok(())
        },
    )
}

fn allocated_and_exposed_memory_comes_and_goes_and_leaves_nothing_behind(cx: &Context) -> Outcome {
    let round = |side: &mut Side, round: u64| {
        let len = cx.policies.eager_limit + 1 + (round as usize * 7919) % 30_000;
        let (message, room) = (side.memory(2, pattern::make(round, len))?, side.fabric.alloc(len)?);
        let send = side.ep.post_send(side.peer, round, message, 0);
        let receive = side.ep.post_recv(round, room, 0);
        side.finish(send)?;
        let received = side.finish(receive)?.memory;
        let (ours, theirs) = (side.share(received, Rights::READ)?, side.key());
        let mut bytes = vec![0; len];
        side.ep.read(side.peer, theirs, 0, &mut bytes)?;
        pattern::check(round, &bytes);
        side.other.sync();
        side.ep.revoke(ours).map(drop)
    };
    cx.pair(
        |a| {
            steady_memory();
            let held = || (descriptors(), mappings(), memory("VmRSS"));
            let mut before = held();
            let count = a.lead_rounds(cx.bulk(24, 20_000), |a, number| {
                if number == 8 {
                    before = held();
                }
                round(a, number)
            })?;
            let after = held();
            // The provider's buffers are touched only bit by bit.
            let slack = 2 * a.stat("receive_buffer_bytes") as usize + (16 << 20);
            assert!(
                after.0 <= before.0 + 2 && after.1 <= before.1 + 12 && after.2 <= before.2 + slack,
                "descriptors, mappings and memory went from {before:?} to {after:?}"
            );
            cx.note(format_args!("{count} rounds"));
            Ok(())
        },
        |b| Ok(b.follow_rounds(round)?),
    )
}
