//! `weft conform`: the conformance suites, on the providers that the settings select.

use std::process::ExitCode;

use anyhow::Result;
use weft::Config;
use weft_conformance::Options;

#[derive(clap::Args)]
pub struct Args {
    /// Run only the cases whose names hold one of these
    filters: Vec<String>,
    /// Run the bulk cases to their full counts, however long that takes
    #[arg(long)]
    full: bool,
}

/// A failed case is no error, so that the summary stays the last line.
pub fn run(Args { filters, full }: Args) -> Result<ExitCode> {
    let options = Options { filters, full, ..Options::default() };
    let summary = weft_conformance::run(&Config::from_env()?, &options)?;
    Ok(if summary.failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
