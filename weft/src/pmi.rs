//! Finding the other processes of a job that `mpiexec` or `srun --mpi=pmi2` started.
//!
//! Both launchers speak version 1.1 of the Process Management Interface on an inherited socket:
//! one line of `key=value` words each way.

use std::{
    env,
    io::{BufRead, BufReader, Read},
    os::{
        fd::{FromRawFd, RawFd},
        unix::net::UnixStream,
    },
    str::FromStr,
    sync::atomic::{AtomicBool, Ordering},
};

use rustix::net::{SendFlags, send};

use crate::{Address, Endpoint, Error, ErrorKind, PeerId, Result};

const MAX_LINE: u64 = 4096;

/// This process's place in a job.
#[derive(Clone, Debug)]
pub struct Job {
    /// This process's number, from 0.
    pub rank: usize,
    /// Every process, by rank. `peers[rank]` is the endpoint itself.
    pub peers: Vec<PeerId>,
}

/// Exchanges addresses with every process of the job, each of which must call this once.
/// It waits for all of them. Peers are dialled on first use.
///
/// It uses up the launcher's connection, so the process cannot also call `MPI_Init`.
///
/// ```no_run
/// let mut endpoint = weft::Fabric::new()?.endpoint()?;
/// let job = weft::pmi::join(&mut endpoint)?;
/// let next = job.peers[(job.rank + 1) % job.peers.len()];
/// endpoint.send(next, 0, b"hello")?;
/// # Ok::<(), weft::Error>(())
/// ```
pub fn join(endpoint: &mut Endpoint) -> Result<Job> {
    static JOINED: AtomicBool = AtomicBool::new(false);
    let (fd, rank, size) = (variable("PMI_FD")?, variable("PMI_RANK")?, variable("PMI_SIZE")?);
    if rank >= size {
        return Err(invalid(format!("PMI_RANK is {rank}, and PMI_SIZE only {size}")));
    }
    if JOINED.swap(true, Ordering::Relaxed) {
        return Err(invalid("a process joins its job once; share the first result".into()));
    }
    let addresses = Launcher::inherit(fd)?.exchange(rank, size, endpoint.address())?;
    let peer =
        |(other, address)| if other == rank { endpoint.id() } else { endpoint.add_peer(address) };
    Ok(Job { rank, peers: addresses.iter().enumerate().map(peer).collect() })
}

fn variable<T: FromStr>(name: &str) -> Result<T> {
    let text = env::var(name).map_err(|_| {
        invalid(format!(
            "{name} is not set; start this program with MPICH's `mpiexec` or `srun --mpi=pmi2`"
        ))
    })?;
    text.trim().parse().map_err(|_| invalid(format!("{name} is {text:?}, not a number")))
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::Invalid, message)
}

struct Launcher(BufReader<UnixStream>);

