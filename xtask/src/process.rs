//! Commands that cannot hang a task or outlive it.

use std::{
    io::{self, Read},
    os::unix::process::CommandExt,
    process::{Child, Command, ExitStatus, Stdio},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};

/// Runs `command` with our standard output and error, and fails unless it succeeds within `limit`.
pub fn run(command: &mut Command, limit: Duration) -> Result<()> {
    Running::start(command)?.finish(limit).map(drop)
}

/// As [`run`], but returns the standard output. What it printed is shown only if it fails.
pub fn output(command: &mut Command, limit: Duration) -> Result<String> {
    Running::captured(command)?.finish(limit)
}

/// A command in a process group of its own, which is killed on drop.
pub struct Running {
    child: Child,
    name: String,
    stdout: Option<JoinHandle<String>>,
    stderr: Option<JoinHandle<String>>,
}

impl Running {
    /// Starts `command`, with no standard input.
    pub fn start(command: &mut Command) -> Result<Self> {
        let name = format!("{command:?}");
        // Ctrl-C does not reach another process group, so the child is told when we die.
        let follow = || {
            // SAFETY: this `prctl` takes no pointer.
            match unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGTERM) } {
                0 => Ok(()),
                _ => Err(io::Error::last_os_error()),
            }
        };
        // SAFETY: `follow` makes one system call and neither allocates nor locks.
        unsafe { command.pre_exec(follow) };
        let spawned = command.stdin(Stdio::null()).process_group(0).spawn();
        let mut child = spawned.with_context(|| format!("starting {name}"))?;
        let (stdout, stderr) = (child.stdout.take().map(drain), child.stderr.take().map(drain));
        Ok(Self { child, name, stdout, stderr })
    }

    /// Starts `command`, and collects what it prints.
    pub fn captured(command: &mut Command) -> Result<Self> {
        Self::start(command.stdout(Stdio::piped()).stderr(Stdio::piped()))
    }

    /// Waits for it to succeed within `limit`, and returns its standard output if that is piped.
    pub fn finish(mut self, limit: Duration) -> Result<String> {
        let status = self.wait(limit)?;
        self.kill();
        let [stdout, stderr] = [self.stdout.take(), self.stderr.take()]
            .map(|text| text.and_then(|text| text.join().ok()).unwrap_or_default());
        let Some(status) = status else {
            bail!("{} did not end within {limit:?}\n{stdout}{stderr}", self.name);
        };
        ensure!(status.success(), "{} failed ({status})\n{stdout}{stderr}", self.name);
        Ok(stdout)
    }

    /// How it ended, or `None` if it is still running after `limit`.
    pub fn wait(&mut self, limit: Duration) -> Result<Option<ExitStatus>> {
        let start = Instant::now();
        loop {
            let status = self.child.try_wait()?;
            if status.is_some() || start.elapsed() >= limit {
                return Ok(status);
            }
            thread::sleep(Duration::from_millis(10));
        }
    }

    fn kill(&mut self) {
        // SAFETY: `kill` takes no pointer, and the group is the one made for this child.
        unsafe { libc::kill(-self.child.id().cast_signed(), libc::SIGKILL) };
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if matches!(self.child.try_wait(), Ok(None)) {
            self.kill();
            let _ = self.child.wait();
        }
    }
}

fn drain(mut pipe: impl Read + Send + 'static) -> JoinHandle<String> {
    thread::spawn(move || {
        let mut bytes = Vec::new();
        let _ = pipe.read_to_end(&mut bytes);
        String::from_utf8_lossy(&bytes).into_owned()
    })
}
