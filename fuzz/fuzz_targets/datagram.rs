//! Any datagrams, at any times, for the layer that makes them reliable.

#![no_main]
#![allow(dead_code)]

#[rustfmt::skip]
#[path = "../../protocol/src/datagram/mod.rs"]
mod datagram;

use std::time::{Duration, Instant};

use arbitrary::Arbitrary;
use weft_core::{Capabilities, Events, Limits, Notice, Provider, Reach, Route};
use weft_loopback::Loopback;

#[derive(Arbitrary, Debug)]
enum Step {
    Bytes(Vec<u8>),
    /// A header's words, small as real ones are, with flags in the top of the first.
    Words {
        flags: u8,
        words: [u8; 3],
        rest: u128,
    },
    Send(u8),
    Wait(u16),
}

libfuzzer_sys::fuzz_target!(|steps: Vec<Step>| {
    let pose = Loopback::posing("lossy", Capabilities::empty(), Limits::packets(512));
    let domain = pose.open(&Default::default()).unwrap();
    let route = Route { reach: Reach::Process, leads: true, local: vec![], remote: vec![] };
    let mut ours = datagram::reliable(domain.endpoint().unwrap(), domain.info());
    let mut theirs = domain.endpoint().unwrap();
    let ((conn, near), (back, far)) = (ours.offer(&route).unwrap(), theirs.offer(&route).unwrap());
    ours.connect(conn, far).unwrap();
    theirs.connect(back, near).unwrap();

    let mut now = Instant::now();
    ours.service(now);
    for step in steps {
        match step {
            Step::Bytes(bytes) if (1..=512).contains(&bytes.len()) => {
                theirs.send(back, &bytes, &[]);
            }
            Step::Bytes(_) => {}
            Step::Words { flags, words, rest } => {
                let mut words = words.map(u64::from);
                words[0] |= u64::from(flags & 0xc0) << 56;
                theirs.send(back, words.map(u64::to_le_bytes).as_flattened(), &rest.to_le_bytes());
            }
            Step::Send(count) => (0..count).for_each(|n| _ = ours.send(conn, &[n], &[])),
            Step::Wait(time) => now += Duration::from_micros(100) * time.into(),
        }
        let mut events = Events::default();
        ours.service(now);
        ours.poll(&mut events);
        assert!(events.packets.iter().all(|packet| (1..512).contains(&packet.bytes.len())));
        if events.notices.iter().any(|notice| matches!(notice, Notice::Failed(..))) {
            break;
        }
        theirs.poll(&mut Events::default());
    }
    ours.close(conn);
});
