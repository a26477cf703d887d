//! The guest's two devices, and what crosses between them.

use std::{
    process::{self, Command, Stdio},
    sync::mpsc::{self, RecvTimeoutError, Sender},
    thread,
    time::Duration,
};

use weft::{Config, Endpoint, Fabric, PeerId};

/// Ends the run if the test that holds it takes too long.
pub struct Watchdog(#[expect(dead_code, reason = "dropping it calls the watchdog off")] Sender<()>);

/// Begins a test.
pub fn enter() -> Watchdog {
    assert!(std::env::var_os("WEFT_GUEST").is_some(), "run this by `cargo xtask verbs library`");
    let (alive, ended) = mpsc::channel();
    thread::spawn(move || {
        if ended.recv_timeout(Duration::from_secs(400)) == Err(RecvTimeoutError::Timeout) {
            eprintln!("this test hangs");
            process::exit(1);
        }
    });
    Watchdog(alive)
}

pub fn sh(script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// The `weft` command on one device.
pub fn weft(providers: &str, device: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_weft"));
    command.env("FABRIC_PROVIDER", providers).env("FABRIC_VERBS_DEVICE", device);
    command
}

/// This program again, through the command `under`, for the one test whose name contains `test`.
pub fn again(under: &[&str], test: &str) -> Command {
    let mut command = Command::new("env");
    command.args(under).arg(std::env::current_exe().unwrap());
    command.args(["--ignored", "--nocapture", test]).stdout(Stdio::piped());
    command
}

pub fn config(providers: &str, device: &str) -> Config {
    Config::new().set("provider", providers).unwrap().set("verbs.device", device).unwrap()
}

/// An endpoint with a fabric of its own.
pub fn endpoint(config: Config) -> Endpoint {
    Fabric::open(config).unwrap().endpoint().unwrap()
}

/// An endpoint on each device, each with its id for the other.
pub fn pair(providers: &str) -> [(Endpoint, PeerId); 2] {
    let [mut a, mut b] = ["rxe0", "rxe1"].map(|device| endpoint(config(providers, device)));
    let (to_b, to_a) = (a.connect(&b.address()).unwrap(), b.accept());
    [(a, to_b), (b, to_a)]
}

pub fn random(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// A firewall rule for the RDMA packets between the two devices, for as long as this lives.
pub struct Rule;

impl Rule {
    /// `verdict` is `drop` or `accept`.
    pub fn new(verdict: &str) -> Self {
        sh(&format!(
            "nft 'add table inet rdma; add chain inet rdma in {{ type filter hook input priority 0; }}; \
             add rule inet rdma in udp dport 4791 counter {verdict}'"
        ));
        Self
    }

    /// How many bytes it has met.
    pub fn bytes(&self) -> usize {
        number_after("bytes", &sh("nft list table inet rdma"))
    }
}

impl Drop for Rule {
    fn drop(&mut self) {
        sh("nft delete table inet rdma");
    }
}

pub fn number_after(word: &str, text: &str) -> usize {
    let mut words =
        text.split([',', '(']).flat_map(str::split_whitespace).skip_while(|it| *it != word);
    words.nth(1).and_then(|number| number.parse().ok()).unwrap_or_else(|| panic!("{word}? {text}"))
}
