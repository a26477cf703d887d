//! Promise 2 under faults: every kind of operation takes effect once and in order.

use std::time::{Duration, Instant};

use weft::{Atomic, AtomicOp, Config, RemoteKey, Result, Rights};
use weft_core::Capabilities;

use super::{channels::exchange, side::Side};
use crate::{
    fault::{Counts, Faults, Rates},
    harness::{Context, Outcome, cases, skip},
    pattern,
    system::PATIENCE,
};

cases![
    refusals_and_delayed_completions_change_nothing,
    loss_duplication_and_reordering_change_nothing,
    failing_registrations_and_transfers_change_nothing,
    a_cut_at_any_step_changes_nothing,
    cuts_at_both_ends_during_recovery_change_nothing,
    traffic_waits_out_an_outage,
    traffic_fails_over_at_any_step,
    traffic_moves_back_when_the_better_provider_returns,
    a_death_during_an_outage_is_not_ridden_out,
    closing_amid_faults_still_delivers_everything,
];

/// Both sides do everything to each other, and check what is done to them.
struct Workload {
    len: usize,
    eager: usize,
    key: RemoteKey,
    rounds: u64,
}

impl Workload {
    fn new(cx: &Context, side: &mut Side, kind: usize) -> Result<Self> {
        let eager = cx.policies.eager_limit;
        let len = eager + cx.info.limits.packet.min(1 << 16) * 2 + 1;
        side.share(side.memory(kind, vec![0; 8 + len])?, Rights::all())?;
        Ok(Self { len, eager, key: side.key(), rounds: 0 })
    }

    fn round(&mut self, side: &mut Side) -> Result<()> {
        let (peer, key, len, round) = (side.peer, self.key, self.len, self.rounds);
        self.rounds += 1;
        let messages = (4 * round..).zip([8, len, self.eager, 300]);
        for (tag, len) in messages.clone() {
            let memory = side.memory((round + tag) as usize, pattern::make(tag, len))?;
            side.ep.post_send(peer, tag, memory, 0);
        }
        side.ep.post_write(peer, key, 8, pattern::make(round, len), 0);
        let add = side.ep.post_atomic(peer, key, 0, Atomic::u64(AtomicOp::Add(1)), 0);
        let read = side.ep.post_read(peer, key, 8, vec![0; len], 0);
        // A new channel each round, because a lane that was cut stays emulated.
        let channel = side.ep.open_channel(peer, 1, len)?;
        for (seed, size) in [(round, len), (0, 8)] {
            exchange(side, (channel, len), seed, size)?;
        }
        side.ep.close_channel(channel);
        messages.into_iter().try_for_each(|(tag, len)| side.expect_next(tag, len))?;
        assert_eq!(side.finish(add)?.envelope.data, Some(round), "an atomic was lost or doubled");
        pattern::check(round, &side.finish(read)?.memory.into_vec());
        side.complete(5)
    }
}

/// Has `lead` choose the rounds of a workload. The peer follows, with `peer_setup` done first.
fn endure(
    cx: &Context,
    configs: [&Config; 2],
    lead: impl FnOnce(&mut Side, &mut Workload) -> Outcome,
    peer_setup: impl Fn() + Sync,
) -> Outcome {
    let undisturbed = |side: &mut Side| {
        side.joined();
        assert!(side.ep.next_event().is_none(), "a fault showed as a peer event");
        assert!(side.ep.poll().is_none(), "an operation completed twice");
        side.other.sync();
        Ok(())
    };
    cx.pair_with(
        configs,
        |a| {
            let mut work = Workload::new(cx, a, 0)?;
            lead(a, &mut work)?;
            a.other.tell(u64::MAX);
            undisturbed(a)
        },
        |b| {
            let mut work = Workload::new(cx, b, 2)?;
            peer_setup();
            b.follow_rounds(|b, _| work.round(b))?;
            undisturbed(b)
        },
    )
}

fn lead_round(side: &mut Side, work: &mut Workload) -> Result<()> {
    side.other.tell(0);
    work.round(side)
}

