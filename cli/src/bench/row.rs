//! Results, as a table or as lines of JSON.

use std::{
    collections::BTreeMap,
    io::{self, IsTerminal, Write},
};

use serde::Serialize;

use super::job::{Api, Job, Place, Test};
use crate::units;

#[derive(Clone, Copy, Serialize)]
pub enum Unit {
    #[serde(rename = "ns")]
    Nanoseconds,
    #[serde(rename = "msg/s")]
    MessagesPerSecond,
    #[serde(rename = "B/s")]
    BytesPerSecond,
    #[serde(rename = "bytes")]
    Bytes,
    #[serde(rename = "%")]
    Percent,
    #[serde(rename = "x")]
    Factor,
    #[serde(rename = "")]
    Count,
}

impl Unit {
    fn show(self, value: f64) -> String {
        let units: &[_] = match self {
            Self::Nanoseconds => &["ns", "us", "ms", "s"],
            Self::MessagesPerSecond => &["msg/s", "k msg/s", "M msg/s"],
            Self::BytesPerSecond => &["B/s", "kB/s", "MB/s", "GB/s"],
            Self::Bytes => &["B", "kB", "MB", "GB"],
            Self::Percent => &["%"],
            Self::Factor => &["x"],
            Self::Count => return format!("{}", (value * 100.0).round() / 100.0),
        };
        units::scaled(value, units)
    }
}

/// One figure, and any that go with it.
pub struct Row {
    value: f64,
    unit: Unit,
    case: Option<String>,
    more: Vec<(&'static str, f64, Unit)>,
}

impl Row {
    pub fn new(value: f64, unit: Unit) -> Self {
        Self { value, unit, case: None, more: Vec::new() }
    }

    pub fn time(seconds: f64) -> Self {
        Self::new(seconds * 1e9, Unit::Nanoseconds)
    }

    /// The rate of messages of `size` bytes that take `seconds` each.
    pub fn rate(seconds: f64, size: usize) -> Self {
        let row = Self::new(1.0 / seconds, Unit::MessagesPerSecond);
        row.and("throughput", size as f64 / seconds, Unit::BytesPerSecond)
    }

    /// Tells it from the other rows of its test and size.
    pub fn case(self, case: impl Into<String>) -> Self {
        Self { case: Some(case.into()), ..self }
    }

    pub fn and(mut self, name: &'static str, value: f64, unit: Unit) -> Self {
        self.more.push((name, value, unit));
        self
    }
}

#[derive(Serialize)]
struct Line<'a> {
    test: Test,
    #[serde(skip_serializing_if = "Option::is_none")]
    case: Option<&'a str>,
    provider: &'a str,
    size: usize,
    value: f64,
    unit: Unit,
    #[serde(flatten)]
    more: BTreeMap<&'static str, f64>,
    memory: Place,
    touch: bool,
    api: Api,
}

/// Prints rows as they come, and on a terminal what is being measured.
pub struct Printer {
    json: bool,
    provider: String,
    jobs: usize,
    started: usize,
    has_heading: bool,
}

impl Printer {
    pub fn new(json: bool, provider: String, jobs: usize) -> Self {
        Self { json, provider, jobs, started: 0, has_heading: false }
    }

    pub fn starting(&mut self, job: &Job) {
        self.started += 1;
        progress(&format!("[{}/{}] {job}", self.started, self.jobs));
    }

    pub fn print(&mut self, job: &Job, row: &Row) -> io::Result<()> {
        progress("");
        let mut out = io::stdout().lock();
        if self.json {
            let line = Line {
                test: job.test,
                case: row.case.as_deref(),
                provider: &self.provider,
                size: job.size,
                value: row.value,
                unit: row.unit,
                more: row.more.iter().map(|(name, value, _)| (*name, *value)).collect(),
                memory: job.options.memory,
                touch: job.options.touch,
                api: job.options.api,
            };
            return writeln!(out, "{}", serde_json::to_string(&line)?);
        }
        let mut columns = |test: &str, provider: &str, size: &str, value: &str, more: &str| {
            let line = format!("{test:<12} {provider:<9} {size:>9} {value:>13}   {more}");
            writeln!(out, "{}", line.trim_end())
        };
        if !std::mem::replace(&mut self.has_heading, true) {
            columns("test", "provider", "size", "result", "")?;
        }
        let more =
            row.more.iter().map(|(name, value, unit)| format!("{name} {}", unit.show(*value)));
        let more: Vec<_> = row.case.clone().into_iter().chain(more).collect();
        let (test, size) = (job.test.to_string(), units::size(job.size));
        columns(&test, &self.provider, &size, &row.unit.show(row.value), &more.join(", "))
    }
}

impl Drop for Printer {
    fn drop(&mut self) {
        progress("");
    }
}

fn progress(text: &str) {
    if io::stderr().is_terminal() {
        eprint!("\r\x1b[K{text}");
    }
}
