//! A dead path and a removed device.

use std::{
    process::Command,
    time::{Duration, Instant},
};

use weft_core::*;
use weft_verbs::Mode;

use crate::rig::*;

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn a_dead_path_fails_the_connection_and_a_new_one_works_afterwards() {
    for mode in RELIABLE {
        let (mut a, mut b, at_a, _) = pair(mode);
        let body = Pinned::new(&a, vec![1; 100]);
        sh(
            "nft 'add table inet dead; add chain inet dead in { type filter hook input priority 0; }; \
            add rule inet dead in udp dport 4791 drop'",
        );
        let start = Instant::now();
        assert!(a.endpoint.send(at_a, b"unsignalled", &[]));
        // SAFETY: the memory outlives the connection.
        let posted = unsafe { a.endpoint.gather(at_a, b"head", body.span(), Token(0)) };
        assert_eq!(posted, Ok(Posted::Pending));
        until([&mut a], |[a]| !a.failed.is_empty());
        println!("{mode:?}: failed after {:.1?}", start.elapsed());
        sh("nft delete table inet dead");
        assert_eq!(a.failed[&at_a].kind(), ErrorKind::Unreachable);
        assert!(a.done[&0].is_err() && !a.endpoint.send(at_a, b"late", &[]));
        let (again, _) = join(&mut a, &mut b);
        stream(&mut a, &mut b, again, &[8, 5000]);
    }
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn a_removed_device_fails_its_connections_and_is_opened_again() {
    for mode in ALL {
        let (mut a, mut b, at_a, at_b) = pair(mode);
        let pinned = (mode != Mode::Ud).then(|| Pinned::new(&b, vec![0; 100]));
        stream(&mut a, &mut b, at_a, &[8]);
        let mut removal = Command::new("rdma").args(["link", "delete", "rxe1"]).spawn().unwrap();
        until([&mut b], |[b]| b.failed.contains_key(&at_b));
        // Removal ends only when the device is closed, which a region must not prevent.
        assert!(removal.wait().unwrap().success());
        assert_eq!(b.count("device_losses"), 1);
        assert!(pinned.iter().all(|pinned| !pinned.region.is_live()));
        assert!(b.endpoint.offer(&route(true)).is_err());
        assert!(b.endpoint.arm() && !b.wakes(Duration::from_millis(50)));
        sh("rdma link add rxe1 type rxe netdev veth1");
        let (again, at_b_again) = join(&mut a, &mut b);
        b.endpoint.close(at_b);
        stream(&mut a, &mut b, again, &[8, 3000]);
        if let Some(pinned) = pinned {
            // SAFETY: the memory outlives the connection.
            let stale = unsafe { b.endpoint.gather(at_b_again, b"x", pinned.span(), Token(0)) };
            assert!(stale.is_err());
            assert!(Pinned::new(&b, vec![0; 100]).region.is_live());
        }
    }
}
