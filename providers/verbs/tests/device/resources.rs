//! Locked memory, completion queues and fork.

use std::{fs, ptr::NonNull};

use rustix::{
    process::{Resource, Rlimit, getrlimit, setrlimit},
    thread::{CapabilitySet, capabilities, set_capabilities},
};
use weft_core::*;
use weft_verbs::{Mode, Verbs};

use crate::rig::*;

/// Holds this thread to a locked-memory limit, as if it were an ordinary user's.
struct Limited(Rlimit);

impl Limited {
    fn to(bytes: u64) -> Self {
        let before = getrlimit(Resource::Memlock);
        setrlimit(Resource::Memlock, Rlimit { current: Some(bytes), ..before }).unwrap();
        Self::exempt(false);
        Self(before)
    }

    fn exempt(on: bool) {
        let mut sets = capabilities(None).unwrap();
        sets.effective.set(CapabilitySet::IPC_LOCK, on);
        set_capabilities(None, sets).unwrap();
    }
}

impl Drop for Limited {
    fn drop(&mut self) {
        setrlimit(Resource::Memlock, self.0).unwrap();
        Self::exempt(true);
    }
}

#[track_caller]
fn names_the_limit(error: Option<Error>, limit: &str) {
    let error = error.unwrap();
    let says = |text| error.to_string().contains(text);
    assert!(says("needs") && says(limit) && says("ulimit -l"), "{error}");
    assert_eq!(error.kind(), ErrorKind::Exhausted);
}

/// The process's pinned memory and number of descriptors.
fn holdings() -> (String, usize) {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let pinned = status.lines().find(|line| line.starts_with("VmPin")).unwrap();
    (pinned.into(), fs::read_dir("/proc/self/fd").unwrap().count())
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn a_low_locked_memory_limit_is_named_with_the_need_and_the_cure() {
    let _limited = Limited::to(64 << 10);
    for mode in ALL {
        names_the_limit(Verbs::new(mode).open(&on("rxe0")).err(), "of 64 KiB");
    }
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn under_8_mib_users_cannot_pin_what_connections_need() {
    let _limited = Limited::to(8 << 20);
    let (mut a, mut b) = (Side::new(Mode::Rc, &on("rxe0")), Side::new(Mode::Rc, &on("rxe1")));
    assert_eq!(a.domain.info().limits.registered, 4 << 20);
    let _pinned = Pinned::new(&a, vec![0; (4 << 20) - 8192]);
    let mut more = vec![0; 8192];
    // SAFETY: a region would be dropped at once.
    let refused = unsafe { a.domain.register(NonNull::from(&mut more[..]), Access::empty()) };
    names_the_limit(refused.err(), "of 8192 KiB");
    let (conn, _) = join(&mut a, &mut b);
    let refusal = (0..200).find_map(|_| a.endpoint.offer(&route(true)).err());
    names_the_limit(refusal, "of 8192 KiB");
    stream(&mut a, &mut b, conn, &[8000; 60]);
}

/// Soft-RoCE pins no queue, so this looks at the sizes that a card would pin.
#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn under_8_mib_no_completion_queue_takes_over_half_a_mib() {
    let _limited = Limited::to(8 << 20);
    let mut a = Side::new(Mode::Srq, &on("rxe0"));
    (0..150).for_each(|_| drop(a.endpoint.offer_lane(&route(true)).unwrap()));
    let listed = sh("rdma resource show cq dev rxe0 | grep ' pid '");
    let words: Vec<_> = listed.split_whitespace().collect();
    let sizes = words.windows(2).filter(|pair| pair[0] == "cqe");
    let sizes: Vec<usize> = sizes.map(|pair| pair[1].parse().unwrap()).collect();
    assert_eq!(sizes, [1023, 8191, 8191, 8191]);
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn an_endpoint_without_connections_holds_nothing() {
    for mode in ALL {
        let before_all = holdings();
        let (mut a, mut b) = (Side::new(mode, &on("rxe0")), Side::new(mode, &on("rxe1")));
        let before = holdings();
        let (at_a, at_b) = join(&mut a, &mut b);
        stream(&mut a, &mut b, at_a, &[1000; 5]);
        assert_ne!(holdings(), before);
        a.endpoint.close(at_a);
        b.endpoint.close(at_b);
        assert_eq!(holdings(), before);
        join(&mut a, &mut b);
        drop((a, b));
        assert_eq!(holdings(), before_all);
        assert_eq!(sh("rdma resource show pd | grep -c ' pid ' || true").trim(), "0");
    }
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn full_queues_that_nobody_polls_overrun_no_completion_queue() {
    let (mut a, mut b, lasting, _) = pair(Mode::Srq);
    let mut pending = 0;
    let empty = Span { range: NonNull::from(&[] as &[u8]), region: None };
    let lanes: Vec<_> = (0..40).map(|_| join_by(Endpoint::offer_lane, &mut a, &mut b)).collect();
    for &(lane, _) in &lanes {
        // SAFETY: the span is empty.
        while unsafe { a.endpoint.receive(lane, empty, Token(pending)) } == Ok(Posted::Pending) {
            pending += 1;
        }
    }
    // SAFETY: as above.
    let fill = |b: &mut Side, lane, token| unsafe { b.endpoint.gather(lane, &[], empty, token) };
    for (token, (_, lane)) in (0..pending).zip(lanes.iter().cycle()) {
        assert_eq!(fill(&mut b, *lane, Token(token)), Ok(Posted::Pending));
    }
    until([&mut b], |[b]| b.done.len() as u64 == pending);
    until([&mut a], |[a]| a.done.len() as u64 == pending);
    assert!(pending > 2048 && a.count("completion_queues") > 1);
    assert!(a.done.values().all(Result::is_ok) && a.failed.is_empty());
    stream(&mut a, &mut b, lasting, &[8; 3]);
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn a_forked_child_that_drops_everything_does_not_hurt_its_parent() {
    let (mut a, mut b, at_a, at_b) = pair(Mode::Srq);
    let (source, target) = (Pinned::new(&a, numbered(3, 9000)), Pinned::new(&b, vec![0; 9000]));
    // SAFETY: the child only drops and exits. The memory outlives the read.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            drop((a, b, source, target));
            libc::_exit(0);
        }
        let mut status = -1;
        assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
        let remote = a.endpoint.export(at_a, source.span(), Access::REMOTE_READ).unwrap();
        assert_eq!(b.endpoint.read(at_b, target.span(), remote, Token(0)), Ok(Posted::Pending));
    }
    until([&mut b], |[b]| b.done.contains_key(&0));
    assert!(b.done[&0].is_ok() && target.copy() == source.copy());
    stream(&mut a, &mut b, at_a, &[8, 5000]);
}
