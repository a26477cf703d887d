//! Promise 8, and bad input: the error names the cause and the cure, and nothing is lost.

use rustix::process::Resource;
use weft::{Address, Bytes, Error, ErrorKind, Fabric, PeerId, Result, Selector, Tag};

use super::side::{Side, fails};
use crate::{
    harness::{Context, Outcome, cases, skip},
    pattern,
    system::{PATIENCE, memory, set_limit, steady_memory},
};

cases![
    an_unknown_provider_or_setting_is_named_with_the_choices,
    an_altered_address_is_refused,
    misuse_fails_that_call_alone,
    a_message_above_the_allocation_limit_names_the_setting,
    running_out_of_descriptors_fails_a_connect_and_a_later_one_works,
    running_out_of_memory_fails_a_connect_and_a_later_one_works,
];

#[track_caller]
fn mentions(error: &Error, words: &[&str]) {
    let text = error.to_string().to_lowercase();
    assert!(words.iter().all(|word| text.contains(word)), "{text:?} lacks one of {words:?}");
}

fn an_unknown_provider_or_setting_is_named_with_the_choices(cx: &Context) -> Outcome {
    let open = |key, value| cx.with(key, value).and_then(Fabric::open).map(drop);
    let name = cx.provider.name();
    mentions(&fails(open("provider", "smh"), ErrorKind::Invalid), &["smh", "shm", name]);
    mentions(&fails(open("budgte", "1M"), ErrorKind::Invalid), &["budgte", "budget"]);
    mentions(&fails(open("budget", "lots"), ErrorKind::Invalid), &["budget", "lots"]);
    mentions(&fails(open("rendezvous", "pull"), ErrorKind::Invalid), &["pull", "pipeline"]);
    Ok(Fabric::open(cx.with("provider", format!(" {} \r\n", name.to_uppercase()))?).map(drop)?)
}

/// Nothing is dialled: each is refused as it is read.
fn an_altered_address_is_refused(cx: &Context) -> Outcome {
    let address = cx.endpoint()?.address();
    for at in 0..Address::LEN {
        let mut bytes = address.to_bytes();
        fails(Address::from_bytes(&bytes[..at]), ErrorKind::Invalid);
        bytes[at] ^= 1;
        mentions(&fails(Address::from_bytes(&bytes), ErrorKind::Invalid), &["address"]);
    }
    let text = address.to_string();
    for bad in ["", "localhost:80", &text[1..], &text[..text.len() - 1]] {
        fails(bad.parse::<Address>(), ErrorKind::Invalid);
    }
    Ok(())
}

fn misuse_fails_that_call_alone(cx: &Context) -> Outcome {
    cx.pair(
        |a| {
            a.ep.probe(1)?;
            let op = a.ep.post_recv(1, Bytes::from_static(b"read-only"), 0);
            let done = a.ep.wait_for(op)?;
            fails(done.result, ErrorKind::Invalid);
            assert_eq!(done.memory.into_vec(), b"read-only");
            assert!(a.ep.wait_for(op).is_err(), "waiting for a finished operation is an error");
            let limit = cx.policies.eager_limit;
            let error = fails(a.ep.try_send(a.peer, 1, &vec![0; limit + 1]), ErrorKind::Invalid);
            mentions(&error, &["eager"]);
            for stranger in [u64::MAX, 1 << 40, 77].map(PeerId::from_bits) {
                assert!(a.ep.send(stranger, 1, &[]).is_err() && a.ep.peer(stranger).is_err());
                assert!(a.ep.recv(Selector::ANY.from(stranger), &mut []).is_err());
                assert!(a.ep.flush(stranger).is_err());
                a.ep.disconnect(stranger);
            }
            Ok(a.expect_next(1, 9)?)
        },
        |b| Ok(b.send(1, 9)?),
    )
}

