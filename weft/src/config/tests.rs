use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use weft_core::{
    Capabilities, Costs, Domain, Endpoint, Error, ErrorKind, Info, Limits, Provider, Reach, Result,
    Setting, SettingKind, Settings,
};
use weft_protocol::{Registration, Rendezvous};

use super::{Config, resolve::Resolved};

/// A third party's provider that describes itself and carries nothing.
struct Pigeon(&'static str);
struct Loft(Info);

impl Provider for Pigeon {
    fn name(&self) -> &str {
        self.0
    }

    fn settings(&self) -> &[Setting] {
        &[Setting { key: "pigeon.birds", kind: SettingKind::Count(0, 9), default: "1", help: "" }]
    }

    fn open(&self, settings: &Settings) -> Result<Arc<dyn Domain>> {
        let birds = settings.number("pigeon.birds").unwrap_or(1);
        if birds == 0 {
            return Err(Error::new(ErrorKind::Unsupported, "no birds"));
        }
        Ok(Arc::new(Loft(Info {
            reach: Reach::Host,
            capabilities: Capabilities::RELIABLE,
            limits: Limits::packets(1024),
            costs: Costs {
                latency_ns: u32::MAX,
                poll_ns: 1,
                packet_bytes: 4096,
                eager_bytes: 4096,
            },
            detail: format!("{birds} birds"),
        })))
    }
}

impl Domain for Loft {
    fn info(&self) -> &Info {
        &self.0
    }

    fn endpoint(&self) -> Result<Box<dyn Endpoint>> {
        Err(Error::new(ErrorKind::Unsupported, "only for configuring"))
    }
}

/// A configuration from `variables` and a file that holds `toml`.
fn config(variables: &[(&str, &str)], toml: &str) -> Result<Config> {
    static FILES: AtomicUsize = AtomicUsize::new(0);
    let name =
        format!("weft-{}-{}.toml", std::process::id(), FILES.fetch_add(1, Ordering::Relaxed));
    let path = std::env::temp_dir().join(name);
    fs::write(&path, toml).unwrap();
    let variables = variables.iter().map(|(name, value)| (name.into(), value.into()));
    let config =
        Config::from_variables(variables.chain([("FABRIC_CONFIG".into(), (&path).into())]));
    fs::remove_file(path).unwrap();
    Ok(config?.register(Pigeon("pigeon:homing")).register(Pigeon("pigeon:racing")))
}

fn resolved(variables: &[(&str, &str)], toml: &str) -> Resolved {
    config(variables, toml).unwrap().resolve().unwrap()
}

fn refusal(variables: &[(&str, &str)], toml: &str) -> String {
    config(variables, toml).and_then(|config| config.resolve()).err().unwrap().to_string()
}

fn names(resolved: &Resolved) -> Vec<&str> {
    resolved.providers.iter().map(|offered| &*offered.name).collect()
}

const BOTH: (&str, &str) = ("FABRIC_PROVIDER", "pigeon:homing,pigeon:racing");

#[test]
fn the_defaults_are_the_documented_ones() {
    let all = resolved(&[], "");
    assert_eq!((all.budget, all.untagged_limit), (64 << 20, 1 << 30));
    assert_eq!((all.close_timeout.as_secs(), all.spin.as_micros()), (10, 200));
    assert_eq!((all.link.peer_timeout.as_secs(), all.link.network), (30, true));
    let names = names(&all);
    assert_eq!(names[0], "shm");
    assert!(names.ends_with(&["tcp", "pigeon:homing", "pigeon:racing"]), "{names:?}");
}

#[test]
fn every_setting_is_in_the_manual() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/configuration.md");
    let manual = fs::read_to_string(path).unwrap();
    for setting in super::table::GENERAL.iter().chain(super::table::policies()) {
        assert!(manual.contains(&format!("| `{}` |", setting.key)), "{}", setting.key);
    }
}

