//! What a provider must do, and what Weft promises, as cases that run on any provider.
//!
//! `contract/` checks a provider against the core traits. `harness/` runs each case in a process of
//! its own under a watchdog, and [`suites!`] is its `main`. [`fault`] makes any provider misbehave.

mod contract;
pub mod fault;
mod harness;
mod pattern;
mod system;

pub use harness::{Options, Subject, Summary, test_main};

/// Defines a `main` that runs both suites on each of the given providers or [`Subject`]s.
///
/// Put it in a test with `harness = false`. Arguments select cases by name, `--list` lists them, and
/// `--full` runs the bulk cases to their full counts.
#[macro_export]
macro_rules! suites {
    ($($subject:expr),+ $(,)?) => {
        fn main() -> ::std::process::ExitCode {
            $crate::test_main(::std::vec![$($crate::Subject::from($subject)),+])
        }
    };
}
