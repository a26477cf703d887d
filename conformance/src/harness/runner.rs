//! The parent of every case: starts it, watches it and reports its verdict.

use std::{
    fmt,
    io::{self, BufRead, BufReader, Write},
    num::NonZero,
    os::{fd::OwnedFd, unix::net::UnixStream},
    process::Stdio,
    sync::Mutex,
    thread,
    time::{Duration, Instant},
};

use super::{
    Case, Options, Subject,
    context::{MARK, Role},
};

/// How many cases ended in each way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    /// Those that held.
    pub passed: usize,
    /// Those that did not hold, crashed or hung.
    pub failed: usize,
    /// Those that do not apply to the provider or the host.
    pub skipped: usize,
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} passed, {} failed, {} skipped", self.passed, self.failed, self.skipped)
    }
}

pub(super) struct Job {
    pub(super) name: String,
    role: Role,
}

enum Verdict {
    Pass(Vec<String>),
    Skip(String),
    Fail(String),
}

/// A filter may be any part of a name. One that starts with `^` must be its start.
fn selects(filter: &str, name: &str) -> bool {
    filter.strip_prefix('^').map_or_else(|| name.contains(filter), |start| name.starts_with(start))
}

pub(super) fn select(subjects: &[Subject], options: &Options) -> impl Iterator<Item = Job> {
    let budget = (!options.full).then_some(options.budget);
    let jobs = subjects.iter().flat_map(move |subject| {
        Case::all().enumerate().map(move |(case, found)| Job {
            name: format!("{}::{}", subject.name, found.name()),
            role: Role { provider: subject.name.clone(), case, budget, rank: 0 },
        })
    });
    jobs.filter(|job| {
        options.filters.is_empty() || options.filters.iter().any(|part| selects(part, &job.name))
    })
}

pub(super) fn run(subjects: &[Subject], options: &Options) -> Summary {
    let jobs = Mutex::new(select(subjects, options).collect::<Vec<_>>().into_iter());
    let next = || jobs.lock().expect("no worker panics").next();
    let summary = Mutex::new(Summary::default());
    let watchdog = options.watchdog * if options.full { 20 } else { 1 };
    // Many cases only wait, so running a few at once saves time even on two cores.
    let workers = thread::available_parallelism().map_or(1, NonZero::get).clamp(2, 4);
    thread::scope(|scope| {
        for _ in 0..workers {
            scope.spawn(|| {
                while let Some(job) = next() {
                    let start = Instant::now();
                    let verdict = watch(&job.role, watchdog)
                        .unwrap_or_else(|error| Verdict::Fail(format!("cannot start: {error}")));
                    let mut summary = summary.lock().expect("no worker panics");
                    report(&job.name, verdict, start.elapsed(), &mut summary);
                }
            });
        }
    });
    let summary = summary.into_inner().expect("no worker panics");
    let _ = writeln!(io::stdout(), "{summary}");
    summary
}

fn report(name: &str, verdict: Verdict, took: Duration, summary: &mut Summary) {
    let (word, count, detail) = match verdict {
        Verdict::Pass(notes) => ("pass", &mut summary.passed, notes.join("; ")),
        Verdict::Skip(reason) => ("skip", &mut summary.skipped, reason),
        Verdict::Fail(reason) => ("FAIL", &mut summary.failed, reason),
    };
    *count += 1;
    let gap = if detail.is_empty() { "" } else { ": " };
    // A reader that has gone away does not change the verdicts.
    let _ = writeln!(io::stdout(), "{word} {:5.2}s {name}{gap}{detail}", took.as_secs_f32());
}

/// The first verdict from any of a case's processes. Killing the first of them ends the rest.
fn watch(role: &Role, watchdog: Duration) -> io::Result<Verdict> {
    let deadline = Instant::now() + watchdog;
    let (ours, theirs) = UnixStream::pair()?;
    let mut child = role.command().stdin(Stdio::null()).stdout(OwnedFd::from(theirs)).spawn()?;
    let (mut lines, mut notes, mut step) = (BufReader::new(&ours).lines(), vec![], String::new());
    let verdict = loop {
        let left = deadline.saturating_duration_since(Instant::now());
        ours.set_read_timeout(Some(left.max(Duration::from_nanos(1))))?;
        let line = match lines.next() {
            Some(Ok(line)) => line,
            Some(Err(_)) => break Verdict::Fail(format!("no verdict within {watchdog:?}{step}")),
            None => break Verdict::Fail(format!("ended with {}{step}", child.wait()?)),
        };
        match line.split_once(MARK).and_then(|(_, said)| said.split_once(' ')) {
            Some(("pass", _)) => break Verdict::Pass(notes),
            Some(("skip", reason)) => break Verdict::Skip(reason.into()),
            Some(("fail", reason)) => break Verdict::Fail(format!("{reason}{step}")),
            Some(("note", note)) => notes.push(note.into()),
            Some(("step", now)) => step = format!(" (at {now})"),
            _ => eprintln!("{line}"),
        }
    };
    child.kill()?;
    child.wait()?;
    Ok(verdict)
}
