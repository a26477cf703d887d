//! The `weft` command. Each subcommand is a module with its `Args` and a `run`, and uses only the
//! library's public API. [`meet`] finds a peer by name for both [`cat`] and [`mod@bench`].

mod bench;
mod cat;
mod conform;
mod info;
mod meet;
mod units;

use std::process::ExitCode;

use clap::Parser;

/// Messages and remote memory over shared memory, RDMA and TCP.
///
/// FABRIC_PROVIDER chooses the transport. `weft info` lists the other settings.
#[derive(Parser)]
#[command(name = "weft", version)]
enum Command {
    /// Show the providers and the effective settings
    Info(info::Args),
    /// Run the conformance suites on the selected providers
    Conform(conform::Args),
    /// Measure latency, throughput and more, against a second process
    Bench(bench::Args),
    /// Carry a byte stream from one process to another
    Cat(cat::Args),
}

fn main() -> ExitCode {
    weft_conformance::become_child(weft::Config::from_env);
    let done = |()| ExitCode::SUCCESS;
    let outcome = match Command::parse() {
        Command::Info(args) => info::run(&args).map(done),
        Command::Conform(args) => conform::run(args),
        Command::Bench(args) => bench::run(&args).map(done),
        Command::Cat(args) => cat::run(&args).map(done),
    };
    match outcome {
        Ok(code) => code,
        Err(error) => {
            eprintln!("weft: {error:#}");
            ExitCode::FAILURE
        }
    }
}
