//! What one end of a provider's connection tells the other.
//!
//! The network providers' decoders are compiled in by path, because connecting would dial whatever
//! port the input names.

#![no_main]
#![allow(dead_code)]

#[rustfmt::skip]
#[path = "../../providers/verbs/src/card.rs"]
mod card;
#[rustfmt::skip]
#[path = "../../providers/verbs/src/choice.rs"]
mod choice;
#[rustfmt::skip]
#[path = "../../providers/tcp/src/invitation.rs"]
mod invitation;

use std::sync::{Arc, LazyLock};

use card::{Card, Purpose};
use weft_core::{Blob, Domain, Events, Provider, Reach, Route};

static SHM: LazyLock<Arc<dyn Domain>> =
    LazyLock::new(|| weft_shm::Shm.open(&Default::default()).unwrap());

libfuzzer_sys::fuzz_target!(|input: (u8, &[u8])| {
    let (choice, bytes) = input;
    for purpose in [Purpose::Packets, Purpose::Datagrams, Purpose::Lane] {
        if let Ok(card) = Card::decode(bytes, purpose) {
            assert_eq!(Card::decode(&card.encode(), purpose), Ok(card));
        }
    }
    let blob = Blob { bytes: bytes.into(), descriptors: Vec::new() };
    if let Ok(invitation) = invitation::Invitation::decode(&blob) {
        assert_eq!(invitation.encode().bytes, bytes);
    }
    if choice >= 0xf0 {
        shm(choice, bytes);
    }
});

/// Connects with a real blob, of which `noise` changes the bytes and `choice` the descriptors.
fn shm(choice: u8, noise: &[u8]) {
    let route = |leads| Route { reach: Reach::Process, leads, local: vec![], remote: vec![] };
    let (mut ours, mut theirs) = (SHM.endpoint().unwrap(), SHM.endpoint().unwrap());
    let (conn, _kept) = ours.offer(&route(choice & 1 == 0)).unwrap();
    let (_, mut blob) = theirs.offer(&route(choice & 2 == 0)).unwrap();
    blob.bytes.resize(blob.bytes.len().max(noise.len()), 0);
    blob.bytes.iter_mut().zip(noise).for_each(|(byte, noise)| *byte ^= noise);
    let turn = usize::from(choice >> 2 & 3).min(blob.descriptors.len());
    blob.descriptors.rotate_left(turn);
    if ours.connect(conn, blob).is_ok() {
        ours.send(conn, b"head", b"body");
        ours.poll(&mut Events::default());
    }
    ours.close(conn);
}
