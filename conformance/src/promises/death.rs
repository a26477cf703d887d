//! Promise 3: a dead peer fails every operation that involves it, and a stopped one fails none.
//!
//! A provider may notice the death too, as shm does, and then passes the cases that kill a connected
//! peer with no help. Those that kill one during a handshake or an outage need the control connection.

use std::{
    thread,
    time::{Duration, Instant},
};

use weft::{Atomic, AtomicOp, ErrorKind, Rights, Selector};

use super::side::{Side, departure, expect, fails, meet};
use crate::{
    harness::{Context, Outcome, cases},
    pattern,
    system::{GLANCE, for_a_glance},
};

cases![
    a_peer_stopped_beyond_the_time_out_loses_nothing,
    a_killed_peer_fails_every_kind_of_operation_and_others_carry_on,
    a_peer_killed_with_the_send_queue_full_gives_a_final_error,
    a_sender_killed_between_fragments_leaves_a_whole_prefix,
    a_peer_killed_during_the_handshake_fails_the_connect,
    a_blocking_call_returns_when_its_peer_is_killed,
    messages_that_arrived_outlive_their_sender,
];

const PROMISED: Duration = Duration::from_secs(1);

fn a_peer_stopped_beyond_the_time_out_loses_nothing(cx: &Context) -> Outcome {
    cx.needs_processes()?;
    let len = |tag| if tag % 100 == 0 { cx.large() } else { 4000 };
    let exchange = |side: &mut Side| {
        (0..1000).try_for_each(|tag| side.expect_next(tag, len(tag)))?;
        Ok(side.complete(1000)?)
    };
    cx.pair_with(
        [&cx.with("peer_timeout", "1s")?; 2],
        |a| {
            a.joined();
            a.other.sync();
            a.other.stop();
            (0..1000).for_each(|tag| _ = a.post(tag, len(tag)));
            let event = a.ep.wait_event(Some(Duration::from_millis(2500)));
            assert!(event.is_none(), "a stopped peer is alive, but {event:?}");
            let kept = a.stat("replay_bytes");
            assert!(kept < 8 << 20, "{kept} bytes are kept for a peer that acknowledges nothing");
            a.other.resume();
            exchange(a)
        },
        |b| {
            (0..1000).for_each(|tag| _ = b.post(tag, len(tag)));
            b.other.sync();
            exchange(b)
        },
    )
}

fn a_killed_peer_fails_every_kind_of_operation_and_others_carry_on(cx: &Context) -> Outcome {
    cx.needs_processes()?;
    let len = cx.large();
    cx.group(
        2,
        |others| {
            let [doomed, survivor] = others else { unreachable!() };
            let mut a = Side::meet(&cx.config, doomed)?;
            let (peer, living) = (a.peer, meet(&mut a.ep, survivor)?);
            let (key, channel) = (a.key(), a.channel(1, 64)?);
            let anyone = a.ep.post_recv(9, vec![0; 8], 0);
            a.other.sync();
            a.other.stop();
            let from = Selector::ANY.from(peer);
            let certain = [
                a.ep.post_recv(from, vec![0; 8], 0),
                a.ep.post_probe(from, 0),
                a.post(1, len),
                a.ep.post_channel_send(channel, vec![0; 8], 0),
                a.ep.post_channel_recv(channel, vec![0; 64], 0),
                a.ep.post_flush(peer, 0),
            ];
            // These may need no help from the stopped process.
            let one_sided = [
                a.ep.post_read(peer, key, 0, vec![0; len], 0),
                a.ep.post_write(peer, key, 0, vec![0; len], 0),
                a.ep.post_atomic(peer, key, 0, Atomic::u64(AtomicOp::Add(1)), 0),
            ];
            for_a_glance(|| _ = a.ep.progress());
            let killed = a.kill();
            certain.into_iter().for_each(|op| _ = fails(a.finish(op), ErrorKind::PeerLost));
            one_sided.into_iter().try_for_each(|op| a.ep.wait_for(op).map(drop))?;
            assert_eq!(departure(&mut a.ep, peer).kind(), ErrorKind::PeerLost);
            cx.within(killed, PROMISED);
            cx.note(format_args!("all had failed {:.1?} after the kill", killed.elapsed()));
            fails(a.send(1, 8), ErrorKind::PeerLost);
            fails(a.ep.read(peer, key, 0, &mut [0]), ErrorKind::PeerLost);
            fails(a.ep.recv(from, &mut []), ErrorKind::PeerLost);
            a.ep.send(living, 1, &pattern::make(1, len))?;
            assert_eq!(a.finish(anyone)?.envelope.peer, living);
            survivor.sync();
            Ok(())
        },
        |rank, lead| {
            Side::meet(&cx.config, lead)?.play(|b| {
                if rank == 0 {
                    b.share(vec![0; len], Rights::all())?;
                    b.channel(1, 64)?;
                    b.other.sync();
                    b.other.await_death();
                }
                b.expect(1, len)?;
                Ok(b.send(9, 8)?)
            })
        },
    )
}

