//! Settings as they were typed, from the environment and from a file.

use std::{
    ffi::OsString,
    fmt,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use toml::de::{DeTable, DeValue};
use weft_core::{Error, Result};

use super::invalid;

const PREFIX: &str = "FABRIC_";
const FILE_LIMIT: u64 = 1 << 20;

/// The first words of the variables that Hyperledger Fabric, Python's Fabric, Microsoft Fabric and
/// NVIDIA's Fabric Manager put behind the same prefix.
const FOREIGN: &[&str] = &[
    "ca",
    "cfg_path",
    "client",
    "connect_kwargs",
    "home",
    "logging",
    "manager",
    "run",
    "runtime_config",
    "sudo",
    "tenant_id",
    "user",
    "version",
    "workspace",
];

#[derive(Clone, PartialEq, Eq)]
pub(super) enum Source {
    Code,
    Environment,
    File { path: PathBuf, line: usize },
}

/// One key with its value, neither checked yet.
#[derive(Clone)]
pub(super) struct Entry {
    /// As typed.
    pub key: String,
    pub spelling: String,
    pub text: String,
    pub source: Source,
}

/// What all the ways to write a key have in common: `verbs:ud.eager-limit` is `verbs_ud_eager_limit`.
pub(super) fn spelling(key: &str) -> String {
    key.trim().to_lowercase().replace(['.', ':', '-', ' '], "_")
}

/// The environment variable for `key`.
pub(super) fn variable(key: &str) -> String {
    format!("{PREFIX}{}", spelling(key).to_uppercase())
}

impl Entry {
    /// `None` for an empty value, which is how scripts leave a setting alone.
    pub fn new(key: &str, text: &str, source: Source) -> Option<Self> {
        let bare = if source == Source::Environment { key.strip_prefix(PREFIX)? } else { key };
        let (spelling, text) = (spelling(bare), text.trim().to_owned());
        (!text.is_empty()).then(|| Self { key: key.to_owned(), spelling, text, source })
    }

    /// Whether it is a variable that well-known other software reads.
    pub fn is_foreign(&self) -> bool {
        let starts = |words: &&str| format!("{}_", self.spelling).starts_with(&format!("{words}_"));
        self.source == Source::Environment && FOREIGN.iter().any(starts)
    }

    /// Where it was set.
    pub fn origin(&self) -> String {
        match &self.source {
            Source::Code => "code".into(),
            Source::Environment => self.key.clone(),
            Source::File { path, line } => place(path, *line),
        }
    }
}

/// Names the entry in an error, without its value.
impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = self.key.escape_debug();
        match self.source {
            Source::File { .. } => write!(f, "{key} ({})", self.origin()),
            _ => write!(f, "{key}"),
        }
    }
}

/// The path in `FABRIC_CONFIG`, and the other `FABRIC_*` variables.
pub(super) fn environment(
    variables: impl Iterator<Item = (OsString, OsString)>,
) -> Result<(Option<PathBuf>, Vec<Entry>)> {
    let (mut file, mut entries) = (None, Vec::new());
    for (name, value) in variables {
        let (name, text) = (name.to_string_lossy(), value.to_string_lossy());
        let Some(entry) = Entry::new(&name, &text, Source::Environment) else { continue };
        let is_text = value.to_str().is_some();
        if entry.spelling == "config" {
            file = Some(if is_text { entry.text.into() } else { value.into() });
        } else if is_text || entry.is_foreign() {
            entries.push(entry);
        } else {
            return Err(invalid(format!("{entry} is not UTF-8 text")));
        }
    }
    Ok((file, entries))
}

/// The settings in a TOML file.
pub(super) fn file(path: &Path) -> Result<Vec<Entry>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(FILE_LIMIT + 1).read_to_end(&mut bytes))
        .map_err(|cause| Error::os(format_args!("reading {path:?}"), cause))?;
    if bytes.len() as u64 > FILE_LIMIT {
        return Err(invalid(format!("{path:?} is larger than 1 MiB, the limit for settings")));
    }
    let text = str::from_utf8(&bytes)
        .map_err(|_| invalid(format!("{path:?} is not UTF-8 text; save it as UTF-8")))?;
    let document =
        Document { path, line_ends: text.match_indices('\n').map(|end| end.0).collect() };
    // The error's own `Display` quotes the line, which may hold the key to authentication.
    let table = DeTable::parse(text).map_err(|error| {
        let line = document.line(error.span().map_or(0, |span| span.start));
        invalid(format!("{} is not valid TOML: {}", place(path, line), error.message()))
    })?;
    let mut entries = Vec::new();
    document.flatten("", table.get_ref(), &mut entries)?;
    Ok(entries)
}

fn place(path: &Path, line: usize) -> String {
    format!("{}:{line}", path.to_string_lossy().escape_debug())
}

struct Document<'a> {
    path: &'a Path,
    line_ends: Vec<usize>,
}

impl Document<'_> {
    fn line(&self, offset: usize) -> usize {
        self.line_ends.partition_point(|end| *end < offset) + 1
    }

    fn flatten(&self, prefix: &str, table: &DeTable, entries: &mut Vec<Entry>) -> Result<()> {
        for (name, value) in table {
            let (key, line) = (format!("{prefix}{}", name.get_ref()), self.line(name.span().start));
            if let DeValue::Table(inner) = value.get_ref() {
                self.flatten(&format!("{key}."), inner, entries)?;
                continue;
            }
            let text = as_text(value.get_ref()).ok_or_else(|| {
                let place = place(self.path, line);
                invalid(format!("{key:?} ({place}) must be text, a number, a flag or a list"))
            })?;
            entries.extend(Entry::new(&key, &text, Source::File { path: self.path.into(), line }));
        }
        Ok(())
    }
}

/// A TOML value as it would stand in the environment.
fn as_text(value: &DeValue) -> Option<String> {
    Some(match value {
        DeValue::String(text) => text.to_string(),
        DeValue::Integer(n) => i128::from_str_radix(n.as_str(), n.radix()).ok()?.to_string(),
        DeValue::Float(n) => n.as_str().to_owned(),
        DeValue::Boolean(flag) => flag.to_string(),
        DeValue::Array(items) => {
            items.iter().map(|item| as_text(item.get_ref())).collect::<Option<Vec<_>>>()?.join(",")
        }
        DeValue::Datetime(_) | DeValue::Table(_) => return None,
    })
}
