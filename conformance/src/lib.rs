//! What a provider must do, and what Weft promises, as cases that run on any provider.
//!
//! `contract/` checks a provider against the core traits, and `promises/` checks Weft on top of it
//! through the public API. `harness/` runs each case in a process of its own under a watchdog, from
//! [`suites!`] in a test or from [`run`] in a program. [`fault`] makes any provider misbehave.

mod contract;
pub mod fault;
mod harness;
mod pattern;
mod promises;
mod system;

pub use harness::{Options, Summary, become_child, run};
#[doc(hidden)]
pub use harness::{Subject, test_main};

/// Defines a `main` that runs both suites on each of the given providers. After them, `; LIST` adds
/// every provider of a list.
///
/// Put it in a test with `harness = false`. Arguments select cases by name, `--list` lists them,
/// `--full` runs the bulk cases to their full counts, and `--watchdog=SECONDS` limits each case.
///
/// ```no_run
/// weft_conformance::suites!(weft_loopback::Loopback::new());
/// ```
#[macro_export]
macro_rules! suites {
    ($($provider:expr),* $(,)? $(; $list:expr)?) => {
        fn main() -> ::std::process::ExitCode {
            let subjects = [$($crate::Subject::new($provider)),*].into_iter();
            $(let subjects = subjects.chain($list.into_iter().map($crate::Subject::new));)?
            $crate::test_main(subjects)
        }
    };
}
