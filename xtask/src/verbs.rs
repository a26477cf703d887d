//! Runs Weft on real libibverbs, in the Soft-RoCE guest that `xtask/rdma-vm` boots.

use std::{
    ffi::OsStr,
    fs, iter,
    path::PathBuf,
    process::Command,
    sync::Mutex,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use clap::ValueEnum;

use crate::{cargo, install, process};

const PACKAGES: &str = "qemu-system-x86 busybox-static cpio kmod xz-utils iproute2 nftables \
    util-linux ibverbs-providers libibverbs-dev librdmacm-dev pkg-config cmake make \
    libclang-14-dev";
/// `rdma-sys` does not build with a newer one.
const LIBCLANG: &str = "/usr/lib/llvm-14/lib";
/// How long one boot may take.
const LIMIT: Duration = Duration::from_secs(900);
/// Holds a command to what an ordinary user may pin.
const UNDER_8_MIB: &[&str] =
    &["prlimit", "--memlock=8388608", "setpriv", "--bounding-set=-ipc_lock"];

/// They are built and started in this order. The other binding's `weft` comes first, because it
/// would replace the one that `Library` runs, and the short ones last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
enum Piece {
    /// Both conformance suites on verbs:srq and the other binding.
    LinkedSrq,
    /// The whole library: routes, zero-copy paths by their counters, benchmarks and real faults.
    Library,
    /// Both conformance suites on verbs:rc, with 8 MiB of locked memory.
    Rc,
    /// The same on verbs:srq.
    Srq,
    /// The same on verbs:ud.
    Ud,
    /// The async API, by the `http` example.
    Async,
    /// The provider's own tests in every mode, and its cost by count.
    Provider,
    /// The same on the other binding.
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

pub fn run(mut args: Args) -> Result<()> {
    install()?;
    if args.pieces.is_empty() {
        args.pieces = Piece::value_variants().to_vec();
    }
    args.pieces.sort();
    let boots = args.pieces.iter().map(|piece| Ok((*piece, args.prepare(*piece)?)));
    let boots = Mutex::new(boots.collect::<Result<Vec<_>>>()?.into_iter());
    let next = || boots.lock().expect("no worker panics").next();
    let work = || {
        let failed = iter::from_fn(next).filter_map(|(piece, mut guest)| {
            let start = Instant::now();
            let output = process::output(&mut guest, 2 * LIMIT);
            let text = output.as_ref().map_or_else(|error| format!("{error:#}"), String::clone);
            println!("{text}== {piece:?} took {:.0?}", start.elapsed());
            output.is_err().then_some(piece)
        });
        failed.collect::<Vec<_>>()
    };
    let cores = thread::available_parallelism()?.get();
    let failed: Vec<_> = thread::scope(|scope| {
        let workers: Vec<_> = (0..cores).map(|_| scope.spawn(work)).collect();
        workers.into_iter().flat_map(|worker| worker.join().expect("no worker panics")).collect()
    });
    ensure!(failed.is_empty(), "these failed: {failed:?}");
    Ok(())
}

impl Args {
    /// Builds what `piece` needs, and returns the command that runs it.
    fn prepare(&self, piece: Piece) -> Result<Command> {
        let mut guest = match piece {
            Piece::LinkedSrq => self.conform("verbs-linked", "verbs:srq"),
            Piece::Library => self.tests("weft-cli", "verbs", "verbs"),
            Piece::Rc => self.conform("verbs", "verbs:rc"),
            Piece::Srq => self.conform("verbs", "verbs:srq"),
            Piece::Ud => self.conform("verbs", "verbs:ud"),
            Piece::Async => self.example("http"),
            Piece::Provider => self.tests("weft-verbs", "verbs", "device"),
            Piece::Linked => self.tests("weft-verbs", "verbs-linked", "device"),
        }?;
        guest.args(&self.only);
        Ok(guest)
    }

    /// Builds one target of `package`, and returns its executable.
    fn build(&self, package: &str, features: &str, kind: &str, name: &str) -> Result<PathBuf> {
        let mut build = cargo::command();
        build.args(["build", "--profile", &self.profile, "-p", package, "--features", features]);
        cargo::executable(build.args([kind, name]).env("LIBCLANG_PATH", LIBCLANG), name)
    }

    fn tests(&self, package: &str, feature: &str, name: &str) -> Result<Command> {
        let mut guest = guest(&[], self.build(package, feature, "--test", name)?);
        // They break the guest's network and devices, so one runs at a time.
        guest.args(["--ignored", "--test-threads=1", "--nocapture"]);
        Ok(guest)
    }

    fn conform(&self, feature: &str, mode: &str) -> Result<Command> {
        // Cargo puts both bindings' builds at one path.
        let built = self.build("weft-cli", feature, "--bin", "weft")?;
        let kept = built.with_file_name(format!("weft-{feature}"));
        fs::copy(built, &kept)?;
        let mut guest = guest(UNDER_8_MIB, kept);
        guest.env("FABRIC_PROVIDER", mode).arg("conform");
        Ok(guest)
    }

    fn example(&self, name: &str) -> Result<Command> {
        let example = self.build("weft-fabric", "verbs,tokio", "--example", name)?;
        let mut guest = guest(UNDER_8_MIB, example);
        guest.env("FABRIC_PROVIDER", "verbs");
        Ok(guest)
    }
}

/// A command that boots the guest and runs `program` there, through the command `under`.
fn guest(under: &[&str], program: impl AsRef<OsStr>) -> Command {
    let mut guest = Command::new(cargo::root().join("xtask/rdma-vm"));
    guest.current_dir(cargo::target()).env("RDMA_VM_TIMEOUT", LIMIT.as_secs().to_string());
    guest.args(under).arg(program);
    guest
}
