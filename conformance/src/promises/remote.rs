//! Remote memory. The target makes no call while it is accessed, unless a case says so.

use weft::{Atomic, AtomicOp, Block, Bytes, ErrorKind, Fabric, RemoteKey, Rights, Tag};

use super::side::{Side, fails, meet};
use crate::{
    harness::{Context, Outcome, cases},
    pattern::{self, around},
};

cases![
    reads_and_writes_touch_exactly_their_range,
    one_peers_operations_take_effect_in_order,
    a_range_or_right_outside_the_key_fails_that_operation_alone,
    no_write_lands_after_a_revoke,
    a_batch_has_one_completion_and_its_notice_follows_every_byte,
    every_atomic_gives_the_old_value_at_both_widths,
    atomics_stay_exact_among_peers_on_different_providers,
    an_endpoint_can_use_its_own_key,
];

/// Runs a pair with the target's memory on the heap, and again from the fabric's allocator.
fn on_both_kinds(
    cx: &Context,
    origin: impl Fn(&mut Side) -> Outcome,
    target: impl Fn(&mut Side, usize) -> Outcome + Sync,
) -> Outcome {
    [0, 2].into_iter().try_for_each(|kind| cx.pair(&origin, |b| target(b, kind)))
}

fn reads_and_writes_touch_exactly_their_range(cx: &Context) -> Outcome {
    let most = (cx.info.limits.packet * 5000).min((1 << 20) + 1);
    let sizes = around(&[1, 8, 256, cx.info.limits.packet, cx.policies.eager_limit, most], 0, most);
    let apply =
        |model: &mut [u8], len: usize| pattern::fill(len as u64, &mut model[len % 7..][..len]);
    on_both_kinds(
        cx,
        |a| {
            let (key, mut model) = (a.key(), pattern::make(0, most + 16));
            for (kind, &len) in sizes.iter().enumerate() {
                cx.step(format_args!("{len} bytes"));
                let memory = a.memory(kind, pattern::make(len as u64, len))?;
                let write = a.ep.post_write(a.peer, key, len as u64 % 7, memory, 0);
                a.finish(write)?;
                apply(&mut model, len);
                let memory = a.memory(kind / 4 + kind, vec![0; len + 9])?;
                let read = a.ep.post_read(a.peer, key, 1, memory, 0);
                assert!(a.finish(read)?.memory.into_vec() == model[1..len + 10], "the wrong bytes");
            }
            a.other.sync();
            Ok(())
        },
        |b, kind| {
            let mut model = pattern::make(0, most + 16);
            let key = b.share(b.memory(kind, model.clone())?, Rights::READ | Rights::WRITE)?;
            b.other.sync();
            sizes.iter().for_each(|len| apply(&mut model, *len));
            assert!(b.ep.revoke(key)?.into_vec() == model, "the owner sees other bytes");
            Ok(())
        },
    )
}

fn one_peers_operations_take_effect_in_order(cx: &Context) -> Outcome {
    let len = cx.large();
    on_both_kinds(
        cx,
        |a| {
            let key = a.key();
            let mut posted = Vec::new();
            for round in 1..=12 {
                let size = if round % 3 == 0 { len } else { 8 };
                a.ep.post_write(a.peer, key, 0, vec![round; size], 0);
                let add = a.ep.post_atomic(a.peer, key, 0, Atomic::u64(AtomicOp::Add(1)), 0);
                posted.push((round, add, a.ep.post_read(a.peer, key, 0, vec![0; size], 0)));
            }
            for (round, add, read) in posted {
                let written = u64::from_ne_bytes([round; 8]);
                assert_eq!(a.finish(add)?.envelope.data, Some(written));
                let bytes = a.finish(read)?.memory.into_vec();
                assert_eq!(bytes[..8], (written + 1).to_ne_bytes());
                assert!(bytes[8..] == vec![round; bytes.len() - 8], "a later write passed a read");
            }
            Ok(a.complete(12)?)
        },
        |b, kind| Ok(b.share(b.memory(kind, vec![0; len])?, Rights::all()).map(drop)?),
    )
}

