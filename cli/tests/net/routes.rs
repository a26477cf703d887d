//! Which way each peer is reached.

use std::{collections::BTreeSet, fs, net::TcpListener, os::fd::AsRawFd, process::Command, thread};

use crate::{
    actor::Actor,
    host::{Host, KEY},
};

pub fn near_peers_use_shm_far_ones_tcp_and_any_source_sees_all() {
    let (here, there) = Host::pair();
    let mut hub = here.actor(&[]);
    let places = [(&here, "shm"), (&there, "tcp")].repeat(3);
    let mut expected = BTreeSet::new();
    let mut senders = Vec::new();
    for (tag, (host, provider)) in places.into_iter().enumerate() {
        let mut sender = host.actor(&[]);
        assert_eq!(sender.ask(&format!("connect {}", hub.address)), provider);
        for len in [8, 50_000, 3_000_000] {
            sender.tell(&format!("send {tag} {len}"));
            expected.insert(format!("{tag} {len} {provider}"));
        }
        senders.push(sender);
    }
    let seen: BTreeSet<_> = expected.iter().map(|_| hub.ask("receive-any")).collect();
    assert_eq!(seen, expected);
    for sender in &mut senders {
        assert_eq!([(); 3].map(|()| sender.reply()), ["sent"; 3]);
    }
}

pub fn a_wrong_first_address_is_passed_over() {
    for case in ["no route", "black hole", "refused", "another endpoint", "silence"] {
        let (here, there) = (Host::new(), Host::new());
        // The first interface leads elsewhere. The endpoint chooses its addresses without help.
        let elsewhere = Host::new();
        there.wire(&elsewhere, "other", ["10.9.0.1/24", "10.9.0.2/24"]);
        here.wire(&there, "wire", ["10.0.0.1/24", "10.0.0.2/24"]);
        let mut server = there.actor(&[]);
        let shown = format!("{:?}", server.address.parse::<weft::Address>().unwrap());
        let port = shown.split_once("ips: [10.9.0.1, 10.0.0.2], port: ").expect(&shown).1;
        let first = format!("10.9.0.1:{}", port.split(',').next().unwrap());

        match case {
            "no route" => String::new(),
            "black hole" => here.shell(
                "ip route add 10.9.0.1 dev wire; ip neighbour add 10.9.0.1 lladdr 2:0:0:0:0:9 dev wire",
            ),
            _ => here.shell("ip address add 10.9.0.1/32 dev lo"),
        };
        let _stranger = (case == "another endpoint").then(|| {
            let mut stranger = here.actor(&[KEY]);
            assert_eq!(stranger.ask(&format!("listen {first}")), first);
            stranger
        });
        let _silent = (case == "silence").then(|| listen_on(&here, &first));

        // Were the time-out waited for, the watchdog would fire.
        let mut client = here.actor(&[("FABRIC_PEER_TIMEOUT", "10m")]);
        let order = format!("connect {}", server.address);
        assert_eq!(client.connect(&mut server, &order), "tcp", "{case}");
        client.converse(&mut server);
    }
}

/// A listener on `host` that never says anything.
fn listen_on(host: &Host, place: &str) -> TcpListener {
    let namespace = host.namespace();
    let listen = || {
        // SAFETY: `setns` takes no pointer, and moves only this short-lived thread.
        assert_eq!(unsafe { libc::setns(namespace.as_raw_fd(), libc::CLONE_NEWNET) }, 0);
        TcpListener::bind(place).unwrap()
    };
    thread::scope(|scope| scope.spawn(listen).join().unwrap())
}

pub fn hosts_with_only_ipv6_meet() {
    let (here, there) = (Host::new(), Host::new());
    here.wire(&there, "wire", ["fd00:77::1/64", "fd00:77::2/64"]);
    let mut server = there.actor(&[KEY]);
    assert_eq!(server.ask("listen [::]:7000"), "[::]:7000");
    for order in [format!("connect {}", server.address), "connect-name [fd00:77::2]:7000".into()] {
        let mut client = here.actor(&[KEY]);
        assert_eq!(client.connect(&mut server, &order), "tcp");
        client.converse(&mut server);
    }
}

pub fn a_client_behind_nat_is_served_and_survives_resets() {
    let (inside, (router, outside)) = (Host::new(), Host::pair());
    inside.wire(&router, "lan", ["192.168.0.2/24", "192.168.0.1/24"]);
    inside.shell("ip route add default via 192.168.0.1");
    router.shell(
        "echo 1 > /proc/sys/net/ipv4/ip_forward
         nft 'table ip nat { chain out { type nat hook postrouting priority 100; masquerade; }; }'",
    );
    let mut server = outside.actor(&[KEY]);
    server.ask("listen 0.0.0.0:7000");
    // Which end leads is a matter of chance.
    for _ in 0..6 {
        let mut client = inside.actor(&[KEY]);
        assert_eq!(client.connect(&mut server, "connect-name 10.0.0.2:7000"), "tcp");
        client.converse(&mut server);
        thread::scope(|scope| {
            let resetter = scope.spawn(|| inside.reset_connections());
            while !resetter.is_finished() {
                client.converse(&mut server);
            }
            assert!(resetter.join().unwrap() >= 2);
        });
        client.converse(&mut server);
        drop(client);
        let reply = server.ask("receive");
        assert!(reply.starts_with("PeerLost") && reply.contains("exited"), "{reply}");
    }
}

pub fn containers_that_share_only_a_socket_directory_use_shm() {
    let shared = std::env::temp_dir().join(format!("weft-net-{:x}", fastrand::u64(..)));
    fs::create_dir(&shared).unwrap();
    let container = || {
        let mut unshare = Command::new("unshare");
        unshare.args(["--net", "--pid", "--ipc", "--uts", "--mount-proc", "--kill-child"]);
        let tiny = r#"mount -t tmpfs -o size=4k tiny /dev/shm; exec "$@""#;
        Actor::start(unshare.args(["sh", "-ec", tiny, "sh"]))
    };
    let (mut server, mut client) = (container(), container());
    let name = server.ask(&format!("listen {}/socket", shared.display()));
    assert_eq!(client.connect(&mut server, &format!("connect-name {name}")), "shm");
    fs::remove_dir_all(shared).unwrap();
    client.converse(&mut server);
    drop(client);
    assert!(server.ask("receive").starts_with("PeerLost"));
}
