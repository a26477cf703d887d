//! Addresses, routes, and the life of a link.

use std::io::{Read, Write};

use rustix::io::{FdFlags, fcntl_getfd};
use weft_core::{ErrorKind, Reach};

use super::*;
use crate::wire::MAX_MESSAGE;

#[test]
fn an_address_survives_text_and_serde_and_debug_hides_its_secret() {
    let address = End::near(options()).address();
    assert_eq!(format!(" {address}\r\n").to_uppercase().parse(), Ok(address));
    let json = serde_json::to_string(&address).unwrap();
    assert_eq!(serde_json::from_str::<Address>(&json).unwrap(), address);
    let debug = format!("{address:?}");
    assert!(debug.contains("127.0.0.1") && !debug.contains(&hex::encode(&address.secret()[..4])));
}

#[test]
fn an_address_with_any_digit_wrong_or_missing_is_refused() {
    let text = End::near(options()).address().to_string();
    for at in 0..text.len() {
        let mut wrong = text.clone();
        wrong.replace_range(at..=at, if &text[at..=at] == "0" { "1" } else { "0" });
        assert_says(&wrong.parse::<Address>().unwrap_err(), ErrorKind::Invalid, "checksum");
        assert_says(&text[..at].parse::<Address>().unwrap_err(), ErrorKind::Invalid, "128");
    }
}

#[test]
fn routes_say_how_near_the_peer_is_and_one_end_leads() {
    for ((mut a, mut b), reach) in pairs().into_iter().zip([Reach::Process, Reach::Network]) {
        connect(&mut a, &mut b);
        let ((_, to_b, there), (_, to_a, back)) = (&a.up[0], &b.up[0]);
        assert_eq!((*to_a, *to_b), (a.address(), b.address()));
        assert_eq!((there.reach, back.reach), (reach, reach));
        assert_ne!(there.leads, back.leads);
        assert_eq!([&there.local, &there.remote, &back.local, &back.remote], [&[LOOPBACK]; 4]);
        assert_eq!(b.dial(a.address()), b.link());
    }
}

#[test]
fn an_idle_link_leaves_the_descriptor_quiet_and_no_deadline() {
    for (mut a, mut b) in pairs() {
        connect(&mut a, &mut b);
        converse(&mut a, &mut b);
        let idle = |end: &&mut End| !end.is_readable() && end.links.deadline().is_none();
        run([&mut a, &mut b], |ends| ends.iter().all(idle));
    }
}

#[test]
fn descriptors_arrive_with_their_own_message_and_close_on_exec() {
    let (mut a, mut b) = (End::near(options()), End::near(options()));
    let link = a.dial(b.address());
    for count in 0..=8 {
        let pipe = |_| {
            let (reader, mut writer) = std::io::pipe().unwrap();
            writer.write_all(&[count]).unwrap();
            reader.into()
        };
        let bytes = vec![count; usize::from(count) * 4000];
        a.links.send(link, Blob { bytes, descriptors: (0..count).map(pipe).collect() });
    }
    run([&mut a, &mut b], |[_, b]| b.messages.len() == 9);
    for (count, blob) in b.messages.drain(..).enumerate() {
        assert_eq!((blob.bytes.len(), blob.descriptors.len()), (count * 4000, count));
        for descriptor in blob.descriptors {
            assert_eq!(fcntl_getfd(&descriptor), Ok(FdFlags::CLOEXEC));
            let mut byte = [0];
            std::fs::File::from(descriptor).read_exact(&mut byte).unwrap();
            assert_eq!(usize::from(byte[0]), count);
        }
    }
}

#[test]
fn a_message_past_the_limits_takes_the_link_down_with_the_reason() {
    let descriptor = || vec![std::io::pipe().unwrap().0.into()];
    let blobs =
        [(MAX_MESSAGE + 1, Vec::new(), true), (1, descriptor(), true), (1, descriptor(), false)];
    for (len, descriptors, after_up) in blobs {
        let (mut a, mut b) = (End::far(options()), End::far(options()));
        let link = a.dial(b.address());
        if after_up {
            run([&mut a, &mut b], |[a, _]| a.up.len() == 1);
        }
        a.links.send(link, Blob { bytes: vec![0; len], descriptors });
        run([&mut a, &mut b], |ends| ends.iter().all(|end| end.story == "UDG"));
        assert_says(&a.down[0], ErrorKind::Invalid, "limits");
        assert_says(&b.down[0], ErrorKind::PeerLost, "limits");
    }
}

#[test]
fn both_dial_at_once_and_end_with_one_link_each() {
    for seed in 0..200 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let open = if seed % 2 == 0 { End::near } else { End::far };
        let mut ends = [open(options()), open(options())];
        for end in 0..2 {
            let link = ends[end].dial(ends[1 - end].address());
            ends[end].send(link, b"first");
            for _ in 0..rng.usize(..4) {
                ends[rng.usize(..2)].poll();
            }
        }
        for _ in 0..8 {
            ends[rng.usize(..2)].poll();
        }
        let settled = |end: &&mut End| end.story.len() >= 2 && end.links.connections.len() == 1;
        run(ends.each_mut(), |ends| ends.iter().all(settled));
        let [a, b] = &mut ends;
        converse(a, b);
        assert_eq!([&a.story, &b.story], ["UMM"; 2], "seed {seed}");
    }
}

