//! What tasks need from Debian and from conda-forge.

use std::{
    env, fs,
    path::PathBuf,
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, ensure};

use crate::process;

const LIMIT: Duration = Duration::from_secs(900);

/// `~/.cache/weft`, where downloads and guest images are kept between runs.
pub fn cache() -> Result<PathBuf> {
    let home = env::home_dir().context("there is no home directory to cache in; set HOME")?;
    let cache = home.join(".cache/weft");
    fs::create_dir_all(&cache).with_context(|| format!("making {}", cache.display()))?;
    Ok(cache)
}

/// A command that runs `program` as root, through `sudo` if we are not.
pub fn as_root(program: &str) -> Command {
    // SAFETY: `geteuid` has no precondition.
    if unsafe { libc::geteuid() } == 0 {
        return Command::new(program);
    }
    let mut sudo = Command::new("sudo");
    sudo.args(["--non-interactive", program]);
    sudo
}

/// Installs those of the Debian `packages` that are missing.
pub fn apt(packages: &[&str]) -> Result<()> {
    let installed = |package: &str| {
        let mut query = Command::new("dpkg-query");
        query.args(["--show", "--showformat=${db:Status-Status}", package]);
        process::output(&mut query, LIMIT).is_ok_and(|status| status.starts_with("installed"))
    };
    let missing: Vec<_> = packages.iter().copied().filter(|name| !installed(name)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let apt_get = |args: &[&str]| {
        let mut command = as_root("env");
        command.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]);
        command.args(["-o", "DPkg::Lock::Timeout=300"]).args(args);
        process::run(command.stdout(Stdio::null()), LIMIT)
    };
    eprintln!("installing {}", missing.join(" "));
    // It fails if any source does, even one that has none of these. It has said so.
    let _ = apt_get(&["update"]);
    apt_get(&[&["install", "-y", "--no-install-recommends"], &*missing].concat())
        .with_context(|| format!("run `sudo -v` first, or install {}", missing.join(" ")))
}

/// The prefix of the conda-forge environment `name`, made on first use with `packages`, each a
/// `name` or a `name=version`.
pub fn conda(name: &str, packages: &[&str]) -> Result<PathBuf> {
    let prefix = cache()?.join(name);
    let records = fs::read_dir(prefix.join("conda-meta")).into_iter().flatten().flatten();
    let records: Vec<_> = records.filter_map(|file| file.file_name().into_string().ok()).collect();
    let installed = |package: &&str| {
        let (name, version) = package.split_once('=').unwrap_or((package, ""));
        records.iter().any(|record| record.starts_with(&format!("{name}-{version}")))
    };
    if packages.iter().all(installed) {
        return Ok(prefix);
    }
    ensure!(
        process::output(Command::new("micromamba").arg("--version"), LIMIT).is_ok(),
        "micromamba is needed to install {} from conda-forge; put it on PATH \
         (https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html)",
        packages.join(" "),
    );
    eprintln!("installing {} in {}", packages.join(" "), prefix.display());
    let mut command = Command::new("micromamba");
    command.arg(if records.is_empty() { "create" } else { "install" });
    command.args(["--yes", "--quiet", "--channel", "conda-forge", "--prefix"]).arg(&prefix);
    process::run(command.args(packages), LIMIT)?;
    Ok(prefix)
}

/// The prefix of MPICH, with the UCX and libfabric that Weft is compared with.
pub fn mpich() -> Result<PathBuf> {
    conda("mpich", &["ucx=1.22", "libfabric=2.6", "mpich=5.0.2"])
}