/// Runs the workload with `rates` at both ends, at least until each of the lead's `met` is not zero.
fn at_rates<const N: usize>(
    cx: &Context,
    rates: Rates,
    met: impl Fn(Counts) -> [(&'static str, u64); N],
) -> Outcome {
    let [ours, theirs] = [1, 2].map(|seed| {
        let faults = Faults::new(seed);
        let provider = faults.wrap_shared(cx.provider.clone());
        let provider = if rates.cut > 0.0 { provider.breakable() } else { provider };
        (faults, cx.config.clone().register(provider))
    });
    endure(
        cx,
        [&ours.1, &theirs.1],
        |a, work| {
            ours.0.set(rates);
            cx.bulk(2, 2000).try_for_each(|_| lead_round(a, work))?;
            while met(ours.0.counts()).iter().any(|(_, count)| *count == 0) {
                assert!(work.rounds < 2500, "a fault never happened: {:?}", ours.0.counts());
                lead_round(a, work)?;
            }
            let counts = met(ours.0.counts()).map(|(name, count)| format!("{count} {name}"));
            cx.note(format_args!("{} rounds, {}", work.rounds, counts.join(", ")));
            Ok(())
        },
        || theirs.0.set(rates),
    )
}

fn refusals_and_delayed_completions_change_nothing(cx: &Context) -> Outcome {
    let rates = Rates { refusal: 0.3, delay: 0.5, ..Rates::default() };
    at_rates(cx, rates, |counts| [("refused or delayed", counts.refused + counts.delayed)])
}

fn loss_duplication_and_reordering_change_nothing(cx: &Context) -> Outcome {
    if cx.has(Capabilities::RELIABLE) {
        return skip("the provider is RELIABLE");
    }
    let rates = Rates { loss: 0.1, duplication: 0.1, reordering: 0.1, ..Rates::default() };
    at_rates(cx, rates, |n| [("lost", n.lost), ("doubled", n.duplicated), ("held", n.reordered)])
}

fn failing_registrations_and_transfers_change_nothing(cx: &Context) -> Outcome {
    if !cx.info.capabilities.intersects(Capabilities::READ | Capabilities::WRITE) {
        return skip("the provider lacks READ and WRITE");
    }
    let rates = Rates { register_failure: 0.3, transfer_failure: 0.3, ..Rates::default() };
    at_rates(cx, rates, |counts| {
        [("failed", counts.failed_registrations + counts.failed_transfers)]
    })
}

fn cuts_at_both_ends_during_recovery_change_nothing(cx: &Context) -> Outcome {
    at_rates(cx, Rates { cut: 0.01, delay: 0.1, ..Rates::default() }, |n| [("cuts", n.cuts)])
}

fn a_cut_at_any_step_changes_nothing(cx: &Context) -> Outcome {
    let policies: Vec<_> = cx.each_rendezvous().collect();
    for (policy, config) in &policies {
        let [(faults, ours), (_, theirs)] = [1, 2].map(|seed| cx.breakable(config, seed));
        let lead = |a: &mut Side, work: &mut Workload| {
            lead_round(a, work)?;
            let before = faults.counts().steps;
            lead_round(a, work)?;
            let mut steps: Vec<_> = (0..faults.counts().steps - before).collect();
            // In a shuffled order, so that a short run has a fair sample.
            fastrand::Rng::with_seed(*policy as u64).shuffle(&mut steps);
            let end = cx.budget().map(|budget| Instant::now() + budget * 2 / policies.len() as u32);
            let mut tried = 0;
            for step in &steps {
                cx.step(format_args!("{policy:?}, step {step}"));
                let cuts = faults.counts().cuts;
                faults.cut_after(*step);
                while faults.counts().cuts == cuts {
                    lead_round(a, work)?;
                }
                tried += 1;
                if tried > 1 && end.is_some_and(|end| Instant::now() > end) {
                    break;
                }
            }
            lead_round(a, work)?;
            assert!(a.stat("reconnects") + a.stat("lanes_halted") > 0, "{:?}", a.ep.stats());
            cx.note(format_args!("{policy:?}: {tried} of {} steps", steps.len()));
            Ok(())
        };
        endure(cx, [&ours, &theirs], lead, || ())?;
    }
    Ok(())
}

fn traffic_waits_out_an_outage(cx: &Context) -> Outcome {
    let [(faults, ours), (_, theirs)] = [1, 2].map(|seed| cx.breakable(&cx.config, seed));
    let lead = |a: &mut Side, work: &mut Workload| {
        for _ in 0..2 {
            lead_round(a, work)?;
            let turned_away = faults.counts().turned_away;
            faults.begin_outage();
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    let retried = || faults.counts().turned_away > turned_away + 2;
                    crate::system::until("attempts to reconnect", retried);
                    faults.end_outage();
                });
                lead_round(a, work)
            })?;
        }
        assert!(a.stat("reconnects") >= 2, "{:?}", a.ep.stats());
        Ok(())
    };
    endure(cx, [&ours, &theirs], lead, || ())
}

