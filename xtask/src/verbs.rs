//! Runs Weft on real libibverbs, in the Soft-RoCE guest that `xtask/rdma-vm` boots.

use std::{
    ffi::OsStr,
    path::PathBuf,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::{
    cargo, install,
    process::{self, Running},
};

const PACKAGES: &str = "qemu-system-x86 busybox-static cpio kmod xz-utils iproute2 nftables \
    util-linux ibverbs-providers libibverbs-dev librdmacm-dev pkg-config cmake make \
    libclang-14-dev";
/// `rdma-sys` does not build with a newer one.
const LIBCLANG: &str = "/usr/lib/llvm-14/lib";
/// How long one boot may take.
const LIMIT: Duration = Duration::from_secs(600);
/// Holds a command to what an ordinary user may pin.
const UNDER_8_MIB: &[&str] =
    &["prlimit", "--memlock=8388608", "setpriv", "--bounding-set=-ipc_lock"];

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Piece {
    /// The provider's own tests, and its cost by count.
    Provider,
    /// Both conformance suites on verbs:rc.
    Rc,
    /// Both conformance suites on verbs:srq, with 8 MiB of locked memory.
    Srq,
    /// Both conformance suites on verbs:ud.
    Ud,
    /// The whole library: zero-copy paths by their counters, benchmarks and real faults.
    Library,
    /// The provider contract on the other binding, in every mode.
    Linked,
}

#[derive(clap::Args)]
pub struct Args {
    /// What to run, each in a boot of its own. By default, everything.
    pieces: Vec<Piece>,
    /// Run only the cases whose names contain this. May be repeated.
    #[arg(long, value_name = "TEXT")]
    only: Vec<String>,
    /// The cargo profile. Counts of instructions need `release`.
    #[arg(long, default_value = "quick")]
    profile: String,
}

/// Installs what the guest and the bindings need.
pub fn install() -> Result<()> {
    install::apt(&PACKAGES.split_whitespace().collect::<Vec<_>>())
}

pub fn run(args: Args) -> Result<()> {
    install()?;
    let pieces = if args.pieces.is_empty() { Piece::value_variants() } else { &args.pieces };
    let mut failed = Vec::new();
    for piece in pieces {
        let start = Instant::now();
        let result = args.run_piece(*piece);
        println!("== {piece:?} took {:.0?}", start.elapsed());
        if let Err(error) = result {
            eprintln!("{error:#}");
            failed.push(piece);
        }
    }
    ensure!(failed.is_empty(), "these failed: {failed:?}");
    Ok(())
}

impl Args {
    fn run_piece(&self, piece: Piece) -> Result<()> {
        match piece {
            Piece::Provider => self.tests("weft-verbs", "device"),
            Piece::Rc => self.conform("verbs", "verbs:rc", &[], &[]),
            Piece::Srq => self.conform("verbs", "verbs:srq", UNDER_8_MIB, &[]),
            Piece::Ud => self.conform("verbs", "verbs:ud", &[], &[]),
            Piece::Library => self.tests("weft-cli", "verbs"),
            Piece::Linked => {
                let modes = "verbs:rc,verbs:srq,verbs:ud";
                self.conform("verbs-linked", modes, UNDER_8_MIB, &["contract"])
            }
        }
    }

    /// Builds one target of `package`, and returns its executable.
    fn build(&self, package: &str, feature: &str, kind: &str, name: &str) -> Result<PathBuf> {
        let mut cargo = cargo::command();
        cargo.args(["build", "--quiet", "--message-format=json-render-diagnostics"]);
        cargo.args(["--profile", &self.profile, "-p", package, "--features", feature, kind, name]);
        cargo.env("LIBCLANG_PATH", LIBCLANG).stdout(Stdio::piped());
        let messages = Running::start(&mut cargo)?.finish(cargo::LIMIT)?;
        let executable = messages.lines().find_map(|line| {
            let message: serde_json::Value = serde_json::from_str(line).ok()?;
            let path = message["executable"].as_str()?;
            (message["target"]["name"] == name).then(|| path.into())
        });
        executable.with_context(|| format!("cargo built no executable called {name}"))
    }

    fn tests(&self, package: &str, name: &str) -> Result<()> {
        let mut guest = guest(&[], self.build(package, "verbs", "--test", name)?);
        // They break the guest's network and devices, so one runs at a time.
        guest.args(["--ignored", "--test-threads=1", "--nocapture"]).args(&self.only);
        process::run(&mut guest, 2 * LIMIT)
    }

    fn conform(&self, feature: &str, modes: &str, under: &[&str], only: &[&str]) -> Result<()> {
        let mut guest = guest(under, self.build("weft-cli", feature, "--bin", "weft")?);
        guest.env("FABRIC_PROVIDER", modes).arg("conform").args(&self.only);
        if self.only.is_empty() {
            guest.args(only);
        }
        process::run(&mut guest, 2 * LIMIT)
    }
}

/// A command that boots the guest and runs `program` there, through the command `under`.
pub fn guest(under: &[&str], program: impl AsRef<OsStr>) -> Command {
    let mut guest = Command::new(cargo::root().join("xtask/rdma-vm"));
    guest.current_dir(cargo::target()).env("RDMA_VM_TIMEOUT", LIMIT.as_secs().to_string());
    guest.args(under).arg(program);
    guest
}
