//! Listeners and byte streams.

use std::{io::ErrorKind, pin::pin, task::Poll};

use futures_util::{
    AsyncReadExt, AsyncWriteExt, StreamExt,
    future::{join, try_join, try_join_all},
};
use weft::{
    Memory, PeerEvent, Selector, Space, Tag,
    asynchronous::{ByteStream, Handle, Listener},
};

use crate::support::*;

async fn open(pair: &Pair) -> Result<(ByteStream, ByteStream)> {
    let listener = Listener::bind(&pair.right, 1)?;
    let near = ByteStream::connect(&pair.left, pair.to_right, 1).await?;
    Ok((near, listener.accept().await))
}

async fn read_all(stream: &mut (impl AsyncReadExt + Unpin)) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).await?;
    Ok(bytes)
}

#[test]
fn bytes_arrive_intact_both_ways_whatever_the_sizes_of_reads_and_writes() {
    const LEN: usize = 1_500_000;
    async fn talk(stream: ByteStream, seed: u64) -> Result {
        let (mut reader, mut writer) = stream.split();
        let size = |random: &mut fastrand::Rng| 1 + (random.usize(..200_000) >> random.u8(..18));
        let write = async {
            let (bytes, mut random, mut at) =
                (payload(seed, LEN), fastrand::Rng::with_seed(seed), 0);
            while at < LEN {
                at += writer.write(&bytes[at..LEN.min(at + size(&mut random))]).await?;
            }
            writer.close().await
        };
        let read = async {
            let (mut bytes, mut random, mut at) =
                (vec![0; 2 * LEN], fastrand::Rng::with_seed(!seed), 0);
            while let len @ 1.. = reader.read(&mut bytes[at..at + size(&mut random)]).await? {
                at += len;
            }
            assert!(bytes[..at] == payload(seed ^ 1, LEN));
            Ok(())
        };
        Ok(try_join(write, read).await.map(drop)?)
    }
    everywhere(async |pair| {
        let (mut streams, listener) = (Vec::new(), Listener::bind(&pair.left, 9)?);
        streams.extend(<[_; 2]>::from(open(&pair).await?));
        streams.push(ByteStream::connect(&pair.left, pair.left.id(), 9).await?);
        streams.push(listener.accept().await);
        try_join_all(streams.into_iter().zip(0..).map(|(stream, seed)| talk(stream, seed))).await?;
        Ok(())
    });
}

#[test]
fn a_half_closed_stream_still_carries_the_answer() {
    everywhere(async |pair| {
        let (mut near, mut far) = open(&pair).await?;
        assert_eq!((near.peer(), far.peer()), (pair.to_right, pair.to_left));
        near.write_all(b"question").await?;
        near.close().await?;
        assert_eq!(near.write(b"more").await.unwrap_err().kind(), ErrorKind::BrokenPipe);
        assert_eq!(read_all(&mut far).await?, b"question");
        far.write_all(b"answer").await?;
        drop(far);
        assert_eq!(read_all(&mut near).await?, b"answer");
        Ok(())
    });
}

#[test]
fn a_stream_that_is_not_read_stops_only_its_own_writer() {
    everywhere(async |pair| {
        let ((mut stuck, mut unread), (mut near, mut far)) =
            (open(&pair).await?, open(&pair).await?);
        let mut written = 0;
        // Twice, since a future also yields now and then for fairness.
        for _ in 0..2 {
            while let Poll::Ready(len) = poll_once(pin!(stuck.write(&[7; 1000]))) {
                written += len?;
                assert!(written <= 384 << 10);
            }
        }
        let (bytes, mut arrived) = (payload(1, 1 << 20), vec![0; 1 << 20]);
        try_join(near.write_all(&bytes), far.read_exact(&mut arrived)).await?;
        assert!(arrived == bytes && poll_once(pin!(stuck.write(&[7; 1000]))).is_pending());
        try_join(stuck.write_all(&[7; 1000]), unread.read_exact(&mut arrived[..written + 1000]))
            .await?;
        assert!(arrived[..written + 1000].iter().all(|byte| *byte == 7));
        Ok(())
    });
}

#[test]
fn a_writer_that_waits_learns_that_its_reader_was_dropped() {
    everywhere(async |pair| {
        let (mut near, far) = open(&pair).await?;
        let (written, ()) = join(near.write_all(&vec![0; 1 << 20]), async { drop(far) }).await;
        assert_eq!(written.unwrap_err().kind(), ErrorKind::BrokenPipe);
        Ok(())
    });
}

