//! Starting an MPI job on the provider, and reading Weft's counters from its log.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use anyhow::{Result, ensure};

use crate::{cargo, install, ofi, process};

pub const LIMIT: Duration = Duration::from_secs(240);

/// A command in namespaces of its own, so that it reaches no network and leaves no process. Open
/// MPI's launcher insists on an interface other than loopback, hence the pair.
pub fn isolated(program: impl AsRef<OsStr>) -> Command {
    let script = r#"PATH=$PATH:/usr/sbin:/sbin; ip link set lo up
        ip link add name near type veth peer name far
        ip address add 198.51.100.1/24 dev near; ip link set near up; ip link set far up
        "$@" 2>&1"#;
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]);
    command.args(["sh", "-ec", script, "sh"]).arg(program);
    command
}

/// An MPI library, and how to keep all of its traffic on libfabric.
pub struct Library {
    pub name: &'static str,
    prefix: PathBuf,
    launcher: &'static str,
    /// The launcher's ports are below the ephemeral ones, to tell its connections from Weft's.
    options: &'static str,
}

impl Library {
    pub fn mpich() -> Result<Self> {
        let options = "-hosts 127.0.0.1 -launcher fork -iface lo \
            -genv MPIR_CVAR_CH4_NETMOD ofi -genv MPIR_CVAR_NOLOCAL 1";
        Ok(Self { name: "MPICH", prefix: install::mpich()?, launcher: "bin/mpiexec", options })
    }

    pub fn openmpi() -> Result<Self> {
        let prefix = install::conda("openmpi", &["openmpi=5.0.11", "libfabric=2.6"])?;
        let options = "--allow-run-as-root --oversubscribe --bind-to none \
            --mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include weft \
            --mca osc rdma --mca btl self,ofi";
        Ok(Self { name: "Open MPI", prefix, launcher: "bin/mpirun", options })
    }

    pub fn debian() -> Self {
        let options = "--allow-run-as-root --oversubscribe --bind-to none \
            --mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include weft --mca btl self";
        Self { name: "Open MPI 4", prefix: "/usr".into(), launcher: "bin/mpirun.openmpi", options }
    }

    /// Builds the self-checking programs. conda's `mpicc` would want conda's compiler.
    pub fn compile(&self, scratch: &Path) -> Result<PathBuf> {
        let (program, prefix) = (scratch.join(self.name.replace(' ', "")), self.prefix.display());
        let flags = [
            format!("-I{prefix}/include"),
            format!("-L{prefix}/lib"),
            format!("-Wl,-rpath,{prefix}/lib,--allow-shlib-undefined"),
            "-lmpi".into(),
        ];
        ofi::compile("tests/mpi", &program, &flags).map(|()| program)
    }
}

pub struct Job<'a> {
    pub library: &'a Library,
    pub provider: &'a Path,
    pub transport: &'a str,
    pub ranks: usize,
}

/// What a job printed, and its counters summed over the ranks.
pub struct Outcome {
    pub output: String,
    counters: BTreeMap<String, u64>,
}

impl Job<'_> {
    pub fn command(&self, program: &Path) -> Command {
        self.launch(isolated("env"), program)
    }

    pub fn in_guest(&self, program: &Path) -> Command {
        let mut guest = Command::new(cargo::root().join("xtask/rdma-vm"));
        guest.current_dir(cargo::root()).args(["sh", "-c", r#""$@" 2>&1"#, "sh"]);
        self.launch(guest, program)
    }

    fn launch(&self, mut command: Command, program: &Path) -> Command {
        let Library { prefix, launcher, options, .. } = self.library;
        command.arg(prefix.join(launcher)).args(options.split_whitespace());
        command.args(["-n", &self.ranks.to_string()]).arg(program);
        command.env("MPIEXEC_PORTRANGE", "10000:10100");
        command.env("PMIX_MCA_ptl_base_ipv4_port", "10200");
        command.env("FI_LOG_LEVEL", "info").env("FI_LOG_PROV", "weft");
        ofi::select(&mut command, self.provider, self.transport);
        command
    }

    /// Fails unless it succeeds, and every rank both sent and received through Weft.
    pub fn run(&self, command: &mut Command) -> Result<Outcome> {
        let output = process::output(command, LIMIT)?;
        let reports =
            output.lines().filter(|line| line.contains(":weft:") && line.contains("counters"));
        let active =
            |line: &&str| line.contains("messages_sent=") && line.contains("messages_received=");
        ensure!(
            reports.clone().filter(active).count() >= self.ranks,
            "a rank went round Weft\n{output}"
        );
        let mut counters = BTreeMap::new();
        for (name, value) in
            reports.flat_map(str::split_whitespace).filter_map(|word| word.split_once('='))
        {
            *counters.entry(name.to_owned()).or_default() += value.parse::<u64>()?;
        }
        let used_tcp = counters.contains_key("tcp_writes");
        ensure!(used_tcp == (self.transport == "tcp"), "the transport was another\n{output}");
        Ok(Outcome { output, counters })
    }
}

impl Outcome {
    /// Describes the counters `names`, which must all have moved.
    pub fn show(&self, names: &[&str]) -> Result<String> {
        let mut shown = Vec::new();
        for name in names {
            let value = self.counters.get(*name).copied().unwrap_or(0);
            ensure!(value > 0, "{name} is zero\n{}", self.output);
            shown.push(format!("{name} {value}"));
        }
        Ok(shown.join(", "))
    }
}
