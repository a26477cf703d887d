//! The `weft` command, run as a script would run it.

mod bench;
mod cat;
mod conform;
mod info;

use std::{
    env, fs,
    io::{BufRead, BufReader, Read},
    path::PathBuf,
    process::{Child, Command, Stdio},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

const WATCHDOG: Duration = Duration::from_secs(60);

/// `weft WORDS` on `provider`, with every stream piped.
fn weft(provider: &str, words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_weft"));
    command.args(words.split_whitespace()).env_clear();
    command.env("FABRIC_PROVIDER", provider).env("FABRIC_BIND", "127.0.0.1");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// A child that is killed if its test fails.
struct Process(Child);

struct Ended {
    ok: bool,
    stdout: Vec<u8>,
    stderr: String,
}

impl Process {
    fn start(command: &mut Command) -> Self {
        Self(command.spawn().unwrap())
    }

    /// Starts a listener at a free port, and returns its name.
    fn listening(provider: &str, subcommand: &str) -> (Self, String) {
        let mut listener =
            Self::start(weft(provider, subcommand).args(["--listen", "127.0.0.1:0"]));
        let line = first_line(listener.0.stderr.as_mut().unwrap());
        let name = line.strip_prefix("weft: listening at ").expect(&line).to_owned();
        (listener, name)
    }

    fn end(mut self) -> Ended {
        let (stdout, stderr) = (self.0.stdout.take().map(drain), self.0.stderr.take().map(drain));
        let start = Instant::now();
        while self.0.try_wait().unwrap().is_none() {
            assert!(start.elapsed() < WATCHDOG, "the command hangs");
            thread::sleep(Duration::from_millis(5));
        }
        let [stdout, stderr] =
            [stdout, stderr].map(|pipe| pipe.map(|pipe| pipe.join().unwrap()).unwrap_or_default());
        let ok = self.0.wait().unwrap().success();
        Ended { ok, stdout, stderr: String::from_utf8(stderr).unwrap() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Ended {
    #[track_caller]
    fn bytes(self) -> Vec<u8> {
        assert!(self.ok, "{}", self.stderr);
        self.stdout
    }

    #[track_caller]
    fn text(self) -> String {
        String::from_utf8(self.bytes()).unwrap()
    }

    #[track_caller]
    fn failed_with(self, cause: &str) {
        assert!(!self.ok && self.stderr.contains(cause), "ok: {}, said: {}", self.ok, self.stderr);
    }
}

fn run(command: &mut Command) -> Ended {
    Process::start(command).end()
}

fn drain(mut pipe: impl Read + Send + 'static) -> JoinHandle<Vec<u8>> {
    thread::spawn(move || {
        let mut bytes = Vec::new();
        pipe.read_to_end(&mut bytes).unwrap();
        bytes
    })
}

/// Leaves the rest in the pipe.
fn first_line(pipe: &mut (impl Read + std::os::fd::AsFd)) -> String {
    use rustix::event::{PollFd, PollFlags, poll};
    let ready = poll(&mut [PollFd::new(pipe, PollFlags::IN)], Some(&WATCHDOG.try_into().unwrap()));
    assert_eq!(ready, Ok(1), "the command prints nothing");
    BufReader::with_capacity(1, pipe).lines().next().expect("the command ended").unwrap()
}

/// A directory that is removed on drop.
struct Scratch(PathBuf);

impl Scratch {
    fn new() -> Self {
        let path = env::temp_dir().join(format!("weft-command-{:x}", fastrand::u64(..)));
        fs::create_dir(&path).unwrap();
        Self(path)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}