fn a_message_above_the_allocation_limit_names_the_setting(cx: &Context) -> Outcome {
    let len = cx.large();
    cx.pair_with(
        [&cx.with("untagged_limit", len - 1)?; 2],
        |a| {
            let error = a.ep.recv_bytes(Selector::UNTAGGED).expect_err("it is above the limit");
            mentions(&error, &["untagged_limit", &(len - 1).to_string()]);
            // The refused message is either still there or gone, but the next one is intact.
            let mut bytes = vec![0; len];
            while a.ep.recv(Selector::UNTAGGED, &mut bytes)?.len == len {
                pattern::check(1, &bytes);
            }
            pattern::check(2, &bytes[..len - 1]);
            Ok(())
        },
        |b| {
            b.ep.post_send(b.peer, Tag::UNTAGGED, pattern::make(1, len), 0);
            b.ep.post_send(b.peer, Tag::UNTAGGED, pattern::make(2, len - 1), 0);
            Ok(b.complete(2)?)
        },
    )
}

/// Connects under ever looser limits, which `limit` sets, until it works. Returns the errors.
fn starve(side: &mut Side, resource: Resource, limit: impl Fn(u64) -> u64) -> Outcome<Vec<Error>> {
    let mut errors = Vec::new();
    for spare in 0..40 {
        side.other.tell(1);
        let mut ep = side.fabric.endpoint()?;
        let address = side.other.swap(ep.address())?;
        let before = set_limit(resource, Some(limit(spare)));
        let peer = ep.add_peer(&address);
        ep.post_connect(peer, 0);
        let result = ep.wait(Some(PATIENCE)).map(|done| done.result);
        set_limit(resource, before);
        let result = result.expect("a starved connect ends");
        let peer = ep.connect(&address)?;
        ep.send(peer, 1, &[])?;
        side.other.sync();
        match result {
            Err(error) => errors.push(error),
            Ok(()) => break,
        }
    }
    side.other.tell(0);
    Ok(errors)
}

fn be_dialled(side: &mut Side) -> Outcome {
    while side.other.hear() == 1 {
        let mut ep = side.fabric.endpoint()?;
        side.other.swap(ep.address())?;
        ep.recv(1, &mut [])?;
        side.other.sync();
    }
    Ok(())
}

fn running_out_of_descriptors_fails_a_connect_and_a_later_one_works(cx: &Context) -> Outcome {
    cx.needs_processes()?;
    // The limit is on a descriptor's number, so it leaves `spare` if it is the next free one's.
    let limit = |spare| {
        use std::os::fd::AsRawFd;
        let taken: Result<Vec<_>, _> =
            (0..=spare).map(|_| rustix::io::dup(std::io::stderr())).collect();
        taken.expect("free descriptors")[spare as usize].as_raw_fd() as u64
    };
    cx.pair(
        |a| {
            let errors = starve(a, Resource::Nofile, limit)?;
            assert!(!errors.is_empty(), "a connect needed no descriptor");
            errors.iter().for_each(|error| mentions(error, &["ulimit -n"]));
            cx.note(format_args!("it ran out at {} steps", errors.len()));
            Ok(())
        },
        be_dialled,
    )
}

fn running_out_of_memory_fails_a_connect_and_a_later_one_works(cx: &Context) -> Outcome {
    cx.needs_processes()?;
    cx.pair(
        |a| {
            // Rust aborts when the heap is full, so the heap gets room that it keeps.
            #[cfg(target_env = "gnu")]
            // SAFETY: these only tune the allocator.
            unsafe {
                libc::mallopt(libc::M_MMAP_MAX, 0);
                libc::mallopt(libc::M_TRIM_THRESHOLD, i32::MAX);
            }
            drop(std::hint::black_box(Vec::<u8>::with_capacity(256 << 20)));
            steady_memory();
            let limit = |spare: u64| memory("VmSize") as u64 + (16_u64 << 10 << (2 * spare));
            let errors = starve(a, Resource::As, limit)?;
            if errors.is_empty() {
                return skip("a connect maps no memory");
            }
            errors.iter().for_each(|error| mentions(error, &["memory"]));
            cx.note(format_args!("it ran out at {} steps", errors.len()));
            Ok(())
        },
        be_dialled,
    )
}
