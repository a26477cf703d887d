//! Finding the peer among wrong addresses and strangers.

mod common;

use std::{
    io::Write,
    net::{TcpListener, TcpStream},
    time::Duration,
};

use common::*;
use weft_core::{Blob, ErrorKind, Settings, Value};

#[test]
fn ipv6_carries_packets() {
    if let Err(cause) = TcpListener::bind("[::1]:0") {
        return eprintln!("skipped: this host has no IPv6 loopback: {cause}");
    }
    let (mut a, mut b) = (End::new(), End::new());
    let (ab, ba) = (a.offer(true, "::1", &["::1"]), b.offer(false, "::1", &["::1"]));
    meet(&mut a, ab, &mut b, ba);
}

#[test]
fn a_refusal_an_echo_and_a_silence_are_passed_over_for_the_next_address() {
    let (mut a, mut b) = (End::new(), End::new());
    let ab = a.offer(true, LOCAL, &["127.0.0.2", "127.0.0.3", "127.0.0.4", LOCAL]);
    // Its own call back leads only to a listener that says nothing.
    let ba = b.offer(false, LOCAL, &["127.0.0.4"]);
    let _mute = TcpListener::bind(("127.0.0.4", port(&ab.1))).unwrap();
    let echo = TcpListener::bind(("127.0.0.3", port(&ba.1))).unwrap();
    let silent = TcpListener::bind(("127.0.0.4", port(&ba.1))).unwrap();
    let echo = std::thread::spawn(move || {
        let (caller, _) = echo.accept().unwrap();
        std::io::copy(&mut &caller, &mut &caller).unwrap()
    });
    meet(&mut a, ab, &mut b, ba);
    silent.set_nonblocking(true).unwrap();
    silent.accept().expect("the silent stranger was called");
    assert_eq!(echo.join().unwrap(), 16, "the echo heard the knock and nothing else");
}

#[test]
fn the_other_end_calls_back_when_the_leader_cannot_get_through() {
    let (mut a, mut b) = (End::new(), End::new());
    let (ab, ba) = (a.offer(true, LOCAL, &["127.0.0.2"]), b.offer(false, LOCAL, &[LOCAL]));
    let _silent = TcpListener::bind(("127.0.0.2", port(&ba.1))).unwrap();
    meet(&mut a, ab, &mut b, ba);
}

#[test]
fn junk_and_silent_callers_keep_nobody_out() {
    let (mut a, mut b) = (End::new(), End::new());
    let (ab, ba) = (a.offer(true, LOCAL, &[LOCAL]), b.offer(false, LOCAL, &[LOCAL]));
    let callers = (0..100).map(|index| {
        let mut caller = TcpStream::connect((LOCAL, port(&ba.1))).unwrap();
        caller.write_all(&[7; 40][..[0, 3, 40][index % 3]]).unwrap();
        b.poll();
        caller
    });
    let _callers: Vec<_> = callers.collect();
    meet(&mut a, ab, &mut b, ba);
    assert_eq!(b.counter("tcp_strangers"), 100);
}

#[test]
fn a_closed_end_is_an_error_that_names_its_address() {
    let (mut a, mut b) = (End::new(), End::new());
    let (ab, ba) = (a.offer(true, LOCAL, &[LOCAL]), b.offer(false, LOCAL, &[LOCAL]));
    let address = format!("{LOCAL}:{}", port(&ba.1));
    b.endpoint.close(ba.0);
    a.endpoint.connect(ab.0, ba.1).unwrap();
    until(|| {
        b.poll();
        a.poll();
        !a.failed.is_empty()
    });
    assert_eq!(a.failed[0].kind(), ErrorKind::Unreachable);
    assert!(a.failed[0].to_string().contains(&address), "{}", a.failed[0]);
}

#[test]
fn a_peer_that_stops_while_meeting_is_waited_for() {
    let (mut a, mut b) = (End::new(), End::new());
    let (ab, ba) = (a.offer(true, LOCAL, &[LOCAL]), b.offer(false, LOCAL, &[LOCAL]));
    a.endpoint.connect(ab.0, ba.1).unwrap();
    for _ in 0..1000 {
        a.skipped += Duration::from_secs(1);
        a.poll();
    }
    until(|| {
        b.poll();
        a.poll();
        assert_eq!(a.failed, []);
        a.endpoint.send(ab.0, b"at last", &[])
    });
}

#[test]
fn local_peers_open_no_port_on_other_addresses() {
    let mut a = End::new();
    let port = port(&a.offer(true, LOCAL, &[LOCAL]).1);
    TcpListener::bind(("127.0.0.2", port)).expect("the port is free on other addresses");
}

#[test]
fn a_port_setting_takes_the_next_free_port() {
    let taken = TcpListener::bind((LOCAL, 0)).unwrap();
    let first = taken.local_addr().unwrap().port();
    let mut a = End::with(&Settings::default().with("tcp.port", Value::Number(first.into())));
    assert!((1..100).contains(&(port(&a.offer(true, LOCAL, &[LOCAL]).1) - first)));
}

#[test]
fn a_blob_of_another_version_or_length_is_refused() {
    let mut a = End::new();
    let (conn, blob) = a.offer(true, LOCAL, &[LOCAL]);
    let newer = [&[2], &blob.bytes[1..]].concat();
    for bytes in (0..blob.bytes.len()).map(|len| blob.bytes[..len].to_vec()).chain([newer]) {
        let refusal = a.endpoint.connect(conn, Blob { bytes, descriptors: vec![] }).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Protocol);
    }
}
