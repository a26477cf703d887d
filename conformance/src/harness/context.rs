//! The inside of a case's process.

use std::{
    env,
    fmt::Display,
    io::{self, Write},
    os::unix::process::CommandExt,
    panic,
    process::{self, Command},
    sync::Arc,
    time::Duration,
};

use rustix::process::{Signal, set_parent_process_death_signal};
use weft_core::{Capabilities, Domain, Info, Result};

use super::{Case, Outcome, Stop, Subject, skip};

const ROLE: &str = "WEFT_CONFORMANCE_ROLE";

/// Starts a line for the runner, which tells it from whatever a provider prints.
pub(super) const MARK: &str = "weft-conformance:";

/// What a child process is for.
#[derive(Clone, Copy)]
pub(super) struct Role {
    pub(super) subject: usize,
    pub(super) case: usize,
    /// How long a bulk case runs; to its full count if `None`.
    pub(super) budget: Option<Duration>,
    /// 0 for the case itself, and from 1 for its peers.
    pub(super) rank: usize,
}

impl Role {
    /// This program again, in this role, for no longer than the calling thread lives.
    pub(super) fn command(self) -> Command {
        let Self { subject, case, budget, rank } = self;
        let budget = budget.map_or(0, |budget| budget.as_millis().max(1));
        let mut command = Command::new("/proc/self/exe");
        command.env(ROLE, format!("{subject} {case} {budget} {rank}"));
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        command
    }

    fn of_this_process() -> Option<Self> {
        let text = env::var(ROLE).ok()?;
        let mut numbers = text.split(' ').map(|number| number.parse::<usize>().ok());
        let mut next = || numbers.next().flatten();
        let (subject, case, budget, rank) = (next()?, next()?, next()?, next()?);
        let budget = (budget > 0).then(|| Duration::from_millis(budget as u64));
        Some(Self { subject, case, budget, rank })
    }
}

/// What a case knows of its provider and its run.
pub(crate) struct Context {
    pub(crate) subject: Subject,
    pub(crate) info: Info,
}

impl Context {
    /// Opens the provider afresh.
    pub(crate) fn domain(&self) -> Result<Arc<dyn Domain>> {
        self.subject.provider.open(&self.subject.settings)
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
pub(super) fn become_child(subjects: impl FnOnce() -> Result<Vec<Subject>>) {
    let Some(role) = Role::of_this_process() else { return };
    let print = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        if env::var_os("RUST_BACKTRACE").is_some() {
            print(panic);
        }
        conclude(Err(Stop::Fail(panic.to_string())));
    }));
    let play = || {
        let subject = subjects()?.swap_remove(role.subject);
        let info = subject.provider.open(&subject.settings)?.info().clone();
        let case = Case::all().nth(role.case).expect("the same program has the same cases");
        (case.run)(&Context { subject, info })
    };
    conclude(play())
}
