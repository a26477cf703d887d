//! Lanes: ordered queues whose receives are the caller's buffers.

use weft_core::{Access, Capabilities, ConnId, ErrorKind, Result, Token};

use super::rig::{Block, Rig};
use crate::{
    harness::{Context, Outcome, cases, skip},
    pattern,
    system::until,
};

cases![
    messages_fill_receives_in_order,
    a_message_waits_for_its_receive_and_holds_up_nothing,
    a_message_lands_while_its_receiver_makes_no_call,
    a_longer_message_breaks_only_its_lane,
    halting_reports_every_operation_with_no_help,
    a_closed_lane_leaves_its_receives_alone,
    the_advertised_number_of_lanes_can_be_offered,
];

const SLOT: usize = 20_000;

/// Eight slots at each end. Slot `n` at `a` holds payload `n`, and is sent to slot `n` at `b`.
struct Lanes {
    rig: Rig,
    from: Block,
    into: Block,
    most: usize,
}

type Lane = (ConnId, ConnId);

impl Lanes {
    fn new(cx: &Context) -> Outcome<(Self, Lane)> {
        cx.needs(Capabilities::LANES)?;
        let mut rig = Rig::new(cx)?;
        let (from, into) = rig.blocks(8 * SLOT, Access::empty(), Access::LOCAL_WRITE)?;
        (0..8).for_each(|slot| from.set(slot * SLOT, &pattern::make(slot as u64, SLOT)));
        let lane = rig.join(true)?;
        Ok((Self { rig, from, into, most: cx.info.limits.transfer.min(SLOT) }, lane))
    }

    fn send(&mut self, (lane, _): Lane, slot: usize, len: usize) -> Result<Token> {
        let span = self.from.span(slot * SLOT, len);
        // SAFETY: the block is never freed or changed.
        self.rig.post(lane, |raw, token| unsafe { raw.gather(lane, &[], span, token) })
    }

    fn receive(&mut self, (_, lane): Lane, slot: usize, len: usize) -> Result<Token> {
        let span = self.into.span(slot * SLOT, len);
        self.rig.turn();
        // SAFETY: the block is never freed, and each slot has one receive at a time.
        let token = self.rig.post(lane, |raw, token| unsafe { raw.receive(lane, span, token) });
        self.rig.turn();
        token
    }

    #[track_caller]
    fn received(&mut self, (_, lane): Lane, token: Token, slot: usize, len: usize) -> Result<()> {
        self.rig.turn();
        let reported = self.rig.finish(lane, token)?;
        self.rig.turn();
        assert_eq!(reported, len, "a receive is done with its message's length");
        pattern::check(slot as u64, &self.into.get(slot * SLOT, len));
        assert!(!self.into.get(slot * SLOT + len, SLOT - len).iter().any(|byte| *byte != 0));
        Ok(())
    }
}

fn messages_fill_receives_in_order(cx: &Context) -> Outcome {
    let (mut lanes, lane) = Lanes::new(cx)?;
    let sizes = [1, 0, 8, 255, 0, 4097, SLOT - 1, SLOT].map(|len| len.min(lanes.most));
    let mut posted = Vec::new();
    for (slot, len) in sizes.into_iter().enumerate() {
        posted.push((lanes.receive(lane, slot, lanes.most)?, lanes.send(lane, slot, len)?));
    }
    for (slot, (receive, send)) in posted.into_iter().enumerate() {
        lanes.received(lane, receive, slot, sizes[slot])?;
        lanes.rig.finish(lane.0, send)?;
    }
    // The end that did not lead can send too.
    lanes.rig.turn();
    (lanes.from, lanes.into) = lanes.rig.blocks(SLOT, Access::empty(), Access::LOCAL_WRITE)?;
    lanes.from.set(0, &pattern::make(0, SLOT));
    let back = (lane.1, lane.0);
    let receive = lanes.receive(back, 0, 100)?;
    lanes.send(back, 0, 100)?;
    Ok(lanes.received(back, receive, 0, 100)?)
}

fn a_message_waits_for_its_receive_and_holds_up_nothing(cx: &Context) -> Outcome {
    let (mut lanes, stalled) = Lanes::new(cx)?;
    let waiting = lanes.send(stalled, 0, 100)?;
    lanes.rig.round_trip((lanes.rig.ab, lanes.rig.ba));
    if cx.info.limits.lanes > 1 {
        let other = lanes.rig.join(true)?;
        let receive = lanes.receive(other, 1, 100)?;
        lanes.send(other, 1, 100)?;
        lanes.received(other, receive, 1, 100)?;
    }
    (0..4).for_each(|_| lanes.rig.settle());
    assert!(!lanes.rig.a.done.contains_key(&waiting), "a send was done before it had landed");
    let receive = lanes.receive(stalled, 0, 100)?;
    lanes.received(stalled, receive, 0, 100)?;
    lanes.rig.finish(stalled.0, waiting)?;
    Ok(())
}

