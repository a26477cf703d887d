//! Futures, streams and byte streams. Without the `tokio` feature, tokio is just another executor.

mod byte_streams;
mod crowds;
mod dropping;
mod processes;
mod sharing;
mod support;
