//! `cargo xtask mpi`: runs libfabric programs and MPI jobs on the provider.

mod job;

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use self::job::{Job, Library, isolated};
use crate::{cargo, install, ofi, process};

#[derive(clap::Args)]
pub struct Args {
    /// What to run. The default is everything.
    parts: Vec<Part>,
    /// The transports to run it over.
    #[arg(long, value_delimiter = ',', default_value = "shm,tcp")]
    transports: Vec<String>,
    /// The sizes of the self-checking jobs.
    #[arg(long, value_delimiter = ',', default_value = "2,4")]
    ranks: Vec<usize>,
    /// The cargo profile of the provider.
    #[arg(long, default_value = "quick")]
    profile: String,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// Our C definitions against the headers, and our cases for the manual pages on two releases.
    Manual,
    /// Debian's `fi_info` and `fi_pingpong`.
    Tools,
    /// The self-checking programs on MPICH.
    Mpich,
    /// The self-checking programs on Open MPI.
    Openmpi,
    /// Floods, remapped buffers and reset connections, on both.
    Promises,
    /// Debian's HPC Challenge on Debian's Open MPI.
    Hpcc,
    /// The self-checking programs on MPICH in the Soft-RoCE guest.
    Verbs,
}

const PROGRAMS: &[&str] = &["point-to-point", "wildcards", "probes", "collectives", "one-sided"];

/// Breaks every TCP connection in the job's namespace but the launcher's.
const RESET: &str = "ss --kill --tcp state established \
    '( sport > :32767 and dport > :32767 )' >/dev/null";

struct Suite {
    args: Args,
    /// Where the provider is.
    provider: PathBuf,
    scratch: PathBuf,
}

impl Args {
    fn features(&self) -> &str {
        if self.parts.contains(&Part::Verbs) { "verbs" } else { "" }
    }
}

pub fn run(mut args: Args) -> Result<()> {
    if args.parts.is_empty() {
        args.parts = Part::value_variants().to_vec();
    }
    install::apt(&["gcc", "iproute2", "libfabric-bin", "libfabric-dev", "util-linux"])?;
    if args.parts.contains(&Part::Verbs) {
        crate::verbs::install()?;
    }
    let provider = ofi::build_with(&args.profile, args.features())?;
    let scratch = cargo::target().join("mpi");
    fs::create_dir_all(&scratch)?;
    let suite = Suite { args, provider, scratch };
    suite.args.parts.iter().try_for_each(|part| match part {
        Part::Manual => suite.manual(),
        Part::Tools => suite.tools(),
        Part::Mpich => suite.programs(&Library::mpich()?),
        Part::Openmpi => suite.programs(&Library::openmpi()?),
        Part::Promises => suite.promises(),
        Part::Hpcc => suite.hpcc(),
        Part::Verbs => suite.verbs(),
    })
}

/// Runs one step, and prints what it found.
fn step(name: &str, body: impl FnOnce() -> Result<String>) -> Result<()> {
    let start = Instant::now();
    let found = body().with_context(|| format!("{name} failed"))?;
    println!("ok {:>5.1} s  {name}: {}", start.elapsed().as_secs_f32(), found.trim());
    Ok(())
}

impl Suite {
    fn each_transport(&self, name: &str, body: impl Fn(&str) -> Result<String>) -> Result<()> {
        let mut transports = self.args.transports.iter();
        transports
            .try_for_each(|transport| step(&format!("{name} over {transport}"), || body(transport)))
    }

    fn run(&self, command: &mut Command, transport: &str) -> Result<String> {
        process::output(ofi::select(command, &self.provider, transport), job::LIMIT)
    }

    fn manual(&self) -> Result<()> {
        step("layout", || {
            let mut test = cargo::command();
            test.args(["test", "--package", "weft-ofi", "--profile", &self.args.profile]);
            test.args(["--features", self.args.features(), "--lib", "--", "--ignored", "layout"]);
            let output = process::output(&mut test, cargo::LIMIT)?;
            ensure!(output.contains("1 passed"), "the test did not run\n{output}");
            Ok("our definitions match the headers".into())
        })?;
        let program = self.scratch.join("manual");
        ofi::compile("tests/manual", &program, &["-lfabric"])?;
        for libraries in [PathBuf::new(), install::mpich()?.join("lib")] {
            self.each_transport("manual pages", |transport| {
                self.run(isolated(&program).env("LD_LIBRARY_PATH", &libraries), transport)
            })?;
        }
        Ok(())
    }

