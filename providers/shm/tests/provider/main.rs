//! The provider through the core traits, beyond what the conformance suite asks of any provider.

mod memory;
mod processes;
mod rings;
mod sleeping;
mod support;
