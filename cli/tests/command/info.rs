use std::fs;

use serde_json::Value;

use crate::{Scratch, run, weft};

#[test]
fn it_lists_every_provider_and_traces_each_setting() {
    let scratch = Scratch::new();
    let file = scratch.0.join("weft.toml");
    fs::write(&file, "budget = '1M'\r\n[shm]\r\neager_limit = '2k'\r\n").unwrap();
    let info = |words| {
        let mut command = weft(" TCP, shm ", words);
        run(command.env("FABRIC_CONFIG", &file).env("FABRIC_AUTH_KEY", "hunter2")).text()
    };
    let (text, json) = (info("info"), info("info --json"));
    assert!(!text.contains("hunter2") && !json.contains("hunter2"));
    let line = text.lines().find(|line| line.contains("FABRIC_SHM_EAGER_LIMIT")).unwrap();
    assert!(line.contains("2 KiB") && line.ends_with("weft.toml:3]"), "{line}");
    let report: Value = serde_json::from_str(&json).unwrap();
    assert_eq!(report["selected"], serde_json::json!(["tcp", "shm"]));
    let providers = report["providers"].as_array().unwrap();
    assert_eq!(providers.len(), 6);
    for provider in providers {
        assert!(
            provider["limits"]["packet"].is_u64() != provider["reason"].is_string(),
            "{provider}"
        );
    }
}

#[test]
fn a_named_provider_that_is_unusable_is_shown_and_is_an_error() {
    let ended = run(weft("verbs", "info").env("FABRIC_VERBS_DEVICE", "absent0"));
    assert!(String::from_utf8_lossy(&ended.stdout).contains("verbs:srq: unusable: "));
    ended.failed_with("provider verbs:srq is unusable: ");
}

#[test]
fn every_subcommand_refuses_an_unknown_provider_or_setting() {
    for words in ["info", "conform", "bench", "cat --listen 127.0.0.1:0"] {
        run(&mut weft("smh", words)).failed_with("unknown provider \"smh\"; the choices are");
        run(weft("shm", words).env("FABRIC_BUGDET", "1M")).failed_with("FABRIC_BUGDET");
    }
}
