//! Runs cases. The `runner` starts one process a case, whose `context` may start peers.

mod context;
mod runner;
mod subject;

use std::{env, panic::Location, process::ExitCode, time::Duration};

pub(crate) use context::Context;
pub use runner::Summary;
pub use subject::Subject;
use weft_core::Error;

/// Why a case did not pass. A panic is a failure too.
pub(crate) enum Stop {
    Skip(String),
    Fail(String),
}

impl From<Error> for Stop {
    #[track_caller]
    fn from(error: Error) -> Self {
        Self::Fail(format!("{}: {error:?}", Location::caller()))
    }
}

pub(crate) type Outcome<T = ()> = Result<T, Stop>;

pub(crate) fn skip<T>(reason: impl Into<String>) -> Outcome<T> {
    Err(Stop::Skip(reason.into()))
}

pub(crate) struct Case {
    path: &'static str,
    run: fn(&Context) -> Outcome,
}

impl Case {
    pub(crate) const fn new(path: &'static str, run: fn(&Context) -> Outcome) -> Self {
        Self { path, run }
    }

    /// Its path without the crate: `suite::topic::behaviour`.
    fn name(&self) -> &'static str {
        self.path.split_once("::").map_or(self.path, |(_, name)| name)
    }

    fn all() -> impl Iterator<Item = &'static Self> {
        crate::contract::TOPICS.iter().copied().flatten()
    }
}

/// Lists functions as their module's `CASES`.
macro_rules! cases {
    ($($name:ident),* $(,)?) => {
        pub(super) const CASES: &[$crate::harness::Case] =
            &[$($crate::harness::Case::new(concat!(module_path!(), "::", stringify!($name)), $name)),*];
    };
}
pub(crate) use cases;

/// Which cases run, and how far.
#[derive(Clone, Debug)]
pub struct Options {
    /// Only cases whose `provider::suite::topic::behaviour` contains one of these. Empty means all.
    pub filters: Vec<String>,
    /// Bulk cases run to their full counts, however long that takes.
    pub full: bool,
    /// Otherwise each bulk case stops after about this long, and says what count it reached.
    pub budget: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self { filters: Vec::new(), full: false, budget: Duration::from_millis(600) }
    }
}

/// The body of [`suites!`](crate::suites).
#[doc(hidden)]
pub fn test_main(subjects: Vec<Subject>) -> ExitCode {
    context::become_child(|| Ok(subjects.clone()));
    let (flags, filters): (Vec<_>, _) = env::args().skip(1).partition(|arg| arg.starts_with('-'));
    let has = |flag| flags.iter().any(|given| given == flag);
    let options = Options { filters, full: has("--full"), budget: Duration::from_millis(150) };
    if has("--list") {
        runner::select(&subjects, &options).for_each(|job| println!("{}: test", job.name));
    } else if runner::run(&subjects, &options).failed > 0 {
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