#[test]
fn values_as_people_type_them_mean_the_same_as_clean_ones() {
    for size in ["65536", "64k", "64K", "64 KiB", "64KB", " 64 kib\r", "0.0625M"] {
        assert_eq!(resolved(&[("FABRIC_BUDGET", size)], "").budget, 65536, "{size:?}");
    }
    for time in ["90s", "90 s", "1m 30s", "1M30S", "90000ms\r\n"] {
        let all = resolved(&[("FABRIC_PEER_TIMEOUT", time)], "");
        assert_eq!(all.link.peer_timeout, Duration::from_secs(90), "{time:?}");
    }
    let all = resolved(
        &[
            ("FABRIC_PROVIDER", " PIGEON:Racing, pigeon ,pigeon:homing,\r"),
            ("FABRIC_REGISTRATION", "Per_Operation"),
            ("FABRIC_ALLOW_UNAUTHENTICATED", "Yes"),
            ("FABRIC_ADVERTISE", "127.0.0.1, [::1]"),
            ("FABRIC_SPIN", "0"),
            ("FABRIC_BUDGET", " "),
        ],
        "\u{feff}budget = 0x2000\r\n",
    );
    assert_eq!(names(&all), ["pigeon:racing", "pigeon:homing"]);
    assert_eq!(all.providers[0].policies.registration, Registration::PerOperation);
    assert!(all.link.allow_unauthenticated && !all.link.network);
    assert_eq!((all.link.advertise.len(), all.spin, all.budget), (2, Duration::ZERO, 8192));
}

#[test]
fn a_later_source_wins_and_within_one_the_narrower_key() {
    let limits = |config: Config| {
        let providers = config.resolve().unwrap().providers;
        [0, 1].map(|index| providers[index].policies.eager_limit)
    };
    let toml = "eager_limit = 1\n[pigeon]\neager-limit = 2\n[pigeon.racing]\neager_limit = 3";
    assert_eq!(limits(config(&[BOTH], toml).unwrap()), [2, 3]);
    let variables = [BOTH, ("FABRIC_PIGEON_HOMING_EAGER_LIMIT", "5"), ("FABRIC_EAGER_LIMIT", "4")];
    let config = config(&variables, toml).unwrap();
    assert_eq!(limits(config.clone()), [5, 4]);
    let config = config.set("pigeon:racing.eager_limit", "6").unwrap();
    let config = config.set("eager_limit", "0").unwrap().set("eager_limit", "7").unwrap();
    assert_eq!(limits(config.clone()), [7, 6]);
    assert_eq!(limits(config.tune("pigeon", |policies| policies.eager_limit += 10)), [17, 16]);
}

#[test]
fn a_registered_provider_gets_its_own_settings() {
    let all = resolved(&[BOTH, ("FABRIC_PIGEON_RACING_BIRDS", "3")], "pigeon.birds = 2");
    let details = [0, 1].map(|index| &all.providers[index].domain.info().detail);
    assert_eq!(details, ["2 birds", "3 birds"]);
}

#[test]
fn an_unusable_provider_is_left_out_unless_it_is_named() {
    assert!(!names(&resolved(&[], "pigeon.birds = 0")).contains(&"pigeon:homing"));
    let error = refusal(&[("FABRIC_PROVIDER", "shm,pigeon")], "pigeon.birds = 0");
    assert_eq!(error, "provider pigeon:homing is unusable: no birds");
}

#[test]
fn a_policy_for_all_applies_to_the_providers_that_can_follow_it() {
    let all = resolved(&[("FABRIC_RENDEZVOUS", "read")], "");
    assert_eq!(all.providers.last().unwrap().policies.rendezvous, Rendezvous::Auto);
    assert!(refusal(&[BOTH, ("FABRIC_RENDEZVOUS", "read")], "").contains("auto or pipeline"));
    assert!(refusal(&[("FABRIC_PIGEON_RENDEZVOUS", "read")], "").contains("auto or pipeline"));
}

