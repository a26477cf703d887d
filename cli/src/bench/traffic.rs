//! The timed loops. They read no clock and allocate nothing.

use anyhow::{Result, ensure};
use weft::{ChannelId, Completion, ErrorKind, Memory, PeerId, Selector};

use super::{
    job::{Api, IMMEDIATE, Job, Place, Test},
    payload::{self, Pool},
    session::Session,
};

/// Operations in flight in each direction, as in `ucx_perftest`.
const WINDOW: usize = 32;
const TAG: u64 = 1;
const SEND: u64 = 0;
const RECEIVE: u64 = 1;

/// Where messages go and come from.
#[derive(Clone, Copy)]
pub enum Path {
    Tagged { to: PeerId, from: Selector },
    Channel(ChannelId),
}

impl Path {
    /// To one peer, and from one or from any.
    pub fn tagged(to: PeerId, from: Option<PeerId>) -> Self {
        let any = Selector::tag(TAG);
        Self::Tagged { to, from: from.map_or(any, |peer| any.from(peer)) }
    }

    /// To and from `peer`.
    pub fn pair(peer: PeerId) -> Self {
        Self::tagged(peer, Some(peer))
    }
}

/// What is done with the bytes of each message.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Handling {
    Nothing,
    Touch,
    Verify,
}

/// Messages of one size on one path.
pub struct Traffic {
    path: Path,
    size: usize,
    blocking: bool,
    immediate: bool,
    /// Whether a receive is posted only once its message is there.
    probing: bool,
    handling: Handling,
    outgoing: Pool,
    incoming: Pool,
    /// Receives that are yet to be posted, and yet to complete.
    unposted: u64,
    awaited: u64,
}

impl Traffic {
    pub fn new(session: &mut Session, job: &Job, path: Path) -> Result<Self> {
        let provider = session.endpoint.peer(session.peer())?.provider;
        let registers = provider.is_some_and(|name| name.starts_with("verbs"));
        let (size, options) = (job.size, job.options);
        let blank = || payload::allocate(&session.fabric, options.memory, size);
        let full = || payload::patterned(&session.fabric, options.memory, size);
        let within = |bytes: usize, least| (bytes / size.max(1)).clamp(least, WINDOW);
        let (outgoing, incoming) = if options.touch {
            let count = within(1 << 20, 2);
            (Pool::distinct(count, full)?, Pool::distinct(count, blank)?)
        } else if options.memory == Place::Fabric && registers {
            // Only a buffer's one owner has its registrations, so receives cannot all share it.
            (Pool::shared(WINDOW, full()?), Pool::distinct(within(256 << 10, 1), blank)?)
        } else {
            // SAFETY: without `--touch`, bytes are looked at only by a blocking receive and while
            // verifying, and both have one receive at a time.
            (Pool::shared(WINDOW, full()?), unsafe { Pool::overlapping(WINDOW, blank()?) })
        };
        Ok(Self {
            path,
            size,
            blocking: options.api == Api::Blocking,
            immediate: size <= IMMEDIATE,
            probing: job.test == Test::Unexpected,
            handling: if options.touch { Handling::Touch } else { Handling::Nothing },
            outgoing,
            incoming,
            unposted: 0,
            awaited: 0,
        })
    }

    /// Times `body` as [`Session::measure`] does, then [verifies](Self::verify) it.
    pub fn measure(
        &mut self,
        session: &mut Session,
        body: impl Fn(&mut Self, &mut Session, u64) -> Result<()>,
    ) -> Result<f64> {
        let mean = session.measure(|session, count| body(self, session, count))?;
        self.verify(session, body)?;
        Ok(mean)
    }

    /// Runs some iterations of `body`, and compares every byte that arrives with what was sent.
    pub fn verify(
        &mut self,
        session: &mut Session,
        body: impl Fn(&mut Self, &mut Session, u64) -> Result<()>,
    ) -> Result<()> {
        let handling = std::mem::replace(&mut self.handling, Handling::Verify);
        body(self, session, ((4 << 20) / self.size.max(1)).clamp(1, 2 * WINDOW) as u64)?;
        self.handling = handling;
        Ok(())
    }

