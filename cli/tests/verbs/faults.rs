//! Real faults between the two devices, with every byte compared.

use std::{
    io::{Read, Write},
    process::{Child, Stdio},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use crate::guest::*;

const STRETCH: usize = 1 << 20;

/// `weft cat` from one device to the other.
struct Cat {
    client: Child,
    listener: Child,
    stretches: u64,
    _watchdog: Watchdog,
}

impl Cat {
    fn start(providers: &str) -> Self {
        let (_watchdog, name) = (enter(), "127.0.0.1:7471");
        let mut listener = weft(providers, "rxe1");
        let listener = listener.args(["cat", "--listen", name]).stdout(Stdio::piped()).spawn();
        while sh("ss -Hltn sport = 7471").is_empty() {
            thread::sleep(Duration::from_millis(20));
        }
        let mut client = weft(providers, "rxe0");
        let client = client.args(["cat", "--connect", name]).stdin(Stdio::piped()).spawn();
        Self { client: client.unwrap(), listener: listener.unwrap(), stretches: 0, _watchdog }
    }

    /// Passes `len` bytes through, and calls `fault` as soon as the first are out. The last 64 KiB
    /// go in only after that. Returns its result, and the longest wait for output.
    fn carry<T>(&mut self, len: usize, fault: impl FnOnce() -> T) -> (T, Duration) {
        self.stretches += 1;
        let sent = random(self.stretches, len);
        let input = self.client.stdin.as_mut().unwrap();
        let output = self.listener.stdout.as_mut().unwrap();
        thread::scope(|scope| {
            let ((front, back), (release, held)) =
                (sent.split_at(len - (1 << 16)), mpsc::channel());
            scope.spawn(move || {
                input.write_all(front).unwrap();
                held.recv().unwrap();
                input.write_all(back).unwrap();
            });
            let (mut got, mut chunks) = ([0; 1 << 16], sent.chunks(1 << 16));
            let mut check = |chunk: &[u8]| {
                let start = Instant::now();
                output.read_exact(&mut got).unwrap();
                assert!(got == chunk, "the stream is damaged");
                start.elapsed()
            };
            check(chunks.next().unwrap());
            let fault = fault();
            release.send(()).unwrap();
            (fault, chunks.map(check).max().unwrap_or_default())
        })
    }

    /// Whether verbs carries the stream now.
    fn is_on_verbs(&mut self) -> bool {
        let (meter, len) = (Rule::new("accept"), 1 << 18);
        self.carry(len, || ());
        meter.bytes() >= len
    }

    fn finish(mut self) {
        self.client.stdin = None;
        let mut rest = Vec::new();
        self.listener.stdout.take().unwrap().read_to_end(&mut rest).unwrap();
        let exits = [self.client.wait().unwrap(), self.listener.wait().unwrap()];
        assert!(rest.is_empty() && exits.iter().all(|exit| exit.success()), "{exits:?}");
    }
}

impl Drop for Cat {
    fn drop(&mut self) {
        for child in [&mut self.client, &mut self.listener] {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

/// Streams over `provider` alone, whose path is cut and then, three seconds later, repaired.
fn ride_out<T: Send + 'static>(provider: &str, cut: fn() -> T, repair: fn(T)) {
    let mut cat = Cat::start(provider);
    let (outage, wait) = cat.carry(STRETCH, || {
        let cut = cut();
        thread::spawn(move || {
            thread::sleep(Duration::from_secs(3));
            let ended = Instant::now();
            repair(cut);
            ended
        })
    });
    let arrived = Instant::now();
    assert!(outage.join().unwrap() < arrived, "the outage did not stop the stream");
    println!("{provider}: the stream stood still for {wait:.1?}");
    assert!(cat.is_on_verbs());
    cat.finish();
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn cat_rides_out_the_loss_of_all_rdma_packets_for_a_while() {
    for provider in ["verbs:rc", "verbs:srq", "verbs:ud"] {
        ride_out(provider, || Rule::new("drop"), |dead| while dead.bytes() == 0 {});
    }
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn cat_rides_out_the_device_being_deleted_and_added_again() {
    for provider in ["verbs:srq", "verbs:ud"] {
        ride_out(
            provider,
            || assert!(!sh("rdma link delete rxe1; rdma link show").contains("rxe1")),
            |()| drop(sh("rdma link add rxe1 type rxe netdev veth1")),
        );
    }
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn cat_rides_out_a_link_that_goes_down_and_up() {
    ride_out(
        "verbs:srq",
        || sh("ip link set veth1 down"),
        |_| {
            sh("ip link set veth1 up
            ip route replace 192.0.2.0/24 dev veth1 metric 1
            ip route replace 198.51.100.0/24 dev veth0 metric 1
            ip neighbor replace 192.0.2.1 dev veth1 lladdr 02:00:00:00:00:01
            ip neighbor replace 198.51.100.1 dev veth0 lladdr 02:00:00:00:00:02");
        },
    );
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn cat_moves_to_tcp_and_back_and_ends_there_if_verbs_stays_dead() {
    for providers in ["verbs:srq,tcp", "verbs:ud,tcp"] {
        let mut cat = Cat::start(providers);
        let fail_over = |cat: &mut Cat| {
            let (dead, wait) = cat.carry(STRETCH, || Rule::new("drop"));
            println!("{providers}: moved to TCP in {wait:.1?}");
            assert!(dead.bytes() > 0);
            dead
        };
        assert!(cat.is_on_verbs());
        drop(fail_over(&mut cat));
        let start = Instant::now();
        while !cat.is_on_verbs() {}
        println!("{providers}: moved back within {:.1?}", start.elapsed());
        let _for_good = fail_over(&mut cat);
        cat.finish();
    }
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn datagrams_stay_exact_under_loss_reordering_and_duplication() {
    struct Netem;
    impl Drop for Netem {
        fn drop(&mut self) {
            sh("tc qdisc delete dev veth0 root; tc qdisc delete dev veth1 root");
        }
    }
    const MESSAGES: u64 = 600;
    let _watchdog = enter();
    sh("for end in veth0 veth1; do
            tc qdisc add dev $end root netem delay 2ms loss 10% duplicate 10% reorder 10%
        done");
    let _netem = Netem;
    let message = |n: u64| random(n, [0, 8, 300, 4000, 4100, 9000, 70_000][n as usize % 7]);
    thread::scope(|scope| {
        for (mut endpoint, peer) in pair("verbs:ud") {
            scope.spawn(move || {
                for n in 0..MESSAGES {
                    endpoint.post_send(peer, n, message(n), n);
                }
                for n in 0..MESSAGES {
                    let (envelope, got) = endpoint.recv_bytes(weft::Selector::ANY).unwrap();
                    assert!(envelope.tag == n && got == message(n), "message {n} is wrong");
                }
                (0..MESSAGES).for_each(|_| endpoint.wait(None).unwrap().result.unwrap());
                let stats = endpoint.stats();
                let counts = ["retransmitted", "reordered", "duplicated"]
                    .map(|what| (what, stats.get(&format!("datagrams_{what}"))));
                println!("{} datagrams: {counts:?}", stats.get("datagrams_sent"));
                assert!(counts.iter().all(|(_, count)| *count > 0));
                assert!(endpoint.try_probe(weft::Selector::ANY).unwrap().is_none());
                endpoint.close().unwrap();
            });
        }
    });
    assert!(number_after("dropped", &sh("tc -s qdisc show dev veth0")) > 0);
}
