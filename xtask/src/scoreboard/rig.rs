//! What every contestant shares: the binaries, the two CPUs and the time.

use std::{cell::OnceCell, env, fs, path::PathBuf, process::Command, time::Duration};

use anyhow::{Result, bail};
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::{cargo, install};

/// How long one contestant may take over a few sizes.
pub const LIMIT: Duration = Duration::from_secs(90);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Transport {
    Shm,
    Tcp,
}

impl Transport {
    pub const ALL: [Self; 2] = [Self::Shm, Self::Tcp];

    /// As in `FABRIC_PROVIDER`, and in libfabric's `FI_PROVIDER`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Shm => "shm",
            Self::Tcp => "tcp",
        }
    }
}

pub struct Rig {
    /// The cargo profile that Weft is built with.
    pub profile: String,
    /// The `weft` command.
    pub weft: PathBuf,
    /// The conda environment of the peers.
    pub peers: PathBuf,
    /// For results and scratch files.
    pub directory: PathBuf,
    /// The measuring side takes the first.
    pub cpus: [usize; 2],
    /// About how long each measurement takes.
    pub time: Duration,
    pub seed: u64,
    /// The MPI benchmark, once it is compiled.
    pub patterns: OnceCell<PathBuf>,
    /// The directory of `libweft-fi.so`, once it is built.
    pub provider: OnceCell<PathBuf>,
}

impl Rig {
    /// Builds Weft and installs the peers.
    pub fn new(profile: &str, time: Duration, seed: u64) -> Result<Self> {
        let allowed = sched_getaffinity(None)?;
        let mut cpus = (0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu));
        let (Some(first), Some(second)) = (cpus.next(), cpus.next()) else {
            bail!("the scoreboard needs two CPUs");
        };
        let directory = cargo::target().join("scoreboard");
        fs::create_dir_all(&directory)?;
        Ok(Self {
            profile: profile.to_owned(),
            peers: install::mpich()?,
            weft: cargo::build(profile, &["--package", "weft-cli"])?.join("weft"),
            directory,
            cpus: [first, second],
            time,
            seed,
            patterns: OnceCell::new(),
            provider: OnceCell::new(),
        })
    }

    /// A command with every library at its defaults, on `transport`, and kept to loopback.
    pub fn command(&self, program: impl Into<PathBuf>, transport: Transport) -> Command {
        let mut command = Command::new(program.into());
        for (name, _) in env::vars_os() {
            let text = name.to_string_lossy();
            if ["FABRIC_", "UCX_", "FI_", "MPIR_"].iter().any(|prefix| text.starts_with(prefix)) {
                command.env_remove(&name);
            }
        }
        command.envs([
            ("FABRIC_PROVIDER", transport.name()),
            ("FABRIC_BIND", "127.0.0.1"),
            ("UCX_TLS", if transport == Transport::Shm { "sm,self" } else { "tcp,self" }),
            ("UCX_NET_DEVICES", "lo"),
            ("FI_TCP_IFACE", "lo"),
        ]);
        command
    }

    /// The two CPUs as a comma list.
    pub fn cpu_list(&self) -> String {
        format!("{},{}", self.cpus[0], self.cpus[1])
    }
}
