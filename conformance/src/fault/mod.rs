//! Makes any provider misbehave in the ways that the contract allows, from a seed and with no clock.
//!
//! The same seed and the same sequence of calls give the same faults.
//!
//! ```
//! use weft_conformance::fault::{Faults, Rates};
//! let faults = Faults::new(7);
//! faults.set(Rates { refusal: 0.2, delay: 0.2, ..Rates::default() });
//! // Register `faults.wrap(provider)`, run a workload, and then see that it met faults.
//! assert_eq!(faults.counts().refused, 0);
//! ```

mod domain;
mod endpoint;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use domain::Faulty;
use weft_core::{Error, ErrorKind, Provider, Result};

/// The chance of each fault, from 0 to 1, at each opportunity.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Rates {
    /// An arriving packet is lost. Only where the provider is not `RELIABLE`.
    pub loss: f64,
    /// An arriving packet comes again a few polls later. Only where it is not `RELIABLE`.
    pub duplication: f64,
    /// An arriving packet is held back for a few polls. Only where it is not `RELIABLE`.
    pub reordering: f64,
    /// A send or another operation finds no room.
    pub refusal: f64,
    /// A completion, with the notices behind it, is held back for a few polls.
    pub delay: f64,
    /// A step cuts its connection, as in [`Faults::cut_after`].
    pub cut: f64,
    /// A registration fails.
    pub register_failure: f64,
    /// A read or a write fails at once, and leaves its connection usable.
    pub transfer_failure: f64,
}

/// What has happened so far, to prove that a test met its faults.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Packets and pieces sent or received, and operations posted or completed.
    pub steps: u64,
    /// Packets lost, by chance or with a cut connection.
    pub lost: u64,
    /// Packets that came twice.
    pub duplicated: u64,
    /// Packets held back.
    pub reordered: u64,
    /// Operations that were told that there is no room.
    pub refused: u64,
    /// Completions held back.
    pub delayed: u64,
    /// Connections cut, by a step or an outage.
    pub cuts: u64,
    /// Offers, connects and registrations that an outage turned away.
    pub turned_away: u64,
    /// Registrations that failed by chance.
    pub failed_registrations: u64,
    /// Reads and writes that failed by chance.
    pub failed_transfers: u64,
}

/// Controls and counts the faults of every provider that it wraps. Clones share one state.
#[derive(Clone)]
pub struct Faults(Arc<Mutex<State>>);

struct State {
    random: fastrand::Rng,
    rates: Rates,
    counts: Counts,
    cut_at: Option<u64>,
    outage_at: Option<u64>,
    down: bool,
    /// How many outages have begun. Connections and regions from before the latest one are dead.
    outages: u64,
}

impl State {
    fn begin_outage(&mut self) {
        self.down = true;
        self.outages += 1;
    }
}

impl Faults {
    /// No faults yet.
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(State {
            random: fastrand::Rng::with_seed(seed),
            rates: Rates::default(),
            counts: Counts::default(),
            cut_at: None,
            outage_at: None,
            down: false,
            outages: 0,
        })))
    }

    /// `provider` with these faults, under the same name.
    pub fn wrap(&self, provider: impl Provider) -> Faulty {
        self.wrap_shared(Arc::new(provider))
    }

    /// As [`wrap`](Self::wrap), for a provider that is already shared.
    pub fn wrap_shared(&self, provider: Arc<dyn Provider>) -> Faulty {
        Faulty::new(provider, self.clone())
    }

    /// Replaces the chances of each fault.
    pub fn set(&self, rates: Rates) {
        self.state().rates = rates;
    }

    /// Lets `steps` more steps pass, and cuts the connection of the next.
    ///
    /// Whatever is on its way to this end is lost. So is what this end sends during the few polls
    /// before it reports the failure. The provider must be [`breakable`](Faulty::breakable).
    pub fn cut_after(&self, steps: u64) {
        let mut state = self.state();
        state.cut_at = Some(state.counts.steps + steps);
    }

    /// Takes the device away: connections are cut, regions die, and no new one of either can be made.
    /// An endpoint that is asleep notices at its next call.
    pub fn begin_outage(&self) {
        self.state().begin_outage();
    }

    /// Lets `steps` more steps pass, and begins an outage at the next.
    pub fn begin_outage_after(&self, steps: u64) {
        let mut state = self.state();
        state.outage_at = Some(state.counts.steps + steps);
    }

    /// Gives the device back.
    pub fn end_outage(&self) {
        self.state().down = false;
    }

    /// What has happened so far.
    pub fn counts(&self) -> Counts {
        self.state().counts
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Decides on a fault, and counts it if it happens.
    fn roll(&self, rate: fn(&Rates) -> f64, count: fn(&mut Counts) -> &mut u64) -> bool {
        let mut state = self.state();
        let rate = rate(&state.rates);
        let happens = rate > 0.0 && state.random.f64() < rate;
        *count(&mut state.counts) += u64::from(happens);
        happens
    }

    /// Counts a step. True if it cuts its connection.
    fn step(&self) -> bool {
        let mut state = self.state();
        let (now, rate) = (state.counts.steps, state.rates.cut);
        state.counts.steps += 1;
        if state.outage_at.take_if(|at| *at <= now).is_some() {
            state.begin_outage();
            return true;
        }
        state.cut_at.take_if(|at| *at <= now).is_some() || rate > 0.0 && state.random.f64() < rate
    }

    fn a_few_polls(&self) -> u64 {
        self.state().random.u64(1..=4)
    }

    /// The number of outages so far, unless one is going on.
    fn admit(&self) -> Result<u64> {
        let mut state = self.state();
        state.counts.turned_away += u64::from(state.down);
        if state.down { Err(injected("the device is down")) } else { Ok(state.outages) }
    }
}

fn injected(what: &str) -> Error {
    Error::new(ErrorKind::Io, format!("{what} (an injected fault)"))
}
