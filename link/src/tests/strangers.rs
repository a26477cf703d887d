//! What those without the secret can and cannot do.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
};

use weft_core::ErrorKind;

use super::*;
use crate::{
    EndpointId, fuzz,
    wire::{Frame, Hello, Refusal},
};

fn call(end: &End, bytes: &[u8]) -> TcpStream {
    let mut socket = TcpStream::connect((LOOPBACK, end.address().port())).unwrap();
    socket.write_all(bytes).unwrap();
    socket.set_nonblocking(true).unwrap();
    socket
}

/// Everything that `end` says on `socket` before it hangs up.
fn last_words(end: &mut End, mut socket: TcpStream) -> Vec<u8> {
    let mut said = Vec::new();
    let open = |error: std::io::Error| error.kind() == std::io::ErrorKind::WouldBlock;
    run([end], |_| !socket.read_to_end(&mut said).is_err_and(open));
    said
}

fn hello(end: &End) -> Vec<u8> {
    let wanted = Some(end.address().endpoint());
    Frame::Hello(Hello { version: 1, wanted, nonce: random() }).encode()
}

/// Connects `client` to `server` through a relay. Returns what each of them said.
fn overhear(client: &mut End, server: &mut End) -> [Vec<u8>; 2] {
    let relay = TcpListener::bind("127.0.0.1:0").unwrap();
    client.dial_name(&relay.local_addr().unwrap().into());
    let behind = TcpStream::connect(socket_address(&server.listen("127.0.0.1:0"))).unwrap();
    let sockets = [relay.accept().unwrap().0, behind];
    sockets.iter().for_each(|socket| socket.set_nonblocking(true).unwrap());
    let mut said = [Vec::new(), Vec::new()];
    run([client, server], |[client, _]| {
        for (from, said) in said.iter_mut().enumerate() {
            let before = said.len();
            let _ = (&sockets[from]).read_to_end(said);
            (&sockets[1 - from]).write_all(&said[before..]).unwrap();
        }
        client.story == "UN"
    });
    said
}

fn keyed() -> Options {
    Options { auth_key: Some("correct horse".into()), ..options() }
}

#[test]
fn no_secret_crosses_the_network_in_clear() {
    let (mut client, mut server) = (End::far(keyed()), End::far(keyed()));
    let said = overhear(&mut client, &mut server).concat();
    assert!(said.len() > 3 * Address::LEN);
    for secret in [client.address().secret(), server.address().secret(), b"correct horse"] {
        assert!(!said.windows(8).any(|window| window == &secret[..8]));
    }
}

#[test]
fn a_replayed_handshake_is_denied() {
    let (mut client, mut server) = (End::far(keyed()), End::far(keyed()));
    let [said, _] = overhear(&mut client, &mut server);
    let mut by_address = &said[..];
    for _lookup in 0..2 {
        Frame::decode(&mut by_address, false).unwrap().unwrap();
    }
    let socket = call(&server, by_address);
    assert!(last_words(&mut server, socket).ends_with(&Frame::Refuse(Refusal::Denied, 1).encode()));
    assert_eq!(server.up.len(), 1);
}

#[test]
fn a_listener_that_reflects_the_diallers_proof_is_denied() {
    let mirror = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut client = End::far(keyed());
    client.dial_name(&mirror.local_addr().unwrap().into());
    let (mut socket, _) = mirror.accept().unwrap();
    socket.set_read_timeout(Some(WATCHDOG)).unwrap();
    socket.write_all(&Frame::Challenge([0; 16]).encode()).unwrap();
    run([&mut client], |[client]| client.links.dials.values().all(|dial| dial.proved.is_some()));
    let mut said = [0; 42 + 36];
    socket.read_exact(&mut said).unwrap();
    socket.write_all(&said[42..]).unwrap();
    run([&mut client], |[client]| client.story == "N");
    assert_says(client.named[0].as_ref().unwrap_err(), ErrorKind::Denied, "FABRIC_AUTH_KEY");
}