fn a_range_or_right_outside_the_key_fails_that_operation_alone(cx: &Context) -> Outcome {
    let len = cx.large().next_multiple_of(8);
    let rights = [Rights::READ, Rights::WRITE, Rights::ATOMIC, Rights::all()];
    let add = Atomic::u64(AtomicOp::Add(0));
    on_both_kinds(
        cx,
        |a| {
            let (keys, peer, end) = (rights.map(|_| a.key()), a.peer, len as u64);
            for (key, rights) in keys.into_iter().zip(rights) {
                let tries = [
                    (Rights::READ, a.ep.read(peer, key, 0, &mut [0; 8])),
                    (Rights::WRITE, a.ep.write(peer, key, 0, &pattern::make(1, 8))),
                    (Rights::ATOMIC, a.ep.atomic(peer, key, 0, add).map(drop)),
                ];
                for (right, result) in tries {
                    match rights.contains(right) {
                        true => result?,
                        false => drop(fails(result, ErrorKind::Denied)),
                    }
                }
            }
            let key = keys[3];
            for (at, size) in [(end, 1), (end - 1, 2), (1, len), (u64::MAX, 2), (1 << 32, 8)] {
                fails(a.ep.write(peer, key, at, &vec![0; size]), ErrorKind::Denied);
                fails(a.ep.read(peer, key, at, &mut vec![0; size]), ErrorKind::Denied);
            }
            fails(a.ep.atomic(peer, key, end, add), ErrorKind::Denied);
            assert!(a.ep.atomic(peer, key, 4, add).is_err(), "a misaligned atomic was done");
            let guessed = RemoteKey::from_bits(key.to_bits() ^ 1 << 40);
            fails(a.ep.read(peer, guessed, 0, &mut [0]), ErrorKind::Denied);
            let blocks = [0, end].map(|remote| Block { local: 0, remote, len: 8 });
            let op =
                a.ep.post_write_batch(peer, key, vec![0; 8], blocks.into(), Some(Tag::new(5)), 0);
            fails(a.finish(op), ErrorKind::Denied);
            let blocks = vec![Block { local: 4, remote: 0, len: 8 }];
            let op = a.ep.post_read_batch(peer, key, vec![0; 8], blocks, None, 0);
            fails(a.finish(op), ErrorKind::Invalid);
            a.ep.read(peer, key, end - 1, &mut [0])?;
            Ok(a.send(6, 0)?)
        },
        |b, kind| {
            let refused = b.ep.expose(Bytes::from_static(b"read-only"), Rights::WRITE);
            assert!(refused.is_err_and(|(_, memory)| memory.len() == 9));
            let mut keys = Vec::new();
            for rights in rights {
                keys.push(b.share(b.memory(kind, pattern::make(1, len))?, rights)?);
            }
            // Not the notice of the batch that failed.
            b.expect_next(6, 0)?;
            for key in keys {
                pattern::check(1, &b.ep.revoke(key)?.into_vec());
            }
            Ok(())
        },
    )
}

fn no_write_lands_after_a_revoke(cx: &Context) -> Outcome {
    for len in [8, cx.large()] {
        on_both_kinds(
            cx,
            |a| {
                let (key, bytes) = (a.key(), vec![1; len]);
                a.ep.write(a.peer, key, 0, &bytes)?;
                a.other.sync();
                let refused = std::iter::repeat_with(|| a.ep.write(a.peer, key, 0, &bytes));
                fails(
                    refused.into_iter().find(Result::is_err).expect("endless"),
                    ErrorKind::Denied,
                );
                // The key of the next exposure may take its place, but is another key.
                let next = a.key();
                fails(a.ep.write(a.peer, key, 0, &bytes), ErrorKind::Denied);
                fails(a.ep.read(a.peer, key, 0, &mut [0]), ErrorKind::Denied);
                a.ep.read(a.peer, next, 0, &mut [0])?;
                a.other.sync();
                Ok(())
            },
            |b, kind| {
                let key = b.share(b.memory(kind, vec![0; len])?, Rights::all())?;
                b.other.sync();
                let mut memory = b.ep.revoke(key)?;
                assert!(b.ep.revoke(key).is_err(), "a key was revoked twice");
                pattern::fill(3, memory.as_mut_slice().expect("the same memory"));
                let key = b.share(memory, Rights::all())?;
                b.other.sync();
                pattern::check(3, &b.ep.revoke(key)?.into_vec());
                Ok(())
            },
        )?;
    }
    Ok(())
}

fn a_batch_has_one_completion_and_its_notice_follows_every_byte(cx: &Context) -> Outcome {
    let (count, size) = if cx.budget().is_some() { (2048, 200) } else { (4096, 64 << 10) };
    let mut places: Vec<_> = (0..count).collect();
    fastrand::Rng::with_seed(4).shuffle(&mut places);
    let block = |(from, to): (usize, &usize)| Block {
        local: from * size,
        remote: (to * size) as u64,
        len: size - from % 3 * (size / 2),
    };
    let blocks: Vec<_> = places.iter().enumerate().map(block).collect();
    let agree = |local: &[u8], remote: &[u8]| {
        for block in &blocks {
            let (near, far) = (&local[block.local..], &remote[block.remote as usize..]);
            assert!(near[..block.len] == far[..block.len], "{block:?} has not landed");
        }
    };
    on_both_kinds(
        cx,
        |a| {
            let (key, source) = (a.key(), pattern::make(1, count * size));
            let notice = Some(Tag::new(1).with_data(9));
            a.ep.post_write_batch(a.peer, key, source, blocks.clone(), notice, 0);
            a.complete(1)?;
            let (key, notice) = (a.key(), Some(Tag::new(2)));
            a.ep.post_read_batch(a.peer, key, vec![0; count * size], blocks.clone(), notice, 0);
            let done = a.completion();
            done.result?;
            agree(&done.memory.into_vec(), &pattern::make(2, count * size));
            assert!(a.ep.poll().is_none(), "a batch completed twice");
            Ok(())
        },
        |b, kind| {
            let key = b.share(b.memory(kind, vec![0; count * size])?, Rights::WRITE)?;
            assert_eq!(b.ep.recv(1, &mut [])?.data, Some(9));
            let mut seen = vec![0; count * size];
            b.ep.read_exposed(key, 0, &mut seen)?;
            agree(&pattern::make(1, count * size), &seen);
            let key = b.share(b.memory(kind, pattern::make(2, count * size))?, Rights::READ)?;
            // After a read's notice the memory may change.
            b.expect_next(2, 0)?;
            Ok(b.ep.write_exposed(key, 0, &seen)?)
        },
    )
}

