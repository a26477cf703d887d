//! `weft bench` as a contestant.

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde_json::Value;

use super::{
    rig::{LIMIT, Rig, Transport},
    row::{Contestant, Figure, Unit, WEFT, comma_list},
};
use crate::process;

#[derive(Deserialize)]
struct Line {
    test: String,
    #[serde(default)]
    case: String,
    size: usize,
    value: f64,
    unit: String,
}

/// Runs `weft bench WORDS`. A word such as `FABRIC_SPIN=0` goes into the environment.
pub fn bench(transport: Transport, words: &str) -> Contestant {
    let words = words.to_owned();
    Box::new(move |rig, sizes| {
        let mut command = rig.command(&rig.weft, transport);
        command.args(["bench", "--json", "--sizes", &comma_list(sizes), "--cpus", &rig.cpu_list()]);
        command.arg(format!("--time={}us", rig.time.as_micros()));
        for word in words.split_whitespace() {
            match word.split_once('=') {
                Some((name, value)) => command.env(name, value),
                None => command.arg(word),
            };
        }
        figures(WEFT, &process::output(&mut command, LIMIT)?)
    })
}

/// Reads lines in the form of `weft bench --json`.
pub fn figures(who: &str, text: &str) -> Result<Vec<Figure>> {
    let read = |line: &str| {
        let Line { test, case, size, value, unit } = serde_json::from_str(line)?;
        let unit = match &*unit {
            "ns" => Unit::Nanoseconds,
            "msg/s" => Unit::PerSecond,
            "B/s" => Unit::BytesPerSecond,
            "bytes" => Unit::Bytes,
            "x" => Unit::Factor,
            "%" if test == "overlap" => Unit::Share,
            "%" => Unit::Load,
            _ => bail!("unknown unit in {line}"),
        };
        Ok(Figure { case, ..Figure::new(who, size, value, unit) })
    };
    text.lines().filter(|line| line.starts_with('{')).map(read).collect()
}

/// The sizes above which Weft moves a message in another way.
pub fn switches(rig: &Rig, transport: Transport) -> Result<Vec<usize>> {
    let mut info = rig.command(&rig.weft, transport);
    let report: Value =
        serde_json::from_str(&process::output(info.args(["info", "--json"]), LIMIT)?)?;
    let mut providers = report["providers"].as_array().into_iter().flatten();
    let provider = providers.find(|one| one["name"] == transport.name()).context("no provider")?;
    let size = |setting: &Value| {
        let (count, unit) = setting["value"].as_str()?.split_once(' ')?;
        let unit = ["B", "KiB", "MiB"].iter().position(|known| *known == unit)?;
        Some(count.parse::<usize>().ok()? << (10 * unit))
    };
    let is_switch = |setting: &&Value| {
        let key = setting["key"].as_str().unwrap_or_default();
        key.ends_with(".inline_limit") || key.ends_with(".eager_limit")
    };
    let settings = provider["settings"].as_array().into_iter().flatten();
    let packet = provider["limits"]["packet"].as_u64().map(|size| size as usize);
    Ok(settings.filter(is_switch).filter_map(size).chain(packet).collect())
}
