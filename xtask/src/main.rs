//! Weft's development tasks, run as `cargo xtask TASK`.
//!
//! Each task is a module with its `Args` and a `run`. They share [`process`] (commands with a time
//! limit), [`install`] (Debian and conda-forge packages) and [`cargo`] (building the workspace).
//! Nothing here depends on Weft, so that a task starts quickly.

mod cargo;
mod fuzz;
mod install;
mod mpi;
mod net;
mod ofi;
mod process;
mod release;
mod scoreboard;
mod simulate;
mod verbs;

use clap::Parser;

/// Weft's development tasks. Each installs what it needs.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Fuzz every decoder of a peer's bytes.
    Fuzz(fuzz::Args),
    /// Run libfabric programs and MPI jobs on the libfabric provider.
    Mpi(mpi::Args),
    /// Build the libfabric provider, `target/release/libweft-fi.so`.
    Ofi(ofi::Args),
    /// Test routes and faults between network namespaces, and a job under `mpiexec`.
    Net(net::Args),
    /// Install and use Weft from outside the checkout, as a new user would.
    Release(release::Args),
    /// Measure Weft beside UCX, libfabric and the limits of this host.
    Scoreboard(scoreboard::Args),
    /// Run the protocol against a model, with seeded faults and virtual time.
    Simulate(simulate::Args),
    /// Test the verbs provider, and the library over it, in a Soft-RoCE guest.
    Verbs(verbs::Args),
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Fuzz(args) => fuzz::run(args),
        Task::Mpi(args) => mpi::run(args),
        Task::Ofi(args) => ofi::run(args),
        Task::Net(args) => net::run(args),
        Task::Release(args) => release::run(args),
        Task::Scoreboard(args) => scoreboard::run(args),
        Task::Simulate(args) => simulate::run(args),
        Task::Verbs(args) => verbs::run(args),
    }
}
