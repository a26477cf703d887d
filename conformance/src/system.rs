//! What the kernel says about this process, and waiting that cannot hang.

use std::{
    fs,
    os::fd::AsFd,
    ptr::{self, NonNull},
    thread,
    time::{Duration, Instant},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    mm::{MapFlags, ProtFlags, mmap_anonymous, munmap},
    process::{Resource, Rlimit, getrlimit, setrlimit},
};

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

/// Repeats `step` for a [`GLANCE`], of which one stall of this thread takes only a small part.
pub(crate) fn for_a_glance(mut step: impl FnMut()) {
    let (mut watched, mut last) = (Duration::ZERO, Instant::now());
    until("a glance to pass", || {
        step();
        let before = std::mem::replace(&mut last, Instant::now());
        watched += (last - before).min(GLANCE / 8);
        watched > GLANCE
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

/// How many mappings there are.
pub(crate) fn mappings() -> usize {
    fs::read_to_string("/proc/self/maps").expect("/proc is mounted").lines().count()
}

/// The first word of a field of `/proc/self/status`.
pub(crate) fn status(field: &str) -> String {
    let all = fs::read_to_string("/proc/self/status").expect("/proc is mounted");
    let value = all.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    value.and_then(|value| value.split_whitespace().next()).expect("a known field").into()
}

/// A size in `/proc/self/status`, in bytes.
pub(crate) fn memory(field: &str) -> usize {
    status(field).parse::<usize>().expect("a size in KiB") << 10
}

/// Makes what this process has mapped and resident depend only on what it does from here on.
pub(crate) fn steady_memory() {
    // The kernel may otherwise round any part of the heap up to 2 MiB, at any time.
    let _ = rustix::thread::disable_transparent_huge_pages(true);
    // The first thread's stack is mapped as it grows.
    std::hint::black_box(&mut [0_u8; 512 << 10]);
    // A thread maps its signal stack and its arena when it first runs, which is before it first sleeps.
    until("the other threads to sleep", || {
        let threads = fs::read_dir("/proc/self/task").expect("/proc is mounted").flatten();
        let states = threads.filter_map(|task| fs::read_to_string(task.path().join("status")).ok());
        states.filter(|status| !status.contains("State:\tS")).count() <= 1
    });
}

/// Sets a soft limit, at most to the hard one, and returns what it was. `None` is unlimited.
pub(crate) fn set_limit(resource: Resource, soft: Option<u64>) -> Option<u64> {
    let Rlimit { current, maximum } = getrlimit(resource);
    let new = Rlimit { current: soft.into_iter().chain(maximum).min(), maximum };
    setrlimit(resource, new).expect("a limit within the hard one");
    current
}

/// Fresh pages, which are unmapped on drop.
pub(crate) struct Pages(pub(crate) NonNull<[u8]>);

// SAFETY: the mapping belongs to this value alone.
unsafe impl Send for Pages {}
// SAFETY: a shared `Pages` lends nothing.
unsafe impl Sync for Pages {}

impl Pages {
    /// Maps `len` bytes, at `hint` if that is free.
    pub(crate) fn new(hint: usize, len: usize) -> Self {
        let (rights, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::NORESERVE);
        // SAFETY: without `FIXED`, no existing mapping is replaced.
        let start = unsafe {
            mmap_anonymous(
                ptr::without_provenance_mut(hint),
                len,
                rights,
                flags | MapFlags::PRIVATE,
            )
        };
        let start = NonNull::new(start.expect("address space").cast()).expect("not null");
        Self(NonNull::slice_from_raw_parts(start, len))
    }
}

impl AsMut<[u8]> for Pages {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: the pages are mapped, and the borrow is exclusive.
        unsafe { self.0.as_mut() }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no borrow outlives this value.
        let _ = unsafe { munmap(self.0.as_ptr().cast(), self.0.len()) };
    }
}
