//! The provider contract: what the core traits' documentation says, checked on a bare provider.
//!
//! Both ends of a connection live in one thread, so a call that waits for its peer hangs its case.

mod connections;
mod domain;
mod gather;
mod lanes;
mod packets;
mod remote;
mod rig;
mod waiting;

use crate::harness::Case;

pub(crate) const TOPICS: &[&[Case]] = &[
    domain::CASES,
    connections::CASES,
    packets::CASES,
    waiting::CASES,
    gather::CASES,
    remote::CASES,
    lanes::CASES,
];
