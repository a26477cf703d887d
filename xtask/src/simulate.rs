//! The deterministic simulation, optimised, over many seeds.

use std::time::Duration;

use anyhow::Result;

use crate::{cargo, process};

#[derive(clap::Args)]
pub struct Args {
    /// How many seeds to run. A single one is told step by step.
    #[arg(long, default_value_t = 100_000)]
    seeds: u32,
    /// The first seed.
    #[arg(long, default_value_t = 0)]
    first: u32,
}

pub fn run(Args { seeds, first }: Args) -> Result<()> {
    let mut test = cargo::command();
    test.args("test --profile quick -p weft-conformance --test simulation".split(' '))
        .args(["every_seed", "--", "--nocapture"])
        .env("WEFT_SEEDS", seeds.to_string())
        .env("WEFT_FIRST_SEED", first.to_string());
    process::run(&mut test, cargo::LIMIT + Duration::from_millis(10) * seeds)
}
