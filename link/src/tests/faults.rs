//! Resets, wrong addresses, and hosts that vanish.

use std::{io::Write, net::TcpListener};

use weft_core::ErrorKind;

use super::*;

/// Streams numbered messages both ways through at least 100 resets of the carrier.
fn survive_resets(a: &mut End, b: &mut End) {
    let mut rng = fastrand::Rng::with_seed(7);
    let message = |number: usize| number.to_le_bytes().repeat(1 + number * 37 % 700);
    let (ends, mut sent, mut resets) = ([a, b], [0; 2], 0);
    let start = Instant::now();
    while resets < 100 {
        assert!(start.elapsed() < WATCHDOG);
        let which = rng.usize(..2);
        let end = &mut *ends[which];
        match rng.u8(..16) {
            0 if end.links.dials.is_empty() || rng.u8(..8) == 0 => resets += end.reset(),
            1..4 if sent[which] < 2000 => {
                end.send(end.link(), &message(sent[which]));
                sent[which] += 1;
            }
            _ if end.poll() => assert!(end.down.is_empty(), "{:?}", end.down),
            _ => thread::sleep(Duration::from_micros(100)),
        }
    }
    let [a, b] = ends;
    run([a, b], |[a, b]| [b.messages.len(), a.messages.len()] == sent);
    for end in [a, b] {
        assert!(end.messages.iter().enumerate().all(|(n, blob)| blob.bytes == message(n)));
        assert_eq!((end.up.len(), end.down.len()), (1, 0));
    }
}

#[test]
fn resets_lose_and_double_nothing() {
    let (mut a, mut b) = (End::far(options()), End::far(options()));
    connect(&mut a, &mut b);
    survive_resets(&mut a, &mut b);
}

#[test]
fn resets_are_survived_when_only_the_client_can_dial() {
    let (mut client, mut server) = came_by_name("127.0.0.1:0");
    survive_resets(&mut client, &mut server);
}

#[test]
fn a_new_endpoint_at_the_same_port_means_that_the_old_one_exited() {
    // No other test uses this IP address, so none takes the port while it is free.
    let (mut client, server) = came_by_name("127.0.0.4:0");
    let name = Name::from(server.carrier().local_address().unwrap());
    server.reset();
    drop(server);
    let mut successor = End::far(no_network());
    successor.links.listen(&name).unwrap();
    run([&mut client, &mut successor], |[client, _]| client.story == "UNDG");
    assert_says(&client.down[0], ErrorKind::PeerLost, "exited");
    client.dial_name(&name);
    run([&mut client, &mut successor], |[client, _]| client.story == "UNDGUN");
    assert_eq!(client.up[1].1, successor.address());
}

#[test]
fn a_close_survives_a_reset() {
    let (mut a, mut b) = (End::far(options()), End::far(options()));
    connect(&mut a, &mut b);
    assert_eq!(b.reset(), 1);
    a.send(a.link(), b"last");
    a.links.close(a.link(), "bye");
    run([&mut a, &mut b], |[a, b]| a.story == "UG" && b.story == "UMDG");
    assert_says(&b.down[0], ErrorKind::PeerLost, "bye");
}

#[test]
fn a_peer_that_does_not_run_outlasts_the_time_out_a_flood_and_a_reset() {
    for reset in [false, true] {
        let (mut a, mut b) = (End::far(impatient()), End::far(impatient()));
        connect(&mut a, &mut b);
        assert!(!reset || a.reset() == 1);
        for _ in 0..1000 {
            a.send(a.link(), &[1; 4096]);
        }
        run_for([&mut a], Duration::from_millis(3500));
        run([&mut a, &mut b], |[_, b]| b.messages.len() == 1000);
        assert_eq!(a.story, "U");
    }
}

#[test]
fn either_end_may_pause_for_longer_than_the_time_out_at_any_step_of_the_handshake() {
    let pause = |open: fn(Options) -> End, steps: usize, running: usize| {
        let mut ends = [open(impatient()), open(impatient())];
        ends[0].dial(ends[1].address());
        for step in 0..steps {
            ends[(step + 1) % 2].poll();
        }
        // Longer than any caller is waited for, too.
        run_for([&mut ends[running]], Duration::from_millis(5500));
        run(ends.each_mut(), |ends| ends.iter().all(|end| !end.story.is_empty()));
        let [a, b] = &mut ends;
        converse(a, b);
        assert_eq!([&a.story, &b.story], ["UM"; 2]);
    };
    thread::scope(|scope| {
        for open in [End::near, End::far] {
            for case in 0..8 {
                scope.spawn(move || pause(open, case / 2, case % 2));
            }
        }
    });
}

