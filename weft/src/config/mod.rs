//! Settings from code, a TOML file and the environment.
//!
//! [`source`] collects them as text, [`table`] says which exist, [`value`] reads the text, and
//! [`checked`] decides which one applies. [`resolve`] then opens providers, and [`report`] shows it all.

mod checked;
mod report;
mod resolve;
mod source;
mod table;
#[cfg(test)]
mod tests;
mod value;

use std::{env, ffi::OsString, fmt, path::Path, sync::Arc};

use weft_core::{Error, ErrorKind, Provider, Result};
use weft_protocol::Policies;

pub use report::{ProviderReport, Report, SettingReport};
pub use resolve::Selected;
use source::{Entry, Source};

type Tune = Arc<dyn Fn(&mut Policies) + Send + Sync>;

/// What a fabric opens with. `docs/configuration.md` lists the settings.
///
/// A later source overrides an earlier one. Within one source, a policy for one provider overrides
/// the same policy for all.
///
/// ```
/// let config = weft::Config::new().set("provider", "loopback")?.set("budget", "16 MiB")?;
/// let config = config.tune("loopback", |policies| policies.eager_limit = 1024);
/// assert!(config.report()?.problem.is_none());
/// # Ok::<(), weft::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Config {
    /// The sources, from the weakest.
    layers: Vec<Vec<Entry>>,
    registered: Vec<Arc<dyn Provider>>,
    tunes: Vec<(String, Tune)>,
}

impl Config {
    /// The defaults, whatever the environment says.
    pub fn new() -> Self {
        Self::default()
    }

    /// The defaults, then the file that `FABRIC_CONFIG` names, then the `FABRIC_*` variables.
    pub fn from_env() -> Result<Self> {
        Self::from_variables(env::vars_os())
    }

    fn from_variables(variables: impl Iterator<Item = (OsString, OsString)>) -> Result<Self> {
        let (file, entries) = source::environment(variables)?;
        let config = match file {
            Some(path) => Self::new().load(path).map_err(|error| error.context("FABRIC_CONFIG"))?,
            None => Self::new(),
        };
        config.layer(entries)
    }

    /// Adds the settings of a TOML file.
    pub fn load(self, path: impl AsRef<Path>) -> Result<Self> {
        self.layer(source::file(path.as_ref())?)
    }

    /// Sets `key`, such as `budget`, `eager_limit` or `shm.eager_limit`. An empty value sets nothing.
    ///
    /// A key that starts with a provider's name is checked when the fabric opens, so that the
    /// provider can be [registered](Self::register) later.
    pub fn set(mut self, key: &str, value: &str) -> Result<Self> {
        let Some(entry) = Entry::new(key, value, Source::Code) else { return Ok(self) };
        let code = |layer: &mut Vec<Entry>| layer.iter().all(|old| old.source == Source::Code);
        let mut entries = self.layers.pop_if(code).unwrap_or_default();
        entries.retain(|old| old.spelling != entry.spelling);
        entries.push(entry);
        self.layer(entries)
    }

    /// Adds a provider from another crate, in place of any other with its name.
    #[must_use]
    pub fn register(mut self, provider: impl Provider) -> Self {
        self.registered.retain(|old| old.name() != provider.name());
        self.registered.push(Arc::new(provider));
        self
    }

    /// Lets `change` edit the policies of a provider, such as `shm`, `verbs` or `verbs:ud`, after
    /// every setting has been applied.
    #[must_use]
    pub fn tune(
        mut self,
        provider: &str,
        change: impl Fn(&mut Policies) + Send + Sync + 'static,
    ) -> Self {
        self.tunes.push((provider.trim().to_lowercase(), Arc::new(change)));
        self
    }

    fn layer(mut self, entries: Vec<Entry>) -> Result<Self> {
        checked::check_early(&entries)?;
        self.layers.push(entries);
        Ok(self)
    }
}

/// Shows the keys alone, because one value is a secret.
impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let keys: Vec<_> = self.layers.iter().flatten().map(|entry| &entry.key).collect();
        let registered: Vec<_> = self.registered.iter().map(|provider| provider.name()).collect();
        let mut config = f.debug_struct("Config");
        config.field("keys", &keys).field("registered", &registered).finish_non_exhaustive()
    }
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Invalid, message)
}
