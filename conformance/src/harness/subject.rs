use weft::{Config, Result};
use weft_core::Provider;

/// A provider to run the suites on, with a configuration that selects it alone.
#[derive(Clone)]
pub struct Subject {
    pub(super) name: String,
    pub(super) config: Config,
}

impl Subject {
    /// `provider`, with the settings of the environment.
    pub fn new(provider: impl Provider) -> Result<Self> {
        let name = provider.name().to_owned();
        Self::named(&name, Config::from_env()?.register(provider))
    }

    pub(super) fn named(name: &str, config: Config) -> Result<Self> {
        Ok(Self { name: name.into(), config: config.set("provider", name)? })
    }

    pub(super) fn selected(config: &Config) -> Result<Vec<Self>> {
        let selected = config.selected()?;
        selected.iter().map(|one| Self::named(one.provider.name(), config.clone())).collect()
    }
}
