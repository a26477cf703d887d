//! `cargo xtask scoreboard`: Weft beside UCX, libfabric and the host's limits.
//!
//! A [`row`] names its contestants, which run on a [`rig`]: [`weft`], [`ucx`], [`mpi`] and [`limits`].
//! Each round runs every contestant of a row back to back. The [`results`] are saved, and shown as a
//! [`table`] and a [`plot`]. To add rows, write a file like [`native`] and name it in [`all_rows`].

mod asynchronous;
mod limits;
mod mpi;
mod native;
mod ofi;
mod plot;
mod results;
mod rig;
mod row;
mod table;
mod ucx;
mod weft;

use std::{
    fs,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};

use crate::cargo;
use results::Results;
use rig::Rig;
use row::{Figure, Row};

const BEGIN: &str = "<!-- scoreboard -->";
const END: &str = "<!-- /scoreboard -->";

#[derive(clap::Args)]
pub struct Args {
    /// Run the rows whose names hold one of these, such as `shm/latency` or `tcp/`. A final `$` ends the name
    rows: Vec<String>,
    /// Interleaved rounds. With 0, show the saved results
    #[arg(long, default_value_t = 5)]
    rounds: usize,
    /// Measure these sizes, in bytes, in each row that has several
    #[arg(long, value_delimiter = ',')]
    sizes: Vec<usize>,
    /// Milliseconds for each measurement
    #[arg(long, default_value_t = 40)]
    millis: u64,
    /// Chooses the odd sizes
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// The cargo profile to build Weft with
    #[arg(long, default_value = "release")]
    profile: String,
    /// Print the rows' names
    #[arg(long)]
    list: bool,
    /// Rewrite the table and the plot in docs/ from all saved results
    #[arg(long)]
    write_docs: bool,
}

fn all_rows(rig: &Rig) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    rows.extend(native::rows(rig)?);
    rows.extend(asynchronous::rows());
    rows.extend(ofi::rows());
    Ok(rows)
}

pub fn run(args: Args) -> Result<()> {
    let rig = Rig::new(&args.profile, Duration::from_millis(args.millis), args.seed)?;
    let rows = all_rows(&rig)?;
    let named = |row: &Row, filter: &str| format!("{}$", row.name).contains(filter);
    for filter in &args.rows {
        ensure!(rows.iter().any(|row| named(row, filter)), "no row has {filter:?}; see --list");
    }
    let wanted = |row: &&Row| args.rows.is_empty() || args.rows.iter().any(|one| named(row, one));
    let chosen: Vec<_> = rows.iter().filter(wanted).collect();
    if args.list {
        chosen.iter().for_each(|row| println!("{}", row.name));
        return Ok(());
    }
    let file = rig.directory.join(format!("{}.json", args.profile));
    let mut saved = Results::load(&file)?;
    let failures = measure(&rig, &chosen, &args, |fresh| {
        saved.replace(fresh, args.sizes.is_empty());
        saved.save(&file)
    })?;
    println!("{}", table::render(&chosen, &saved));
    println!("The raw figures are in {}.", file.display());
    if args.write_docs {
        write_docs(&rows.iter().collect::<Vec<_>>(), &saved)?;
    }
    ensure!(failures == 0, "{failures} runs failed, as shown above");
    Ok(())
}

/// Hands the results so far to `keep` after each row, and returns how many runs failed. Neither a
/// failure nor an interruption costs the other figures.
fn measure(
    rig: &Rig,
    rows: &[&Row],
    args: &Args,
    mut keep: impl FnMut(&Results) -> Result<()>,
) -> Result<usize> {
    let (mut results, mut failures, start) = (Results::default(), 0, Instant::now());
    for round in 0..args.rounds {
        for row in rows {
            let (seconds, rounds) = (start.elapsed().as_secs(), args.rounds);
            eprintln!("[{seconds:>3} s] round {} of {rounds}: {}", round + 1, row.name);
            let sizes = if args.sizes.is_empty() || row.sizes.len() == 1 {
                &row.sizes
            } else {
                &args.sizes
            };
            // The cores can move at any time, so a few sizes at once keep the contestants close.
            for sizes in sizes.chunks(sizes.len().div_ceil(sizes.len().div_ceil(4))) {
                let mut lines = vec![limits::cache_line(rig)?];
                let mut figures: Vec<Figure> = Vec::new();
                let count = row.contestants.len();
                for turn in 0..count {
                    match row.contestants[(round + turn) % count](rig, sizes) {
                        Ok(more) => figures.extend(more),
                        Err(error) => {
                            eprintln!("{}: {error:#}", row.name);
                            failures += 1;
                        }
                    }
                    lines.push(limits::cache_line(rig)?);
                }
                results.add(&row.name, &figures, &lines);
            }
            keep(&results)?;
        }
    }
    Ok(failures)
}

fn write_docs(rows: &[&Row], results: &Results) -> Result<()> {
    let page = cargo::root().join("docs/performance.md");
    let text = fs::read_to_string(&page).with_context(|| format!("reading {}", page.display()))?;
    let parts =
        text.split_once(BEGIN).and_then(|(head, rest)| Some((head, rest.split_once(END)?.1)));
    let (head, tail) =
        parts.with_context(|| format!("{} needs {BEGIN} and {END}", page.display()))?;
    fs::write(&page, format!("{head}{BEGIN}\n\n{}\n{END}{tail}", table::render(rows, results)))?;
    Ok(fs::write(page.with_extension("svg"), plot::render(results))?)
}
