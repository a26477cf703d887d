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

#[derive(Clone, Copy)]
struct Entry {
    head: u8,
    /// The length of the body if it was copied, else its place is in `kept`.
    copied: Option<u32>,
}

#[derive(Default)]
pub(crate) struct Log {
    entries: VecDeque<Entry>,
    copies: VecDeque<u8>,
    kept: VecDeque<Body>,
    /// The bytes in `kept` that belong to no operation.
    owned: usize,
    trim_at: Option<Instant>,
}

impl Log {
    #[inline]
    pub fn size(&self) -> usize {
        self.copies.len() + self.owned
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.size() >= LIMIT
    }

    #[inline]
    pub fn copy(&mut self, head: &[u8], body: &[u8]) {
        self.entries.push_back(Entry { head: head.len() as u8, copied: Some(body.len() as u32) });
        self.copies.extend(head);
        self.copies.extend(body);
    }

    pub fn keep(&mut self, head: &[u8], body: Body) {
        self.entries.push_back(Entry { head: head.len() as u8, copied: None });
        self.copies.extend(head);
        self.owned += body.owned();
        self.kept.push_back(body);
    }

    /// Drops the oldest `frames`, and passes on the bodies that were kept.
    pub fn release(&mut self, frames: usize, mut released: impl FnMut(Body)) {
        let mut bytes = 0;
        for entry in self.entries.drain(..frames) {
            bytes += usize::from(entry.head) + entry.copied.unwrap_or(0) as usize;
            if entry.copied.is_none()
                && let Some(body) = self.kept.pop_front()
            {
                self.owned -= body.owned();
                released(body);
            }
        }
        self.copies.drain(..bytes);
        self.trim_at = None;
    }

    /// Gives back the memory of a burst that is over, and returns when to look again.
    pub fn trim(&mut self, now: Instant) -> Option<Instant> {
        if !self.entries.is_empty() || self.copies.capacity() <= 4096 {
            return None;
        }
        if *self.trim_at.get_or_insert(now + LINGER) <= now {
            *self = Self::default();
        }
        self.trim_at
    }

    /// Empties the log into frames to send again, oldest first.
    pub fn rewind(&mut self) -> Vec<Queued> {
        let Self { entries, mut copies, mut kept, .. } = std::mem::take(self);
        let mut rest = &*copies.make_contiguous();
        let mut next = |len: usize| rest.split_off(..len).unwrap_or_default();
        let frames = entries.into_iter().map(|entry| Queued {
            head: Head::copy_of(next(entry.head.into())),
            body: match entry.copied {
                Some(len) => Body::copy_of(next(len as usize)),
                None => kept.pop_front().unwrap_or_default(),
            },
        });
        frames.collect()
    }
}
