//! The wait descriptor: no wake-up is lost, and none is spurious for ever.

use weft::{Endpoint, PeerEvent, Result, Space};

use super::side::Side;
use crate::{
    harness::{Context, Outcome, cases},
    pattern,
    system::{GLANCE, PATIENCE, readable},
};

cases![
    sides_that_only_sleep_make_progress_at_every_window,
    the_descriptor_tells_of_peers_and_completions_and_then_falls_quiet,
    a_blocking_call_leaves_news_for_the_next_sleep,
];

/// Tries `step` until it gives something, and sleeps on the descriptor in between.
#[track_caller]
fn sleep_until<T>(
    ep: &mut Endpoint,
    mut step: impl FnMut(&mut Endpoint) -> Result<Option<T>>,
) -> Result<T> {
    loop {
        if let Some(found) = step(ep)? {
            return Ok(found);
        }
        assert!(!ep.arm() || readable(&*ep, PATIENCE), "slept through an event");
    }
}

#[track_caller]
fn falls_quiet(ep: &mut Endpoint) {
    let quiet = (0..200).any(|_| {
        assert!(ep.poll().is_none() && ep.next_event().is_none());
        ep.arm() && !readable(&*ep, GLANCE / 2)
    });
    assert!(quiet, "a drained descriptor never falls quiet");
}

fn sides_that_only_sleep_make_progress_at_every_window(cx: &Context) -> Outcome {
    let len = |tag: u64| (tag as usize * 37 % 257).min(cx.policies.eager_limit);
    let send = |side: &mut Side| {
        for tag in 0..600 {
            let (peer, bytes) = (side.peer, pattern::make(tag, len(tag)));
            sleep_until(&mut side.ep, |ep| Ok(ep.try_send(peer, tag, &bytes)?.then_some(())))?;
        }
        side.post(600, cx.large());
        sleep_until(&mut side.ep, |ep| Ok(ep.poll()))?.result
    };
    let receive = |side: &mut Side| {
        for tag in 0..600 {
            let (envelope, bytes) =
                sleep_until(&mut side.ep, |ep| ep.try_recv_bytes(Space::TAGGED))?;
            assert!(envelope.tag == tag && bytes == pattern::make(tag, len(tag)), "{envelope:?}");
        }
        side.ep.post_recv_bytes(600, 0);
        let done = sleep_until(&mut side.ep, |ep| Ok(ep.poll()))?;
        pattern::check(600, &done.memory.into_vec());
        done.result
    };
    for budget in [4096, 5000, 16 << 10, 100_000, 64 << 20] {
        cx.pair_with(
            [&cx.with("budget", budget)?; 2],
            |a| {
                cx.step(format_args!("a budget of {budget}"));
                a.joined();
                send(a)?;
                receive(a)?;
                falls_quiet(&mut a.ep);
                Ok(())
            },
            |b| {
                b.joined();
                receive(b)?;
                Ok(send(b)?)
            },
        )?;
    }
    Ok(())
}

fn the_descriptor_tells_of_peers_and_completions_and_then_falls_quiet(cx: &Context) -> Outcome {
    cx.group(
        1,
        |others| {
            let (other, mut ep) = (&mut others[0], cx.endpoint()?);
            let event = |ep: &mut Endpoint| sleep_until(ep, |ep| Ok(ep.next_event()));
            falls_quiet(&mut ep);
            other.swap(ep.address())?;
            assert!(matches!(event(&mut ep)?, PeerEvent::Joined(_)));
            ep.post_recv(1, vec![], 0);
            falls_quiet(&mut ep);
            other.sync();
            // By now the service thread may have done the work. The descriptor must tell all the same.
            other.sync();
            assert!(readable(&ep, PATIENCE), "a completion woke nobody");
            sleep_until(&mut ep, |ep| Ok(ep.poll()))?.result?;
            // A message that nobody wants must not keep its receiver awake.
            ep.probe(2)?;
            falls_quiet(&mut ep);
            other.sync();
            other.sync();
            assert!(!ep.arm(), "a message that came after the last look would be slept through");
            other.sync();
            assert!(matches!(event(&mut ep)?, PeerEvent::Left(..)));
            falls_quiet(&mut ep);
            Ok(())
        },
        |_, lead| {
            let mut ep = cx.endpoint()?;
            let peer = ep.connect(&lead.swap(ep.address())?)?;
            lead.sync();
            ep.send(peer, 1, &[])?;
            ep.send(peer, 2, &[])?;
            std::thread::sleep(GLANCE);
            lead.sync();
            lead.sync();
            ep.send(peer, 3, &[])?;
            ep.flush(peer)?;
            lead.sync();
            lead.sync();
            Ok(())
        },
    )
}

fn a_blocking_call_leaves_news_for_the_next_sleep(cx: &Context) -> Outcome {
    cx.pair(
        |a| {
            a.joined();
            falls_quiet(&mut a.ep);
            a.other.sync();
            a.other.sync();
            assert!(readable(&a.ep, PATIENCE) && a.ep.wait(Some(GLANCE)).is_none());
            assert!(!a.ep.arm(), "a message that came after the last look would be slept through");
            assert!(a.ep.try_probe(1)?.is_some());
            a.other.sync();
            Ok(())
        },
        |b| {
            b.other.sync();
            b.ep.send(b.peer, 1, &[])?;
            b.ep.flush(b.peer)?;
            b.other.sync();
            b.other.sync();
            Ok(())
        },
    )
}
