//! The benchmarks that count memory, held to their targets.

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

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn predictive_registration_pins_at_most_two_fifths_of_what_cached_does() {
    let _watchdog = enter();
    let [cached, predictive] = ["cached", "predictive"].map(|policy| {
        bench(weft("verbs:srq", "rxe0").env("FABRIC_REGISTRATION", policy), "pinning")
    });
    assert!(value(&predictive) <= 0.4 * value(&cached));
    assert!(predictive["found_registered"].as_f64().unwrap() >= 95.0);
}
