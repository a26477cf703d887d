//! Sending, reserving and polling.

use std::time::Instant;

use weft_core::{Capabilities, Events, Notice, Packet, Token};

use super::rig::{End, Rig, number, packet};
use crate::{
    harness::{Context, Outcome, cases, skip},
    pattern::around,
    system::until,
};

cases![
    every_size_arrives_whole_in_both_directions,
    a_stream_of_mixed_sizes_arrives_once_and_in_order,
    a_refused_send_loses_nothing_and_room_returns,
    a_packet_leaves_with_no_further_call,
    a_held_packet_leaves_at_a_flush_a_poll_or_an_arm,
    polled_packets_stay_readable_whatever_is_sent,
    a_poll_appends,
];

/// Sends by reserving if `way` is a multiple of three, else as a head and a body.
fn send(end: &mut End, conn: weft_core::ConnId, bytes: &[u8], way: usize) -> bool {
    if !way.is_multiple_of(3) {
        let (head, body) = bytes.split_at(way % (bytes.len().min(128) + 1));
        return end.raw.send(conn, head, body);
    }
    let Some(room) = end.raw.reserve(conn, bytes.len()) else { return false };
    assert_eq!(room.len(), bytes.len(), "reserve lends exactly what was asked for");
    room.copy_from_slice(bytes);
    end.raw.commit(conn, bytes.len());
    true
}

fn every_size_arrives_whole_in_both_directions(cx: &Context) -> Outcome {
    let (mut rig, limits) = (Rig::new(cx)?, cx.info.limits);
    let edges = [limits.inline, limits.packet, limits.packet / 2, 256, 1024, 4096, 65_536];
    for len in (1..=130).chain(around(&edges, 1, limits.packet)) {
        for way in [0, 1 + 3 * len] {
            let (bytes, ab) = (packet(len as u32, len), rig.ab);
            rig.deliver(rig.ba, &bytes, |end| send(end, ab, &bytes, way));
            if len % 2 == way % 2 {
                rig.turn();
            }
        }
    }
    Ok(())
}

fn a_stream_of_mixed_sizes_arrives_once_and_in_order(cx: &Context) -> Outcome {
    const COUNT: u32 = 3000;
    let (mut rig, mut random) = (Rig::new(cx)?, fastrand::Rng::with_seed(2));
    let mut next = [0, 0];
    let mut drain = |rig: &mut Rig| {
        for (end, next) in [&mut rig.a, &mut rig.b].into_iter().zip(&mut next) {
            for (_, bytes) in std::mem::take(&mut end.inbox) {
                let id = number(&bytes);
                assert!(id == *next || !end.reliable(), "packet {id} came in place of {next}");
                *next += 1;
            }
        }
        next[0].min(next[1])
    };
    for id in 0..COUNT {
        let most = if id % 32 == 0 { cx.info.limits.packet.min(1 << 17) } else { 256 };
        let (bytes, way) = (packet(id, random.usize(8..=most)), random.usize(..1000));
        rig.until("room to send", |rig| send(&mut rig.a, rig.ab, &bytes, way));
        rig.until("room to send back", |rig| send(&mut rig.b, rig.ba, &bytes, way));
        drain(&mut rig);
    }
    let least = if rig.a.reliable() { COUNT } else { 1 };
    rig.until("the rest", |rig| drain(rig) >= least);
    rig.settle();
    drain(&mut rig);
    Ok(())
}

fn a_refused_send_loses_nothing_and_room_returns(cx: &Context) -> Outcome {
    cx.needs(Capabilities::RELIABLE)?;
    let mut rig = Rig::new(cx)?;
    for round in 0..2 {
        let sent = rig.fill(rig.ab);
        for id in 0..sent {
            assert_eq!(number(&rig.next().1), id);
        }
        let largest = packet(sent, cx.info.limits.packet);
        let ab = rig.ab;
        rig.deliver(rig.ba, &largest, |end| end.raw.send(ab, &largest, &[]));
        if round == 0 {
            cx.note(format_args!("refused after {sent} packets"));
        }
    }
    Ok(())
}

/// Sends a few packets, calls `then` once, and waits for them while only the receiver polls.
#[track_caller]
fn arrives_after(rig: &mut Rig, then: fn(&mut End)) {
    rig.settle();
    rig.b.inbox.clear();
    let sent = (0..4).filter(|id| rig.a.raw.send(rig.ab, &packet(*id, 32), &[])).count();
    assert!(sent > 0, "an idle connection refused a small packet");
    then(&mut rig.a);
    until("packets whose sender makes no call", || {
        rig.b.pump();
        rig.b.inbox.len() >= if rig.a.reliable() { sent } else { 1 }
    });
}

fn a_packet_leaves_with_no_further_call(cx: &Context) -> Outcome {
    if cx.has(Capabilities::BATCHES) {
        return skip("the provider BATCHES");
    }
    arrives_after(&mut Rig::new(cx)?, |_| ());
    Ok(())
}

fn a_held_packet_leaves_at_a_flush_a_poll_or_an_arm(cx: &Context) -> Outcome {
    cx.needs(Capabilities::BATCHES)?;
    let mut rig = Rig::new(cx)?;
    arrives_after(&mut rig, |end| end.raw.flush());
    arrives_after(&mut rig, |end| _ = end.pump());
    arrives_after(&mut rig, |end| _ = end.raw.arm());
    Ok(())
}

fn polled_packets_stay_readable_whatever_is_sent(cx: &Context) -> Outcome {
    let mut rig = Rig::new(cx)?;
    let (ab, ba) = rig.connect()?;
    let mut events = Events::default();
    until("a packet", || {
        rig.a.raw.send(rig.ab, &packet(1 << 30, 200), &[]);
        rig.a.pump();
        rig.b.raw.poll(&mut events);
        !events.packets.is_empty()
    });
    // SAFETY: `b` neither polls, arms nor closes their connection before the last use.
    let copy = |packet: &Packet| unsafe { packet.bytes.as_ref() }.to_vec();
    let before: Vec<_> = events.packets.iter().map(copy).collect();
    rig.fill(rig.ab);
    rig.a.pump();
    rig.turn();
    rig.fill(rig.ab);
    rig.turn();
    rig.b.raw.flush();
    rig.b.raw.service(Instant::now());
    rig.a.close(ab);
    rig.b.close(ba);
    rig.join(false)?;
    assert!(events.packets.iter().map(copy).eq(before), "a polled packet changed");
    Ok(())
}

fn a_poll_appends(cx: &Context) -> Outcome {
    let mut rig = Rig::new(cx)?;
    let (conn, token) = (weft_core::ConnId(u32::MAX), Token(5));
    let mut events = Events {
        packets: vec![Packet::new(conn, b"earlier")],
        notices: vec![Notice::Done { conn, token, result: Ok(0) }],
    };
    until("a packet", || {
        rig.a.raw.send(rig.ab, &packet(0, 8), &[]);
        rig.a.pump();
        rig.b.raw.poll(&mut events);
        assert!(events.packets.first().is_some_and(|first| first.conn == conn), "packets cleared");
        assert!(!events.notices.is_empty(), "notices cleared");
        events.packets.len() > 1
    });
    Ok(())
}
