//! Running the targets in `fuzz/` under AddressSanitizer.

use std::{fs, path::PathBuf, process::Command, time::Duration};

use anyhow::Result;

use crate::{cargo, install, process};

#[derive(clap::Args)]
pub struct Args {
    /// The targets to run, rather than all of them.
    targets: Vec<String>,
    /// How long to run each.
    #[arg(long, default_value_t = 10)]
    seconds: u64,
    /// Only check their format and lints, which needs no sanitizer.
    #[arg(long, conflicts_with_all = ["targets", "seconds"])]
    check: bool,
}

pub fn run(mut args: Args) -> Result<()> {
    install::apt(&["g++"])?;
    fs::copy(cargo::root().join("Cargo.lock"), cargo::root().join("fuzz/Cargo.lock"))?;
    if args.check {
        return check();
    }
    let tool = cargo_fuzz()?;
    let fuzz = |action: &str| {
        let mut command = Command::new(&tool);
        // The sanitizer's flags are unstable.
        command.current_dir(cargo::root()).env("RUSTC_BOOTSTRAP", "1").args(["fuzz", action]);
        command
    };
    if args.targets.is_empty() {
        args.targets =
            process::output(&mut fuzz("list"), cargo::LIMIT)?.lines().map(Into::into).collect();
    }
    for target in &args.targets {
        let options = ["--debug-assertions", "--codegen-units=16", target];
        process::run(fuzz("build").args(options), cargo::LIMIT)?;
        let mut run = fuzz("run");
        run.args(options).args(["--", "-verbosity=0", "-print_funcs=0", "-timeout=20"]);
        // Far more than any input can fill, so only an allocation by a claimed length reaches it.
        run.args(["-malloc_limit_mb=64", "-len_control=20"]);
        run.arg(format!("-max_total_time={}", args.seconds)).arg("-print_final_stats=1");
        process::run(&mut run, Duration::from_secs(args.seconds + 120))?;
        println!("{target} ... ok");
    }
    Ok(())
}

fn check() -> Result<()> {
    let cargo = |action: &str| {
        let mut command = cargo::command();
        command.args([action, "--manifest-path"]).arg(cargo::root().join("fuzz/Cargo.toml"));
        command
    };
    process::run(cargo("fmt").arg("--check"), cargo::LIMIT)?;
    let mut clippy = cargo("clippy");
    // Other flags in the usual directory would rebuild all that is there.
    clippy.env("RUSTFLAGS", "--cfg fuzzing").arg("--target-dir").arg(cargo::target().join("fuzz"));
    process::run(clippy.args(["--", "-D", "warnings"]), cargo::LIMIT)
}

fn cargo_fuzz() -> Result<PathBuf> {
    let root = install::cache()?.join("cargo-fuzz");
    let tool = root.join("bin/cargo-fuzz");
    if !tool.exists() {
        let mut install = cargo::command();
        install.args(["install", "--debug", "--locked", "cargo-fuzz", "--root"]).arg(&root);
        process::run(&mut install, cargo::LIMIT)?;
    }
    Ok(tool)
}