#[test]
fn junk_costs_its_sender_the_connection_and_nothing_else() {
    let (mut client, mut server) = (End::far(options()), End::far(options()));
    connect(&mut client, &mut server);
    let message = Frame::Message { descriptors: 0, bytes: b"let me in" }.encode();
    let junk = [
        b"GET / HTTP/1.1\r\n\r\n".to_vec(),
        vec![0; 4096],
        vec![0xf1, 0, 0xff, 0xff],
        message.clone(),
        Frame::Lifeline { from: client.address().endpoint(), ticket: [0; 32] }.encode(),
        [hello(&server), message].concat(),
        [hello(&server), hello(&server)].concat(),
        [hello(&server), Frame::Sealed(&[0; 122]).encode()].concat(),
    ];
    for bytes in junk {
        let socket = call(&server, &bytes);
        last_words(&mut server, socket);
    }
    converse(&mut client, &mut server);
    assert_eq!((&*server.story, server.links.connections.len()), ("UM", 1));
}

#[test]
fn silent_callers_hold_a_bounded_share_and_keep_nobody_out() {
    let (mut client, mut server) = (End::far(options()), End::far(options()));
    server.links.door.max_callers = 16;
    let opening = |n| if n % 8 == 0 { hello(&server) } else { Vec::new() };
    let _silent: Vec<_> = (0..100).map(|n| call(&server, &opening(n))).collect();
    client.dial(server.address());
    run([&mut client, &mut server], |[client, server]| {
        let connections = server.links.connections.values();
        assert!(connections.filter(|c| matches!(c.role, Role::Caller(_))).count() <= 16);
        client.story == "U"
    });
    assert_eq!(server.story, "U");
}

#[test]
fn a_peer_that_acknowledges_what_was_never_sent_loses_its_link() {
    let (mut a, mut b) = (End::far(options()), End::far(options()));
    connect(&mut a, &mut b);
    let carrier = a.links.links[&a.link()].carrier.unwrap();
    a.links.write(carrier, Frame::Ack(u64::MAX));
    run([&mut a, &mut b], |ends| ends.iter().all(|end| end.story == "UDG"));
    assert_says(&b.down[0], ErrorKind::Protocol, "malformed");
}

/// A few well-formed frames or names, with some bytes changed.
fn mutant(rng: &mut fastrand::Rng) -> Vec<u8> {
    let mut bytes = Vec::new();
    for _ in 0..rng.usize(1..4) {
        let body: Vec<u8> = (0..rng.usize(..130)).map(|_| rng.u8(..)).collect();
        bytes.extend(match rng.u8(..11) {
            0 => Frame::Hello(Hello { version: 1, wanted: None, nonce: [1; 16] }).encode(),
            1 => Frame::Challenge([2; 16]).encode(),
            2 => Frame::Refuse(Refusal::Busy, 1).encode(),
            3 => Frame::Sealed(&body).encode(),
            4 => Frame::Message { descriptors: rng.u8(..2), bytes: &body }.encode(),
            5 => Frame::Ack(rng.u64(..3)).encode(),
            6 => Frame::Close(&body).encode(),
            7 => b"[fe80::1%eth0]:7000".to_vec(),
            8 => Frame::Lifeline { from: EndpointId([3; 16]), ticket: [4; 32] }.encode(),
            9 => Frame::OneWay.encode(),
            _ => vec![1; 27],
        });
    }
    for _ in 0..rng.usize(..3) {
        let at = rng.usize(..bytes.len());
        bytes[at] = rng.u8(..);
    }
    bytes.truncate(rng.usize(..bytes.len() * 4));
    bytes
}

#[test]
fn no_bytes_upset_a_decoder() {
    let mut rng = fastrand::Rng::with_seed(1);
    (0..10_000).for_each(|_| fuzz::decoders(&mutant(&mut rng)));
}

#[test]
fn no_bytes_at_any_step_upset_an_endpoint() {
    let mut rng = fastrand::Rng::with_seed(2);
    (0..640).for_each(|n| fuzz::conversation(&[vec![n as u8], mutant(&mut rng)].concat()));
}
