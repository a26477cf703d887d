//! Futures that are dropped or forgotten.

use std::{pin::Pin, task::Poll};

use futures_util::{FutureExt, StreamExt, future::join};
use weft::{
    Atomic, AtomicOp, Block, Buffer, ErrorKind, Memory, Rights, Selector, Tag,
    asynchronous::{ByteStream, Listener},
};

use crate::support::*;

#[test]
fn a_matched_message_goes_to_the_next_receive_ahead_of_later_ones() {
    everywhere(async |pair| {
        for len in [0, 8, 5000, 600_000] {
            let dropped = started(pair.right.recv(1, vec![0; 600_000]));
            pair.deliver(1, &payload(1, len)).await?;
            pair.deliver(1, b"later").await?;
            assert_eq!(pair.right.probe(1).await?.len, 5, "the first has matched");
            drop(dropped);
            assert_eq!(pair.right.probe(1).await?.len, len);
            assert!(pair.right.recv_bytes(1).await?.1 == payload(1, len));
            assert_eq!(pair.right.recv_bytes(1).await?.1, "later");
        }
        Ok(())
    });
}

#[test]
fn a_receive_that_is_already_waiting_gets_it() {
    everywhere(async |pair| {
        let dropped = started(pair.right.recv_bytes(1));
        let next = started(pair.right.recv(Selector::ANY, vec![9; 6]));
        pair.deliver(1, b"only").await?;
        drop(dropped);
        assert_eq!(next.await?.1.into_vec(), b"only\x09\x09");
        Ok(())
    });
}

#[test]
fn a_receive_that_has_matched_a_later_message_does_not_overtake_it() {
    everywhere(async |pair| {
        let dropped = started(pair.right.recv(1, vec![0; 3]));
        let second = started(pair.right.recv(1, vec![0; 3]));
        let third = started(pair.right.recv_bytes(1));
        for word in [b"one", b"two", b"end"] {
            pair.deliver(1, word).await?;
        }
        drop(dropped);
        assert_eq!(second.await?.1.into_vec(), b"one");
        assert_eq!(third.await?.1, "two");
        assert_eq!(pair.right.recv_bytes(1).await?.1, "end");
        Ok(())
    });
}

#[test]
fn messages_return_to_their_places_whatever_the_tags_and_the_order_of_the_drops() {
    everywhere(async |pair| {
        let mut random = fastrand::Rng::with_seed(7);
        let mut receives: Vec<_> =
            (0..12).map(|turn| started(pair.right.recv(turn % 3, Buffer::zeroed(8)))).collect();
        for number in 0..40 {
            pair.left.send(pair.to_right, random.u64(..4), vec![number]).await?;
        }
        pair.deliver(9, &[40]).await?;
        pair.right.probe(9).await?;
        random.shuffle(&mut receives);
        drop(receives);
        for number in 0..=40 {
            assert_eq!(pair.right.recv_bytes(Selector::ANY).await?.1, [number][..]);
        }
        Ok(())
    });
}

#[test]
fn a_message_that_is_given_back_outlives_its_sender_and_a_cut_one_says_so() {
    everywhere(async |pair| {
        let right = pair.right.clone();
        let dropped = [(1, 5), (2, 2)].map(|(tag, len)| started(right.recv(tag, vec![0; len])));
        pair.deliver(1, b"whole").await?;
        pair.deliver(2, b"too long").await?;
        drop(pair);
        right
            .recv_bytes(Selector::tag(3).from(right.events().next().await.map(joined).unwrap()))
            .await
            .unwrap_err();
        drop(dropped);
        assert_eq!(right.recv_bytes(1).await?.1, "whole");
        assert_eq!(right.recv_bytes(2).await.unwrap_err().kind(), ErrorKind::Truncated);
        Ok(())
    });
}

fn joined(event: weft::PeerEvent) -> weft::PeerId {
    let weft::PeerEvent::Joined(peer) = event else { panic!("{event:?}") };
    peer
}

