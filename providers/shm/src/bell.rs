//! How a ring that nobody watches gets attention.
//!
//! The waiting end makes a [`Request`], runs the heavy barrier and looks once more. The other end
//! publishes, runs the light barrier and checks its [`Duty`]. So either the look finds the news, or
//! the check finds the request and rings the waiter's [`Bell`].

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crate::{
    area::{Area, fence},
    cpu::Barrier,
};

/// A numbered request to be rung once. Only the waiting end writes the word, so its line stays in
/// the other end's cache.
pub struct Request {
    word: Area,
    number: u64,
    standing: bool,
}

impl Request {
    pub fn new(word: Area) -> Self {
        Self { word, number: 0, standing: false }
    }

    /// Asks to be rung. True if the request is new, and so needs the heavy barrier.
    pub fn make(&mut self) -> bool {
        if self.standing {
            return false;
        }
        self.standing = true;
        self.number += 1;
        // SAFETY: the area is one word.
        unsafe { self.word.word(0) }.store(self.number, Relaxed);
        true
    }

    /// Notes that the bell rang, which may have used the request up.
    pub fn answered(&mut self) {
        self.standing = false;
    }
}

/// The other end of a [`Request`].
pub struct Duty {
    word: Area,
    done: u64,
    barrier: Barrier,
}

impl Duty {
    pub fn new(word: Area, barrier: Barrier) -> Self {
        Self { word, done: 0, barrier }
    }

    /// Whether what was just published must be announced.
    #[inline(always)]
    pub fn is_due(&mut self) -> bool {
        self.barrier.light();
        // SAFETY: the area is one word.
        let asked = unsafe { self.word.word(0) }.load(Relaxed);
        let due = asked != self.done;
        if due {
            self.done = asked;
        }
        due
    }
}

/// An endpoint's doorbell: a bit for each connection, under one word that sums them up.
pub struct Bell(Area);

const SUMMARY: usize = 0;
const ASLEEP: usize = 8;
const GROUPS: usize = 64;

impl Bell {
    /// Connections whose ids differ by a multiple of this share a bit.
    pub const BITS: usize = 64 * 64;
    /// Its size in bytes.
    pub const SIZE: usize = GROUPS + Self::BITS / 8;

    pub fn new(area: Area) -> Self {
        Self(area.part(0, Self::SIZE))
    }

    /// Rings for connection `id`. True if the owner must also be woken.
    ///
    /// No ringer relies on another to finish the job, since any of them may be stopped or killed.
    pub fn ring(&self, id: usize) -> bool {
        let group = id % Self::BITS / 64;
        // SAFETY: these words lie within `SIZE`.
        unsafe {
            // Acquired by `answer`.
            self.0.word(GROUPS + 8 * group).fetch_or(1 << (id % 64), Release);
            self.0.word(SUMMARY).fetch_or(1 << group, Release);
            // Pairs with the fence in `sleep`.
            fence(SeqCst);
            self.0.word(ASLEEP).load(Relaxed) != 0
        }
    }

    /// Whether there is anything to [`answer`](Self::answer).
    #[inline(always)]
    pub fn has_rung(&self) -> bool {
        // SAFETY: the word lies within `SIZE`.
        unsafe { self.0.word(SUMMARY) }.load(Relaxed) != 0
    }

    /// Clears the bits that are set, and yields their numbers.
    pub fn answer(&self) -> impl Iterator<Item = usize> + use<> {
        let area = self.0;
        // SAFETY: the summary and its 64 groups lie within `SIZE`.
        let take = move |at| ones(unsafe { area.word(at) }.swap(0, Acquire));
        take(SUMMARY)
            .flat_map(move |group| take(GROUPS + 8 * group).map(move |bit| 64 * group + bit))
    }

    /// Asks ringers to wake the owner. False if one has rung already.
    pub fn sleep(&self) -> bool {
        self.set_asleep(true);
        fence(SeqCst);
        !self.has_rung()
    }

    /// Spares ringers the system call again.
    pub fn rise(&self) {
        self.set_asleep(false);
    }

    fn set_asleep(&self, asleep: bool) {
        // SAFETY: the word lies within `SIZE`.
        unsafe { self.0.word(ASLEEP) }.store(asleep.into(), Relaxed);
    }
}

fn ones(mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let bit = (word != 0).then(|| word.trailing_zeros() as usize);
        word &= word.wrapping_sub(1);
        bit
    })
}
