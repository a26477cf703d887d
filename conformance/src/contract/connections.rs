//! Offering, connecting, closing and failing.

use weft_core::{Blob, Capabilities, Reach};

use super::rig::{End, Rig, number, packet};
use crate::{
    harness::{Context, Outcome, cases, skip},
    system::{descriptors, for_a_glance, until},
};

cases![
    blobs_are_small_and_carry_descriptors_only_within_a_host,
    a_damaged_blob_harms_no_other_connection,
    an_offer_can_be_closed_at_any_step,
    ids_stay_small_and_closed_connections_hold_no_descriptors,
    packets_come_on_their_own_connection,
    no_event_names_a_closed_connection,
    a_reused_id_gets_nothing_from_its_past,
    sending_to_a_closed_end_is_reported_as_a_failure,
    a_peer_that_does_not_poll_breaks_nothing,
    a_dropped_peer_harms_no_other_connection,
];

fn blobs_are_small_and_carry_descriptors_only_within_a_host(cx: &Context) -> Outcome {
    let mut end = End::new(&*cx.domain()?)?;
    let most = if cx.info.reach == Reach::Network { 0 } else { 8 };
    for leads in [true, false] {
        for lane in [false, cx.has(Capabilities::LANES)] {
            let (conn, blob) = end.offer(leads, lane)?;
            assert!(blob.bytes.len() <= 4096 && blob.descriptors.len() <= most, "{blob:?}");
            end.close(conn);
        }
    }
    Ok(())
}

/// Blobs are only cut short or stripped. Random bytes could name a stranger's socket.
fn a_damaged_blob_harms_no_other_connection(cx: &Context) -> Outcome {
    let mut rig = Rig::new(cx)?;
    let damages: [fn(&mut Blob); 4] = [
        |blob| *blob = Blob::default(),
        |blob| blob.bytes.truncate(1),
        |blob| blob.bytes.truncate(blob.bytes.len().saturating_sub(1)),
        |blob| blob.descriptors.clear(),
    ];
    let mut refused = 0;
    for damage in damages {
        let (ab, mut offer) = rig.a.offer(true, false)?;
        let (ba, mut answer) = rig.b.offer(false, false)?;
        damage(&mut offer);
        damage(&mut answer);
        refused += usize::from(rig.b.raw.connect(ba, offer).is_err());
        refused += usize::from(rig.a.raw.connect(ab, answer).is_err());
        rig.a.pump();
        rig.b.pump();
        rig.a.close(ab);
        rig.b.close(ba);
        rig.round_trip((rig.ab, rig.ba));
    }
    assert!(refused > 0, "even an empty blob was accepted at both ends");
    rig.connect()?;
    Ok(())
}

fn an_offer_can_be_closed_at_any_step(cx: &Context) -> Outcome {
    let mut rig = Rig::new(cx)?;
    for steps in 0..4 {
        let (ab, offer) = rig.a.offer(true, false)?;
        let (ba, answer) = rig.b.offer(false, false)?;
        if steps > 0 {
            rig.b.raw.connect(ba, offer)?;
        }
        if steps > 1 {
            rig.a.raw.connect(ab, answer)?;
        }
        if steps > 2 {
            rig.a.raw.send(ab, &packet(0, 8), &[]);
        }
        rig.a.close(ab);
        rig.b.pump();
        rig.b.close(ba);
        rig.connect()?;
    }
    Ok(())
}

fn ids_stay_small_and_closed_connections_hold_no_descriptors(cx: &Context) -> Outcome {
    let mut rig = Rig::new(cx)?;
    let mut before = 0;
    for round in 0..40 {
        let (ab, ba) = rig.connect()?;
        assert!(ab.0.max(ba.0) < 32, "{ab:?} and {ba:?} with two connections open");
        rig.a.close(ab);
        rig.b.close(ba);
        if round == 1 {
            before = descriptors();
        }
    }
    rig.until("the descriptors to be closed", |_| descriptors() <= before);
    Ok(())
}

