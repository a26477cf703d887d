//! Promise 2 under cancellation: one outcome, on which both sides agree.

use weft::{Cancel, Completion, ErrorKind, OpId, Result, Selector};

use super::side::{Side, fails};
use crate::{
    harness::{Context, Outcome, cases},
    pattern,
};

cases![
    an_unmatched_operation_is_cancelled_and_a_finished_one_is_not,
    a_send_cancelled_at_any_step_arrives_whole_or_not_at_all,
    a_receive_cancelled_at_any_step_loses_no_message,
];

/// Cancels `op` and waits for it. `None` if it was cancelled, which `cancel` must not contradict.
#[track_caller]
fn cancel(side: &mut Side, op: OpId) -> Result<Option<Completion>> {
    let answer = side.ep.cancel(op);
    let done = side.ep.wait_for(op)?;
    if done.result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Cancelled) {
        assert_ne!(answer, Cancel::TooLate, "too late, and yet cancelled");
        return Ok(None);
    }
    assert_ne!(answer, Cancel::Cancelled, "cancelled, and yet {:?}", done.result);
    done.result.clone().map(|()| Some(done))
}

fn an_unmatched_operation_is_cancelled_and_a_finished_one_is_not(cx: &Context) -> Outcome {
    cx.pair_with(
        [&cx.with("budget", "4 KiB")?; 2],
        |a| {
            let receive = a.ep.post_recv(1, vec![7; 8], 5);
            assert_eq!(a.ep.cancel(receive), Cancel::Cancelled);
            let done = a.completion();
            assert_eq!((done.op, done.context, done.memory.into_vec()), (receive, 5, vec![7; 8]));
            fails(done.result, ErrorKind::Cancelled);
            let probe = a.ep.post_probe(1, 0);
            assert_eq!(a.ep.cancel(receive), Cancel::TooLate, "an old id named a new operation");
            assert!(cancel(a, probe)?.is_none());
            let send = a.post(2, cx.large());
            a.other.sync();
            assert!(cancel(a, send)?.is_none(), "an unmatched send was not cancelled");
            let send = a.post(3, 8);
            a.ep.flush(a.peer)?;
            assert!(cancel(a, send)?.is_some(), "a delivered send was cancelled");
            a.other.sync();
            a.stays_quiet();
            Ok(())
        },
        |b| {
            b.ep.probe(2)?;
            b.other.sync();
            b.other.sync();
            Ok(b.expect_next(3, 8)?)
        },
    )
}

/// Runs rounds of growing delay and changing size, under each policy and with and without credit.
fn race(
    cx: &Context,
    canceller: impl Fn(&mut Side, u64, usize, &dyn Fn(&mut Side)) -> Result<bool>,
    peer: impl Fn(&mut Side, u64, usize) -> Result<()> + Sync,
) -> Outcome {
    let len = |round: u64| [cx.large(), 8, 3000, cx.policies.eager_limit][round as usize % 4];
    let mut configs: Vec<_> = cx.each_rendezvous().map(|(_, config)| config).collect();
    configs.push(cx.with("budget", "4 KiB")?);
    let rounds = if cx.budget().is_some() { 32 } else { 4000 };
    let mut outcomes = [0, 0];
    for config in &configs {
        let lead = |a: &mut Side| {
            a.lead_rounds(0..rounds, |a, round| {
                let steps = (1 << (round / 4 % 8)) - 1 + round / 32;
                let delay = |side: &mut Side| (0..steps).for_each(|_| _ = side.ep.progress());
                outcomes[usize::from(canceller(a, round, len(round), &delay)?)] += 1;
                Ok(())
            })?;
            assert!(a.ep.poll().is_none(), "an operation completed twice");
            if std::ptr::eq(config, &configs[configs.len() - 1]) {
                cx.note(format_args!("{} cancelled, {} too late", outcomes[1], outcomes[0]));
            }
            Ok(())
        };
        cx.pair_with([config; 2], lead, |b| Ok(b.follow_rounds(|b, n| peer(b, n, len(n)))?))?;
    }
    Ok(())
}

fn a_send_cancelled_at_any_step_arrives_whole_or_not_at_all(cx: &Context) -> Outcome {
    const VERDICT: u64 = u64::MAX;
    race(
        cx,
        |a, round, len, delay| {
            a.other.sync();
            let op = a.post(round, len);
            delay(a);
            let cancelled = cancel(a, op)?.is_none();
            a.ep.send(a.peer, VERDICT, &[cancelled.into()])?;
            Ok(cancelled)
        },
        |b, round, len| {
            let early = (round % 3 == 0).then(|| b.ep.post_recv(round, vec![0; len], 0));
            b.other.sync();
            (0..round % 5 * 10).for_each(|_| _ = b.ep.progress());
            let op = early.unwrap_or_else(|| b.ep.post_recv(round, vec![0; len], 0));
            let mut cancelled = [0];
            b.ep.recv(VERDICT, &mut cancelled)?;
            if cancelled == [0] {
                pattern::check(round, &b.finish(op)?.memory.into_vec());
            } else {
                assert!(cancel(b, op)?.is_none(), "a cancelled message arrived");
            }
            assert!(b.ep.try_probe(Selector::ANY)?.is_none(), "a message was left behind");
            Ok(())
        },
    )
}

fn a_receive_cancelled_at_any_step_loses_no_message(cx: &Context) -> Outcome {
    race(
        cx,
        |a, round, len, delay| {
            let op = a.ep.post_recv(Selector::ANY, vec![0; len], 0);
            a.other.sync();
            delay(a);
            let received = cancel(a, op)?;
            let cancelled = received.is_none();
            match received {
                Some(done) => pattern::check(2 * round, &done.memory.into_vec()),
                None => a.expect_next(2 * round, len)?,
            }
            a.expect_next(2 * round + 1, 1).map(|()| cancelled)
        },
        |b, round, len| {
            b.other.sync();
            b.post(2 * round, len);
            b.post(2 * round + 1, 1);
            b.complete(2)
        },
    )
}
