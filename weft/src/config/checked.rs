//! Which keys exist, and which of the entries for a setting applies.

use std::{collections::HashMap, sync::Arc};

use weft_core::{Error, Provider, Result, Setting, SettingKind, Settings, Value};
use weft_verbs::{Mode, Verbs};

use super::{
    Config, invalid,
    source::{Entry, Source, spelling, variable},
    table::{self, GENERAL},
    value,
};

/// A configuration whose providers are all known, and whose every entry has been read.
pub(super) struct Checked<'a> {
    pub config: &'a Config,
    pub providers: Vec<Arc<dyn Provider>>,
}

/// The entry that applies to a setting.
pub(super) struct Given<'a> {
    pub entry: &'a Entry,
    pub value: Value,
}

/// `verbs` for `verbs:ud`, and `tcp` for `tcp`.
pub(super) fn family(name: &str) -> &str {
    name.split_once(':').map_or(name, |(family, _)| family)
}

/// The keys of a provider's own setting, from the most specific.
pub(super) fn own_keys(provider: &str, setting: &Setting) -> Vec<String> {
    let field = setting.key.strip_prefix(family(provider)).filter(|rest| rest.starts_with('.'));
    field
        .map(|field| format!("{provider}{field}"))
        .into_iter()
        .chain([setting.key.into()])
        .collect()
}

/// The keys of a provider's policy, from the most specific.
pub(super) fn policy_keys(provider: &str, setting: &Setting) -> Vec<String> {
    let key = setting.key;
    vec![format!("{provider}.{key}"), format!("{}.{key}", family(provider)), key.into()]
}

/// Checks what can be checked of one source before the providers are known.
pub(super) fn check_early(entries: &[Entry]) -> Result<()> {
    let mut seen = HashMap::new();
    for entry in entries {
        if let Some(twin) = seen.insert(&entry.spelling, entry).filter(|old| old.text != entry.text)
        {
            return Err(invalid(format!("{twin} and {entry} are the same setting; remove one")));
        }
        match GENERAL.iter().chain(table::policies()).find(|known| known.key == entry.spelling) {
            Some(setting) => drop(read(setting.kind, entry)?),
            None if entry.spelling.contains('_') || entry.source != Source::Code => {}
            None => return Err(unknown(entry, &[])),
        }
    }
    Ok(())
}

fn read(kind: SettingKind, entry: &Entry) -> Result<Value> {
    value::parse(kind, &entry.text).map_err(|error| error.context(entry))
}

fn unknown(entry: &Entry, providers: &[Arc<dyn Provider>]) -> Error {
    let typed = |key: &str| match entry.source {
        Source::Environment => variable(key),
        _ => key.to_owned(),
    };
    let own = providers.iter().flat_map(|provider| provider.settings());
    let mut keys = Vec::new();
    for key in GENERAL.iter().chain(own).map(|setting| typed(setting.key)) {
        if !keys.contains(&key) {
            keys.push(key);
        }
    }
    let policies: Vec<_> = table::policies().map(|setting| typed(setting.key)).collect();
    invalid(format!(
        "unknown setting {entry}; the settings are {}; and, for all providers or for one as in {}, {}",
        keys.join(", "),
        typed("shm.eager_limit"),
        policies.join(", "),
    ))
}

impl<'a> Checked<'a> {
    pub fn new(config: &'a Config) -> Result<Self> {
        let mut providers: Vec<Arc<dyn Provider>> = vec![
            Arc::new(weft_loopback::Loopback::new()),
            Arc::new(weft_shm::Shm),
            Arc::new(Verbs::new(Mode::Srq)),
            Arc::new(Verbs::new(Mode::Rc)),
            Arc::new(Verbs::new(Mode::Ud)),
            Arc::new(weft_tcp::Tcp),
        ];
        for provider in &config.registered {
            match providers.iter_mut().find(|old| old.name() == provider.name()) {
                Some(old) => *old = provider.clone(),
                None => providers.push(provider.clone()),
            }
        }
        let checked = Self { config, providers };
        checked.check_entries()?;
        for (name, _) in &config.tunes {
            checked.provider(name).map_err(|error| error.context("tuning"))?;
        }
        Ok(checked)
    }

    fn check_entries(&self) -> Result<()> {
        let mut known: Vec<(String, &Setting)> = Vec::new();
        known.extend(GENERAL.iter().map(|setting| (setting.key.to_owned(), setting)));
        for provider in &self.providers {
            let name = provider.name();
            let own = provider.settings().iter().map(|setting| (own_keys(name, setting), setting));
            let policies = table::policies().map(|setting| (policy_keys(name, setting), setting));
            for (keys, setting) in own.chain(policies) {
                known.extend(keys.into_iter().map(|key| (key, setting)));
            }
        }
        for entry in self.config.layers.iter().flatten() {
            let mut meant = known.iter().filter(|(key, _)| spelling(key) == entry.spelling);
            let Some((key, setting)) = meant.next() else {
                if entry.is_foreign() {
                    continue;
                }
                return Err(unknown(entry, &self.providers));
            };
            if let Some((other, _)) = meant.find(|(other, _)| other != key) {
                return Err(invalid(format!("{entry} is ambiguous: it may mean {key} or {other}")));
            }
            read(setting.kind, entry)?;
        }
        Ok(())
    }

    /// The provider with this lower-case name. A family's name means its first mode.
    pub fn provider(&self, name: &str) -> Result<&Arc<dyn Provider>> {
        let exact = self.providers.iter().find(|provider| provider.name() == name);
        let first = || self.providers.iter().find(|provider| family(provider.name()) == name);
        exact.or_else(first).ok_or_else(|| {
            let names: Vec<_> = self.providers.iter().map(|provider| provider.name()).collect();
            invalid(format!("unknown provider {name:?}; the choices are {}", names.join(", ")))
        })
    }

    /// What the strongest source that has one of `keys` gives for the first that it has.
    pub fn given(&self, keys: &[String], setting: &Setting) -> Result<Option<Given<'a>>> {
        let spellings: Vec<_> = keys.iter().map(|key| spelling(key)).collect();
        let entry = self.config.layers.iter().rev().find_map(|layer| {
            spellings.iter().find_map(|key| layer.iter().find(|entry| entry.spelling == *key))
        });
        entry.map(|entry| Ok(Given { entry, value: read(setting.kind, entry)? })).transpose()
    }

    /// The entry that applies to a setting of the whole fabric.
    pub fn entry(&self, key: &str) -> Option<&'a Entry> {
        self.config.layers.iter().flatten().rfind(|entry| entry.spelling == key)
    }

    /// The settings of the whole fabric, with the defaults of all but those that are text.
    pub fn general(&self) -> Result<Settings> {
        GENERAL.iter().try_fold(Settings::default(), |all, setting| {
            Ok(match (self.entry(setting.key), setting.kind) {
                (Some(entry), kind) => all.with(setting.key, read(kind, entry)?),
                (None, SettingKind::Text) => all,
                (None, kind) => all.with(setting.key, value::parse(kind, setting.default)?),
            })
        })
    }

    /// What was given for a provider's own settings.
    pub fn own(&self, provider: &dyn Provider) -> Result<Settings> {
        provider.settings().iter().try_fold(Settings::default(), |all, setting| {
            Ok(match self.given(&own_keys(provider.name(), setting), setting)? {
                Some(given) => all.with(setting.key, given.value),
                None => all,
            })
        })
    }
}