fn packets_come_on_their_own_connection(cx: &Context) -> Outcome {
    let mut rig = Rig::new(cx)?;
    // So that an id differs between the two ends.
    rig.b.offer(true, false)?;
    let ends = (0..6).map(|_| rig.connect()).collect::<Result<Vec<_>, _>>()?;
    for id in 0..120 {
        let ab = ends[id as usize % 6].0;
        rig.until("room to send", |rig| rig.a.raw.send(ab, &packet(id, 40), &[]));
    }
    rig.until("the packets", |rig| rig.b.inbox.len() >= if rig.a.reliable() { 120 } else { 1 });
    for (conn, bytes) in &rig.b.inbox {
        let id = number(bytes);
        assert!(id == u32::MAX || *conn == ends[id as usize % 6].1, "packet {id} on {conn:?}");
    }
    Ok(())
}

fn no_event_names_a_closed_connection(cx: &Context) -> Outcome {
    let mut rig = Rig::new(cx)?;
    let (ab, ba) = rig.connect()?;
    for _ in 0..2 {
        for id in 0..8 {
            rig.a.raw.send(ab, &packet(id, 100), &[]);
            rig.b.raw.send(ba, &packet(id, 100), &[]);
        }
        rig.a.raw.flush();
        rig.b.pump();
    }
    rig.b.close(ba);
    rig.settle();
    rig.a.close(ab);
    rig.settle();
    rig.round_trip((rig.ab, rig.ba));
    Ok(())
}

fn a_reused_id_gets_nothing_from_its_past(cx: &Context) -> Outcome {
    let mut rig = Rig::new(cx)?;
    let (old, closed) = rig.connect()?;
    let stale = packet(7, 64);
    rig.a.raw.send(old, &stale, &[]);
    rig.a.raw.flush();
    rig.b.close(closed);
    let ends = rig.join(false)?;
    rig.a.raw.send(old, &stale, &[]);
    rig.settle();
    assert!(rig.b.inbox.iter().all(|(_, bytes)| *bytes != stale), "an old packet came");
    rig.a.close(old);
    rig.round_trip(ends);
    Ok(())
}

fn sending_to_a_closed_end_is_reported_as_a_failure(cx: &Context) -> Outcome {
    cx.needs(Capabilities::RELIABLE)?;
    if cx.has(Capabilities::DURABLE) {
        return skip("a DURABLE connection need not notice that its peer has gone");
    }
    let mut rig = Rig::new(cx)?;
    let (ab, ba) = rig.connect()?;
    rig.b.close(ba);
    until("the failure", || {
        rig.a.raw.send(ab, &packet(0, 64), &[]);
        rig.a.pump();
        rig.b.pump();
        rig.a.failed.contains_key(&ab)
    });
    assert!(!rig.a.failed[&ab].to_string().is_empty(), "the failure has no cause");
    rig.a.raw.send(ab, &packet(0, 64), &[]);
    rig.a.close(ab);
    rig.round_trip((rig.ab, rig.ba));
    Ok(())
}

fn a_peer_that_does_not_poll_breaks_nothing(cx: &Context) -> Outcome {
    let mut rig = Rig::new(cx)?;
    let mut other = End::new(&*rig.domains[1])?;
    rig.fill(rig.ab);
    for _ in 0..5 {
        for_a_glance(|| _ = rig.a.pump());
    }
    // A full connection does not hold up the one to another peer.
    std::mem::swap(&mut rig.b, &mut other);
    rig.connect()?;
    Ok(())
}

fn a_dropped_peer_harms_no_other_connection(cx: &Context) -> Outcome {
    let mut rig = Rig::new(cx)?;
    rig.fill(rig.ab);
    rig.b = End::new(&*rig.domains[1])?;
    for_a_glance(|| {
        rig.a.raw.send(rig.ab, &packet(0, 64), &[]);
        rig.a.pump();
    });
    rig.a.close(rig.ab);
    rig.connect()?;
    Ok(())
}