#[test]
fn receives_and_streams_dropped_at_any_poll_lose_and_reorder_nothing() {
    const SIZES: [usize; 6] = [1, 40, 3000, 40_000, 300_000, 8];
    const COUNT: u64 = 90;
    everywhere(async |Pair { left, right, to_right, .. }| {
        let sender = std::thread::spawn(move || {
            futures_executor::block_on(async {
                for number in 0..COUNT {
                    left.send(to_right, number, payload(number, SIZES[number as usize % 6]))
                        .await?;
                }
                Result::Ok(left.flush(to_right).await?)
            })
        });
        let (mut random, mut drops) = (fastrand::Rng::with_seed(3), 0);
        for number in 0..COUNT {
            let (tag, bytes) = loop {
                let right = &right;
                let mut receive: Pin<Box<dyn Future<Output = Result<_>>>> = match random.u8(..3) {
                    0 => Box::pin(async { Ok(right.recv_bytes(Selector::ANY).await?) }),
                    1 => {
                        Box::pin(async { Ok(right.incoming(Selector::ANY).next().await.unwrap()?) })
                    }
                    _ => Box::pin(async {
                        let (envelope, memory) =
                            right.recv(Selector::ANY, vec![0; 300_000]).await?;
                        Ok((envelope, memory.into_bytes().slice(..envelope.len)))
                    }),
                };
                let polls = (0..random.u8(1..4)).map(|_| poll_once(receive.as_mut()));
                if let Some(Poll::Ready(received)) = { polls }.find(Poll::is_ready) {
                    break received.map(|(envelope, bytes)| (envelope.tag, bytes))?;
                }
                drops += 1;
                if random.bool() {
                    pause();
                }
            };
            assert_eq!(tag, number);
            assert!(bytes == payload(number, SIZES[number as usize % 6]), "message {number}");
        }
        assert!(drops > 0);
        sender.join().unwrap()
    });
}

#[test]
fn a_dropped_send_arrives_whole_or_not_at_all() {
    everywhere(async |Pair { left, right, to_right, .. }| {
        let receive = async {
            let mut arrived = Vec::new();
            while let (envelope @ weft::Envelope { tag: ..100, .. }, bytes) =
                right.recv_bytes(Selector::ANY).await?
            {
                assert!(bytes == payload(envelope.tag, envelope.data.unwrap() as usize));
                arrived.push(envelope.tag);
            }
            Result::Ok(arrived)
        };
        let send = async {
            let mut finished = Vec::new();
            for number in 0..24 {
                let len = [8, 100_000, 600_000][number as usize % 3];
                let tag = Tag::new(number).with_data(len as u64);
                let mut send = Box::pin(left.send(to_right, tag, payload(number, len)));
                if (0..number / 3).any(|_| poll_once(send.as_mut()).is_ready()) {
                    finished.push(number);
                }
            }
            left.send(to_right, 100, Memory::Empty).await?;
            Result::Ok(finished)
        };
        let (arrived, finished) = join(receive, send).await;
        let (arrived, finished) = (arrived?, finished?);
        assert!(arrived.is_sorted_by(|one, next| one < next) && finished.len() < 24);
        assert!(finished.iter().all(|number| arrived.contains(number)));
        Ok(())
    });
}

#[test]
fn a_dropped_channel_receive_loses_no_message() {
    everywhere(async |pair| {
        let near = pair.left.open_channel(pair.to_right, 1, 4)?;
        let far = pair.right.open_channel(pair.to_left, 1, 4)?;
        for _ in 0..10 {
            drop(started(pair.right.channel_recv(far, vec![0; 4])));
        }
        let dropped = started(pair.right.channel_recv(far, vec![0; 4]));
        let waiting = started(pair.right.channel_recv(far, vec![0; 4]));
        pair.left.channel_send(near, vec![1; 4]).await?;
        drop(dropped);
        assert_eq!(waiting.await?.1.into_vec(), [1; 4]);
        pair.left.channel_send(near, vec![2; 4]).await?;
        assert_eq!(pair.right.channel_recv(far, vec![0; 4]).await?.1.into_vec(), [2; 4]);
        Ok(())
    });
}

