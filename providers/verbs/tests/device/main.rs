//! What is particular to verbs, on real libibverbs. `cargo xtask verbs provider` runs these one at
//! a time in the Soft-RoCE guest. The conformance suites check the rest.

mod cost;
mod faults;
#[cfg(any(feature = "verbs", feature = "verbs-linked"))]
mod malformed;
mod resources;
mod rig;
mod traffic;