#[test]
fn a_bad_variable_is_named_with_the_choices() {
    for (name, value, cure) in [
        ("FABRIC_PROVIDER", "shm,smh", "verbs:ud, tcp, pigeon:homing"),
        ("FABRIC_BUGDET", "1M", "FABRIC_BUDGET"),
        ("FABRIC_SMH_EAGER_LIMIT", "1k", "FABRIC_SHM_EAGER_LIMIT"),
        ("FABRIC_BUDGET", "1k", "from 4 KiB"),
        ("FABRIC_BUDGET", "1,5M", "such as 64k"),
        ("FABRIC_BUDGET", "-1", "such as 64k"),
        ("FABRIC_EAGER_LIMIT", "4.096", "such as 64k"),
        ("FABRIC_TCP_EAGER_LIMIT", "2M", "to 1 MiB"),
        ("FABRIC_PEER_TIMEOUT", "30", "with its unit"),
        ("FABRIC_PEER_TIMEOUT", "0s", "longer than zero"),
        ("FABRIC_SPIN", "999999999999y", "up to a year"),
        ("FABRIC_REGISTRATION", "p\x1b[2J", "per-operation, cached, predictive"),
        ("FABRIC_ALLOW_UNAUTHENTICATED", "maybe", "true, false"),
        ("FABRIC_BIND", "127.0.0.1:80", "without a port"),
        ("FABRIC_ADVERTISE", "::1,::2,::3", "it takes 2"),
        ("FABRIC_PIGEON_BIRDS", "10", "from 0 to 9"),
    ] {
        let error = refusal(&[(name, value)], "");
        assert!(error.contains(name) && error.contains(cure), "{name}={value}: {error}");
        assert!(!error.contains(char::is_control), "{error:?}");
    }
}

#[test]
fn a_bad_file_is_refused_with_its_line() {
    for (toml, cause) in [
        ("\n[shm]\nbudget = '1M'", "unknown setting shm.budget"),
        ("\n\nspin = 5", "with its unit"),
        ("\n\nbudget = 64k", "not valid TOML"),
        ("\n\nbudget = 2026-01-01", "must be text"),
        ("\neager_limit = 1\neager-limit = 2", "the same setting"),
    ] {
        let error = refusal(&[], toml);
        assert!(error.contains(".toml:3") && error.contains(cause), "{error}");
    }
    assert!(Config::new().load("/dev/zero").unwrap_err().to_string().contains("1 MiB"));
}

#[test]
fn mistakes_in_code_are_refused() {
    assert_eq!(Config::new().set("bugdet", "1M").unwrap_err().kind(), ErrorKind::Invalid);
    assert_eq!(Config::new().set("budget", "lots").unwrap_err().kind(), ErrorKind::Invalid);
    let unknown = Config::new().tune("smh", |_| {}).resolve().err().unwrap();
    assert!(unknown.to_string().contains("unknown provider \"smh\""));
}

#[test]
fn other_programs_variables_are_not_ours() {
    let theirs = ["FABRIC_CFG_PATH", "FABRIC_LOGGING_SPEC", "FABRIC_CA_SERVER_HOME", "FABRICS"];
    assert_eq!(resolved(&theirs.map(|name| (name, "x")), "").budget, 64 << 20);
    assert!(refusal(&[("FABRIC_CACHE", "x")], "").contains("unknown setting"));
}

#[test]
fn the_report_gives_each_source_and_never_the_key() {
    let config = config(&[BOTH, ("FABRIC_AUTH_KEY", "hunter2")], "\nbudget = '2048k'").unwrap();
    let config = config.tune("pigeon:racing", |policies| policies.eager_limit = 100);
    let report = config.report().unwrap();
    let racing = &report.providers.last().unwrap().settings;
    let row = |key: &str| {
        let row = report.settings.iter().chain(racing).find(|row| row.key == key).unwrap();
        (&*row.value, &*row.source)
    };
    assert_eq!(row("spin"), ("200us", "default"));
    assert_eq!(row("auth_key"), ("(hidden)", "FABRIC_AUTH_KEY"));
    assert_eq!(row("pigeon:racing.eager_limit"), ("100 B", "code"));
    assert!(matches!(row("budget"), ("2 MiB", source) if source.ends_with(".toml:2")));
    assert_eq!(report.selected, ["pigeon:homing", "pigeon:racing"]);
    let broken = refusal(&[], "auth_key = hunter2");
    assert!(!format!("{config:?} {report:?} {broken}").contains("hunter2"));
}