/// Starts each kind of future, and ends it by `end` after each number of polls until it needs no more.
async fn end_each_future(
    pair: &Pair,
    end: fn(Pin<Box<dyn Future<Output = ()> + Send + '_>>),
) -> Result {
    const LEN: usize = 300_000;
    let (left, right, peer) = (&pair.left, &pair.right, pair.to_right);
    let expose = |handle: &weft::asynchronous::Handle| {
        handle.expose(Buffer::zeroed(LEN), Rights::all()).map_err(|(error, _)| error)
    };
    let (key, name) = (expose(right)?, right.listen(&"127.0.0.1:0".parse()?)?);
    let (channel, address) = (left.open_channel(peer, 1, 8)?, right.address());
    let listeners = [Listener::bind(left, 1)?, Listener::bind(right, 1)?];
    let blocks = || vec![Block { local: 0, remote: 8, len: 100_000 }];
    for polls in 0..5 {
        pair.left.send(left.id(), 7, vec![1; 100]).await?;
        let claim = left.claim(7).await?;
        let futures = [
            left.send(peer, 1, vec![1; LEN]).map(drop).boxed(),
            left.recv(2, vec![0; LEN]).map(drop).boxed(),
            left.recv_bytes(2).map(drop).boxed(),
            left.probe(2).map(drop).boxed(),
            left.claim(2).map(drop).boxed(),
            left.recv_claimed(claim, vec![0; 100]).map(drop).boxed(),
            left.ready(peer, 8).map(drop).boxed(),
            left.flush(peer).map(drop).boxed(),
            left.flush_all().map(drop).boxed(),
            left.connect(&address).map(drop).boxed(),
            left.connect_name(&name).map(drop).boxed(),
            left.events().count().map(drop).boxed(),
            left.incoming(2).count().map(drop).boxed(),
            left.read(peer, key, 0, vec![0; LEN]).map(drop).boxed(),
            left.write(peer, key, 8, vec![5; LEN - 8]).map(drop).boxed(),
            left.read_batch(peer, key, vec![0; LEN], blocks(), None).map(drop).boxed(),
            left.write_batch(peer, key, vec![5; LEN], blocks(), None).map(drop).boxed(),
            left.atomic(peer, key, 0, Atomic::u64(AtomicOp::Add(1))).map(drop).boxed(),
            left.revoke(expose(left)?).map(drop).boxed(),
            left.channel_send(channel, vec![0; 8]).map(drop).boxed(),
            left.channel_recv(channel, vec![0; 8]).map(drop).boxed(),
            listeners[0].accept().map(drop).boxed(),
            ByteStream::connect(left, peer, 1).map(drop).boxed(),
        ];
        for mut future in futures {
            let _ = (0..polls).any(|_| poll_once(future.as_mut()).is_ready());
            end(future);
        }
    }
    left.close_channel(channel);
    // What was started has taken effect once and whole, and the endpoints still work.
    let window = left.read(peer, key, 0, vec![0; LEN]).await?.into_vec();
    assert!(window[..8] == 4_u64.to_ne_bytes() && window[8..].iter().all(|byte| *byte == 5));
    let (sent, received) = join(left.send(peer, 3, vec![3; LEN]), right.recv_bytes(3)).await;
    assert!(sent?.into_vec() == received?.1);
    left.disconnect(peer);
    Ok(())
}

#[test]
fn every_future_can_be_dropped_at_every_poll() {
    everywhere(async |pair| end_each_future(&pair, |future| drop(future)).await);
}

#[test]
fn every_future_can_be_forgotten_at_every_poll() {
    everywhere(async |pair| end_each_future(&pair, |future| std::mem::forget(future)).await);
}

#[test]
fn a_forgotten_future_stalls_no_other() {
    everywhere(async |pair| {
        for _ in 0..5 {
            let forget_and_send = async {
                // It waits last, so it is the one that should poll for both.
                std::mem::forget(started(pair.right.recv_bytes(2)));
                pair.deliver(1, b"through").await
            };
            // Unlike `join`, this polls a future only when that one has been woken.
            let both = [
                async {
                    assert_eq!(pair.right.recv_bytes(1).await?.1, "through");
                    Ok(())
                }
                .boxed(),
                forget_and_send.boxed(),
            ];
            let all: futures_util::stream::FuturesUnordered<_> = both.into_iter().collect();
            all.collect::<Vec<Result>>().await.into_iter().collect::<Result>()?;
        }
        Ok(())
    });
}
