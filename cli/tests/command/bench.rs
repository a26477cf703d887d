use std::fs;

use rustix::{
    process::{Pid, Signal, kill_process},
    thread::{CpuSet, sched_getcpu, sched_setaffinity},
};
use serde_json::Value;

use crate::{Process, first_line, run, weft};

fn rows(provider: &str, words: &str) -> Vec<Value> {
    let text = run(&mut weft(provider, &format!("bench --json --time 1ms {words}"))).text();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn json_has_one_object_for_each_test_and_size() {
    for provider in ["loopback", "shm", "tcp"] {
        let rows = rows(provider, "--sizes 0,4K,1M");
        let tests = [("latency", "ns"), ("stream", "msg/s")];
        let expected = tests.iter().flat_map(|test| [0, 4096, 1 << 20].map(|size| (test, size)));
        assert_eq!(rows.len(), 6);
        for (row, (&(test, unit), size)) in rows.iter().zip(expected) {
            assert!(row["test"] == test && row["unit"] == unit && row["size"] == size, "{row}");
            assert!(row["provider"] == provider && row["value"].as_f64() > Some(0.0), "{row}");
            assert!(
                test != "latency" || row["p99"].as_f64().unwrap() >= row["p50"].as_f64().unwrap()
            );
        }
    }
}

#[test]
fn every_test_runs_and_verifies() {
    let tests = "both unexpected idle-peers idle many-to-one ring open peers read write atomic batch \
                 channel overlap pinning scale cat";
    for provider in ["loopback", "shm", "tcp"] {
        let rows = rows(provider, &format!("{tests} --sizes 1001 --peers 3"));
        for test in tests.split_whitespace() {
            assert!(rows.iter().any(|row| row["test"] == test && row["value"].is_f64()), "{test}");
        }
    }
    assert_eq!(rows("shm", "matching").len(), 16);
}

#[test]
fn every_form_of_memory_and_call_runs_and_verifies() {
    for options in
        ["--memory fabric", "--touch", "--memory FABRIC --touch", "--api blocking", "--api polled"]
    {
        assert_eq!(rows("shm", &format!("--sizes 8,300001 {options}")).len(), 4, "{options}");
    }
    let remote = rows("shm", "read write atomic --sizes 300001 --memory fabric --api blocking");
    assert_eq!(remote.len(), 3);
}

#[test]
fn it_runs_with_one_allowed_cpu() {
    let mut one = CpuSet::new();
    one.set(sched_getcpu());
    sched_setaffinity(None, &one).unwrap();
    assert_eq!(rows("shm", "--sizes 8,1M").len(), 4);
}

#[test]
fn a_listener_serves_the_tests_that_its_client_chooses() {
    let (listener, name) = Process::listening("tcp", "bench");
    let table = run(weft("tcp", "bench stream --sizes 64k --time 1ms --connect").arg(name)).text();
    let row = table.lines().nth(1).unwrap();
    assert!(row.starts_with("stream") && row.contains("tcp") && row.contains("64 KiB"), "{table}");
    listener.end().bytes();
}

#[test]
fn a_peer_that_is_killed_ends_the_run_with_an_error() {
    let sizes = vec!["8"; 10_000].join(",");
    for test in ["latency", "stream", "many-to-one --peers 1"] {
        let words = format!("bench {test} --json --time 20ms --sizes {sizes}");
        let mut leader = Process::start(&mut weft("shm", &words));
        first_line(leader.0.stdout.as_mut().unwrap());
        let parent = format!("PPid:\t{}\n", leader.0.id());
        let child = fs::read_dir("/proc").unwrap().flatten().find(|entry| {
            fs::read_to_string(entry.path().join("status")).is_ok_and(|text| text.contains(&parent))
        });
        let child = child.unwrap().file_name().to_str().unwrap().parse().unwrap();
        kill_process(Pid::from_raw(child).unwrap(), Signal::KILL).unwrap();
        leader.end().failed_with("of 8 B: ");
    }
}

#[test]
fn options_that_cannot_be_met_are_refused() {
    for (words, cause) in [
        ("latncy", "possible values"),
        ("--sizes 8,lots", "such as 8, 4K or 1M"),
        // Its leader allocates before it looks at its peer, which may already have failed.
        ("read --sizes 1000000T", "allocating"),
        ("matching --api blocking", "no blocking form"),
        ("read --touch", "drop --touch"),
        ("write --sizes 0", "1 or more"),
        ("--cpus 1023", "may use only"),
    ] {
        run(&mut weft("shm", &format!("bench {words}"))).failed_with(cause);
    }
}