fn every_atomic_gives_the_old_value_at_both_widths(cx: &Context) -> Outcome {
    on_both_kinds(
        cx,
        |a| {
            let (key, mut random) = (a.key(), fastrand::Rng::with_seed(5));
            let (mut wide, mut narrow) = (0, 0);
            for step in 0..140 {
                let (model, at, mask, atomic): (_, _, _, fn(_) -> _) = match step % 2 {
                    0 => (&mut wide, 0, u64::MAX, Atomic::u64),
                    _ => (&mut narrow, 12, u32::MAX.into(), Atomic::u32),
                };
                let (old, new): (u64, _) = (*model, random.u64(..) & mask);
                let (operation, result) = match step % 7 {
                    0 => (AtomicOp::Add(new), old.wrapping_add(new) & mask),
                    1 => (AtomicOp::Swap(new), new),
                    2 => (AtomicOp::And(new), old & new),
                    3 => (AtomicOp::Or(new), old | new),
                    4 => (AtomicOp::Xor(new), old ^ new),
                    5 => (AtomicOp::CompareSwap { expected: old, new }, new),
                    _ => (AtomicOp::CompareSwap { expected: old ^ 1, new }, old),
                };
                assert_eq!(a.ep.atomic(a.peer, key, at, atomic(operation))?, old, "{operation:?}");
                *model = result;
            }
            let mut bytes = [0; 20];
            a.ep.read(a.peer, key, 0, &mut bytes)?;
            let narrow = (narrow as u32).to_ne_bytes();
            assert_eq!(bytes[..], [&wide.to_ne_bytes()[..], &[0; 4], &narrow, &[0; 4]].concat());
            Ok(())
        },
        |b, kind| Ok(b.share(b.memory(kind, vec![0; 24])?, Rights::all()).map(drop)?),
    )
}

fn atomics_stay_exact_among_peers_on_different_providers(cx: &Context) -> Outcome {
    let add = Atomic::u64(AtomicOp::Add(1));
    let both = cx.with("provider", format!("{},tcp", cx.provider.name()))?;
    let configs = [cx.config.clone(), cx.config.clone(), cx.with("provider", "tcp")?];
    cx.group(
        3,
        |others| {
            let fabric = Fabric::open(both)?;
            let mut ep = fabric.endpoint()?;
            let key = ep.expose(fabric.alloc(8)?, Rights::ATOMIC).map_err(|(error, _)| error)?;
            for other in others.iter_mut() {
                meet(&mut ep, other)?;
            }
            others.iter_mut().for_each(|other| other.tell(key.to_bits()));
            let (mut count, mut sum) = (0, 0_u64);
            for _ in cx.bulk(50, 100_000) {
                (count, sum) = (count + 1, sum + ep.atomic(ep.id(), key, 0, add)?);
                std::thread::yield_now();
            }
            for other in others.iter_mut() {
                (count, sum) = (count + other.hear(), sum + other.hear());
            }
            others.iter_mut().for_each(|other| other.sync());
            assert_eq!(ep.revoke(key)?.into_vec(), u64::to_ne_bytes(count));
            assert_eq!(sum, count * (count - 1) / 2, "an old value was seen twice");
            cx.note(format_args!("{count} additions"));
            Ok(())
        },
        |rank, lead| {
            Side::meet(&configs[rank], lead)?.play(|b| {
                let (key, mut count, mut sum) = (b.key(), 0, 0);
                for _ in cx.bulk(50, 100_000) {
                    (count, sum) = (count + 1, sum + b.ep.atomic(b.peer, key, 0, add)?);
                }
                b.other.tell(count);
                b.other.tell(sum);
                Ok(())
            })
        },
    )
}

fn an_endpoint_can_use_its_own_key(cx: &Context) -> Outcome {
    let mut ep = cx.endpoint()?;
    let key = ep.expose(vec![0; 16], Rights::all()).map_err(|(error, _)| error)?;
    ep.write(ep.id(), key, 3, b"abc")?;
    ep.write_exposed(key, 6, b"d")?;
    let mut bytes = [0; 4];
    ep.read(ep.id(), key, 3, &mut bytes)?;
    assert_eq!(&bytes, b"abcd");
    assert!(
        ep.read_exposed(key, 13, &mut bytes).is_err() && ep.write_exposed(key, 13, &bytes).is_err()
    );
    fails(ep.write(ep.id(), key, 13, &bytes), ErrorKind::Denied);
    Ok(())
}