    /// `count` round trips, during each of which the leader calls `lap`.
    pub fn ping_pong(
        &mut self,
        session: &mut Session,
        count: u64,
        mut lap: impl FnMut(),
    ) -> Result<()> {
        match self.plain() {
            Some(path) if self.blocking => return self.rally::<true>(session, path, count, lap),
            Some(path) if self.immediate => return self.rally::<false>(session, path, count, lap),
            _ => {}
        }
        if session.leads() {
            for _ in 0..count {
                self.send(session)?;
                self.receive(session)?;
                lap();
            }
        } else {
            for _ in 0..count {
                self.receive(session)?;
                self.send(session)?;
            }
        }
        self.finish(session)
    }

    /// The two ends of a tagged path, if nothing is done with the bytes.
    fn plain(&self) -> Option<(PeerId, Selector)> {
        let Path::Tagged { to, from } = self.path else { return None };
        (self.handling == Handling::Nothing).then_some((to, from))
    }

    /// A ping-pong of sends that are over when they return, with as little between a receive and the
    /// next send as in `ucx_perftest`.
    #[inline(never)]
    fn rally<const BLOCKING: bool>(
        &mut self,
        session: &mut Session,
        (to, from): (PeerId, Selector),
        count: u64,
        mut lap: impl FnMut(),
    ) -> Result<()> {
        let (leads, size) = (session.leads(), self.size);
        let message = payload::bytes(&self.outgoing.free[0]);
        let mut memory = self.incoming.free.pop().unwrap_or_default();
        for turn in 0..count + u64::from(!leads) {
            // `try_send` refuses it if the eager limit has been set lower.
            if (leads || turn > 0)
                && (BLOCKING || !session.endpoint.try_send(to, TAG, message).unwrap_or(false))
            {
                session.endpoint.send(to, TAG, message)?;
            }
            if turn == count {
                break;
            } else if leads {
                lap();
            }
            if BLOCKING {
                check_len(session.endpoint.recv(from, payload::bytes_mut(&mut memory))?.len, size)?;
            } else {
                session.endpoint.post_recv(from, memory, RECEIVE);
                memory = Self::next_received(session, size)?;
            }
        }
        self.incoming.free.push(memory);
        Ok(())
    }

    /// Polls for a receive of `size` bytes, and returns its memory.
    #[inline(always)]
    fn next_received(session: &mut Session, size: usize) -> Result<Memory> {
        loop {
            if let Some(Completion { memory, envelope, result, .. }) = session.endpoint.poll() {
                result?;
                check_len(envelope.len, size)?;
                return Ok(memory);
            }
            session.pause()?;
        }
    }

    /// Sends `sends` messages and receives `receives`, with as many in flight as there are buffers.
    pub fn exchange(&mut self, session: &mut Session, mut sends: u64, receives: u64) -> Result<()> {
        if self.blocking {
            (0..sends).try_for_each(|_| self.send(session))?;
            return (0..receives).try_for_each(|_| self.receive(session));
        }
        self.expect(receives);
        if let (0, Some((_, from))) = (sends, self.plain()) {
            self.recycle(session, from)?;
        }
        let burst = if receives == 0 { u64::MAX } else { WINDOW as u64 };
        while sends > 0 || self.awaited > 0 {
            let before = (sends, self.awaited);
            while self.post_receive(session)? {}
            let stop = sends.saturating_sub(burst);
            while sends > stop && self.try_send(session)? {
                sends -= 1;
            }
            for _ in 0..2 * WINDOW {
                let Some(done) = session.endpoint.poll() else { break };
                self.complete(done)?;
                self.post_receive(session)?;
            }
            if before == (sends, self.awaited) {
                session.pause()?;
            }
        }
        self.finish(session)
    }

    /// Posts each buffer again as it comes back, until every receive has been posted.
    #[inline(never)]
    fn recycle(&mut self, session: &mut Session, from: Selector) -> Result<()> {
        while self.unposted > 0 && self.incoming.is_idle() {
            while self.post_receive(session)? {}
            session.pause()?;
        }
        let (size, probing) = (self.size, self.probing);
        for _ in 0..self.unposted {
            let memory = Self::next_received(session, size)?;
            while probing && session.endpoint.try_probe(from)?.is_none() {
                session.pause()?;
            }
            session.endpoint.post_recv(from, memory, RECEIVE);
        }
        self.awaited -= std::mem::take(&mut self.unposted);
        Ok(())
    }

    /// Sends one message, which may still be in flight until [`finish`](Self::finish).
    #[inline]
    pub fn send(&mut self, session: &mut Session) -> Result<()> {
        while !self.try_send(session)? {
            match session.endpoint.poll() {
                Some(done) => self.complete(done)?,
                None => session.pause()?,
            }
        }
        Ok(())
    }

