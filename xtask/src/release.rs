//! `cargo xtask release`: Weft as a stranger gets it, from git and from its packages.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use anyhow::{Context, Result, ensure};

use crate::{cargo, process};

const RUN_LIMIT: Duration = Duration::from_secs(600);
const MANIFEST: &str = "[package]\nname = \"newcomer\"\nedition = \"2024\"\n\n[workspace]\n\n";

#[derive(clap::Args)]
pub struct Args {}

/// A directory outside the checkout, removed on drop.
struct Outside(PathBuf);

impl Drop for Outside {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

pub fn run(Args {}: Args) -> Result<()> {
    let outside = Outside(env::temp_dir().join(format!("weft-release-{:x}", fastrand::u64(..))));
    fs::create_dir(&outside.0)?;
    let example = readme_example(&fs::read_to_string(cargo::root().join("README.md"))?)?;
    let url = format!("file://{}", cargo::root().display());

    step("cargo install --git, then weft bench (from the last commit)");
    let mut install = cargo_in(&outside.0);
    install.args(["install", "--debug", "--git", &url, "weft-cli", "--root"]).arg(&outside.0);
    process::run(&mut install, cargo::LIMIT)?;
    let mut bench = Command::new(outside.0.join("bin/weft"));
    process::run(bench.arg("bench").current_dir(&outside.0), RUN_LIMIT)?;

    step("the README's example, by git URL");
    let by_git = format!("[dependencies]\nweft-fabric = {{ git = {url:?} }}\n");
    run_example(&outside.0.join("by-git"), &by_git, &example)?;

    step("the README's example, from the packages");
    let by_package = format!(
        "[dependencies]\nweft-fabric = \"{}\"\n\n[patch.crates-io]\n{}",
        env!("CARGO_PKG_VERSION"),
        unpack_packages(&outside.0)?
    );
    run_example(&outside.0.join("by-package"), &by_package, &example)?;
    step("passed");
    Ok(())
}

fn step(what: &str) {
    println!("release: {what}");
}

/// One target directory for every step, so that third parties' crates are built once.
fn target() -> PathBuf {
    cargo::target().join("release-check")
}

fn cargo_in(directory: &Path) -> Command {
    let mut cargo = cargo::command();
    cargo.current_dir(directory).arg("--quiet");
    cargo.env("CARGO_TARGET_DIR", target()).env("CARGO_PROFILE_DEV_DEBUG", "false");
    cargo
}

/// The first Rust block, exactly as a reader would paste it into `main.rs`.
fn readme_example(readme: &str) -> Result<String> {
    let mut lines = readme.lines().skip_while(|line| !line.starts_with("```rust"));
    lines.next().context("README.md has no Rust example")?;
    Ok(lines.take_while(|line| *line != "```").flat_map(|line| [line, "\n"]).collect())
}

fn run_example(directory: &Path, dependencies: &str, example: &str) -> Result<()> {
    fs::create_dir_all(directory.join("src"))?;
    fs::write(directory.join("Cargo.toml"), format!("{MANIFEST}{dependencies}"))?;
    fs::write(directory.join("src/main.rs"), example)?;
    process::run(cargo_in(directory).arg("build"), cargo::LIMIT)?;
    process::run(Command::new(target().join("debug/newcomer")).current_dir(directory), RUN_LIMIT)
}

/// Packages the workspace, unpacks the archives, and returns a manifest line for each.
fn unpack_packages(into: &Path) -> Result<String> {
    let archives = target().join("package");
    let _ = fs::remove_dir_all(&archives);
    let mut package = cargo_in(cargo::root());
    package.args(["package", "--workspace", "--no-verify", "--allow-dirty"]);
    process::run(&mut package, cargo::LIMIT)?;
    let suffix = format!("-{}.crate", env!("CARGO_PKG_VERSION"));
    let mut patches = String::new();
    for archive in fs::read_dir(&archives)? {
        let archive = archive?.path();
        let file = archive.file_name().unwrap_or_default().to_string_lossy();
        let Some(name) = file.strip_suffix(&suffix) else { continue };
        // `-m`, because the archives' fixed dates would hide a change from cargo.
        process::run(Command::new("tar").arg("-xmf").arg(&archive).current_dir(into), RUN_LIMIT)?;
        let unpacked = into.join(archive.file_stem().unwrap_or_default());
        patches += &format!("{name} = {{ path = {unpacked:?} }}\n");
    }
    ensure!(patches.contains("weft-fabric"), "cargo package made no archive of weft-fabric");
    Ok(patches)
}
