//! One direction of a connection. It plays the device: whichever end polls runs its queued work.

use std::{collections::VecDeque, sync::Arc};

use weft_core::{Access, Error, ErrorKind, RemoteSpan, Result, Token};

use crate::{
    bell::Button,
    memory::{Local, Registry, copy},
};

/// An operation that names the sender's memory.
pub(crate) enum Transfer {
    Gather(Vec<u8>),
    Read(RemoteSpan),
    Write(RemoteSpan),
}

pub(crate) enum Work {
    Packet(Vec<u8>),
    Transfer(Transfer, Local, Token),
}

/// What a pipe knows of either of its ends.
#[derive(Clone)]
pub(crate) struct End {
    pub button: Button,
    pub registry: Arc<Registry>,
}

/// Whole packets, back to back.
#[derive(Default)]
pub(crate) struct Batch {
    pub bytes: Vec<u8>,
    pub lens: Vec<usize>,
}

impl Batch {
    pub fn push(&mut self, head: &[u8], body: &[u8]) {
        self.bytes.extend_from_slice(head);
        self.bytes.extend_from_slice(body);
        self.lens.push(head.len() + body.len());
    }
}

pub(crate) type Outcome = (Token, Result<usize>);

pub(crate) struct Pipe {
    pub receiver: End,
    pub sender: Option<End>,
    /// Whether the receiver has connected too.
    pub met: bool,
    pub lane: bool,
    /// The largest packet that arrives whole.
    whole: usize,
    pub work: VecDeque<Work>,
    /// How much of the back of `work` waits for a flush.
    pub held: usize,
    pub arrived: Batch,
    /// A packet that follows `arrived`, and is to be delivered in pieces.
    pub large: Option<Vec<u8>>,
    pub receives: VecDeque<(Local, Token)>,
    /// The ends of the sender's operations, and of the receiver's.
    pub sent: Vec<Outcome>,
    pub received: Vec<Outcome>,
    /// Whether the sender was refused, and waits for room.
    pub refused: bool,
    pub broken: Option<Error>,
    /// Whether writes land although the pipe is broken.
    pub unfenced: bool,
}

impl Pipe {
    pub fn new(receiver: End, lane: bool, whole: usize) -> Self {
        Self {
            receiver,
            sender: None,
            met: false,
            lane,
            whole,
            work: VecDeque::new(),
            held: 0,
            arrived: Batch::default(),
            large: None,
            receives: VecDeque::new(),
            sent: Vec::new(),
            received: Vec::new(),
            refused: false,
            broken: None,
            unfenced: false,
        }
    }

    pub fn wake_sender(&self) {
        if let Some(sender) = &self.sender {
            sender.button.press();
        }
    }

    pub fn wake_both(&self) {
        self.receiver.button.press();
        self.wake_sender();
    }

    /// Tells a refused sender to try again.
    pub fn offer_room(&mut self) {
        if std::mem::take(&mut self.refused) {
            self.wake_sender();
        }
    }

    /// Does queued work, in order, until some has to wait.
    pub fn run(&mut self) {
        let before = self.work.len();
        while self.work.len() > self.held
            && self.large.is_none()
            && !(self.lane && self.receives.is_empty())
        {
            match self.work.pop_front().expect("not empty") {
                Work::Packet(bytes) => self.arrived.push(&bytes, &[]),
                Work::Transfer(transfer, span, token) => {
                    let result = self.transfer(&transfer, span);
                    self.sent.push((token, result.clone().map(|()| span.len)));
                    if let Err(error) = result {
                        self.fail(&error);
                    }
                }
            }
        }
        if self.work.len() < before {
            self.wake_both();
        }
    }

    /// Moves the bytes of an operation that has not ended.
    pub fn transfer(&mut self, transfer: &Transfer, span: Local) -> Result<()> {
        let sender = self.sender.as_ref().expect("only a connected sender posts");
        sender.registry.check(span, Access::empty())?;
        let registry = &self.receiver.registry;
        match transfer {
            Transfer::Gather(_) if self.lane => return self.land(span),
            Transfer::Gather(head) => {
                // SAFETY: the operation has not ended.
                let body = unsafe { span.bytes() };
                if head.len() + body.len() > self.whole {
                    self.large = Some([head, body].concat());
                } else {
                    self.arrived.push(head, body);
                }
            }
            Transfer::Read(from) => {
                let _region = registry.admit(*from, span.len, Access::REMOTE_READ)?;
                // SAFETY: the read has not ended, and the exporter cannot close while the pipe is locked.
                unsafe { copy(from.address as usize, span.start, span.len) };
            }
            Transfer::Write(into) => {
                let _region = registry.admit(*into, span.len, Access::REMOTE_WRITE)?;
                // SAFETY: the write has not ended, and its exporter has not fenced it.
                unsafe { copy(span.start, into.address as usize, span.len) };
            }
        }
        Ok(())
    }

    /// Puts a lane's message into its next receive.
    fn land(&mut self, message: Local) -> Result<()> {
        let &(into, token) = self.receives.front().expect("a message waits for its receive");
        self.receiver.registry.check(into, Access::LOCAL_WRITE)?;
        if message.len > into.len {
            let why = format!("a message of {} bytes met a receive of {}", message.len, into.len);
            return Err(Error::new(ErrorKind::Truncated, why));
        }
        // SAFETY: neither operation has ended, and the message fits.
        unsafe { copy(message.start, into.start, message.len) };
        self.receives.pop_front();
        self.received.push((token, Ok(message.len)));
        Ok(())
    }

    /// Breaks the pipe, and ends every operation on it. Packets that had arrived stay.
    pub fn fail(&mut self, error: &Error) {
        if self.broken.is_some() {
            return;
        }
        self.broken = Some(error.clone());
        self.held = 0;
        for work in self.work.drain(..) {
            if let Work::Transfer(_, _, token) = work {
                self.sent.push((token, Err(error.clone())));
            }
        }
        self.received.extend(self.receives.drain(..).map(|(_, token)| (token, Err(error.clone()))));
        self.wake_both();
    }
}
