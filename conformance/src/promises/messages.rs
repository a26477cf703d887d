//! Tagged and untagged messages.

use std::{
    io::{IoSlice, IoSliceMut},
    sync::Arc,
    thread,
};

use weft::{Buffer, Bytes, ErrorKind, Fabric, Memory, Selector, Space, Tag};

use super::side::{MOMENT, Side, expect, fails, meet};
use crate::{
    harness::{Context, Outcome, cases},
    pattern,
    system::until,
};

cases![
    tags_masks_data_and_spaces_use_every_bit,
    a_mixed_stream_arrives_once_and_in_order_both_ways,
    any_source_sees_every_peer_and_a_directed_receive_only_one,
    a_probe_leaves_a_message_and_a_claim_takes_it,
    vectored_buffers_need_not_line_up,
    an_endpoint_can_send_to_itself,
    a_truncated_message_is_an_error_and_the_next_is_intact,
    kept_untagged_messages_stall_nothing,
    posted_operations_hand_back_the_memory_that_they_took,
    a_flush_means_delivered,
    threads_open_an_endpoint_each,
];

fn tags_masks_data_and_spaces_use_every_bit(cx: &Context) -> Outcome {
    let spaces = [Space(16), Space(255)];
    cx.pair(
        |a| {
            for bit in 0..64 {
                a.ep.send(a.peer, Tag::new(1 << bit).with_data(!(1 << bit)), &[bit])?;
            }
            a.ep.send(a.peer, u64::MAX, &[64])?;
            for space in spaces {
                a.ep.send(a.peer, Tag::new(1).in_space(space), &[space.0])?;
            }
            Ok(a.ep.send(a.peer, Tag::UNTAGGED, b"u")?)
        },
        |b| {
            let mut byte = [0];
            b.ep.recv(Selector::UNTAGGED, &mut byte)?;
            assert_eq!(&byte, b"u");
            assert_eq!(b.ep.recv(u64::MAX, &mut byte)?.data, None);
            for bit in (0..64).rev() {
                // Every other receive asks only that its own bit be set.
                let ignored = if bit % 2 == 0 { !(1 << bit) } else { 0 };
                let got =
                    b.ep.recv(Selector::tag(1 << bit | ignored).ignore(ignored), &mut byte)?;
                assert_eq!((got.peer, got.tag, got.data), (b.peer, 1 << bit, Some(!(1 << bit))));
                assert_eq!(byte, [bit]);
            }
            assert!(b.ep.try_probe(Selector::ANY)?.is_none(), "a wildcard saw into another space");
            for space in spaces.into_iter().rev() {
                b.ep.recv(Selector::ANY.in_space(space), &mut byte)?;
                assert_eq!(byte, [space.0]);
            }
            Ok(())
        },
    )
}

fn a_mixed_stream_arrives_once_and_in_order_both_ways(cx: &Context) -> Outcome {
    const BATCH: u64 = 64;
    let len = |tag: u64| {
        let mut random = fastrand::Rng::with_seed(tag);
        let most = [16, 300, 300, 5000, cx.large()][random.usize(..9) / 2];
        random.usize(..most)
    };
    let batch = |side: &mut Side, batch: u64| {
        let tags = batch * BATCH..(batch + 1) * BATCH;
        tags.clone().for_each(|tag| _ = side.post(tag, len(tag)));
        tags.into_iter().try_for_each(|tag| side.expect_next(tag, len(tag)))?;
        let mut done: Vec<_> = (0..BATCH).map(|_| side.completion()).collect();
        done.sort_by_key(|done| done.context);
        assert!(done.iter().map(|done| done.context % BATCH).eq(0..BATCH), "not once each");
        done.into_iter().try_for_each(|done| done.result)
    };
    cx.pair(
        |a| {
            let batches = a.lead_rounds(cx.bulk(2, 500), batch)?;
            cx.note(format_args!("{} messages each way", batches * BATCH));
            a.stays_quiet();
            Ok(())
        },
        |b| Ok(b.follow_rounds(batch)?),
    )
}

fn any_source_sees_every_peer_and_a_directed_receive_only_one(cx: &Context) -> Outcome {
    let len = |n: u64| if n % 10 == 9 { cx.large() } else { n as usize };
    cx.group(
        3,
        |others| {
            let mut ep = cx.endpoint()?;
            let peers: Vec<_> =
                others.iter_mut().map(|other| meet(&mut ep, other)).collect::<Result<_, _>>()?;
            expect(&mut ep, Selector::tag(5).from(peers[2]), 5, len(5))?;
            let mut next = [0; 3];
            for _ in 1..3 * 30 {
                let (envelope, bytes) = ep.recv_bytes(Selector::ANY)?;
                let rank = peers.iter().position(|peer| *peer == envelope.peer).expect("a peer");
                next[rank] += u64::from(rank == 2 && next[rank] == 5);
                assert_eq!((envelope.tag, bytes.len()), (next[rank], len(next[rank])));
                pattern::check(envelope.tag, &bytes);
                next[rank] += 1;
            }
            others.iter_mut().for_each(|other| other.sync());
            Ok(())
        },
        |_, lead| {
            Side::meet(&cx.config, lead)?.play(|b| Ok((0..30).try_for_each(|n| b.send(n, len(n)))?))
        },
    )
}

