//! From checked settings to opened providers and their policies.

use std::{net::IpAddr, sync::Arc, time::Duration};

use weft_core::{Error, ErrorKind, Info, Provider, Reach, Result, Settings, Value};
use weft_protocol::{Offered, Policies};

use super::{
    Config,
    checked::{Checked, family, policy_keys},
    invalid,
    source::variable,
    table::POLICIES,
    value,
};

/// The built-in providers that are tried when none is named.
const USUAL: [&str; 3] = ["shm", "verbs:srq", "tcp"];

/// All that a fabric needs of its configuration.
pub(crate) struct Resolved {
    /// In order of preference. Never empty.
    pub providers: Vec<Offered>,
    pub budget: usize,
    pub untagged_limit: usize,
    pub close_timeout: Duration,
    pub spin: Duration,
    pub link: weft_link::Options,
}

/// A provider that a fabric would use, for tests that open or wrap it themselves.
#[derive(Clone)]
pub struct Selected {
    /// The provider.
    pub provider: Arc<dyn Provider>,
    /// What it is opened with.
    pub settings: Settings,
    /// What it then offers.
    pub info: Info,
    /// The policies to follow on it.
    pub policies: Policies,
}

impl Config {
    /// The providers that a fabric would use, in order of preference. Fails as opening one would.
    pub fn selected(&self) -> Result<Vec<Selected>> {
        let checked = Checked::new(self)?;
        let describe = |Offered { name, domain, policies }| {
            let provider = checked.provider(&name)?.clone();
            let settings = checked.own(&*provider)?;
            Ok(Selected { provider, settings, info: domain.info().clone(), policies })
        };
        checked.select()?.into_iter().map(describe).collect()
    }

    /// Checks every setting and opens the providers.
    pub(crate) fn resolve(&self) -> Result<Resolved> {
        let checked = Checked::new(self)?;
        let general = checked.general()?;
        let size = |key| general.number(key).and_then(|n| n.try_into().ok()).unwrap_or(usize::MAX);
        let time = |key| general.time(key).unwrap_or_default();
        let mut link = checked.link()?;
        let providers = checked.select()?;
        link.network = providers.iter().any(|one| one.domain.info().reach == Reach::Network);
        Ok(Resolved {
            providers,
            budget: size("budget"),
            untagged_limit: size("untagged_limit"),
            close_timeout: time("close_timeout"),
            spin: time("spin"),
            link,
        })
    }
}

impl Checked<'_> {
    pub(super) fn link(&self) -> Result<weft_link::Options> {
        let general = self.general()?;
        let peer_timeout = general.time("peer_timeout").unwrap_or_default();
        if let Some(entry) = self.entry("peer_timeout").filter(|_| peer_timeout.is_zero()) {
            return Err(invalid(format!("{entry} must be longer than zero, such as 30s")));
        }
        Ok(weft_link::Options {
            peer_timeout,
            auth_key: general.text("auth_key").map(str::to_owned),
            allow_unauthenticated: general.flag("allow_unauthenticated") == Some(true),
            bind: self.addresses("bind", 1)?.pop(),
            advertise: self.addresses("advertise", 2)?,
            ..weft_link::Options::default()
        })
    }

    fn addresses(&self, key: &str, most: usize) -> Result<Vec<IpAddr>> {
        let Some(entry) = self.entry(key) else { return Ok(Vec::new()) };
        if value::list(&entry.text).count() > most {
            return Err(invalid(format!("{entry} has too many addresses; it takes {most}")));
        }
        let addresses: Result<_> = value::list(&entry.text).map(value::address).collect();
        addresses.map_err(|error| error.context(entry))
    }

    /// The providers that the user chose, if any.
    pub(super) fn named(&self) -> Result<Option<Vec<&Arc<dyn Provider>>>> {
        let Some(entry) = self.entry("provider") else { return Ok(None) };
        let mut named: Vec<&Arc<_>> = Vec::new();
        for name in value::list(&entry.text.to_lowercase()) {
            let provider = self.provider(name).map_err(|error| error.context(entry))?;
            if !named.iter().any(|old| Arc::ptr_eq(old, provider)) {
                named.push(provider);
            }
        }
        Ok((!named.is_empty()).then_some(named))
    }

    /// Opens the providers to use, in order of preference.
    pub(super) fn select(&self) -> Result<Vec<Offered>> {
        let unusable = |provider: &dyn Provider, error: Error| {
            error.context(format_args!("provider {} is unusable", provider.name()))
        };
        if let Some(named) = self.named()? {
            let open = |one: &Arc<_>| self.open(&**one).map_err(|error| unusable(&**one, error));
            return named.into_iter().map(open).collect();
        }
        let registered = |name| self.config.registered.iter().any(|one| one.name() == name);
        let (mut opened, mut reasons) = (Vec::new(), Vec::new());
        for provider in &self.providers {
            if !USUAL.contains(&provider.name()) && !registered(provider.name()) {
                continue;
            }
            match self.open(&**provider).map_err(|error| unusable(&**provider, error)) {
                Ok(offered) => opened.push(offered),
                // A mistake in a setting must not quietly cost the user a provider.
                Err(error) if error.kind() == ErrorKind::Invalid => return Err(error),
                Err(error) => {
                    tracing::debug!(%error, "leaving a provider out");
                    reasons.push(error.to_string());
                }
            }
        }
        if opened.is_empty() {
            return Err(Error::new(ErrorKind::Unsupported, reasons.join("; ")));
        }
        opened.sort_by_key(|offered| offered.domain.info().costs.latency_ns);
        Ok(opened)
    }

    pub(super) fn open(&self, provider: &dyn Provider) -> Result<Offered> {
        let domain = provider.open(&self.own(provider)?)?;
        let (policies, _) = self.policies(provider.name(), domain.info())?;
        Ok(Offered { name: provider.name().to_owned(), domain, policies })
    }

    /// A provider's policies, and where each row of the table was set.
    pub(super) fn policies(
        &self,
        name: &str,
        info: &Info,
    ) -> Result<(Policies, Vec<Option<String>>)> {
        let (mut policies, mut origins) = (Policies::derive(info), vec![None; POLICIES.len()]);
        for (policy, origin) in POLICIES.iter().zip(&mut origins) {
            let setting = &policy.setting;
            let Some(given) = self.given(&policy_keys(name, setting), setting)? else { continue };
            let mut changed = policies;
            (policy.set)(&mut changed, &given.value);
            match changed.check(info) {
                Ok(()) => (policies, *origin) = (changed, Some(given.entry.origin())),
                // A policy for all providers is for those that can follow it, unless they are named.
                Err(error) if given.entry.spelling == setting.key && self.named()?.is_none() => {
                    let variable = variable(setting.key);
                    tracing::warn!(provider = name, %error, "{variable} does not apply");
                }
                Err(error) => return Err(error.context(given.entry)),
            }
        }
        let before: Vec<Value> = POLICIES.iter().map(|policy| (policy.get)(&policies)).collect();
        for (scope, change) in &self.config.tunes {
            if scope == name || scope == family(name) {
                change(&mut policies);
            }
        }
        for ((policy, before), origin) in POLICIES.iter().zip(before).zip(&mut origins) {
            if (policy.get)(&policies) != before {
                *origin = Some("code".into());
            }
        }
        policies.mapped_limit = policies.mapped_limit.min(policies.eager_limit);
        policies.check(info)?;
        Ok((policies, origins))
    }
}
