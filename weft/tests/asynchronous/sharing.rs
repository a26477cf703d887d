//! Many tasks and threads on one handle.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{StreamExt, future::join};
use tokio::task::JoinSet;
use weft::{
    Atomic, AtomicOp, Block, ErrorKind, Memory, PeerEvent, Rights, Selector, Tag,
    asynchronous::{Handle, Transport},
};

use crate::support::*;

#[test]
fn tasks_on_four_threads_each_get_their_own_replies() {
    for provider in ["shm", "tcp", "shm spin=0s"] {
        watched(move || {
            let runtime = tokio::runtime::Builder::new_multi_thread()
                .worker_threads(4)
                .enable_all()
                .build()?;
            runtime.block_on(async {
                let Pair { left, right, to_right, .. } = Pair::new(provider).await?;
                for _ in 0..3 {
                    let right = right.clone();
                    tokio::spawn(async move {
                        while let Ok((from, bytes)) = right.recv_bytes(Selector::ANY).await {
                            right.send(from.peer, from.tag, bytes).await.unwrap();
                        }
                    });
                }
                let client = |tag: u64| {
                    let left = left.clone();
                    async move {
                        for turn in 0..50 {
                            let request =
                                payload(tag * 50 + turn, if turn == 9 { 300_000 } else { 64 });
                            let request = left.send(to_right, tag, request).await?.into_vec();
                            assert!(left.recv_bytes(tag).await?.1 == request);
                        }
                        Result::Ok(())
                    }
                };
                (0..32).map(client).collect::<JoinSet<_>>().join_all().await.into_iter().collect()
            })
        });
    }
}

#[test]
fn neither_a_busy_task_nor_a_spinning_one_starves_the_others() {
    watched(|| {
        runtime().block_on(async {
            let handle = Handle::new(fabric("shm spin=10min")?.endpoint()?);
            let (waiting, busy, stop) = (handle.clone(), handle, Arc::new(AtomicBool::new(false)));
            let stopping = stop.clone();
            tokio::spawn(async move { waiting.recv_bytes(2).await });
            let busy = tokio::spawn(async move {
                while !stopping.load(Relaxed) {
                    busy.send(busy.id(), 1, Memory::Empty).await?;
                    busy.recv(1, Memory::Empty).await?;
                }
                Result::Ok(())
            });
            tokio::time::sleep(Duration::from_millis(20)).await;
            stop.store(true, Relaxed);
            busy.await??;
            tokio::time::sleep(Duration::from_millis(20)).await;
            Ok(())
        })
    });
}

#[test]
fn a_waiting_future_is_left_asleep_until_its_message_comes() {
    everywhere(async |pair| {
        let (polls, right) = (Arc::new(std::sync::atomic::AtomicU64::new(0)), &pair.right);
        let (count, left, peer) = (polls.clone(), pair.left.clone(), pair.to_right);
        let sender = std::thread::spawn(move || {
            while {
                let before = count.load(Relaxed);
                std::thread::sleep(Duration::from_millis(50));
                before == 0 || before != count.load(Relaxed)
            } {}
            futures_executor::block_on(left.send(peer, 1, vec![1])).map(drop)
        });
        let mut receive = Box::pin(right.recv_bytes(1));
        let counted = std::future::poll_fn(|cx| {
            polls.fetch_add(1, Relaxed);
            receive.as_mut().poll(cx)
        });
        assert_eq!(counted.await?.1, [1][..]);
        Ok(sender.join().unwrap()?)
    });
}

#[cfg(feature = "tokio")]
#[test]
fn on_tokio_the_runtime_itself_wakes_a_sleeping_future() {
    use std::task::{Context, Wake, Waker};
    struct Noting(Waker, std::thread::ThreadId, Arc<AtomicBool>);
    impl Wake for Noting {
        fn wake(self: Arc<Self>) {
            self.2.store(std::thread::current().id() == self.1, Relaxed);
            self.0.wake_by_ref();
        }
    }
    watched(|| {
        runtime().block_on(async {
            let (pair, here) = (Pair::new("shm").await?, Arc::new(AtomicBool::new(false)));
            let mut in_a_row = 0;
            // A runtime that is kept from its core for a tick is rightly covered for.
            while in_a_row < 3 {
                let (left, peer) = (pair.left.clone(), pair.to_right);
                let sender = std::thread::spawn(move || {
                    std::thread::sleep(Duration::from_millis(20));
                    futures_executor::block_on(left.send(peer, 1, Memory::Empty)).map(drop)
                });
                let mut receive = Box::pin(pair.right.recv_bytes(1));
                std::future::poll_fn(|cx| {
                    let noting =
                        Noting(cx.waker().clone(), std::thread::current().id(), here.clone());
                    receive.as_mut().poll(&mut Context::from_waker(&Arc::new(noting).into()))
                })
                .await?;
                sender.join().unwrap()?;
                in_a_row = if here.load(Relaxed) { in_a_row + 1 } else { 0 };
            }
            Ok(())
        })
    });
}

#[test]
fn a_handle_outlives_its_runtime_and_works_while_that_is_not_running() {
    watched(|| {
        let pair = runtime().block_on(Pair::new("shm"))?;
        let exchange = || async {
            let (received, sent) = join(pair.right.recv_bytes(1), pair.deliver(1, b"again")).await;
            assert_eq!(received?.1, "again");
            sent
        };
        let second = runtime();
        second.block_on(exchange())?;
        futures_executor::block_on(exchange())
    });
}

