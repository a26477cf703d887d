//! A dead path, a removed device, and one that reports no events.

use std::{
    fs,
    os::fd::{AsRawFd, RawFd},
    process::Command,
    time::{Duration, Instant},
};

use rustix::event::{EventfdFlags, eventfd};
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

/// The descriptor on which the only open device reports its events.
fn event_descriptor() -> RawFd {
    let is_events = |entry: &fs::DirEntry| {
        fs::read_link(entry.path()).is_ok_and(|to| to.to_string_lossy().contains("infinibandevent"))
    };
    let found = fs::read_dir("/proc/self/fd").unwrap().flatten().filter(is_events);
    let found: Vec<RawFd> =
        found.map(|entry| entry.file_name().to_str().unwrap().parse().unwrap()).collect();
    let [events] = found[..] else { panic!("{found:?} are not one event descriptor") };
    events
}

/// How often this thread has slept.
fn sleeps() -> u64 {
    let status = fs::read_to_string("/proc/thread-self/status").unwrap();
    let count = status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
    count.unwrap().trim().parse().unwrap()
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn a_close_does_not_wait_out_a_device_that_never_announces_a_drain() {
    let mut a = Side::new(Mode::Srq, &on("rxe0"));
    let events = event_descriptor();
    let mut b = Side::new(Mode::Srq, &on("rxe1"));
    let (_, lasting) = join(&mut a, &mut b);
    let closing = [(); 5].map(|()| join(&mut a, &mut b));
    let silent = eventfd(0, EventfdFlags::NONBLOCK).unwrap();
    // SAFETY: the number stays open, and from here on libibverbs only reads and closes it.
    assert_eq!(unsafe { libc::dup2(silent.as_raw_fd(), events) }, events);
    for (at_a, at_b) in closing {
        stream(&mut b, &mut a, at_b, &[8; 3]);
        let before = sleeps();
        a.endpoint.close(at_a);
        // 10 ms hold at most 200 naps of 50 us, however slow the machine is.
        let slept = sleeps() - before;
        assert!(slept < 300, "a close slept {slept} times");
    }
    stream(&mut b, &mut a, lasting, &[8; 100]);
}
