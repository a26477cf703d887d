use std::sync::Arc;

use weft_core::{Provider, Settings};

/// A provider to run the suites on.
#[derive(Clone)]
pub struct Subject {
    pub(crate) label: String,
    pub(crate) provider: Arc<dyn Provider>,
    pub(crate) settings: Settings,
}

impl Subject {
    /// A provider that the report calls `label`, to tell apart several of one name.
    pub fn labelled(label: impl Into<String>, provider: impl Provider) -> Self {
        Self { label: label.into(), provider: Arc::new(provider), settings: Settings::default() }
    }
}

impl<P: Provider> From<P> for Subject {
    fn from(provider: P) -> Self {
        Self::labelled(provider.name().to_owned(), provider)
    }
}