#[test]
fn a_vanished_host_is_noticed_whether_the_link_is_idle_or_not() {
    for busy in [false, true] {
        let (mut a, mut b) = (End::far(impatient()), End::far(impatient()));
        connect(&mut a, &mut b);
        for connection in b.links.connections.values() {
            let socket = &connection.stream.socket;
            if !black_hole(socket) {
                return;
            }
            // Its kernel must not give up first, and then answer with a reset.
            rustix::net::sockopt::set_socket_keepalive(socket, false).unwrap();
            rustix::net::sockopt::set_tcp_user_timeout(socket, 0).unwrap();
        }
        if busy {
            a.send(a.link(), b"anyone?");
        }
        run([&mut a], |[a]| a.story == "UDG" && a.is_empty());
        assert_says(&a.down[0], ErrorKind::PeerLost, "FABRIC_PEER_TIMEOUT");
    }
}

/// An endpoint whose first advertised address is not its own, and that address with its port.
fn misadvertised() -> (End, SocketAddr) {
    let wrong = Ipv4Addr::new(127, 0, 0, 2).into();
    let end = End::far(Options { advertise: vec![wrong, LOOPBACK], ..options() });
    let place = SocketAddr::new(wrong, end.address().port());
    (end, place)
}

#[test]
fn whatever_is_at_the_first_address_the_second_is_tried() {
    for case in ["nothing", "weft", "silence", "black hole", "junk", "hang-up"] {
        // Were the time-out waited for, the watchdog would fire.
        let mut a = End::far(Options { peer_timeout: WATCHDOG * 10, ..options() });
        let ((mut b, first), mut stranger) = (misadvertised(), End::far(options()));
        let listener = match case {
            "nothing" => None,
            "weft" => stranger.links.listen(&first.into()).map(|_| None).unwrap(),
            _ => Some(TcpListener::bind(first).unwrap()),
        };
        if case == "black hole" && !listener.iter().all(black_hole) {
            continue;
        }
        a.dial(b.address());
        let _open =
            listener.as_ref().filter(|_| matches!(case, "junk" | "hang-up")).map(|listener| {
                let (mut socket, _) = listener.accept().unwrap();
                (case == "junk")
                    .then(|| socket.write_all(b"SSH-2.0-x\r\n").map(|()| socket).unwrap())
            });
        run([&mut a, &mut b, &mut stranger], |[a, ..]| !a.story.is_empty());
        assert_eq!((&*a.story, &*stranger.story), ("U", ""), "{case}: {:?}", a.down);
        assert_eq!(a.up[0].2.remote, [LOOPBACK, first.ip()]);
    }
}

#[test]
fn when_no_address_works_the_error_says_what_each_did() {
    let (listener, mut a) = (TcpListener::bind("127.0.0.5:0").unwrap(), End::far(impatient()));
    if !black_hole(&listener) {
        return;
    }
    // No test listens at the second IP address.
    let (first, second) = (listener.local_addr().unwrap(), Ipv4Addr::new(127, 0, 0, 6).into());
    a.dial(Address::new(HostId(random()), random(), first.port(), &[first.ip(), second]));
    run([&mut a], |[a]| a.story == "DG" && a.is_empty());
    assert_says(&a.down[0], ErrorKind::Unreachable, &format!("{first}: no answer"));
    assert_says(&a.down[0], ErrorKind::Unreachable, "nothing listens");
}

#[test]
fn a_silent_listener_at_a_dead_peers_address_is_given_up_after_ten_time_outs() {
    let peer_timeout = Duration::from_millis(200);
    let mut a = End::far(Options { peer_timeout, ..options() });
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let (port, start) = (silent.local_addr().unwrap().port(), now());
    a.dial(Address::new(HostId(random()), random(), port, &[LOOPBACK]));
    run([&mut a], |[a]| a.story == "DG" && a.is_empty());
    assert_eq!((now() - start).div_duration_f32(peer_timeout).round(), 10.0);
    assert_says(
        &a.down[0],
        ErrorKind::Unreachable,
        "said nothing for 10 times FABRIC_PEER_TIMEOUT",
    );
}
