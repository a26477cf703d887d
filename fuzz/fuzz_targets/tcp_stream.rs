//! The TCP provider's handshake and framing, against a plain model, for any cutting of the stream.

#![no_main]
#![allow(dead_code)]

#[rustfmt::skip]
#[path = "../../providers/tcp/src/invitation.rs"]
mod invitation;

use std::{
    io::Write,
    net::{Ipv4Addr, TcpStream},
    time::{Duration, Instant},
};

use arbitrary::Arbitrary;
use invitation::Invitation;
use weft_core::{ConnId, Endpoint, Events, Notice, Provider, Reach, Route};

#[derive(Arbitrary, Debug)]
enum Step {
    Bytes(Vec<u8>),
    Length(u16),
    /// So many bytes, counting up.
    Fill(u16),
    /// The provider reads what was written so far, and takes large packets so much at a time.
    Poll(u16),
}

#[derive(Default)]
struct Heard {
    packets: Vec<Vec<u8>>,
    failed: bool,
}

impl Heard {
    fn poll(&mut self, endpoint: &mut dyn Endpoint, conn: ConnId, most: usize) {
        let mut events = Events::default();
        endpoint.poll(&mut events);
        // SAFETY: the packets are copied before the next poll.
        self.packets.extend(events.packets.iter().map(|p| unsafe { p.bytes.as_ref() }.to_vec()));
        for notice in events.notices {
            self.failed |= matches!(notice, Notice::Failed(..));
            if matches!(notice, Notice::More(_)) {
                let mut rest = vec![0; most];
                let len = endpoint.take(conn, &mut rest);
                self.packets.last_mut().unwrap().extend(&rest[..len]);
            }
        }
    }
}

libfuzzer_sys::fuzz_target!(|input: (bool, Vec<Step>)| {
    let (knocks, steps) = input;
    let domain = weft_tcp::Tcp.open(&Default::default()).unwrap();
    let mut endpoint = domain.endpoint().unwrap();
    let here = vec![Ipv4Addr::LOCALHOST.into()];
    let route = Route { reach: Reach::Network, leads: true, local: here.clone(), remote: here };
    let (conn, blob) = endpoint.offer(&route).unwrap();
    let invitation = Invitation::decode(&blob).unwrap();
    let mut socket = TcpStream::connect((Ipv4Addr::LOCALHOST, invitation.port)).unwrap();
    socket.set_nodelay(true).unwrap();
    socket.set_nonblocking(true).unwrap();
    if knocks {
        socket.write_all(&invitation.knock).unwrap();
    }

    let (mut heard, mut stream) = (Heard::default(), Vec::new());
    for step in steps.into_iter().take(24) {
        let bytes = match step {
            Step::Bytes(bytes) => bytes,
            Step::Length(len) => u32::from(len).to_le_bytes().into(),
            Step::Fill(len) => (0..len).map(|n| (n % 251) as u8).collect(),
            Step::Poll(most) => {
                heard.poll(&mut *endpoint, conn, usize::from(most) + 1);
                continue;
            }
        };
        stream.extend(&bytes[..socket.write(&bytes).unwrap_or(0)]);
    }

    let (mut whole, mut rest, mut bad) = (Vec::new(), &stream[..], false);
    while knocks && let Some((len, after)) = rest.split_first_chunk() {
        let len = u32::from_le_bytes(*len) as usize;
        bad = !(1..=domain.info().limits.gather).contains(&len);
        let Some((packet, after)) = after.split_at_checked(len).filter(|_| !bad) else { break };
        whole.push(packet);
        rest = after;
    }
    let start = Instant::now();
    loop {
        heard.poll(&mut *endpoint, conn, 1 << 16);
        if heard.packets.iter().take(whole.len()).eq(&whole) && heard.failed == bad {
            break;
        }
        assert!(start.elapsed() < Duration::from_secs(10), "the provider and the model differ");
    }
    // Only the first piece of a large packet may follow.
    assert!(heard.packets.len() <= whole.len() + usize::from(knocks));
    // A reset leaves no port in TIME_WAIT.
    let _ = rustix::net::connect_unspec(&socket);
});
