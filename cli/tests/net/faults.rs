//! Networks and processes that fail.

use std::{
    io::{Read, Write},
    process::Stdio,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use crate::{
    actor::{Actor, payload},
    host::{Host, KEY, Process, RESET, wait_until},
};

const SHORT_TIME_OUT: (&str, &str) = ("FABRIC_PEER_TIMEOUT", "4s");
/// Too large for the sockets and for the receiver's budget, so that its sender waits.
const LARGE: usize = 100_000_000;

pub fn cat_is_exact_through_100_resets() {
    const BLOCK: usize = 300_000;
    let (here, there) = Host::pair();
    let cat = |host: &Host, role: &str| {
        let mut command = host.enter();
        command.envs([KEY]).args([env!("CARGO_BIN_EXE_weft"), "cat", role, "10.0.0.2:7000"]);
        Process::start(command.stdin(Stdio::piped()).stdout(Stdio::piped()))
    };
    let mut sink = cat(&there, "--listen");
    wait_until("cat listens", || there.shell("ss -Hltn").contains(":7000 "));
    let mut source = cat(&here, "--connect");

    let (enough, checked) = (Arc::new(AtomicBool::new(false)), Arc::new(AtomicU64::new(0)));
    let (mut input, mut output) = (source.0.stdin.take().unwrap(), sink.0.stdout.take().unwrap());
    let (stop, count) = (enough.clone(), checked.clone());
    let writer = thread::spawn(move || {
        let blocks = (0..).take_while(|_| !stop.load(Relaxed));
        blocks.map(|block| input.write_all(&payload(block, BLOCK)).unwrap()).count() as u64
    });
    let reader = thread::spawn(move || {
        let mut bytes = Vec::new();
        while (&mut output).take(BLOCK as u64).read_to_end(&mut bytes).unwrap() > 0 {
            let block = count.fetch_add(1, Relaxed);
            assert!(bytes == payload(block, BLOCK), "block {block} differs");
            bytes.clear();
        }
    });

    // A round may find that the last one's aftermath has ended a connection for it, so count.
    let (mut round, mut connections) = (0, 0);
    let resets = || here.resets().max(there.resets());
    while round < 100 || connections < 200 || resets() < 100 {
        assert!(round < 200, "{connections} connections, {} resets", resets());
        let before = checked.load(Relaxed);
        wait_until("data flows over a data and a control connection", || {
            assert!(!reader.is_finished(), "the stream ended in round {round}");
            checked.load(Relaxed) > before && here.connections().len() == 2
        });
        let host = if round % 2 == 0 { &here } else { &there };
        connections += host.reset_connections();
        if round % 10 < 2 {
            // For a moment, new connections are refused as well.
            host.firewall(&[RESET.into()]);
            host.firewall(&[]);
        }
        round += 1;
    }
    enough.store(true, Relaxed);
    assert!(source.succeeds() && sink.succeeds());
    reader.join().unwrap();
    let blocks = writer.join().unwrap();
    assert_eq!(checked.load(Relaxed), blocks);
    let megabytes = blocks * BLOCK as u64 / 1_000_000;
    print!("{megabytes} MB, {connections} connections ended, {} resets ", resets());
}

/// An actor on each host, connected.
fn couple(here: &Host, there: &Host, settings: &[(&str, &str)]) -> (Actor, Actor) {
    let (mut near, mut far) = (here.actor(settings), there.actor(settings));
    let order = format!("connect {}", far.address);
    assert_eq!(near.connect(&mut far, &order), "tcp");
    near.converse(&mut far);
    (near, far)
}

pub fn a_vanished_host_fails_its_operations_and_no_others() {
    let (here, there) = Host::pair();
    let orders = ["receive".into(), "send 1 8".into(), format!("send 1 {LARGE}")];
    let mut couples = orders.each_ref().map(|_| couple(&here, &there, &[SHORT_TIME_OUT]));
    there.firewall(&["drop".into()]);
    let start = Instant::now();
    couples.iter_mut().zip(&orders).for_each(|((near, _), order)| near.tell(order));
    for (near, _) in &mut couples {
        let reply = near.reply();
        assert!(reply.starts_with("PeerLost"), "{reply}");
        assert!(reply.contains("FABRIC_PEER_TIMEOUT (4s)"), "{reply}");
    }
    print!("noticed in {:.1?} of 4s ", start.elapsed());

    let (survivor, mut neighbour) = (&mut couples[0].0, here.actor(&[]));
    let order = format!("connect {}", survivor.address);
    neighbour.ask(&order);
    neighbour.tell("send 2 8");
    assert_eq!(survivor.ask("receive-any"), "2 8 shm");
}

pub fn an_outage_shorter_than_the_time_out_loses_nothing() {
    let (here, there) = Host::pair();
    let (mut near, mut far) = couple(&here, &there, &[]);
    here.shell("ip link set wire down");
    near.tell(&format!("send 3 {LARGE}"));
    far.tell("receive");
    thread::sleep(Duration::from_secs(8));
    assert_eq!((near.has_replied(), far.has_replied()), (None, None));
    here.shell("ip link set wire up");
    assert_eq!([far.reply(), near.reply()], [format!("3 {LARGE}"), "sent".into()]);
    near.converse(&mut far);
}

pub fn a_far_peer_that_is_stopped_past_the_time_out_loses_nothing() {
    let (here, there) = Host::pair();
    let (mut near, mut far) = couple(&here, &there, &[SHORT_TIME_OUT]);
    let mut newcomer = here.actor(&[SHORT_TIME_OUT]);
    far.process.stop();
    near.tell(&format!("send 4 {LARGE}"));
    newcomer.tell(&format!("connect {}", far.address));
    thread::sleep(Duration::from_secs(9));
    assert_eq!((near.has_replied(), newcomer.has_replied()), (None, None));
    far.process.signal(libc::SIGCONT);
    assert_eq!([far.ask("receive"), near.reply()], [format!("4 {LARGE}"), "sent".into()]);
    assert_eq!(newcomer.reply(), "tcp");
}

pub fn a_new_process_at_the_same_port_is_a_new_peer() {
    let (here, there) = Host::pair();
    let mut client = here.actor(&[KEY]);
    let (mut peers, mut slowest) = (Vec::new(), Duration::ZERO);
    let listen = |mut server: Actor| {
        assert_eq!(server.ask("listen 10.0.0.2:7000"), "10.0.0.2:7000");
        server
    };
    let mut server = listen(there.actor(&[KEY]));
    // Either the exit is seen, or it is hidden until the successor has the port.
    for hidden in [false, true] {
        client.connect(&mut server, "connect-name 10.0.0.2:7000");
        client.converse(&mut server);
        peers.push(client.ask("peer"));
        if hidden {
            there.firewall(&["drop".into()]);
        }
        let start = Instant::now();
        drop(server);
        server = listen(there.actor(&[KEY]));
        there.firewall(&[]);
        let reply = client.ask("send 5 8");
        assert!(reply.starts_with("PeerLost"), "{reply}");
        slowest = slowest.max(start.elapsed());
    }
    client.connect(&mut server, "connect-name 10.0.0.2:7000");
    // The first thing that it receives is not what was meant for its predecessor.
    client.converse(&mut server);
    peers.push(client.ask("peer"));
    assert!(peers[0] != peers[1] && peers[1] != peers[2] && peers[0] != peers[2], "{peers:?}");
    print!("noticed in {slowest:.1?} ");
}