#[test]
fn a_port_has_one_listener_and_without_one_it_refuses() {
    everywhere(async |pair| {
        let listener = Listener::bind(&pair.right, 1)?;
        assert!(Listener::bind(&pair.right, 1).unwrap_err().to_string().contains("port 1"));
        let mut unaccepted = ByteStream::connect(&pair.left, pair.to_right, 1).await?;
        drop(listener);
        assert_eq!(read_all(&mut unaccepted).await?, b"");
        let refused = ByteStream::connect(&pair.left, pair.to_right, 1).await.unwrap_err();
        assert_eq!(refused.kind(), weft::ErrorKind::Unreachable);
        open(&pair).await.map(drop)
    });
}

#[test]
fn streams_that_come_and_go_leave_nothing_behind() {
    everywhere(async |pair| {
        for _ in 0..50 {
            let (mut near, mut far) = open(&pair).await?;
            try_join(near.write_all(b"unread"), far.write_all(&[0; 20_000])).await?;
        }
        for handle in [&pair.left, &pair.right] {
            while handle.stats().get("operations") + handle.stats().get("unmatched_bytes") > 0 {
                pause();
            }
        }
        Ok(())
    });
}

#[test]
fn bytes_beyond_the_credit_and_junk_cost_only_their_own_stream() {
    everywhere(async |pair| {
        let ((_first, mut overrun), (mut near, mut far)) = (open(&pair).await?, open(&pair).await?);
        // 3 is the first stream's id at its listener.
        for (tag, len) in [(u64::MAX, 8), (77, 8), (1 << 56, 0), (3, 400 << 10)] {
            let memory: Memory = vec![0; len].into();
            pair.left.send(pair.to_right, Tag::new(tag).in_space(Space(2)), memory).await?;
        }
        assert_eq!(overrun.read(&mut [0]).await.unwrap_err().kind(), ErrorKind::InvalidData);
        near.write_all(b"unharmed").await?;
        near.close().await?;
        assert_eq!(read_all(&mut far).await?, b"unharmed");
        Ok(())
    });
}

#[test]
fn streams_that_nobody_accepts_stop_at_the_backlog() {
    watched(|| {
        runtime().block_on(async {
            let pair = Pair::new("shm").await?;
            let listener = Listener::bind(&pair.right, 1)?;
            let connect = || ByteStream::connect(&pair.left, pair.to_right, 1);
            let _waiting = try_join_all((0..4096).map(|_| connect())).await?;
            assert!(connect().await.unwrap_err().to_string().contains("too many"));
            listener.accept().await;
            Ok(connect().await.map(drop)?)
        })
    });
}

const OPEN: u64 = 1;
const CREDIT: u64 = 4;

/// A stream's control message, as a plain endpoint has to spell it.
fn control(kind: u64, id: u64, argument: u64) -> Tag {
    Tag::new(kind << 56 | id).with_data(argument).in_space(Space(2))
}

/// A server, and a plain endpoint that soon has no room for what that sends.
fn server_and_deaf_client() -> Result<(Handle, weft::Endpoint, weft::PeerId)> {
    let server = Handle::new(fabric("shm")?.endpoint()?);
    let mut client = fabric("shm budget=64k")?.endpoint()?;
    let peer = client.connect(&server.address())?;
    Ok((server, client, peer))
}

#[test]
fn a_peer_that_asks_for_streams_and_takes_no_answers_is_dropped() {
    watched(|| {
        let (server, mut client, peer) = server_and_deaf_client()?;
        let mut asked = 0;
        while client.send(peer, control(OPEN, 2 * asked + 1, 1), &[]).is_ok() {
            asked += 1;
            assert!(asked < 100_000, "the answers pile up: {:?}", server.stats());
        }
        assert!(asked > 65_536);
        let left = futures_executor::block_on(server.events().skip(1).next());
        assert!(matches!(left, Some(PeerEvent::Left(..))));
        assert_eq!(server.stats().get("operations"), 0);
        Ok(())
    });
}

#[test]
fn credit_from_a_peer_that_takes_nothing_does_not_fill_the_writer() {
    watched(|| {
        let (server, mut client, peer) = server_and_deaf_client()?;
        let listener = Listener::bind(&server, 1)?;
        client.send(peer, control(OPEN, 3, 1), &[])?;
        client.recv(Selector::ANY.in_space(Space(2)), &mut [])?;
        futures_executor::block_on(async {
            let (mut stream, piece, mut written) = (listener.accept().await, [0; 1 << 16], 0);
            let error = loop {
                client.send(peer, control(CREDIT, 3, 1 << 17), &[])?;
                match stream.write(&piece).await {
                    Ok(len) => written += len,
                    Err(error) => break error,
                }
                assert!(written < 9 << 20, "the writes pile up");
            };
            assert_eq!(error.kind(), ErrorKind::InvalidData);
            server.disconnect(stream.peer());
            drop(client);
            Ok(())
        })
    });
}