/// Sends slot 0 and waits until it is done, while only the sender polls.
fn land_unseen(lanes: &mut Lanes, lane: Lane) -> Result<()> {
    let send = lanes.send(lane, 0, lanes.most)?;
    until("a send whose receiver makes no call", || {
        lanes.rig.a.pump();
        lanes.rig.a.done.contains_key(&send)
    });
    lanes.rig.finish(lane.0, send).map(drop)
}

fn a_message_lands_while_its_receiver_makes_no_call(cx: &Context) -> Outcome {
    let (mut lanes, lane) = Lanes::new(cx)?;
    let receive = lanes.receive(lane, 0, lanes.most)?;
    lanes.rig.settle();
    land_unseen(&mut lanes, lane)?;
    pattern::check(0, &lanes.into.get(0, lanes.most));
    Ok(lanes.received(lane, receive, 0, lanes.most)?)
}

fn a_longer_message_breaks_only_its_lane(cx: &Context) -> Outcome {
    let (mut lanes, lane) = Lanes::new(cx)?;
    let receive = lanes.receive(lane, 0, 100)?;
    let send = lanes.send(lane, 0, 101).and_then(|send| lanes.rig.finish(lane.0, send));
    assert!(send.is_err(), "a message that did not fit was sent");
    lanes.rig.turn();
    assert!(lanes.rig.finish(lane.1, receive).is_err(), "a message that did not fit was received");
    lanes.rig.turn();
    assert_eq!(lanes.into.get(100, 8), [0; 8], "the message overran its receive");
    lanes.rig.a.close(lane.0);
    lanes.rig.b.close(lane.1);
    lanes.rig.round_trip((lanes.rig.ab, lanes.rig.ba));
    Ok(())
}

fn halting_reports_every_operation_with_no_help(cx: &Context) -> Outcome {
    let (mut lanes, lane) = Lanes::new(cx)?;
    let receives = [lanes.receive(lane, 0, lanes.most)?, lanes.receive(lane, 1, lanes.most)?];
    lanes.rig.settle();
    land_unseen(&mut lanes, lane)?;
    let b = &mut lanes.rig.b;
    b.raw.halt(lane.1);
    until("the halted receives", || {
        b.pump();
        receives.iter().all(|token| b.done.contains_key(token))
    });
    assert_eq!(b.done[&receives[0]], Ok(lanes.most), "a message that had landed was lost");
    assert!(b.done[&receives[1]].is_err(), "a receive succeeded with no message");

    let (mut lanes, lane) = Lanes::new(cx)?;
    let sends = [lanes.send(lane, 0, 100)?, lanes.send(lane, 1, 100)?];
    let a = &mut lanes.rig.a;
    a.raw.halt(lane.0);
    until("the halted sends", || {
        a.pump();
        sends.iter().all(|token| a.done.contains_key(token))
    });
    assert!(sends.iter().all(|token| a.done[token].is_err()), "a send succeeded with no receive");
    Ok(())
}

fn a_closed_lane_leaves_its_receives_alone(cx: &Context) -> Outcome {
    let (mut lanes, lane) = Lanes::new(cx)?;
    lanes.receive(lane, 0, 100)?;
    lanes.rig.b.close(lane.1);
    // The sender may know already.
    let _ = lanes.send(lane, 0, 100);
    lanes.rig.settle();
    assert_eq!(lanes.into.get(0, 100), [0; 100]);
    Ok(())
}

fn the_advertised_number_of_lanes_can_be_offered(cx: &Context) -> Outcome {
    let (mut lanes, first) = Lanes::new(cx)?;
    let (end, limit) = (&mut lanes.rig.a, cx.info.limits.lanes);
    if limit > 256 {
        return skip(format!("{limit} lanes are too many to open"));
    }
    for _ in 1..limit {
        end.offer(true, true)?;
    }
    let beyond = end.offer(true, true).map(drop).map_err(|error| error.kind());
    assert_eq!(beyond, Err(ErrorKind::Exhausted), "lane {} of {limit}", limit + 1);
    end.close(first.0);
    end.offer(true, true)?;
    Ok(())
}
