//! Framing, coalescing, memory and failure on open connections.

mod common;

use std::{
    io::{Read, Write},
    net::TcpStream,
    process::Command,
    ptr::NonNull,
    time::Duration,
};

use common::*;
use weft_core::{ErrorKind, Posted, Span, Token};

/// An endpoint whose peer is a plain socket.
fn by_hand() -> (End, TcpStream) {
    let mut end = End::new();
    let (_, blob) = end.offer(true, LOCAL, &[LOCAL]);
    let mut socket = TcpStream::connect((LOCAL, port(&blob))).unwrap();
    socket.set_nodelay(true).unwrap();
    socket.write_all(&blob.bytes[3..19]).unwrap();
    socket.set_nonblocking(true).unwrap();
    until(|| {
        end.poll();
        socket.peek(&mut [0; 32]).is_ok_and(|len| len == 32)
    });
    socket.read_exact(&mut [0; 32]).unwrap();
    (end, socket)
}

fn some_packets(rng: &mut fastrand::Rng, count: usize) -> Vec<Vec<u8>> {
    let noise: Vec<u8> = (0..2 << 20).map(|_| rng.u8(..)).collect();
    let packet = |_| {
        let most = [8, 300, 3000, 40_000, 40_000, 1 << 20][rng.usize(..6)];
        noise[rng.usize(..1 << 20)..][..rng.usize(1..most)].to_vec()
    };
    (0..count).map(packet).collect()
}

#[test]
fn packets_survive_any_cutting_and_all_arrive_before_the_end_of_the_stream() {
    let mut rng = fastrand::Rng::with_seed(1);
    let (mut end, mut socket) = by_hand();
    let packets = some_packets(&mut rng, 200);
    for packet in &packets {
        let frame = [&(packet.len() as u32).to_le_bytes()[..], packet].concat();
        let mut rest = &frame[..];
        until(|| {
            let len = [1, 3, 200, 1500, 50_000][rng.usize(..5)].min(rest.len());
            rest = &rest[socket.write(&rest[..len]).unwrap_or(0)..];
            if rng.bool() {
                end.poll();
            }
            rest.is_empty()
        });
    }
    drop(socket);
    until(|| {
        end.poll();
        !end.failed.is_empty()
    });
    assert!(end.packets.iter().map(|(_, bytes)| bytes).eq(&packets));
}

#[test]
fn copied_and_gathered_packets_keep_their_order_through_a_full_socket() {
    let packets = some_packets(&mut fastrand::Rng::with_seed(2), 400);
    let (mut a, mut b) = (End::new(), End::new());
    let (ab, _) = join(&mut a, &mut b);
    let mut pending = Vec::new();
    for (packet, token) in packets.iter().zip((0..).map(Token)) {
        let (head, body) = packet.split_at(packet.len().min(token.0 as usize % 129));
        let body = Span { range: NonNull::from(body), region: None };
        // SAFETY: the packets outlive the endpoint.
        until(|| match unsafe { a.endpoint.gather(ab, head, body, token) }.unwrap() {
            Posted::Full => {
                a.poll();
                b.poll();
                false
            }
            posted => {
                pending.extend((posted == Posted::Pending).then_some((token, true)));
                true
            }
        });
    }
    until(|| {
        a.poll();
        b.poll();
        b.packets.len() == packets.len() && b.packets.last().map(|last| &last.1) == packets.last()
    });
    assert!(b.packets.iter().map(|(_, bytes)| bytes).eq(&packets));
    assert!(pending.len() > 10);
    assert_eq!(a.done, pending);
}

#[test]
fn an_impossible_length_costs_only_the_connection() {
    for len in [0, u32::MAX] {
        let (mut end, mut socket) = by_hand();
        socket.write_all(&[&[1, 0, 0, 0, 9][..], &len.to_le_bytes()].concat()).unwrap();
        until(|| {
            end.poll();
            !end.failed.is_empty()
        });
        assert_eq!((end.packets.len(), end.failed.remove(0).kind()), (1, ErrorKind::Protocol));
        join(&mut end, &mut End::new());
    }
}

#[test]
fn the_first_packet_leaves_at_once_and_the_rest_in_one_write() {
    let (mut a, mut b) = (End::new(), End::new());
    let (ab, _) = join(&mut a, &mut b);
    a.poll();
    let before = a.counter("tcp_writes");
    (0..500).for_each(|_| assert!(a.endpoint.send(ab, b"burst", &[])));
    until(|| {
        b.poll();
        b.packets.len() == 1
    });
    a.endpoint.flush();
    until(|| {
        b.poll();
        b.packets.len() == 500
    });
    assert_eq!(a.counter("tcp_writes") - before, 2);
}

#[test]
fn idle_peers_hold_no_buffers() {
    let (mut a, mut b) = (End::new(), End::new());
    let held = |end: &End| end.counter("receive_buffer_bytes") + end.counter("send_buffer_bytes");
    let conns: Vec<_> = (0..200).map(|_| join(&mut a, &mut b).0).collect();
    for conn in conns {
        a.endpoint.send(conn, &[1; 20_000], &[]);
        a.endpoint.send(conn, &[2; 20_000], &[]);
    }
    until(|| {
        a.poll();
        b.poll();
        b.packets.len() == 400
    });
    b.poll();
    assert!(held(&a) < 1 << 20 && held(&b) == 256 << 10, "{} and {}", held(&a), held(&b));
}

#[test]
fn a_peer_that_does_not_read_is_not_a_failure() {
    let (mut a, mut b) = (End::new(), End::new());
    let (ab, _) = join(&mut a, &mut b);
    let mut sent = 0;
    for _ in 0..300 {
        sent += (0..).take_while(|_| a.endpoint.send(ab, &[1; 30_000], &[])).count();
        a.skipped += Duration::from_secs(1);
        a.poll();
        std::thread::sleep(Duration::from_millis(10));
    }
    until(|| {
        a.poll();
        b.poll();
        assert_eq!(a.failed, []);
        b.packets.len() == sent
    });
}

/// Runs in a network namespace of its own, where it can make the loopback device drop everything.
#[test]
fn a_path_that_swallows_packets_is_a_failure() {
    const NAME: &str = "a_path_that_swallows_packets_is_a_failure";
    let run = |line: &str| Command::new("sh").args(["-c", line]).status().unwrap().success();
    let swallow = "tc qdisc add dev lo root pfifo limit 0";
    if std::env::var_os(NAME).is_none() {
        if !run(&format!("unshare -rn sh -c 'ip link set lo up && {swallow}'")) {
            return eprintln!("skipped: it needs user namespaces and iproute2");
        }
        let mut inside = Command::new("unshare");
        inside.arg("-rn").arg(std::env::current_exe().unwrap()).arg(NAME).env(NAME, "1");
        return assert!(inside.status().unwrap().success());
    }
    assert!(run("ip link set lo up"));
    let (mut a, mut b) = (End::new(), End::new());
    let (ab, _) = join(&mut a, &mut b);
    assert!(run(swallow));
    assert!(a.endpoint.send(ab, b"lost", &[]));
    until(|| {
        std::thread::sleep(Duration::from_millis(10));
        a.poll();
        !a.failed.is_empty()
    });
    assert_eq!(a.failed[0].kind(), ErrorKind::TimedOut);
}
