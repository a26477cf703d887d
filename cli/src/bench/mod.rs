//! `weft bench`: measurements through the public API.
//!
//! A leader sends each [`job`] to its followers, and all of them then run the same function with
//! their own rank, in a [`session`]. A [`partner`] is a follower that the leader starts itself.
//! The tests are in [`messages`], [`matching`], [`peers`], [`remote`], [`overlap`], [`pinning`], [`scale`]
//! and [`pipe`]. Most move their [`payload`] with [`traffic`], and each returns [`row`]s.

mod cpus;
mod job;
mod matching;
mod messages;
mod overlap;
mod partner;
mod payload;
mod peers;
mod pinning;
mod pipe;
mod remote;
mod row;
mod scale;
mod session;
mod traffic;

use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use weft::{Fabric, Name};

use crate::{meet, units};
use cpus::Cpus;
use job::{Job, Options, Test};
use partner::Partner;
use row::Printer;
use session::Session;

#[derive(clap::Args)]
pub struct Args {
    /// The tests to run [default: latency stream]
    #[arg(value_enum, ignore_case = true, value_delimiter = ',', value_name = "TEST")]
    tests: Vec<Test>,
    /// Message sizes, such as 8,4K,1M [default: a few for each test]
    #[arg(long, value_delimiter = ',', value_parser = units::parse_size)]
    sizes: Vec<usize>,
    #[command(flatten)]
    options: Options,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    /// Serve one run of `weft bench --connect NAME`, which chooses the tests
    #[arg(long, value_name = "NAME", conflicts_with = "connect")]
    listen: Option<Name>,
    /// Measure against `weft bench --listen NAME`. NAME is host:port or a socket path
    #[arg(long, value_name = "NAME")]
    connect: Option<Name>,
    /// The CPUs to pin to: the measuring side takes the first and its peer the next [default: those allowed]
    #[arg(long, value_delimiter = ',')]
    cpus: Vec<usize>,
    /// Print our address and serve the leader that started us, with this rank.
    #[arg(long, hide = true)]
    rank: Option<usize>,
}

pub fn run(args: &Args) -> Result<()> {
    let jobs = jobs(args)?;
    // Hundreds of peers need more descriptors than the usual soft limit.
    let most = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
    let mut session = Session::open(Fabric::new()?, Cpus::new(&args.cpus)?)?;
    if let Some(rank) = args.rank {
        return partner::serve_parent(session, rank);
    }
    if let Some(name) = &args.listen {
        let leader = meet::accept(&mut session.endpoint, name)?;
        return session.follow(leader, 1);
    }
    let partner = match &args.connect {
        Some(name) => Partner::remote(meet::connect(&mut session.endpoint, name)?),
        None => Partner::start(&mut session, 1)?,
    };
    let provider = session.endpoint.peer(partner.peer)?.provider.unwrap_or_default();
    let mut printer = Printer::new(args.json, provider, jobs.len());
    for job in jobs {
        printer.starting(&job);
        let helpers = (2..job.processes()).map(|rank| Partner::start(&mut session, rank));
        let helpers = helpers.collect::<Result<Vec<_>>>()?;
        let followers = [&partner].into_iter().chain(&helpers).map(|one| one.peer).collect();
        for row in session.lead(&job, followers).with_context(|| job.to_string())? {
            printer.print(&job, &row)?;
        }
        helpers.into_iter().try_for_each(|helper| helper.dismiss(&mut session))?;
    }
    partner.dismiss(&mut session)
}

fn jobs(args: &Args) -> Result<Vec<Job>> {
    let tests = if args.tests.is_empty() { &[Test::Latency, Test::Stream] } else { &*args.tests };
    let mut jobs = Vec::new();
    for &test in tests {
        let sizes = match test.sizes() {
            job::Sizes::Any(_) if !args.sizes.is_empty() => &*args.sizes,
            job::Sizes::Any(sizes) => sizes,
            job::Sizes::Fixed(size) => &[size],
        };
        for &size in sizes {
            jobs.push(Job::new(test, size, args.options)?);
        }
    }
    Ok(jobs)
}
