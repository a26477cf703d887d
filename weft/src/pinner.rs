//! The helper thread of predictive registration (Li et al.).

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread::{self, JoinHandle},
    time::Instant,
};

use weft_core::Result;
use weft_protocol::{Prepared, Registrar, earliest};

use crate::service::spawn;

/// Unpins and pins memory for a fabric's predictive registrars, and sleeps whenever none has a plan.
pub(crate) struct Pinner {
    stopping: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Pinner {
    /// Starts the thread, unless no provider needs it.
    pub fn start(providers: &[Prepared]) -> Result<Option<Self>> {
        let registrars = providers.iter().filter_map(|provider| provider.registrar.clone());
        let registrars: Vec<_> = registrars.filter(|registrar| registrar.is_predictive()).collect();
        if registrars.is_empty() {
            return Ok(None);
        }
        let stopping = Arc::new(AtomicBool::new(false));
        let (tended, stop) = (registrars.clone(), stopping.clone());
        let thread = spawn("weft-pinner", move || run(&tended, &stop))?;
        for registrar in registrars {
            let thread = thread.thread().clone();
            registrar.set_waker(Box::new(move || thread.unpark()));
        }
        Ok(Some(Self { stopping, thread: Some(thread) }))
    }
}

fn run(registrars: &[Arc<Registrar>], stopping: &AtomicBool) {
    while !stopping.load(SeqCst) {
        match registrars.iter().map(|registrar| registrar.tend()).fold(None, earliest) {
            Some(due) => thread::park_timeout(due.saturating_duration_since(Instant::now())),
            None => thread::park(),
        }
    }
}

impl Drop for Pinner {
    fn drop(&mut self) {
        self.stopping.store(true, SeqCst);
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            // A panic there has been reported, and leaves the plain cache working.
            let _ = thread.join();
        }
    }
}
