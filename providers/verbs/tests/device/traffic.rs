//! Packets, lanes and back-pressure.

use std::time::{Duration, Instant};

use weft_core::*;
use weft_verbs::Mode;

use crate::rig::*;

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn packets_around_each_limit_arrive_whole_and_the_descriptor_is_then_quiet() {
    for mode in ALL {
        let (mut a, mut b, at_a, at_b) = pair(mode);
        let Limits { inline, packet, .. } = a.domain.info().limits;
        let sizes = [1, inline - 1, inline, inline + 1, 1000, packet - 1, packet].repeat(20);
        stream(&mut a, &mut b, at_a, &sizes);
        stream(&mut b, &mut a, at_b, &sizes[..7]);
        until([&mut b], |[b]| {
            b.endpoint.service(Instant::now());
            b.endpoint.arm() && !b.wakes(Duration::from_millis(200))
        });
    }
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
#[should_panic = "a commit must follow"]
fn a_commit_of_more_than_was_reserved_panics() {
    let (mut a, _b, conn, _) = pair(Mode::Srq);
    a.endpoint.reserve(conn, 8).unwrap();
    a.endpoint.commit(conn, 9);
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn a_stalled_peer_neither_fails_nor_starves_another() {
    for mode in RELIABLE {
        let (mut a, mut stalled, to_stalled, _) = pair(mode);
        let mut sent = 0;
        let start = Instant::now();
        // Longer than a dead path takes to fail.
        while start.elapsed() < Duration::from_millis(2500) {
            a.poll();
            while a.endpoint.send(to_stalled, &[], &numbered(sent, 300)) {
                sent += 1;
            }
            std::thread::sleep(Duration::from_millis(50));
        }
        assert!(sent < 200, "{sent} packets went to a peer that takes none");
        let mut other = Side::new(mode, &on("rxe1"));
        let (to_other, _) = join(&mut a, &mut other);
        stream(&mut a, &mut other, to_other, &[300; 100]);
        until([&mut a, &mut stalled], |[_, stalled]| stalled.packets.len() == sent);
        assert!(stalled.packets.iter().enumerate().all(|(n, (_, it))| *it == numbered(n, 300)));
        assert!(a.failed.is_empty(), "{:?}", a.failed);
    }
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn the_limit_event_grows_the_shared_queue_to_its_cap_with_no_poll() {
    let settings = on("rxe1").with("verbs.max_receives", Value::Number(128));
    let (mut a, mut b) = (Side::new(Mode::Srq, &on("rxe0")), Side::new(Mode::Srq, &settings));
    let (conn, _) = join(&mut a, &mut b);
    let first = b.count("receive_buffer_bytes");
    let mut sent = 0;
    for (growths, low) in [(1, 32), (2, 64)] {
        until([&mut a], |[a]| {
            while sent < low && a.endpoint.send(conn, b"x", &[]) {
                sent += 1;
            }
            sent == low
        });
        a.endpoint.flush();
        assert!(b.wakes(WATCHDOG));
        b.endpoint.service(Instant::now());
        assert_eq!(b.count("srq_growths"), growths);
    }
    assert_eq!((b.count("receive_buffer_bytes"), b.count("receive_completions")), (4 * first, 0));
    until([&mut a, &mut b], |[a, b]| {
        while sent < 400 && a.endpoint.send(conn, b"x", &[]) {
            sent += 1;
        }
        b.packets.len() == 400
    });
    assert_eq!(b.count("receive_buffer_bytes"), 4 * first);
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn closing_returns_unread_packets_to_the_shared_queue() {
    let settings = on("rxe1").with("verbs.max_receives", Value::Number(8));
    let (mut a, mut b) = (Side::new(Mode::Srq, &on("rxe0")), Side::new(Mode::Srq, &settings));
    let (lasting, _) = join(&mut a, &mut b);
    for round in 0..12 {
        let (at_a, at_b) = join(&mut a, &mut b);
        let head = Pinned::new(&a, vec![1; 9]);
        // SAFETY: the memory outlives the operation.
        let posted = unsafe { a.endpoint.gather(at_a, b"unread", head.span(), Token(round)) };
        assert_eq!(posted, Ok(Posted::Pending));
        until([&mut a], |[a]| a.done.get(&round).is_some_and(Result::is_ok));
        b.endpoint.close(at_b);
        a.endpoint.close(at_a);
        b.poll();
        assert!(b.packets.is_empty());
    }
    stream(&mut a, &mut b, lasting, &[8; 20]);
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn a_datagram_of_a_closed_connection_does_not_reach_its_successor() {
    let (mut a, mut b, _, _) = pair(Mode::Ud);
    let (stale, closed) = join(&mut a, &mut b);
    b.endpoint.close(closed);
    let (fresh, successor) = join(&mut a, &mut b);
    assert_eq!(successor, closed);
    assert!(a.endpoint.send(stale, b"stale", &[]) && a.endpoint.send(fresh, b"fresh", &[]));
    until([&mut a, &mut b], |[_, b]| b.count("stray_packets") == 1 && !b.packets.is_empty());
    assert_eq!(b.packets, [(successor, b"fresh".to_vec())]);
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn a_halted_lane_reports_what_landed_and_fails_the_rest() {
    let (mut a, mut b, conn, _) = pair(Mode::Srq);
    let (at_a, at_b) = join_by(Endpoint::offer_lane, &mut a, &mut b);
    let message = Pinned::new(&a, numbered(1, 100_000));
    let rooms = [(); 2].map(|()| Pinned::new(&b, vec![0; 100_000]));
    // SAFETY: all the memory outlives the operations, which the test waits for.
    unsafe {
        assert_eq!(a.endpoint.gather(at_a, &[], message.span(), Token(0)), Ok(Posted::Pending));
        stream(&mut a, &mut b, conn, &[8; 3]);
        assert!(a.done.is_empty());
        for (token, room) in (1..).zip(&rooms) {
            assert_eq!(b.endpoint.receive(at_b, room.span(), Token(token)), Ok(Posted::Pending));
        }
    }
    until([&mut a], |[a]| a.done.get(&0).is_some_and(Result::is_ok));
    b.endpoint.halt(at_b);
    b.poll();
    assert_eq!((&b.done[&1], rooms[0].copy() == message.copy()), (&Ok(100_000), true));
    assert_eq!(b.done[&2].as_ref().unwrap_err().kind(), ErrorKind::Cancelled);
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn no_write_lands_after_a_close() {
    let (mut a, mut b, at_a, at_b) = pair(Mode::Srq);
    let (source, target) = (Pinned::new(&a, vec![7; 3 << 20]), Pinned::new(&b, vec![0; 3 << 20]));
    // SAFETY: both outlive the connection. The first byte is only watched, never borrowed.
    unsafe {
        let remote = b.endpoint.export(at_b, target.span(), Access::REMOTE_WRITE).unwrap();
        assert_eq!(a.endpoint.write(at_a, source.span(), remote, Token(0)), Ok(Posted::Pending));
        a.endpoint.flush();
        while target.span().range.cast::<u8>().read_volatile() == 0 {
            a.poll();
            assert!(a.done.values().all(Result::is_ok), "{:?}", a.done);
            std::thread::yield_now();
        }
    }
    b.endpoint.close(at_b);
    let landed = target.copy();
    until([&mut a], |[a]| a.done.contains_key(&0));
    assert!(target.copy() == landed);
    assert!(landed.last() == Some(&7) || a.done[&0].is_err());
}