/// `config` with a provider that stands by, and its name: TCP, or for TCP a second copy of itself.
fn with_spare(cx: &Context, config: Config) -> Result<(&'static str, Config)> {
    let name = cx.provider.name();
    let (spare, config) = match name {
        "tcp" => (
            "spare",
            config.register(Faults::new(0).wrap_shared(cx.provider.clone()).named("spare")),
        ),
        _ => ("tcp", config),
    };
    Ok((spare, config.set("provider", &format!("{name},{spare}"))?))
}

/// Keeps up the workload until `provider` carries it.
#[track_caller]
fn move_to(provider: &str, side: &mut Side, work: &mut Workload) -> Result<Duration> {
    let start = Instant::now();
    while side.ep.peer(side.peer)?.provider.as_deref() != Some(provider) {
        assert!(start.elapsed() < PATIENCE, "traffic never moved to {provider}");
        lead_round(side, work)?;
    }
    Ok(start.elapsed())
}

fn traffic_fails_over_at_any_step(cx: &Context) -> Outcome {
    let (steps, stride) = if cx.budget().is_some() { (30, 13) } else { (120, 1) };
    for (policy, config) in cx.each_rendezvous() {
        let (spare, config) = with_spare(cx, config)?;
        for step in (policy as u64..steps).step_by(stride) {
            let [(faults, ours), (_, theirs)] = [1, 2].map(|seed| cx.breakable(&config, seed));
            let lead = |a: &mut Side, work: &mut Workload| {
                cx.step(format_args!("{policy:?}, step {step}"));
                faults.begin_outage_after(step);
                let start = Instant::now();
                move_to(spare, a, work)?;
                cx.within(start, Duration::from_secs(5));
                lead_round(a, work)?;
                let frames = a.stat("control_frames");
                assert!(frames < 200 * work.rounds, "moving cost {frames} control frames");
                Ok(())
            };
            endure(cx, [&ours, &theirs], lead, || ())?;
        }
    }
    Ok(())
}

fn traffic_moves_back_when_the_better_provider_returns(cx: &Context) -> Outcome {
    let (spare, config) = with_spare(cx, cx.config.clone())?;
    let [(faults, ours), (_, theirs)] = [1, 2].map(|seed| cx.breakable(&config, seed));
    let lead = |a: &mut Side, work: &mut Workload| {
        faults.begin_outage();
        let moved = move_to(spare, a, work)?;
        faults.end_outage();
        let back = move_to(cx.provider.name(), a, work)?;
        cx.note(format_args!("to {spare} in {moved:.0?}, back in {back:.1?}"));
        assert_eq!(a.stat("failovers"), 2);
        Ok(lead_round(a, work)?)
    };
    endure(cx, [&ours, &theirs], lead, || ())
}

fn a_death_during_an_outage_is_not_ridden_out(cx: &Context) -> Outcome {
    cx.needs_processes()?;
    let (faults, config) = cx.breakable(&cx.config, 1);
    cx.pair_with(
        [&config; 2],
        |a| {
            faults.begin_outage();
            let send = a.post(1, cx.large());
            a.stays_quiet();
            assert!(faults.counts().cuts > 0);
            let killed = a.kill();
            super::side::fails(a.finish(send), weft::ErrorKind::PeerLost);
            cx.within(killed, Duration::from_secs(1));
            Ok(())
        },
        |b| b.other.await_death(),
    )
}

fn closing_amid_faults_still_delivers_everything(cx: &Context) -> Outcome {
    let rates = Rates { loss: 0.1, refusal: 0.1, delay: 0.3, cut: 0.04, ..Rates::default() };
    let len = |tag: u64| [8, cx.policies.eager_limit + 1, 300][tag as usize % 3];
    let (seeds, mut cuts) = (if cx.budget().is_some() { 8 } else { 500 }, 0);
    for seed in 0..seeds {
        let [ours, theirs] = [2 * seed, 2 * seed + 1].map(|seed| cx.breakable(&cx.config, seed));
        let part = |side: &mut Side, faults: &Faults| {
            faults.set(rates);
            (0..9).for_each(|tag| _ = side.post(tag, len(tag)));
            (0..9).try_for_each(|tag| side.expect_next(tag, len(tag)))?;
            Ok(side.take()?.close()?)
        };
        cx.pair_with(
            [&ours.1, &theirs.1],
            |a| {
                cx.step(format_args!("seed {seed}"));
                part(a, &ours.0)?;
                cuts += ours.0.counts().cuts;
                assert!(seed + 1 < seeds || cuts > 0, "no connection was cut");
                Ok(())
            },
            |b| part(b, &theirs.0),
        )?;
    }
    Ok(())
}
