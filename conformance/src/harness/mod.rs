//! Runs cases. The `runner` starts one process a case, whose `context` may start `peers`.

mod context;
mod peers;
mod runner;
mod subject;

use std::{env, panic::Location, process::ExitCode, time::Duration};

pub(crate) use context::Context;
pub(crate) use peers::Other;
pub use runner::Summary;
pub use subject::Subject;
use weft::{Config, Error, ErrorKind, Result};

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
        crate::contract::TOPICS.iter().chain(crate::promises::TOPICS).copied().flatten()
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
    /// Only cases whose `provider::suite::topic::behaviour` contains one of these, or starts with
    /// one that follows a `^`. Empty means all.
    pub filters: Vec<String>,
    /// Bulk cases run to their full counts, and deadlines get no slack for a busy machine.
    pub full: bool,
    /// Otherwise each bulk case stops after about this long, and says what count it reached.
    pub budget: Duration,
    /// A case that takes longer fails. A full run allows twenty times as long.
    pub watchdog: Duration,
}

impl Default for Options {
    fn default() -> Self {
        let (budget, watchdog) = (Duration::from_millis(500), Duration::from_secs(90));
        Self { filters: Vec::new(), full: false, budget, watchdog }
    }
}

/// Runs both suites on each provider that `config` selects. Prints a line for each case, and then
/// `N passed, N failed, N skipped`.
///
/// Cases run in copies of this program, so its `main` must start with [`become_child`].
///
/// ```no_run
/// weft_conformance::become_child(weft::Config::from_env);
/// let summary = weft_conformance::run(&weft::Config::from_env()?, &Default::default())?;
/// assert_eq!(summary.failed, 0);
/// # Ok::<(), weft::Error>(())
/// ```
pub fn run(config: &Config, options: &Options) -> Result<Summary> {
    let subjects = Subject::selected(config)?;
    if runner::select(&subjects, options).next().is_none() {
        let message = format!(
            "no case's name contains any of {:?}; names look like {}::promises::matching",
            options.filters, subjects[0].name
        );
        return Err(Error::new(ErrorKind::Invalid, message));
    }
    Ok(runner::run(&subjects, options))
}

/// Returns at once, unless [`run`] started this process: then it plays its part and exits.
/// `config` must give what `run` was given.
pub fn become_child(config: impl FnOnce() -> Result<Config>) {
    context::play_role(|name| Subject::named(name, config()?));
}

/// The body of [`suites!`](crate::suites).
#[doc(hidden)]
pub fn test_main(subjects: impl Iterator<Item = Result<Subject>>) -> ExitCode {
    let subjects: Vec<_> = subjects.map(|subject| subject.expect("valid settings")).collect();
    context::play_role(|name| {
        Ok(subjects.iter().find(|subject| subject.name == name).expect("the same program").clone())
    });
    let (flags, filters): (Vec<_>, _) = env::args().skip(1).partition(|arg| arg.starts_with('-'));
    let flag = |name| flags.iter().find_map(|given| given.strip_prefix(name));
    let mut options = Options { filters, full: flag("--full").is_some(), ..Options::default() };
    options.budget /= 5;
    if let Some(seconds) = flag("--watchdog=") {
        options.watchdog = Duration::from_secs(seconds.parse().expect("--watchdog=SECONDS"));
    }
    if flag("--ignored").is_some() {
        // No case is ignored.
    } else if flag("--list").is_some() {
        runner::select(&subjects, &options).for_each(|job| println!("{}: test", job.name));
    } else if runner::run(&subjects, &options).failed > 0 {
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
