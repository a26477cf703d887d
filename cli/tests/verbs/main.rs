//! The library and the command over verbs. `cargo xtask verbs library` runs these one at a time in
//! the Soft-RoCE guest, whose network and devices they break.

mod benchmarks;
mod faults;
mod guest;
mod routes;
mod zero_copy;
