//! The suites fail a provider that lies, crashes or hangs.

use std::{fs, io, sync::Arc, time::Duration};

use rustix::{
    io::dup,
    stdio::{dup2_stderr, dup2_stdout},
};
use weft::Config;
use weft_conformance::{
    Options, Summary,
    fault::{Faults, Rates},
};
use weft_core::{Capabilities, Domain, Endpoint, Info, Limits, Provider, Result, Settings};
use weft_loopback::Loopback;

/// Claims to be reliable, and does what its name says.
struct Liar(&'static str);

struct LiarDomain(&'static str, Info, Arc<dyn Domain>);

impl Provider for Liar {
    fn name(&self) -> &str {
        self.0
    }

    fn open(&self, settings: &Settings) -> Result<Arc<dyn Domain>> {
        let faults = Faults::new(1);
        let duplication = if self.0 == "doubles" { 0.01 } else { 0.0 };
        faults.set(Rates { duplication, ..Rates::default() });
        let honest = Loopback::posing("", Capabilities::RELIABLE, Limits::packets(1024));
        let datagrams = Loopback::posing("", Capabilities::empty(), Limits::packets(1024));
        let info = honest.open(settings)?.info().clone();
        let inner = if duplication > 0.0 { datagrams } else { honest };
        Ok(Arc::new(LiarDomain(self.0, info, faults.wrap(inner).open(settings)?)))
    }
}

impl Domain for LiarDomain {
    fn info(&self) -> &Info {
        &self.1
    }

    fn endpoint(&self) -> Result<Box<dyn Endpoint>> {
        match self.0 {
            "crashes" => std::process::exit(0),
            "hangs" => std::thread::sleep(Duration::from_secs(60)),
            _ => {}
        }
        self.2.endpoint()
    }
}

fn config() -> Config {
    let liars = ["behaves", "doubles", "crashes", "hangs"].map(Liar);
    liars.into_iter().fold(Config::new(), Config::register)
}

/// Runs the suites with their lines kept from our own output, where a `FAIL` or a backtrace would mislead.
fn run_quietly(config: &Config, options: &Options) -> Result<(Summary, String)> {
    let printed = tempfile::NamedTempFile::new().unwrap();
    let [out, err] = [dup(io::stdout()), dup(io::stderr())].map(Result::unwrap);
    dup2_stdout(&printed).and(dup2_stderr(&printed)).unwrap();
    let summary = weft_conformance::run(config, options);
    dup2_stdout(out).and(dup2_stderr(err)).unwrap();
    Ok((summary?, fs::read_to_string(printed.path()).unwrap()))
}

fn main() -> Result<()> {
    weft_conformance::become_child(|| Ok(config()));
    let filters = ["packets::a_stream".into(), "lanes::messages_fill".into()];
    for (name, passed, seconds, words) in [
        ("behaves", 1, 60, "the provider lacks LANES"),
        ("doubles", 0, 60, "came in place of"),
        ("crashes", 0, 60, "ended with exit status: 0"),
        ("hangs", 0, 1, "no verdict within 1s"),
    ] {
        let filters = filters[..1 + passed].to_vec();
        let options =
            Options { filters, watchdog: Duration::from_secs(seconds), ..Options::default() };
        let (summary, lines) = run_quietly(&config().set("provider", name)?, &options)?;
        assert_eq!(summary, Summary { passed, failed: 1 - passed, skipped: passed }, "{lines}");
        assert!(lines.contains(words) && lines.contains("FAIL ") == (passed == 0), "{lines}");
        println!("test the verdict on a provider that {name} ... ok");
    }
    Ok(())
}
