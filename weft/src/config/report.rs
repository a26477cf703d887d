//! The providers and the effective settings, for people and for scripts.

use serde::Serialize;
use weft_core::{Info, Provider, Result, Setting};

use super::{
    Config,
    checked::{Checked, Given, own_keys},
    source::variable,
    table::{GENERAL, POLICIES},
    value,
};

/// What a [`Config`] comes to on this host.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// Every known provider, usable or not.
    pub providers: Vec<ProviderReport>,
    /// The providers that a fabric would use, in order of preference.
    pub selected: Vec<String>,
    /// Why no fabric would open, such as a named provider that is unusable.
    pub problem: Option<String>,
    /// The settings of the whole fabric.
    pub settings: Vec<SettingReport>,
}

/// One provider in a [`Report`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ProviderReport {
    /// Its name in `FABRIC_PROVIDER`.
    pub name: String,
    /// Whether it opens here.
    pub usable: bool,
    /// Why not, if it does not.
    pub reason: Option<String>,
    /// Its capabilities, limits and costs, if it opens.
    #[serde(flatten)]
    pub info: Option<Info>,
    /// Its policies, if it opens, and its own settings.
    pub settings: Vec<SettingReport>,
}

/// One effective setting in a [`Report`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SettingReport {
    /// Its key in code and in the file.
    pub key: String,
    /// Its name in the environment.
    pub variable: String,
    /// Its value, unless that is a secret.
    pub value: String,
    /// `default`, `code`, a variable's name, or a file and line.
    pub source: String,
    /// What it does.
    pub help: &'static str,
}

impl SettingReport {
    fn new(key: String, setting: &Setting, value: String, source: Option<String>) -> Self {
        let source = source.unwrap_or_else(|| "default".into());
        Self { variable: variable(&key), key, value, source, help: setting.help }
    }

    fn of(setting: &Setting, given: Option<Given>) -> Self {
        let value = match &given {
            None => setting.default.into(),
            Some(_) if setting.key == "auth_key" => "(hidden)".into(),
            Some(given) => value::show(setting.kind, &given.value),
        };
        Self::new(setting.key.into(), setting, value, given.map(|given| given.entry.origin()))
    }
}

impl Config {
    /// Tries every provider and traces every setting to its source. Fails only on a setting that
    /// is unknown or malformed.
    pub fn report(&self) -> Result<Report> {
        let checked = Checked::new(self)?;
        checked.named()?;
        checked.link()?;
        let (selected, problem) = match checked.select() {
            Ok(selected) => (selected.into_iter().map(|offered| offered.name).collect(), None),
            Err(error) => (Vec::new(), Some(error.to_string())),
        };
        let providers = checked.providers.iter().map(|provider| describe(&checked, &**provider));
        let settings = GENERAL.iter().map(|setting| {
            Ok(SettingReport::of(setting, checked.given(&[setting.key.into()], setting)?))
        });
        Ok(Report {
            providers: providers.collect::<Result<_>>()?,
            selected,
            problem,
            settings: settings.collect::<Result<_>>()?,
        })
    }
}

fn describe(checked: &Checked, provider: &dyn Provider) -> Result<ProviderReport> {
    let (name, mut settings) = (provider.name(), Vec::new());
    let info = checked.open(provider).map(|offered| offered.domain.info().clone());
    if let Ok(info) = &info {
        let (policies, origins) = checked.policies(name, info)?;
        for (policy, origin) in POLICIES.iter().zip(origins) {
            let setting = &policy.setting;
            let value = value::show(setting.kind, &(policy.get)(&policies));
            settings.push(SettingReport::new(
                format!("{name}.{}", setting.key),
                setting,
                value,
                origin,
            ));
        }
    }
    for setting in provider.settings() {
        settings
            .push(SettingReport::of(setting, checked.given(&own_keys(name, setting), setting)?));
    }
    Ok(ProviderReport {
        name: name.to_owned(),
        usable: info.is_ok(),
        reason: info.as_ref().err().map(ToString::to_string),
        info: info.ok(),
        settings,
    })
}
