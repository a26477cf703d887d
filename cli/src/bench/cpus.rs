//! Which CPU each rank runs on.

use anyhow::{Result, bail};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// The CPUs that ranks take in turn.
#[derive(Clone)]
pub struct Cpus {
    chosen: Vec<usize>,
    allowed: CpuSet,
}

impl Cpus {
    /// The `wanted` CPUs, or all that this process may use.
    pub fn new(wanted: &[usize]) -> Result<Self> {
        let allowed = sched_getaffinity(None)?;
        let all: Vec<_> = (0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu)).collect();
        if let Some(cpu) = wanted.iter().find(|cpu| !all.contains(cpu)) {
            bail!("--cpus names {cpu}, but this process may use only {all:?}");
        }
        Ok(Self { chosen: if wanted.is_empty() { all } else { wanted.to_vec() }, allowed })
    }

    /// Pins the calling thread alone, so the library's own threads stay free to move.
    pub fn pin(&self, rank: usize) -> Result<()> {
        let mut one = CpuSet::new();
        one.set(self.of(rank));
        Ok(sched_setaffinity(None, &one)?)
    }

    /// Frees the calling thread, and so the threads and processes that it starts.
    pub fn unpin(&self) -> Result<()> {
        Ok(sched_setaffinity(None, &self.allowed)?)
    }

    /// Whether another of the first `ranks` runs on the same CPU as `rank`.
    pub fn is_shared(&self, rank: usize, ranks: usize) -> bool {
        (0..ranks).any(|other| other != rank && self.of(other) == self.of(rank))
    }

    /// The value of `--cpus` that gives a child the same choice.
    pub fn argument(&self) -> String {
        self.chosen.iter().map(usize::to_string).collect::<Vec<_>>().join(",")
    }

    fn of(&self, rank: usize) -> usize {
        self.chosen[rank % self.chosen.len()]
    }
}