fn a_peer_killed_with_the_send_queue_full_gives_a_final_error(cx: &Context) -> Outcome {
    cx.needs_processes()?;
    cx.pair(
        |a| {
            a.other.stop();
            for_a_glance(|| while a.ep.try_send(a.peer, 0, &[0; 200]).expect("a live peer") {});
            (0..500).for_each(|tag| _ = a.post(tag, 4000));
            let killed = a.kill();
            let mut answer = Ok(false);
            crate::system::until("a final error", || {
                answer = a.ep.try_send(a.peer, 0, &[0; 200]);
                answer.is_err()
            });
            fails(answer, ErrorKind::PeerLost);
            let failed = (0..500).filter(|_| a.completion().result.is_err()).count();
            cx.within(killed, PROMISED);
            assert!(failed > 0, "the queue was never full");
            Ok(())
        },
        |b| b.other.await_death(),
    )
}

fn a_sender_killed_between_fragments_leaves_a_whole_prefix(cx: &Context) -> Outcome {
    cx.needs_processes()?;
    let len = |tag: u64| [cx.policies.eager_limit, 8, 4 << 20][tag as usize % 3];
    for (policy, config) in cx.each_rendezvous() {
        cx.pair_with(
            [&config; 2],
            |a| {
                cx.step(format_args!("{policy:?}"));
                let from = Selector::ANY.from(a.peer);
                a.ep.probe(2)?;
                a.other.stop();
                let ops: Vec<_> =
                    (0..9).map(|n| a.ep.post_recv(from, vec![0; len(n)], 0)).collect();
                a.other.resume();
                (0..20).for_each(|_| _ = a.ep.progress());
                let killed = a.kill();
                let mut whole = 0;
                for (tag, op) in (0..).zip(ops) {
                    match a.finish(op) {
                        Ok(done) => {
                            assert_eq!(std::mem::replace(&mut whole, tag + 1), tag, "a gap");
                            assert_eq!((done.envelope.tag, done.envelope.len), (tag, len(tag)));
                            pattern::check(tag, &done.memory.into_vec());
                        }
                        lost => drop(fails(lost, ErrorKind::PeerLost)),
                    }
                }
                cx.within(killed, PROMISED);
                Ok(())
            },
            |b| {
                // One at a time, so that a message follows only one that was delivered.
                (0..8).try_for_each(|tag| b.send(tag, len(tag)))?;
                b.other.await_death()
            },
        )?;
    }
    Ok(())
}

fn a_peer_killed_during_the_handshake_fails_the_connect(cx: &Context) -> Outcome {
    cx.needs_processes()?;
    for slices in [0, 1, 3] {
        cx.group(
            1,
            |others| {
                let (other, mut ep) = (&mut others[0], cx.endpoint()?);
                let peer = ep.add_peer(&other.swap(ep.address())?);
                other.stop();
                let connect = ep.post_connect(peer, 0);
                let receive = ep.post_recv(Selector::ANY.from(peer), vec![], 0);
                // The peer runs only while we do not, so each slice is one step of the handshake.
                for _ in 0..slices {
                    ep.progress();
                    other.resume();
                    thread::sleep(Duration::from_micros(100));
                    other.stop();
                }
                ep.progress();
                other.kill();
                let killed = Instant::now();
                let connected = ep.wait_for(connect)?.result;
                assert!(slices > 0 || connected.is_err(), "connected to a stopped process");
                assert!(ep.wait_for(receive)?.result.is_err());
                cx.within(killed, PROMISED);
                let mut second = cx.endpoint()?;
                let peer = ep.connect(&second.address())?;
                ep.send(peer, 1, &[])?;
                Ok(expect(&mut second, Selector::ANY, 1, 0)?)
            },
            |_, lead| {
                let ep = cx.endpoint()?;
                lead.swap(ep.address())?;
                lead.await_death()
            },
        )?;
    }
    Ok(())
}

fn a_blocking_call_returns_when_its_peer_is_killed(cx: &Context) -> Outcome {
    cx.needs_processes()?;
    for sends in [true, false] {
        cx.pair(
            |a| {
                a.other.stop();
                let Side { ep, other, peer, .. } = a;
                thread::scope(|scope| {
                    let killer = scope.spawn(|| {
                        thread::sleep(GLANCE);
                        let alive = Instant::now();
                        other.kill();
                        (alive, Instant::now())
                    });
                    let result = match sends {
                        true => ep.send(*peer, 1, &vec![0; cx.large()]),
                        false => ep.recv(Selector::ANY.from(*peer), &mut []).map(drop),
                    };
                    let returned = Instant::now();
                    fails(result, ErrorKind::PeerLost);
                    let (alive, killed) = killer.join().expect("a panic exits");
                    assert!(returned >= alive, "it failed while its peer was only stopped");
                    cx.within(killed, PROMISED);
                });
                Ok(())
            },
            |b| b.other.await_death(),
        )?;
    }
    Ok(())
}

fn messages_that_arrived_outlive_their_sender(cx: &Context) -> Outcome {
    cx.needs_processes()?;
    let len = |tag| if tag == 7 { cx.large() } else { 100 };
    cx.pair(
        |a| {
            a.other.sync();
            a.kill();
            departure(&mut a.ep, a.peer);
            (0..50).try_for_each(|tag| a.expect(tag, len(tag)))?;
            fails(a.expect(50, 0), ErrorKind::PeerLost);
            Ok(())
        },
        |b| {
            (0..50).try_for_each(|tag| b.send(tag, len(tag)))?;
            b.ep.flush(b.peer)?;
            b.other.sync();
            b.other.await_death()
        },
    )
}
