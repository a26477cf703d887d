//! Network namespaces, the wires between them, and their firewalls.

use std::{
    collections::BTreeSet,
    fs,
    process::{Child, Command},
    thread,
    time::{Duration, Instant},
};

use rustix::process::{Pid, WaitOptions, waitpid};

use crate::actor::Actor;

pub const WATCHDOG: Duration = Duration::from_secs(60);
pub const KEY: (&str, &str) = ("FABRIC_AUTH_KEY", "a key for tests");

#[track_caller]
pub fn wait_until(what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < WATCHDOG, "timed out waiting until {what}");
        thread::sleep(Duration::from_millis(2));
    }
}

/// A child that is killed on drop.
pub struct Process(pub Child);

impl Process {
    pub fn start(command: &mut Command) -> Self {
        Self(command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}")))
    }

    pub fn signal(&self, signal: i32) {
        // SAFETY: `kill` takes no pointer, and the child has not been reaped.
        assert_eq!(unsafe { libc::kill(self.0.id().cast_signed(), signal) }, 0);
    }

    /// Returns once all its threads have stopped, which the signal alone does not mean.
    pub fn stop(&self) {
        self.signal(libc::SIGSTOP);
        let stopped = waitpid(Some(Pid::from_child(&self.0)), WaitOptions::UNTRACED);
        assert!(stopped.unwrap().unwrap().1.stopped());
    }

    pub fn succeeds(&mut self) -> bool {
        wait_until("a process exits", || self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap().success()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A network namespace, held by a sleeping process.
pub struct Host(Process);

impl Host {
    pub fn new() -> Self {
        let host = Self(Process::start(Command::new("unshare").args(["--net", "sleep", "600"])));
        wait_until("the namespace exists", || host.read("comm") == "sleep\n");
        host.shell("ip link set lo up");
        host
    }

    /// Two hosts, at 10.0.0.1 and 10.0.0.2 on their `wire`.
    pub fn pair() -> (Self, Self) {
        let (a, b) = (Self::new(), Self::new());
        a.wire(&b, "wire", ["10.0.0.1/24", "10.0.0.2/24"]);
        (a, b)
    }

    pub fn wire(&self, other: &Self, name: &str, addresses: [&str; 2]) {
        let there = other.0.0.id();
        self.shell(&format!("ip link add {name} type veth peer name {name} netns {there}"));
        for (host, address) in [self, other].into_iter().zip(addresses) {
            let at_once = if address.contains(':') { "nodad" } else { "" };
            host.shell(&format!(
                "ip address add {address} dev {name} {at_once}; ip link set {name} up"
            ));
        }
        for host in [self, other] {
            let state = || host.shell(&format!("ip -brief link show {name}"));
            wait_until("the wire has a carrier", || state().contains(" UP "));
        }
    }

    /// Runs its arguments on this host, with no setting inherited.
    pub fn enter(&self) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--net", "--target", &self.0.0.id().to_string()]);
        for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("FABRIC_")) {
            command.env_remove(name);
        }
        command
    }

    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        let output = self.enter().args(["sh", "-ec", script]).output().unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn actor(&self, settings: &[(&str, &str)]) -> Actor {
        Actor::start(self.enter().envs(settings.iter().copied()))
    }

    /// Replaces the firewall with `rules`, for packets that arrive and packets that leave.
    pub fn firewall(&self, rules: &[String]) {
        let rules: String = rules.iter().map(|rule| format!("{rule}; ")).collect();
        let chain =
            |hook| format!("chain {hook} {{ type filter hook {hook} priority 0; {rules} }};");
        let chains = chain("input") + &chain("output");
        self.shell(&format!("nft 'flush ruleset; table inet weft {{ {chains} }}'"));
    }

    /// Has the firewall reset every connection that is open now, and waits until each of them, being
    /// used, has ended. Returns how many there were.
    pub fn reset_connections(&self) -> usize {
        let doomed = self.connections();
        let both_ways = doomed.iter().flat_map(|&(ours, theirs)| [(ours, theirs), (theirs, ours)]);
        let rule = |(from, to)| format!("tcp sport {from} tcp dport {to} {RESET}");
        self.firewall(&both_ways.map(rule).collect::<Vec<_>>());
        wait_until("the connections are reset", || self.connections().is_disjoint(&doomed));
        self.firewall(&[]);
        doomed.len()
    }

    /// The local and remote ports of the established TCP connections.
    pub fn connections(&self) -> BTreeSet<(u16, u16)> {
        let port = |end: &str| u16::from_str_radix(end.rsplit(':').next()?, 16).ok();
        let ports = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [_, local, remote, "01", ..] => Some((port(local)?, port(remote)?)),
            _ => None,
        };
        (self.read("net/tcp") + &self.read("net/tcp6")).lines().filter_map(ports).collect()
    }

    /// The kernel's count of established connections that were reset.
    pub fn resets(&self) -> usize {
        let table = self.read("net/snmp");
        let mut rows =
            table.lines().filter(|row| row.starts_with("Tcp:")).map(|row| row.split(' '));
        let mut cells = rows.next().unwrap().zip(rows.next().unwrap());
        cells.find(|(name, _)| *name == "EstabResets").unwrap().1.parse().unwrap()
    }

    pub fn namespace(&self) -> fs::File {
        fs::File::open(format!("/proc/{}/ns/net", self.0.0.id())).unwrap()
    }

    fn read(&self, file: &str) -> String {
        fs::read_to_string(format!("/proc/{}/{file}", self.0.0.id())).unwrap()
    }
}

/// Ends a rule. It lets through the resets that it makes.
pub const RESET: &str = "tcp flags & rst == 0 reject with tcp reset";