fn a_probe_leaves_a_message_and_a_claim_takes_it(cx: &Context) -> Outcome {
    for len in [10, cx.large()] {
        cx.pair(
            |a| {
                assert!(a.ep.try_probe(Selector::ANY)?.is_none());
                assert!(a.ep.try_claim(Selector::ANY)?.is_none());
                let probe = a.ep.post_probe(3, 0);
                a.other.sync();
                assert_eq!(a.finish(probe)?.envelope.len, len);
                for _ in 0..2 {
                    let found = a.ep.probe(Selector::ANY)?;
                    assert_eq!((found.peer, found.tag, found.len), (a.peer, 0, len));
                }
                let claims = [(); 3].map(|()| a.ep.claim(Selector::ANY));
                let [first, dropped, third] = claims;
                assert_eq!(dropped?.envelope().tag, 1);
                a.expect_next(3, len)?;
                let op = a.ep.post_recv_claimed(third?, vec![0; len], 0);
                pattern::check(2, &a.finish(op)?.memory.into_vec());
                let mut bytes = vec![0; len];
                assert_eq!(a.ep.recv_claimed(first?, &mut bytes)?.tag, 0);
                pattern::check(0, &bytes);
                assert!(a.ep.try_probe(Selector::ANY)?.is_none(), "a dropped claim came back");
                Ok(())
            },
            |b| {
                b.other.sync();
                (0..4).for_each(|tag| _ = b.post(tag, len));
                Ok(b.complete(4)?)
            },
        )?;
    }
    Ok(())
}

fn vectored_buffers_need_not_line_up(cx: &Context) -> Outcome {
    let sizes = [0, 1, 100, cx.policies.eager_limit, cx.large()];
    cx.pair(
        |a| {
            for len in sizes {
                let bytes = pattern::make(1, len);
                let mut pieces: Vec<_> = bytes.chunks(len / 50 + 1).map(IoSlice::new).collect();
                pieces.insert(pieces.len() / 2, IoSlice::new(&[]));
                a.ep.send_vectored(a.peer, 1, &pieces)?;
            }
            Ok(())
        },
        |b| {
            for len in sizes {
                let mut bytes = vec![0; len + 5];
                let pieces = bytes.chunks_mut(len / 7 + 2).map(IoSliceMut::new);
                assert_eq!(b.ep.recv_vectored(1, &mut pieces.collect::<Vec<_>>())?.len, len);
                pattern::check(1, &bytes[..len]);
                assert_eq!(bytes[len..], [0; 5]);
            }
            Ok(())
        },
    )
}

fn an_endpoint_can_send_to_itself(cx: &Context) -> Outcome {
    let mut ep = cx.endpoint()?;
    let me = ep.id();
    assert_eq!(ep.connect(&ep.address())?, me);
    for len in [0, 100, cx.large()] {
        ep.send(me, 1, &pattern::make(1, len))?;
        let receive = ep.post_recv(2, vec![0; len], 0);
        let send = ep.post_send(me, 2, pattern::make(2, len), 0);
        let received = ep.wait_for(receive)?;
        assert_eq!((received.result, received.envelope.peer), (Ok(()), me));
        pattern::check(2, &received.memory.into_vec());
        ep.wait_for(send)?.result?;
        expect(&mut ep, Selector::ANY.from(me), 1, len)?;
    }
    Ok(ep.flush(me)?)
}

fn a_truncated_message_is_an_error_and_the_next_is_intact(cx: &Context) -> Outcome {
    let large = cx.large();
    let cuts =
        [(1, 0), (100, 99), (cx.policies.eager_limit.max(9), 8), (large, 0), (large, large - 1)];
    for (_, config) in cx.each_rendezvous() {
        cx.pair_with(
            [&config; 2],
            |a| {
                for (len, room) in cuts {
                    let mut buffer = Buffer::zeroed(len);
                    let beyond = buffer.split_off(room);
                    let early = a.ep.post_recv(1, buffer, 0);
                    a.other.sync();
                    let done = a.ep.wait_for(early)?;
                    fails(done.result, ErrorKind::Truncated);
                    assert_eq!((done.envelope.len, done.memory.len()), (len, room));
                    pattern::check(1, &done.memory.into_vec());
                    assert!(*beyond == *vec![0; len - room], "the message overran its buffer");
                    a.ep.probe(2)?;
                    let error = fails(a.ep.recv(2, &mut vec![0; room]), ErrorKind::Truncated);
                    assert!(error.to_string().contains(&len.to_string()), "{error}");
                    a.expect_next(3, len)?;
                }
                Ok(())
            },
            |b| {
                for (len, _) in cuts {
                    b.other.sync();
                    (1..=3).try_for_each(|tag| b.send(tag, len))?;
                }
                Ok(())
            },
        )?;
    }
    Ok(())
}

