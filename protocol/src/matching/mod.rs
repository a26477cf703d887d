//! MPI's matching rules, in constant time for any one kind of selector.
//!
//! Both queues first try their oldest entry, so traffic that arrives in the order of its receives
//! is never hashed. Only what is overtaken enters an [`index`].

mod fifo;
mod index;
mod posted;
mod unmatched;

pub(crate) use posted::{Match, Posted};
pub(crate) use unmatched::Unmatched;

#[cfg(test)]
mod tests;
