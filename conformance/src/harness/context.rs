//! The inside of a case's process.

use std::{
    env,
    fmt::Display,
    io::{self, Write},
    os::unix::process::CommandExt,
    panic,
    process::{self, Command},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use rustix::process::{Signal, set_parent_process_death_signal};
use weft::{Config, Policies, Selected};
use weft_core::{Capabilities, Domain, Info, Provider, Result, Settings};

use super::{Case, Outcome, Stop, Subject, peers::Troupe, skip};

const ROLE: &str = "WEFT_CONFORMANCE_ROLE";

/// Starts a line for the runner, which tells it from whatever a provider prints.
pub(super) const MARK: &str = "weft-conformance:";

/// What a child process is for.
#[derive(Clone)]
pub(super) struct Role {
    pub(super) provider: String,
    pub(super) case: usize,
    /// How long a bulk case runs; to its full count if `None`.
    pub(super) budget: Option<Duration>,
    /// 0 for the case itself, and from 1 for its peers.
    pub(super) rank: usize,
}

impl Role {
    /// This program again, in this role, for no longer than the calling thread lives.
    pub(super) fn command(&self) -> Command {
        let Self { provider, case, budget, rank } = self;
        let budget = budget.map_or(0, |budget| budget.as_millis().max(1));
        let mut command = Command::new("/proc/self/exe");
        command.env(ROLE, format!("{provider} {case} {budget} {rank}"));
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        command
    }

    fn of_this_process() -> Option<Self> {
        let text = env::var(ROLE).ok()?;
        let (provider, numbers) = text.split_once(' ')?;
        let mut numbers = numbers.split(' ').map(|number| number.parse::<usize>().ok());
        let mut next = || numbers.next().flatten();
        let (provider, case, budget, rank) = (provider.into(), next()?, next()?, next()?);
        let budget = (budget > 0).then(|| Duration::from_millis(budget as u64));
        Some(Self { provider, case, budget, rank })
    }
}

/// What a case knows of its provider and its run.
pub(crate) struct Context {
    /// Selects this provider alone.
    pub(crate) config: Config,
    pub(crate) provider: Arc<dyn Provider>,
    pub(crate) info: Info,
    pub(crate) policies: Policies,
    settings: Settings,
    pub(super) role: Role,
    pub(super) troupe: Mutex<Troupe>,
}

impl Context {
    /// Opens the provider afresh.
    pub(crate) fn domain(&self) -> Result<Arc<dyn Domain>> {
        self.provider.open(&self.settings)
    }

    pub(crate) fn has(&self, capabilities: Capabilities) -> bool {
        self.info.capabilities.contains(capabilities)
    }

    /// Skips the case unless the provider has all of `capabilities`.
    pub(crate) fn needs(&self, capabilities: Capabilities) -> Outcome {
        match (capabilities - self.info.capabilities).iter_names().next() {
            Some((name, _)) => skip(format!("the provider lacks {name}")),
            None => Ok(()),
        }
    }

    /// The time that a bulk case has, unless the run is a full one.
    pub(crate) fn budget(&self) -> Option<Duration> {
        self.role.budget
    }

    /// Counts to `full`, or from `least` on only until the budget is spent.
    pub(crate) fn bulk(&self, least: u64, full: u64) -> impl Iterator<Item = u64> + use<> {
        let end = self.role.budget.map(|budget| Instant::now() + budget);
        (0..full).take_while(move |n| *n < least || end.is_none_or(|end| Instant::now() < end))
    }

    /// Fails unless `promised` has not yet passed since `start`. Only a full run may assume an idle
    /// machine. The others get slack, though far less than any time-out that could stand in.
    #[track_caller]
    pub(crate) fn within(&self, start: Instant, promised: Duration) {
        let slack = Duration::from_secs(if self.role.budget.is_some() { 7 } else { 0 });
        let took = start.elapsed();
        assert!(took <= promised + slack, "took {took:?} where {promised:?} is promised");
    }

    /// Adds to the line that reports a pass.
    pub(crate) fn note(&self, text: impl Display) {
        say("note", text);
    }

    /// Says where the case is, for the report of a failure or a hang.
    pub(crate) fn step(&self, text: impl Display) {
        say("step", text);
    }
}

fn say(word: &str, text: impl Display) {
    let line = format!("{MARK}{word} {}\n", text.to_string().replace(char::is_control, " "));
    // The runner stops listening at the first verdict.
    let _ = io::stdout().write_all(line.as_bytes());
}

/// Gives the case's verdict and ends this process.
pub(super) fn conclude(outcome: Outcome) -> ! {
    match outcome {
        Ok(()) => say("pass", ""),
        Err(Stop::Skip(reason)) => say("skip", reason),
        Err(Stop::Fail(reason)) => say("fail", reason),
    }
    process::exit(0)
}

/// Plays this process's role, if it has one, and then never returns.
pub(super) fn play_role(subject: impl FnOnce(&str) -> Result<Subject>) {
    let Some(role) = Role::of_this_process() else { return };
    let print = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        if env::var_os("RUST_BACKTRACE").is_some_and(|value| value != "0") {
            print(panic);
        }
        conclude(Err(Stop::Fail(panic.to_string())));
    }));
    // SAFETY: restores a default. A C program does not ignore this signal, so no case may raise it.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    let play = || {
        let config = subject(&role.provider)?.config;
        let Selected { provider, settings, info, policies } = config.selected()?.swap_remove(0);
        let case = Case::all().nth(role.case).expect("the same program has the same cases");
        let (troupe, leads) = (Mutex::default(), role.rank == 0);
        (case.run)(&Context { config, provider, info, policies, settings, role, troupe })?;
        if !leads {
            process::exit(0);
        }
        Ok(())
    };
    conclude(play())
}
