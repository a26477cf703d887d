//! Entry points for fuzzers and seeded tests. Each panics if a decoder misbehaves.

use std::{net::Ipv4Addr, time::Instant};

use crate::{
    Address, Event, Links, Name, Options,
    host::HostId,
    proof::random,
    wire::{Frame, Greeting},
};

/// Whatever decodes must encode to the same bytes.
pub fn decoders(bytes: &[u8]) {
    let mut rest = bytes;
    loop {
        let before = rest;
        let Ok(Some(frame)) = Frame::decode(&mut rest, true) else { break };
        assert_eq!(frame.encode(), before[..before.len() - rest.len()]);
    }
    if let Ok(address) = Address::from_bytes(bytes) {
        assert_eq!(address.to_bytes(), bytes);
    }
    // A fuzzer cannot guess the checksum, so it is given a good address to go on from.
    let address = Address::new(HostId([1; 8]), [2; 16], 3, &[]).to_bytes();
    for bytes in [bytes, &[&address, bytes].concat()] {
        if let Ok(greeting) = Greeting::decode(bytes) {
            assert_eq!(greeting.encode(), bytes);
        }
    }
    let text = String::from_utf8_lossy(bytes);
    if let Ok(address) = text.parse::<Address>() {
        assert!(address.to_string().eq_ignore_ascii_case(text.trim()));
    }
    if let Ok(name) = text.parse::<Name>() {
        assert_eq!(name.to_string().parse::<Name>().as_ref(), Ok(&name));
    }
}

/// Two endpoints meet, and one of them writes `bytes` on its socket. The first byte chooses the
/// kind of socket, the writer, and the step of the handshake at which it does so.
pub fn conversation(bytes: &[u8]) {
    let Some((&choice, bytes)) = bytes.split_first() else { return };
    let (tcp, writer, step) = (choice & 1 == 1, usize::from(choice >> 1 & 1), choice >> 2 & 7);
    let options =
        Options { network: tcp, bind: Some(Ipv4Addr::LOCALHOST.into()), ..Options::default() };
    let host = || HostId(if tcp { random() } else { [0; 8] });
    let mut ends = [(); 2].map(|()| Links::open_on(host(), options.clone()).expect("opens"));
    let mut events = [Vec::new(), Vec::new()];
    let (address, now) = (ends[1].address(), Instant::now());
    ends[0].dial(&address, now);
    for turn in 0..12 {
        if turn == step
            && let Some((&id, connection)) = ends[writer].connections.iter_mut().next()
            && !bytes.is_empty()
        {
            connection.stream.push(bytes.into(), Vec::new());
            ends[writer].flush(id);
        }
        let end = usize::from(turn + 1) % 2;
        ends[end].poll(now, &mut events[end]);
    }
    for events in &events {
        let mut up = Vec::new();
        for event in events {
            match event {
                Event::Up { link, .. } => up.push(link),
                Event::Message { link, .. } => assert!(up.contains(&link), "{events:?}"),
                Event::Down { link, .. } => up.retain(|up| *up != link),
                _ => {}
            }
        }
    }
    // Resetting leaves no port in TIME_WAIT, of which a long run would use up all.
    for connection in ends.iter().flat_map(|end| end.connections.values()) {
        let _ = rustix::net::connect_unspec(&connection.stream.socket);
    }
}
