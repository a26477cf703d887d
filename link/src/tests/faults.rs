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

fn came_by_name() -> (End, End) {
    let (mut client, mut server) = (End::far(no_network()), End::far(no_network()));
    client.dial_name(&server.listen("127.0.0.1:0"));
    run([&mut client, &mut server], |[client, _]| client.story == "UN");
    (client, server)
}

#[test]
fn resets_are_survived_when_only_the_client_can_dial() {
    let (mut client, mut server) = came_by_name();
    survive_resets(&mut client, &mut server);
}

#[test]
fn a_client_that_cannot_be_dialled_watches_for_resets_and_has_exited_if_it_stays_away() {
    let (client, mut server) = came_by_name();
    let socket = &client.links.connections.values().next().unwrap().stream.socket;
    assert_eq!(rustix::net::sockopt::tcp_keepidle(socket), Ok(Duration::from_secs(1)));
    assert_eq!(client.reset(), 1);
    run([&mut server], |[server]| server.story == "UDG" && server.is_empty());
    assert_says(&server.down[0], ErrorKind::PeerLost, "exited");
}

#[test]
fn a_new_endpoint_at_the_same_port_means_that_the_old_one_exited() {
    let (mut client, server) = came_by_name();
    let name = Name::from(client.links.connections.values().map(peer_of).next().unwrap());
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

fn peer_of(connection: &crate::links::Connection) -> SocketAddr {
    rustix::net::getpeername(&connection.stream.socket).unwrap().unwrap().try_into().unwrap()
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
    let ((b, first), mut a) = (misadvertised(), End::far(impatient()));
    let listener = TcpListener::bind(first).unwrap();
    if !black_hole(&listener) {
        return;
    }
    let address = b.address();
    drop(b);
    a.dial(address);
    run([&mut a], |[a]| a.story == "DG" && a.is_empty());
    assert_says(&a.down[0], ErrorKind::Unreachable, &format!("{first}: no answer"));
    assert_says(&a.down[0], ErrorKind::Unreachable, "nothing listens");
}