fn kept_untagged_messages_stall_nothing(cx: &Context) -> Outcome {
    let len = |n: u64| if n % 50 == 49 { cx.large() } else { n as usize * 7 };
    cx.pair_with(
        [&cx.with("budget", "16 KiB")?; 2],
        |a| {
            assert!(a.ep.try_recv_bytes(weft::Space::UNTAGGED)?.is_none());
            a.other.sync();
            let mut kept = Vec::new();
            for n in 0..300 {
                kept.push(match n % 3 {
                    0 => a.ep.recv_bytes(Selector::UNTAGGED)?.1,
                    1 => {
                        let op = a.ep.post_recv_bytes(Selector::UNTAGGED, 0);
                        a.finish(op)?.memory.into_bytes()
                    }
                    _ => {
                        let mut got = Ok(None);
                        until("a message", || {
                            got = a.ep.try_recv_bytes(weft::Space::UNTAGGED);
                            !matches!(got, Ok(None))
                        });
                        got?.expect("just seen").1
                    }
                });
            }
            drop(a.take()?);
            for (n, bytes) in (0..).zip(kept) {
                assert!(bytes == pattern::make(n, len(n)), "message {n} changed while it was kept");
            }
            Ok(())
        },
        |b| {
            b.other.sync();
            let send = |n| b.ep.send(b.peer, Tag::UNTAGGED, &pattern::make(n, len(n)));
            Ok((0..300).try_for_each(send)?)
        },
    )
}

fn posted_operations_hand_back_the_memory_that_they_took(cx: &Context) -> Outcome {
    let start = |memory: &Memory| memory.as_slice().map(<[u8]>::as_ptr);
    let sizes = [50, cx.large()];
    cx.pair(
        |a| {
            for len in sizes {
                let bytes = || pattern::make(7, len);
                let shared = Arc::new(Buffer::from(bytes()));
                let foreign = Bytes::from_owner(bytes().into_boxed_slice());
                let kinds: [Memory; 5] = [
                    bytes().into(),
                    foreign.into(),
                    shared.clone().into(),
                    shared.into(),
                    a.memory(2, bytes())?,
                ];
                let posted =
                    kinds.map(|kind| (start(&kind), a.ep.post_send(a.peer, 7, kind, u64::MAX)));
                for (before, op) in posted {
                    let done = a.finish(op)?;
                    assert_eq!(
                        (done.op, done.context, start(&done.memory)),
                        (op, u64::MAX, before)
                    );
                }
            }
            Ok(())
        },
        |b| {
            for len in sizes {
                let mut whole = b.fabric.alloc(5 * len)?;
                let slices: Vec<_> = (0..5).rev().map(|n| whole.split_off(n * len)).collect();
                let ops: Vec<_> = slices.into_iter().map(|one| b.ep.post_recv(7, one, 0)).collect();
                for op in ops.into_iter().rev() {
                    let slice = b.finish(op)?.memory.into_buffer();
                    assert!(whole.join(slice).is_ok(), "another buffer came back");
                }
                whole.chunks(len).for_each(|bytes| pattern::check(7, bytes));
            }
            Ok(())
        },
    )
}

fn a_flush_means_delivered(cx: &Context) -> Outcome {
    cx.pair(
        |a| {
            for len in [8, 2000, cx.large()] {
                (0..20).for_each(|tag| _ = a.post(tag, len));
                a.ep.flush(a.peer)?;
                a.other.tell(len as u64);
                a.other.sync();
                a.complete(20)?;
            }
            Ok(())
        },
        |b| {
            for _ in 0..3 {
                let len = b.other.hear() as usize;
                assert_eq!(b.stat("unmatched_messages"), 20);
                (0..20).try_for_each(|tag| b.expect_next(tag, len))?;
                b.other.sync();
            }
            fails(b.ep.recv_timeout(Selector::ANY, &mut [], MOMENT), ErrorKind::TimedOut);
            Ok(())
        },
    )
}

fn threads_open_an_endpoint_each(cx: &Context) -> Outcome {
    let fabric = Fabric::open(cx.config.clone())?;
    let endpoints = [fabric.endpoint()?, fabric.endpoint()?, fabric.endpoint()?];
    let addresses = endpoints.each_ref().map(|ep| ep.address());
    drop(fabric);
    let len = |tag| if tag % 20 == 0 { cx.large() } else { 64 };
    let ring = |rank: usize, mut ep: weft::Endpoint| -> Outcome {
        let next = ep.add_peer(&addresses[(rank + 1) % 3]);
        for tag in 0..100 {
            let send = ep.post_send(next, tag, pattern::make(tag, len(tag)), 0);
            expect(&mut ep, Selector::ANY, tag, len(tag))?;
            ep.wait_for(send)?.result?;
        }
        Ok(ep.close()?)
    };
    thread::scope(|scope| {
        let start = |(rank, ep)| scope.spawn(move || ring(rank, ep));
        let threads: Vec<_> = endpoints.into_iter().enumerate().map(start).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("a panic exits"))
    })
}