#[test]
fn another_executor_may_block_a_thread_of_tokio() {
    watched(|| {
        runtime().block_on(async {
            let handle = Handle::new(fabric("shm")?.endpoint()?);
            // Enough for some to yield, to a runtime that never gets its thread back.
            futures_executor::block_on(async {
                for number in 0..300 {
                    handle.send(handle.id(), number, Memory::Empty).await?;
                    assert_eq!(handle.recv_bytes(Selector::ANY).await?.0.tag, number);
                }
                Ok(())
            })
        })
    });
}

#[test]
fn a_sender_without_credit_waits_in_ready_until_the_receiver_reads() {
    watched(|| {
        runtime().block_on(async {
            let Pair { left, right, to_right, .. } = Pair::new("shm budget=64k").await?;
            let mut sent = 0;
            let pause = Duration::from_millis(100);
            while sent == 0 || tokio::time::timeout(pause, left.ready(to_right, 1000)).await.is_ok()
            {
                sent += u64::from(left.try_send(to_right, sent, &[0; 1000])?);
                assert!(sent < 64, "the budget holds no more");
                tokio::task::yield_now().await;
            }
            let read =
                right.incoming(Selector::ANY).take(sent as usize).map(|one| one.unwrap().0.tag);
            let (ready, tags) = join(left.ready(to_right, 1000), read.collect::<Vec<_>>()).await;
            ready?;
            assert!(tags.into_iter().eq(0..sent) && left.try_send(to_right, 0, &[0; 1000])?);
            assert_eq!(left.ready(to_right, 1 << 30).await.unwrap_err().kind(), ErrorKind::Invalid);
            Ok(())
        })
    });
}

#[test]
fn a_flooding_client_does_not_stall_another() {
    watched(|| {
        runtime().block_on(async {
            let Pair { left: flooder, right: server, to_right, .. } =
                Pair::new("shm budget=256k").await?;
            let client = Handle::new(server.fabric().endpoint()?);
            let peer = client.connect(&server.address()).await?;
            let flood = tokio::spawn(async move {
                while flooder.send(to_right, 0, vec![0; 1000]).await.is_ok() {}
            });
            let mut requests = server.incoming(Selector::ANY);
            let flooder = requests.next().await.unwrap()?.0.peer;
            tokio::spawn(async move {
                while let Some(Ok((from, bytes))) = requests.next().await {
                    if from.tag == 1 {
                        server.send(from.peer, 1, bytes).await?;
                    } else if from.tag == 2 {
                        server.disconnect(flooder);
                    }
                }
                Result::Ok(())
            });
            for number in 0..50 {
                client.send(peer, 1, vec![number]).await?;
                assert_eq!(client.recv_bytes(1).await?.1, [number][..]);
            }
            assert!(!flood.is_finished());
            client.send(peer, 2, Memory::Empty).await?;
            Ok(flood.await?)
        })
    });
}

#[test]
fn a_transport_object_carries_messages_memory_and_events() {
    everywhere(async |Pair { left, right, to_right, to_left }| {
        let [left, right]: [Arc<dyn Transport>; 2] = [Arc::new(left), Arc::new(right)];
        let key = right.expose(vec![0; 8].into(), Rights::all()).map_err(|(error, _)| error)?;
        left.write(to_right, key, 2, vec![7; 2].into()).await?;
        assert_eq!(left.read(to_right, key, 1, vec![9; 2].into()).await?.into_vec(), [0, 7]);
        let refused = left.read(to_right, key, 7, vec![9; 2].into()).await.unwrap_err();
        assert_eq!(refused.memory.into_vec(), [9, 9], "a failure hands the memory back");
        assert_eq!(right.revoke(key).await?.into_vec(), [0, 0, 7, 7, 0, 0, 0, 0]);

        left.send(to_right, Tag::new(1), vec![1, 2, 3].into()).await?;
        let cut = right.recv(1.into(), vec![0; 2].into()).await.unwrap_err();
        assert_eq!((cut.error.kind(), cut.envelope.len), (ErrorKind::Truncated, 3));
        left.ready(to_right, 4).await?;
        assert!(left.try_send(to_right, Tag::UNTAGGED, b"last")?);
        left.flush(to_right).await?;
        left.disconnect(to_right);

        let rest: Vec<_> = right.incoming(Selector::UNTAGGED.from(to_left)).collect().await;
        assert!(matches!(&rest[..], [Ok((_, last)), Err(_)] if last == "last"), "{rest:?}");
        let events: Vec<_> = right.events().take(2).collect().await;
        assert!(
            matches!(events[..], [PeerEvent::Joined(one), PeerEvent::Left(same, _)] if one == same)
        );
        Ok(())
    });
}

#[test]
fn a_batch_and_an_atomic_land_before_their_notice() {
    everywhere(async |Pair { left, right, to_right, .. }| {
        let key =
            right.expose(right.fabric().alloc(24)?, Rights::all()).map_err(|(error, _)| error)?;
        assert_eq!(left.atomic(to_right, key, 0, Atomic::u64(AtomicOp::Swap(u64::MAX))).await?, 0);
        let blocks =
            vec![Block { local: 0, remote: 20, len: 1 }, Block { local: 1, remote: 8, len: 1 }];
        left.write_batch(to_right, key, vec![1, 2], blocks.clone(), Some(5.into())).await?;
        right.recv(5, Memory::Empty).await?;
        let mut window = [0; 24];
        right.read_exposed(key, 0, &mut window)?;
        assert_eq!((window[7], window[8], window[20]), (255, 2, 1));
        assert_eq!(
            left.read_batch(to_right, key, vec![0; 2], blocks, None).await?.into_vec(),
            [1, 2]
        );
        Ok(())
    });
}
