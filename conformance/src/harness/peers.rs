//! A case's peers: processes, or threads where the provider reaches no further.
//!
//! A peer's process runs the same case function as its lead. At each [`Context::group`] it takes the
//! peer's closure and the lead takes the other, so code outside the closures runs in both and must
//! only prepare values. Peers stay for the next group unless they were killed.

use std::{
    io::{self, Read, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::{net::UnixStream, process::ExitStatusExt},
    },
    process::{self, Child},
    thread,
};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use weft::Address;
use weft_core::Reach;

use super::{
    Context, Outcome,
    context::{Role, conclude},
    skip,
};

const SYNC: u64 = u64::from_le_bytes(*b"sync....");
const DONE: u64 = u64::from_le_bytes(*b"done....");

/// A line to another party of the case, which does not go through Weft.
pub(crate) struct Other {
    line: UnixStream,
    process: Option<Child>,
    killed: bool,
}

impl Other {
    fn new(line: UnixStream) -> Self {
        Self { line, process: None, killed: false }
    }

    fn spawn(role: &Role) -> io::Result<Self> {
        let (line, theirs) = UnixStream::pair()?;
        let process = role.command().stdin(OwnedFd::from(theirs)).spawn()?;
        Ok(Self { process: Some(process), ..Self::new(line) })
    }

    #[track_caller]
    fn write(&mut self, bytes: &[u8]) {
        self.line.write_all(bytes).expect("the other party is alive");
    }

    #[track_caller]
    fn read<const N: usize>(&mut self) -> [u8; N] {
        let mut bytes = [0; N];
        if self.line.read_exact(&mut bytes).is_err() {
            match &mut self.process {
                Some(process) => panic!("a peer ended with {:?}", process.wait()),
                // The lead has ended, and the runner will say how.
                None => process::exit(0),
            }
        }
        bytes
    }

    #[track_caller]
    pub(crate) fn tell(&mut self, word: u64) {
        self.write(&word.to_le_bytes());
    }

    #[track_caller]
    pub(crate) fn hear(&mut self) -> u64 {
        u64::from_le_bytes(self.read())
    }

    /// Returns once both have called it. Neither calls Weft meanwhile.
    #[track_caller]
    pub(crate) fn sync(&mut self) {
        self.tell(SYNC);
        assert_eq!(self.hear(), SYNC, "the two parties are out of step");
    }

    /// The other's address, for ours.
    pub(crate) fn swap(&mut self, ours: Address) -> weft::Result<Address> {
        self.write(&ours.to_bytes());
        Address::from_bytes(&self.read::<{ Address::LEN }>())
    }

    /// Makes no call until the lead kills this peer.
    pub(crate) fn await_death(&mut self) -> ! {
        panic!("heard {} while waiting to be killed", self.hear())
    }

    /// In a forked child: returns once the lead has hung up. It neither allocates nor locks.
    pub(crate) fn await_hang_up(&mut self) {
        while self.line.read(&mut [0]).is_ok_and(|read| read > 0) {}
    }

    fn signal(&self, signal: Signal) -> Pid {
        let pid = Pid::from_child(self.process.as_ref().expect("the case needs processes"));
        kill_process(pid, signal).expect("signalling a child");
        pid
    }

    /// `kill -9`, and returns once the process is gone.
    pub(crate) fn kill(&mut self) {
        self.signal(Signal::KILL);
        let status = self.process.take().and_then(|mut process| process.wait().ok());
        let signal = status.as_ref().and_then(ExitStatusExt::signal);
        assert_eq!(signal, Some(libc::SIGKILL), "the peer had already ended: {status:?}");
        self.killed = true;
    }

    pub(crate) fn is_killed(&self) -> bool {
        self.killed
    }

    /// Returns once every thread of the process is stopped.
    pub(crate) fn stop(&mut self) {
        let status = waitpid(Some(self.signal(Signal::STOP)), WaitOptions::UNTRACED);
        assert!(matches!(status, Ok(Some((_, status))) if status.stopped()), "{status:?}");
    }

    pub(crate) fn resume(&mut self) {
        self.signal(Signal::CONT);
    }
}

/// The processes of a case, as one of them sees it.
#[derive(Default)]
pub(super) struct Troupe {
    /// The lead's peers by rank, or a peer's lead.
    others: Vec<Other>,
    groups: u64,
    /// In a peer: the next group that it plays in, once the lead has said.
    cue: Option<u64>,
}

impl Context {
    /// Skips the case if its peers would be threads.
    pub(crate) fn needs_processes(&self) -> Outcome {
        match self.info.reach {
            Reach::Process => skip("the provider reaches no other process"),
            _ => Ok(()),
        }
    }

    /// Runs `lead` here, and `peer` in each of `count` peers, which are numbered from 0.
    pub(crate) fn group(
        &self,
        count: usize,
        lead: impl FnOnce(&mut [Other]) -> Outcome,
        peer: impl Fn(usize, &mut Other) -> Outcome + Sync,
    ) -> Outcome {
        let play = |rank, other: &mut Other| match peer(rank, other) {
            Ok(()) => other.tell(DONE),
            stopped => conclude(stopped),
        };
        let direct = |others: &mut [Other]| {
            // Not returned, because the peers may never end.
            lead(others).unwrap_or_else(|stop| conclude(Err(stop)));
            for other in others.iter_mut().filter(|other| !other.killed) {
                assert_eq!(other.hear(), DONE, "the two parties are out of step");
            }
        };
        if self.info.reach == Reach::Process {
            thread::scope(|scope| {
                let start = |rank| {
                    let (ours, theirs) = UnixStream::pair().expect("a pair of sockets");
                    scope.spawn(move || play(rank, &mut Other::new(theirs)));
                    Other::new(ours)
                };
                direct(&mut (0..count).map(start).collect::<Vec<_>>());
            });
            return Ok(());
        }
        let Troupe { others, groups, cue } = &mut *self.troupe.lock().expect("a panic exits");
        *groups += 1;
        if let Some(rank) = self.role.rank.checked_sub(1) {
            if others.is_empty() {
                let line = io::stdin().as_fd().try_clone_to_owned().expect("standard input");
                others.push(Other::new(line.into()));
            }
            if *cue.get_or_insert_with(|| others[0].hear()) == *groups {
                *cue = None;
                play(rank, &mut others[0]);
            }
            return Ok(());
        }
        for at in 0..count {
            let role = Role { rank: at + 1, ..self.role.clone() };
            let spawn = || Other::spawn(&role).expect("starting a peer");
            match others.get_mut(at) {
                None => others.push(spawn()),
                Some(other) if other.killed => *other = spawn(),
                Some(_) => {}
            }
            others[at].tell(*groups);
        }
        direct(&mut others[..count]);
        Ok(())
    }
}
