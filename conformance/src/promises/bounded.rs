//! Promise 4: a flood costs the receiver its budget and no more, and hides nothing.

use std::time::{Duration, Instant};

use weft::{Atomic, AtomicOp, Result, Rights, Selector};

use super::side::{Side, expect, meet};
use crate::{
    harness::{Context, Outcome, cases},
    pattern,
    system::{GLANCE, memory, steady_memory, until},
};

cases![
    a_flood_of_tiny_messages_stays_within_the_budget_and_loses_none,
    a_receive_and_a_probe_reach_past_a_flood,
    remote_memory_and_channels_flow_past_a_blocked_sender,
    a_flooding_peer_leaves_the_others_their_share,
    both_sides_send_large_messages_and_wait_only_for_their_own,
    more_senders_than_the_budget_has_room_for_all_get_their_turn,
];

const BUDGET: u64 = 64 << 10;

fn a_flood_of_tiny_messages_stays_within_the_budget_and_loses_none(cx: &Context) -> Outcome {
    const BATCH: u64 = 1000;
    // The default takes seconds to fill.
    let budget = if cx.budget().is_some() { 256 << 10 } else { 64 << 20 };
    cx.pair_with(
        [&cx.with("budget", budget)?; 2],
        |a| {
            steady_memory();
            let before = memory("VmRSS");
            a.other.sync();
            let accepted = a.other.hear();
            let (stored, grown) =
                (a.stat("unmatched_bytes"), memory("VmRSS").saturating_sub(before));
            assert!(stored <= budget, "{stored} bytes are stored under a budget of {budget}");
            // Beyond the budget, only the provider's own buffers and the program's pages are touched.
            let fixed = a.stat("receive_buffer_bytes") + (8 << 20);
            assert!(grown as u64 <= budget + fixed, "grew by {grown} under a budget of {budget}");
            let mut count = 0;
            for number in 0_u64.. {
                let mut bytes = [0; 8];
                if a.ep.recv(Selector::ANY, &mut bytes)?.len == 0 {
                    break;
                }
                assert_eq!(u64::from_le_bytes(bytes), number);
                count += 1;
            }
            assert_eq!(a.other.hear(), count);
            cx.note(format_args!(
                "{count} messages; blocked after {accepted}, having grown by {} KiB under {} KiB",
                grown >> 10,
                budget >> 10
            ));
            Ok(())
        },
        |b| {
            b.other.sync();
            let (mut sent, mut last) = (0_u64, Instant::now());
            until("the sender to be blocked", || {
                while b.ep.try_send(b.peer, sent, &sent.to_le_bytes()).expect("a live peer") {
                    assert!(sent < budget, "more messages were taken than the budget has bytes");
                    (sent, last) = (sent + 1, Instant::now());
                }
                b.ep.progress();
                sent > 0 && last.elapsed() > GLANCE
            });
            b.other.tell(sent);
            for _ in cx.bulk(2, 10_000_000_u64.saturating_sub(sent).div_ceil(BATCH)) {
                (sent..sent + BATCH).try_for_each(|n| b.ep.send(b.peer, n, &n.to_le_bytes()))?;
                sent += BATCH;
            }
            b.ep.send(b.peer, 0, &[])?;
            b.other.tell(sent);
            Ok(())
        },
    )
}

/// Posts many times what [`BUDGET`] holds, with tags from 1,000 on. Returns how many.
pub(super) fn flood(side: &mut Side) -> u64 {
    (1000..3000).map(|tag| side.post(tag, 200)).count() as u64
}

pub(super) fn drain(side: &mut Side) -> Result<()> {
    (1000..3000).try_for_each(|tag| side.expect_next(tag, 200))
}

fn a_receive_and_a_probe_reach_past_a_flood(cx: &Context) -> Outcome {
    cx.pair_with(
        [&cx.with("budget", BUDGET)?; 2],
        |a| {
            let early = a.ep.post_recv(4, vec![0; 8], 0);
            a.other.sync();
            a.other.sync();
            assert_eq!(a.ep.probe(1)?.len, 8);
            a.expect(2, cx.large())?;
            until("a repeated probe", || a.ep.try_probe(3).expect("a probe").is_some());
            expect(&mut a.ep, Selector::tag(3).ignore(2), 1, 8)?;
            a.expect(3, 8)?;
            pattern::check(4, &a.finish(early)?.memory.into_vec());
            assert!(a.stat("unmatched_bytes") <= BUDGET);
            Ok(drain(a)?)
        },
        |b| {
            b.other.sync();
            let count = flood(b) as usize;
            (1..=4).for_each(|tag| _ = b.post(tag, if tag == 2 { cx.large() } else { 8 }));
            b.other.sync();
            b.complete(count + 4)?;
            assert!(b.stat("envelopes_offered") > 0, "the flood never blocked its sender");
            Ok(())
        },
    )
}

