use std::{collections::BTreeMap, time::Duration};

/// The type of a [`Setting`], which decides how its text is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SettingKind {
    /// Bytes, such as `64k` or `1 MiB`, within these bounds. Read as [`Value::Number`].
    Size(u64, u64),
    /// A whole number within these bounds. Read as [`Value::Number`].
    Count(u64, u64),
    /// On or off.
    Flag,
    /// A span of time, such as `30s`.
    Time,
    /// One of these lower-case words. Read as [`Value::Text`].
    Choice(&'static [&'static str]),
    /// Any text.
    Text,
}

/// A setting that a provider understands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Setting {
    /// Its key, such as `verbs.device`, which is `FABRIC_VERBS_DEVICE` in the environment.
    pub key: &'static str,
    /// Its type.
    pub kind: SettingKind,
    /// For people: what applies when it is not set.
    pub default: &'static str,
    /// For people: what it does, in one line.
    pub help: &'static str,
}

impl Setting {
    /// A setting from its fields, for a table of them.
    pub const fn new(
        key: &'static str,
        kind: SettingKind,
        default: &'static str,
        help: &'static str,
    ) -> Self {
        Self { key, kind, default, help }
    }
}

/// The checked value of a [`Setting`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    /// A size or a count.
    Number(u64),
    /// On or off.
    Flag(bool),
    /// A span of time.
    Time(Duration),
    /// A choice or free text.
    Text(String),
}

/// The settings that the user gave, by key.
///
/// ```
/// use weft_core::{Settings, Value};
/// let settings = Settings::default().with("tcp.buffer", Value::Number(4096));
/// assert_eq!(settings.number("tcp.buffer"), Some(4096));
/// assert_eq!(settings.text("tcp.interface"), None);
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings(BTreeMap<String, Value>);

impl Settings {
    /// These settings, with `key` set to `value`.
    #[must_use]
    pub fn with(mut self, key: impl Into<String>, value: Value) -> Self {
        self.0.insert(key.into(), value);
        self
    }

    /// The size or count at `key`, if set.
    pub fn number(&self, key: &str) -> Option<u64> {
        if let Value::Number(number) = self.0.get(key)? { Some(*number) } else { None }
    }

    /// The flag at `key`, if set.
    pub fn flag(&self, key: &str) -> Option<bool> {
        if let Value::Flag(flag) = self.0.get(key)? { Some(*flag) } else { None }
    }

    /// The span of time at `key`, if set.
    pub fn time(&self, key: &str) -> Option<Duration> {
        if let Value::Time(time) = self.0.get(key)? { Some(*time) } else { None }
    }

    /// The choice or text at `key`, if set.
    pub fn text(&self, key: &str) -> Option<&str> {
        if let Value::Text(text) = self.0.get(key)? { Some(text) } else { None }
    }
}
