//! Registration is never stale, stays under its budget, and spares buffers in frequent use a copy.

use std::sync::Arc;

use weft::{Buffer, Memory, Result, Selector};
use weft_core::Capabilities;

use super::side::Side;
use crate::{
    harness::{Context, Outcome, cases},
    pattern,
    system::Pages,
};

cases![
    new_pages_at_an_old_address_send_and_receive_their_own_bytes,
    buffers_cycle_under_a_small_budget_and_none_is_kept_alive,
    only_a_buffer_in_frequent_use_is_sent_with_no_copy,
];

fn new_pages_at_an_old_address_send_and_receive_their_own_bytes(cx: &Context) -> Outcome {
    let sizes = [cx.policies.eager_limit.min(4096), cx.large()];
    let part = |side: &mut Side, sends: bool| -> Outcome {
        let (mut address, mut reused) = (0, 0);
        for tag in 0..12 {
            let (len, mut pages) = (sizes[tag as usize / 6], Pages::new(address, sizes[1]));
            reused += usize::from(pages.0.addr().get() == address);
            address = pages.0.addr().get();
            if sends {
                pattern::fill(tag, pages.as_mut());
            }
            let mut buffer = Buffer::from_owner(pages);
            drop(buffer.split_off(len));
            // More than once, so that it counts as being in frequent use.
            for _ in 0..3 {
                match (sends, tag % 3 == 0) {
                    (true, true) => side.ep.send(side.peer, tag, &buffer)?,
                    (false, true) => drop(side.ep.recv(tag, &mut buffer)?),
                    (_, false) => {
                        let op = match sends {
                            true => side.ep.post_send(side.peer, tag, buffer, 0),
                            false => side.ep.post_recv(tag, buffer, 0),
                        };
                        buffer = side.finish(op)?.memory.into_buffer();
                    }
                }
                pattern::check(tag, &buffer);
            }
        }
        assert!(reused > 0, "the address was never free again");
        Ok(())
    };
    let policies = if cx.has(Capabilities::REGISTRATION) { 3 } else { 1 };
    for policy in &["cached", "predictive", "per-operation"][..policies] {
        let config = cx.with("registration", policy)?;
        cx.pair_with([&config; 2], |a| part(a, true), |b| part(b, false))?;
    }
    Ok(())
}

/// Heap memory whose lifetime shows in the count of an `Arc`.
struct Counted(Vec<u8>, #[expect(dead_code, reason = "held for its count")] Arc<()>);

impl AsMut<[u8]> for Counted {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

fn buffers_cycle_under_a_small_budget_and_none_is_kept_alive(cx: &Context) -> Outcome {
    cx.needs(Capabilities::REGISTRATION)?;
    let len = cx.policies.eager_limit + 1;
    let budget = 8 * len.next_multiple_of(4096) as u64;
    let alive = Arc::new(());
    cx.pair_with(
        [&cx.with("registration_budget", budget)?; 2],
        |a| {
            // Twice the budget's worth stay alive, so that the cache must evict as well as forget.
            let mut kept: Vec<_> = (0..16).map(|_| Memory::Empty).collect();
            let count = a.lead_rounds(cx.bulk(40, 100_000), |a, tag| {
                let buffer = Buffer::from_owner(Counted(pattern::make(tag, len), alive.clone()));
                let op = a.ep.post_send(a.peer, tag, buffer, 0);
                kept[tag as usize % 16] = a.finish(op)?.memory;
                assert!(Arc::strong_count(&alive) <= 1 + 16 + 8, "dropped buffers are kept alive");
                assert!(tag % 16 > 0 || a.stat("registration_cached_bytes") <= budget);
                Ok(())
            })?;
            let evicted = a.stat("registration_evictions");
            cx.note(format_args!("{count} buffers, {evicted} evictions"));
            Ok(())
        },
        |b| Ok(b.follow_rounds(|b, tag| b.expect(tag, len))?),
    )
}

fn only_a_buffer_in_frequent_use_is_sent_with_no_copy(cx: &Context) -> Outcome {
    cx.needs(Capabilities::REGISTRATION | Capabilities::GATHER)?;
    let len = cx.policies.eager_limit.min(cx.info.limits.gather - 128);
    let send = |a: &mut Side, tag: u64, mut buffer: Buffer| -> Result<Buffer> {
        pattern::fill(tag, &mut buffer);
        let op = a.ep.post_send(a.peer, tag, buffer, 0);
        Ok(a.finish(op)?.memory.into_buffer())
    };
    cx.pair(
        |a| {
            let before = a.stat("registrations");
            (0..50).try_for_each(|tag| send(a, tag, Buffer::zeroed(len)).map(drop))?;
            assert_eq!((a.stat("registrations"), a.stat("zero_copy_eager_sends")), (before, 0));
            let (mut buffer, mut tag) = (Buffer::zeroed(len), 50);
            while a.stat("zero_copy_eager_sends") < 20 {
                assert!(tag < 50_000, "a buffer in constant use is still copied");
                (buffer, tag) = (send(a, tag, buffer)?, tag + 1);
            }
            assert_eq!(a.stat("registrations"), before + 1);
            cx.note(format_args!("{len} bytes were copied for {} sends", tag - 70));
            Ok(a.send(tag, 0)?)
        },
        |b| {
            for tag in 0.. {
                let (envelope, bytes) = b.ep.recv_bytes(Selector::ANY)?;
                assert_eq!(envelope.tag, tag);
                pattern::check(tag, &bytes);
                if bytes.is_empty() {
                    break;
                }
            }
            Ok(())
        },
    )
}
