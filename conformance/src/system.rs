//! What the kernel says about this process, and waiting that cannot hang.

use std::{
    fs,
    os::fd::AsFd,
    thread,
    time::{Duration, Instant},
};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// How long anything that must happen may take, on a slow and busy machine.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);

/// How long a case watches for something that must not happen.
pub(crate) const GLANCE: Duration = Duration::from_millis(40);

/// Repeats `step` until it is true, and fails the case if that takes longer than [`PATIENCE`].
#[track_caller]
pub(crate) fn until(what: &str, mut step: impl FnMut() -> bool) {
    let start = Instant::now();
    while !step() {
        let waited = start.elapsed();
        assert!(waited < PATIENCE, "waited {PATIENCE:?} in vain for {what}");
        if waited > Duration::from_micros(300) {
            thread::sleep((waited / 16).min(Duration::from_millis(2)));
        }
    }
}

/// Repeats `step` for a [`GLANCE`].
pub(crate) fn for_a_glance(mut step: impl FnMut()) {
    let start = Instant::now();
    until("a glance to pass", || {
        step();
        start.elapsed() > GLANCE
    });
}

/// Whether `fd` becomes readable within `time`.
pub(crate) fn readable(fd: impl AsFd, time: Duration) -> bool {
    let time = Timespec::try_from(time).expect("a short time");
    let ready = || poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&time));
    rustix::io::retry_on_intr(ready).expect("polling a descriptor") > 0
}

/// How many descriptors are open.
pub(crate) fn descriptors() -> usize {
    fs::read_dir("/proc/self/fd").expect("/proc is mounted").count()
}