    /// Receives one message.
    #[inline]
    pub fn receive(&mut self, session: &mut Session) -> Result<()> {
        if let (true, Path::Tagged { from, .. }) = (self.blocking, self.path) {
            let bytes = payload::bytes_mut(&mut self.incoming.free[0]);
            if self.handling == Handling::Verify {
                bytes.fill(0);
            }
            check_len(session.endpoint.recv(from, bytes)?.len, self.size)?;
            return self.handling.arrived(bytes);
        }
        self.start_receive(session)?;
        self.end_receive(session)
    }

    /// Posts one receive.
    #[inline]
    pub fn start_receive(&mut self, session: &mut Session) -> Result<()> {
        self.expect(1);
        self.post_receive(session).map(drop)
    }

    /// Waits for the posted receive.
    #[inline]
    pub fn end_receive(&mut self, session: &mut Session) -> Result<()> {
        while self.awaited > 0 {
            self.complete(session.next()?)?;
        }
        Ok(())
    }

    /// Waits for the sends in flight.
    pub fn finish(&mut self, session: &mut Session) -> Result<()> {
        while !self.outgoing.is_idle() {
            self.complete(session.next()?)?;
        }
        Ok(())
    }

    #[inline]
    fn expect(&mut self, receives: u64) {
        (self.unposted, self.awaited) = (receives, receives);
    }

    /// False if there is no room for the message now.
    #[inline]
    fn try_send(&mut self, session: &mut Session) -> Result<bool> {
        let Some(memory) = self.outgoing.free.last_mut() else { return Ok(false) };
        match self.handling {
            Handling::Nothing => {}
            Handling::Touch => payload::bytes_mut(memory).fill(0x5a),
            Handling::Verify => payload::fill(payload::bytes_mut(memory)),
        }
        let endpoint = &mut session.endpoint;
        if let Path::Tagged { to, .. } = self.path {
            if self.blocking {
                endpoint.send(to, TAG, payload::bytes(memory))?;
                return Ok(true);
            }
            if self.immediate {
                match endpoint.try_send(to, TAG, payload::bytes(memory)) {
                    // The eager limit has been set lower.
                    Err(error) if error.kind() == ErrorKind::Invalid => self.immediate = false,
                    outcome => return Ok(outcome?),
                }
            }
        }
        let memory = self.outgoing.free.pop().unwrap_or_default();
        match self.path {
            Path::Tagged { to, .. } => endpoint.post_send(to, TAG, memory, SEND),
            Path::Channel(channel) => endpoint.post_channel_send(channel, memory, SEND),
        };
        Ok(true)
    }

    /// False if no receive is due now.
    #[inline]
    fn post_receive(&mut self, session: &mut Session) -> Result<bool> {
        let (endpoint, verifying) = (&mut session.endpoint, self.handling == Handling::Verify);
        if self.unposted == 0
            || self.incoming.free.is_empty()
            || verifying && !self.incoming.is_idle()
        {
            return Ok(false);
        }
        if let (true, Path::Tagged { from, .. }) = (self.probing, self.path)
            && endpoint.try_probe(from)?.is_none()
        {
            return Ok(false);
        }
        let mut memory = self.incoming.free.pop().unwrap_or_default();
        if verifying {
            payload::bytes_mut(&mut memory).fill(0);
        }
        match self.path {
            Path::Tagged { from, .. } => endpoint.post_recv(from, memory, RECEIVE),
            Path::Channel(channel) => endpoint.post_channel_recv(channel, memory, RECEIVE),
        };
        self.unposted -= 1;
        Ok(true)
    }

    #[inline]
    fn complete(&mut self, done: Completion) -> Result<()> {
        done.result?;
        if done.context == SEND {
            self.outgoing.free.push(done.memory);
            return Ok(());
        }
        check_len(done.envelope.len, self.size)?;
        if self.handling != Handling::Nothing {
            self.handling.arrived(payload::bytes(&done.memory))?;
        }
        self.incoming.free.push(done.memory);
        self.awaited -= 1;
        Ok(())
    }
}

#[inline(always)]
fn check_len(len: usize, size: usize) -> Result<()> {
    ensure!(len == size, "a message of {size} bytes arrived with {len}");
    Ok(())
}

impl Handling {
    #[inline]
    fn arrived(self, bytes: &[u8]) -> Result<()> {
        match self {
            Self::Nothing => {}
            Self::Touch => payload::read(bytes),
            Self::Verify => payload::verify(bytes)?,
        }
        Ok(())
    }
}
