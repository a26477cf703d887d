//! Frames that have been sent and not yet acknowledged, kept to be sent again after a reconnect.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use crate::{
    outbox::{Body, Queued},
    wire::Head,
};

/// No frame starts while a peer's log holds this much.
const LIMIT: usize = 4 << 20;
/// An empty log keeps its memory for this long.
const LINGER: Duration = Duration::from_millis(100);
/// The largest chunk that small frames share.
const CHUNK: usize = 64 << 10;

/// The sizes of a frame.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Shape {
    head: u32,
    /// The length of the body if it was copied, else `KEPT`.
    body: u32,
}

const KEPT: u32 = u32::MAX;

impl Shape {
    fn copied(self) -> usize {
        (self.head + if self.body == KEPT { 0 } else { self.body }) as usize
    }
}

#[derive(Default)]
pub(crate) struct Log {
    /// Runs of frames of one shape, oldest first, and then the latest, which may be empty.
    runs: VecDeque<(Shape, usize)>,
    latest: (Shape, usize),
    /// Their heads and copied bodies, end to end, in full chunks and then the open one.
    full: VecDeque<Vec<u8>>,
    open: Vec<u8>,
    /// How much of the open one is in use. Chunks keep their lengths, so that room needs no zeroing.
    used: usize,
    /// How many bytes at the front of the first chunk have been acknowledged.
    released: usize,
    spares: Vec<Vec<u8>>,
    kept: VecDeque<Body>,
    /// The bytes that are copied, or are kept and belong to no operation.
    size: usize,
    trim_at: Option<Instant>,
}

impl Log {
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.size >= LIMIT
    }

    pub fn keeps_bodies(&self) -> bool {
        !self.kept.is_empty()
    }

    pub fn copy(&mut self, head: &[u8], body: &[u8]) {
        let (front, back) = self.room(head.len(), body.len());
        front.copy_from_slice(head);
        back.copy_from_slice(body);
    }

    /// Adds a frame, and returns the places to copy its head and its body to.
    #[inline(always)]
    pub fn room(&mut self, head: usize, body: usize) -> (&mut [u8], &mut [u8]) {
        self.append(Shape { head: head as u32, body: body as u32 }, head + body).split_at_mut(head)
    }

    pub fn keep(&mut self, head: &[u8], body: Body) {
        self.append(Shape { head: head.len() as u32, body: KEPT }, head.len())
            .copy_from_slice(head);
        self.size += body.owned();
        self.kept.push_back(body);
    }

    #[inline(always)]
    fn append(&mut self, shape: Shape, len: usize) -> &mut [u8] {
        if self.latest.0 != shape {
            self.end_run();
            self.latest.0 = shape;
        }
        self.latest.1 += 1;
        if self.open.len() < self.used + len {
            self.open_chunk(len);
        }
        let start = self.used;
        (self.used, self.size) = (start + len, self.size + len);
        &mut self.open[start..][..len]
    }

    #[inline(never)]
    fn end_run(&mut self) {
        self.runs.extend(Some(std::mem::take(&mut self.latest)).filter(|(_, count)| *count > 0));
    }

    #[inline(never)]
    fn open_chunk(&mut self, len: usize) {
        let size = len.max(self.size.clamp(256, CHUNK));
        let spare = self.spares.pop().filter(|spare| spare.capacity() >= size);
        let mut chunk = spare.unwrap_or_else(|| vec![0; size]);
        chunk.resize(size.max(chunk.len()), 0);
        self.open.truncate(std::mem::take(&mut self.used));
        self.full.push_back(std::mem::replace(&mut self.open, chunk));
    }

    /// Drops the oldest `frames`, and passes on the bodies that were kept.
    pub fn release(&mut self, mut frames: usize, mut released: impl FnMut(Body)) {
        self.end_run();
        while let Some((shape, count)) = self.runs.front_mut().filter(|_| frames > 0) {
            let some = frames.min(*count);
            self.released += some * shape.copied();
            self.size -= some * shape.copied();
            for body in self.kept.drain(..if shape.body == KEPT { some } else { 0 }) {
                self.size -= body.owned();
                released(body);
            }
            (frames, *count) = (frames - some, *count - some);
            if *count == 0 {
                self.runs.pop_front();
            }
        }
        while self.full.front().is_some_and(|chunk| chunk.len() <= self.released)
            && let Some(chunk) = self.full.pop_front()
        {
            self.released -= chunk.len();
            self.spares.push(chunk);
        }
        if self.runs.is_empty() {
            (self.used, self.released) = (0, 0);
        }
        self.trim_at = None;
    }

    /// Gives back the memory of a burst that is over, and returns when to look again.
    pub fn trim(&mut self, now: Instant) -> Option<Instant> {
        let held = || self.spares.iter().chain([&self.open]).map(Vec::capacity).sum::<usize>();
        if self.size > 0 || held() <= 4096 {
            return None;
        }
        if *self.trim_at.get_or_insert(now + LINGER) <= now {
            *self = Self::default();
        }
        self.trim_at
    }

    /// Empties the log into frames to send again, oldest first.
    pub fn rewind(&mut self) -> Vec<Queued> {
        self.end_run();
        let Self { runs, full, open, released, mut kept, .. } = std::mem::take(self);
        let copies = full.into_iter().chain([open]).collect::<Vec<_>>().concat();
        let mut rest = &copies[released..];
        let mut next = |len: u32| rest.split_off(..len as usize).unwrap_or_default();
        let shapes = runs.into_iter().flat_map(|(shape, count)| std::iter::repeat_n(shape, count));
        let frames = shapes.map(|shape| Queued {
            head: Head::copy_of(next(shape.head)),
            body: match shape.body {
                KEPT => kept.pop_front().unwrap_or_default(),
                len => Body::copy_of(next(len)),
            },
        });
        frames.collect()
    }
}
