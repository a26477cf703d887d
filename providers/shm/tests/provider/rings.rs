use std::{collections::VecDeque, ptr::NonNull};

use fastrand::Rng;
use weft_core::{Blob, ErrorKind};

use crate::support::{End, domain, pair};

/// One direction, as a plain queue.
#[derive(Default)]
struct Model {
    queued: VecDeque<Vec<u8>>,
    held: Vec<(NonNull<[u8]>, Vec<u8>)>,
}

impl Model {
    fn check_held(&mut self) {
        for (packet, expected) in self.held.drain(..) {
            // SAFETY: the receiver has neither polled nor armed since.
            assert!(unsafe { packet.as_ref() } == expected, "a packet changed or came out of turn");
        }
    }

    fn poll(&mut self, receiver: &mut End) {
        self.check_held();
        let packets = receiver.poll();
        assert_eq!(packets.is_empty(), self.queued.is_empty());
        self.held
            .extend(packets.into_iter().map(|packet| (packet, self.queued.pop_front().unwrap())));
    }
}

#[test]
fn both_directions_behave_like_queues() {
    let largest = domain().info().limits.packet;
    let mut noise = vec![0; 2 * largest];
    Rng::with_seed(0).fill(&mut noise);
    for seed in 0..24 {
        println!("seed {seed}");
        let mut rng = Rng::with_seed(seed);
        let mut ends = <[End; 2]>::from(pair());
        let mut models = [Model::default(), Model::default()];
        let longest = [24, 100, 700, largest][seed as usize % 4];
        let mut refusals = 0;
        for _ in 0..400 {
            let (from, to) = if rng.bool() { (0, 1) } else { (1, 0) };
            let (model, sender) = (&mut models[from], &mut ends[from]);
            match rng.u8(..8) {
                0..3 => {
                    for _ in 0..if rng.u8(..16) == 0 { 5000 } else { rng.usize(..40) } {
                        let len = if rng.bool() { longest } else { rng.usize(1..=longest) };
                        let packet = &noise[rng.usize(..largest)..][..len];
                        let sent = if rng.bool() {
                            let (head, body) = packet.split_at(rng.usize(..=len.min(70)));
                            sender.endpoint.send(sender.conn, head, body)
                        } else {
                            let room = sender.endpoint.reserve(sender.conn, len);
                            let room = room.map(|room| room.copy_from_slice(packet));
                            room.map(|()| sender.endpoint.commit(sender.conn, len)).is_some()
                        };
                        if !sent {
                            assert!(
                                model.queued.len() + model.held.len() > 0,
                                "refused when empty"
                            );
                            refusals += 1;
                            break;
                        }
                        model.queued.push_back(packet.to_vec());
                    }
                }
                3..6 => (0..rng.usize(..30)).for_each(|_| model.poll(&mut ends[to])),
                6 => {
                    model.check_held();
                    assert!(!ends[to].endpoint.arm() || model.queued.is_empty());
                }
                _ => drop(ends[to].idle()),
            }
        }
        for (model, receiver) in models.iter_mut().zip(ends.iter_mut().rev()) {
            model.check_held();
            assert!(model.queued == receiver.drain());
        }
        assert!(refusals > 0, "the ring never filled");
    }
}

#[test]
fn old_payload_never_passes_for_a_record() {
    let (mut a, mut b) = pair();
    let inline = domain().info().limits.inline;
    // Longer records fill slots in which shorter ones start a lap later.
    for len in [inline, 1, inline, 25, 1] {
        for _ in 0..5000 {
            assert!(a.send(&vec![0xff; len]));
            assert_eq!((b.drain().len(), &b.failure), (1, &None));
        }
    }
}

#[test]
fn a_corrupt_record_fails_its_connection_after_the_packets_before_it() {
    let mut rng = Rng::with_seed(1);
    // The third record is at position 64, which is the high half of a true header.
    let plausible =
        [0, 5000, 1 << 24 | 1, 1 << 30, 1 << 30 | 1 << 20, (1 << 32) - 1].map(|low| 64 << 32 | low);
    let garbage = (0..100).map(|_| rng.u64(1..)).chain([1, u64::MAX]);
    for header in plausible.into_iter().chain(garbage) {
        let (mut a, mut b) = pair();
        assert!(a.send(b"first"));
        let first = b.poll()[0].cast::<u64>();
        assert!(a.send(b"second") && a.send(b"third"));
        // SAFETY: 56 bytes after the first payload is the third header, in the same mapping.
        unsafe { first.add(7).write(header) };
        assert_eq!(b.drain(), [b"second"], "{header:#x}");
        let error = b.failure.clone().unwrap();
        assert_eq!(error.kind(), ErrorKind::Protocol);
        assert!(error.to_string().contains("corrupt"), "{error}");
        assert!(a.send(b"fourth") && b.drain().is_empty() && b.endpoint.arm());
    }
}

#[test]
fn a_malformed_offer_is_refused() {
    let damages: [fn(&mut Blob); 7] = [
        |blob| blob.bytes.clear(),
        |blob| blob.bytes.push(0),
        |blob| blob.bytes[0] ^= 0x80,
        |blob| blob.descriptors.truncate(2),
        |blob| blob.descriptors.swap(0, 1),
        |blob| blob.descriptors.swap(0, 2),
        |blob| {
            let unsealed = rustix::fs::memfd_create("", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
            rustix::fs::ftruncate(&unsealed, 1 << 30).unwrap();
            blob.descriptors[1] = unsealed;
        },
    ];
    let domain = domain();
    let (mut a, mut b) = (End::new(&*domain), End::new(&*domain));
    for damage in damages {
        let mut blob = a.offer(true);
        damage(&mut blob);
        b.offer(false);
        assert_eq!(b.connect(blob).unwrap_err().kind(), ErrorKind::Protocol);
        assert!(!b.send(b"early"));
        b.endpoint.close(b.conn);
    }
}
