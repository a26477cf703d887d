//! `cargo xtask ofi`: builds the libfabric provider.

use std::{
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use anyhow::{Context, Result};

use crate::{cargo, install, process};

const FILE: &str = "libweft-fi.so";
const LIMIT: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub struct Args {
    /// Cargo features of `weft-ofi`: `verbs` or `verbs-linked`, for RDMA.
    #[arg(long, default_value = "")]
    features: String,
    /// Also measure the time that libfabric's interface adds to a small message.
    #[arg(long)]
    overhead: bool,
}

pub fn run(args: Args) -> Result<()> {
    let directory = build_with("release", &args.features)?;
    println!("{}", directory.join(FILE).display());
    if args.overhead { overhead(&directory, &args.features) } else { Ok(()) }
}

/// Builds the provider, and returns its directory.
///
/// Cargo cannot put the hyphen of libfabric's naming rule in a library's name, so this copies it.
pub fn build_with(profile: &str, features: &str) -> Result<PathBuf> {
    let directory = cargo::build(profile, &["--package", "weft-ofi", "--features", features])?;
    // Renamed into place, because writing over a library would crash a job that has it mapped.
    let fresh = directory.join("libweft-fi.new");
    fs::copy(directory.join("libweft_libfabric.so"), &fresh)?;
    fs::rename(fresh, directory.join(FILE))?;
    Ok(directory)
}

/// Makes the libfabric programs that `command` starts use the provider in `directory`, over `transport`.
pub fn select<'a>(command: &'a mut Command, directory: &Path, transport: &str) -> &'a mut Command {
    command.env("FI_PROVIDER_PATH", directory).env("FI_PROVIDER", "weft");
    command.env("FABRIC_PROVIDER", transport)
}

/// Compiles the C file `source` under `ofi/`, or every one in that directory, into `program`.
pub fn compile(source: &str, program: &Path, flags: &[impl AsRef<OsStr>]) -> Result<()> {
    let source = cargo::root().join("ofi").join(source);
    let mut compiler = Command::new("gcc");
    compiler.args(["-O2", "-g", "-Wall", "-pthread", "-o"]).arg(program);
    if source.is_dir() {
        let files = fs::read_dir(&source)?.flatten().map(|file| file.path());
        compiler.args(files.filter(|file| file.extension() == Some("c".as_ref())));
    } else {
        compiler.arg(source);
    }
    process::run(compiler.args(flags), LIMIT)
}

fn overhead(directory: &Path, features: &str) -> Result<()> {
    install::apt(&["gcc", "libfabric-dev"])?;
    let example = ["--package", "weft-ofi", "--features", features, "--example", "direct"];
    let programs =
        [cargo::build("release", &example)?.join("examples/direct"), directory.join("overhead")];
    compile("bench/overhead.c", &programs[1], &["-lfabric"])?;
    let mut best = [f64::MAX; 2];
    for _ in 0..5 {
        for (program, best) in programs.iter().zip(&mut best) {
            let time =
                process::output(select(&mut Command::new(program), directory, "shm"), LIMIT)?;
            *best = best.min(time.trim().parse().context("reading a time")?);
        }
    }
    let [direct, layered] = best;
    println!("8 bytes over shm, sent and received by one thread: {direct} ns on Weft's API,");
    println!("{layered} ns through libfabric, which adds {:.1} ns", layered - direct);
    Ok(())
}