#[test]
fn close_delivers_what_was_sent_and_then_the_reason() {
    for (mut a, mut b) in pairs() {
        connect(&mut a, &mut b);
        for _ in 0..100 {
            a.send(a.link(), &[7; 4096]);
        }
        a.links.close(a.link(), "done\x1b[2J");
        b.send(b.link(), b"too late");
        run([&mut a, &mut b], |[_, b]| b.gone.len() == 1);
        assert_eq!(b.story, format!("U{}DG", "M".repeat(100)));
        assert_says(&b.down[0], ErrorKind::PeerLost, r"closed the link: done\u{1b}[2J");
        // The peer's owner has not yet had its turn to let go of our memory.
        run_for([&mut a], Duration::from_millis(20));
        assert_eq!(a.story, "U");
        run([&mut a, &mut b], |[a, b]| a.story == "UG" && a.is_empty() && b.is_empty());
    }
}

#[test]
fn dialling_after_close_makes_a_fresh_link_on_both_sides() {
    for (mut a, mut b) in pairs() {
        connect(&mut a, &mut b);
        a.send(a.link(), b"old");
        a.links.close(a.link(), "");
        connect(&mut a, &mut b);
        converse(&mut a, &mut b);
        assert_eq!((&*a.story, &*b.story), ("UGUM", "UMDGUM"));
    }
}

#[test]
fn any_order_of_dials_closes_and_resets_settles_on_one_link() {
    for seed in 0..200 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let open = if seed % 2 == 0 { End::near } else { End::far };
        let mut ends = [open(options()), open(options())];
        for _ in 0..60 {
            let end = rng.usize(..2);
            let peer = ends[1 - end].address();
            let end = &mut ends[end];
            match rng.u8(..12) {
                0 | 1 => drop(end.dial(peer)),
                2 => {
                    let link = end.dial(peer);
                    end.links.close(link, "");
                }
                3 => drop(end.reset()),
                _ => drop(end.poll()),
            }
        }
        // A close may still be on its way, so whoever is left without a link dials again.
        let [a, b] = &mut ends;
        let lone = |end: &&mut End| end.links.links.len() == 1 && end.live.len() == 1;
        while {
            let link = a.dial(b.address());
            let word = rng.u64(..).to_le_bytes();
            a.send(link, &word);
            let heard = |b: &End| b.messages.last().is_some_and(|blob| blob.bytes == word);
            run([a, b], |ends| {
                ends[0].gone.contains(&link) || heard(ends[1]) && ends.iter().all(lone)
            });
            a.gone.contains(&link)
        } {}
        converse(a, b);
    }
}

#[test]
fn an_endpoint_that_is_gone_or_ourselves_is_an_error() {
    for (mut a, b) in pairs() {
        let address = b.address();
        drop(b);
        a.dial(address);
        run([&mut a], |[a]| a.story == "DG");
        a.dial(a.address());
        run([&mut a], |[a]| a.story == "DGDG" && a.is_empty());
        assert_says(&a.down[0], ErrorKind::Unreachable, "exited");
        assert_says(&a.down[1], ErrorKind::Invalid, "itself");
    }
}

#[test]
fn a_far_endpoint_without_a_network_address_says_so() {
    let mut a = End::far(options());
    a.dial(End::far(no_network()).address());
    run([&mut a], |[a]| a.story == "DG");
    assert_says(&a.down[0], ErrorKind::Unreachable, "no network address");
}

#[test]
fn different_wire_versions_refuse_each_other() {
    for open in [End::near, End::far] {
        let (mut a, mut b) = (open(options()), open(Options { wire_version: 9, ..options() }));
        a.dial(b.address());
        b.dial_name(&a.listen("127.0.0.1:0"));
        run([&mut a, &mut b], |[a, b]| a.story == "DG" && b.story == "N");
        assert_says(&a.down[0], ErrorKind::Protocol, "wire version 9 and this end 1");
        assert_says(b.named[0].as_ref().unwrap_err(), ErrorKind::Protocol, "1 and this end 9");
    }
}

#[test]
fn providers_get_only_the_bound_address_when_a_dial_leaves_by_another() {
    let bound = IpAddr::from([127, 0, 0, 7]);
    let mut client = End::far(Options { bind: Some(bound), ..options() });
    let mut server = End::far(options());
    connect(&mut client, &mut server);
    assert_eq!(client.carrier().local_address().map(|local| local.ip()), Some(LOOPBACK));
    assert_eq!(client.up[0].2.local, [bound]);
}
