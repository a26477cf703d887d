//! Fork, signals and limits. Each test has a process to itself.

use std::{
    fs::{self, File},
    io::{Read, Write},
    panic::{self, AssertUnwindSafe},
    process::Command,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use rustix::process::{self, Pid, Resource, Rlimit, Signal, WaitOptions};
use weft_core::{ErrorKind, Reach};

use super::*;
use crate::fork_generation;

/// Runs the calling test again in a process of its own, and `test` there.
fn alone(test: impl FnOnce()) {
    if std::env::var_os("WEFT_TEST_ALONE").is_some() {
        // SAFETY: restoring the default action, which Rust's runtime changed, has no requirements.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        return test();
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", thread::current().name().unwrap()]);
    let output = command.env("WEFT_TEST_ALONE", "1").output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && text.contains("1 passed"), "{}: {text}", output.status);
}

/// A forked process, killed on drop.
struct Child(Pid);

impl Child {
    fn fork(body: impl FnOnce()) -> Self {
        // SAFETY: under `alone`, the only other thread waits for this one and holds no lock.
        unsafe {
            match libc::fork() {
                0 => libc::_exit(panic::catch_unwind(AssertUnwindSafe(body)).is_err().into()),
                pid => Self(Pid::from_raw(pid).unwrap()),
            }
        }
    }

    /// Forks a process that opens an endpoint and runs `body` on it.
    fn serving(open: impl FnOnce() -> End, body: impl FnOnce(&mut End)) -> (Self, Address) {
        let (mut reader, mut writer) = std::io::pipe().unwrap();
        let child = Self::fork(move || {
            let mut end = open();
            writer.write_all(&end.address().to_bytes()).unwrap();
            drop(writer);
            body(&mut end);
        });
        let mut bytes = [0; Address::LEN];
        reader.read_exact(&mut bytes).unwrap();
        (child, Address::from_bytes(&bytes).unwrap())
    }

    fn signal(&self, signal: Signal) {
        process::kill_process(self.0, signal).unwrap();
    }

    fn stop(&self) {
        self.signal(Signal::STOP);
        process::waitpid(Some(self.0), WaitOptions::UNTRACED).unwrap();
    }

    fn succeeds(self) -> bool {
        let pid = std::mem::ManuallyDrop::new(self).0;
        let (_, status) = process::waitpid(Some(pid), WaitOptions::empty()).unwrap().unwrap();
        status.exit_status() == Some(0)
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        let _ = process::waitpid(Some(self.0), WaitOptions::empty());
    }
}

fn echo(end: &mut End) {
    loop {
        run([end], |[end]| !end.messages.is_empty());
        let blob = end.messages.remove(0);
        end.links.send(end.link(), blob);
    }
}

fn limit_descriptors(limit: Option<u64>) {
    let maximum = process::getrlimit(Resource::Nofile).maximum;
    process::setrlimit(Resource::Nofile, Rlimit { current: limit.or(maximum), maximum }).unwrap();
}

/// Takes every free descriptor.
fn hog() -> Vec<File> {
    limit_descriptors(Some(64));
    std::iter::from_fn(|| File::open("/dev/null").ok()).collect()
}

#[test]
fn a_stopped_process_is_alive_and_a_killed_one_is_not() {
    alone(|| {
        for (open, reach) in [End::near, End::far].into_iter().zip([Reach::Host, Reach::Network]) {
            let (child, address) = Child::serving(|| open(impatient()), echo);
            let mut end = open(impatient());
            child.stop();
            let link = end.dial(address);
            end.send(link, b"wake up");
            run_for([&mut end], Duration::from_secs(3));
            assert_eq!(end.story, "");
            child.signal(Signal::CONT);
            run([&mut end], |[end]| end.story == "UM");
            assert_eq!(end.up[0].2.reach, reach);
            drop(child);
            // Writing to the dead would raise SIGPIPE.
            (0..3).for_each(|_| end.send(link, b"hello?"));
            run([&mut end], |[end]| end.story == "UMDG" && end.is_empty());
            assert_says(&end.down[0], ErrorKind::PeerLost, "exited");
        }
    });
}

#[test]
fn a_client_that_cannot_be_dialled_and_is_killed_with_bytes_unread_is_lost_within_a_second() {
    alone(|| {
        let mut server = End::far(no_network());
        let name = server.listen("127.0.0.1:0");
        let visit = |client: &mut End| {
            client.dial_name(&name);
            echo(client);
        };
        let (child, _) = Child::serving(|| End::far(no_network()), visit);
        run([&mut server], |[server]| watches(server));
        child.stop();
        server.send(server.link(), b"never read");
        run([], |_| server.carrier().silence().is_none());
        drop(child);
        // Its kernel has reset the connection, as a firewall would.
        run([], |_| shows(server.carrier(), PollFlags::ERR));
        let start = now();
        run([&mut server], |[server]| server.story == "UDG" && server.is_empty());
        assert!(now() - start < Duration::from_secs(1));
        assert_says(&server.down[0], ErrorKind::PeerLost, "exited");
    });
}

#[test]
fn a_forked_child_does_not_hide_its_parents_death() {
    alone(|| {
        for open in [End::near, End::far] {
            let (mut until_the_end, writer) = std::io::pipe().unwrap();
            let mut writer = Some(writer);
            let (child, address) = Child::serving(
                || open(options()),
                |end| {
                    writer = None;
                    run([end], |[end]| end.story == "U");
                    let _heir = Child::fork(|| drop(until_the_end.read(&mut [0])));
                    end.send(end.link(), b"forked");
                    echo(end);
                },
            );
            let mut end = open(options());
            end.dial(address);
            run([&mut end], |[end]| end.story == "UM");
            drop(child);
            run([&mut end], |[end]| end.story == "UMDG");
            // The grandchild still has the pipe's only other end, so it lived throughout.
            drop(until_the_end);
            writer.unwrap().write_all(b"!").unwrap();
        }
    });
}

#[test]
fn a_forked_child_that_uses_and_drops_its_copy_harms_nothing() {
    alone(|| {
        for (mut a, mut b) in pairs() {
            let scratch = Scratch::new();
            a.listen(&scratch.path());
            connect(&mut a, &mut b);
            b.send(b.link(), b"for the parent");
            let (generation, mut copy) = (fork_generation(), Some(a));
            let child = Child::fork(|| {
                let mut a = copy.take().unwrap();
                assert_ne!(fork_generation(), generation);
                a.links.close(a.link(), "from the child");
                a.links.poll(now(), &mut Vec::new());
                drop(a);
                connect(&mut End::near(options()), &mut End::near(options()));
            });
            assert!(child.succeeds() && fs::exists(scratch.path()).unwrap());
            let mut a = copy.unwrap();
            run([&mut a], |[a]| a.story == "UM");
            converse(&mut a, &mut b);
            assert_eq!((&*b.story, fork_generation()), ("UM", generation));
        }
    });
}

#[test]
fn a_storm_of_signals_disturbs_nothing() {
    static CAUGHT: AtomicU32 = AtomicU32::new(0);
    extern "C" fn count(_: i32) {
        CAUGHT.fetch_add(1, Relaxed);
    }
    alone(|| {
        // A forked child has one thread, which therefore gets every signal.
        let child = Child::fork(|| {
            let period = libc::timeval { tv_sec: 0, tv_usec: 200 };
            // SAFETY: the handler only counts, and both structures are valid for their calls.
            unsafe {
                // Without SA_RESTART, so that calls are interrupted.
                let sa_sigaction = count as *const () as usize;
                let action = libc::sigaction { sa_sigaction, ..std::mem::zeroed() };
                libc::sigaction(libc::SIGALRM, &action, std::ptr::null_mut());
                let timer = libc::itimerval { it_interval: period, it_value: period };
                libc::setitimer(libc::ITIMER_REAL, &timer, std::ptr::null_mut());
            }
            while CAUGHT.load(Relaxed) < 500 {
                for (mut a, mut b) in pairs() {
                    connect(&mut a, &mut b);
                    converse(&mut a, &mut b);
                }
            }
        });
        assert!(child.succeeds());
    });
}

#[test]
fn without_descriptors_a_connect_fails_clearly_and_a_later_one_works() {
    alone(|| {
        for (mut a, mut b) in pairs() {
            let mut files = hog();
            assert_says(&Links::open(options()).err().unwrap(), ErrorKind::Exhausted, "ulimit -n");
            a.dial(b.address());
            run([&mut a], |[a]| a.story == "DG");
            assert_says(&a.down[0], ErrorKind::Exhausted, "ulimit -n");

            // Enough to dial, and none to accept.
            files.pop();
            a.dial(b.address());
            run([&mut a, &mut b], |[a, b]| a.story == "DGDG" && !b.is_readable() && b.is_empty());
            assert_says(&a.down[1], ErrorKind::Exhausted, "`ulimit -n` there");

            drop(files);
            connect(&mut a, &mut b);
        }
    });
}

#[test]
fn descriptors_that_do_not_fit_take_the_link_down_with_the_reason_at_both_ends() {
    alone(|| {
        let (mut a, mut b) = (End::near(options()), End::near(options()));
        connect(&mut a, &mut b);
        a.send(a.link(), b"before");
        let descriptors = (0..3).map(|_| File::open("/dev/null").unwrap().into()).collect();
        a.links.send(a.link(), Blob { bytes: vec![1], descriptors });
        let mut files = hog();
        files.pop();
        run([&mut a, &mut b], |[a, b]| a.story == "UDG" && b.story == "UMDG");
        assert_says(&b.down[0], ErrorKind::Exhausted, "ulimit -n");
        assert_says(&a.down[0], ErrorKind::PeerLost, "ulimit -n");
        drop(files);
        connect(&mut a, &mut b);
    });
}

#[test]
fn a_burst_of_a_thousand_diallers_all_get_in() {
    alone(|| {
        limit_descriptors(None);
        if process::getrlimit(Resource::Nofile).current.is_some_and(|limit| limit < 8000) {
            return eprintln!("skipped: needs `ulimit -Hn` of 8000");
        }
        for open in [End::near, End::far] {
            let mut server = open(options());
            server.links.door.max_callers = 256;
            let mut clients: Vec<_> = (0..1000).map(|_| open(no_network())).collect();
            if clients[0].address().host() == server.address().host() {
                server.links.door.sockets().for_each(|s| rustix::net::listen(s, 100).unwrap());
            }
            clients.iter_mut().for_each(|client| _ = client.dial(server.address()));
            let backed_off = clients.iter().filter(|c| c.links.connections.is_empty()).count();
            assert!(backed_off > 800 || clients[0].address().host() != server.address().host());
            run([&mut server], |[server]| {
                clients.iter_mut().for_each(|client| _ = client.poll());
                server.up.len() == 1000 && clients.iter().all(|client| client.story == "U")
            });
        }
    });
}

#[test]
fn ten_thousand_peers_come_and_go_without_residue() {
    alone(|| {
        let descriptors = || fs::read_dir("/proc/self/fd").unwrap().count();
        let mut server = End::near(options());
        let before = descriptors();
        for n in 0..10_000 {
            let mut client = End::near(no_network());
            connect(&mut client, &mut server);
            match n % 3 {
                0 => client.links.close(client.link(), ""),
                1 => server.links.close(server.link(), ""),
                _ => {}
            }
            drop(client);
            run([&mut server], |[server]| server.is_empty());
        }
        run([&mut server], |[server]| server.links.deadline().is_none());
        assert_eq!((server.gone.len(), descriptors()), (10_000, before));
    });
}
