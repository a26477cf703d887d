//! Weft between hosts and containers, made of namespaces, and under a launcher.

use std::{ffi::OsStr, process::Command, time::Duration};

use anyhow::{Result, ensure};

use crate::{cargo, install, process};

const LIMIT: Duration = Duration::from_secs(600);
const RANKS: usize = 8;

#[derive(clap::Args)]
pub struct Args {
    /// Run only the cases whose names contain this.
    #[arg(default_value = "")]
    filter: String,
}

pub fn run(args: Args) -> Result<()> {
    install::apt(&["iproute2", "nftables", "util-linux"])?;
    let build = ["build", "-p", "weft-cli", "--test", "net"];
    let mut cases = isolated(cargo::executable(cargo::command().args(build), "net")?);
    process::run(cases.args(["--ignored", "--test-threads=1", &args.filter]), LIMIT)?;
    if "mpiexec".contains(&args.filter) {
        all_to_all()?;
    }
    Ok(())
}

/// Runs `program` with no network but loopback, in a process namespace that ends with it.
fn isolated(program: impl AsRef<OsStr>) -> Command {
    let mut command = install::as_root("unshare");
    command.args(["--net", "--pid", "--mount-proc", "--kill-child"]);
    command.args(["sh", "-ec", r#"ip link set lo up; "$@""#, "sh"]).arg(program);
    command
}

fn all_to_all() -> Result<()> {
    let mpiexec = install::mpich()?.join("bin/mpiexec");
    let built = cargo::build("dev", &["-p", "weft-fabric", "--example", "all_to_all"])?;
    for provider in ["", "tcp"] {
        let mut job = isolated("env");
        job.arg(format!("FABRIC_PROVIDER={provider}")).arg(&mpiexec);
        job.args(["-hosts", "127.0.0.1", "-launcher", "fork", "-n", &RANKS.to_string()]);
        let said = process::output(job.arg(built.join("examples/all_to_all")), LIMIT)?;
        for rank in 0..RANKS {
            let line = format!("rank {rank} of {RANKS} checked {} messages", 3 * RANKS);
            ensure!(said.contains(&line), "rank {rank} did not report:\n{said}");
        }
        println!("mpiexec -n {RANKS} with FABRIC_PROVIDER={provider:?} ... ok");
    }
    Ok(())
}