fn remote_memory_and_channels_flow_past_a_blocked_sender(cx: &Context) -> Outcome {
    let len = cx.large();
    cx.pair_with(
        [&cx.with("budget", BUDGET)?; 2],
        |a| {
            let key = a.key();
            let count = flood(a) as usize;
            a.ep.write(a.peer, key, 8, &pattern::make(5, len))?;
            assert_eq!(a.ep.atomic(a.peer, key, 0, Atomic::u64(AtomicOp::Add(1)))?, 0);
            let mut bytes = vec![0; len];
            a.ep.read(a.peer, key, 8, &mut bytes)?;
            pattern::check(5, &bytes);
            let channel = a.channel(1, len)?;
            a.ep.channel_send(channel, &bytes)?;
            let sent = std::iter::from_fn(|| a.ep.poll()).count();
            assert!(sent < count, "the flood never blocked its sender");
            a.other.sync();
            Ok(a.complete(count - sent)?)
        },
        |b| {
            b.share(vec![0; len + 8], Rights::all())?;
            let (channel, mut bytes) = (b.channel(1, len)?, vec![0; len]);
            b.ep.channel_recv(channel, &mut bytes)?;
            pattern::check(5, &bytes);
            b.other.sync();
            Ok(drain(b)?)
        },
    )
}

fn a_flooding_peer_leaves_the_others_their_share(cx: &Context) -> Outcome {
    let config = cx.with("budget", BUDGET)?;
    cx.group(
        2,
        |others| {
            let mut ep = weft::Fabric::open(config.clone())?.endpoint()?;
            meet(&mut ep, &mut others[0])?;
            others[0].sync();
            until("the flood", || ep.stats().get("unmatched_bytes") > BUDGET / 8);
            ep.wait(Some(Duration::from_millis(20)));
            let modest = meet(&mut ep, &mut others[1])?;
            // Its sends complete with no receive posted.
            others[1].sync();
            assert!(ep.stats().get("unmatched_bytes") <= BUDGET);
            (0..10).try_for_each(|tag| expect(&mut ep, Selector::ANY.from(modest), tag, 100))?;
            (1000..3000).try_for_each(|tag| expect(&mut ep, Selector::ANY, tag, 200))?;
            others.iter_mut().for_each(|other| other.sync());
            Ok(())
        },
        |rank, lead| {
            Side::meet(&config, lead)?.play(|b| {
                let posted = if rank == 0 { flood(b) } else { 0 };
                if rank == 1 {
                    (0..10).try_for_each(|tag| b.send(tag, 100))?;
                }
                b.other.sync();
                Ok(b.complete(posted as usize)?)
            })
        },
    )
}

fn both_sides_send_large_messages_and_wait_only_for_their_own(cx: &Context) -> Outcome {
    let sizes = [cx.policies.eager_limit + 1, cx.large(), 2 << 20];
    let part = |side: &mut Side| {
        (0..).zip(sizes).try_for_each(|(tag, len)| side.send(tag, len))?;
        side.other.sync();
        Ok((0..).zip(sizes).try_for_each(|(tag, len)| side.expect_next(tag, len))?)
    };
    cx.pair(part, part)
}

fn more_senders_than_the_budget_has_room_for_all_get_their_turn(cx: &Context) -> Outcome {
    let fabric = weft::Fabric::open(cx.with("budget", "4 KiB")?)?;
    let mut receiver = fabric.endpoint()?;
    let mut senders = Vec::new();
    for _ in 0..6 {
        let mut ep = fabric.endpoint()?;
        senders.push((ep.connect(&receiver.address())?, ep));
    }
    let len = cx.policies.eager_limit.min(256);
    // In turn, so that the credit is always with peers that have fallen silent.
    for tag in 0..24 {
        let (peer, ep) = &mut senders[5 - tag as usize % 6];
        for _ in 0..4 {
            until("credit", || {
                ep.progress();
                ep.try_send(*peer, tag, &pattern::make(tag, len)).expect("a live peer")
            });
            expect(&mut receiver, Selector::ANY, tag, len)?;
        }
    }
    Ok(())
}
