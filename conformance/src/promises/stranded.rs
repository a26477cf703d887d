//! Promise 5: what was sent needs no further call to leave, and closing flushes it.

use std::time::{Duration, Instant};

use weft::{ErrorKind, Selector};

use super::{
    bounded::{drain, flood},
    channels::exchange,
    side::{Landing, Side, departure, expect, fails},
};
use crate::harness::{Context, Outcome, cases};

cases![
    a_burst_leaves_while_its_sender_makes_no_call,
    posted_transfers_finish_while_neither_side_calls,
    closing_delivers_what_was_posted,
    closing_before_the_connection_is_up_delivers_too,
    closing_with_no_credit_and_a_live_peer_keeps_its_deadline,
    closing_with_no_credit_and_a_stopped_peer_keeps_its_deadline,
    closing_with_no_credit_and_a_dead_peer_does_not_wait,
    two_sides_that_have_received_everything_both_close_cleanly,
];

fn a_burst_leaves_while_its_sender_makes_no_call(cx: &Context) -> Outcome {
    let count = |round: u64| [1, 2, 3, 50, 1000][round as usize % 5];
    cx.pair(
        |a| {
            let mut delays = Vec::new();
            a.lead_rounds(0..15, |a, round| {
                (0..count(round)).try_for_each(|tag| a.send(tag, 16))?;
                let sent = Instant::now();
                a.other.sync();
                delays.push(sent.elapsed());
                Ok(())
            })?;
            delays.sort();
            let median = delays[delays.len() / 2];
            cx.within(Instant::now() - median, Duration::from_millis(3));
            cx.note(format_args!("half of the bursts had arrived within {median:.1?}"));
            Ok(())
        },
        |b| {
            Ok(b.follow_rounds(|b, round| {
                (0..count(round)).try_for_each(|tag| b.expect_next(tag, 16))?;
                b.other.sync();
                Ok(())
            })?)
        },
    )
}

fn posted_transfers_finish_while_neither_side_calls(cx: &Context) -> Outcome {
    let len = cx.large() * 4;
    for (_, config) in cx.each_rendezvous() {
        cx.pair_with(
            [&config; 2],
            |a| {
                let landing = Landing::new(1, len, len);
                let op = a.ep.post_recv(1, landing.memory(), 0);
                a.other.sync();
                landing.watch();
                a.other.sync();
                Ok(a.finish(op).map(drop)?)
            },
            |b| {
                b.other.sync();
                b.post(1, len);
                b.other.sync();
                Ok(b.complete(1)?)
            },
        )?;
    }
    Ok(())
}

fn closing_delivers_what_was_posted(cx: &Context) -> Outcome {
    for by_drop in [false, true] {
        cx.pair_with(
            [&cx.with("budget", "64 KiB")?.set("close_timeout", "60s")?; 2],
            |a| {
                flood(a);
                a.post(1, cx.large());
                a.other.sync();
                let ep = a.take()?;
                if !by_drop {
                    ep.close()?;
                }
                Ok(())
            },
            |b| {
                b.other.sync();
                drain(b)?;
                b.expect_next(1, cx.large())?;
                assert_eq!(departure(&mut b.ep, b.peer).kind(), ErrorKind::PeerLost);
                Ok(())
            },
        )?;
    }
    Ok(())
}

fn closing_before_the_connection_is_up_delivers_too(cx: &Context) -> Outcome {
    let (mut a, mut b) = (cx.endpoint()?, cx.endpoint()?);
    let peer = a.add_peer(&b.address());
    a.post_send(peer, 1, crate::pattern::make(1, 100), 0);
    a.post_send(peer, 2, crate::pattern::make(2, cx.large()), 0);
    a.close()?;
    expect(&mut b, Selector::ANY, 1, 100)?;
    Ok(expect(&mut b, Selector::ANY, 2, cx.large())?)
}

/// Floods a peer that receives nothing, does `harm` to it, and closes.
fn close_blocked(
    cx: &Context,
    harm: fn(&mut Side),
    deadline: Duration,
    kind: ErrorKind,
) -> Outcome {
    cx.pair_with(
        [&cx.with("budget", "4 KiB")?; 2],
        |a| {
            flood(a);
            a.ep.peer(a.peer).expect("the peer is there until it is harmed");
            let ep = a.take()?;
            harm(a);
            let start = Instant::now();
            fails(ep.close_within(deadline), kind);
            cx.within(start, deadline.min(Duration::from_millis(500)) * 2);
            if cx.needs_processes().is_ok() && !a.other.is_killed() {
                a.other.resume();
            }
            Ok(())
        },
        |b| {
            departure(&mut b.ep, b.peer);
            // What did arrive is a prefix.
            for tag in (1000..).take(b.stat("unmatched_messages") as usize) {
                b.expect_next(tag, 200)?;
            }
            Ok(())
        },
    )
}

const DEADLINE: Duration = Duration::from_millis(100);

fn closing_with_no_credit_and_a_live_peer_keeps_its_deadline(cx: &Context) -> Outcome {
    close_blocked(cx, |_| (), DEADLINE, ErrorKind::TimedOut)
}

fn closing_with_no_credit_and_a_stopped_peer_keeps_its_deadline(cx: &Context) -> Outcome {
    cx.needs_processes()?;
    close_blocked(cx, |a| a.other.stop(), DEADLINE, ErrorKind::TimedOut)
}

fn closing_with_no_credit_and_a_dead_peer_does_not_wait(cx: &Context) -> Outcome {
    cx.needs_processes()?;
    close_blocked(cx, |a| a.other.kill(), Duration::from_secs(60), ErrorKind::PeerLost)
}

fn two_sides_that_have_received_everything_both_close_cleanly(cx: &Context) -> Outcome {
    let part = |side: &mut Side, len| {
        let channel = side.ep.open_channel(side.peer, 1, len)?;
        exchange(side, (channel, len), 0, len)?;
        side.post(1, len);
        side.expect(1, len)?;
        Ok(side.take()?.close()?)
    };
    for round in 0..if cx.budget().is_some() { 6 } else { 1000 } {
        let len = [8, cx.large()][round % 2];
        cx.pair(|a| part(a, len), |b| part(b, len))?;
    }
    Ok(())
}
