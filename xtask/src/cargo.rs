//! Building the workspace.

use std::{
    env,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result};

use crate::process;

/// How long a build may take.
pub const LIMIT: Duration = Duration::from_secs(1800);

/// The top of the checkout.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}

/// Cargo's target directory.
pub fn target() -> PathBuf {
    root().join(env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

/// `cargo`, at the top of the checkout.
pub fn command() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(root());
    cargo
}

/// Runs `cargo build --profile PROFILE ARGS`, and returns the directory that it built into.
pub fn build(profile: &str, args: &[&str]) -> Result<PathBuf> {
    process::run(command().args(["build", "--profile", profile]).args(args), LIMIT)?;
    Ok(target().join(if profile == "dev" { "debug" } else { profile }))
}

/// Runs `build`, a `cargo build`, and returns the executable that it made of the target `name`.
pub fn executable(build: &mut Command, name: &str) -> Result<PathBuf> {
    build.args(["--quiet", "--message-format=json-render-diagnostics"]).stdout(Stdio::piped());
    let messages = process::Running::start(build)?.finish(LIMIT)?;
    let executable = messages.lines().find_map(|line| {
        let message: serde_json::Value = serde_json::from_str(line).ok()?;
        let path = message["executable"].as_str()?;
        (message["target"]["name"] == name).then(|| path.into())
    });
    executable.with_context(|| format!("cargo built no executable called {name}"))
}
