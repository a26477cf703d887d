//! What Weft promises, checked through its public API on one provider.
//!
//! | Promise | Topics |
//! |---|---|
//! | 1. Sound | `sound`, `registration` |
//! | 2. Once and in order | `messages`, `sizes`, `cancel`, `recovery` |
//! | 3. No hang | `death`, `waiting` |
//! | 4. Bounded | `bounded`, `matching`, `scale` |
//! | 5. Nothing stranded | `stranded` |
//! | 6. A good guest | `guest` |
//! | 7. Closed to strangers | `strangers` |
//! | 8. Errors name the cause and the cure | `errors` |
//!
//! `peers`, `remote` and `channels` cover the rest of the API, and `side` is what the cases share.

mod bounded;
mod cancel;
mod channels;
mod death;
mod errors;
mod guest;
mod matching;
mod messages;
mod peers;
mod recovery;
mod registration;
mod remote;
mod scale;
mod side;
mod sizes;
mod sound;
mod stranded;
mod strangers;
mod waiting;

use crate::harness::Case;

pub(crate) const TOPICS: &[&[Case]] = &[
    death::CASES,
    messages::CASES,
    sizes::CASES,
    peers::CASES,
    sound::CASES,
    cancel::CASES,
    matching::CASES,
    bounded::CASES,
    stranded::CASES,
    waiting::CASES,
    guest::CASES,
    strangers::CASES,
    errors::CASES,
    remote::CASES,
    channels::CASES,
    registration::CASES,
    recovery::CASES,
    scale::CASES,
];
