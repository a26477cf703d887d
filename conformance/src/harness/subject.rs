use std::sync::Arc;

use weft_core::{Provider, Settings};

/// A provider to run the suites on.
#[derive(Clone)]
pub struct Subject {
    pub(crate) provider: Arc<dyn Provider>,
    pub(crate) settings: Settings,
}

impl Subject {
    /// `provider` with its default settings.
    pub fn new(provider: impl Provider) -> Self {
        Self { provider: Arc::new(provider), settings: Settings::default() }
    }
}
