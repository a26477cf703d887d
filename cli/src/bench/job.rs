//! The tests, and what a leader tells its followers to run.

use std::{fmt, time::Duration};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::{
    matching, messages, overlap, peers, pinning, pipe, remote, row::Row, scale, session::Session,
};
use crate::units;

const K: usize = 1 << 10;
const M: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Test {
    /// The mean one-way time of a ping-pong
    Latency,
    /// Messages a second in one direction, 32 at a time
    Stream,
    /// Messages a second in both directions together
    Both,
    /// A stream in which each message arrives before its receive
    Unexpected,
    /// The time of a message among 16 to 65,536 posted receives or unmatched messages
    Matching,
    /// Latency with and without --peers (256) idle peers
    IdlePeers,
    /// The share of a core that waiting takes
    Idle,
    /// Messages a second from --peers (4) processes to one
    ManyToOne,
    /// The time in which --peers (8) processes each pass a message to the next
    Ring,
    /// The time to open an endpoint and hear from a first peer
    Open,
    /// The bytes of receive buffers that an endpoint holds with --peers (16) peers
    Peers,
    /// The time of a remote read
    Read,
    /// The one-way time of a ping-pong of remote writes
    Write,
    /// The time of a remote fetch-and-add
    Atomic,
    /// Reading 4,096 scattered blocks, beside one contiguous read
    Batch,
    /// Latency and stream on a channel
    Channel,
    /// The share of a transfer that is hidden behind computation
    Overlap,
    /// The mean bytes that the kernel has pinned, over phases that each send their own buffer
    Pinning,
    /// Time and memory per unit with --peers (100) peers, many operations or a large message, and at ten times each
    Scale,
    /// The throughput of `weft cat`
    Cat,
}

pub enum Sizes {
    /// These, unless others are asked for.
    Any(&'static [usize]),
    Fixed(usize),
}

impl Test {
    pub fn sizes(self) -> Sizes {
        match self {
            Self::Latency | Self::Stream => Sizes::Any(&[8, 256, 4 * K, 64 * K, M, 16 * M]),
            Self::Both | Self::Unexpected | Self::Read | Self::Write | Self::Channel => {
                Sizes::Any(&[8, 4 * K, M])
            }
            Self::IdlePeers | Self::ManyToOne | Self::Ring => Sizes::Any(&[8]),
            Self::Batch => Sizes::Any(&[64 * K]),
            Self::Pinning => Sizes::Any(&[2 * M]),
            Self::Scale => Sizes::Any(&[16 * M]),
            Self::Overlap => Sizes::Any(&[64 * K, M, 16 * M]),
            Self::Matching | Self::Atomic => Sizes::Fixed(8),
            Self::Idle | Self::Open | Self::Peers | Self::Cat => Sizes::Fixed(0),
        }
    }
}

impl fmt::Display for Test {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Place {
    /// Ordinary memory
    Heap,
    /// Buffers from the fabric's allocator
    Fabric,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Api {
    /// Blocking up to 4 KiB, where a message is one copy, and polled above, to keep several in flight
    Auto,
    /// Posted operations and `poll`
    Polled,
    /// Calls that borrow and wait (latency, stream, idle-peers, read, write and atomic)
    Blocking,
}

/// Up to here a message is handed over at once, with no completion.
pub const IMMEDIATE: usize = 4 << 10;

#[derive(Clone, Copy, clap::Args, Serialize, Deserialize)]
pub struct Options {
    /// Where the payloads live
    #[arg(long, value_enum, ignore_case = true, default_value = "heap")]
    pub memory: Place,
    /// Write each message before sending it, and read each one that arrives
    #[arg(long)]
    pub touch: bool,
    /// The calls to use
    #[arg(long, value_enum, ignore_case = true, default_value = "auto")]
    pub api: Api,
    /// How many peers, for the tests that have more than one
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    pub peers: Option<u16>,
    /// About how long each measurement takes
    #[arg(long, default_value = "200ms", value_parser = humantime::parse_duration)]
    pub time: Duration,
}

/// One test at one size.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Job {
    pub test: Test,
    pub size: usize,
    pub options: Options,
}

impl Job {
    /// Refuses options that the test would have to ignore.
    pub fn new(test: Test, size: usize, mut options: Options) -> Result<Self> {
        use Test::*;
        let blocks = matches!(test, Latency | Stream | IdlePeers | Read | Write | Atomic);
        if options.api == Api::Auto {
            options.api = if blocks && size <= IMMEDIATE { Api::Blocking } else { Api::Polled };
        }
        let job = Self { test, size, options };
        ensure!(blocks || options.api == Api::Polled, "{test} has no blocking form; drop --api");
        let touches = matches!(
            test,
            Latency | Stream | Both | Unexpected | IdlePeers | ManyToOne | Ring | Channel
        );
        ensure!(touches || !options.touch, "{test} cannot touch its payload; drop --touch");
        ensure!(
            size > 0 || !matches!(test, Write | Batch | Scale),
            "{test} needs a size of 1 or more"
        );
        ensure!(test != Ring || job.peers() > 1, "a ring needs --peers 2 or more");
        ensure!(job.processes() <= 256, "{test} starts a process a peer, and 256 at the most");
        Ok(job)
    }

    pub fn peers(&self) -> usize {
        self.options.peers.map(usize::from).unwrap_or(match self.test {
            Test::IdlePeers => 256,
            Test::ManyToOne => 4,
            Test::Ring => 8,
            Test::Scale => 100,
            _ => 16,
        })
    }

    /// How many take part, with the leader.
    pub fn processes(&self) -> usize {
        match self.test {
            Test::IdlePeers => 3,
            Test::ManyToOne => self.peers() + 1,
            Test::Ring => self.peers(),
            _ => 2,
        }
    }

    /// Plays this rank's part. Only the leader's rows mean anything.
    pub fn run(&self, session: &mut Session) -> Result<Vec<Row>> {
        let test = match self.test {
            Test::Latency => messages::latency,
            Test::Stream | Test::Unexpected => messages::stream,
            Test::Both => messages::both,
            Test::ManyToOne => messages::many_to_one,
            Test::Ring => messages::ring,
            Test::Channel => messages::channel,
            Test::Matching => matching::run,
            Test::IdlePeers => peers::idle_peers,
            Test::Idle => peers::idle,
            Test::Open => peers::open,
            Test::Peers => peers::memory,
            Test::Read => remote::read,
            Test::Write => remote::write,
            Test::Atomic => remote::atomic,
            Test::Batch => remote::batch,
            Test::Overlap => overlap::run,
            Test::Pinning => pinning::run,
            Test::Scale => scale::run,
            Test::Cat => pipe::run,
        };
        test(session, self)
    }
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {}", self.test, units::size(self.size))
    }
}
