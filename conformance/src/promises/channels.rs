//! Channels, on lanes and emulated.

use weft::{ChannelId, ErrorKind, Result, Selector};
use weft_core::Capabilities;

use super::side::{Landing, Side, fails};
use crate::{
    harness::{Context, Outcome, cases, skip},
    pattern,
    system::for_a_glance,
};

cases![
    messages_of_every_size_keep_their_order_both_ways,
    a_stalled_channel_holds_up_nothing_else,
    data_lands_while_neither_side_calls_in_either_order,
    a_lane_copies_nothing_and_needs_no_control_message,
    channels_beyond_the_lane_limit_are_emulated,
    a_wrong_size_fails_that_operation_alone,
    closing_a_channel_ends_its_operations_on_both_sides,
];

/// Sends payload `seed` and receives the other side's.
#[track_caller]
pub(super) fn exchange(
    side: &mut Side,
    (channel, largest): (ChannelId, usize),
    seed: u64,
    len: usize,
) -> Result<()> {
    let room = side.memory(seed as usize / 4, vec![0; largest])?;
    let message = side.memory(seed as usize, pattern::make(seed, len))?;
    let send = side.ep.post_channel_send(channel, message, 0);
    let receive = side.ep.post_channel_recv(channel, room, 0);
    let done = side.finish(receive)?;
    assert_eq!((done.envelope.peer, done.envelope.len), (side.peer, len));
    pattern::check(seed, &done.memory.into_vec()[..len]);
    side.finish(send).map(drop)
}

fn messages_of_every_size_keep_their_order_both_ways(cx: &Context) -> Outcome {
    let largest = cx.large();
    let sizes = [0, 1, 300, cx.info.limits.packet.min(largest), largest];
    let part = |side: &mut Side| {
        let channel = side.ep.open_channel(side.peer, u64::MAX, largest)?;
        (0..16).try_for_each(|n| exchange(side, (channel, largest), n, sizes[n as usize % 5]))?;
        for seed in 0..100 {
            side.ep.post_channel_send(channel, pattern::make(seed, seed as usize), 0);
        }
        let mut bytes = vec![0; largest];
        for seed in 0..100 {
            assert_eq!(side.ep.channel_recv(channel, &mut bytes)?, seed as usize);
            pattern::check(seed, &bytes[..seed as usize]);
        }
        assert!(side.ep.try_probe(Selector::ANY)?.is_none(), "a channel's message had a tag");
        Ok(side.complete(100)?)
    };
    cx.pair(part, part)
}

fn a_stalled_channel_holds_up_nothing_else(cx: &Context) -> Outcome {
    let others_flow = |side: &mut Side| {
        let free = side.channel(2, 4096)?;
        (0..10).try_for_each(|seed| exchange(side, (free, 4096), seed, 4096))?;
        side.send(1, 100)?;
        side.expect(1, 100)
    };
    cx.pair(
        |a| {
            let stalled = a.channel(1, 4096)?;
            (0..200).for_each(|n| _ = a.ep.post_channel_send(stalled, pattern::make(n, 4096), 0));
            others_flow(a)?;
            a.stays_quiet();
            a.other.sync();
            Ok(a.complete(200)?)
        },
        |b| {
            let (stalled, mut bytes) = (b.channel(1, 4096)?, [0; 4096]);
            others_flow(b)?;
            b.other.sync();
            for seed in 0..200 {
                b.ep.channel_recv(stalled, &mut bytes)?;
                pattern::check(seed, &bytes);
            }
            Ok(())
        },
    )
}

fn data_lands_while_neither_side_calls_in_either_order(cx: &Context) -> Outcome {
    let largest = cx.large();
    let rounds = [(true, 64), (true, largest), (false, 64), (false, largest)];
    // The side that goes first has been away for a while when the other posts.
    let in_turn = |side: &mut Side, first: bool, post: &mut dyn FnMut(&mut Side)| {
        if first {
            post(side);
            for_a_glance(|| ());
        }
        side.other.sync();
        if !first {
            post(side);
        }
    };
    cx.pair(
        |a| {
            let channel = a.channel(1, largest)?;
            for (receive_first, len) in rounds {
                let landing = Landing::new(len as u64, len, largest);
                let mut post =
                    |a: &mut Side| _ = a.ep.post_channel_recv(channel, landing.memory(), 0);
                in_turn(a, receive_first, &mut post);
                landing.watch();
                a.other.sync();
                a.complete(1)?;
            }
            Ok(())
        },
        |b| {
            let channel = b.channel(1, largest)?;
            for (receive_first, len) in rounds {
                let bytes = || pattern::make(len as u64, len);
                in_turn(b, !receive_first, &mut |b| {
                    _ = b.ep.post_channel_send(channel, bytes(), 0)
                });
                b.other.sync();
                b.complete(1)?;
            }
            Ok(())
        },
    )
}

