//! What a provider says of itself, and how long the things that it makes live.

use std::collections::{HashMap, HashSet};

use weft_core::{Access, Buffer, Capabilities, ErrorKind, MemoryKind, RemoteSpan, Result, Token};

use super::rig::{Block, Rig};
use crate::{
    harness::{Context, Outcome, cases, skip},
    system::{descriptors, until},
};

cases![
    the_name_and_settings_are_well_formed,
    limits_agree_with_capabilities,
    what_is_not_advertised_is_refused_as_unsupported,
    endpoints_outlive_their_domain,
    regions_are_live_and_outlive_their_domain,
    allocated_memory_is_zeroed_and_outlives_its_domain,
    counters_have_distinct_names_and_include_receive_buffers,
    dropping_everything_returns_every_descriptor,
];

fn the_name_and_settings_are_well_formed(cx: &Context) -> Outcome {
    let name = cx.provider.name();
    let unfit = |c: char| c.is_uppercase() || c.is_whitespace() || c == ',';
    assert!(!name.is_empty() && !name.contains(unfit), "{name:?} cannot stand in FABRIC_PROVIDER");
    let mut keys = HashSet::new();
    for setting in cx.provider.settings() {
        assert!(keys.insert(setting.key), "{} is listed twice", setting.key);
        assert!(!setting.key.contains(unfit), "{:?} is no key", setting.key);
        assert!(!setting.help.is_empty() && !setting.help.contains('\n'), "{setting:?}: one line");
    }
    Ok(())
}

fn limits_agree_with_capabilities(cx: &Context) -> Outcome {
    let limits = cx.info.limits;
    assert!(limits.packet >= 256 && limits.inline <= limits.packet, "{limits:?}");
    assert!(limits.gather <= limits.packet || cx.has(Capabilities::PIECES), "{limits:?}");
    for (capability, limit) in [
        (Capabilities::GATHER, limits.gather),
        (Capabilities::READ, limits.transfer),
        (Capabilities::WRITE, limits.transfer),
        (Capabilities::LANES, limits.transfer.min(limits.lanes)),
        (Capabilities::REGISTRATION, limits.registered),
    ] {
        assert!(limit > 0 || !cx.has(capability), "{capability:?} with {limits:?}");
    }
    let domain = cx.domain()?;
    let before = domain.info().clone();
    let _endpoint = domain.endpoint()?;
    assert_eq!(*domain.info(), before, "a domain's description never changes");
    Ok(())
}

fn what_is_not_advertised_is_refused_as_unsupported(cx: &Context) -> Outcome {
    let mut rig = Rig::new(cx)?;
    let (block, _) = rig.blocks(64, Access::LOCAL_WRITE, Access::empty())?;
    let (conn, span, token) = (rig.ab, block.span(0, 64), Token(1));
    let refused = |capability, call: &mut dyn FnMut() -> Result<()>| {
        if !cx.has(capability) {
            assert_eq!(call().map_err(|e| e.kind()), Err(ErrorKind::Unsupported), "{capability:?}");
        }
    };
    refused(Capabilities::LANES, &mut || rig.a.offer(true, true).map(drop));
    refused(Capabilities::MAP, &mut || rig.domains[0].allocate(64).map(drop));
    if !cx.info.capabilities.intersects(Capabilities::READ | Capabilities::WRITE) {
        let (raw, remote) = (&mut rig.a.raw, RemoteSpan { address: 0, key: 0, mapped: false });
        // SAFETY: the block is never freed, and the provider has no way to a peer's memory.
        unsafe {
            refused(Capabilities::READ, &mut || raw.read(conn, span, remote, token).map(drop));
            refused(Capabilities::WRITE, &mut || raw.write(conn, span, remote, token).map(drop));
        }
    }
    rig.round_trip((rig.ab, rig.ba));
    Ok(())
}

fn endpoints_outlive_their_domain(cx: &Context) -> Outcome {
    let mut rig = Rig::new(cx)?;
    rig.domains.clear();
    rig.round_trip((rig.ab, rig.ba));
    rig.connect()?;
    Ok(())
}

fn regions_are_live_and_outlive_their_domain(cx: &Context) -> Outcome {
    cx.needs(Capabilities::REGISTRATION)?;
    let domain = cx.domain()?;
    let accesses = [Access::empty(), Access::LOCAL_WRITE, Access::REMOTE_READ, Access::all()];
    let blocks = accesses.map(|access| Block::new(&*domain, Buffer::zeroed(4097), access));
    drop(domain);
    for block in blocks {
        let region = block?.region.take().expect("the provider needs registration");
        assert!(region.is_live() && region.kind() == MemoryKind::Host);
    }
    Ok(())
}

fn allocated_memory_is_zeroed_and_outlives_its_domain(cx: &Context) -> Outcome {
    cx.needs(Capabilities::MAP)?;
    let domain = cx.domain()?;
    let mut kept = Vec::new();
    for len in [0, 1, 4095, 4096, 65_537, 1 << 20] {
        // The second may well be the first again.
        domain.allocate(len)?.fill(0xff);
        let mut buffer = domain.allocate(len)?;
        assert!(*buffer == *vec![0; len], "{len} bytes are not that many zeros");
        buffer.fill(kept.len() as u8);
        kept.push(buffer);
    }
    assert!(domain.allocate(usize::MAX - 8).is_err(), "an impossible size is an error");
    drop(domain);
    for (mark, buffer) in kept.iter().enumerate() {
        assert!(**buffer == *vec![mark as u8; buffer.len()], "buffers overlap");
    }
    Ok(())
}

fn counters_have_distinct_names_and_include_receive_buffers(cx: &Context) -> Outcome {
    let mut seen = HashMap::new();
    Rig::new(cx)?.a.raw.counters(&mut |name, value| {
        assert!(seen.insert(name, value).is_none(), "{name} is reported twice");
    });
    if seen.is_empty() {
        return skip("the provider keeps no counters");
    }
    assert!(seen.contains_key("receive_buffer_bytes"), "{seen:?}");
    Ok(())
}

fn dropping_everything_returns_every_descriptor(cx: &Context) -> Outcome {
    drop(Rig::new(cx)?);
    let before = descriptors();
    for _ in 0..3 {
        let mut rig = Rig::new(cx)?;
        rig.fill(rig.ab);
        rig.a.offer(true, false)?;
    }
    until("the descriptors to be closed", || descriptors() <= before);
    Ok(())
}
