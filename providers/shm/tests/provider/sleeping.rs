use std::{collections::BTreeSet, ptr::NonNull, thread};

use weft_core::{ErrorKind, Events};

use crate::support::{End, denying, domain, join, pair, pair_of, resident, watched};

/// One endpoint whose rings from `count` peers are all parked.
fn parked(count: usize) -> (End, Vec<End>) {
    let domain = domain();
    let mut hub = End::new(&*domain);
    let mut peers: Vec<_> = (0..count).map(|_| End::new(&*domain)).collect();
    peers.iter_mut().for_each(|peer| join(&mut hub, peer));
    assert_eq!(hub.counter("shm_watched_rings"), count as u64);
    hub.idle();
    hub.idle();
    assert_eq!((hub.counter("shm_watched_rings"), hub.counter("shm_barriers")), (0, 1));
    (hub, peers)
}

#[test]
fn a_packet_wakes_a_sleeper_and_then_the_descriptor_is_quiet() {
    let (mut a, mut b) = pair();
    for _ in 0..3 {
        assert!(b.endpoint.arm() && !b.is_woken_within(0));
        assert!(a.send(b"up") && b.is_woken_within(0));
        assert!(!b.endpoint.arm());
        assert_eq!(b.drain(), [b"up"]);
    }
}

#[test]
fn arming_again_costs_no_barrier_and_polling_ends_the_wake_ups() {
    let (mut a, mut b) = pair();
    for _ in 0..10 {
        assert!(b.endpoint.arm() && b.drain().is_empty());
    }
    assert_eq!(b.counter("shm_barriers"), 1);
    assert!(a.send(b"awake") && !b.is_woken_within(0));
    assert_eq!(b.drain(), [b"awake"]);
}

#[test]
fn room_wakes_a_refused_sender() {
    for len in [8, 5000] {
        let ((mut a, mut b), packet) = (pair(), vec![1; len]);
        while a.send(&packet) {}
        assert!(a.endpoint.arm() && !a.is_woken_within(0));
        b.drain();
        assert!(a.is_woken_within(0) && !a.endpoint.arm() && a.send(&packet));
    }
}

#[test]
fn a_parked_ring_surfaces_on_the_next_poll() {
    let (mut hub, mut peers) = parked(70);
    assert!(peers[69].send(b"one") && peers[69].send(b"two"));
    assert_eq!(hub.drain(), [b"one", b"two"]);
    assert_eq!(hub.counter("shm_watched_rings"), 1);
    assert!(hub.endpoint.arm() && peers[3].send(b"three") && hub.is_woken_within(0));
    assert_eq!(hub.drain(), [b"three"]);
}

#[test]
fn a_parked_peers_last_packets_come_before_its_failure() {
    let (mut hub, mut peers) = parked(5);
    assert!((0..200).all(|number| peers[4].send(&[number])));
    peers.pop();
    assert!(hub.drain().concat().into_iter().eq(0..200));
    assert_eq!(hub.failure.as_ref().unwrap().kind(), ErrorKind::PeerLost);
    assert!(hub.endpoint.arm() && !hub.is_woken_within(0));
}

#[test]
fn a_poll_is_bounded_and_flooders_take_turns() {
    let (mut hub, mut peers) = parked(20);
    peers.iter_mut().for_each(|peer| while peer.send(b"flood") {});
    hub.poll();
    let mut heard = BTreeSet::new();
    for _ in 0..6 {
        let mut events = Events::default();
        hub.endpoint.poll(&mut events);
        assert!(events.packets.len() < 512);
        heard.extend(events.packets.iter().map(|packet| packet.conn));
    }
    assert_eq!(heard.len(), 20);
}

#[test]
fn an_idle_bulk_area_is_given_back_but_never_with_packets_in_it() {
    let ((mut a, mut b), packet) = (pair(), vec![7; 20_000]);
    assert!((0..10).all(|_| a.send(&packet)));
    let area = NonNull::slice_from_raw_parts(b.poll()[0].cast(), 10 * packet.len());
    assert!((0..5).all(|_| a.idle().is_some()));
    assert!(b.drain() == vec![packet.clone(); 9]);
    assert!(resident(area) >= area.len());
    assert!((0..3).any(|_| a.idle().is_none()));
    assert_eq!(resident(area), 0);
    assert!(a.send(&packet) && b.drain() == [packet]);
}

#[test]
fn a_conversation_keeps_to_a_few_pages() {
    let ((mut a, mut b), mut pages) = (pair(), BTreeSet::new());
    for _ in 0..1000 {
        assert!(b.send(b"next") && a.drain().len() == 1 && a.send(&[1; 1000]));
        pages.insert(b.poll()[0].addr().get() / 4096);
    }
    assert!(pages.len() <= 9, "{} pages", pages.len());
}

/// Bursts of every length go back and forth between two ends that sleep whenever they can.
fn converse(ends: (End, End)) {
    fn run(mut end: End, first: bool) -> End {
        for turn in 0..2000 {
            let (count, len) =
                if turn % 97 == 0 { (3000, 1 + turn % 900) } else { (1 + turn % 3, 8) };
            let (packet, mut done) = (vec![turn as u8; len], 0);
            while done < count {
                let moved = if (turn % 2 == 0) == first {
                    end.send(&packet).into()
                } else {
                    end.drain().iter().inspect(|got| assert_eq!(**got, packet)).count()
                };
                if moved == 0 {
                    end.sleep();
                }
                done += moved;
            }
        }
        end
    }
    let other = thread::spawn(|| run(ends.1, false));
    let _open = run(ends.0, true);
    other.join().unwrap();
}

#[test]
fn no_wake_up_is_lost_between_sleepers() {
    watched(|| converse(pair()));
}

#[test]
fn fences_take_over_where_membarrier_is_denied() {
    let denied = denying(libc::SYS_membarrier, domain);
    assert!(denied.info().detail.contains("membarrier"));
    watched(move || converse(pair_of(&*denied, &*domain())));
}
