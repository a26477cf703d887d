//! What the poses do beyond the contract, which the conformance suites check.

use std::{ptr::NonNull, sync::Arc};

use weft_core::*;
use weft_loopback::Loopback;

fn open(name: &str) -> (Arc<dyn Domain>, Box<dyn Endpoint>) {
    let pose = Loopback::poses().into_iter().find(|pose| pose.name() == name);
    let domain = pose.unwrap_or_default().open(&Settings::default()).unwrap();
    (domain.clone(), domain.endpoint().unwrap())
}

fn offer(endpoint: &mut dyn Endpoint) -> (ConnId, Blob) {
    let route = Route { reach: Reach::Process, leads: true, local: vec![], remote: vec![] };
    endpoint.offer(&route).unwrap()
}

fn join(a: &mut dyn Endpoint, b: &mut dyn Endpoint) -> (ConnId, ConnId) {
    let ((ab, to_a), (ba, to_b)) = (offer(a), offer(b));
    b.connect(ba, to_a).unwrap();
    a.connect(ab, to_b).unwrap();
    (ab, ba)
}

fn poll(endpoint: &mut dyn Endpoint) -> (Vec<Vec<u8>>, Vec<Notice>) {
    let mut events = Events::default();
    endpoint.poll(&mut events);
    // SAFETY: the packets are copied before the next poll.
    let packets = events.packets.iter().map(|packet| unsafe { packet.bytes.as_ref() }.to_vec());
    (packets.collect(), events.notices)
}

#[test]
fn a_connection_reaches_itself_through_a_bounded_queue() {
    let (_, mut endpoint) = open("loopback");
    let (conn, blob) = offer(&mut *endpoint);
    endpoint.connect(conn, blob).unwrap();
    let sent = (0..=255).take_while(|n| endpoint.send(conn, &[*n], b"!")).count();
    assert_eq!(sent, 128);
    assert_eq!(poll(&mut *endpoint).0, (0..128).map(|n| vec![n, b'!']).collect::<Vec<_>>());
    assert!(endpoint.send(conn, b"again", b""));
}

#[test]
fn a_large_packet_waits_for_a_flush_and_arrives_over_several_polls() {
    let ((_, mut a), (_, mut b)) = (open("loopback:tcp"), open("loopback:tcp"));
    let (ab, ba) = join(&mut *a, &mut *b);
    let body: Vec<u8> = (0..100_000).map(|n| (n % 251) as u8).collect();
    let span = Span { range: NonNull::from(&body[..]), region: None };
    // SAFETY: `body` outlives the endpoints' use of it.
    assert_eq!(unsafe { a.gather(ab, b"", span, Token(1)) }, Ok(Posted::Pending));
    assert!(a.send(ab, b"next", b""));
    assert!(poll(&mut *b).0.is_empty());
    a.flush();
    let mut got = poll(&mut *b).0.remove(0);
    let mut room = vec![0; body.len()];
    for _ in 0..4 {
        let len = b.take(ba, &mut room);
        got.extend(&room[..len]);
        assert!(matches!(poll(&mut *b), (packets, more) if packets.is_empty() && more.len() == 1));
    }
    let len = b.take(ba, &mut room);
    got.extend(&room[..len]);
    assert_eq!((got, poll(&mut *b).0), (body, vec![b"next".to_vec()]));
}

#[test]
fn a_device_writes_late_and_only_with_the_right() {
    for (access, lands) in [(Access::REMOTE_WRITE, true), (Access::REMOTE_READ, false)] {
        let ((near, mut a), (far, mut b)) = (open("loopback:write"), open("loopback:write"));
        let (ab, ba) = join(&mut *a, &mut *b);
        let (mut source, mut target) = ([7u8; 8], [0u8; 8]);
        let (from, into) = (NonNull::from(&mut source[..]), NonNull::from(&mut target[..]));
        // SAFETY: both arrays outlive the regions and the write.
        unsafe {
            let local = near.register(from, Access::empty()).unwrap();
            let remote = far.register(into, access).unwrap();
            let key = b.export(ba, Span { range: into, region: Some(&*remote) }, access).unwrap();
            assert!(a.write(ab, Span { range: from, region: None }, key, Token(1)).is_err());
            let posted = a.write(ab, Span { range: from, region: Some(&*local) }, key, Token(1));
            assert_eq!((posted, into.as_ref()), (Ok(Posted::Pending), &[0; 8][..]));
            let notices = poll(&mut *a).1;
            assert!(matches!(&notices[0], Notice::Done { result, .. } if result.is_ok() == lands));
            assert_eq!(matches!(notices.last(), Some(Notice::Failed(..))), !lands);
        }
        assert_eq!(target == source, lands);
    }
}
