//! Runs the other side of an example: this same program, in a second process.

use std::{
    env,
    io::{self, BufRead, BufReader},
    process::{Child, Command, Stdio},
};

pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const ROLE: &str = "WEFT_EXAMPLE_PEER";

/// Whether this is the second process.
pub fn is_peer() -> bool {
    env::var_os(ROLE).is_some()
}

/// In the second process: tells the first where to connect. The process ends with the first.
pub fn announce(address: impl std::fmt::Display) {
    println!("{address}");
    std::thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        std::process::exit(0);
    });
}

/// The second process, which ends when this is dropped.
pub struct Peer {
    child: Child,
    /// What it announced.
    pub address: String,
}

impl Peer {
    /// Starts it with this process's arguments.
    pub fn start() -> Result<Self> {
        let mut command = Command::new(env::current_exe()?);
        command.args(env::args_os().skip(1)).env(ROLE, "1");
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let mut peer = Self { child, address: String::new() };
        let output = BufReader::new(peer.child.stdout.take().ok_or("no pipe")?);
        peer.address = output.lines().next().ok_or("the second process failed to start")??;
        Ok(peer)
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.child.wait();
    }
}
