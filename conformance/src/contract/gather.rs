//! Packets sent from the caller's memory, and packets that arrive in pieces.

use weft_core::{Access, Capabilities, Result, Token};

use super::rig::{Block, End, Rig, number, packet};
use crate::{
    harness::{Context, Outcome, cases, skip},
    pattern::around,
};

cases![
    every_size_arrives_and_the_memory_is_free_once_done,
    gathered_and_copied_packets_keep_their_order,
    closing_ends_gathers_and_frees_their_memory,
    nothing_passes_a_packet_whose_rest_is_not_taken,
];

fn largest(cx: &Context) -> usize {
    cx.info.limits.gather.min((1 << 20) + 3)
}

fn source(cx: &Context, rig: &Rig) -> Result<Block> {
    Ok(rig.blocks(largest(cx), Access::empty(), Access::empty())?.0)
}

/// Gathers the first `len` bytes of `block`, of which `head` go as a copy that is then spoilt.
fn gather(
    end: &mut End,
    conn: weft_core::ConnId,
    block: &Block,
    head: usize,
    len: usize,
) -> Option<Token> {
    let (mut copy, body) = (block.get(0, head), block.span(head, len - head));
    // SAFETY: the block is never freed, and the cases change it only once the operation has ended.
    let posted = end.post(conn, |raw, token| unsafe { raw.gather(conn, &copy, body, token) });
    copy.fill(0xee);
    std::hint::black_box(copy);
    posted.expect("a gather within the limits")
}

fn every_size_arrives_and_the_memory_is_free_once_done(cx: &Context) -> Outcome {
    cx.needs(Capabilities::GATHER)?;
    let (mut rig, limits) = (Rig::new(cx)?, cx.info.limits);
    let block = source(cx, &rig)?;
    let edges = [9, 129, 256, limits.inline, limits.packet, 65_536, largest(cx)];
    for len in around(&edges, 8, largest(cx)) {
        for head in [0, 7, 128.min(len - 1)] {
            cx.step(format_args!("{len} bytes with a head of {head}"));
            let (bytes, ab) = (packet((len + head) as u32, len), rig.ab);
            block.set(0, &bytes);
            let mut tokens = Vec::new();
            let mut send = |end: &mut End| {
                gather(end, ab, &block, head, len).map(|token| tokens.push(token)).is_some()
            };
            if rig.a.reliable() {
                rig.until("room to gather", |rig| send(&mut rig.a));
            } else {
                rig.deliver(rig.ba, &bytes, send);
            }
            tokens.into_iter().try_for_each(|token| rig.finish(ab, token).map(drop))?;
            block.set(0, &vec![0xee; len]);
            assert!(!rig.a.reliable() || rig.next().1 == bytes, "the packet is damaged");
        }
    }
    Ok(())
}

fn gathered_and_copied_packets_keep_their_order(cx: &Context) -> Outcome {
    cx.needs(Capabilities::GATHER | Capabilities::RELIABLE)?;
    let mut rig = Rig::new(cx)?;
    let (block, len) = (source(cx, &rig)?, largest(cx).min(100_000));
    block.set(0, &packet(1 << 20, len));
    let (mut tokens, mut expected) = (Vec::new(), Vec::new());
    for id in 0..300 {
        if id % 5 < 2 {
            rig.until("room to send", |rig| rig.a.raw.send(rig.ab, &packet(id, 24), &[]));
            expected.push(id);
        } else {
            rig.until("room to gather", |rig| {
                gather(&mut rig.a, rig.ab, &block, 16, len).map(|new| tokens.push(new)).is_some()
            });
            expected.push(1 << 20);
        }
    }
    for id in expected {
        assert_eq!(number(&rig.next().1), id);
    }
    tokens.into_iter().try_for_each(|token| rig.finish(rig.ab, token).map(drop))?;
    // A second notice for any of them would fail here.
    rig.settle();
    Ok(())
}

fn closing_ends_gathers_and_frees_their_memory(cx: &Context) -> Outcome {
    cx.needs(Capabilities::GATHER)?;
    for by_drop in [false, true] {
        let mut rig = Rig::new(cx)?;
        let (block, len) = (source(cx, &rig)?, largest(cx));
        block.set(0, &packet(3, len));
        let posted = (0..64).map_while(|_| gather(&mut rig.a, rig.ab, &block, 8, len)).count();
        assert!(posted > 0, "an idle connection refused a gather");
        if by_drop {
            rig.a = End::new(&*rig.domains[0])?;
        } else {
            rig.a.close(rig.ab);
        }
        block.set(0, &vec![0xee; len]);
        rig.settle();
        rig.b.inbox.iter().for_each(|(_, bytes)| _ = number(bytes));
    }
    Ok(())
}

fn nothing_passes_a_packet_whose_rest_is_not_taken(cx: &Context) -> Outcome {
    cx.needs(Capabilities::GATHER | Capabilities::PIECES)?;
    let mut rig = Rig::new(cx)?;
    let other = rig.connect()?;
    let (block, len) = (source(cx, &rig)?, largest(cx));
    block.set(0, &packet(1, len));
    rig.b.takes = false;
    rig.until("room to gather", |rig| gather(&mut rig.a, rig.ab, &block, 8, len).is_some());
    rig.until("a first piece", |rig| rig.b.partial.len() + rig.b.inbox.len() > 0);
    if rig.b.partial.is_empty() {
        return skip(format!("a packet of {len} bytes arrived whole"));
    }
    let sent = rig.a.raw.send(rig.ab, &packet(2, 16), &[]);
    rig.round_trip(other);
    rig.settle();
    rig.b.takes = true;
    assert_eq!(number(&rig.next().1), 1);
    assert!(!sent || number(&rig.next().1) == 2);
    Ok(())
}
