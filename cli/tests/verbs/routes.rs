//! Which way each peer is reached when nobody chooses a provider.

use std::{collections::BTreeSet, env};

use weft::{Config, Selector};

use crate::guest::*;

const HUB: &str = "WEFT_TEST_HUB";
const SIZES: [usize; 3] = [8, 5000, 1 << 20];
const FAR: &[&str] = &["nsenter", "--net=/run/netns/far"];
const NO_CARD: &[&str] =
    &["unshare", "--mount", "sh", "-ec", r#"mount -t tmpfs none /dev/infiniband; exec "$@""#, "sh"];

/// A second host, which shares the guest's RDMA devices but has a network namespace of its own.
struct FarHost;

impl FarHost {
    fn new() -> Self {
        sh("ip netns add far
            ip link add wire type veth peer name wire netns far
            ip address add 203.0.113.1/24 dev wire; ip link set wire up
            nsenter --net=/run/netns/far sh -ec 'ip link set lo up; ip link set wire up
                ip address add 203.0.113.2/24 dev wire; ip route add default via 203.0.113.1'");
        Self
    }
}

impl Drop for FarHost {
    fn drop(&mut self) {
        sh("ip link delete wire; ip netns delete far");
    }
}

fn send_to_hub(address: &str) {
    let mut sender = endpoint(Config::from_env().unwrap());
    let hub = sender.connect(&address.parse().unwrap()).unwrap();
    for (tag, size) in (0..).zip(SIZES) {
        sender.send(hub, tag, &random(tag, size)).unwrap();
    }
    // The hub asks which provider each message came by, so stay until it says to leave.
    sender.recv_bytes(Selector::ANY).unwrap();
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn near_peers_use_shm_far_ones_verbs_or_else_tcp_and_any_source_sees_all() {
    let _watchdog = enter();
    if let Ok(address) = env::var(HUB) {
        return send_to_hub(&address);
    }
    let (_far, meter) = (FarHost::new(), Rule::new("accept"));
    let mut hub = endpoint(Config::new());
    let address = hub.address().to_string();
    let start = |under: &[&str]| {
        let mut sender = again(under, "any_source_sees_all");
        sender.env_remove("FABRIC_PROVIDER").env(HUB, &address).spawn().unwrap()
    };
    // The hub takes the first device, and the meter sees only what passes between the two.
    let senders = [
        start(&[]),
        start(&[FAR, &["env", "FABRIC_VERBS_DEVICE=rxe1"]].concat()),
        start(&[FAR, NO_CARD].concat()),
    ];

    let (mut seen, mut peers) = (BTreeSet::new(), Vec::new());
    for _ in 0..senders.len() * SIZES.len() {
        let (envelope, bytes) = hub.recv_bytes(Selector::ANY).unwrap();
        assert!(bytes == random(envelope.tag, SIZES[envelope.tag as usize]));
        seen.insert((hub.peer(envelope.peer).unwrap().provider.unwrap(), bytes.len()));
        peers.extend((envelope.tag == 0).then_some(envelope.peer));
    }
    let expected = ["shm", "verbs:srq", "tcp"].map(|by| SIZES.map(|size| (by.to_owned(), size)));
    assert_eq!(seen, expected.into_iter().flatten().collect());
    assert!(meter.bytes() >= SIZES.iter().sum(), "RDMA carried less than one sender's messages");

    peers.into_iter().for_each(|peer| hub.send(peer, 0, b"leave").unwrap());
    for sender in senders {
        let output = sender.wait_with_output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }
}
