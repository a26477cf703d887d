use fastrand::Rng;

use super::{Match, Posted, Unmatched};
use crate::{OpId, PeerId, Selector, Space, Tag};

fn message(rng: &mut Rng) -> (PeerId, Tag) {
    (PeerId::new(rng.usize(..3), 1), Tag::new(rng.u64(..16)).in_space(Space(rng.u8(..2))))
}

fn selector(rng: &mut Rng) -> Selector {
    let (peer, tag) = message(rng);
    let ignore = [0, 0, 1, 6, 8, u64::MAX][rng.usize(..6)];
    let any = Selector::tag(tag.bits).ignore(ignore).in_space(tag.space);
    if rng.bool() { any.from(peer) } else { any }
}

#[test]
fn posted_receives_match_like_a_plain_list() {
    for seed in 0..200 {
        let rng = &mut Rng::with_seed(seed);
        let (mut posted, mut plain) = (Posted::default(), Vec::<(Selector, OpId)>::new());
        for serial in 0..400 {
            match rng.u8(..10) {
                0..5 => {
                    plain.push((selector(rng), OpId { serial, slot: rng.u32(..) }));
                    posted.push(plain[plain.len() - 1].0, plain[plain.len() - 1].1);
                }
                5 if !plain.is_empty() => {
                    let (selector, op) = plain.remove(rng.usize(..plain.len()));
                    posted.remove(&selector, op);
                }
                _ => {
                    let ((peer, tag), horizon) = (message(rng), rng.u64(..=2 * serial));
                    let expected = match plain.iter().position(|(one, _)| one.matches(peer, tag)) {
                        Some(at) if plain[at].1.serial < horizon => {
                            Match::Taken(plain.remove(at).1)
                        }
                        Some(_) => Match::TooNew,
                        None => Match::None,
                    };
                    assert_eq!(posted.take(peer, tag, horizon), expected, "seed {seed}");
                }
            }
            assert_eq!(
                (posted.len(), posted.iter().count()),
                (plain.len(), plain.len()),
                "seed {seed}"
            );
        }
    }
}

#[test]
fn unmatched_messages_match_like_a_plain_list() {
    for seed in 0..200 {
        let rng = &mut Rng::with_seed(seed);
        let (mut unmatched, mut plain) = (Unmatched::default(), Vec::new());
        for number in 0..400 {
            if rng.u8(..10) < 5 {
                let (peer, tag) = message(rng);
                unmatched.push(peer, tag, number);
                plain.push((peer, tag, number));
            } else {
                let selector = selector(rng);
                let expected =
                    plain.iter().position(|(peer, tag, _)| selector.matches(*peer, *tag));
                let found = unmatched.find(&selector).map(|place| unmatched.remove(place));
                assert_eq!(found, expected.map(|at| plain.remove(at).2), "seed {seed}");
            }
        }
    }
}