impl Launcher {
    fn inherit(fd: RawFd) -> Result<Self> {
        // SAFETY: duplicating is harmless for any number, and leaves the original to its owner.
        let copy = unsafe { libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 0) };
        if copy < 0 {
            let doing = format!("using PMI_FD={fd}, which any wrapper program must leave open");
            return Err(Error::os(doing, std::io::Error::last_os_error()));
        }
        // SAFETY: the copy is open, and ours alone.
        Ok(Self(BufReader::new(unsafe { UnixStream::from_raw_fd(copy) })))
    }

    fn exchange(mut self, rank: usize, size: usize, own: Address) -> Result<Vec<Address>> {
        self.ask("init", " pmi_version=1 pmi_subversion=1", "response_to_init")?;
        let reply = self.ask("get_my_kvsname", "", "my_kvsname")?;
        let store = field(&reply, "kvsname").unwrap_or_default();
        self.ask("put", &format!(" kvsname={store} key=weft-{rank} value={own}"), "put_result")?;
        self.ask("barrier_in", "", "barrier_out")?;
        let mut addresses = Vec::new();
        for other in 0..size {
            let reply =
                self.ask("get", &format!(" kvsname={store} key=weft-{other}"), "get_result");
            let address =
                reply.and_then(|reply| field(&reply, "value").unwrap_or_default().parse());
            let doing =
                |error: Error| error.context(format_args!("asking for rank {other}'s address"));
            addresses.push(address.map_err(doing)?);
        }
        self.ask("finalize", "", "finalize_ack")?;
        Ok(addresses)
    }

    /// The launcher's reply, if it is `expected` and reports success.
    fn ask(&mut self, command: &str, arguments: &str, expected: &str) -> Result<String> {
        let failed = |cause: std::io::Error| Error::os("talking to the launcher on PMI_FD", cause);
        let request = format!("cmd={command}{arguments}\n");
        let mut rest = request.as_bytes();
        while !rest.is_empty() {
            let sent =
                rustix::io::retry_on_intr(|| send(self.0.get_ref(), rest, SendFlags::NOSIGNAL));
            rest = &rest[sent.map_err(|errno| failed(errno.into()))?..];
        }
        let mut reply = String::new();
        if (&mut self.0).take(MAX_LINE).read_line(&mut reply).map_err(failed)? == 0 {
            let message = "the launcher hung up; another process of the job may have failed";
            return Err(Error::new(ErrorKind::PeerLost, message));
        }
        let success = field(&reply, "rc").is_none_or(|code| code == "0");
        if reply.ends_with('\n') && field(&reply, "cmd") == Some(expected) && success {
            return Ok(reply);
        }
        // A value may be an address, which is a secret.
        let shown = reply.split(" value=").next().unwrap_or_default().trim_end();
        let shown: String = shown.chars().take(200).collect();
        let message = format!("the launcher answered PMI's {command} with {shown:?}");
        Err(Error::new(ErrorKind::Protocol, message))
    }
}

fn field<'a>(line: &'a str, key: &str) -> Option<&'a str> {
    line.split_whitespace().find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
}

#[cfg(test)]
mod tests {
    use std::{io::Write, net::Shutdown};

    use weft_link::{Links, Options};

    use super::*;

    const OPENING: &str = "cmd=response_to_init rc=0\ncmd=my_kvsname kvsname=7.0\n\
                           cmd=put_result rc=0 msg=success\ncmd=barrier_out\n";

    fn address() -> Address {
        Links::open(Options { network: false, ..Options::default() }).unwrap().address()
    }

    /// Rank 1 of 2 talks to a launcher that says `replies`. Also returns what it was asked.
    fn exchange(own: Address, replies: &str) -> (Result<Vec<Address>>, String) {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        theirs.write_all(replies.as_bytes()).unwrap();
        theirs.shutdown(Shutdown::Write).unwrap();
        let result = Launcher(BufReader::new(ours)).exchange(1, 2, own);
        let mut asked = String::new();
        let _ = theirs.read_to_string(&mut asked);
        (result, asked)
    }

    #[test]
    fn addresses_come_back_by_rank() {
        let all = [address(), address()];
        let values = all.map(|address| format!("cmd=get_result rc=0 value={address}\n")).concat();
        let (result, asked) = exchange(all[1], &format!("{OPENING}{values}cmd=finalize_ack\n"));
        assert_eq!(result.unwrap(), all);
        assert!(asked.contains(&format!("\ncmd=put kvsname=7.0 key=weft-1 value={}\n", all[1])));
        assert!(asked.ends_with("key=weft-1\ncmd=finalize\n"));
    }

    #[test]
    fn a_launcher_that_fails_or_talks_nonsense_is_an_error() {
        let cases = [
            (String::new(), "hung up"),
            ("cmd=response_to_init rc=-1\n".into(), "rc=-1"),
            ("\x1b".repeat(10_000), r"\u{1b}"),
            (format!("{OPENING}cmd=get_result rc=1\n"), "rank 0's address"),
            (format!("{OPENING}cmd=get_result rc=0 value=00\n"), "malformed address"),
        ];
        for (replies, words) in cases {
            let error = exchange(address(), &replies).0.unwrap_err().to_string();
            assert!(error.contains(words) && error.len() < 2000, "{error}");
        }
    }
}
