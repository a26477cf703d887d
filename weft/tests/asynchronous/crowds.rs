//! Many futures that wait, and many peers.

use futures_executor::block_on;
use futures_util::{StreamExt, stream::FuturesUnordered};
use weft::{ErrorKind, Selector, asynchronous::Handle};

use crate::support::*;

#[test]
fn each_of_over_a_thousand_probes_finds_its_message_behind_a_flood() {
    // More than the engine pursues for calls that do not wait.
    const PROBES: u64 = 1200;
    watched(|| {
        block_on(async {
            let Pair { left, right, to_right, .. } = &Pair::new("shm budget=16k").await?;
            let _flood: Vec<_> = (PROBES..PROBES + 100)
                .map(|tag| Box::pin(left.send(*to_right, tag, vec![0; 8])))
                .filter_map(|mut send| poll_once(send.as_mut()).is_pending().then_some(send))
                .collect();
            let mut probes: Vec<_> = (0..PROBES).map(|tag| started(right.probe(tag))).collect();
            for tag in [0, PROBES / 2, PROBES - 1] {
                let _held = started(left.send(*to_right, tag, vec![0; 8]));
                assert_eq!(probes[tag as usize].as_mut().await?.tag, tag);
            }
            assert!(left.stats().get("envelopes_offered") > 0);
            drop(probes);
            assert_eq!(right.stats().get("operations"), 0);
            Ok(())
        })
    });
}

#[test]
fn a_stream_keeps_the_order_of_each_of_many_busy_senders() {
    const ROUNDS: u64 = 6;
    watched(|| {
        block_on(async {
            let fabric = fabric("shm eager_limit=64 budget=256k")?;
            let server = Handle::new(fabric.endpoint()?);
            let mut clients = Vec::new();
            for _ in 0..12 {
                let client = Handle::new(fabric.endpoint()?);
                clients.push((client.connect(&server.address()).await?, client));
            }
            let message = |round| payload(round, [300_000, 8][round as usize % 2]);
            let mut sends = Vec::new();
            for round in 0..ROUNDS {
                for (peer, client) in &clients {
                    let mut send = Box::pin(client.send(*peer, round, message(round)));
                    sends.extend(poll_once(send.as_mut()).is_pending().then_some(send));
                }
            }
            let mut next = std::collections::HashMap::new();
            let mut stream = server.incoming(Selector::ANY).take(clients.len() * ROUNDS as usize);
            while let Some((envelope, bytes)) = stream.next().await.transpose()? {
                let round = next.entry(envelope.peer).or_insert(0);
                assert!(envelope.tag == *round && bytes == message(*round), "{envelope:?}");
                *round += 1;
            }
            drop(stream);
            assert_eq!(server.stats().get("operations"), 0);
            Ok(())
        })
    });
}

#[test]
fn the_claims_of_peers_that_leave_fail_and_no_others() {
    watched(|| {
        block_on(async {
            let Pair { left, right, to_right, to_left } = Pair::new("shm").await?;
            let mut anyone = started(right.claim(0));
            let from = |tag| started(right.claim(Selector::tag(tag).from(to_left)));
            let mut doomed: FuturesUnordered<_> = (0..100).map(from).collect();
            left.disconnect(to_right);
            while let Some(claim) = doomed.next().await {
                assert_eq!(claim.unwrap_err().kind(), ErrorKind::PeerLost);
            }
            assert!(poll_once(anyone.as_mut()).is_pending());
            right.send(right.id(), 0, vec![1]).await?;
            assert_eq!(anyone.await?.envelope().peer, right.id());
            Ok(())
        })
    });
}