fn a_lane_copies_nothing_and_needs_no_control_message(cx: &Context) -> Outcome {
    cx.needs(Capabilities::LANES)?;
    let largest = cx.large().min(cx.info.limits.transfer);
    let part = |side: &mut Side| {
        let channel = side.channel(1, largest)?;
        assert_eq!(side.ep.is_lane(channel)?, Some(true));
        exchange(side, (channel, largest), 0, 1)?;
        for_a_glance(|| _ = side.ep.progress());
        side.other.sync();
        let costs = |side: &mut Side| {
            ["control_frames", "bytes_copied_out", "bytes_copied_in"].map(|name| side.stat(name))
        };
        let before = (costs(side), side.stat("lane_messages"));
        for (seed, len) in [(0, 8), (1, 5000), (4, largest), (5, largest)] {
            exchange(side, (channel, largest), seed, len)?;
        }
        assert_eq!(costs(side), before.0);
        assert!(side.stat("lane_messages") >= before.1 + 4);
        Ok(())
    };
    cx.pair(part, part)
}

fn channels_beyond_the_lane_limit_are_emulated(cx: &Context) -> Outcome {
    cx.needs(Capabilities::LANES)?;
    let limit = cx.info.limits.lanes;
    if limit > 256 {
        return skip(format!("{limit} lanes are too many to open"));
    }
    let part = |side: &mut Side| {
        let open = |number| side.channel(number, 64);
        let channels = (0..limit as u64 + 2).map(open).collect::<Result<Vec<_>>>()?;
        let mut lanes = 0;
        for (seed, channel) in (0..).zip(channels) {
            exchange(side, (channel, 64), seed % 3, 64)?;
            lanes += usize::from(side.ep.is_lane(channel)? == Some(true));
        }
        assert_eq!(lanes, limit);
        Ok(())
    };
    cx.pair(part, part)
}

fn a_wrong_size_fails_that_operation_alone(cx: &Context) -> Outcome {
    let part = |side: &mut Side, disagreeing: usize| {
        let channel = side.channel(1, 100)?;
        fails(side.ep.channel_send(channel, &[0; 101]), ErrorKind::Invalid);
        fails(side.ep.channel_recv(channel, &mut [0; 99]), ErrorKind::Invalid);
        fails(side.ep.open_channel(side.peer, 1, 100), ErrorKind::Invalid);
        let odd = side.ep.open_channel(side.peer, 2, disagreeing);
        let error = odd.and_then(|odd| side.ep.channel_send(odd, &[0])).expect_err("they disagree");
        assert!(["111", "222"].iter().all(|size| error.to_string().contains(size)), "{error}");
        Ok(exchange(side, (channel, 100), 1, 100)?)
    };
    cx.pair(|a| part(a, 111), |b| part(b, 222))
}

fn closing_a_channel_ends_its_operations_on_both_sides(cx: &Context) -> Outcome {
    let part = |side: &mut Side, closes: bool| {
        let channel = side.channel(1, 64)?;
        let receive = side.ep.post_channel_recv(channel, vec![7; 64], 0);
        side.other.sync();
        if closes {
            side.ep.close_channel(channel);
        }
        let done = side.ep.wait_for(receive)?;
        assert_eq!(done.memory.into_vec(), [7; 64]);
        fails(done.result, ErrorKind::Closed);
        fails(side.ep.channel_send(channel, &[0]), ErrorKind::Closed);
        side.ep.close_channel(channel);
        // The number can be used again.
        let channel = side.channel(1, 128)?;
        Ok(exchange(side, (channel, 128), 1, 128)?)
    };
    cx.pair(|a| part(a, true), |b| part(b, false))
}