    fn tools(&self) -> Result<()> {
        self.each_transport("fi_info and fi_pingpong", |transport| {
            let info = self.run(isolated("fi_info").args(["--provider", "weft"]), transport)?;
            ensure!(info.contains("provider: weft") && info.contains("FI_EP_RDM"), "{info}");
            let script = r#"fi_pingpong "$@" & server=$!
                until ss -ltn | grep -q :47592; do kill -0 $server || exit; sleep 0.05; done
                fi_pingpong "$@" 127.0.0.1 && wait $server"#;
            for mode in ["msg", "tagged"] {
                let mut pair = isolated("sh");
                pair.args([
                    "-c", script, "sh", "-p", "weft", "-e", "rdm", "-c", "-I", "10", "-m", mode,
                ]);
                let table = self.run(&mut pair, transport)?;
                ensure!(table.lines().any(|row| row.starts_with("1m ")), "{table}");
            }
            Ok("untagged and tagged, with data checks".into())
        })
    }

    fn job<'a>(&'a self, library: &'a Library, transport: &'a str, ranks: usize) -> Job<'a> {
        Job { library, provider: &self.provider, transport, ranks }
    }

    fn programs(&self, library: &Library) -> Result<()> {
        let program = library.compile(&self.scratch)?;
        for &ranks in &self.args.ranks {
            self.each_transport(&format!("{}, {ranks} ranks", library.name), |transport| {
                let job = self.job(library, transport, ranks);
                let outcome = job.run(job.command(&program).args(PROGRAMS))?;
                outcome.show(&["messages_sent", "rendezvous_sends", "remote_operations"])
            })?;
        }
        self.each_transport(&format!("{}, threads", library.name), |transport| {
            let job = self.job(library, transport, 2);
            job.run(job.command(&program).arg("threads"))?.show(&["messages_sent"])
        })
    }

    fn promises(&self) -> Result<()> {
        for library in [Library::mpich()?, Library::openmpi()?] {
            let program = library.compile(&self.scratch)?;
            self.each_transport(&format!("{}, flood and remap", library.name), |transport| {
                let job = self.job(&library, transport, 2);
                let outcome = job.run(job.command(&program).args(["flood", "remap"]))?;
                let growth = outcome.output.lines().find(|line| line.contains("grew"));
                Ok(format!(
                    "{}, {}",
                    growth.unwrap_or_default(),
                    outcome.show(&["envelopes_offered"])?
                ))
            })?;
            step(&format!("{}, 4 ranks, reset connections", library.name), || {
                let job = self.job(&library, "tcp", 4);
                let outcome = job.run(job.command(&program).arg("resets").env("RESET", RESET))?;
                outcome.show(&["reconnects"])
            })?;
        }
        Ok(())
    }

    fn hpcc(&self) -> Result<()> {
        install::apt(&["hpcc", "openmpi-bin"])?;
        let (library, report) = (Library::debian(), self.scratch.join("hpccoutf.txt"));
        // Without an input file it runs HPL at a size of its own choosing.
        fs::copy("/usr/share/doc/hpcc/examples/_hpccinf.txt", self.scratch.join("hpccinf.txt"))?;
        self.each_transport("hpcc, 4 ranks", |transport| {
            fs::write(&report, "")?;
            let job = self.job(&library, transport, 4);
            let outcome = job.run(job.command(Path::new("hpcc")).current_dir(&self.scratch))?;
            let report = fs::read_to_string(&report)?;
            let right = ["Success=1", "MPIRandomAccess_Errors=0", "MPIRandomAccess_LCG_Errors=0"];
            let verified = right.iter().all(|wanted| report.lines().any(|line| line == *wanted));
            ensure!(verified && !report.contains("FAILED"), "its verification failed\n{report}");
            Ok(format!("verified, {}", outcome.show(&["messages_sent"])?))
        })
    }

    fn verbs(&self) -> Result<()> {
        let library = Library::mpich()?;
        let program = library.compile(&self.scratch)?;
        step("MPICH, 2 ranks over verbs", || {
            let job = self.job(&library, "verbs", 2);
            let outcome = job.run(job.in_guest(&program).args(PROGRAMS))?;
            outcome.show(&["messages_sent", "remote_operations", "work_requests"])
        })
    }
}
