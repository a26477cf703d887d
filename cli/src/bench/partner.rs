//! The followers that a leader starts for itself.

use std::{
    env,
    io::{self, BufRead, BufReader, Write},
    process::{self, Child, Command, Stdio},
    thread::{self, JoinHandle},
};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::process::{Signal, set_parent_process_death_signal};
use weft::{Config, PeerId, provider::Reach};

use super::session::Session;

/// A connected follower. Dropping it kills its process.
pub struct Partner {
    pub peer: PeerId,
    process: Option<Process>,
    thread: Option<JoinHandle<Result<()>>>,
}

struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Partner {
    /// A follower that someone else started.
    pub fn remote(peer: PeerId) -> Self {
        Self { peer, process: None, thread: None }
    }

    /// Starts a process, or a thread if the preferred provider does not leave this one.
    pub fn start(session: &mut Session, rank: usize) -> Result<Self> {
        session.cpus.unpin()?;
        match Config::from_env()?.selected()?.first().map(|first| first.info.reach) {
            Some(Reach::Process) => Self::thread(session, rank),
            _ => Self::process(session, rank).context("starting a peer process"),
        }
    }

    fn thread(session: &mut Session, rank: usize) -> Result<Self> {
        let mut other = Session::open(session.fabric.clone(), session.cpus.clone())?;
        let address = other.endpoint.address();
        let thread = thread::spawn(move || {
            let leader = other.endpoint.accept();
            other.follow(leader, rank).inspect_err(|error| eprintln!("weft: {error:#}"))
        });
        Ok(Self { peer: session.endpoint.connect(&address)?, process: None, thread: Some(thread) })
    }

    fn process(session: &mut Session, rank: usize) -> Result<Self> {
        let mut command = Command::new(env::current_exe()?);
        command.args(["bench", "--rank", &rank.to_string(), "--cpus", &session.cpus.argument()]);
        let mut process = Process(command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?);
        // Through a pipe, because an address holds a secret and anyone can read a command line.
        let mut address = String::new();
        BufReader::new(process.0.stdout.take().context("no pipe")?).read_line(&mut address)?;
        ensure!(!address.is_empty(), "it ended ({})", process.0.wait()?);
        let peer = session.endpoint.connect(&address.trim().parse()?)?;
        Ok(Self { peer, process: Some(process), thread: None })
    }

    /// Tells it that there are no more jobs, and waits for it to end.
    pub fn dismiss(self, session: &mut Session) -> Result<()> {
        session.dismiss(self.peer)?;
        if let Some(mut process) = self.process {
            let status = process.0.wait()?;
            ensure!(status.success(), "a peer process failed ({status})");
        }
        let Some(thread) = self.thread else { return Ok(()) };
        thread.join().map_err(|_| anyhow!("a peer thread panicked"))?
    }
}

/// The other half of [`Partner::process`].
pub fn serve_parent(mut session: Session, rank: usize) -> Result<()> {
    // If the leader is dead already, the write fails.
    set_parent_process_death_signal(Some(Signal::KILL))?;
    writeln!(io::stdout(), "{}", session.endpoint.address())?;
    let leader = session.endpoint.accept();
    if let Err(error) = session.follow(leader, rank) {
        // Before the endpoint closes, since the leader ends this process as soon as it sees that.
        eprintln!("weft: peer {rank}: {error:#}");
        process::exit(1);
    }
    Ok(())
}
