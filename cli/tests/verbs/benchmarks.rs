//! The benchmarks that count memory.

use std::process::{Command, Stdio};

use serde_json::Value;

use crate::guest::*;

fn bench(command: &mut Command, args: &str) -> Value {
    let output = command.arg("bench").args(args.split(' ')).arg("--json");
    let output = output.stderr(Stdio::inherit()).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let row: Value = serde_json::from_slice(&output.stdout).unwrap();
    println!("{row}");
    row
}

fn value(row: &Value) -> f64 {
    row["value"].as_f64().unwrap()
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn at_200_peers_the_shared_queue_holds_a_twentieth_of_the_receive_buffers() {
    let [rc, srq, ud] = ["verbs:rc", "verbs:srq", "verbs:ud"].map(|provider| {
        let _watchdog = enter();
        value(&bench(&mut weft(provider, "rxe0"), "peers --peers 200"))
    });
    assert!(srq > 0.0 && rc >= 20.0 * srq && rc >= 20.0 * ud);
}

/// What prediction saves depends on how evenly the host runs, so the protocol's own tests hold it to
/// its target, in virtual time.
#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn the_pinning_benchmark_sees_the_buffers_that_each_policy_pins() {
    let _watchdog = enter();
    let [cached, predictive] = ["cached", "predictive"].map(|policy| {
        bench(weft("verbs:srq", "rxe0").env("FABRIC_REGISTRATION", policy), "pinning")
    });
    let buffers = |row: &Value| {
        let number = |name| row.get(name).and_then(Value::as_f64).unwrap();
        (number("value") - number("pinned_before")) / number("size")
    };
    assert_eq!(buffers(&cached).round(), 12.0);
    assert!((0.0..=12.0).contains(&buffers(&predictive).round()));
}
